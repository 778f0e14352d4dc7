"""Cuts the trace of a step and its gradient into a forward and a backward pass, and decides what is saved."""

import collections
import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gru_research.cells.definition import Cell
from gru_research.recurrence.kernels.device import Device
from gru_research.recurrence.kernels.gradient import named, product_widths, score_programs, trace_both_ways
from gru_research.recurrence.kernels.program import (
    PRODUCT,
    Instruction,
    Program,
    TileName,
    Tiles,
    ancestors,
    hoistable,
    in_stages,
)
from gru_research.recurrence.kernels.tracing import FlatTrace, Unsupported
from gru_research.recurrence.step import Loop, Step

PassKind = Literal["inference", "forward", "backward"]
# The number of the value that each tile holds.
ValueNumbers = Mapping[TileName, int]


@dataclasses.dataclass(frozen=True, eq=False)
class KernelPass:
    """What one launch does at each step, and where each of its inputs and outputs lives.

    Attributes:
        kind: Which of the `Passes` it is.
        program: One step.
        ahead: The part of it that needs no earlier step, and so can be computed while that one waits.
        carried: Passed from step to step in registers, and written out after the last.
        fixed: Read once, before the first step.
        streamed: Read at every step, with the type in which each is stored.
        written: Written at every step, likewise.
        score: With attention, each unit's `term` of a score; going back, its `d_query`.
    """

    kind: PassKind
    program: Program
    ahead: Program
    carried: tuple[TileName, ...]
    fixed: tuple[TileName, ...]
    streamed: dict[TileName, Any]
    written: dict[TileName, Any]
    score: Program | None

    @property
    def backward(self) -> bool:
        return self.kind == "backward"

    @property
    def attends(self) -> bool:
        return any(stage.attends for stage in self.program.stages)

    def run_ahead(self, device: Device, shape: tuple[int, int], fixed: Tiles, streamed: Tiles) -> Tiles:
        """What `program` needs of one step's `streamed` tiles, and of what `ahead` makes from them."""
        tiles = streamed | self.ahead.run(device, shape, fixed | streamed)
        return {name: tile for name, tile in tiles.items() if name in self.program.inputs}

    def split(self, results: Tiles) -> tuple[Tiles, Tiles]:
        """Of the results of `program`, those that are carried, and those that are written, in their stored types."""
        written = {name: results[name].astype(dtype) for name, dtype in self.written.items()}
        return {name: results[name] for name in self.carried}, written


class Passes(NamedTuple):
    """All that a kernel knows of a step.

    Attributes:
        inference: The forward step.
        forward: The same, but saving the residuals that `backward` reads.
        backward: The backward step.
        d_projected: The array that holds this gradient. It can be a product's, which is written in any case.
        outputs: The structure of the step's outputs.
    """

    inference: KernelPass
    forward: KernelPass
    backward: KernelPass
    d_projected: str
    outputs: Any

    @property
    def signature(self) -> str:
        """The exchanges at each barrier, which set a step's cost: an LSTM's is "1x4", and `gru_2014`'s "1x2 1x1"."""

        def text(each: Instruction) -> str:
            return f"{len(each.operands)}x{len(each.results)}" if each.name == PRODUCT else each.name

        return " ".join("+".join(map(text, stage.exchanges)) for stage in self.forward.program.barriers)


def control_type(control: Array) -> Any:
    """The type in which a control is stored."""
    return jnp.bfloat16 if control.dtype == jnp.bool_ else jnp.float32


def derive(step: Step, loop: Loop) -> Passes:
    """The passes for this step with this loop's shapes. Raises `Unsupported`."""

    def brief(x: Array) -> Any:
        return jax.ShapeDtypeStruct((min(x.shape[0], 2), *x.shape[1:]), x.dtype)

    # No length changes a program, so all of them share one entry of the cache.
    memory = loop.memory
    widths = (memory.keys.shape[-1], memory.values.shape[-1], memory.vector is not None) if memory else None
    short = loop._replace(projected=brief(loop.projected), controls=jax.tree.map(brief, loop.controls), memory=None)
    leaves, structure = jax.tree.flatten(short)
    # Under the caller's mesh, as in `shard_map`, the trace would gain operations that only move data.
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return _derive(step, structure, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves), widths)


@functools.lru_cache(maxsize=256)
def _derive(step: Step, structure: Any, leaves: tuple[Any, ...], memory: tuple[int, int, bool] | None) -> Passes:
    loop = structure.unflatten(leaves)
    _refuse_shapes(step, loop, memory)
    controls = named("control", loop.controls)
    traced, outputs = trace_both_ways(step, loop)
    types = {name: control_type(x) for name, x in controls.items() if x.shape[0] > 1}
    for name in ("projected", *(f"output{k}" for k in range(outputs.num_leaves))):
        types[name] = types[f"d_{name}"] = jnp.bfloat16
    scores = score_programs(memory[2]) if memory else (None, None)
    return Passes(*_cut(traced, types, scores), outputs)


def _refuse_shapes(step: Step, loop: Loop, memory: tuple[int, int, bool] | None) -> None:
    """Raises unless every array is made of whole gates, which are as wide as the first state, or has one column."""
    units, states = loop.shape[1], jax.tree.leaves(loop.initial)
    if (step if isinstance(step, Cell) else step.cell).layout.no_gradient:
        raise Unsupported("an operation that has no gradient")
    if any(x.ndim != 2 for x in states):
        raise Unsupported("a state that is not a vector")
    if any(x.shape not in ((), (x.size,), (1, x.size)) for x in jax.tree.leaves(loop.vectors)):
        raise Unsupported("a learned array that is neither a number nor a vector")
    widths = [x.shape[-1] for x in (loop.projected, *states)]
    widths += [width for matrix in loop.recurrent.values() for width in product_widths(matrix)]
    widths += [x.size for x in jax.tree.leaves(loop.vectors) if x.size > 1]
    widths += [x.shape[-1] for x in jax.tree.leaves(loop.controls) if x.shape[-1] > 1]
    if any(width % units for width in widths) or (memory and set(memory[:2]) != {units}):
        raise Unsupported("a layer of another width than its state")


class _Half(NamedTuple):
    """The forward or the backward half of a trace: the `outputs` and `exchanges` that a pass must compute."""

    traced: FlatTrace
    outputs: ValueNumbers
    exchanges: list[Instruction]
    score: Program | None

    def instructions(self, known: Collection[int]) -> list[Instruction]:
        """All that this half computes, if it is given the `known` values."""
        wanted = [*self.outputs.values(), *(exchange.results[0] for exchange in self.exchanges)]
        return ancestors(self.traced.instructions, wanted, known)


def _half(traced: FlatTrace, backward: bool, score: Program | None) -> _Half:
    def belongs(array: str) -> bool:
        return array.startswith("d_") == backward

    outputs = {name: number for name, number in traced.outputs.items() if belongs(name.array)}
    exchanges = [each for each in traced.instructions if each.is_exchange and belongs(each.detail)]
    return _Half(traced, outputs, exchanges, score)


def _numbers(values: ValueNumbers, prefix: str) -> set[int]:
    return {number for name, number in values.items() if name.array.startswith(prefix)}


def _cut(
    traced: FlatTrace, types: dict[str, Any], scores: tuple[Any, Any]
) -> tuple[KernelPass, KernelPass, KernelPass, str]:
    """The passes, and the array that holds `d_projected`. `types` has the arrays that change with time."""
    there = _half(traced, backward=False, score=scores[0])
    back, d_projected = _without_duplicate(_half(traced, backward=True, score=scores[1]))

    states = _numbers(traced.inputs, "state")
    products = _worth_saving(there, back)
    saveable = {TileName(f"saved{k}"): number for k, number in enumerate(sorted(products | states))}
    types = types | {name.array: jnp.float32 if x in states else jnp.bfloat16 for name, x in saveable.items()}

    unchanging = {name: number for name, number in traced.inputs.items() if number not in states}
    backward = _build("backward", back, unchanging | saveable, products, types)
    residuals = {name: number for name, number in saveable.items() if name in backward.streamed}
    inference = _build("inference", there, traced.inputs, set(), types)
    forward = _build("forward", there._replace(outputs={**there.outputs, **residuals}), traced.inputs, set(), types)
    return inference, forward, backward, d_projected


def _without_duplicate(back: _Half) -> tuple[_Half, str]:
    """Drops `d_projected` where a product's gradient is the same array. Also gives the array that then holds it."""
    gates = tuple(number for name, number in back.outputs.items() if name.array == "d_projected")
    for exchange in back.exchanges:
        if exchange.name == PRODUCT and exchange.operands == gates:
            others = {name: number for name, number in back.outputs.items() if name.array != "d_projected"}
            return back._replace(outputs=others), exchange.detail
    return back, "d_projected"


def _worth_saving(there: _Half, back: _Half) -> set[int]:
    """The results of the forward exchanges, and each sum of them whose terms the backward pass has no other use for."""
    saved = {number for exchange in there.exchanges for number in exchange.results}
    instructions = back.instructions(saved)
    readers = collections.Counter(number for instruction in instructions for number in instruction.operands)
    projected, vectors = _numbers(there.traced.inputs, "projected"), _numbers(there.traced.inputs, "vector")
    for name, operands, results, _ in instructions:
        terms = [number for number in operands if number not in vectors]
        read_once = all(readers[number] == 1 and (number in saved or number in projected) for number in terms)
        if name == "add" and terms and read_once:
            (saved if saved.intersection(terms) else projected).update(results)
    return saved


def _build(kind: PassKind, half: _Half, inputs: ValueNumbers, known: set[int], types: Mapping[str, Any]) -> KernelPass:
    """The pass that computes `half` from `inputs`, among which are the `known` results of instructions."""
    whole = in_stages(half.instructions(known), inputs, half.outputs)
    carried = tuple(name for name in half.outputs if name.array not in types)
    written = {name: types[name.array] for name in half.outputs if name.array in types}
    streamed = {name: types[name.array] for name in whole.inputs if name.array in types}
    fixed = tuple(name for name in whole.inputs if name not in carried and name not in streamed)

    hoisted = {TileName("ahead", number): number for number in sorted(hoistable(whole, streamed, fixed))}
    program = in_stages(half.instructions(known | {*hoisted.values()}), {**inputs, **hoisted}, half.outputs)
    needed = {name: number for name, number in hoisted.items() if name in program.inputs}
    ahead = in_stages(ancestors(half.traced.instructions, needed.values(), known), inputs, needed)
    return KernelPass(kind, program, ahead, carried, fixed, streamed, written, half.score)
