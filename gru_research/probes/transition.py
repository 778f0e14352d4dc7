"""One step of a layer as a map between flat states, and the paths through it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jaxtyping import Float

from gru_research.cells.definition import Cell
from gru_research.cells.gates import Gates
from gru_research.probes import jaxprs
from gru_research.recurrence.links import Wiring, directly
from gru_research.recurrence.step import Inputs, Observer, advance

_SATURATING, _UNSATURATED = ("tanh", "logistic"), 4.0


@functools.partial(jax.tree_util.register_dataclass, data_fields=["weights"], meta_fields=["cell", "shapes"])
@dataclasses.dataclass(frozen=True)
class Transition:
    """A cell with its weights: the map from one `[B, N]` state to the next.

    Attributes:
        shapes: That of each of the cell's states, after the batch axis.
    """

    cell: Cell
    shapes: tuple[tuple[int, ...], ...]
    weights: Wiring

    @property
    def sizes(self) -> list[int]:
        """How much of N each state takes. The first is the output."""
        return [math.prod(shape) for shape in self.shapes]

    def states(self, state: Float[Array, "B N"]) -> tuple[Array, ...]:
        """The inverse of `flatten`."""
        parts = jnp.split(state, np.cumsum(self.sizes)[:-1], axis=-1)
        return tuple(part.reshape(len(state), *shape) for part, shape in zip(parts, self.shapes, strict=True))

    def __call__(self, state: Float[Array, "B N"], x: Inputs, observe: Observer = Gates.observe) -> Array:
        with jax.default_matmul_precision("highest"):
            links, _ = directly(self.weights, self.sizes[0], jnp.float32)
            return flatten(
                advance(self.cell, self.states(state), x[0], links.multiply, links.vectors, x[1], observe)[0]
            )


StepFunction = Callable[[Transition, Array, Inputs], Array]


def flatten(states: Sequence[Array]) -> Float[Array, "B N"]:
    """A cell's states side by side."""
    return jnp.concatenate([x.reshape(len(x), -1) for x in states], axis=-1)


def step(transition: Transition, state: Array, x: Inputs) -> Array:
    """The next state."""
    return transition(state, x)


def unsaturated_step(transition: Transition, state: Array, x: Inputs) -> Array:
    """`step` with every tanh and sigmoid held where neither its value nor its slope rounds to a limit.

    A gradient that is zero here too is zero in exact arithmetic.
    """

    def rule(equation: JaxprEqn, operands: list[Array]) -> Sequence[Array]:
        if equation.primitive.name in _SATURATING:
            fixed = lax.stop_gradient(operands[0])
            operands = [jnp.clip(fixed, -_UNSATURATED, _UNSATURATED) + (operands[0] - fixed)]
        return jaxprs.apply(equation, operands)

    return jaxprs.rewritten(step, rule)(transition, state, x)


class _MatrixProducts:
    """Tells, in the order in which a step computes, which results are products with a learned matrix.

    A product counts if it is with a matrix of `g.recur`, or if each element of its other operand meets several learned
    weights. So a matrix is known by what it does, whether it is written with `@`, with `einsum` or as a sum.
    """

    def __init__(self, weights: Wiring, varying: Any) -> None:
        # By identity, with the arrays kept so that no identity is used again.
        self._arrays = jax.tree.leaves((weights, varying))
        self._recurrent = set(map(id, jax.tree.leaves(weights.matrices)))
        self._learned = set(map(id, jax.tree.leaves(weights)))
        self._varying = set(map(id, jax.tree.leaves(varying)))
        self._before_broadcast: dict[int, int] = {}

    def sees(self, equation: JaxprEqn, operands: list[Array], results: Sequence[Array]) -> bool:
        """Takes note of one equation, and says whether it is such a product."""
        self._arrays += results
        given, made = set(map(id, operands)), set(map(id, results))
        if equation.primitive.name == "broadcast_in_dim":
            self._before_broadcast[id(results[0])] = self._distinct(operands[0])
        if not given & self._varying:
            self._learned |= made if given & self._learned else set()
            self._recurrent |= made if given & self._recurrent else set()
            return False
        self._varying |= made
        if not given & self._learned or equation.primitive.name not in ("mul", "dot_general"):
            return False
        (other,) = (x for x in operands if id(x) in self._varying)
        return bool(given & self._recurrent) or _multiplications(equation) > self._distinct(other)

    def _distinct(self, x: Array) -> int:
        return self._before_broadcast.get(id(x), np.size(x))


def _multiplications(equation: JaxprEqn) -> int:
    (summed, _), _ = equation.params.get("dimension_numbers", (((), ()), ()))
    left, result = (variable.aval.shape for variable in (equation.invars[0], equation.outvars[0]))  # type: ignore[attr-defined]
    return math.prod(result) * math.prod(left[axis] for axis in summed)


def split_paths(function: StepFunction, transition: Transition, carried: Array, gated: Array, x: Inputs) -> Array:
    """`function(transition, state, x)`, given the state twice.

    The Jacobian by `carried` is that of the carry: it holds every product with a learned matrix constant. That by
    `gated` is the rest. Neither is found as a difference, so each is accurate however much smaller it is.
    """
    products, tape = _MatrixProducts(transition.weights, (gated, x)), list[Sequence[Array] | None]()

    def record(equation: JaxprEqn, operands: list[Array]) -> Sequence[Array]:
        results = jaxprs.apply(equation, operands)
        tape.append(results if products.sees(equation, operands, results) else None)
        return results

    def replay(equation: JaxprEqn, operands: list[Array]) -> Sequence[Array]:
        return tape.pop(0) or jaxprs.apply(equation, operands)

    jaxprs.rewritten(function, record)(transition, gated, x)
    return jaxprs.rewritten(function, replay)(transition, carried, x)
