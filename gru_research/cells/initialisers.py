"""Initialisers that papers use and JAX lacks."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from gru_research.cells.gates import Initializer, identity


def uniform_through(function: Callable[[Array], Array], low: float, high: float) -> Initializer:
    """`function` of numbers that are uniform between `low` and `high`."""
    return lambda key, shape, dtype: function(jax.random.uniform(key, shape, dtype, low, high))


def uniform_within(bound: float) -> Initializer:
    """Uniform between minus and plus `bound`."""
    return uniform_through(identity, -bound, bound)


def from_3_to_6(key: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """The forget biases of the xLSTM, evenly spaced."""
    return jnp.linspace(3, 6, shape[0], dtype=dtype)
