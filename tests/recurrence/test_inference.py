"""On a CPU the scan has forms of its own for a loop with no gradient, and for few rows. All give the same."""

import functools

import jax
import numpy as np
import pytest

from gru_research import init_cell, unroll
from gru_research.core.noise import Dropout
from gru_research.recurrence import deferred, inference

STEPS, ROWS, WIDTH = 17, 3, 8


def run(cell, backend, reverse, params, inputs):
    resets = np.arange(STEPS) == np.c_[[9, -1, 2]]
    options = {"lengths": [17, 11, 0], "resets": resets, "dropout": Dropout(seed=1, horizontal=0.2)}
    return unroll(cell, params, inputs, backend=backend, reverse=reverse, **options)


def case(cell):
    random = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: init_cell(cell, jax.random.key(0), WIDTH, WIDTH))
    params = jax.tree.map(lambda x: 0.4 * random.standard_normal(x.shape, np.float32), shapes)
    return params, random.standard_normal((ROWS, STEPS, WIDTH), np.float32)


def assert_same(got, want):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5), got, want)


@pytest.mark.parametrize(("cell", "reverse"), [("lstm", False), ("sru", True)])
def test_projections_made_a_chunk_at_a_time_give_the_same(monkeypatch, cell, reverse):
    monkeypatch.setattr(inference, "_MOST_PROJECTED", 0)
    ours, reference = (jax.jit(functools.partial(run, cell, name, reverse)) for name in ("scan", "reference"))
    assert_same(ours(*case(cell)), reference(*case(cell)))
    # Four chunks of four steps and one step more, and no array with the projections of all 17.
    compiled = ours.lower(*case(cell)).compile().as_text()
    assert f"f32[4,4,{ROWS},{WIDTH}]" in compiled and f"f32[{STEPS * ROWS}," not in compiled


def test_a_matrix_that_is_stored_transposed_gives_the_same_gradient():
    def gradient(backend):
        return jax.jit(jax.grad(lambda *x: (run("gru_2014", backend, False, *x).outputs ** 2).sum(), (0, 1)))

    assert "optimization_barrier" in gradient("scan").lower(*case("gru_2014")).as_text()
    assert_same(*(gradient(backend)(*case("gru_2014")) for backend in ("scan", "reference")))


@pytest.mark.parametrize(("steps", "trip"), [(13, 6), (16, 8), (27, 6), (28, 7)])
def test_a_gpu_unrolls_so_that_few_copies_of_the_step_are_compiled(monkeypatch, steps, trip):
    monkeypatch.setattr(deferred, "platform", lambda: "gpu")
    traced = jax.make_jaxpr(lambda xs: deferred._scan(lambda c, x: (c + x, c), 0.0, xs, False))(np.ones(steps))
    assert traced.eqns[-1].params["unroll"] == trip
