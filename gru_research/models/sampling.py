"""Draws text from a language model, one token at a time."""

import functools
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from gru_research.core.errors import UserError
from gru_research.core.mesh import on_each_device
from gru_research.core.noise import Dropout
from gru_research.core.runtime import NO_TRITON
from gru_research.core.symbols import BOS, EOS, PAD, UNK
from gru_research.models.language_model import StackState
from gru_research.models.model_def import ModelDef, Params
from gru_research.models.search import Member


@functools.partial(jax.jit, static_argnums=(0, 1), compiler_options=NO_TRITON)
def _step(
    model_def: ModelDef, dropout: Dropout, params: Params, ids: Array, states: StackState
) -> tuple[Array, StackState]:
    def on_one_device(params: Params, ids: Array, states: StackState) -> tuple[Array, StackState]:
        return model_def.bind(params).step(ids, states, dropout)

    whole = PartitionSpec()
    return on_each_device(on_one_device, model_def.mesh, (model_def.specs, whole, whole), whole)(params, ids, states)


def sample(model: Member, prompt: Sequence[int], temperature: float, seed: int) -> Iterator[int]:
    """Ids that continue `prompt` without end. EOS ends a line, and no other special id is drawn."""
    rng, states = np.random.default_rng(seed), model.model_def.bind(model.params).initial_states(1)
    unread = [EOS, *prompt]
    while True:
        for token in unread:
            log_probs, states = _step(*model, np.array([token], np.int32), states)
        scores = np.asarray(log_probs, np.float64)[0]
        if np.isnan(scores).any():
            raise UserError("The model's probabilities are not numbers: its state has overflowed.")
        # The Gumbel-max trick samples softmax(scores / temperature), and needs no division by a temperature of 0.
        scores = scores + temperature * rng.gumbel(size=len(scores))
        scores[[PAD, UNK, BOS]] = -np.inf
        unread = [int(scores.argmax())]
        yield unread[0]
