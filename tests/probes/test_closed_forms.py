"""Cells whose gradients, spectra and half-lives are known exactly."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import ortho_group

import gru_research as gr

ROTATION = ortho_group.rvs(4, random_state=0)
INPUTS = np.random.default_rng(0).normal(size=(2, 30, 3)).astype(np.float32)


def strict(found):
    return json.loads(json.dumps(found.to_json(), allow_nan=False))


@pytest.mark.parametrize("radius", [0.5, 1.0, 1.5])
def test_a_linear_cell_follows_its_spectral_radius_far_beyond_the_range_of_floats(linear, radius):
    found = linear(radius * ROTATION, 10_000)
    np.testing.assert_allclose(found.gradient.total.log10, np.arange(10_000) * np.log10(radius), atol=1e-3)
    np.testing.assert_allclose(found.lyapunov_exponents, np.log(radius), atol=1e-5)
    for k, values in found.log10_singular_values.items():
        np.testing.assert_allclose(values, k * np.log10(radius), atol=1e-5)

    data = strict(found)
    assert data["gradient_norm"][200] == pytest.approx(radius**200, rel=1e-4, abs=0)
    assert data["status"][-1] == {0.5: "underflow", 1.0: "ok", 1.5: "overflow"}[radius]
    assert min(data["gradient_norm"]) > 0
    assert None not in data["gradient_norm"] + data["log10_gradient_norm"]


def test_a_matrix_that_is_not_normal_has_its_own_singular_values_and_eigenvalues_as_exponents(linear):
    eigenvalues = np.array([0.9, -0.7, 0.5, 0.3])
    matrix = np.float32(np.diag(eigenvalues) + np.triu(np.ones((4, 4)), 1)).astype(np.float64)
    found = linear(matrix, 10_000, jacobian_steps=(1, 7, 100))
    np.testing.assert_allclose(found.lyapunov_exponents, np.log(np.abs(eigenvalues)), atol=1e-4)
    np.testing.assert_allclose(np.diff(found.gradient.total.log10)[100:], np.log10(0.9), atol=1e-5)
    for k in (1, 7):
        wanted = np.linalg.svd(np.linalg.matrix_power(matrix, k), compute_uv=False)
        np.testing.assert_allclose(found.log10_singular_values[k], np.log10(wanted), atol=1e-6)
    # (0.5 / 0.9) ** 100 is far under what rounding leaves of the largest.
    assert np.isnan(found.log10_singular_values[100][2:]).all()


def test_a_true_zero_is_zero(linear):
    data = strict(linear(np.eye(4, k=1), 10_000))
    assert data["status"] == ["ok"] * 4 + ["zero"] * 9996
    assert set(data["gradient_norm"][4:]) == {0.0}


@gr.cell
def probed_tanh(g, h):
    (x,), (u,) = g.input("h"), g.recur(h, "h")
    return jnp.tanh(x + u)


@pytest.mark.parametrize(
    ("cell", "status", "norm"),
    [(probed_tanh, "underflow", sys.float_info.min), (gr.find_cell("rnn").activate(candidate=jax.nn.relu), "zero", 0)],
    ids=["saturated", "dead"],
)
def test_a_slope_lost_to_rounding_is_told_from_one_that_is_zero(random_params, cell, status, norm):
    params = random_params(cell)
    params["bias"]["h"][:] = -200
    found = gr.probe_cell(cell, params, INPUTS, exponents=0, jacobian_steps=())
    curve = found.gradient.total
    assert not any(tap.saturated for tap in found.taps.values())  # A dead ReLU is no shut gate.
    assert list(curve.status) == ["ok"] + [status] * 29
    assert curve.norm[-1] == norm


def test_a_gru_with_its_update_gate_clamped_to_one_keeps_a_flat_gradient(random_params):
    found = gr.probe_cell(gr.find_cell("gru").clamp(update=1.0), random_params("gru"), INPUTS)
    np.testing.assert_allclose([found.gradient.total.norm, found.gradient.carry.norm], 1, rtol=1e-6)
    assert set(found.gradient.gates.status) == {"zero"}
    assert np.isposinf(found.half_life).all()
    assert found.taps["update"].saturated == (0, 1)
    np.testing.assert_allclose(found.lyapunov_exponents, 0, atol=1e-6)
    strict(found)


def test_with_the_gradient_stopped_at_every_tap_only_the_carry_is_left(random_params):
    cell = gr.find_cell("gru").cut("update", "candidate")
    flow = gr.probe_cell(cell, random_params("gru"), INPUTS, exponents=0, jacobian_steps=()).gradient
    np.testing.assert_allclose(flow.total.log10, flow.carry.log10, atol=1e-6)
    assert set(flow.gates.status) == {"zero"}


@pytest.mark.parametrize(("cell", "gate", "tap"), [("gru", "z", "update"), ("lstm", "f", "forget")])
def test_a_constant_gate_sets_the_half_life_and_the_histogram(random_params, cell, gate, tap):
    params, bias = random_params(cell), np.array([-3.0, -1, 0.2, 1, 3, 5])
    params["input"][gate][:], params["recurrent"][gate][:], params["bias"][gate][:] = 0, 0, bias
    found = gr.probe_cell(cell, params, INPUTS, lengths=[30, 11], exponents=0, jacobian_steps=())
    np.testing.assert_allclose(found.half_life, np.log(0.5) / np.log(expit(bias)), rtol=1e-3)
    seen = found.taps[tap]
    assert seen.mean == pytest.approx(expit(bias).mean())
    assert seen.saturated == pytest.approx((1 / 6, 2 / 6))
    np.testing.assert_allclose(seen.shares, np.histogram(expit(bias), seen.edges)[0] / 6)


@gr.cell
def probed_leak(g, h):
    (x,), (u,) = g.input("h"), g.recur(h, "h")
    leak = g.tap("leak", jax.nn.sigmoid(g.vector("rate", 0.0)))
    return g.tap("state", leak * h + 1e-12 * (x + u))


def test_the_split_needs_no_named_gates_and_resolves_a_part_far_under_the_total(random_params):
    params = random_params(probed_leak, units=4)
    params["vector"]["rate"][:], params["recurrent"]["h"] = 0, np.float32(ROTATION)
    found, lags = gr.probe_cell(probed_leak, params, INPUTS), np.arange(30)
    np.testing.assert_allclose(found.gradient.carry.norm, 0.5**lags, rtol=1e-5)
    np.testing.assert_allclose(found.gradient.gates.norm, 1e-12 * lags * 0.5 ** (lags - 1.0), rtol=1e-4)
    assert found.first_sequence["leak"].shape == (30, 4)


@pytest.mark.parametrize("options", [{"lengths": [0, 0]}, {"jacobian_steps": [0]}])
def test_mistakes_are_refused(linear, options):
    with pytest.raises(gr.UserError):
        linear(ROTATION, 5, **options)
