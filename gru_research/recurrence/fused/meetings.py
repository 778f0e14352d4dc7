"""The points of a step at which the blocks of a job publish their tiles, wait for each other, and get results."""

from collections.abc import Callable, Mapping

from gru_research.recurrence.fused import attention
from gru_research.recurrence.fused.device import Index, Ref, Tile
from gru_research.recurrence.fused.job import Job
from gru_research.recurrence.fused.products import Products


class Meetings:
    """One counter serves all: nobody signals again before a count is reached, so it means one from each block."""

    def __init__(self, job: Job, inputs: Mapping[str, Ref], outputs: Mapping[str, Ref]) -> None:
        self.job, self.device, self.outputs, self.stages = job, job.device, outputs, job.plan.step.program.meetings
        self.products, self.attention = Products(job, inputs, outputs), attention.Attention(job, inputs, outputs)
        # Padding can compute NaN, as in x / h, and a zero weight would not stop that. Only here could it spread.
        self.valid = job.device.read(job.tile(inputs["valid"], 0)) != 0 if "valid" in inputs else None

    def _wait(self, i: Index, index: int, signals: int) -> None:
        """Waits until every block has given so many signals at a stage. Attention takes two."""
        counts = [1 + stage.attends for stage in self.stages]
        meetings = i * sum(counts) + sum(counts[:index]) + signals
        self.device.await_count(self.job.number, meetings * self.job.plan.grid.peers)

    def publish(self, i: Index, operands: Mapping[str, list[Tile]]) -> None:
        """Gives the other blocks this block's units of the operands at step `i`."""
        job, device = self.job, self.device
        for name, tiles in operands.items():
            for gate, tile in enumerate(tiles):
                if self.valid is not None:
                    tile = device.lax.select_n(self.valid, device.full(tile.shape, 0.0, tile.dtype), tile)
                device.write(job.tile(self.outputs[name], job.time(i), gate), tile.astype(self.outputs[name].dtype))
        device.fence()
        device.signal(job.number)

    def collect(self, i: Index, index: int, meanwhile: Callable[[], None]) -> dict[str, list[Tile]]:
        """The results of a stage's exchanges. `meanwhile` runs while the operands are fetched."""
        job, device, stage = self.job, self.device, self.stages[index]
        self._wait(i, index, 1)
        if stage.products:
            device.fence()
            self.products.start(stage, i)
        meanwhile()
        if not stage.attends:
            return self.products.multiply(index, i)
        self.attention.attend(i)
        device.signal(job.number)
        results = self.products.multiply(index, i)
        self._wait(i, index, 2)
        operand, result, _ = attention.ARRAYS[job.plan.step.backward]
        return results | {operand: [device.read(job.tile(self.outputs[result], job.time(i)))]}
