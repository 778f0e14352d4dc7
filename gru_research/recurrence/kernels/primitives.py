"""The primitives of JAX that a warpgroup can do on its own tiles, and how those that Mosaic GPU lacks are rewritten."""

import functools
import itertools
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gru_research.recurrence.kernels.program import NATIVE

TRANSPARENT = ("broadcast_in_dim", "copy", "name", "stop_gradient")
RESHAPES = ("reshape", "squeeze")
REARRANGEMENTS = ("concatenate", "pad", "slice", "split")
CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")


def _power(x: Array, y: int) -> Array:
    product = functools.reduce(operator.mul, [x] * abs(y)) if y else jnp.ones_like(x)
    return 1 / product if y < 0 else product


def _convert(x: Array, new_dtype: Any, **_: Any) -> Array:
    if x.dtype == new_dtype:
        return x
    if new_dtype == jnp.bool_:
        return x != 0
    return lax.select(x, jnp.ones(x.shape, new_dtype), jnp.zeros(x.shape, new_dtype))


REWRITES: dict[str, Callable[..., Array]] = {
    "add_any": lambda x, y: x + y,
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "convert_element_type": _convert,
    "expm1": lambda x, **_: lax.exp(x) - 1,
    "integer_pow": _power,
    "is_finite": lambda x: lax.abs(x) < np.inf,
    "log1p": lambda x, **_: lax.log(1 + x),
    # No division, which is slow. The usual form in tanh is off by 2e-4 on a GPU, too much for a gate at 0.999.
    "logistic": lambda x, **_: lax.rsqrt(1 + lax.exp(-x)) ** 2,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "square": lambda x: x * x,
}


def called(equation: Any) -> Any:
    """The jaxpr that stands for one of the `CALLS`."""
    jaxpr = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
    origin = getattr(jaxpr, "jaxpr", jaxpr).debug_info
    # JAX computes this, in the derivative of `erf`, from the bits of its argument.
    if origin.func_name == "exp_neg_sq" and Path(origin.func_filename).is_relative_to(jax.__path__[0]):
        return jax.make_jaxpr(lambda x: lax.exp(-x * x))(equation.invars[0].aval)
    return jaxpr


def without_leading_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Shapes that are equal in this form lie alike in tiles."""
    return tuple(itertools.dropwhile(lambda length: length == 1, shape))


def objection(equation: Any, units: int) -> str | None:
    """What an equation does that needs more than a warpgroup's own tiles, or None."""
    name, params = equation.primitive.name, equation.params
    before = equation.invars[0].aval if equation.invars else None
    if name == "broadcast_in_dim":
        assert before
        stays_last = before.size == 1 or params["broadcast_dimensions"][-1] == len(params["shape"]) - 1
        return None if stays_last and len(params["shape"]) <= 2 else "an axis after that of the units"
    if name in RESHAPES:
        assert before
        same = without_leading_ones(before.shape) == without_leading_ones(equation.outvars[0].aval.shape)
        return None if same and (name == "squeeze" or not params["dimensions"]) else f"the primitive `{name}`"
    if name in REARRANGEMENTS:
        return None if _moves_whole_gates(equation, units) else f"`{name}` on parts of a gate"
    if name == "exchange" or name in (*NATIVE, *REWRITES, *TRANSPARENT):
        return None
    what = "a reduction over units" if name.startswith(("reduce", "cum", "arg")) else "the primitive"
    return f"{what} `{name}`"


def _moves_whole_gates(equation: Any, units: int) -> bool:
    """Whether one of the `REARRANGEMENTS` leaves the rows alone, and cuts only between gates."""
    name, params = equation.primitive.name, equation.params
    arrays = equation.invars[:1] if name == "pad" else equation.invars
    shapes = [variable.aval.shape for variable in (*arrays, *equation.outvars)]
    if len({shape[:-1] for shape in shapes}) > 1 or not all(shape and shape[-1] for shape in shapes):
        return False
    cuts = [shape[-1] for shape in shapes]
    if name == "slice":
        cuts.append(params["start_indices"][-1])
        if set(params["strides"] or ()) - {1}:
            return False
    if name == "pad":
        *of_rows, (before, after, between) = params["padding_config"]
        cuts.append(before)
        if any(map(any, of_rows)) or between or min(before, after) < 0:
            return False
    return not any(cut % units for cut in cuts)
