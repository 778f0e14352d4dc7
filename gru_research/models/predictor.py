"""The model that classifies and regresses: recurrent layers and a linear readout, for each sequence or each step."""

from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Bool, Float

from gru_research.cells.definition import Cell
from gru_research.core.mesh import Shards
from gru_research.core.noise import Dropout
from gru_research.core.numerics import widen
from gru_research.models.config import ModelConfig
from gru_research.models.recurrent import trainable, values
from gru_research.models.words import embeddings, look_up

Pooling = Literal["concat", "last", "mean", "max"]

_POOLS = {"concat": ("last", "mean", "max"), "last": ("last",), "mean": ("mean",), "max": ("max",), None: ()}


class Predictor(nnx.Module):
    """Its `embedding` and `encoder` have the names of a language model's, so that it can start from one.

    Args:
        config: The settings.
        cell: The cell.
        inputs: The number of ids if `embeds`, or else the width of a step.
        outputs: The number of logits or values in one prediction.
        embeds: Whether the inputs are ids. A negative one, which training never saw, has an embedding of zeros.
        pooling: How the states of a sequence become one vector. None: predict at every step.
    """

    def __init__(
        self,
        config: ModelConfig,
        cell: Cell,
        inputs: int,
        outputs: int,
        *,
        embeds: bool,
        pooling: Pooling | None,
        rngs: nnx.Rngs,
    ) -> None:
        self.embeds, self.scaled = embeds, config.scale_embeddings
        self.pools = _POOLS[pooling]
        if embeds:
            self.embedding = embeddings(rngs.params(), "text", inputs, config.embedding_size, Shards())
        self.encoder = config.recurrent(
            cell, config.embedding_size if embeds else inputs, rngs, bidirectional=config.bidirectional, time_major=True
        )
        width = self.encoder.output_size * max(len(self.pools), 1)
        matrix = jax.nn.initializers.glorot_uniform()(rngs.params(), (width, outputs))
        self.output = trainable({"matrix": matrix, "bias": jnp.zeros(outputs)})

    def __call__(self, inputs: Array, mask: Bool[Array, "B T"], dropout: Dropout) -> Float[Array, "B #T O"]:
        """The outputs for `[B, T]` ids or `[B, T, D]` numbers. With pooling, their second axis has size 1."""
        x, mask = jnp.swapaxes(inputs, 0, 1), mask.T
        if self.embeds:
            x = dropout.apply("embedding", look_up(values(self.embedding), x, Shards(), self.scaled), dropout.embedding)
        states = widen(self.encoder(x, mask=mask, dropout=dropout).outputs)
        if self.pools:
            states = jnp.concatenate([self._pool(kind, states, mask) for kind in self.pools], axis=-1)[None]
        states = dropout.apply("output", states, dropout.output)
        output = values(self.output)
        return states.swapaxes(0, 1) @ output["matrix"] + output["bias"][None, None]

    def _pool(self, kind: str, states: Float[Array, "T B H"], mask: Bool[Array, "T B"]) -> Float[Array, "B H"]:
        # A row that only pads the batch has no steps, and must still give finite values.
        lengths = jnp.maximum(mask.sum(0), 1)
        if kind == "mean":
            return states.sum(0) / lengths[:, None]
        if kind == "max":
            real = jnp.arange(len(states))[:, None] < lengths[None]
            return jnp.where(real[..., None], states, -jnp.inf).max(0)
        last = states[lengths - 1, jnp.arange(len(lengths))]
        if len(self.encoder.directions) == 1:
            return last
        # The backward direction ends at the first step.
        half = self.encoder.output_size // 2
        return jnp.concatenate([last[:, :half], states[0, :, half:]], axis=-1)
