"""The softmax: exact and in blocks, sharded if the mesh says so, and partitioned if it is given part of its rows."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gru_research.core.noise import Dropout, Rate, is_off
from gru_research.core.numerics import matmul, widen
from gru_research.outputs import blockwise
from gru_research.outputs.layer import (
    IMPOSSIBLE,
    LogProbabilities,
    OutputLayer,
    OutputParams,
    Shortlist,
    Tokens,
    word_table,
)


@dataclasses.dataclass(frozen=True)
class Softmax(OutputLayer):
    """p(word) is proportional to exp(table[word] . hidden + word_bias[word]).

    With a `partition_size` (Jean et al. 2015), `loss` is given only the rows of the current partition. A word
    that is in a share s of the partitions is 1 / s times as frequent in them as in the corpus. So `loss` subtracts
    log s from its logit, and the parameters learn the distribution over all words.
    """

    partition_size: int = 0

    def init(self, key: Array, width: int) -> OutputParams:
        # Starting from the unigram distribution spares the first steps from learning it.
        bias = self.shards.pad(jnp.asarray(np.log(self.frequencies), jnp.float32))
        return {"table": word_table(key, self.size, width, self.shards), "word_bias": bias}

    def _cross_entropy(self, params: OutputParams, tokens: Tokens, words: int, smoothing: Rate) -> Array:
        table, bias, spread = params["table"], params["word_bias"], None
        if tokens.log_shares is not None:
            bias = bias - self._own(tokens.log_shares, len(bias))
            # Over an epoch, each word then gets an equal part of the smoothing, as under the exact softmax.
            spread = self._own(jax.nn.softmax(-tokens.log_shares), len(bias))
        sizes = blockwise.blocking(words, len(tokens.targets), len(table), self.shards, self.dtype)
        smoothed = None if is_off(smoothing) else blockwise.Smoothing(smoothing, spread)
        return blockwise.cross_entropy(sizes, table, bias, tokens._replace(log_shares=None), smoothed)

    def _own(self, by_word: Array, rows: int) -> Array:
        """This shard's `rows` of a value for each word of a partition. Spare rows get 0."""
        return jnp.take(by_word, self.shards.first(rows) + jnp.arange(rows), mode="fill", fill_value=0)

    def exact_loss(self, params: OutputParams, tokens: Tokens) -> Array:
        return self._cross_entropy(params, tokens, self.size, 0.0)

    def loss(self, params: OutputParams, tokens: Tokens, smoothing: Rate, noise: Dropout) -> Array:
        return self._cross_entropy(params, tokens, min(self.partition_size or self.size, self.size), smoothing)

    def predictor(self, params: OutputParams) -> LogProbabilities:
        table, rows = params["table"].astype(self.dtype), len(params["table"])
        bias = jnp.where(self.shards.first(rows) + jnp.arange(rows) < self.size, params["word_bias"], IMPOSSIBLE)

        def predict(hidden: Array) -> Array:
            logits = widen(matmul(hidden, table.T, self.dtype)) + bias[None, None]
            peak = self.shards.max(jax.lax.stop_gradient(logits).max(-1, keepdims=True))
            return logits - (peak + jnp.log(self.shards.sum(jnp.exp(logits - peak).sum(-1, keepdims=True))))

        return predict

    def shortlist_predictor(self, params: OutputParams, shortlist: Shortlist) -> LogProbabilities:
        (table, bias), (extra_table, extra_bias) = (
            (
                self.shards.look_up(params["table"], ids).astype(self.dtype),
                self.shards.look_up(params["word_bias"], ids),
            )
            for ids in (jnp.arange(shortlist.frequent), shortlist.extra)
        )

        def predict(hidden: Array) -> Array:
            frequent = widen(matmul(hidden, table.T, self.dtype)) + bias[None, None]
            extra = widen(jnp.einsum("bkr,ber->bke", hidden.astype(self.dtype), extra_table)) + extra_bias[:, None]
            return shortlist.normalise(frequent, extra)

        return predict
