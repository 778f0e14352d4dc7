"""Splits a step's Jacobian in two: the carry, which crosses no recurrent matrix, and the rest.

A matrix is known by what it does, and not by how its product is written, so equal mathematics gives an equal split.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn
from jax.interpreters.partial_eval import dce_jaxpr

from gru_research.cells.state import States
from gru_research.core import jaxprs
from gru_research.probes.transition import StepFunction, Transition, flatten
from gru_research.recurrence.ops import Invariants
from gru_research.recurrence.step import Controls, Inputs


class _Tape:
    """A rule that keeps each equation's results, and finds those that are products with a learned matrix.

    A product counts if it is with a matrix of `g.recur`, or if each element of its other operand meets several learned
    weights. Arrays go by their identity, which stays unique since the tape holds them.
    """

    def __init__(self, weights: Invariants, varying: Any) -> None:
        self.results: list[Sequence[Array]] = []
        self._recurrent = set(map(id, jax.tree.leaves(weights.matrices)))
        self._learned = set(map(id, jax.tree.leaves(weights)))
        # For each array that depends on the state or the input, the places on the tape of the products behind it.
        self._products: dict[int, set[int]] = {id(x): set() for x in jax.tree.leaves(varying)}
        self._size_before_broadcast: dict[int, int] = {}

    def __call__(self, equation: JaxprEqn, operands: list[Array]) -> Sequence[Array]:
        results = jaxprs.apply(equation, operands)
        if equation.primitive.name == "broadcast_in_dim":
            self._size_before_broadcast[id(results[0])] = self._distinct(operands[0])
        given, made = set(map(id, operands)), set(map(id, results))
        if given & self._products.keys():
            this = {len(self.results)} if self._is_product(equation, operands) else set()
            self._products |= dict.fromkeys(made, self.products_behind(operands) | this)
        else:
            self._learned |= made if given & self._learned else set()
            self._recurrent |= made if given & self._recurrent else set()
        self.results.append(results)
        return results

    def products_behind(self, arrays: Sequence[Array]) -> set[int]:
        """The places of the products that these arrays depend on."""
        return set().union(*(self._products.get(id(x), ()) for x in arrays))

    def _is_product(self, equation: JaxprEqn, operands: list[Array]) -> bool:
        if equation.primitive.name not in ("mul", "dot_general"):
            return False
        weight, other = sorted(operands, key=lambda x: id(x) in self._products)
        mixes = id(weight) in self._learned and _multiplications(equation) > self._distinct(other)
        return mixes or id(weight) in self._recurrent

    def _distinct(self, x: Array) -> int:
        return self._size_before_broadcast.get(id(x), np.size(x))


def _multiplications(equation: Any) -> int:
    (summed, _), _ = equation.params.get("dimension_numbers", (((), ()), ()))
    left, result = equation.invars[0].aval.shape, equation.outvars[0].aval.shape
    return math.prod(result) * math.prod(left[axis] for axis in summed)


def _is_read(transition: Transition, states: States, x: Inputs) -> list[bool]:
    """For each state, whether the cell uses its old value. One that it does not use is only a readout."""
    traced = jax.make_jaxpr(lambda states: transition.advance(states, (x[0], Controls())))(states)
    return dce_jaxpr(traced.jaxpr, [True] * len(states))[1]


def split_paths(function: StepFunction, transition: Transition, carried: Array, gated: Array, x: Inputs) -> Array:
    """The next flat state, given the old one twice.

    The Jacobian by `carried` is that of the carry: it holds constant each product with a learned matrix that reaches
    a later step. That by `gated` is the rest. Neither is a difference, so each is accurate however small it is.
    """
    states = transition.states(gated)
    tape = _Tape(transition.weights, (states, x))
    new = jaxprs.rewritten(function, tape)(transition, states, x)
    held = tape.products_behind([y for y, read in zip(new, _is_read(transition, states, x), strict=True) if read])
    taped = enumerate(tape.results)

    def replay(equation: JaxprEqn, operands: list[Array]) -> Sequence[Array]:
        place, results = next(taped)
        return results if place in held else jaxprs.apply(equation, operands)

    return flatten(jaxprs.rewritten(function, replay)(transition, transition.states(carried), x))
