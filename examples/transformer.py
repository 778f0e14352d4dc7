"""A causal Transformer (Vaswani et al. 2017) as a block, to train beside a cell with as many parameters:

    gru-research sweep examples/transformer.py --workdir=runs/transformer --config.data.train_file=TEXT

In any other run, pass --cells=examples/transformer.py --config.model.block=transformer.
"""

import jax
import jax.numpy as jnp

import gru_research as gr


def rotated(x, position):
    """Rotary positions (Su et al. 2021) for `[T, B, heads, size]`."""
    first, second = jnp.split(x, 2, axis=-1)
    frequency = 10_000 ** -jnp.linspace(0, 1, first.shape[-1], endpoint=False)
    angle = jnp.outer(position, frequency)[:, None, None]
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    return jnp.concatenate([cos * first - sin * second, sin * first + cos * second], axis=-1)


@gr.block
def transformer(b, x, *, heads=4, context=256, expansion=4):
    """Pre-norm attention over a step itself and the `context` before it, then an MLP. It calls no cell."""
    normed = b.norm("attention", x)
    q, k, v = (b.dense(name, normed, bias=False).reshape(*x.shape[:2], heads, -1) for name in "qkv")
    keys, values = b.past("k", k, context), b.past("v", v, context)
    # Only differences of position matter, so they are counted from the oldest key.
    position = jnp.arange(len(keys.values))
    q, k = rotated(q, position[-len(q) :]), rotated(keys.values, position)
    scores = jnp.einsum("tbhd,sbhd->bhts", q, k) * q.shape[-1] ** -0.5
    weights = jax.nn.softmax(scores, where=keys.visible.transpose(2, 0, 1)[:, None])
    attended = jnp.einsum("bhts,sbhd->tbhd", weights, values.values).reshape(x.shape)
    x = x + b.dropout(b.dense("out", attended))

    inner = jax.nn.gelu(b.dense("mlp_in", b.norm("mlp", x), expansion * b.width))
    return x + b.dropout(b.dense("mlp_out", inner))


def get_config():
    # Characters: the embeddings of a book's words would alone be more than the parameters to match.
    return gr.preset("language_model").override({"data.tokenizer": "char", "model.layers": 2})


def get_sweep():
    models = [{"model.block": "gated", "model.cell": "rg_lru"}, {"model.block": "transformer"}]
    return gr.matched(get_config(), models, parameters=500_000)
