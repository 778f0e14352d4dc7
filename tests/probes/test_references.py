"""The probes against plain loops under autodiff, and against a backward pass written by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy.special import expit

import gru_research as gr
from gru_research.probes.gradient import gradient_by_lag
from gru_research.probes.recording import record

STEPS, UNITS, LENGTHS = 7, 6, np.array([7, 5, 0])
INPUTS = np.random.default_rng(0).normal(size=(3, STEPS, 3)).astype(np.float32)


def nudged(cell, params, inputs, nudges, reverse):
    """A loop over one sequence that adds `nudges[t]` to each state, so that their gradient is the state's."""

    def step(state, now):
        new = gr.step(cell, params, tuple(state), now[0][None])
        state = jnp.stack(new) + now[1]
        return state, state[0, 0]

    return jax.lax.scan(step, jnp.zeros_like(nudges[0]), (inputs, nudges), reverse=reverse)


def test_every_direction_of_a_stack_matches_autodiff_despite_padding(random_params):
    cell, layers = "gru_2014", 2
    stack = nnx.eval_shape(lambda: gr.Recurrent(cell, 3, UNITS, layers=layers, bidirectional=True, rngs=nnx.Rngs(0)))
    for k, name in enumerate(stack.names):
        stack.set_params(name, random_params(cell, 3 if k < 2 else 2 * UNITS, UNITS, seed=k))

    def loss(outputs, finals):
        return jnp.sin(outputs).sum() + sum((x**2).sum() for x in jax.tree.leaves(finals))

    def by_hand(nudges, x):
        finals = []
        for names in zip(stack.names[::2], stack.names[1::2], strict=True):
            runs = [nudged(cell, stack.params(name), x, nudges[name], "backward" in name) for name in names]
            x, finals = jnp.concatenate([run[1] for run in runs], -1), finals + [run[0] for run in runs]
        return loss(x, finals)

    recorded = jax.jit(lambda: record(lambda r: loss(*stack(INPUTS, lengths=LENGTHS, runner=r)), stack.params))
    flows, norms = gradient_by_lag(recorded()[1]), {name: [] for name in stack.names}
    for x, length in zip(INPUTS[:2], LENGTHS, strict=False):
        zeros = dict.fromkeys(stack.names, jnp.zeros((length, len(stack.cell.state), 1, UNITS)))
        for name, gradient in jax.jit(jax.grad(by_hand))(zeros, x[:length]).items():
            by_time = np.linalg.norm(gradient.reshape(length, -1), axis=1)
            norms[name].append((by_time if "backward" in name else by_time[::-1])[:5])
    for name in stack.names:
        np.testing.assert_allclose(flows[name].total.norm, np.mean(norms[name], axis=0), rtol=1e-4)


def test_a_lower_layer_stays_readable_where_the_upper_one_has_left_float32(random_params):
    stack = nnx.eval_shape(lambda: gr.Recurrent("min_gru", 1, 1, layers=2, rngs=nnx.Rngs(0)))
    for name, kept in zip(stack.names, (-200.0, 0.0), strict=True):
        weights = {"input": {"z": [[0.0]], "n": [[1.0]]}, "bias": {"z": [kept], "n": [0.0]}}
        stack.set_params(
            name,
            {kind: {k: jnp.array(x) for k, x in part.items()} for kind, part in weights.items()}
            | {"recurrent": {}, "vector": {}},
        )
    recorded = jax.jit(lambda: record(lambda r: stack(np.ones((1, 2000, 1)), runner=r).outputs[0, -1, 0], stack.params))
    # The lower layer keeps nothing, so its gradient is all from the upper one, which takes in half and keeps half.
    lower = gradient_by_lag(recorded()[1])["layer0_forward"]
    np.testing.assert_allclose(lower.total.log10, np.arange(1, 2001) * np.log10(0.5), rtol=1e-6)


def test_a_gru_matches_its_jacobians_written_by_hand_in_float64(random_params):
    params = random_params("gru")
    w, b, u = (jax.tree.map(np.float64, params[kind]) for kind in ("input", "bias", "recurrent"))
    h, jacobians, carries, updates = np.zeros(UNITS), [], [], []
    for x in INPUTS[0, ::-1]:
        r, z = (expit(x @ w[gate] + b[gate] + h @ u[gate]) for gate in "rz")
        inner = h @ u["n"] + params["vector"]["recurrent_bias"]
        n = np.tanh(x @ w["n"] + b["n"] + r * inner)
        by_candidate = (u["n"] * r + u["r"] * r * (1 - r) * inner) * (1 - n**2) * (1 - z)
        jacobians.append(np.diag(z) + u["z"] * z * (1 - z) * (h - n) + by_candidate)
        carries.append(np.diag(z))
        updates.append(z)
        h = z * h + (1 - z) * n

    found = gr.probe_cell("gru", params, INPUTS[:1], reverse=True, loss=lambda x: x.state[0].sum(), jacobian_steps=[3])
    total = carry = np.ones(UNITS)
    for lag in range(STEPS):
        wanted = np.linalg.norm([total, carry, total - carry], axis=1)
        np.testing.assert_allclose([curve.norm[lag] for curve in found.gradient], wanted, rtol=1e-4)
        total, carry = jacobians[-1 - lag] @ total, carries[-1 - lag] @ carry
    values = np.linalg.svd(np.linalg.multi_dot(jacobians[-3:]), compute_uv=False)
    np.testing.assert_allclose(found.log10_singular_values[3], np.log10(values), atol=1e-4)
    # All the exponents together give the growth of volume. The first step only warms up.
    assert found.lyapunov_exponents.sum() == pytest.approx(np.linalg.slogdet(jacobians[1:])[1].mean(), abs=1e-4)
    np.testing.assert_allclose(found.first_sequence["update"], updates[::-1], atol=1e-6)


def test_the_carry_of_an_lstm_is_the_product_of_its_forget_gates(random_params):
    found = gr.probe_cell("lstm", random_params("lstm"), INPUTS[:1], loss=lambda x: x.state[1].sum(), exponents=0)
    products = np.cumprod(found.first_sequence["forget"][::-1], axis=0)
    np.testing.assert_allclose(found.gradient.carry.norm[1:], np.linalg.norm(products, axis=1)[:-1], rtol=1e-5)
