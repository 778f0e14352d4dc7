import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gru_research import Dropout
from gru_research.core.mesh import MeshConfig, Shards
from gru_research.core.symbols import BOS
from gru_research.models.config import ModelConfig
from gru_research.models.model_def import ModelDef
from gru_research.models.seq2seq import Seq2Seq
from gru_research.outputs.config import OutputConfig
from gru_research.training import diagnosis

BATCH = {
    "source": np.array([[5, 6, 7, 3], [8, 3, 0, 0], [0, 0, 0, 0]], np.int32),
    "target": np.array([[9, 4, 3], [4, 3, 0], [0, 0, 0]], np.int32),
}
VARIANTS = {
    "inside": {"layers": 2, "layer_norm": True},
    "conditional": {"cell": "projected_lstm", "attention_score": "dot", "tie_embeddings": True},
    "after": {"cell": "sru", "block": "residual", "bidirectional": False},
    "none": {"cell": "deltanet", "cell_options": {"heads": 2}},
    "conditional in blocks": {"cell": "rg_lru", "cell_options": {"heads": 2}, "block": "gated"},
}
TRAINING = Dropout(1, vertical=0.2, horizontal=0.2, embedding=0.2, output=0.2)


def make(attention, dtype="float32", **changes):
    config = ModelConfig(
        hidden_size=6, embedding_size=5, attention=attention.split()[0], **VARIANTS[attention], **changes
    )
    layer, rng = OutputConfig().build(np.ones(16), Shards(), dtype), np.random.default_rng(0)
    model_def = ModelDef(lambda rngs: Seq2Seq(config, config.changed_cell(), 16, layer, rngs), MeshConfig().build())
    return model_def, {name: 0.4 * rng.normal(size=x.shape).astype(np.float32) for name, x in model_def.shapes.items()}


def gradients(model_def, params, batch=BATCH):
    return jax.device_get(jax.jit(jax.value_and_grad(lambda p: model_def.bind(p).loss(batch, TRAINING, 0.1)))(params))


@pytest.mark.parametrize("attention", VARIANTS)
def test_search_steps_give_the_probabilities_of_training(attention):
    """Search sees no later word, so this also shows that training is causal."""
    model_def, params = make(attention)

    @jax.jit
    def both(params):
        model, target = model_def.bind(params), BATCH["target"]
        step, state = model.begin_search(BATCH["source"], 2, None, Dropout())

        def force(state, words):
            log_probs, _, state = step(state, jnp.stack([words[0] * 0 + 7, words[0]], axis=1))
            return state, log_probs[jnp.arange(3), 1, words[1]] * (words[1] != 0)

        previous = np.c_[np.full(3, BOS), target[:, :-1]]
        return model.loss(BATCH, Dropout()), -jax.lax.scan(force, state, (previous.T, target.T))[1].sum()

    np.testing.assert_allclose(*both(params), rtol=1e-5)


@pytest.mark.parametrize("attention", VARIANTS)
def test_deferred_gradients_on_a_padded_batch_equal_plain_autodiff(attention):
    wanted = gradients(*make(attention, backend="reference"), {name: ids[:2] for name, ids in BATCH.items()})
    padded = {name: np.pad(ids, ((0, 1), (0, 2))) for name, ids in BATCH.items()}
    got = gradients(*make(attention, backend="scan", remat=attention == "conditional"), padded)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=2e-5), got, wanted)
    assert all(x.any() for x in got[1].values())


def test_in_bfloat16_every_matrix_product_of_a_step_is_bfloat16():
    model_def, params = make("inside", "bfloat16")
    text = jax.jit(jax.grad(lambda p: model_def.bind(p).loss(BATCH, TRAINING))).lower(params).as_text()
    operands = [line.rpartition(" : ")[2].partition("->")[0] for line in text.splitlines() if "dot_general" in line]
    assert len(operands) > 20 and not [types for types in operands if "f32" in types]


def test_the_search_for_a_nan_sees_a_conditional_decoder_and_changes_no_loss():
    (model_def, params), seen = make("conditional"), {}

    @jax.jit
    def both(params):
        watched = model_def.bind(params)
        watched.decoder.stack.runner = functools.partial(diagnosis._watch, seen, "decoder", watched.decoder.stack)
        return [model.loss(BATCH, Dropout()) for model in (watched, model_def.bind(params))]

    np.testing.assert_allclose(*both(params), rtol=1e-5)
    assert "the output of the layer decoder/layer0_forward" in seen
