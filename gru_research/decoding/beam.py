"""Batched beam search as one compiled loop. Greedy search is a beam of one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from gru_research.core.mesh import Shards
from gru_research.core.symbols import BOS, EOS, PAD

# Scores below this belong to empty places in a beam.
NOTHING = -1e29


class Prediction(NamedTuple):
    """What a step returns. Each array of `state` starts with the axes `[B, K]`."""

    log_probs: Float[Array, "B K C"]
    attention: Float[Array, "B K S"]
    state: Any


SearchStep = Callable[[Any, Int[Array, "B K"]], Prediction]


class Hypotheses(NamedTuple):
    """Best first: scores, words (then EOS and PAD), and each word's most attended source position."""

    scores: Float[Array, "B K"]
    words: Int[Array, "B K T"]
    sources: Int[Array, "B K T"]


class _Search(NamedTuple):
    time: Array
    previous: Int[Array, "B K"]
    state: Any
    alive: Hypotheses
    finished: Hypotheses
    done: Bool[Array, " B"]


def top_k(x: Array, k: int) -> tuple[Array, Array]:
    """As `lax.top_k`, but it sorts only the k stretches of 64 columns that have the largest maxima."""
    stretch = 64
    if x.shape[-1] < 4 * k * stretch:
        return lax.top_k(x, min(k, x.shape[-1]))  # type: ignore[return-value]
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % stretch)], constant_values=-jnp.inf)
    stretches = x.reshape(*x.shape[:-1], -1, stretch)
    best = lax.top_k(stretches.max(-1), k)[1]
    values, at = lax.top_k(jnp.take_along_axis(stretches, best[..., None], axis=-2).reshape(*x.shape[:-1], -1), k)
    return values, jnp.take_along_axis(best, at // stretch, axis=-1) * stretch + at % stretch


def _pick(tree: Any, places: Int[Array, "B K"]) -> Any:
    return jax.tree.map(lambda x: jax.vmap(lambda rows, at: rows[at])(x, places), tree)


def _choose(condition: Bool[Array, " B"], yes: Any, no: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(jnp.expand_dims(condition, range(1, a.ndim)), a, b), yes, no)


def beam_search(
    step: SearchStep,
    state: Any,
    limits: Int[Array, " B"],
    *,
    beam_size: int,
    longest: int,
    length_penalty: float | Array = 1.0,
    candidates: Int[Array, "B C"] | None = None,
    shards: Shards = Shards(),  # noqa: B008
) -> Hypotheses:
    """The `beam_size` best translations of each sentence, by log-probability over length to the power `length_penalty`.

    A sentence is done when its beam is full of finished hypotheses that no open one beats at its present length.
    From then on it is left alone, so its result does not depend on the rest of the batch.

    Args:
        step: Maps a state and the previous words to a `Prediction`.
        state: The initial state, each array starting with the axes `[B, K]`.
        limits: The most steps for each sentence; 0 marks a row of padding.
        beam_size: K.
        longest: A static bound on `limits`.
        length_penalty: 0 ranks by log-probability, 1 by its mean.
        candidates: The word of each column of the log-probabilities, if that is not its index.
        shards: How those columns are split over devices. Only each shard's best few are exchanged.
    """
    rows, k = len(limits), beam_size
    blank = jnp.full((rows, k, longest), PAD, jnp.int32)
    nothing = Hypotheses(jnp.full((rows, k), -jnp.inf, jnp.float32), blank, blank)

    def extend(search: _Search) -> _Search:
        log_probs, attention, state = step(search.state, search.previous)

        # Three more than K, since PAD, BOS and EOS cannot go on.
        gains, words = top_k(log_probs, k + 3)
        if candidates is None:
            gains, words = shards.join(gains), shards.join(words + shards.first(log_probs.shape[-1]))
        else:
            words = jnp.take_along_axis(candidates[:, None], words, axis=-1)
        banned = (words == PAD) | (words == BOS) | ((words == EOS) & (search.time == 0)) | (gains < NOTHING)
        totals = jnp.where(banned, -jnp.inf, search.alive.scores[..., None] + gains).reshape(rows, -1)
        choices, words = words.shape[-1], words.reshape(rows, -1)
        focus = attention.argmax(-1).astype(jnp.int32)

        def grow(scores: Array, at: Array) -> Hypotheses:
            parents, word = _pick(search.alive, at // choices), _pick(words, at)
            return Hypotheses(
                scores,
                parents.words.at[:, :, search.time].set(word),
                parents.sources.at[:, :, search.time].set(_pick(focus, at // choices)),
            )

        # A hypothesis may end only if it is among the K best continuations.
        length, at_limit = search.time + 1, search.time + 1 >= limits
        divisor = length.astype(jnp.float32) ** length_penalty
        scores, at = lax.top_k(totals, k)
        ending = grow(jnp.where((_pick(words, at) == EOS) | at_limit[:, None], scores / divisor, -jnp.inf), at)
        pool = jax.tree.map(lambda a, b: jnp.concatenate([a, b], axis=1), search.finished, ending)
        finished = _choose(search.done, search.finished, _pick(pool, lax.top_k(pool.scores, k)[1]))

        scores, at = lax.top_k(jnp.where(words == EOS, -jnp.inf, totals), k)
        done = search.done | at_limit | (finished.scores[:, -1] >= scores[:, 0] / divisor)
        state = _pick(state, at // choices) if k > 1 else state
        return _Search(length, _pick(words, at), state, grow(scores, at), finished, done)

    start = _Search(
        time=jnp.int32(0),
        previous=jnp.full((rows, k), BOS, jnp.int32),
        state=state,
        alive=nothing._replace(scores=nothing.scores.at[:, 0].set(0)),
        finished=nothing,
        done=limits <= 0,
    )
    return lax.while_loop(lambda search: ~search.done.all(), extend, start).finished
