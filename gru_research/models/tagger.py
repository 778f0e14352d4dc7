"""The model for tasks with one output a step."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float

from gru_research.cells.definition import Cell
from gru_research.core.noise import Dropout
from gru_research.core.numerics import widen
from gru_research.models.config import ModelConfig
from gru_research.models.recurrent import trainable, values
from gru_research.models.seq2seq import DeviceBatch


class Tagger(nnx.Module):
    """Recurrent layers and a linear readout. The stack is called `encoder`, as in a translation model."""

    def __init__(self, config: ModelConfig, cell: Cell, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.encoder = config.recurrent(cell, inputs, rngs, time_major=True)
        matrix = jax.nn.initializers.glorot_uniform()(rngs.params(), (self.encoder.output_size, outputs))
        self.output = trainable({"matrix": matrix, "bias": jnp.zeros(outputs)})

    def hidden(self, batch: DeviceBatch, dropout: Dropout) -> Float[Array, "B T H"]:
        """The vectors from which the targets are predicted. The inputs are vectors, or the ids of symbols."""
        inputs = jnp.swapaxes(batch["inputs"], 0, 1)
        if inputs.ndim == 2:
            inputs = jax.nn.one_hot(inputs, self.encoder.input_size)
        inputs = dropout.apply("inputs", inputs, dropout.embedding)
        states = self.encoder(inputs, mask=batch["mask"].T, dropout=dropout).outputs
        return dropout.apply("output", states, dropout.output).swapaxes(0, 1)

    def __call__(self, batch: DeviceBatch, dropout: Dropout) -> Float[Array, "B T O"]:
        """The outputs of every step: values, or logits."""
        output = values(self.output)
        return widen(self.hidden(batch, dropout)) @ output["matrix"] + output["bias"][None, None]
