"""The decoder's gradient by lag, against float64 autodiff of its own step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import gru_research as gr
from gru_research.core.noise import NO_DROPOUT
from gru_research.models.decoder import Decoder
from gru_research.probes.gradient import gradient_by_lag
from gru_research.probes.graph import mark_layer
from gru_research.probes.recording import record

STEPS, UNITS = 5, 4
SOURCE, WORDS = np.random.default_rng(0).normal(size=(2, STEPS, STEPS, UNITS)).astype(np.float32)
MASK = np.ones((STEPS, STEPS), bool)


def decoder_of(settings, dtype):
    sizes = {"model.hidden_size": UNITS, "model.embedding_size": UNITS, "model.layers": 2}
    config, rng = gr.Config().override(sizes | settings).model, np.random.default_rng(0)
    made = nnx.eval_shape(lambda: Decoder(config, gr.find_cell(config.cell), UNITS, UNITS, dtype, nnx.Rngs(0)))
    graph, shapes = nnx.split(made)
    return nnx.merge(
        graph, jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype(np.float32).astype(dtype), shapes)
    )


def by_autodiff(settings, monkeypatch):
    """Search's step, word by word, with a zero added to each layer's states as they leave its last cell."""
    decoder, now = decoder_of(settings, np.float64), {}
    last_cells = ["second" if decoder.place == "conditional" else "layer0_forward", "layer1_forward"]
    advance = type(decoder.recurrence)._advance

    def nudged(self, links, masks, name, *rest):
        state = advance(self, links, masks, name, *rest)
        return tuple(map(jnp.add, state, now[name])) if name in now else state

    def loss(nudges):
        invariants = decoder.invariants(jnp.float64(SOURCE), MASK)

        def step(carry, x):
            now.update(x[1])
            return decoder.step(invariants, carry, x[0][None], NO_DROPOUT)[:2]

        return jax.lax.scan(step, decoder.start(jnp.float64(SOURCE[:, 0])), (jnp.float64(WORDS), nudges))[1][-1].sum()

    with monkeypatch.context() as patch:
        patch.setattr(type(decoder.recurrence), "_advance", nudged)
        zeros = dict.fromkeys(last_cells, (np.zeros((STEPS, STEPS, UNITS)),) * len(decoder.stack.cell.state))
        value, gradients = jax.jit(jax.value_and_grad(loss))(zeros)
    return value, [np.linalg.norm(np.concatenate(gradients[x], -1), axis=-1).mean(1)[::-1] for x in last_cells]


@pytest.mark.parametrize(
    "settings",
    [{"model.attention": "inside", "model.block": "gated"}, {"model.attention": "conditional", "model.cell": "lstm"}],
    ids=["inside", "conditional"],
)
def test_each_layer_of_a_decoder_that_attends_in_its_loop(settings, monkeypatch):
    with jax.enable_x64():
        wanted, norms = by_autodiff(settings, monkeypatch)
    decoder = decoder_of(settings, np.float32)
    decoder.stack.runner = mark_layer
    value, recording = record(
        lambda _: decoder(decoder.invariants(SOURCE, MASK), decoder.start(SOURCE[:, 0]), WORDS, NO_DROPOUT)[0][
            :, -1
        ].sum()
    )
    flows = gradient_by_lag(recording)
    assert list(flows) == ["layer0_forward", "layer1_forward"] and float(value) == pytest.approx(
        float(wanted), rel=1e-5
    )
    np.testing.assert_allclose([flow.total.norm for flow in flows.values()], norms, rtol=1e-4)
