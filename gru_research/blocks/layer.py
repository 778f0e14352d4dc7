"""The object `b` through which a block function reaches its cell, its weights and its past."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, lax
from jax.nn import initializers
from jaxtyping import Bool, Float, Int

from gru_research.blocks.history import History, Past
from gru_research.cells.gates import Init, checked_init
from gru_research.cells.state import Shape, as_shape, as_size
from gru_research.cells.tracing import check_name
from gru_research.core.errors import UserError
from gru_research.core.numerics import widen

_LECUN = initializers.lecun_normal()


class StackPosition(NamedTuple):
    """Where a layer stands: its `number` from 0, in a stack of so many `layers` of one `width`."""

    number: int
    layers: int
    width: int
    bidirectional: bool


class Supplier(Protocol):
    """Answers a block's requests: while it is traced, on a whole sequence, or inside a decoder's loop."""

    def look_up(self, name: str, shape: Shape, init: Init) -> Array:
        """A learned array."""

    def multiply(self, name: str, x: Array, width: int, init: Init) -> Array:
        """The product with a learned matrix."""

    def recur(self, x: Array, width: int) -> Array:
        """The outputs of the layer's cell."""

    def drop(self, number: int, x: Array) -> Array:
        """The block's dropout of that number, from 0."""


class Layer:
    """What a block function may ask for. Arrays are time-major: `[T, B, ...]`.

    Attributes:
        number: Of this layer, from 0.
        layers: In the stack.
        width: `model.hidden_size`.
        bidirectional: Whether the cell reads in both directions.
    """

    def __init__(self, place: StackPosition, supplier: Supplier, history: History) -> None:
        self.number, self.layers, self.width, self.bidirectional = place
        self._supplier, self._history, self._drops = supplier, history, 0

    @property
    def mask(self) -> Bool[Array, "T B"]:
        """Which steps are real."""
        return self._history.mask

    @property
    def position(self) -> Int[Array, "T B"]:
        """How many steps of its sequence come before each step."""
        return self._history.position()

    def cell(self, x: Float[Array, "T B D"], width: int | None = None) -> Float[Array, "T B O"]:
        """Runs the cell over `x`, by default at the layer's width. Two directions lie side by side. At most once."""
        return self._supplier.recur(self._steps(x, "b.cell"), self._width(width))

    def param(self, name: str, shape: Sequence[int] | int, init: Init = 0.0) -> Array:
        """A learned array of any shape. `init` is a number or a JAX initialiser."""
        call = f"b.param({name!r})"
        return self._supplier.look_up(name, as_shape(shape, f"the shape of {call}"), checked_init(init, call))

    def dense(self, name: str, x: Array, width: int | None = None, *, bias: bool = True, init: Init = _LECUN) -> Array:
        """An affine map of the last axis, by default to the layer's width."""
        y = widen(self._supplier.multiply(name, x, self._width(width), checked_init(init, f"b.dense({name!r})")))
        return y + self._along_units(f"{name}_bias", y, 0.0) if bias else y

    def norm(self, name: str, x: Array) -> Array:
        """RMS normalisation of the last axis (Zhang and Sennrich 2019), with a learned gain."""
        x = widen(x)
        return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * self._along_units(f"{name}_gain", x, 1.0)

    def dropout(self, x: Float[Array, "T B D"]) -> Array:
        """`x` under `model.dropout.vertical`. Each call has a mask of its own."""
        self._drops += 1
        return self._supplier.drop(self._drops - 1, self._steps(x, "b.dropout"))

    def past(self, name: str, x: Float[Array, "T B ..."], steps: int) -> Past:
        """Lets each step look at its own `x` and that of up to `steps` before it, across calls too."""
        check_name(name, "b.past", name in self._history.after)
        if x.shape[:2] != self.mask.shape:
            raise UserError("b.past takes an array of the shape [time, batch, ...]")
        return self._history.past(name, x, as_size(steps, "the steps of b.past"))

    def convolve(self, name: str, x: Float[Array, "T B D"], size: int) -> Array:
        """A causal convolution over `size` steps, each unit by itself."""
        x = self._steps(x, "b.convolve")
        kernel = self.param(f"{name}_kernel", (size, x.shape[-1]), _LECUN)[:, None, None]
        total = kernel[0] * x + self._along_units(f"{name}_bias", x, 0.0)
        if size > 1:
            past = self.past(name, x, size - 1)
            padded = jnp.pad(past.values, [(size - 1 + len(x) - len(past.values), 0), (0, 0), (0, 0)])
            for lag in range(1, size):
                earlier = padded[size - 1 - lag :][: len(x)]
                total += kernel[lag] * jnp.where(past.reach[..., None] >= lag, earlier, 0)
        return total

    def _width(self, width: int | None) -> int:
        return self.width if width is None else as_size(width, "a width")

    def _steps(self, x: Array, call: str) -> Array:
        if x.ndim != 3 or x.shape[:2] != self.mask.shape:
            raise UserError(f"{call} takes an array of the shape [time, batch, features]")
        return x

    def _along_units(self, name: str, x: Array, init: float) -> Array:
        return lax.broadcast_to_rank(self.param(name, x.shape[-1], init), x.ndim)
