"""Moves each step's inputs and outputs through shared memory, with copies that run beside the computation."""

from collections.abc import Mapping

from gru_research.recurrence.fused.device import Index, Ref, Tile
from gru_research.recurrence.fused.job import Job
from gru_research.recurrence.fused.program import Slot

Tiles = dict[Slot, Tile]


class Streams:
    """One buffer for each stream. Registers are the second buffer, so inputs run two steps ahead of their use."""

    def __init__(self, job: Job, inputs: Mapping[str, Ref], outputs: Mapping[str, Ref]) -> None:
        self.job, self.device, self.inputs, self.outputs = job, job.device, inputs, outputs
        self.incoming = {slot: job.scratch[f"in{k}"] for k, slot in enumerate(job.plan.step.streamed)}
        self.outgoing = {slot: job.scratch[f"out{k}"] for k, slot in enumerate(job.plan.step.written)}

    def request(self, i: Index) -> None:
        """Starts to fetch the inputs of step `i`. Past the end it repeats the last, so that no step is special."""
        time = self.job.time(self.device.lax.min(i, self.job.plan.size.steps - 1))
        for slot, buffer in self.incoming.items():
            source = self.job.tile(self.inputs[slot.array], time, slot.gate)
            self.device.fetch(source, buffer, self.job.scratch["streams"])

    def swap(self, results: Tiles) -> Tiles:
        """Takes the requested inputs out of their buffers, and puts `results` into theirs."""
        if self.incoming:
            self.device.await_barrier(self.job.scratch["streams"])
        arrived = {slot: self.device.read(buffer) for slot, buffer in self.incoming.items()}
        self.device.await_sends(read_only=True)
        for slot, tile in results.items():
            self.device.write(self.outgoing[slot], tile)
        self.device.commit()
        return arrived

    def send(self, i: Index) -> None:
        """Starts to store the buffered results as those of step `i`."""
        time = self.job.time(i)
        for slot, buffer in self.outgoing.items():
            self.device.send(buffer, self.job.tile(self.outputs[slot.array], time, slot.gate))
