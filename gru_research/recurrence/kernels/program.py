"""A step as elementwise instructions on tiles, with barriers between them at which warpgroups exchange tiles."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from gru_research.recurrence.kernels.device import Device, Tile

_SAME_NAME = "abs add cos div eq erf exp exp2 ge gt le log lt max min mul ne neg rsqrt select_n sign sin sqrt sub tanh"
# Primitives that Mosaic GPU lowers, and the function of `lax` for each.
NATIVE = {name: name for name in _SAME_NAME.split()} | {name: f"bitwise_{name}" for name in ("and", "or", "not")}
_BOOLEAN = ("and", "eq", "ge", "gt", "le", "lt", "ne", "not", "or")
# The instructions that are not elementwise.
PRODUCT, ATTEND = "product", "attention"


class TileName(NamedTuple):
    """An array, and one of the gates that lie side by side in it."""

    array: str
    gate: int = 0


Tiles = dict[TileName, Tile]


class Instruction(NamedTuple):
    """One instruction. Values go by number. `detail` is a constant's value, or the array of an exchange's operands."""

    name: str
    operands: tuple[int, ...]
    results: tuple[int, ...]
    detail: Any = None

    @property
    def is_exchange(self) -> bool:
        return self.name in (PRODUCT, ATTEND)


class Stage(NamedTuple):
    """The exchanges that share one barrier, the instructions that they need, and others to fill the wait."""

    instructions: tuple[Instruction, ...]
    exchanges: tuple[Instruction, ...]
    meanwhile: tuple[Instruction, ...]

    @property
    def products(self) -> list[Instruction]:
        return [exchange for exchange in self.exchanges if exchange.name == PRODUCT]

    @property
    def attends(self) -> bool:
        return any(exchange.name == ATTEND for exchange in self.exchanges)


@dataclasses.dataclass(frozen=True)
class Program:
    """Instructions on float32 and boolean tiles. `inputs` lists only what they need. The last stage has no barrier."""

    inputs: dict[TileName, int]
    stages: tuple[Stage, ...]
    outputs: dict[TileName, int]

    @property
    def barriers(self) -> tuple[Stage, ...]:
        """The stages that end at a barrier."""
        return self.stages[:-1]

    @property
    def products(self) -> list[Instruction]:
        return [product for stage in self.stages for product in stage.products]

    def run(
        self,
        device: Device,
        shape: tuple[int, int],
        tiles: Mapping[TileName, Tile],
        publish: Callable[[dict[str, list[Tile]]], None] = lambda _: None,
        collect: Callable[[int], Mapping[str, Sequence[Tile]]] = lambda _: {},
    ) -> Tiles:
        """The outputs for tiles of `shape`. At a barrier, operands and results go by `Instruction.detail`."""
        values = {number: tiles[name].astype(jnp.float32) for name, number in self.inputs.items()}

        def compute(instructions: Sequence[Instruction]) -> None:
            for name, operands, (result,), detail in instructions:
                if name == "constant":
                    values[result] = device.full(shape, detail, jnp.bool_ if isinstance(detail, bool) else jnp.float32)
                else:
                    values[result] = getattr(device.lax, NATIVE[name])(*(values[number] for number in operands))

        for index, (instructions, exchanges, meanwhile) in enumerate(self.barriers):
            compute(instructions)
            publish({each.detail: [values[number] for number in each.operands] for each in exchanges})
            compute(meanwhile)
            results = collect(index)
            for each in exchanges:
                values.update(zip(each.results, results[each.detail], strict=True))
        compute(self.stages[-1].instructions)
        return {name: values[number] for name, number in self.outputs.items()}


def ancestors(
    instructions: Sequence[Instruction], wanted: Iterable[int], known: Collection[int] = ()
) -> list[Instruction]:
    """The instructions that make the `wanted` values from the inputs and the `known` ones, in order."""
    needed, found = set(wanted), []
    for instruction in reversed(instructions):
        if any(number in needed and number not in known for number in instruction.results):
            needed.update(instruction.operands)
            found.append(instruction)
    return found[::-1]


def in_stages(
    instructions: Sequence[Instruction], inputs: Mapping[TileName, int], outputs: Mapping[TileName, int]
) -> Program:
    """Exchanges that do not depend on each other share a barrier. Nothing that it does not need delays it."""
    depths: dict[int, int] = {}
    barriers: dict[int, list[Instruction]] = {}
    for instruction in instructions:
        depth = max((depths.get(number, 0) for number in instruction.operands), default=0)
        if instruction.is_exchange:
            barriers.setdefault(depth, []).append(instruction)
        depths |= dict.fromkeys(instruction.results, depth + instruction.is_exchange)

    stages, known = [], set[int]()
    for depth, exchanges in sorted(barriers.items()):
        before = ancestors(instructions, [number for exchange in exchanges for number in exchange.operands], known)
        known.update(number for instruction in (*before, *exchanges) for number in instruction.results)
        meanwhile = ancestors(instructions, [number for number in depths if depths[number] <= depth], known)
        known.update(number for instruction in meanwhile for number in instruction.results)
        stages.append(Stage(tuple(before), tuple(exchanges), tuple(meanwhile)))
    stages.append(Stage(tuple(ancestors(instructions, outputs.values(), known)), (), ()))
    read = {*outputs.values(), *(number for instruction in instructions for number in instruction.operands)}
    return Program({name: number for name, number in inputs.items() if number in read}, tuple(stages), dict(outputs))


def hoistable(program: Program, streamed: Collection[TileName], fixed: Collection[TileName]) -> set[int]:
    """The numbers that a program computes before its first barrier from streamed and fixed inputs alone."""
    timed = {number for tile, number in program.inputs.items() if tile in streamed}
    ready = timed | {number for tile, number in program.inputs.items() if tile in fixed}
    found = set()
    for name, operands, (result,), detail in program.stages[0].instructions if program.barriers else ():
        # Only floats pass from one step to the next.
        if ready.issuperset(operands) and name not in _BOOLEAN and not isinstance(detail, bool):
            ready.add(result)
            if timed.intersection(operands):
                timed.add(result)
                found.add(result)
    return found
