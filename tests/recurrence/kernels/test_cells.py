"""Every cell that the kernels take, on both, in the simulator."""

import jax
import jax.numpy as jnp
import pytest

from gru_research.cells.catalogue import BUILT_IN
from gru_research.cells.gates import tanh
from gru_research.recurrence.fused.kernel import FusedKernel
from gru_research.recurrence.fused.plan import Tiling
from gru_research.recurrence.kernels import requirements
from gru_research.recurrence.local.kernel import LocalKernel
from gru_research.tuning.loops import in_float32, make_loop, with_gradients
from tests.recurrence.kernels import cases
from tests.recurrence.kernels.cases import EVERY_CONTROL, H100
from tests.recurrence.kernels.simulator import LocalSimulator, Simulator


def assert_both_match_reference(cell, loops):
    """All three run in one program, since compiling is most of the time."""
    kernels = FusedKernel(Simulator(H100), H100, Tiling(32), Tiling(32)), LocalKernel(LocalSimulator())
    runs = [in_float32(cell), *(cases.on_kernel(cell, kernel) for kernel in kernels)]
    want, *results = cases.quickly(lambda loops: [with_gradients(run)(loops) for run in runs], loops)
    for got in results:
        cases.assert_close(got, want)


# Of the cells that only clamp a gate of another, one is enough.
@pytest.mark.parametrize("name", [name for name in cases.ELIGIBLE if "_no_" not in name or name == "gru_no_reset"])
def test_built_in_cell_with_every_control(name):
    assert_both_match_reference(BUILT_IN[name], [make_loop(BUILT_IN[name], width=40, controls=EVERY_CONTROL)])


def test_every_primitive():
    assert_both_match_reference(cases.every_primitive, [make_loop(cases.every_primitive)])


@cases.as_cell
def learned(g, h):
    """Numbers and vectors of each shape, used more than once, through functions of their own, and across two gates."""
    (x,), (u,) = g.input("h"), g.recur(h, "h", heads=3)
    rate, shift = jax.nn.sigmoid(g.param("rate", (), 0.0)), g.param("shift", (1,), 0.0)
    gain, wide = g.param("gain", (g.width,), 1.0), g.param("wide", (1, 2 * g.width), 1.0)
    both = rate * tanh(jnp.concatenate([x + shift[None], u + g.x], axis=1) * wide)
    scaled = jnp.clip(gain, -0.4, 0.4)[None] / (1 + rate) * both[:, g.width :]
    return (
        (1 - rate) * h + scaled + both[:, : g.width] * jax.lax.stop_gradient(g.param("cut", (), 1.0)) - 0.1 * gain[None]
    )


@pytest.mark.parametrize("rows", [1, 24])
def test_learned_arrays_heads_and_the_raw_input(rows):
    assert_both_match_reference(learned, [make_loop(learned, rows=rows, controls=("mask",))])


def test_options_reach_the_kernel():
    cell = BUILT_IN["slstm"].with_options(heads=2)
    assert_both_match_reference(cell, [make_loop(cell, width=72, controls=("resets",))])


@jax.custom_vjp
def centred_gradient(x):
    return x


centred_gradient.defvjp(lambda x: (x, None), lambda _, d: (d - d.mean(),))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda g, x: x * x.sum(), "a reduction"),
        (lambda g, x: x - x.mean(0, keepdims=True), "a reduction"),
        (lambda g, x: x * g.vector("v").sum(), "a reduction"),
        (lambda g, x: x * centred_gradient(g.vector("v")), "a reduction"),
        (lambda g, x: centred_gradient(x), "a reduction"),
        (lambda g, x: x * g.vector("v").reshape(4, -1)[::-1].reshape(1, -1), "the primitive `reshape`"),
        (lambda g, x: x * g.param("p", (g.width,), 1.0)[0], "on parts of a gate"),
        (lambda g, x: x * g.param("p", (2, g.width), 1.0)[:1], "neither a number nor a vector"),
        (lambda g, x: x * g.param("p", (3,), 1.0).sum(), "another width"),
        (lambda g, x: x + x[:1], "on parts of a gate"),
        (lambda g, x: jnp.pad(x, [(0, 0), (1, 0)])[:, :-1], "on parts of a gate"),
        (lambda g, x: jax.lax.while_loop(lambda x: x.max() > 1, lambda x: x / 2, x), "no gradient"),
    ],
)
def test_what_mixes_rows_or_units_is_refused(function, reason):
    cell = cases.as_cell(lambda g, h: function(g, g.input("h")[0] + g.recur(h, "h")[0]))
    assert reason in requirements.loop_obstacle(cell, [make_loop(cell)])
