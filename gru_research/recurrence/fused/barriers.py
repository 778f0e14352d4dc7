"""The grid barriers of a step, at which blocks publish their tiles, wait for each other, and get results.

A block is two warpgroups. The consumer computes. The producer tells the other blocks when the consumer has published,
waits for theirs, and starts the copies of the operands. That leaves the consumer free while the blocks wait.
"""

from collections.abc import Mapping

from gru_research.recurrence.fused import attention
from gru_research.recurrence.fused.products import Products
from gru_research.recurrence.fused.work import BlockItem
from gru_research.recurrence.kernels.device import Index, Tile


def producer(item: BlockItem) -> None:
    """All that the producer does for a work item.

    One counter serves all barriers: nobody signals again before a count is reached, so it means one from each block.
    """
    device, products = item.device, Products(item)

    def synchronise(count: Index, first: bool = False) -> Index:
        device.await_barrier(item.scratch["published"])
        device.signal(item.number)
        if first:
            device.arrive(item.scratch["signalled"])
        device.await_count(item.number, count + item.plan.grid.peers)
        return count + item.plan.grid.peers

    def one_step(i: Index, count: Index) -> Index:
        for index, stage in enumerate(item.plan.kernel_pass.program.barriers):
            count = synchronise(count, first=index == 0)
            if stage.products:
                device.fence()
                products.start(stage, i)
            if stage.attends:
                device.arrive(item.scratch["passed"])
                count = synchronise(count)
                device.arrive(item.scratch["passed"])
        return count

    device.loop(item.plan.size.steps, one_step, 0)


class GridBarriers:
    """The consumer's side of them."""

    def __init__(self, item: BlockItem) -> None:
        self.item, self.device, self.outputs = item, item.device, item.outputs
        self.products, self.attention = Products(item), attention.RowAttention(item)
        self.valid = item.read_valid()
        self.products.load()

    def publish(self, i: Index, operands: Mapping[str, list[Tile]]) -> None:
        """Gives the other blocks this block's units of the operands at step `i`."""
        item, device = self.item, self.device
        for name, tiles in operands.items():
            for gate, tile in enumerate(tiles):
                operand = item.without_padding(tile, self.valid)
                device.write(
                    item.tile(self.outputs[name], item.time(i), gate), operand.astype(self.outputs[name].dtype)
                )
        device.arrive(item.scratch["published"])

    def await_signal(self) -> None:
        """Waits until the producer has signalled for a step's first barrier. Copies in flight would delay that."""
        if self.item.plan.kernel_pass.program.barriers:
            self.device.await_barrier(self.item.scratch["signalled"])

    def collect(self, i: Index, index: int) -> dict[str, list[Tile]]:
        """The results of a stage's exchanges."""
        item, device = self.item, self.device
        if not item.plan.kernel_pass.program.stages[index].attends:
            return self.products.multiply(index, i)
        device.await_barrier(item.scratch["passed"])
        self.attention.attend(i)
        device.arrive(item.scratch["published"])
        results = self.products.multiply(index, i)
        device.await_barrier(item.scratch["passed"])
        operand, result, _ = attention.ARRAYS[item.plan.kernel_pass.backward]
        return results | {operand: [device.read(item.tile(self.outputs[result], item.time(i)))]}
