"""Noise-contrastive estimation (Gutmann and Hyvarinen 2010; Mnih and Teh 2012)."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gru_research.core.noise import Dropout, Rate
from gru_research.core.numerics import matmul, widen
from gru_research.outputs.layer import OutputParams, Tokens
from gru_research.outputs.softmax import Softmax


@dataclasses.dataclass(frozen=True)
class NoiseContrastive(Softmax):
    """Trains a softmax's scores to tell the target from `samples` words drawn by their training counts.

    A batch shares its noise words, which makes their scores one matrix product. Evaluation and search normalise.
    """

    samples: int = 512

    def draw(self, noise: Dropout) -> Array:
        """The noise words of one step."""
        # Integers keep the rarest words' intervals exact, where a float32 sum would swallow them.
        edges = np.round(np.cumsum(self.frequencies) * (2**32 - 1)).astype(np.uint32)
        bits = jax.random.bits(jax.random.key(noise.fold("nce").bits()), (self.samples,), jnp.uint32)
        return jnp.searchsorted(edges, bits, method="scan_unrolled").clip(max=self.size - 1)

    def loss(self, params: OutputParams, tokens: Tokens, smoothing: Rate, noise: Dropout) -> Array:
        offset = params["word_bias"][: self.size] - np.log(self.samples * self.frequencies).astype(np.float32)
        words = self.draw(noise)
        target = (params["table"][tokens.targets] * widen(tokens.hidden)).sum(-1) + offset[tokens.targets]
        others = widen(matmul(tokens.hidden, params["table"][words].T, self.dtype)) + offset[words][None]
        return (tokens.weights * (jax.nn.softplus(-target) + jax.nn.softplus(others).sum(-1))).sum()
