"""Holds autodiff to a central difference in float64, which catches a wrong hand-written derivative.

A value under `stop_gradient` counts as a constant on both sides. So a deliberate cut passes, and so does the one inside
`softmax`, while everything else in the function is still checked.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from gru_research.core import jaxprs

# A long step survives float32 arithmetic inside the function, and a short one a kink nearby. One has to agree.
_STEPS = (1e-5, 1e-7, 1e-3)

NamedArrays = Mapping[str, Any]


def _with_stops(
    function: Callable[[NamedArrays], Sequence[Array]], stop: Callable[[Array], Array]
) -> Callable[..., Any]:
    """`function`, with `stop` in place of each `stop_gradient`."""

    def rule(equation: JaxprEqn, operands: list[Array]) -> Sequence[Array]:
        return [stop(*operands)] if equation.primitive.name == "stop_gradient" else jaxprs.apply(equation, operands)

    return jaxprs.rewritten(function, rule)


def derivative_errors(function: Callable[[NamedArrays], Any], point: NamedArrays) -> dict[str, float]:
    """For each array of `point`, the relative error of autodiff along a random direction."""
    rng = np.random.default_rng(2)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        # A step off the point, which may lie on a kink: a ReLU's state is often exactly 0.
        point = {name: np.asarray(x, np.float64) + 1e-4 * rng.random(np.shape(x)) for name, x in point.items()}
        cotangents = [rng.normal(size=x.shape) for x in jax.tree.leaves(jax.eval_shape(function, point))]

        def total(results: Sequence[Array]) -> Array:
            return jnp.stack([jnp.vdot(*pair) for pair in zip(results, cotangents, strict=True)]).sum()

        @jax.jit
        def value_at(moved: NamedArrays) -> Array:
            constants: list[Array] = []

            def record(x: Array) -> Array:
                constants.append(x)
                return x

            _with_stops(function, record)(jax.tree.map(jnp.asarray, point))
            return total(_with_stops(function, lambda _: constants.pop(0))(moved))

        gradient = jax.device_get(jax.jit(jax.grad(lambda x: total(jax.tree.leaves(function(x)))))(point))
        rounding = 1e-5 * max(float(np.linalg.norm(x)) for x in gradient.values()) + 1e-6

        def error(name: str) -> float:
            direction = rng.normal(size=np.shape(point[name]))
            slope, scale = np.vdot(gradient[name], direction), np.linalg.norm(gradient[name]) + rounding

            def difference(step: float) -> float:
                above, below = (value_at({**point, name: point[name] + s * direction}) for s in (step, -step))
                return (float(above) - float(below)) / (2 * step)

            errors = np.abs([difference(step) - slope for step in _STEPS]) / scale
            return float(np.nan_to_num(errors, nan=np.inf).min())

        return {name: error(name) for name in point}
