"""A step as elementwise operations on tiles, with meetings between them at which blocks exchange their tiles."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from gru_research.recurrence.fused.device import Device, Tile

_SAME_NAME = "abs add cos div eq erf exp exp2 ge gt le log lt max min mul ne neg rsqrt select_n sign sin sqrt sub tanh"
# Primitives that Mosaic GPU lowers, and the function of `lax` for each.
NATIVE = {name: name for name in _SAME_NAME.split()} | {name: f"bitwise_{name}" for name in ("and", "or", "not")}
# The operations that are not elementwise.
PRODUCT, ATTEND = "product", "attend"


class Slot(NamedTuple):
    """An array, or one of the gates that lie side by side in it."""

    array: str
    gate: int = 0


class Operation(NamedTuple):
    """One instruction. Values go by number. `detail` is a constant's value, or the array of an exchange's operands."""

    name: str
    operands: tuple[int, ...]
    results: tuple[int, ...]
    detail: Any = None

    @property
    def is_exchange(self) -> bool:
        return self.name in (PRODUCT, ATTEND)


class Stage(NamedTuple):
    """Elementwise operations, and then the exchanges that share one meeting."""

    operations: tuple[Operation, ...]
    exchanges: tuple[Operation, ...]

    @property
    def products(self) -> list[Operation]:
        return [exchange for exchange in self.exchanges if exchange.name == PRODUCT]

    @property
    def attends(self) -> bool:
        return any(exchange.name == ATTEND for exchange in self.exchanges)


# Given a stage's index and the operands of its exchanges, returns their results. Both go by `Operation.detail`.
Meet = Callable[[int, dict[str, list[Tile]]], Mapping[str, Sequence[Tile]]]


@dataclasses.dataclass(frozen=True)
class Program:
    """Operations on float32 and boolean tiles. `inputs` lists only what they need. The last stage has no meeting."""

    inputs: dict[Slot, int]
    stages: tuple[Stage, ...]
    outputs: dict[Slot, int]

    @property
    def meetings(self) -> tuple[Stage, ...]:
        return self.stages[:-1]

    @property
    def products(self) -> list[Operation]:
        return [product for stage in self.stages for product in stage.products]

    def run(
        self, device: Device, shape: tuple[int, int], tiles: Mapping[Slot, Tile], meet: Meet = lambda *_: {}
    ) -> dict[Slot, Tile]:
        """The outputs for tiles of `shape`."""
        values = {number: tiles[slot].astype(jnp.float32) for slot, number in self.inputs.items()}
        for index, (operations, exchanges) in enumerate(self.stages):
            for name, operands, (result,), detail in operations:
                if name == "constant":
                    values[result] = device.full(shape, detail, jnp.bool_ if isinstance(detail, bool) else jnp.float32)
                else:
                    values[result] = getattr(device.lax, NATIVE[name])(*(values[number] for number in operands))
            if exchanges:
                results = meet(index, {each.detail: [values[number] for number in each.operands] for each in exchanges})
                for each in exchanges:
                    values.update(zip(each.results, results[each.detail], strict=True))
        return {slot: values[number] for slot, number in self.outputs.items()}


def ancestors(operations: Sequence[Operation], wanted: Iterable[int], known: Collection[int] = ()) -> list[Operation]:
    """The operations that make the `wanted` values from the inputs and the `known` ones, in order."""
    needed, found = set(wanted), []
    for operation in reversed(operations):
        if any(number in needed and number not in known for number in operation.results):
            needed.update(operation.operands)
            found.append(operation)
    return found[::-1]


def schedule(operations: Sequence[Operation], inputs: Mapping[Slot, int], outputs: Mapping[Slot, int]) -> Program:
    """Exchanges that do not depend on each other share a meeting. All else waits until it is needed."""
    depths: dict[int, int] = {}
    meetings: dict[int, list[Operation]] = {}
    for operation in operations:
        depth = max((depths.get(number, 0) for number in operation.operands), default=0)
        if operation.is_exchange:
            meetings.setdefault(depth, []).append(operation)
        depths |= dict.fromkeys(operation.results, depth + operation.is_exchange)

    stages, known = [], set[int]()
    for exchanges in (*(meetings[depth] for depth in sorted(meetings)), []):
        wanted = [number for exchange in exchanges for number in exchange.operands] if exchanges else outputs.values()
        before = ancestors(operations, wanted, known)
        known.update(number for operation in (*before, *exchanges) for number in operation.results)
        stages.append(Stage(tuple(before), tuple(exchanges)))
    read = {*outputs.values(), *(number for operation in operations for number in operation.operands)}
    return Program({slot: number for slot, number in inputs.items() if number in read}, tuple(stages), dict(outputs))
