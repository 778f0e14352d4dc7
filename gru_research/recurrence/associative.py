"""Cells of the form `h' = a * h + b`, such as minGRU, in logarithmic depth."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from gru_research.cells.definition import Cell
from gru_research.recurrence.step import Controls, Loop, Step, Unrolled, advance_joined

Affine = tuple[Array, Array]


def obstacle(step: Step) -> str | None:
    """Why this backend cannot run `step`, or None."""
    affine = isinstance(step, Cell) and step.layout.affine
    return None if affine else f"the update of {step.name} is not of the form a * h + b"


def _compose(first: Affine, second: Affine) -> Affine:
    return second[0] * first[0], second[0] * first[1] + second[1]


@functools.partial(jax.jit, static_argnames=("cell", "reverse", "remat"))
def run(cell: Cell, loop: Loop, reverse: bool, remat: bool) -> Unrolled:
    """Unrolls one direction."""

    def solve(loop: Loop) -> Unrolled:
        (initial,) = loop.initial

        def coefficients(projected: list[Array], controls: Controls) -> Affine:
            def step(h: Array) -> Array:
                # An affine cell has no recurrent product.
                return advance_joined(cell, (h,), projected, lambda k, x: x, loop.vectors, controls)[0][0]

            b, a = jax.jvp(step, (jnp.zeros_like(initial),), (jnp.ones_like(initial),))
            return a, b

        steps = jax.vmap(coefficients)(*loop.inputs())
        a, b = lax.associative_scan(_compose, steps, reverse=reverse)
        states = a * initial[None] + b
        outputs = states if loop.controls.mask is None else jnp.where(loop.controls.mask, states, 0)
        return Unrolled(outputs.astype(loop.projected.dtype), (states[0 if reverse else -1],))

    return (jax.checkpoint(solve) if remat else solve)(loop)
