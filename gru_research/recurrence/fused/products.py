"""Products across blocks: each fetches the whole operand, and multiplies it by its own part of the matrix."""

import functools
import operator
from typing import Any

from gru_research.recurrence.fused.work import BlockItem
from gru_research.recurrence.kernels.device import Index, Tile
from gru_research.recurrence.kernels.program import Stage


class Products:
    """Keeps the block's part of each matrix in shared memory for a whole work item.

    A product goes by the name of its operand. The input `matrix_{name}` is `[instances, peers * gates * units, inner]`:
    each block's columns of the result are adjacent rows. The output `{name}` holds the operand of every step, so no
    step overwrites what a slower block still reads, and the weights' gradient can be taken from it afterwards.
    """

    def __init__(self, item: BlockItem) -> None:
        self.item, self.device, self.inputs, self.outputs = item, item.device, item.inputs, item.outputs

    def load(self) -> None:
        """Fetches the matrices."""
        item, device, inputs = self.item, self.device, self.inputs
        cluster, products = item.plan.tiling.cluster, item.plan.kernel_pass.program.products
        for name in (f"matrix_{product.detail}" for product in products):
            height, inner = item.scratch[name].shape
            rows = device.span((device.peer - device.rank) * (height // cluster), height)
            source = inputs[name].at[item.instance, rows, device.span(device.rank * inner, inner)]
            device.fetch(source, item.scratch[name], item.scratch["weights"])
        if products:
            device.await_barrier(item.scratch["weights"])

    def _count(self, name: str) -> int:
        return self.item.scratch[f"matrix_{name}"].shape[1] // self.item.plan.chunk

    def _chunks(self, stage: Stage) -> list[tuple[str, int]]:
        """The pieces of all the operands of a barrier, in the order in which they pass through the ring."""
        return [(product.detail, k) for product in stage.products for k in range(self._count(product.detail))]

    def start(self, stage: Stage, i: Index) -> None:
        """Starts to fill the ring, once every block has published."""
        for position in range(min(len(self._chunks(stage)), self.item.plan.slots)):
            self._fetch(stage, i, position)

    def multiply(self, index: int, i: Index) -> dict[str, list[Tile]]:
        """This block's units of each gate of the products of a stage."""
        device, plan, scratch = self.device, self.item.plan, self.item.scratch
        stage, (units, cluster) = plan.kernel_pass.program.stages[index], plan.tiling
        chunks, results = self._chunks(stage), {}

        def add_chunks(name: str, accumulator: Any) -> None:
            for position, (owner, chunk) in enumerate(chunks):
                if owner != name:
                    continue
                # With constant indices the compiler keeps every chunk's addresses in registers all along, and spills.
                slot, columns = position % plan.slots, device.span(device.opaque(chunk) * plan.chunk, plan.chunk)
                device.await_barrier(scratch["chunks"].at[slot])
                device.product(
                    accumulator, scratch["ring"].at[device.opaque(slot)], scratch[f"matrix_{name}"].at[:, columns]
                )
                if position and (following := position - 1 + plan.slots) < len(chunks):
                    device.await_products(unfinished=1)
                    self._fetch(stage, i, following)

        for product in stage.products:
            height = scratch[f"matrix_{product.detail}"].shape[0]
            joined = device.accumulate(height, functools.partial(add_chunks, product.detail))
            results[product.detail] = [joined[:, start : start + units] for start in range(0, height, units)]
        return self._sum_over_cluster(results) if cluster > 1 and results else results

    def _fetch(self, stage: Stage, i: Index, position: int) -> None:
        item, plan, (name, chunk) = self.item, self.item.plan, self._chunks(stage)[position]
        columns = self.device.span((self.device.rank * self._count(name) + chunk) * plan.chunk, plan.chunk)
        source, slot = self.outputs[name].at[item.instance, item.time(i), item.rows, columns], position % plan.slots
        self.device.fetch(source, item.scratch["ring"].at[slot], item.scratch["chunks"].at[slot])

    def _sum_over_cluster(self, partials: dict[str, list[Tile]]) -> dict[str, list[Tile]]:
        """Each block holds a partial sum for every block's units. A fixed order keeps the total reproducible."""
        device, inbox, cluster = self.device, self.item.scratch["inbox"], self.item.plan.tiling.cluster
        gates = [(name, gate) for name, tiles in partials.items() for gate in range(len(tiles) // cluster)]
        # The inbox is free: its owner read it before publishing the operand that these sums came from.
        for place, (name, gate) in enumerate(gates):
            for rank, partial in enumerate(partials[name][gate :: len(partials[name]) // cluster]):
                device.share(partial, inbox.at[device.rank, place], rank)
        device.await_shares(cluster * len(gates))
        sums: dict[str, list[Tile]] = {name: [] for name in partials}
        for place, (name, _) in enumerate(gates):
            sums[name].append(functools.reduce(operator.add, [device.read(inbox.at[k, place]) for k in range(cluster)]))
        return sums
