"""One contract for every output layer, and each against its textbook form."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

from gru_research import Dropout
from gru_research.core.mesh import MeshConfig, Shards, on_each_device
from gru_research.outputs import blockwise
from gru_research.outputs.config import OutputConfig
from gru_research.outputs.hierarchical import huffman
from gru_research.outputs.layer import Shortlist, Tokens

WORDS, WIDTH = 61, 8
RNG = np.random.default_rng(0)
COUNTS = np.r_[0, 3, 0, 500, 2000 // np.arange(1, WORDS - 3)]
WEIGHTS = (RNG.random(30) * (RNG.random(30) < 0.7)).astype(np.float32)
TOKENS = Tokens(RNG.normal(size=(30, WIDTH)).astype(np.float32), RNG.integers(WORDS, size=30, dtype=np.int32), WEIGHTS)


def build(kind):
    return OutputConfig(kind=kind, head_size=6, noise_samples=20).build(COUNTS, Shards(), "float32")


@pytest.mark.parametrize("kind", ["full", "hierarchical", "nce", "adaptive"])
def test_search_and_the_exact_loss_see_one_normalised_distribution(kind):
    layer, shortlist = build(kind), Shortlist(10, np.array([[20, 45, 0]], np.int32))

    @jax.jit
    def run():
        params, hidden = layer.init(jax.random.key(0), WIDTH), TOKENS.hidden[None]

        def by_search(params):
            return -(WEIGHTS * layer.predictor(params)(hidden)[0, np.arange(30), TOKENS.targets]).sum()

        losses = [jax.value_and_grad(f)(params) for f in (by_search, lambda p: layer.exact_loss(p, TOKENS))]
        return layer.predictor(params)(hidden)[0], layer.shortlist_predictor(params, shortlist)(hidden)[0], losses

    log_probs, listed, losses = jax.device_get(run())
    np.testing.assert_allclose(np.exp(log_probs[:, :WORDS]).sum(-1), 1, atol=1e-5)
    assert not np.exp(log_probs[:, WORDS:]).any() and not np.exp(listed[:, -1]).any()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), *losses)
    chosen = np.exp(log_probs[:, [*range(10), 20, 45]])
    np.testing.assert_allclose(np.exp(listed[:, :-1]), chosen / chosen.sum(-1, keepdims=True), atol=1e-5)


@pytest.mark.parametrize(
    ("block", "tile", "count"), [(30, None, 1), (7, None, 1), (8, 25, 1), (30, None, 3), (7, 10, 3)]
)
def test_blocks_tiles_and_shards_equal_the_plain_smoothed_loss(block, tile, count):
    shards, rng = Shards(count), np.random.default_rng(1)
    table, bias = rng.normal(size=(WORDS, WIDTH)).astype(np.float32), 3 * rng.normal(size=WORDS).astype(np.float32)

    def plain(table, bias, hidden):
        labels = optax.smooth_labels(jax.nn.one_hot(TOKENS.targets, WORDS), 0.1)
        return 2 * (WEIGHTS * optax.softmax_cross_entropy(hidden @ table.T + bias[None], labels)).sum()

    def ours(table, bias, hidden):
        plan = blockwise.Blocking(WORDS, block, tile or len(table), shards, np.dtype("float32"))
        return 2 * blockwise.cross_entropy(plan, table, bias, TOKENS._replace(hidden=hidden), blockwise.Smoothing(0.1))

    specs = (P("vocab"), P("vocab"), P())
    program = on_each_device(jax.value_and_grad(ours, (0, 1, 2)), MeshConfig(vocab=count).build(), specs, (P(), specs))
    loss, (d_table, d_bias, d_hidden) = jax.device_get(
        jax.jit(program)(shards.pad(table), shards.pad(bias), TOKENS.hidden)
    )
    wanted = jax.jit(jax.value_and_grad(plain, (0, 1, 2)))(table, bias, TOKENS.hidden)
    got = (loss, (d_table[:WORDS], d_bias[:WORDS], d_hidden))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), got, wanted)
    assert not d_table[WORDS:].any() and not d_bias[WORDS:].any()


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_the_whole_logit_matrix_never_exists(platform, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    words, tokens, width = 500_000, 8192, 16
    layer = OutputConfig().build(np.ones(words), Shards(), "float32")
    params = jax.eval_shape(lambda: layer.init(jax.random.key(0), width))
    batch = Tokens(jnp.zeros((tokens, width)), jnp.zeros(tokens, jnp.int32), jnp.ones(tokens))
    compiled = jax.jit(jax.grad(layer.exact_loss)).lower(params, batch).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < words * tokens * 4 / 20


def test_the_huffman_tree_is_complete_and_within_a_bit_of_the_entropy():
    shares = (COUNTS + 0.5) / (COUNTS + 0.5).sum()
    depths = huffman(shares).depth[:WORDS]
    assert (0.5**depths).sum() == 1
    assert 0 <= shares @ depths + shares @ np.log2(shares) < 0.1


def test_nce_draws_noise_by_count_and_has_the_textbook_loss():
    layer = build("nce")
    draws = np.asarray(jax.jit(jax.vmap(lambda step: layer.draw(Dropout(0).fold(step))))(jnp.arange(3000)))
    np.testing.assert_allclose(np.bincount(draws.ravel(), minlength=WORDS) / draws.size, layer.frequencies, atol=0.005)

    params = jax.device_get(layer.init(jax.random.key(0), WIDTH))
    model = np.exp(TOKENS.hidden @ params["table"][:WORDS].T + params["word_bias"][:WORDS])
    from_data = model / (model + 20 * layer.frequencies)
    wanted = -np.log(from_data[np.arange(30), TOKENS.targets]) - np.log(1 - from_data[:, draws[0]]).sum(-1)
    got = jax.jit(lambda params: layer.loss(params, TOKENS, 0.0, Dropout(0).fold(jnp.int32(0))))(params)
    assert got == pytest.approx(WEIGHTS @ wanted, rel=1e-4)


@pytest.mark.parametrize(("count", "smoothing"), [(1, 0.0), (3, 0.1)])
def test_a_partitions_loss_is_the_plain_one_with_corrected_logits(count, smoothing):
    shards, rng, size = Shards(count), np.random.default_rng(2), 29
    table, bias = rng.normal(size=(size, WIDTH)).astype(np.float32), rng.normal(size=size).astype(np.float32)
    shares, targets = rng.uniform(0.05, 1, size).astype(np.float32), TOKENS.targets % size
    layer = OutputConfig(kind="partitioned", partition_size=size).build(COUNTS, shards, "float32")

    def plain(table, bias):
        labels = (1 - smoothing) * np.eye(size)[targets] + smoothing * (1 / shares) / (1 / shares).sum()
        return WEIGHTS @ optax.softmax_cross_entropy(TOKENS.hidden @ table.T + (bias - np.log(shares))[None], labels)

    def ours(table, bias):
        tokens = TOKENS._replace(targets=targets, log_shares=jnp.log(shares))
        return layer.loss({"table": table, "word_bias": bias}, tokens, smoothing, Dropout())

    specs = (P("vocab"), P("vocab"))
    program = on_each_device(jax.value_and_grad(ours, (0, 1)), MeshConfig(vocab=count).build(), specs, (P(), specs))
    loss, gradients = jax.device_get(jax.jit(program)(shards.pad(table), shards.pad(bias)))
    wanted = jax.jit(jax.value_and_grad(plain, (0, 1)))(table, bias)
    got = loss, tuple(x[:size] for x in gradients)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), got, wanted)


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_with_the_correction_partitions_are_at_rest_where_the_exact_softmax_is(smoothing):
    """Four partitions share four words, and have four of their own each."""
    counts = np.r_[400, 200, 120, 80, np.tile([9, 5, 3, 1], 4)]
    layer = OutputConfig(kind="partitioned", partition_size=8).build(counts, Shards(), "float32")
    shares = np.r_[np.ones(4), np.full(16, 1 / 4)].astype(np.float32)
    best = np.log((1 - smoothing) * counts / counts.sum() + smoothing / len(counts)).astype(np.float32)

    def loss(bias, log_shares):
        rows = np.r_[:4, 12:16]
        weights = (counts / shares / counts.sum())[rows].astype(np.float32)
        tokens = Tokens(
            np.zeros((8, 1), np.float32), np.arange(8), weights, None if log_shares is None else log_shares[rows]
        )
        return layer.loss(
            {"table": np.zeros((8, 1), np.float32), "word_bias": bias[rows]}, tokens, smoothing, Dropout()
        )

    corrected, plain = (np.abs(jax.jit(jax.grad(loss))(best, x)).max() for x in (np.log(shares), None))
    assert corrected < 1e-6 and plain > 0.01
