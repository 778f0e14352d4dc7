"""How long each unit remembers: the rate at which the carry shrinks a change of that unit, wherever it has moved."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from gru_research.probes.carry import split_paths
from gru_research.probes.recording import Trajectory
from gru_research.probes.transition import Transition

# Where the carry mixes units, each one that is followed needs a whole state. Together they hold this many numbers.
_FOLLOWED_SIZE, _FEWEST_FOLLOWED = 2**18, 16


class HalfLives(NamedTuple):
    """The half-life of each unit in `steps`. Without a carry they are 0, and there is nothing to report."""

    steps: np.ndarray
    has_carry: bool


class _Diagonal(NamedTuple):
    """For each element of the state, over all real steps.

    Attributes:
        log_kept: The sum of the logarithms of the carry's diagonal.
        read: Whether the carry ever reads its old value.
        mixed: Whether the carry ever brings it that of another element.
    """

    log_kept: Float[Array, " N"]
    read: Bool[Array, " N"]
    mixed: Bool[Array, " N"]


def _linear_carry(transition: Transition, x: Any, state: Array) -> Any:
    """The function that multiplies by the carry's Jacobian at one step."""
    return jax.linearize(lambda carried: split_paths(Transition.advance, transition, carried, state, x), state)[1]


@jax.jit
def _diagonal(transition: Transition, inputs: Any, before: Array) -> _Diagonal:
    rng, (_, rows, size) = np.random.default_rng(0), before.shape
    # Scaling by powers of two is exact, so a diagonal Jacobian gives exactly what it gives for ones, times these.
    uneven = 2.0 ** (rng.permuted(np.tile(np.arange(size), (rows, 1)), axis=1) % 16).astype(np.float32)
    random = rng.standard_normal((rows, size), np.float32)

    def one_step(now: Any) -> _Diagonal:
        x, state = now
        carry, real = _linear_carry(transition, x, state), x[1].mask
        kept, (read,) = carry(jnp.ones_like(state)), jax.linear_transpose(carry, state)(random)
        mixed = jnp.abs(carry(uneven) / uneven - kept) > 1e-5 * jnp.abs(kept) + 1e-30
        return _Diagonal(
            jnp.where(real, jnp.log(jnp.abs(kept)), 0).sum(0), *((real & y).any(0) for y in (read != 0, mixed))
        )

    log_kept, read, mixed = lax.map(one_step, (inputs, before))
    return _Diagonal(log_kept.sum(0), read.any(0), mixed.any(0))


@jax.jit
def _followed(transition: Transition, inputs: Any, before: Array, units: Array, memory: Array) -> Float[Array, " K"]:
    """For each of `units`, the summed logarithm of how much of a change in it is left in the elements `memory`."""
    _, rows, size = before.shape

    def one_step(changes: Float[Array, "K B N"], now: Any) -> tuple[Array, Array]:
        x, state = now
        changes = jnp.where(memory[None, None], jax.vmap(_linear_carry(transition, x, state))(changes), 0)
        lengths = jnp.linalg.norm(changes, axis=-1, keepdims=True)
        logs = jnp.where(x[1].mask[None], jnp.log(lengths), 0)
        return changes / jnp.where(lengths > 0, lengths, 1), logs.sum((1, 2))

    start = jnp.broadcast_to(jax.nn.one_hot(units, size, dtype=jnp.float32)[:, None], (len(units), rows, size))
    return lax.scan(one_step, start, (inputs, before))[1].sum(0)


def half_lives(trajectory: Trajectory) -> HalfLives:
    """For each unit, the steps in which the carry halves what it holds: ln 0.5 / mean ln z for a GRU.

    It is infinite where nothing decays. A state that the carry never reads holds no memory, and is left out. Where the
    other states have one shape, a unit is a place in all of them, and the slowest counts. Otherwise each element is a
    unit. Of a large state whose elements mix, a fixed sample is followed.
    """
    trajectory = trajectory.without_restarts()
    transition, arguments = trajectory.transition, (trajectory.transition, trajectory.inputs, trajectory.before)
    diagonal = jax.device_get(_diagonal(*arguments))
    is_memory = [part.any() for part in np.split(diagonal.read, np.cumsum(transition.sizes)[:-1])]
    if not any(is_memory):
        return HalfLives(np.zeros(transition.sizes[0]), False)

    memory = np.repeat(is_memory, transition.sizes)
    units = np.flatnonzero(memory)
    if diagonal.mixed[units].any():
        most = max(_FOLLOWED_SIZE // len(memory), _FEWEST_FOLLOWED)
        units = np.sort(np.random.default_rng(0).permutation(units)[:most])
        log_kept = np.asarray(_followed(*arguments, units, memory))
    else:
        log_kept = diagonal.log_kept[units]
    shapes = [shape for shape, kept in zip(transition.shapes, is_memory, strict=True) if kept]
    if len(set(shapes)) == 1 and len(units) == memory.sum():
        log_kept = log_kept.reshape(len(shapes), -1).max(0)

    decay = -log_kept.astype(np.float64) / trajectory.real.sum()
    with np.errstate(divide="ignore"):
        return HalfLives(np.where(decay <= 0, np.inf, np.log(2) / decay), True)
