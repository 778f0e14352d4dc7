"""The points of a step at which the blocks of a job publish their tiles, wait for each other, and get results.

A block is two warpgroups. One computes. The other, the courier, tells the other blocks when the first has published,
waits for theirs, and starts the copies of the operands. That leaves the first free while the blocks meet.
"""

from collections.abc import Mapping

from gru_research.recurrence.fused import attention
from gru_research.recurrence.fused.device import Index, Ref, Tile
from gru_research.recurrence.fused.job import Job
from gru_research.recurrence.fused.products import Products


def courier(job: Job, inputs: Mapping[str, Ref], outputs: Mapping[str, Ref]) -> None:
    """The courier's whole job.

    One counter serves all meetings: nobody signals again before a count is reached, so it means one from each block.
    """
    device, products = job.device, Products(job, inputs, outputs)

    def meet(count: Index, first: bool = False) -> Index:
        device.await_barrier(job.scratch["published"])
        device.signal(job.number)
        if first:
            device.arrive(job.scratch["signalled"])
        device.await_count(job.number, count + job.plan.grid.peers)
        return count + job.plan.grid.peers

    def one_step(i: Index, count: Index) -> Index:
        for index, stage in enumerate(job.plan.step.program.meetings):
            count = meet(count, first=index == 0)
            if stage.products:
                device.fence()
                products.start(stage, i)
            if stage.attends:
                device.arrive(job.scratch["met"])
                count = meet(count)
                device.arrive(job.scratch["met"])
        return count

    device.loop(job.plan.size.steps, one_step, 0)


class Meetings:
    """The side of the warpgroup that computes."""

    def __init__(self, job: Job, inputs: Mapping[str, Ref], outputs: Mapping[str, Ref]) -> None:
        self.job, self.device, self.outputs = job, job.device, outputs
        self.products, self.attention = Products(job, inputs, outputs), attention.Attention(job, inputs, outputs)
        # Padding can compute NaN, as in x / h, and a zero weight would not stop that. Only here could it spread.
        self.valid = job.device.read(job.tile(inputs["valid"], 0)) != 0 if "valid" in inputs else None
        self.products.load()

    def publish(self, i: Index, operands: Mapping[str, list[Tile]]) -> None:
        """Gives the other blocks this block's units of the operands at step `i`."""
        job, device = self.job, self.device
        for name, tiles in operands.items():
            for gate, tile in enumerate(tiles):
                if self.valid is not None:
                    tile = device.lax.select_n(self.valid, device.full(tile.shape, 0.0, tile.dtype), tile)
                device.write(job.tile(self.outputs[name], job.time(i), gate), tile.astype(self.outputs[name].dtype))
        device.arrive(job.scratch["published"])

    def await_signal(self) -> None:
        """Waits until the courier has signalled for a step's first meeting. Copies in flight would delay that."""
        if self.job.plan.step.program.meetings:
            self.device.await_barrier(self.job.scratch["signalled"])

    def collect(self, i: Index, index: int) -> dict[str, list[Tile]]:
        """The results of a stage's exchanges."""
        job, device = self.job, self.device
        if not job.plan.step.program.stages[index].attends:
            return self.products.multiply(index, i)
        device.await_barrier(job.scratch["met"])
        self.attention.attend(i)
        device.arrive(job.scratch["published"])
        results = self.products.multiply(index, i)
        device.await_barrier(job.scratch["met"])
        operand, result, _ = attention.ARRAYS[job.plan.step.backward]
        return results | {operand: [device.read(job.tile(self.outputs[result], job.time(i)))]}
