"""`remat` for large states: keeps one state in about every √T steps, and computes the others again going backward."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax, tree

from gru_research.recurrence.preparation import RawInputs
from gru_research.recurrence.step import Loop, Unrolled, every_step

FEWEST_STEPS = 16


def pays(loop: Loop) -> bool:
    """Whether the states are most of what the backward pass would keep, as they are in a matrix memory."""
    steps, rows, projections = loop.projected.shape
    states = tree.leaves(loop.initial)
    is_large = any(x.ndim > 2 for x in states) or sum(x.size for x in states) > 2 * rows * projections
    return steps >= FEWEST_STEPS and is_large


def run(unroll: Callable[[Loop], Unrolled], loop: Loop, source: RawInputs | None, reverse: bool) -> Unrolled:
    """`unroll(loop)`, a chunk of steps at a time. With a `source`, each chunk makes its own projections."""
    steps = len(loop.projected)
    timed = source.inputs if source else loop.projected, every_step(loop.controls, steps)

    @jax.checkpoint
    def chunk(state: Any, x: tuple[Array, Any]) -> tuple[Any, Any]:
        inputs, controls = x
        projected = source.project(inputs, controls.mask) if source else inputs
        outputs, state = unroll(loop._replace(projected=projected, controls=controls, initial=state))
        return state, outputs

    length = _chunk_length(steps)
    whole = steps - steps % length
    chunked = tree.map(lambda x: x[:whole].reshape(whole // length, length, *x.shape[1:]), timed)
    rest = tree.map(lambda x: x[whole:], timed)

    state, last = loop.initial, None
    if reverse and whole < steps:
        state, last = chunk(state, rest)
    state, outputs = lax.scan(chunk, state, chunked, reverse=reverse)
    if not reverse and whole < steps:
        state, last = chunk(state, rest)
    outputs = tree.map(lambda x: x.reshape(whole, *x.shape[2:]), outputs)
    return Unrolled(outputs if last is None else tree.map(lambda *x: jnp.concatenate(x), outputs, last), state)


def _chunk_length(steps: int) -> int:
    """Near √T. If possible it divides T, since a remainder is compiled as a second loop."""
    root = math.isqrt(steps)
    divisors = [length for length in range(root // 2 + 1, 2 * root) if steps % length == 0]
    return min(divisors, key=lambda length: abs(length - root), default=root)
