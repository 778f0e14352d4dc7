"""The fast scan: any step on any device, with the weights' gradients taken after the loop."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from gru_research.cells.definition import Cell
from gru_research.cells.layout import Layout
from gru_research.core.numerics import platform
from gru_research.recurrence import associative, reference
from gru_research.recurrence.deferred import Apply, Sums, deferred_scan
from gru_research.recurrence.ops import Widths, deferrable, deferred_ops, product_name
from gru_research.recurrence.step import Inputs, Loop, Step, Unrolled, biased, scanned_step

# With fewer values in a state, the extra operations for each separate gate cost more than they save.
_LEAST_STATE = 2048


def _sums(layout: Layout, gates: int) -> Sums:
    """Which of a cell's `pieces` are only added to each other."""
    return {
        (product_name(key), k): layout.inputs.index(layout.sums[name])
        for key, names in enumerate(layout.products)
        for k, name in enumerate(names[::gates])
        if name in layout.sums
    }


@functools.partial(jax.jit, static_argnames=("step", "reverse", "remat"))
def run(step: Step, loop: Loop, reverse: bool, remat: bool) -> Unrolled:
    """Unrolls one direction."""
    is_small = sum(x.size for x in jax.tree.leaves(loop.initial)) <= _LEAST_STATE
    if isinstance(step, Cell) and platform() == "cpu" and is_small and not (loop.recurrent or remat):
        # There is no product to defer, and gates that fit in the cache cost less to keep than to compute again.
        if step.layout.affine and len(loop.initial) == 1:
            return associative.run(step, loop, reverse, remat, associative.in_turn)
        return reference.run(step, loop, reverse, remat)

    dtype, bias = loop.projected.dtype, None
    sums: Sums = {}
    input_widths: Widths = loop.shape[1]
    product_widths: int | dict[int, int] = loop.shape[1]
    if isinstance(step, Cell):
        layout, gates, input_widths = step.layout, 1, step.layout.input_widths
        # A CPU is slowed by every array that spans the sequence, so it keeps sums and adds the bias step by step.
        if platform() == "cpu" and (layout.gates_together > 1 or math.prod(loop.shape) >= _LEAST_STATE):
            gates, input_widths = layout.gates_together, layout.pieces
            bias, loop = loop.bias, loop._replace(bias=None)
            # Under `remat` a sum spares no memory, and spares the product only if it holds all of it.
            sums = {} if remat and gates == 1 else _sums(layout, gates)
        product_widths = {k: gates * layout.product_widths(k)[0] for k in loop.recurrent}
    operations, weights, constants = deferrable(loop.invariants, product_widths)

    def body(apply: Apply, constants: dict[str, Any], state: Any, x: Inputs) -> tuple[Any, Any]:
        if bias is not None:
            x = biased(jnp.concatenate(x[0], axis=-1), constants["bias"], input_widths), x[1]
        return scanned_step(step, *deferred_ops(apply, constants, dtype), state, x)

    arguments = operations, weights, constants | {"bias": bias}, loop.initial, loop.inputs(input_widths)
    state, outputs = deferred_scan(body, *arguments, sums=sums, reverse=reverse, remat=remat)
    return Unrolled(outputs, state)
