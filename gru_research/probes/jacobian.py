"""How a layer stretches and shrinks changes of its state: singular values and Lyapunov exponents."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from gru_research.probes.recording import Trajectory
from gru_research.probes.transition import Transition

# Rounding in a float64 product hides singular values that are smaller than the largest by more than this.
_RESOLUTION = 1e-12
_SEQUENCES = 4
# Each step of the product costs the cube of the state's size.
_LARGEST_STATE = 2048

_log = logging.getLogger(__name__)


def _push(transition: Transition, x: Any, state: Array, directions: Float[Array, "K B N"]) -> Float[Array, "K B N"]:
    return jax.vmap(lambda direction: jax.jvp(lambda state: transition(state, x), (state,), (direction,))[1])(
        directions
    )


@jax.jit
def _transposed_jacobian(transition: Transition, x: Any, state: Float[Array, "1 N"]) -> Float[Array, "N N"]:
    return _push(transition, x, state, jnp.eye(state.shape[1], dtype=state.dtype)[:, None])[:, 0]


def _log10_singular_values(matrix: np.ndarray) -> np.ndarray:
    if not np.isfinite(matrix).all():
        return np.full(len(matrix), np.nan)
    values = np.linalg.svd(matrix, compute_uv=False)
    with np.errstate(divide="ignore"):
        return np.where(values >= _RESOLUTION * values[0], np.log10(values), np.nan)


def singular_values(trajectory: Trajectory, steps: Sequence[int]) -> dict[int, np.ndarray]:
    """For each k in `steps`, log10 of the singular values of the Jacobian over the longest sequence's last k steps.

    They fall from the largest. NaN stands for one under 1e-12 of the largest. A k beyond the sequence is cut to it.
    """
    if steps and (size := trajectory.before.shape[-1]) > _LARGEST_STATE:
        _log.info(f"A state of {size:,} numbers gets no singular values: the limit is {_LARGEST_STATE:,}.")
        return {}
    row = trajectory.real.sum(0).argmax()
    times = np.flatnonzero(trajectory.real[:, row])[::-1][: max(steps, default=0)]
    inputs, before = jax.tree.map(lambda x: np.asarray(x)[times, row : row + 1], (trajectory.inputs, trajectory.before))
    product, log10_scale, found = np.eye(before.shape[-1]), 0.0, {}
    for k, state in enumerate(before):
        x = jax.tree.map(lambda x, k=k: x[k], inputs)
        product = np.asarray(_transposed_jacobian(trajectory.transition, x, state), np.float64) @ product
        if 0 < (peak := np.abs(product).max()) < np.inf:
            product, log10_scale = product / peak, log10_scale + np.log10(peak)
        if k + 1 in steps or k + 1 == len(times):
            found[k + 1] = _log10_singular_values(product) + log10_scale
    return found


@functools.partial(jax.jit, static_argnames="count")
def _stretches(transition: Transition, inputs: Any, before: Array, count: int) -> Float[Array, "T B K"]:
    def step(basis: Float[Array, "B N K"], now: Any) -> tuple[Array, Array]:
        basis, triangle = jnp.linalg.qr(_push(transition, now[0], now[1], basis.transpose(2, 0, 1)).transpose(1, 2, 0))
        return basis, jnp.abs(jnp.diagonal(triangle, axis1=1, axis2=2))

    start = np.linalg.qr(np.random.default_rng(0).standard_normal((*before.shape[1:], count)))[0]
    return lax.scan(step, jnp.asarray(start, jnp.float32), (inputs, before))[1]


def lyapunov_exponents(trajectory: Trajectory, count: int) -> np.ndarray:
    """The `count` largest exponents, in nats a step, by repeated QR decomposition along the longest sequences.

    The first fifth of each sequence only turns the basis towards the leading directions, and is not counted.
    """
    if count < 1:
        return np.zeros(0)
    trajectory = trajectory.without_restarts()
    rows = np.argsort(-trajectory.real.sum(0), kind="stable")[:_SEQUENCES]
    inputs, before, real = jax.tree.map(
        lambda x: np.asarray(x)[:, rows], (trajectory.inputs, trajectory.before, trajectory.real)
    )
    stretches = np.asarray(_stretches(trajectory.transition, inputs, before, min(count, before.shape[-1])), np.float64)
    with np.errstate(divide="ignore"):
        return -np.sort(-np.log(stretches[real & (real.cumsum(0) > real.sum(0) // 5)]).mean(0))
