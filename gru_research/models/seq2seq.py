"""The translation model."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Bool, Float, Int

from gru_research.cells.definition import Cell
from gru_research.core.errors import UserError
from gru_research.core.noise import Dropout, Rate
from gru_research.core.numerics import widen
from gru_research.core.symbols import BOS, EOS, PAD
from gru_research.decoding.beam import Prediction, SearchStep
from gru_research.models.config import ModelConfig
from gru_research.models.decoder import Decoder
from gru_research.models.decoder_step import Carry, normalise
from gru_research.models.recurrent import trainable, values
from gru_research.models.words import embeddings, look_up, output_parameters
from gru_research.outputs.layer import OutputLayer, OutputParams, Shortlist, Tokens

DeviceBatch = dict[str, Any]


class Encoded(NamedTuple):
    """A batch of sources, as the decoder sees them."""

    states: Float[Array, "B S D"]
    mask: Bool[Array, "B S"]
    summary: Float[Array, "B D"]


class Seq2Seq(nnx.Module):
    """Embeddings, an encoder, a `Decoder` and an output layer. With no `source_words`, both sides share embeddings."""

    def __init__(
        self, config: ModelConfig, cell: Cell, source_words: int | None, layer: OutputLayer, rngs: nnx.Rngs
    ) -> None:
        width = config.embedding_size
        self.layer, self.joint, self.layer_norm = layer, source_words is None, config.layer_norm
        self.target_embedding = embeddings(rngs.params(), "target", layer.size, width, layer.shards)
        if source_words is not None:
            self.source_embedding = embeddings(rngs.params(), "source", source_words, width, layer.shards)
        self.encoder = config.recurrent(
            cell, width, rngs, bidirectional=config.bidirectional, dtype=layer.dtype, time_major=True
        )
        if config.layer_norm:
            self.encoder_gain = trainable(jnp.ones(self.encoder.output_size))
        readout = width if config.tie_embeddings else config.hidden_size
        self.decoder = Decoder(config, cell, self.encoder.output_size, readout, layer.dtype, rngs)
        self.tied, self.scaled = config.tie_embeddings, config.scale_embeddings
        self.output = output_parameters(rngs.params(), "target", layer, readout, self.tied)

    def _output_params(self) -> OutputParams:
        return values(self.output) | ({"table": values(self.target_embedding)} if self.tied else {})

    def _embed(self, side: str, ids: Int[Array, "T N"], dropout: Dropout) -> Float[Array, "T N D"]:
        table = values(self.source_embedding if side == "source" and not self.joint else self.target_embedding)
        embedded = look_up(table, ids, self.layer.shards, self.scaled)
        return dropout.apply(f"{side}_embedding", embedded, dropout.embedding)

    def encode(self, source: Int[Array, "B S"], dropout: Dropout) -> Encoded:
        """Reads a batch of sources."""
        mask, embedded = source != PAD, self._embed("source", source.T, dropout)
        states, finals = self.encoder(embedded, mask=mask.T, dropout=dropout.fold("encoder"))
        if self.layer_norm:
            states = normalise(states, values(self.encoder_gain))
        states = dropout.apply("encoded", states, dropout.vertical)
        if self.encoder.is_plain:
            summary = jnp.concatenate([final[0] for final in finals[-len(self.encoder.directions) :]], axis=-1)
        else:
            summary = widen(states).sum(0) / jnp.maximum(mask.sum(1, keepdims=True), 1)
        return Encoded(states.swapaxes(0, 1), mask, summary)

    def decode(
        self, encoded: Encoded, target: Int[Array, "B T"], dropout: Dropout
    ) -> tuple[Float[Array, "B T R"], Float[Array, "B T S"]]:
        """For known targets, the vector from which each word is predicted, and the attention at that step."""
        previous = jnp.concatenate([jnp.full_like(target[:, :1], BOS), target[:, :-1]], axis=1)
        invariants, carry = self.decoder.invariants(encoded.states, encoded.mask), self.decoder.start(encoded.summary)
        embedded = self._embed("target", previous.T, dropout)
        hidden, attention = self.decoder(invariants, carry, embedded, dropout.fold("decoder"))
        return hidden, jnp.zeros((*target.shape, encoded.mask.shape[1])) if attention is None else attention

    def hidden(self, batch: DeviceBatch, dropout: Dropout) -> Float[Array, "B T R"]:
        """The vectors from which the targets are predicted."""
        encoded = self.encode(batch["source"], dropout)
        if "through_attention" in batch:
            # For the probes: in rows where it is False, the gradient reaches the encoder by the summary alone.
            through, fixed = batch["through_attention"][:, None, None], jax.lax.stop_gradient(encoded.states)
            encoded = encoded._replace(states=jnp.where(through, encoded.states, fixed))
        return self.decode(encoded, batch["target"], dropout)[0]

    @staticmethod
    def weights(batch: DeviceBatch) -> Float[Array, "B T"]:
        """How much each position counts."""
        return jnp.asarray(batch.get("weights", batch["target"] != PAD), jnp.float32)

    def loss(self, batch: DeviceBatch, dropout: Dropout, smoothing: Rate = 0.0) -> Array:
        """The weighted sum over tokens: of the training objective, or without a dropout seed the exact one."""
        hidden = self.hidden(batch, dropout)
        tokens = Tokens(hidden.reshape(-1, hidden.shape[-1]), batch["target"].ravel(), self.weights(batch).ravel())
        with jax.named_scope("output"):
            if dropout.seed is None:
                return self.layer.exact_loss(self._output_params(), tokens)
            if "log_shares" in batch:
                tokens = tokens._replace(log_shares=batch["log_shares"].value)
            return self.layer.loss(self._output_params(), tokens, smoothing, dropout)

    def log_probs(self, batch: DeviceBatch, dropout: Dropout) -> Float[Array, "B T V"]:
        """The distribution over all words at each target position, for a loss of your own."""
        params = self._output_params()
        if any(len(params[name]) < self.layer.size for name in ("table", "word_bias") if name in params):
            raise UserError("log_probs needs every word at once. Use neither mesh.vocab nor output.kind=partitioned.")
        return self.layer.predictor(params)(self.hidden(batch, dropout))[..., : self.layer.size]

    def begin_search(
        self, source: Int[Array, "B S"], beam_size: int, shortlist: Shortlist | None, dropout: Dropout
    ) -> tuple[SearchStep, Any]:
        """The step function for these sources, and its initial state."""
        encoded, params, beams = self.encode(source, dropout), self._output_params(), (len(source), beam_size)
        invariants = self.decoder.invariants(encoded.states, encoded.mask)
        predict = (
            self.layer.predictor(params) if shortlist is None else self.layer.shortlist_predictor(params, shortlist)
        )
        is_word = encoded.mask & (source != EOS)

        def as_beams(tree: Any) -> Any:
            return jax.tree.map(lambda x: x.reshape(*beams, *x.shape[1:]), tree)

        def step(state: Carry, words: Int[Array, "B K"]) -> Prediction:
            embedded = self._embed("target", words.reshape(1, -1), dropout)
            carry = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), state)
            carry, hidden, attention = self.decoder.step(invariants, carry, embedded, dropout)
            attention = jnp.zeros((*beams, source.shape[1])) if attention is None else attention
            return Prediction(predict(as_beams(hidden)), widen(attention) * is_word[:, None], as_beams(carry))

        return step, as_beams(jax.tree.map(lambda x: x.repeat(beam_size, 0), self.decoder.start(encoded.summary)))
