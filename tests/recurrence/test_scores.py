import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gru_research.recurrence.scores import additive_scores


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize(("rows", "queries"), [(2, 1), (3, 9), (9, 12)])
def test_scores_and_their_derivatives_match_the_formulas(monkeypatch, platform, rows, queries):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    random, shapes = np.random.default_rng(0), [(rows, 5, 7), (rows, queries, 7), (1, 7)]
    (keys, query, vector), tangents = ([random.standard_normal(s, np.float32) for s in shapes] for _ in range(2))
    d = random.standard_normal((rows, queries, 5), np.float32)
    units = np.tanh(keys[:, None] + query[:, :, None].astype(np.float64))
    d_sum = d[..., None] * vector[0] * (1 - units**2)
    wanted = [d_sum.sum(1), d_sum.sum(2), np.einsum("bqs,bqsh->h", d, units)[None]]

    scores, pull_back = jax.vjp(additive_scores, keys, query, vector)
    for got, want in zip([scores, *pull_back(d)], [units @ vector[0], *wanted], strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)
    forward = jax.jvp(additive_scores, [keys, query, vector], tangents)[1]
    assert np.vdot(forward, d) == pytest.approx(sum(map(np.vdot, wanted, tangents)), abs=1e-3)


def test_the_gradient_needs_far_less_memory_than_all_terms():
    rows, length, units = 128, 64, 256
    arrays = [jax.ShapeDtypeStruct(s, jnp.float32) for s in [(rows, length, units)] * 2 + [(1, units)]]
    gradient = jax.jit(jax.grad(lambda *x: jax.nn.logsumexp(additive_scores(*x)), (0, 1, 2)))
    assert gradient.lower(*arrays).compile().memory_analysis().temp_size_in_bytes < rows * length**2 * units * 4 / 4
