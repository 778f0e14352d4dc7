"""What every output layer offers."""

import abc
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from gru_research.core.mesh import Shards
from gru_research.core.noise import Dropout, Rate
from gru_research.core.symbols import PAD

OutputParams = dict[str, Array]
LogProbabilities = Callable[[Float[Array, "B K R"]], Float[Array, "B K C"]]

# The log-probability of a word that cannot be chosen. It is finite, so that sums and differences stay numbers.
IMPOSSIBLE = -1e30


class Tokens(NamedTuple):
    """The positions to predict. Padding has weight zero.

    Where the words are a partition's, `log_shares` is the log of the share of steps that have each in their partition.
    """

    hidden: Float[Array, "N R"]
    targets: Int[Array, " N"]
    weights: Float[Array, " N"]
    log_shares: Float[Array, " P"] | None = None


class Shortlist(NamedTuple):
    """Candidate words: the `frequent` lowest ids, then each sentence's `extra` ones, filled up with PAD."""

    frequent: int
    extra: Int[Array, "B E"]

    def words(self) -> Int[Array, "B C"]:
        """The id of each candidate."""
        shared = jnp.broadcast_to(jnp.arange(self.frequent), (len(self.extra), self.frequent))
        return jnp.concatenate([shared, self.extra], axis=1)

    def normalise(self, frequent: Float[Array, "B K F"], extra: Float[Array, "B K E"]) -> Float[Array, "B K C"]:
        """Log-probabilities over the candidates alone, from their scores."""
        extra = jnp.where(self.extra[:, None] == PAD, IMPOSSIBLE, extra)
        return jax.nn.log_softmax(jnp.concatenate([frequent, extra], axis=-1))


@dataclasses.dataclass(frozen=True)
class OutputLayer(abc.ABC):
    """A distribution over words, as pure functions of its parameters.

    Attributes:
        packed_counts: Each word's training count as int64, in bytes so that the layer can be hashed.
        shards: How the words are split over devices.
        dtype: The type of matrix products.
    """

    packed_counts: bytes = dataclasses.field(repr=False)
    shards: Shards
    dtype: np.dtype

    @property
    def size(self) -> int:
        """Words in the vocabulary."""
        return len(self.packed_counts) // 8

    @property
    def frequencies(self) -> np.ndarray:
        """Each word's share of the training tokens, smoothed so that none is zero."""
        counts = np.frombuffer(self.packed_counts, np.int64) + 0.5
        return counts / counts.sum()

    @abc.abstractmethod
    def init(self, key: Array, width: int) -> OutputParams:
        """Fresh parameters. Those called `table` and `word_bias` have one row a word."""

    @abc.abstractmethod
    def exact_loss(self, params: OutputParams, tokens: Tokens) -> Array:
        """The weighted sum of negative log-probabilities, normalised over the whole vocabulary."""

    def loss(self, params: OutputParams, tokens: Tokens, smoothing: Rate, noise: Dropout) -> Array:
        """The weighted sum that training minimises."""
        return self.exact_loss(params, tokens)

    @abc.abstractmethod
    def predictor(self, params: OutputParams) -> LogProbabilities:
        """A function from states to the log-probabilities of this shard's `shards.rows(size) / shards.count` words."""

    def shortlist_predictor(self, params: OutputParams, shortlist: Shortlist) -> LogProbabilities:
        """As `predictor`, over the candidates alone."""
        predict = self.predictor(params)

        def among_candidates(hidden: Array) -> Array:
            every = predict(hidden)
            extra = jnp.take_along_axis(every, shortlist.extra[:, None], axis=-1)
            return shortlist.normalise(every[..., : shortlist.frequent], extra)

        return among_candidates

    def _with_spare_columns(self, log_probs: Array) -> Array:
        spare = [(0, 0), (0, 0), (0, self.shards.rows(self.size) - self.size)]
        return jnp.pad(log_probs, spare, constant_values=IMPOSSIBLE)


def word_table(key: Array, words: int, width: int, shards: Shards) -> Float[Array, "V R"]:
    """Rows of about unit length, which are the same on every mesh."""
    return shards.pad(jax.random.normal(key, (words, width), jnp.float32) * width**-0.5)
