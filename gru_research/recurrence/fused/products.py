"""Products across blocks: each fetches the whole operand, and multiplies it by its own part of the matrix."""

import functools
import operator
from collections.abc import Mapping
from typing import Any

from gru_research.recurrence.fused.device import Index, Ref, Tile
from gru_research.recurrence.fused.job import Job
from gru_research.recurrence.fused.program import Stage


class Products:
    """Keeps the block's part of each matrix in shared memory for a whole job.

    A product goes by the name of its operand. The input `matrix_{name}` is `[copies, peers * gates * units, inner]`:
    each block's columns of the result are adjacent rows. The output `{name}` holds the operand of every step, so no
    step overwrites what a slower block still reads, and the weights' gradient can be taken from it afterwards.
    """

    def __init__(self, job: Job, inputs: Mapping[str, Ref], outputs: Mapping[str, Ref]) -> None:
        self.job, self.device, self.inputs, self.outputs = job, job.device, inputs, outputs

    def load(self) -> None:
        """Fetches the matrices."""
        job, device, inputs = self.job, self.device, self.inputs
        team, products = job.plan.tiling.team, job.plan.step.program.products
        for name in (f"matrix_{product.detail}" for product in products):
            height, inner = job.scratch[name].shape
            rows = device.span((device.peer - device.member) * (height // team), height)
            source = inputs[name].at[job.copy, rows, device.span(device.member * inner, inner)]
            device.fetch(source, job.scratch[name], job.scratch["weights"])
        if products:
            device.await_barrier(job.scratch["weights"])

    def _count(self, name: str) -> int:
        return self.job.scratch[f"matrix_{name}"].shape[1] // self.job.plan.chunk

    def _chunks(self, stage: Stage) -> list[tuple[str, int]]:
        """The pieces of all the operands of a meeting, in the order in which they pass through the ring."""
        return [(product.detail, k) for product in stage.products for k in range(self._count(product.detail))]

    def start(self, stage: Stage, i: Index) -> None:
        """Starts to fill the ring, once every block has published."""
        for position in range(min(len(self._chunks(stage)), self.job.plan.slots)):
            self._fetch(stage, i, position)

    def multiply(self, index: int, i: Index) -> dict[str, list[Tile]]:
        """This block's units of each gate of the products of a stage."""
        device, plan, scratch = self.device, self.job.plan, self.job.scratch
        stage, (units, team) = plan.step.program.stages[index], plan.tiling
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
        return self._sum_over_team(results) if team > 1 and results else results

    def _fetch(self, stage: Stage, i: Index, position: int) -> None:
        job, plan, (name, chunk) = self.job, self.job.plan, self._chunks(stage)[position]
        columns = self.device.span((self.device.member * self._count(name) + chunk) * plan.chunk, plan.chunk)
        source, slot = self.outputs[name].at[job.copy, job.time(i), job.rows, columns], position % plan.slots
        self.device.fetch(source, job.scratch["ring"].at[slot], job.scratch["chunks"].at[slot])

    def _sum_over_team(self, partials: dict[str, list[Tile]]) -> dict[str, list[Tile]]:
        """Each member holds a partial sum for every member's units. A fixed order keeps the total reproducible."""
        device, inbox, team = self.device, self.job.scratch["inbox"], self.job.plan.tiling.team
        gates = [(name, gate) for name, tiles in partials.items() for gate in range(len(tiles) // team)]
        # The inbox is free: its owner read it before publishing the operand that these sums came from.
        for place, (name, gate) in enumerate(gates):
            for member, partial in enumerate(partials[name][gate :: len(partials[name]) // team]):
                device.share(partial, inbox.at[device.member, place], member)
        device.await_shares(team * len(gates))
        sums: dict[str, list[Tile]] = {name: [] for name in partials}
        for place, (name, _) in enumerate(gates):
            sums[name].append(functools.reduce(operator.add, [device.read(inbox.at[k, place]) for k in range(team)]))
        return sums
