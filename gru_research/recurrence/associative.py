"""Cells whose states are affine in themselves, unit by unit, such as minGRU and the LRU, in logarithmic depth."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gru_research.cells.definition import Cell
from gru_research.cells.state import States
from gru_research.recurrence.ops import direct_ops
from gru_research.recurrence.step import Inputs, Loop, Step, Unrolled, take_step


class Affine(NamedTuple):
    """`new[i] = sum(a[i][j] * old[j] for j) + b[i]`, over the states of a group."""

    a: list[list[Array]]
    b: list[Array]

    def scale(self, old: Sequence[Array]) -> list[Array]:
        """The linear part."""
        return [functools.reduce(operator.add, map(operator.mul, row, old)) for row in self.a]

    def __call__(self, old: Sequence[Array]) -> list[Array]:
        return list(map(operator.add, self.scale(old), self.b))


def obstacle(step: Step) -> str | None:
    """Why this backend cannot run `step`, or None."""
    affine = isinstance(step, Cell) and step.layout.affine
    return None if affine else f"the update of {step.name} is not of the form a * h + b"


def _transposed(matrix: Sequence[Sequence[Array]]) -> list[list[Array]]:
    return [list(row) for row in zip(*matrix, strict=True)]


def _compose(first: Affine, second: Affine) -> Affine:
    return Affine(_transposed([second.scale(column) for column in _transposed(first.a)]), second(first.b))


def _coefficients(step: Callable[[States, Inputs], States], group: Sequence[int], state: States, x: Inputs) -> Affine:
    """One step of a `group`. Of `state`, only the earlier groups count."""

    def update(*old: Array) -> list[Array]:
        own = dict(zip(group, old, strict=True))
        new = step(tuple(own.get(k, other) for k, other in enumerate(state)), x)
        return [new[k] for k in group]

    zero, one = jnp.zeros_like(state[group[0]]), jnp.ones_like(state[group[0]])
    b, linear = jax.linearize(update, *(zero for _ in group))
    return Affine(_transposed([linear(*(one if k == j else zero for k in group)) for j in group]), b)


def _in_parallel(steps: Affine, initial: list[Array], reverse: bool) -> list[Array]:
    return lax.associative_scan(_compose, steps, reverse=reverse)([x[None] for x in initial])


def in_turn(steps: Affine, initial: list[Array], reverse: bool) -> list[Array]:
    """The states after each of `steps`, from a loop that does nothing but multiply and add."""
    return lax.scan(lambda state, step: (step(state),) * 2, initial, steps, reverse=reverse)[1]


@functools.partial(jax.jit, static_argnames=("cell", "reverse", "remat", "accumulate"))
def run(cell: Cell, loop: Loop, reverse: bool, remat: bool, accumulate: Callable[..., Any] = _in_parallel) -> Unrolled:
    """Unrolls one direction, a group of states at a time."""

    def solve(loop: Loop) -> Unrolled:
        steps, dtype = len(loop.projected), loop.projected.dtype

        def step(state: States, x: Inputs) -> States:
            return take_step(cell, direct_ops(loop.invariants, loop.shape[1], dtype)[0], state, *x)[0]

        # Each state before and after each step, once its group is solved.
        before = [jnp.broadcast_to(x, (steps, *x.shape)) for x in loop.initial]
        after = list(before)
        for group in cell.layout.affine_groups or ():
            each_step = jax.vmap(functools.partial(_coefficients, step, group))(tuple(before), loop.inputs())
            solved = accumulate(each_step, [loop.initial[k] for k in group], reverse)
            for k, states in zip(group, solved, strict=True):
                first = loop.initial[k][None]
                before[k] = jnp.concatenate([states[1:], first] if reverse else [first, states[:-1]])
                after[k] = states
        outputs = after[0] if loop.controls.mask is None else jnp.where(loop.controls.mask, after[0], 0)
        return Unrolled(outputs.astype(dtype), tuple(x[0 if reverse else -1] for x in after))

    return (jax.checkpoint(solve) if remat else solve)(loop)
