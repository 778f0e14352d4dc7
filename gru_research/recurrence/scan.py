"""The fast scan: any step on any device, with the weights' gradients taken after the loop."""

import functools
from typing import Any

import jax

from gru_research.recurrence.deferred import Apply, deferred_scan
from gru_research.recurrence.links import deferrable, linked
from gru_research.recurrence.step import Inputs, Loop, Step, Unrolled, scanned_step


@functools.partial(jax.jit, static_argnames=("step", "reverse", "remat"))
def run(step: Step, loop: Loop, reverse: bool, remat: bool) -> Unrolled:
    """Unrolls one direction."""
    dtype = loop.projected.dtype

    def body(apply: Apply, constants: dict[str, Any], state: Any, x: Inputs) -> tuple[Any, Any]:
        return scanned_step(step, *linked(apply, constants, dtype), state, x)

    state, outputs = deferred_scan(
        body, *deferrable(loop.wiring, loop.shape[1]), loop.initial, loop.inputs(), reverse=reverse, remat=remat
    )
    return Unrolled(outputs, state)
