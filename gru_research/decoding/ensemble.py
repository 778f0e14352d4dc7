"""Several models as one step function."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from gru_research.core.mesh import Shards
from gru_research.decoding.beam import NOTHING, Prediction, SearchStep

Combination = Literal["probability", "log_probability", "vote"]

# Under "vote", the mean probability counts this much: enough to break ties and to fill a beam.
_TIE_BREAK = 1e-3


def combine(
    log_probs: Float[Array, "M B K C"], weights: Float[Array, " M"], how: Combination, shards: Shards
) -> Float[Array, "B K C"]:
    """One distribution from those of M members, whose `weights` sum to 1."""

    def weighted_sum(term: Callable[[Array], Array]) -> Array:
        # Member by member, since XLA's CPU backend reduces over a leading axis several times slower.
        return functools.reduce(jnp.add, (weight * term(x) for weight, x in zip(weights, log_probs, strict=True)))

    if how == "log_probability":
        mean = weighted_sum(lambda x: x)
        peak = shards.max(mean.max(-1, keepdims=True))
        return mean - (peak + jnp.log(shards.sum(jnp.exp(mean - peak).sum(-1, keepdims=True))))
    peak = functools.reduce(jnp.maximum, log_probs)
    mean = peak + jnp.log(weighted_sum(lambda x: jnp.exp(x - peak)))
    if how == "probability":
        return mean
    votes = weighted_sum(lambda x: x == shards.max(x.max(-1, keepdims=True)))
    mixed = jnp.logaddexp(jnp.log((1 - _TIE_BREAK) * votes), jnp.log(_TIE_BREAK) + mean)
    return jnp.where(mean < NOTHING, mean, mixed)


def stacked(begin: Callable[[Any], tuple[SearchStep, Any]], members: Any) -> tuple[SearchStep, Any]:
    """Members of one shape under `vmap`.

    Args:
        begin: Maps one member's parameters to its step function and initial state.
        members: The parameters of all members, stacked.

    Returns:
        A step whose log-probabilities and attention have a leading member axis, and its state.
    """
    first: list[Callable[..., Prediction]] = []

    def start(params: Any) -> tuple[Any, Any]:
        step, state = begin(params)
        words = jnp.zeros(jax.tree.leaves(state)[0].shape[:2], jnp.int32)
        # What a step closes over, such as the encoded source, is each member's own, so it must pass through `vmap`.
        traced, shape = jax.make_jaxpr(step, return_shape=True)(state, words)
        first.append(
            lambda constants, *args: jax.tree.unflatten(
                jax.tree.structure(shape), jax.core.eval_jaxpr(traced.jaxpr, constants, *jax.tree.leaves(args))
            )
        )
        return list(traced.consts), state

    constants, state = jax.vmap(start, out_axes=(0, 2))(members)
    step = jax.vmap(first[0], in_axes=(0, 2, None), out_axes=Prediction(0, 0, 2))  # type: ignore[arg-type]
    return lambda state, words: step(constants, state, words), state


def ensemble(steps: Sequence[SearchStep], weights: Float[Array, " M"], how: Combination, shards: Shards) -> SearchStep:
    """One step from several, each of one member or of `stacked` members. Its state is the list of theirs."""

    def step(states: Any, words: Array) -> Prediction:
        parts = [member(state, words) for member, state in zip(steps, states, strict=True)]
        log_probs, attention = (
            jnp.concatenate([part[field].reshape(-1, *part[field].shape[-3:]) for part in parts]) for field in (0, 1)
        )
        mixed = log_probs[0] if len(log_probs) == 1 else combine(log_probs, weights, how, shards)
        return Prediction(mixed, jnp.tensordot(weights, attention, 1), [part.state for part in parts])

    return step
