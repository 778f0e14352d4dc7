"""Vectors with an exponent of their own, so that a gradient can shrink or grow for any number of steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

# The exponent of a zero vector: it loses every comparison, and sums of two still fit an int32.
_ZERO = -(2**29)
# A band is this many binary digits wide and lies about 1, which leaves a factor of 1e18 to spare on either side.
_BAND = 80


class Scaled(NamedTuple):
    """`values * 2 ** exponent`. Scaling by powers of two is exact, so it adds no error however often it is done."""

    values: Float[Array, "*rows N"]
    exponent: Int[Array, "*rows 1"]


def _power_of_two(exponent: Array) -> Array:
    return lax.bitcast_convert_type(jnp.clip(exponent + 127, 0, 254) << 23, jnp.float32)


def scaled(values: Array, exponent: Array | int = 0) -> Scaled:
    """`values * 2 ** exponent`, with the largest element of each row brought near 1."""
    peak = jnp.abs(values).max(-1, keepdims=True)
    # What `jnp.frexp` gives, in far fewer operations to compile.
    shift = jnp.where(jnp.isfinite(peak), jnp.minimum((lax.bitcast_convert_type(peak, jnp.int32) >> 23) - 126, 126), 0)
    return Scaled(values * _power_of_two(-shift), jnp.where(peak == 0, _ZERO, exponent + shift))


def zeros(shape: tuple[int, ...]) -> Scaled:
    """Zero vectors."""
    return Scaled(jnp.zeros(shape, jnp.float32), jnp.full((*shape[:-1], 1), _ZERO, jnp.int32))


def add(a: Scaled, b: Scaled) -> Scaled:
    """The sum of two that `scaled` has made."""
    top = jnp.maximum(a.exponent, b.exponent)
    return scaled(a.values * _power_of_two(a.exponent - top) + b.values * _power_of_two(b.exponent - top), top)


def norm(x: Scaled) -> Scaled:
    """The Euclidean norm of each row."""
    return Scaled(jnp.linalg.norm(x.values, axis=-1, keepdims=True), x.exponent)


def unscaled(x: Scaled) -> Array:
    """The plain array, with what float32 cannot hold rounded to zero."""
    return x.values * _power_of_two(x.exponent)


def map_scaled(function: Callable[..., Any], *trees: Any) -> Any:
    """`jax.tree.map` with each `Scaled` as a leaf."""
    return jax.tree.map(function, *trees, is_leaf=lambda x: isinstance(x, Scaled))


def through(linear: Callable[[Any], Any], given: Any) -> Any:
    """Applies a linear function between trees of plain arrays to a tree of `Scaled` ones.

    The function may mix rows of very different sizes. So rows are taken in bands of like size, from the largest down.
    Each band goes through on its own, and the results are summed.
    """
    given = map_scaled(lambda x: scaled(*x), given)

    def largest_up_to(limit: Array) -> Array:
        tops = map_scaled(lambda x: jnp.where(x.exponent <= limit, x.exponent, _ZERO).max(), given)
        return jnp.stack(jax.tree.leaves(tops)).max()

    def add_band(state: tuple[Array, Any]) -> tuple[Array, Any]:
        top, total = state
        middle, bottom = top - _BAND // 2, top - _BAND

        def in_band(x: Scaled) -> Array:
            inside = (bottom < x.exponent) & (x.exponent <= top)
            return jnp.where(inside, unscaled(Scaled(x.values, x.exponent - middle)), 0)

        results = linear(map_scaled(in_band, given))
        return largest_up_to(bottom), map_scaled(lambda old, new: add(old, scaled(new, middle)), total, results)

    shapes = jax.eval_shape(linear, map_scaled(lambda x: x.values, given))
    start = largest_up_to(jnp.int32(-_ZERO)), jax.tree.map(lambda x: zeros(x.shape), shapes)
    return lax.while_loop(lambda state: state[0] > _ZERO, add_band, start)[1]


def natural_log(x: Scaled) -> np.ndarray:
    """The logarithm of each `norm`, in float64 on the host."""
    with np.errstate(divide="ignore"):
        return (np.log(np.asarray(x.values, np.float64)) + np.log(2) * np.asarray(x.exponent))[..., 0]
