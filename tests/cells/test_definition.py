import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gru_research import UserError, cell, find_cell, init_cell, load_cells, sigmoid, step, tanh
from gru_research.cells.config import GatesConfig

KEY = jax.random.key(0)
WEIGHTS = jnp.ones((4, 4))


def repeated(g, h):
    return tanh(g.input("h") + g.recur(h, "h") + g.recur(tanh(h), "h"))


def closed_over(g, h):
    return tanh(g.input("h") + h @ WEIGHTS)


def of_fixed_width(g, h):
    return tanh(g.input("h") + h @ WEIGHTS[:3, :3])


def two_for_one(g, h):
    return g.input("h") + h, h


def deaf(g, h):
    return tanh(g.recur(h, "h"))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (repeated, "'h' is repeated"),
        (closed_over, "closed-over"),
        (of_fixed_width, r"fails at width 4 with 3 inputs \(.*test_definition.py, line \d+\)"),
        (two_for_one, "must return its 1 state"),
        (deaf, "does not depend on g.input"),
    ],
)
def test_tracing_refuses(function, message):
    with pytest.raises(UserError, match=message):
        init_cell(cell(function), KEY, 3, 4)


def test_a_traced_scalar_may_not_be_closed_over():
    def loss(gain):
        return cell(lambda g, h: gain * h + g.input("h")).layout

    with pytest.raises(UserError, match="closed-over"):
        jax.grad(loss)(1.0)


def test_defaults_are_orthogonal_per_gate_with_a_forget_bias_of_one():
    params = init_cell("lstm", KEY, 3, 16)
    for matrix in params["recurrent"].values():
        np.testing.assert_allclose(np.asarray(matrix).T @ np.asarray(matrix), np.eye(16), atol=1e-4)
    assert not np.allclose(params["recurrent"]["i"], params["recurrent"]["f"])
    assert {name: set(np.asarray(x)) for name, x in params["bias"].items()} == {"i": {0}, "f": {1}, "n": {0}, "o": {0}}


def test_config_sets_bias_initialiser_and_activation_per_gate():
    gates = GatesConfig().override(
        {"bias.z": "-50", "recurrent_init.all": "zeros", "recurrent_init.r": "identity", "activation.candidate": "relu"}
    )
    changed = gates.apply(find_cell("gru"))
    params, x = init_cell(changed, KEY, 3, 16), np.random.default_rng(0).normal(size=(2, 3))
    np.testing.assert_array_equal(params["recurrent"]["r"], np.eye(16))
    (h,) = step(changed, params, [np.ones((2, 16))], x, "float32")
    np.testing.assert_allclose(h, np.maximum(x @ np.asarray(params["input"]["n"]), 0), atol=1e-3)


def test_chrono_spreads_time_scales_and_opposes_the_input_gate():
    bias = init_cell(find_cell("lstm").initialised(chrono=100), KEY, 3, 16)["bias"]
    assert 1 <= np.exp(bias["f"]).min() < 25 and 75 < np.exp(bias["f"]).max() <= 99
    np.testing.assert_array_equal(bias["i"], -bias["f"])


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("bias.f", 1, "Choose from: n, r, z"),
        ("clamp.updat", 1, "Did you mean 'update'"),
        ("activation.z", "relu", "gate of cell gru"),
    ],
)
def test_unknown_gates_are_refused(key, value, message):
    with pytest.raises(UserError, match=message):
        GatesConfig().override({key: value}).apply(find_cell("gru"))


def test_a_clamp_drops_the_weights_behind_it_and_a_cut_only_their_gradient():
    assert find_cell("gru").clamp(reset=1.0).layout.products == (("z", "n"),)
    cut, params = find_cell("gru").cut("reset"), init_cell("gru", KEY, 3, 16)
    gradient = jax.jit(jax.grad(lambda p: step(cut, p, [jnp.ones((2, 16))], jnp.ones((2, 3)))[0].sum()))(params)
    assert {name: bool(x.any()) for name, x in gradient["recurrent"].items()} == {"r": False, "z": True, "n": True}


def test_only_updates_that_are_linear_in_the_state_count_as_affine():
    assert cell(lambda g, h: sigmoid(g.input("z")) * h - g.input("n")).layout.affine
    assert not cell(lambda g, h: h * h + g.input("n")).layout.affine
    assert not cell(lambda g, h: g.input("n") / h).layout.affine


SOURCE = """
import gru_research
LEAK = 0.5
def squash(x):
    return gru_research.tanh(x)
@gru_research.cell
def from_file(g, h):
    return LEAK * h + squash(g.input("h"))
"""


def test_a_mistake_in_a_file_of_cells_gets_its_line(tmp_path):
    (path := tmp_path / "cells.py").write_text(SOURCE.replace("LEAK *", "LEEK *"))
    with pytest.raises(UserError, match=r"cells\.py, line 8: NameError"):
        load_cells(path)
