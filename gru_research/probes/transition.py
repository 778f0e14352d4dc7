"""One step of a layer as a map between flat states."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jaxtyping import Float

from gru_research.cells.definition import Cell
from gru_research.cells.gates import Gates
from gru_research.cells.state import States
from gru_research.core import jaxprs
from gru_research.models.decoder_probing import TwoCells
from gru_research.recurrence.ops import Invariants, direct_ops
from gru_research.recurrence.step import Inputs, Observer, take_step

_SATURATING = ("tanh", "logistic")


@functools.partial(jax.tree_util.register_dataclass, data_fields=["weights"], meta_fields=["cell", "shapes"])
@dataclasses.dataclass(frozen=True)
class Transition:
    """A cell with its weights: the map from one `[B, N]` state to the next.

    Attributes:
        shapes: That of each of the cell's states, after the batch axis.
    """

    cell: Cell | TwoCells
    shapes: tuple[tuple[int, ...], ...]
    weights: Invariants

    @property
    def sizes(self) -> list[int]:
        """How much of N each state takes."""
        return [math.prod(shape) for shape in self.shapes]

    @property
    def intermediate_size(self) -> int:
        """How much of N, at its start, is an output from the middle of the step, and no state."""
        return self.sizes[0] if isinstance(self.cell, TwoCells) else 0

    @property
    def output_size(self) -> int:
        """How much of N, at its start, leaves the layer at each step."""
        return self.intermediate_size + self.sizes[0]

    def states(self, state: Float[Array, "B N"]) -> States:
        """The inverse of `flatten`."""
        parts = jnp.split(state, np.cumsum(self.sizes)[:-1], axis=-1)
        return tuple(part.reshape(len(state), *shape) for part, shape in zip(parts, self.shapes, strict=True))

    def advance(self, states: States, x: Inputs, observe: Observer = Gates.observe) -> States:
        """The next states, each in its own shape."""
        step = self.cell if isinstance(self.cell, TwoCells) else functools.partial(take_step, self.cell)
        with jax.default_matmul_precision("highest"):
            return step(direct_ops(self.weights, self.sizes[0], jnp.float32)[0], states, *x, observe)[0]

    def __call__(self, state: Float[Array, "B N"], x: Inputs, observe: Observer = Gates.observe) -> Array:
        return flatten(self.advance(self.states(state), x, observe))


StepFunction = Callable[[Transition, States, Inputs], Sequence[Array]]


def flatten(states: Sequence[Array]) -> Float[Array, "B N"]:
    """A cell's states side by side."""
    return jnp.concatenate([x.reshape(len(x), -1) for x in states], axis=-1)


def limited(limit: Array | float) -> StepFunction:
    """`Transition.advance`, with the argument of every tanh and sigmoid held within `limit`, and its slope kept."""

    def rule(equation: JaxprEqn, operands: list[Array]) -> Sequence[Array]:
        if equation.primitive.name in _SATURATING:
            x, fixed = operands[0], lax.stop_gradient(operands[0])
            operands = [jnp.where(jnp.abs(fixed) > limit, jnp.sign(fixed) * limit + (x - fixed), x).astype(x.dtype)]
        return jaxprs.apply(equation, operands)

    return jaxprs.rewritten(Transition.advance, rule)
