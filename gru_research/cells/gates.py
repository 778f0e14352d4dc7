"""The object `g` through which a cell function reaches its weights."""

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gru_research.cells.state import Misfit, Shape, as_shape, as_size
from gru_research.core.arguments import describe
from gru_research.core.errors import UserError

Activation = Callable[[Array], Array]
# (key, shape, dtype) -> array, as in `jax.nn.initializers`.
Initializer = Callable[..., Array]
# What an array starts from.
Init = float | Initializer


def _operand(x: Any, name: str) -> Array:
    # These messages have no full stop, since tracing puts them in a sentence about the cell.
    if x is None or isinstance(x, str | bytes | Mapping) or callable(x):
        raise UserError(f"{name} must be an array, not {describe(x)}")
    return jnp.asarray(x)


def _inexact(x: Array) -> Array:
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(float)


def sigmoid(x: Array) -> Array:
    """The logistic function."""
    return lax.logistic(_inexact(_operand(x, "the argument of sigmoid")))


def tanh(x: Array) -> Array:
    """The hyperbolic tangent."""
    return lax.tanh(_inexact(_operand(x, "the argument of tanh")))


def identity(x: Array) -> Array:
    """No activation."""
    return x


class Single(NamedTuple):
    """One projection, so that `(x,) = g.input("h")` and `x = g.input("h")` both work."""

    value: Array

    def __jax_array__(self) -> Array:
        return self.value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "aval":
            raise AttributeError(name)
        return getattr(self.value, name)

    def __neg__(self) -> Array:
        return -self.value


def _delegate(operation: Callable[[Any, Any], Array]) -> None:
    setattr(Single, f"__{operation.__name__}__", lambda self, other: operation(self.value, jnp.asarray(other)))
    setattr(Single, f"__r{operation.__name__}__", lambda self, other: operation(jnp.asarray(other), self.value))


for _operation in (operator.add, operator.sub, operator.mul, operator.truediv, operator.pow):
    _delegate(_operation)


@dataclasses.dataclass(frozen=True)
class Edits:
    """Changes to a cell's taps, as hashable pairs."""

    activations: tuple[tuple[str, Activation], ...] = ()
    clamps: tuple[tuple[str, float], ...] = ()
    cuts: tuple[str, ...] = ()


class Linear(NamedTuple):
    """The maps that one call of `g.input` or `g.recur` asks for.

    Attributes:
        width: Of each result.
        heads: The blocks on the diagonal of each matrix.
        init: What each matrix starts from. None: the default.
        bias: What each bias starts from. None: there is no bias.
    """

    width: int
    heads: int
    init: Init | None
    bias: Init | None = None

    def matrix_shape(self, inputs: int) -> Shape:
        """The shape in which a matrix is stored: `[inputs, width]`, or with several heads only its blocks."""
        if inputs % self.heads or self.width % self.heads:
            raise Misfit(f"{self.heads} heads do not divide a map from {inputs} to {self.width} units")
        block = inputs // self.heads, self.width // self.heads
        return block if self.heads == 1 else (self.heads, *block)


def checked_init(init: Any, call: str) -> Any:
    """`init`, if an array can start from it: an initialiser, a finite number, or an array of such."""
    if callable(init) or isinstance(init, Array):
        return init
    values = np.asarray(init)
    if values.dtype.kind not in "biuf" or not np.isfinite(values).all():
        raise UserError(f"{call} starts from a finite number or an initialiser, not {describe(init)}")
    return init


@dataclasses.dataclass(frozen=True)
class Gates:
    """What a cell function may ask for. Each backend makes one from its own ways to answer.

    Attributes:
        width: The layer's width.
        read: The step's raw input.
        project: The input projections with the given names, bias included.
        multiply: An operand's products with the recurrent matrices of the given names.
        look_up: A learned array, given its kind, name, shape and initial value.
        observe: Sees, and may change, the value at each tap. Its flag says whether the tap is a `gate`.
        edits: The replaced activations, clamps and cuts of the cell.
    """

    width: int
    read: Callable[[], Array]
    project: Callable[[tuple[str, ...], Linear], Sequence[Array]]
    multiply: Callable[[Array, tuple[str, ...], Linear], Sequence[Array]]
    look_up: Callable[[str, str, Shape, Init], Array]
    observe: Callable[[str, Array, bool], Array] = lambda name, x, is_gate: x
    edits: Edits = Edits()

    @property
    def x(self) -> Array:
        """The step's raw input, `[B, D]`."""
        return self.read()

    def input(
        self, *names: str, width: int | None = None, heads: int = 1, bias: bool | Init = True, init: Init | None = None
    ) -> tuple[Array, ...]:
        """One affine map of the step's input for each name.

        Args:
            *names: The names of the maps.
            width: Of each result. By default, the layer's.
            heads: With more than one, each matrix is block-diagonal.
            bias: False for none. A number or an initialiser is what each bias starts from.
            init: The initialiser of each matrix. By default, Glorot uniform.
        """
        start = (0.0 if bias else None) if isinstance(bias, bool) else checked_init(bias, "a bias of g.input")
        return _unpackable(self.project(names, self._linear("g.input", width, heads, init)._replace(bias=start)))

    def recur(
        self, operand: Array, *names: str, width: int | None = None, heads: int = 1, init: Init | None = None
    ) -> tuple[Array, ...]:
        """The product of a `[B, any width]` operand with one matrix for each name, taken as one joined product.

        The other arguments are those of `input`. A matrix starts orthogonal by default.
        """
        operand = _operand(operand, "the first argument of g.recur")
        return _unpackable(self.multiply(operand, names, self._linear("g.recur", width, heads, init)))

    def vector(self, name: str, init: Init = 0.0) -> Array:
        """A learned vector with one element a unit, `[1, width]`. `init` is a number or a JAX initialiser."""
        return self.look_up("vector", name, (self.width,), checked_init(init, f"g.vector({name!r})"))

    def param(self, name: str, shape: Sequence[int] | int, init: Init = 0.0) -> Array:
        """A learned array of any shape."""
        call = f"g.param({name!r})"
        return self.look_up("param", name, as_shape(shape, f"the shape of {call}"), checked_init(init, call))

    def _linear(self, call: str, width: int | None, heads: int, init: Init | None) -> Linear:
        width = self.width if width is None else as_size(width, f"the width of {call}")
        init = None if init is None else checked_init(init, f"a matrix of {call}")
        return Linear(width, as_size(heads, f"the heads of {call}"), init)

    def tap(self, name: str, x: Array) -> Array:
        """Names the value `x`, so that it can be recorded, clamped, or have its gradient cut."""
        return self._tap(name, _operand(x, "the second argument of g.tap"), False)

    def gate(self, name: str, x: Array, activation: Activation) -> Array:
        """A tap of `activation(x)`, whose activation the config may replace."""
        x = _operand(x, "the second argument of g.gate")
        activation = dict(self.edits.activations).get(name, activation)
        if not callable(activation):
            raise UserError(f"the activation of {name!r} must be a function, such as tanh, not {describe(activation)}")
        return self._tap(name, activation(x), True)

    def _tap(self, name: str, x: Array, is_gate: bool) -> Array:
        clamps: Mapping[str, float] = dict(self.edits.clamps)
        if name in clamps:
            x = lax.full(x.shape, clamps[name], x.dtype)
        elif name in self.edits.cuts:
            x = lax.stop_gradient(x)
        return self.observe(name, x, is_gate)


def _unpackable(parts: Sequence[Array]) -> tuple[Array, ...]:
    return Single(*parts) if len(parts) == 1 else tuple(parts)
