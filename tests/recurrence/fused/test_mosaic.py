"""The Pallas layer: lowered for CUDA, and run by Pallas's interpreter as far as that goes."""

import itertools

import pytest

from gru_research.cells.catalogue import BUILT_IN
from gru_research.cells.classic import gru, gru_2014, lstm
from gru_research.recurrence.fused.kernel import FusedKernel, padded_size
from gru_research.recurrence.fused.plan import CLUSTERS, UNITS, Tiling, fit
from gru_research.recurrence.kernels.passes import derive
from gru_research.tuning.loops import make_decoder, make_loop, with_gradients
from tests.recurrence.kernels import cases
from tests.recurrence.kernels.cases import EVERY_CONTROL, H100, count_kernels

# Two barriers, none, learned vectors, an operand of two gates, a state of two gates, and heads.
STRUCTURES = ("gru_2014", "min_gru", "peephole_lstm", "cornn", "projected_lstm", "slstm")


def target(tiling=None):
    from gru_research.recurrence.fused import mosaic

    return FusedKernel(mosaic.launch, H100, tiling, tiling)


@pytest.mark.parametrize(
    "cell", [*(BUILT_IN[name] for name in STRUCTURES), cases.every_primitive], ids=lambda c: c.name
)
def test_cell_lowers_with_every_control(cell):
    loops = [make_loop(cell, controls=EVERY_CONTROL)] * 2
    assert count_kernels(with_gradients(cases.on_kernel(cell, target(), (False, True))), loops) == 2


@pytest.mark.parametrize("tiling", list(itertools.starmap(Tiling, itertools.product(UNITS, CLUSTERS))), ids=str)
def test_tiling_lowers(tiling):
    cell = (gru_2014 if tiling == (32, 4) else lstm).sized(256, 256)
    loops = [make_loop(cell, rows=128, width=256)]
    passes = derive(cell, loops[0])
    assert all(fit(step, padded_size(loops), tiling, H100) for step in passes[:3])
    assert count_kernels(with_gradients(cases.on_kernel(cell, target(tiling))), loops) == 2


@pytest.mark.parametrize(("steps", "rows", "width"), [(1, 1, 1), (2, 100, 650), (2, 300, 1024)])
def test_size_lowers(steps, rows, width):
    loops = [make_loop(lstm, steps, rows, width, ("mask", "scale_once", "hold_once"))]
    assert count_kernels(with_gradients(cases.on_kernel(lstm, target())), loops) == 2


@pytest.mark.parametrize(("place", "score"), [("inside", "additive"), ("conditional", "dot")])
def test_decoder_lowers(place, score):
    step, loop = make_decoder(gru, place, score, width=128)
    assert count_kernels(with_gradients(cases.on_kernel(step, target())), [loop]) == 2


def test_inference_lowers():
    assert count_kernels(cases.on_kernel(gru, target()), [make_loop(gru)]) == 1


@pytest.mark.parametrize(("name", "units"), [("gru_2014", 64), ("min_gru", 32)])
def test_interpreter_agrees_and_finds_no_race(monkeypatch, name, units):
    """The interpreter has no semaphores and no assembly, so each case needs no barrier between blocks."""
    from gru_research.recurrence.fused.mosaic import Hopper

    for operation in ("_allocate_counters", "signal", "await_count"):
        monkeypatch.setattr(Hopper, operation, lambda *_: None)
    monkeypatch.setattr(Hopper, "fence", Hopper.commit)
    monkeypatch.setattr(Hopper, "opaque", lambda _, value: value)
    loops = [make_loop(BUILT_IN[name], steps=2, controls=("mask",))]
    with cases.interpreting(monkeypatch) as detectors:
        cases.assert_matches_reference(BUILT_IN[name], loops, target(Tiling(units)), reverse=(True,))
    assert [detector.races_found for detector in detectors] == [False, False]
