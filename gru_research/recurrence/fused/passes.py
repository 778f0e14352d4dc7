"""Cuts the trace of a step and its gradient into a forward and a backward pass, and decides what is saved."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gru_research.recurrence.fused.gradient import named, score_programs, trace_both_ways
from gru_research.recurrence.fused.program import PRODUCT, Operation, Program, Slot, ancestors, hoistable, schedule
from gru_research.recurrence.fused.tracing import Trace, Unsupported
from gru_research.recurrence.step import Loop, Step


@dataclasses.dataclass(frozen=True, eq=False)
class Pass:
    """A program, and where each of its inputs and outputs lives.

    Attributes:
        program: One step.
        ahead: The part of it that needs no earlier step, and so is computed while that one waits.
        carried: Passed from step to step in registers, and written out after the last.
        fixed: Read once, before the first step.
        streamed: Read at every step, with the type in which each is stored.
        written: Written at every step, likewise.
        backward: Whether it runs against time.
        score: With attention, each unit's `term` of a score; going back, its `d_query`.
    """

    program: Program
    ahead: Program
    carried: tuple[Slot, ...]
    fixed: tuple[Slot, ...]
    streamed: dict[Slot, Any]
    written: dict[Slot, Any]
    backward: bool
    score: Program | None

    @property
    def attends(self) -> bool:
        return any(stage.attends for stage in self.program.stages)


class Passes(NamedTuple):
    """All that the kernel knows of a step.

    Attributes:
        inference: The forward step.
        forward: The same, but saving what `backward` reads.
        backward: The backward step.
        d_projected: The array that holds this gradient. It can be a product's, which is written in any case.
        outputs: The structure of the step's outputs.
    """

    inference: Pass
    forward: Pass
    backward: Pass
    d_projected: str
    outputs: Any

    @property
    def signature(self) -> str:
        """The meetings of a step, which set its cost: an LSTM's is "1x4", and `gru_2014`'s is "1x2 1x1"."""

        def text(each: Operation) -> str:
            return f"{len(each.operands)}x{len(each.results)}" if each.name == PRODUCT else each.name

        return " ".join("+".join(map(text, stage.exchanges)) for stage in self.forward.program.meetings)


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
    units, controls = loop.shape[1], named("control", loop.controls)
    varied = {"projected": loop.projected} | named("state", loop.initial) | named("vector", (loop.vectors, loop.bias))
    widths = {name: x.shape[-1] for name, x in varied.items()}
    widths |= {name: units if x.shape[-1] == 1 else x.shape[-1] for name, x in controls.items()}
    every = [*widths.values(), *(length for matrix in loop.recurrent.values() for length in matrix.shape)]
    if any(width % units for width in every) or (memory and set(memory[:2]) != {units}):
        raise Unsupported("a layer of another width than its state")

    traced, outputs = trace_both_ways(step, loop, {name: width // units for name, width in widths.items()})
    types = {name: control_type(x) for name, x in controls.items() if x.shape[0] > 1} | {"projected": jnp.bfloat16}
    types |= {f"{d}output{k}": jnp.bfloat16 for d in ("", "d_") for k in range(outputs.num_leaves)}
    scores = score_programs(memory[2]) if memory else (None, None)
    return Passes(*_cut(traced, types | {"d_projected": jnp.bfloat16}, scores), outputs)


def _worth_saving(traced: Trace, forward: list[Operation], needed: Callable[[set[int]], list[Operation]]) -> set[int]:
    """The results of the forward exchanges, and each sum of them whose terms the backward pass has no other use for."""
    saved = {number for exchange in forward for number in exchange.results}
    operations = needed(saved)
    readers = collections.Counter(number for operation in operations for number in operation.operands)
    projected, vectors = (
        {number for slot, number in traced.inputs.items() if slot.array.startswith(kind)}
        for kind in ("projected", "vector")
    )
    for name, operands, results, _ in operations:
        terms = [number for number in operands if number not in vectors]
        read_once = all(readers[number] == 1 and (number in saved or number in projected) for number in terms)
        if name == "add" and terms and read_once:
            (saved if saved.intersection(terms) else projected).update(results)
    return saved


def _cut(traced: Trace, types: dict[str, Any], scores: tuple[Any, Any]) -> tuple[Pass, Pass, Pass, str]:
    """The passes. `types` has the arrays that change with time."""
    exchanges = [operation for operation in traced.operations if operation.is_exchange]
    there, back = ([each for each in exchanges if each.detail.startswith("d_") == way] for way in (False, True))
    results, gradients = (
        {slot: number for slot, number in traced.outputs.items() if slot.array.startswith("d_") == way}
        for way in (False, True)
    )
    d_projected = tuple(number for slot, number in gradients.items() if slot.array == "d_projected")
    shared = next((each.detail for each in back if each.name == PRODUCT and each.operands == d_projected), None)
    if shared:
        gradients = {slot: number for slot, number in gradients.items() if slot.array != "d_projected"}

    def operations(outputs: Mapping[Slot, int], exchanges: list[Operation], known: set[int]) -> list[Operation]:
        return ancestors(traced.operations, [*outputs.values(), *(each.results[0] for each in exchanges)], known)

    def build(inputs: Mapping[Slot, int], outputs: Mapping[Slot, int], known: set[int], backward: bool) -> Pass:
        exchanges = back if backward else there
        whole = schedule(operations(outputs, exchanges, known), inputs, outputs)
        carried = tuple(slot for slot in outputs if slot.array not in types)
        read = [slot for slot in whole.inputs if slot not in carried]
        streamed, written = ({x: types[x.array] for x in slots if x.array in types} for slots in (read, outputs))
        fixed = tuple(slot for slot in read if slot not in streamed)
        early = {Slot("ahead", number): number for number in sorted(hoistable(whole, streamed, fixed))}
        program = schedule(operations(outputs, exchanges, known | {*early.values()}), {**inputs, **early}, outputs)
        early = {slot: number for slot, number in early.items() if slot in program.inputs}
        ahead = schedule(operations(early, [], known), inputs, early)
        return Pass(program, ahead, carried, fixed, streamed, written, backward, scores[backward])

    products = _worth_saving(traced, there, functools.partial(operations, gradients, back))
    states = {number for slot, number in traced.inputs.items() if slot.array.startswith("state")}
    saveable = {Slot(f"saved{k}"): number for k, number in enumerate(sorted(products | states))}
    types = types | {slot.array: jnp.float32 if x in states else jnp.bfloat16 for slot, x in saveable.items()}
    others = {slot: number for slot, number in traced.inputs.items() if number not in states}
    backward = build(others | saveable, gradients, products, True)
    saved = {slot: number for slot, number in saveable.items() if slot in backward.streamed}
    inference, forward = (build(traced.inputs, outputs, set(), False) for outputs in (results, results | saved))
    return inference, forward, backward, shared or "d_projected"
