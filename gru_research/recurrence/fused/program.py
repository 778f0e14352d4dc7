"""A step as elementwise operations on tiles, with meetings between them at which blocks exchange their tiles."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from gru_research.recurrence.fused.device import Device, Tile

_SAME_NAME = "abs add cos div eq erf exp exp2 ge gt le log lt max min mul ne neg rsqrt select_n sign sin sqrt sub tanh"
# Primitives that Mosaic GPU lowers, and the function of `lax` for each.
NATIVE = {name: name for name in _SAME_NAME.split()} | {name: f"bitwise_{name}" for name in ("and", "or", "not")}
_BOOLEAN = ("and", "eq", "ge", "gt", "le", "lt", "ne", "not", "or")
# The operations that are not elementwise.
PRODUCT, ATTEND = "product", "attention"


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
    """The exchanges that share one meeting, the operations that they need, and others to fill the wait."""

    operations: tuple[Operation, ...]
    exchanges: tuple[Operation, ...]
    meanwhile: tuple[Operation, ...]

    @property
    def products(self) -> list[Operation]:
        return [exchange for exchange in self.exchanges if exchange.name == PRODUCT]

    @property
    def attends(self) -> bool:
        return any(exchange.name == ATTEND for exchange in self.exchanges)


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
        self,
        device: Device,
        shape: tuple[int, int],
        tiles: Mapping[Slot, Tile],
        publish: Callable[[dict[str, list[Tile]]], None] = lambda _: None,
        collect: Callable[[int], Mapping[str, Sequence[Tile]]] = lambda _: {},
    ) -> dict[Slot, Tile]:
        """The outputs for tiles of `shape`. At a meeting, operands and results go by `Operation.detail`."""
        values = {number: tiles[slot].astype(jnp.float32) for slot, number in self.inputs.items()}

        def compute(operations: Sequence[Operation]) -> None:
            for name, operands, (result,), detail in operations:
                if name == "constant":
                    values[result] = device.full(shape, detail, jnp.bool_ if isinstance(detail, bool) else jnp.float32)
                else:
                    values[result] = getattr(device.lax, NATIVE[name])(*(values[number] for number in operands))

        for index, (operations, exchanges, meanwhile) in enumerate(self.meetings):
            compute(operations)
            publish({each.detail: [values[number] for number in each.operands] for each in exchanges})
            compute(meanwhile)
            results = collect(index)
            for each in exchanges:
                values.update(zip(each.results, results[each.detail], strict=True))
        compute(self.stages[-1].operations)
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
    """Exchanges that do not depend on each other share a meeting. Nothing that it does not need delays it."""
    depths: dict[int, int] = {}
    meetings: dict[int, list[Operation]] = {}
    for operation in operations:
        depth = max((depths.get(number, 0) for number in operation.operands), default=0)
        if operation.is_exchange:
            meetings.setdefault(depth, []).append(operation)
        depths |= dict.fromkeys(operation.results, depth + operation.is_exchange)

    stages, known = [], set[int]()
    for depth, exchanges in sorted(meetings.items()):
        before = ancestors(operations, [number for exchange in exchanges for number in exchange.operands], known)
        known.update(number for operation in (*before, *exchanges) for number in operation.results)
        meanwhile = ancestors(operations, [number for number in depths if depths[number] <= depth], known)
        known.update(number for operation in meanwhile for number in operation.results)
        stages.append(Stage(tuple(before), tuple(exchanges), tuple(meanwhile)))
    stages.append(Stage(tuple(ancestors(operations, outputs.values(), known)), (), ()))
    read = {*outputs.values(), *(number for operation in operations for number in operation.operands)}
    return Program({slot: number for slot, number in inputs.items() if number in read}, tuple(stages), dict(outputs))


def hoistable(program: Program, streamed: Collection[Slot], fixed: Collection[Slot]) -> set[int]:
    """The numbers that a program computes before its first meeting from streamed and fixed inputs alone."""
    timed = {number for slot, number in program.inputs.items() if slot in streamed}
    ready = timed | {number for slot, number in program.inputs.items() if slot in fixed}
    found = set()
    for name, operands, (result,), detail in program.stages[0].operations if program.meetings else ():
        # Only floats pass from one step to the next.
        if ready.issuperset(operands) and name not in _BOOLEAN and not isinstance(detail, bool):
            ready.add(result)
            if timed.intersection(operands):
                timed.add(result)
                found.add(result)
    return found
