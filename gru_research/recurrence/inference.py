"""The scan on a CPU when no gradient is taken, as in evaluation.

What suits the backward pass does not suit this. XLA vectorises a step only if each gate's input is an array of its own,
and projections that are made a few steps at a time stay in the cache, where those of all steps would be faulted in.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gru_research.cells.definition import Cell
from gru_research.recurrence import chunks, reference, scan
from gru_research.recurrence.ops import direct_ops
from gru_research.recurrence.preparation import RawInputs, source_of
from gru_research.recurrence.step import Inputs, Loop, Unrolled, biased, scanned_step

# The values in the projections of a loop that is run whole, as the reference runs it.
_MOST_PROJECTED = 2**21


def run(cell: Cell, loop: Loop, source: RawInputs | None, reverse: bool, remat: bool) -> Unrolled:
    """`scan.run`, in the form that suits its use."""
    # Outside `jit` the projections have been computed already.
    raw = (source.params, source.inputs) if source and isinstance(loop.projected, jax.core.Tracer) else None
    return _either(cell, reverse, remat, loop, raw)


def _unroll(cell: Cell, reverse: bool, loop: Loop) -> Unrolled:
    widths = cell.layout.input_widths

    def body(state: Any, x: Inputs) -> tuple[Any, Any]:
        gates, controls = x
        projected = biased(jnp.concatenate(gates, axis=-1), loop.bias, widths)
        ops = direct_ops(loop.invariants, loop.shape[1], loop.projected.dtype)
        return scanned_step(cell, *ops, state, (projected, controls))

    state, outputs = lax.scan(body, loop.initial, loop._replace(bias=None).inputs(widths), reverse=reverse)
    return Unrolled(outputs, state)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _without_gradient(cell: Cell, reverse: bool, loop: Loop, raw: Any) -> Unrolled:
    if not raw or loop.projected.size <= _MOST_PROJECTED or len(loop.projected) < chunks.FEWEST_STEPS:
        return reference.run(cell, loop, reverse, False)
    params, inputs = raw
    source = source_of(loop, cell, params, inputs, gates_apart=True)
    return chunks.run(functools.partial(_unroll, cell, reverse), loop, source, reverse)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _either(cell: Cell, reverse: bool, remat: bool, loop: Loop, raw: Any) -> Unrolled:
    return _without_gradient(cell, reverse, loop, raw)


def _forward(cell: Cell, reverse: bool, remat: bool, loop: Loop, raw: Any) -> tuple[Unrolled, Any]:
    return jax.vjp(lambda loop: scan.run(cell, loop, reverse, remat), loop)


def _backward(cell: Cell, reverse: bool, remat: bool, pull_back: Any, cotangent: Unrolled) -> tuple[Loop, None]:
    (d_loop,) = pull_back(cotangent)
    return d_loop, None


_either.defvjp(_forward, _backward)
