"""The carry and the half-life depend on what a cell computes, and not on how it is written."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import gru_research as gr
from gru_research.probes.findings import examine
from gru_research.probes.output import layer_lines
from gru_research.probes.recording import record

INPUTS = np.random.default_rng(0).normal(size=(2, 30, 3)).astype(np.float32)
QUICK = {"exponents": 0, "jacobian_steps": ()}


@gr.cell(state=("re", "im"))
def probed_rotation(g, re, im):
    (a, b), radius, angle = g.input("re", "im"), g.vector("radius"), g.vector("angle")
    cos, sin = radius * jnp.cos(angle), radius * jnp.sin(angle)
    return cos * re - sin * im + a, sin * re + cos * im + b


def test_a_rotating_state_has_the_half_life_of_its_radius_at_every_angle(random_params):
    params, radii = random_params(probed_rotation), np.float32([0.99, 0.99, 0.99, 0.5, 0.01, 1.01])
    params["vector"] = {"radius": radii, "angle": np.float32([0, 0.3, 1.5, 3, 1, 1])}
    found = gr.probe_cell(probed_rotation, params, INPUTS, lengths=[30, 11], **QUICK)
    np.testing.assert_allclose(found.half_life, [*np.log(0.5) / np.log(radii[:-1]), np.inf], rtol=1e-3)


def delta(read, squash):
    def probed_delta(g, y, flat):
        q, k, v, rate = (x[:, :2] for x in g.input("q", "k", "v", "rate"))
        memory, k = flat[:, :4].reshape(-1, 2, 2), k / jnp.linalg.norm(k, axis=-1, keepdims=True)
        # The rate sees the memory, so that the gate itself lies on the carry.
        write = g.tap("write", squash(rate[:, :1] + g.vector("peek")[:, :1] * flat[:, :1]))
        memory += write[..., None] * (v - read(memory, g.tap("key", k)))[..., None] * k[:, None]
        return jnp.resize(read(memory, q), y.shape), jnp.resize(memory, y.shape)

    return gr.cell(probed_delta, state=("y", "flat"))


def test_a_delta_rule_has_the_same_figures_in_any_spelling_and_they_are_those_of_its_projections(random_params):
    first = delta(lambda m, k: jnp.einsum("bij,bj->bi", m, k), gr.sigmoid)
    second = delta(lambda m, k: (m * k[:, None]).sum(-1), lambda x: (1 + jnp.tanh(x / 2)) / 2)
    params = random_params(first, units=4)
    a, b = (gr.probe_cell(cell, params, INPUTS[:1], **QUICK) for cell in (first, second))
    np.testing.assert_allclose(a.half_life, b.half_life, rtol=1e-4)
    np.testing.assert_allclose(a.gradient.carry.log10, b.gradient.carry.log10, atol=1e-4)

    params["vector"]["peek"][:], product = 0, np.eye(2)
    found = gr.probe_cell(first, params, INPUTS[:1], **QUICK)
    for write, key in zip(*found.first_sequence.values(), strict=True):
        product = (np.eye(2) - write * np.outer(key, key)) @ product
    np.testing.assert_allclose(found.half_life, np.tile(30 / -np.log2(np.linalg.norm(product, axis=0)), 2), rtol=1e-3)


def probed_summed(g, h):
    u = g.param("u", (g.width, g.width), 0.0)
    return h / 2 + jnp.tanh(g.input("h") + (h[:, :, None] * u[None]).sum(1))


def probed_looped(g, h):
    (x,) = g.input("h")

    def refine(k, h):
        return jax.lax.cond(k > 0, lambda: h / 2, lambda: h) + g.gate("inner", x + g.recur(h, "h")[0], jnp.tanh)

    return jax.lax.fori_loop(0, 2, refine, h)


@pytest.mark.parametrize("function", [probed_summed, probed_looped])
def test_a_learned_matrix_is_off_the_carry_however_it_is_applied(random_params, function):
    cell = gr.cell(function)
    found = gr.probe_cell(cell, random_params(cell), INPUTS, **QUICK)
    np.testing.assert_allclose(found.half_life, 1, rtol=1e-5)
    np.testing.assert_allclose(found.gradient.carry.norm, 0.5 ** np.arange(30), rtol=1e-5)


def test_the_infinite_start_of_a_stabiliser_is_no_forgetting(random_params):
    params = jax.tree.map(np.zeros_like, random_params("slstm", units=4))
    params["bias"]["z"][:] = 1
    found = gr.probe_cell("slstm", params, INPUTS, **QUICK)
    np.testing.assert_allclose(found.half_life, 1, rtol=0.05)  # Its forget gate is 1/2.


def test_a_cell_without_a_carry_says_so_and_prints_no_half_life(linear):
    found = linear(np.eye(4) / 2, 10_000)
    assert not found.has_carry
    assert next(line for line in layer_lines(found) if "half-life" in line).startswith("no carry")


def test_a_reset_is_no_forgetting(random_params):
    stack = nnx.eval_shape(lambda: gr.Recurrent(probed_rotation, 3, 6, rngs=nnx.Rngs(0)))
    params = random_params(probed_rotation)
    params["vector"]["radius"][:] = 0.5
    stack.set_params("layer0_forward", params)
    resets = np.tile(np.arange(30) == 20, (2, 1))
    _, recording = record(lambda runner: stack(INPUTS, resets=resets, runner=runner).outputs[:, -1].sum())
    (found,) = examine(recording, (), 1).values()
    np.testing.assert_allclose([*found.half_life, *-found.lyapunov_exponents / np.log(2)], 1, rtol=1e-4)
    assert list(found.gradient.total.status) == ["ok"] * 10 + ["zero"] * 20
