"""The declaration of one of a cell's states."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from gru_research.core.arguments import Size, conform, describe
from gru_research.core.errors import UserError

Shape = tuple[int, ...]
# The arrays of one layer's states, each with the batch as its first axis. The first is the output.
States = tuple[Array, ...]


def as_shape(given: Any, name: str) -> Shape:
    """A shape from one size or several. These messages have no full stop, since they become part of another."""
    sizes = given if isinstance(given, tuple | list) else (given,)
    return tuple(as_size(size, f"each size in {name}") for size in sizes)


def as_size(given: Any, name: str) -> int:
    """A whole number of at least 1, known while tracing."""
    try:
        return conform(given, Size, name)
    except UserError:
        raise Misfit(f"{name} must be a whole number, at least 1, not {describe(given)}") from None


class Misfit(UserError):
    """A cell or a block does not work at these sizes, though it may at others."""


@dataclasses.dataclass(frozen=True, eq=False)
class State:
    """One state of a cell.

    Either attribute may be a function. It is given the layer's width, and by name any of the cell's options and
    `input_size`.

    >>> memory = State(shape=lambda width, heads: (heads, width // heads, width // heads))

    Attributes:
        shape: The shape after the batch axis. By default, one number a unit.
        init: The value at the start and after a reset: a number, or an array that broadcasts to `shape`.
    """

    shape: Shape | int | Callable[..., Shape | int] = lambda width: (width,)
    init: Any = 0.0

    def resolve(self, name: str, width: int, named: Mapping[str, Any]) -> tuple[Shape, float | np.ndarray]:
        """The shape and the initial value in a layer of that `width`."""
        shape = as_shape(_evaluate(self.shape, name, width, named), f"the shape of the state {name!r}")
        with jax.ensure_compile_time_eval():
            init = np.asarray(_evaluate(self.init, name, width, named))
        if init.dtype.kind not in "biuf" or np.isnan(init).any():
            raise UserError(f"the state {name!r} must start from real numbers, not {describe(self.init)}")
        return shape, np.broadcast_to(init.astype(np.float32), shape) if init.ndim else float(init)


def _evaluate(given: Any, state: str, width: int, named: Mapping[str, Any]) -> Any:
    if not callable(given):
        return given
    parameters = list(inspect.signature(given).parameters.values())
    by_position = [width] if parameters and parameters[0].name not in named else []
    others = parameters[len(by_position) :]
    for parameter in others:
        if parameter.name not in named and parameter.default is parameter.empty:
            raise UserError(f"the state {state!r} asks for {parameter.name!r}, and may ask for {', '.join(named)}")
    return given(*by_position, **{each.name: named[each.name] for each in others if each.name in named})
