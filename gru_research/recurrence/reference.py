"""The reference backend: `lax.scan` under plain autodiff, so forward mode and second derivatives work."""

import functools
from typing import Any

import jax
from jax import lax

from gru_research.recurrence.ops import direct_ops
from gru_research.recurrence.step import Inputs, Loop, Step, Unrolled, scanned_step


@functools.partial(jax.jit, static_argnames=("step", "reverse", "remat"))
def run(step: Step, loop: Loop, reverse: bool, remat: bool) -> Unrolled:
    """Unrolls one direction."""

    def body(state: Any, x: Inputs) -> tuple[Any, Any]:
        return scanned_step(step, *direct_ops(loop.invariants, loop.shape[1], loop.projected.dtype), state, x)

    state, outputs = lax.scan(
        jax.checkpoint(body, prevent_cse=False) if remat else body, loop.initial, loop.inputs(), reverse=reverse
    )
    return Unrolled(outputs, state)
