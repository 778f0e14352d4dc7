"""The scan keeps the sum of an input and a product in place of both, which is right only if nothing else reads them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gru_research import Cell, find_cell, init_cell, sigmoid, tanh, unroll
from gru_research.recurrence.scan import _LEAST_STATE


def crossed(g, h):
    (xa, xb), (ha, hb) = g.input("a", "b"), g.recur(h, "a", "b")
    return sigmoid(xa + hb) * tanh(ha + xb)


def input_read_again(g, h):
    (xa, xb), (ha, hb) = g.input("a", "b"), g.recur(h, "a", "b")
    return sigmoid(xa + ha) * tanh(xb + hb) + tanh(xa)


def product_returned(g, h, c):
    (xa, xb), (ha, hb) = g.input("a", "b"), g.recur(h, "a", "b")
    return tanh(xa + ha) * sigmoid(xb + hb + c), hb


def subtracted(g, h):
    (xa, xb), (ha, hb) = g.input("a", "b"), g.recur(h, "a", "b")
    return sigmoid(xa - ha) * tanh(xb + jax.lax.stop_gradient(hb))


def variant(function, *state):
    return Cell(function.__name__, function, state or ("h",))


CASES = [
    (find_cell("lstm"), {name: name for name in "ifno"}, 4),
    (find_cell("gru"), {"r": "r", "z": "z"}, 1),
    (find_cell("gru_2014"), {name: name for name in "rzn"}, 1),
    (variant(crossed), {"a": "b", "b": "a"}, 1),
    (variant(input_read_again), {"b": "b"}, 1),
    (variant(product_returned, "h", "c"), {"a": "a"}, 1),
    (variant(subtracted), {}, 1),
]


@pytest.mark.parametrize(("cell", "sums", "together"), CASES, ids=[case[0].name for case in CASES])
def test_only_true_sums_are_kept_and_the_gradient_is_that_of_autodiff(cell, sums, together):
    assert (cell.layout.sums, cell.layout.gates_together) == (sums, together)
    random, shapes = np.random.default_rng(0), jax.eval_shape(lambda: init_cell(cell, jax.random.key(0), 3, 8))
    params = jax.tree.map(lambda x: random.standard_normal(x.shape, np.float32) / 2, shapes)
    inputs, lengths = random.standard_normal((_LEAST_STATE // 8, 4, 3), np.float32), np.arange(_LEAST_STATE // 8) % 5

    def gradient(**options):
        def loss(params, inputs):
            return jnp.sin(unroll(cell, params, inputs, lengths=lengths, dtype="float32", **options).outputs).sum()

        with jax.default_matmul_precision("highest"):
            return jax.tree.leaves(jax.jit(jax.grad(loss, (0, 1)))(params, inputs))

    wanted = gradient(backend="reference")
    for remat in (False, True):
        for got, want in zip(gradient(backend="scan", remat=remat), wanted, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-3)
