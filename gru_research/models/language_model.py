"""The language model."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from gru_research.cells.definition import Cell
from gru_research.core.noise import Dropout, Rate
from gru_research.core.numerics import matmul, widen
from gru_research.models.config import ModelConfig
from gru_research.models.recurrent import values
from gru_research.models.words import embeddings, look_up, output_parameters
from gru_research.outputs.layer import OutputLayer, OutputParams, Tokens

VOCABULARY = "text"

# For each layer, the states of its cell.
StackState = list[tuple[Array, ...]]


class Reading(NamedTuple):
    """The last layer's `outputs` for a window, the same once `dropped` out, and the `states` after it."""

    outputs: Float[Array, "T B H"]
    dropped: Float[Array, "T B H"]
    states: StackState


class LanguageModel(nnx.Module):
    """Embeddings, recurrent layers and an output layer. If tied widths differ, a linear `readout` joins them."""

    def __init__(self, config: ModelConfig, cell: Cell, layer: OutputLayer, rngs: nnx.Rngs) -> None:
        self.layer, self.tied, self.scaled = layer, config.tie_embeddings, config.scale_embeddings
        self.embedding = embeddings(rngs.params(), VOCABULARY, layer.size, config.embedding_size, layer.shards)
        self.encoder = config.recurrent(cell, config.embedding_size, rngs, dtype=layer.dtype, time_major=True)
        width = config.embedding_size if self.tied else self.encoder.output_size
        self.projects = width != self.encoder.output_size
        if self.projects:
            shape = self.encoder.output_size, width
            self.readout = nnx.Param(jax.nn.initializers.lecun_normal()(rngs.params(), shape))
        self.output = output_parameters(rngs.params(), VOCABULARY, layer, width, self.tied)

    def initial_states(self, rows: int) -> StackState:
        """The states at the start of a text."""
        return self.encoder.initial_state(rows)

    def read(self, ids: Int[Array, "T B"], states: StackState, dropout: Dropout) -> Reading:
        """Runs the layers over a window."""
        embedded = look_up(values(self.embedding), ids, self.layer.shards, self.scaled)
        embedded = dropout.apply("embedding", dropout.drop_words(embedded, ids), dropout.embedding)
        outputs, states = self.encoder(embedded, initial_state=states, dropout=dropout.fold("encoder"))
        return Reading(outputs, dropout.apply("output", outputs, dropout.output), states)

    def _output_params(self) -> OutputParams:
        return values(self.output) | ({"table": values(self.embedding)} if self.tied else {})

    def _hidden(self, reading: Reading) -> Float[Array, "T B R"]:
        return matmul(reading.dropped, values(self.readout), self.layer.dtype) if self.projects else reading.dropped

    def loss(
        self,
        reading: Reading,
        targets: Int[Array, "T B"],
        weights: Array,
        dropout: Dropout,
        smoothing: Rate,
        log_shares: Array | None = None,
    ) -> Array:
        """The weighted sum over tokens: of the training objective, or in evaluation the exact one."""
        hidden = self._hidden(reading)
        tokens = Tokens(hidden.reshape(-1, hidden.shape[-1]), targets.ravel(), weights.ravel(), log_shares)
        with jax.named_scope("output"):
            if dropout.training:
                return self.layer.loss(self._output_params(), tokens, smoothing, dropout)
            return self.layer.exact_loss(self._output_params(), tokens)

    def step(
        self, ids: Int[Array, " B"], states: StackState, dropout: Dropout
    ) -> tuple[Float[Array, "B V"], StackState]:
        """Reads one token of each row. Returns the log-probabilities of the next, and the new states."""
        reading = self.read(ids[None], states, dropout)
        own_words = self.layer.predictor(self._output_params())(self._hidden(reading))[0]
        return self.layer.shards.join(own_words)[:, : self.layer.size], reading.states


def activation_penalty(reading: Reading, weights: Float[Array, "T B"]) -> Array:
    """AR (Merity et al. 2018): the mean square of the dropped outputs, summed over tokens."""
    return (weights * jnp.square(widen(reading.dropped)).mean(-1)).sum()


def temporal_penalty(reading: Reading, weights: Float[Array, "T B"]) -> Array:
    """TAR (Merity et al. 2018): the mean square of the outputs' change, summed over tokens but a window's first."""
    return (weights[1:] * jnp.square(jnp.diff(widen(reading.outputs), axis=0)).mean(-1)).sum()
