"""Moves each step's inputs and outputs through shared memory, with copies that run beside the computation."""

from gru_research.recurrence.fused.work import BlockItem
from gru_research.recurrence.kernels.device import Index
from gru_research.recurrence.kernels.program import Tiles


class Streams:
    """One buffer for each stream. Registers are the second buffer, so inputs run two steps ahead of their use."""

    def __init__(self, item: BlockItem) -> None:
        self.item, self.device, self.inputs, self.outputs = item, item.device, item.inputs, item.outputs
        self.incoming = {name: item.scratch[f"in{k}"] for k, name in enumerate(item.plan.kernel_pass.streamed)}
        self.outgoing = {name: item.scratch[f"out{k}"] for k, name in enumerate(item.plan.kernel_pass.written)}

    def request(self, i: Index) -> None:
        """Starts to fetch the inputs of step `i`."""
        time = self.item.time_ahead(i)
        for name, buffer in self.incoming.items():
            source = self.item.tile(self.inputs[name.array], time, name.gate)
            self.device.fetch(source, buffer, self.item.scratch["streams"])

    def swap(self, results: Tiles) -> Tiles:
        """Takes the requested inputs out of their buffers, and puts `results` into theirs."""
        if self.incoming:
            self.device.await_barrier(self.item.scratch["streams"])
        arrived = {name: self.device.read(buffer) for name, buffer in self.incoming.items()}
        self.device.await_sends(read_only=True)
        for name, tile in results.items():
            self.device.write(self.outgoing[name], tile)
        self.device.commit()
        return arrived

    def send(self, i: Index) -> None:
        """Starts to store the buffered results as those of step `i`."""
        time = self.item.time(i)
        for name, buffer in self.outgoing.items():
            self.device.send(buffer, self.item.tile(self.outputs[name.array], time, name.gate))
