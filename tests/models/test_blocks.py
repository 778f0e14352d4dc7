from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import gru_research as gr
from gru_research.models.model_def import arrays_of

RNG = np.random.default_rng(0)
X = RNG.normal(size=(6, 3)).astype(np.float32)


@pytest.fixture(scope="module", autouse=True)
def transformer():
    gr.load_cells(Path(__file__).parents[2] / "examples" / "transformer.py")


def randomised(block):
    """One layer's outputs for X, and its weights in float64."""
    stack = nnx.eval_shape(lambda: gr.Recurrent("min_gru", 3, 4, block=block, dtype="float32", rngs=nnx.Rngs(0)))
    nnx.update(stack, jax.tree.map(lambda x: RNG.normal(size=x.shape).astype(np.float32), nnx.state(stack)))
    with jax.default_matmul_precision("highest"):
        outputs = nnx.jit(lambda stack: stack(X[None]).outputs[0])(stack)
    return outputs, {name.partition("/")[2]: np.asarray(x, np.float64) for name, x in arrays_of(stack).items()}


def dense(w, name, x):
    return x @ w[f"matrix/{name}"] + w.get(f"param/{name}_bias", 0)


def norm(w, name, x):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * w[f"param/{name}_gain"]


def gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def min_gru(w, xs):
    states = [0]
    for x in xs:
        z = 1 / (1 + np.exp(-x @ w["input/z"] - w["bias/z"]))
        states.append(z * states[-1] + (1 - z) * (x @ w["input/n"] + w["bias/n"]))
    return np.array(states[1:])


def residual(w, x):
    return x + min_gru(w, norm(w, "cell", x))


def gated(w, x):
    normed = norm(w, "cell", x)
    units = zip(dense(w, "in", normed).T, w["param/convolution_kernel"].T, strict=True)
    convolved = np.array([np.convolve(*unit)[: len(x)] for unit in units]).T + w["param/convolution_bias"]
    x = x + dense(w, "out", min_gru(w, convolved) * gelu(dense(w, "gate", normed)))
    normed = norm(w, "mlp", x)
    return x + dense(w, "mlp_out", dense(w, "mlp_in", normed) * gelu(dense(w, "mlp_gate", normed)))


def attention(w, x):
    """Two heads, each one complex number, over a step and the three before it."""
    q, k, v = (dense(w, name, norm(w, "attention", x)).reshape(-1, 2, 2) for name in "qkv")
    q, k = ((y @ [1, 1j]) * np.exp(1j * np.arange(len(x)))[:, None] for y in (q, k))
    rows = []
    for t in range(len(x)):
        seen = slice(max(t - 3, 0), t + 1)
        weights = np.exp((q[t] * k[seen].conj()).real / np.sqrt(2))
        rows.append(np.einsum("sh,shd->hd", weights / weights.sum(0), v[seen]).ravel())
    x = x + dense(w, "out", np.array(rows))
    return x + dense(w, "mlp_out", gelu(dense(w, "mlp_in", norm(w, "mlp", x))))


def short_transformer():
    return gr.find_block("transformer").with_options(heads=2, context=3)


@pytest.mark.parametrize("equations", [residual, gated, attention])
def test_a_block_computes_its_equations(equations):
    outputs, w = randomised(short_transformer() if equations is attention else equations.__name__)
    np.testing.assert_allclose(outputs, norm(w, "stream", equations(w, dense(w, "stream", X))), atol=1e-3)


def test_single_steps_give_a_padded_and_packed_sequence():
    assert gr.check_block("gated", "deltanet", 8, layers=1) < 1e-4
    assert gr.check_block(short_transformer(), hidden_size=8, layers=1) < 1e-4


def test_a_block_that_sees_the_future_is_caught():
    peeking = gr.Block("peeking", lambda b, x: x - x.mean(0, keepdims=True) / 2, stream=True)
    with pytest.raises(gr.UserError, match="not what its steps give"):
        gr.check_block(peeking, hidden_size=4, layers=1)


WEIGHTS = jnp.ones((4, 4))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda b, x: b.cell(b.cell(x)), r"b\.cell twice"),
        (lambda b, x: b.dense("a", b.dense("a", x)), "'a' is repeated"),
        (lambda b, x: x @ WEIGHTS, "closed-over"),
        (lambda b, x: x[0], "must return one array"),
        (lambda b, x: x + b.cell(x, width=5), r"fails at width 4 .*test_blocks.py, line"),
    ],
)
def test_mistakes_are_named(function, message):
    with pytest.raises(gr.UserError, match=message):
        gr.Recurrent("gru", 4, 4, block=gr.Block("mine", function, stream=True), rngs=nnx.Rngs(0))


OWN = """
import gru_research as gr

@gr.cell(state={"y": gr.State(), "m": gr.State(shape=lambda width, rank: (rank, width), init=0.5)})
def own_memory(g, y, m, *, rank=2):
    (k,), (v,) = g.input("k", width=rank), g.input("v")
    m = g.gate("keep", k, gr.sigmoid)[..., None] * m + gr.tanh(v)[:, None]
    return m.mean(1), m

@gr.block
def own_shift(b, x, *, size=2):
    return x + 0.5 * b.dropout(b.cell(b.convolve("shift", x, size)))
"""


def test_a_language_model_of_a_users_cell_and_block_trains_on_a_mesh_generates_and_is_known_again(tmp_path):
    (path := tmp_path / "own.py").write_text(OWN)
    (tmp_path / "text").write_text("a b c d\n" * 300)
    gr.load_cells(path)
    model = {"cell": "own_memory", "cell_options.rank": 3, "block": "own_shift", "block_options.size": 3}
    model |= {"hidden_size": 8, "embedding_size": 8, "dropout.vertical": 0.1}
    settings = {"data.task": "language_model", "data.train_file": tmp_path / "text", "data.length": 6, "mesh.data": 2}
    settings |= {"data.batch_size": 4, "train.steps": 150, "optimizer.learning_rate": 0.03, "optimizer.warmup_steps": 5}
    config = gr.Config().override(settings | {f"model.{key}": value for key, value in model.items()})
    assert gr.train(config, tmp_path / "run")["test_perplexity"] < 1.2
    assert gr.load(tmp_path / "run").generate("a b", length=5, temperature=0).split() == list("cdab")

    path.write_text(OWN.replace("x + 0.5", "x + 0.25"))
    with pytest.raises(gr.UserError, match="another definition of the block own_shift"):
        gr.load(tmp_path / "run", cells=path)
    with pytest.raises(gr.UserError, match="another definition of the block own_shift"):
        gr.train(config, tmp_path / "run")
