"""The local kernel: its own body on the simulator and in Pallas's interpreter, and its lowering for each generation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gru_research.cells.catalogue import BUILT_IN
from gru_research.cells.gates import tanh
from gru_research.recurrence.kernels.device import Mbarriers
from gru_research.recurrence.local import backend
from gru_research.recurrence.local.device import Grid
from gru_research.recurrence.local.kernel import LocalKernel
from gru_research.tuning.loops import in_float32, make_decoder, make_loop, sized, with_gradients
from tests.recurrence.kernels import cases
from tests.recurrence.kernels.cases import EVERY_CONTROL, assert_matches_reference, quickly
from tests.recurrence.kernels.simulator import LAX, LocalSimulator, LocalWarpgroup

GRU, LSTM = BUILT_IN["gru"], BUILT_IN["lstm"]


@cases.as_cell
def headed(g, h):
    """Its two products have four heads in common."""
    (xa, xb), (ha, hb) = g.input("a", "b"), g.recur(h, "a", "b", heads=4)
    return tanh(xa + ha + g.recur(tanh(xb + hb), "c", heads=8)[0])


def simulated():
    return LocalKernel(LocalSimulator())


@pytest.mark.parametrize(
    ("name", "steps", "rows", "width", "grid"),
    [
        ("gru", 1, 1, 1, Grid(1, 1, 1)),
        ("gru_2014", 7, 32, 128, Grid(2, 1, 4)),
        ("min_gru", 5, 17, 200, Grid(2, 7, 1)),
        ("headed", 4, 17, 200, Grid(2, 4, 2)),
        ("headed", 2, 3, 56, Grid(1, 2, 1)),
    ],
)
def test_any_size_in_reverse(name, steps, rows, width, grid):
    cell, kernel = BUILT_IN.get(name, headed), simulated()
    assert_matches_reference(cell, [make_loop(cell, steps, rows, width, ("scale_once", "hold_once"))], kernel, (True,))
    assert kernel.launcher.grids == [grid, grid]


def test_two_directions_under_vmap_are_more_items():
    loops = [make_loop(GRU, width=40, controls=("mask",), seed=seed) for seed in range(2)]
    projected, kernel = np.stack([make_loop(GRU, width=40, seed=seed).projected for seed in range(3)]), simulated()

    def mapped(run):
        return quickly(
            jax.vmap(lambda x: with_gradients(run)([loop._replace(projected=x) for loop in loops])), projected
        )

    cases.assert_close(mapped(cases.on_kernel(GRU, kernel, (False, True))), mapped(in_float32(GRU, (False, True))))
    assert kernel.launcher.grids == [Grid(6, 1, 2)] * 2


def test_padding_that_computes_nan_stays_out():
    @cases.as_cell
    def singular(g, h):
        (x,), (u,), gain = g.input("h"), g.recur(h, "h"), g.vector("gain")
        return tanh(x + u) * (gain / jnp.sqrt(gain**2)) + 0.1 * gain

    assert_matches_reference(singular, [make_loop(singular)], simulated())


def test_the_simulator_notices_a_missing_barrier_and_a_single_buffer():
    loops, kernel = [make_loop(LSTM, steps=6, width=96)], simulated()
    run, want = jax.jit(cases.on_kernel(LSTM, kernel)), quickly(in_float32(LSTM), loops)
    cases.assert_close(run(loops), want)
    one_buffer = type(LAX)(**vars(LAX) | {"rem": lambda x, y: 0})
    for fault in ({"synchronise": lambda _: None}, {"lax": one_buffer}):
        kernel.launcher.device = type("Faulty", (LocalWarpgroup,), fault)
        with pytest.raises(AssertionError, match="outputs"):
            cases.assert_close(run(loops), want)


def obstacle(step, loops):
    return backend.obstacle(sized(step, loops), loops)


def test_what_it_cannot_run_is_refused(gpu):
    assert "up to 128 units in a head, not 129" in obstacle(GRU, [make_loop(GRU, width=129)])
    assert obstacle(BUILT_IN["min_gru"], [make_loop(BUILT_IN["min_gru"], width=2000)]) is None
    assert "a reduction" in obstacle(BUILT_IN["ln_gru"], [make_loop(BUILT_IN["ln_gru"])])
    step, loop = make_decoder(GRU, "inside", "dot")
    assert "not the gru decoder" in obstacle(step, [loop])
    many = cases.as_cell(lambda g, h: tanh(sum(g.recur(h, *"abcdefghijklm")) + g.input("x")[0]))
    assert "shared memory" in obstacle(many, [make_loop(many, width=128)])
    for capability, served in (("7.5", False), ("gfx942", False), ("8.0", True), ("12.0", True)):
        gpu.compute_capability = capability
        assert (obstacle(GRU, [make_loop(GRU)]) is None) == served


@pytest.mark.parametrize(
    ("capability", "cell", "width"),
    [
        ("8.0", BUILT_IN["gru_2014"], 64),
        ("8.6", BUILT_IN["slstm"], 200),
        ("8.9", cases.every_primitive, 8),
        ("9.0", LSTM, 128),
        ("10.0", BUILT_IN["sru"], 96),
        ("12.0", BUILT_IN["peephole_lstm"], 24),
    ],
)
def test_it_lowers_for_each_generation(monkeypatch, capability, cell, width):
    from gru_research.recurrence.local import mosaic

    monkeypatch.setattr(mosaic.mosaic, "_infer_arch", lambda: tuple(map(int, capability.split("."))))
    run = with_gradients(cases.on_kernel(cell, LocalKernel(mosaic.launch)))
    assert cases.count_kernels(run, [make_loop(cell, width=width, controls=EVERY_CONTROL)]) == 2


def test_interpreter_agrees_and_finds_no_race(monkeypatch):
    """The interpreter has no `mma` and no assembly, so a plain product and an mbarrier stand in for them."""
    from gru_research.recurrence.local.mosaic import Ampere, launch, plgpu

    def with_barrier(body, grid, inputs, outputs, scratch):
        def noting(device, inputs, outputs, scratch):
            device.barrier = scratch["barrier"]
            body(device, inputs, outputs, scratch)

        return launch(noting, grid, inputs, outputs, {**scratch, "barrier": Mbarriers(arrivals=grid.warpgroups)})

    def synchronise(device):
        plgpu.barrier_arrive(device.barrier)
        plgpu.barrier_wait(device.barrier)

    monkeypatch.setattr(Ampere, "synchronise", synchronise)
    monkeypatch.setattr(Ampere, "prefetch", lambda *_: None)
    monkeypatch.setattr(plgpu, "mma", lambda total, x, y: total + x.astype(total.dtype) @ y.astype(total.dtype))
    cell = BUILT_IN["rnn"]
    with cases.interpreting(monkeypatch) as detectors:
        assert_matches_reference(cell, [make_loop(cell, width=40)], LocalKernel(with_barrier), reverse=(True,))
    assert [detector.races_found for detector in detectors] == [False, False]
