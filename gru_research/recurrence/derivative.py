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
from jax.extend.core import Literal, jaxprs_in_params

# A long step survives float32 arithmetic inside the function, and a short one a kink nearby. One has to agree.
_STEPS = (1e-5, 1e-7, 1e-3)
_CALLS = ("jit", "closed_call", "checkpoint", "remat2")
_CONTROL_FLOW = ("scan", "while", "cond")

Arrays = Mapping[str, Any]


def _evaluate(function: Any, arguments: Sequence[Array], stop: Callable[[Array], Array]) -> list[Array]:
    """Runs a jaxpr, with `stop` in place of each `stop_gradient`."""
    jaxpr = getattr(function, "jaxpr", function)
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*getattr(function, "consts", ()), *arguments), strict=True))

    def read(atoms: Sequence[Any]) -> list[Array]:
        return [atom.val if isinstance(atom, Literal) else known[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        primitive, operands = equation.primitive, read(equation.invars)
        if primitive.name == "stop_gradient":
            results = [stop(*operands)]
        elif primitive.name in _CALLS:
            results = _evaluate(equation.params.get("jaxpr") or equation.params["call_jaxpr"], operands, stop)
        else:
            results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
            results = results if primitive.multiple_results else [results]
        known.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def cuts_in_control_flow(jaxpr: Any, inside: bool = False) -> bool:
    """Whether there is a `stop_gradient` in a loop or a branch, where it cannot be held constant."""
    return any(
        (inside and equation.primitive.name == "stop_gradient")
        or any(
            cuts_in_control_flow(inner, inside or equation.primitive.name in _CONTROL_FLOW)
            for inner in jaxprs_in_params(equation.params)
        )
        for equation in jaxpr.eqns
    )


def derivative_errors(function: Callable[[Arrays], Any], point: Arrays) -> dict[str, float]:
    """For each array of `point`, the relative error of autodiff along a random direction."""
    rng = np.random.default_rng(2)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        # A step off the point, which may lie on a kink: a ReLU's state is often exactly 0.
        point = {name: np.asarray(x, np.float64) + 1e-4 * rng.random(np.shape(x)) for name, x in point.items()}
        traced = jax.make_jaxpr(function)(point)
        cotangents = [rng.normal(size=x.shape) for x in traced.out_avals]

        def total(results: Sequence[Array]) -> Array:
            return jnp.stack([jnp.vdot(*pair) for pair in zip(results, cotangents, strict=True)]).sum()

        @jax.jit
        def value_at(moved: Arrays) -> Array:
            constants: list[Array] = []

            def record(x: Array) -> Array:
                constants.append(x)
                return x

            _evaluate(traced, jax.tree.leaves(point), record)
            return total(_evaluate(traced, jax.tree.leaves(moved), lambda _: constants.pop(0)))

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
