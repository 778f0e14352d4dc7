"""The kernels on a real device."""

import jax
import pytest

from gru_research.cells.catalogue import BUILT_IN
from gru_research.recurrence.fused import backend
from gru_research.recurrence.fused.kernel import padded_size
from gru_research.recurrence.fused.plan import plans
from gru_research.recurrence.kernels.passes import derive
from gru_research.recurrence.local import backend as local
from gru_research.tuning import trial
from gru_research.tuning.layers import LayerCase
from gru_research.tuning.loops import make_decoder, make_loop, sized
from tests.recurrence.kernels import cases


def assert_passes_trial(cell, loops, kernel):
    """As in `tune`, a cell with kinks may be as far from float32 as the scan in bfloat16 is."""
    evidence = trial.trial(LayerCase(cell, loops, (False, True)), kernel.kernel(cell, loops), repeats=20)()
    assert not trial.wrong(evidence), evidence


def needs(kernel):
    reason = kernel.device_obstacle(jax.devices()[0])
    return pytest.mark.skipif(reason is not None, reason=str(reason))


@needs(backend)
@pytest.mark.parametrize("cell", [*map(BUILT_IN.get, cases.ELIGIBLE), cases.every_primitive], ids=lambda c: c.name)
def test_fused_cell_with_every_control(cell):
    loops = [make_loop(cell, 9, 100, 200, cases.EVERY_CONTROL, seed) for seed in range(2)]
    assert_passes_trial(sized(cell, loops), loops, backend)


@needs(backend)
@pytest.mark.parametrize("score", ["additive", "dot"])
@pytest.mark.parametrize(("name", "place", "layers"), [("gru", "inside", 1), ("lstm", "conditional", 2)])
def test_fused_decoder(name, place, layers, score):
    step, loop = make_decoder(BUILT_IN[name], place, score, 9, 100, 200, 19, layers)
    cases.assert_matches_reference(step, [loop], backend.kernel(step, [loop]))


@needs(backend)
@pytest.mark.parametrize(("name", "rows", "width"), [("gru_2014", 1, 256), ("gru", 1000, 650), ("lstm", 130, 1024)])
def test_fused_every_tiling(name, rows, width):
    cell = BUILT_IN[name].sized(width, width)
    loops = [make_loop(cell, 9, rows, width, ("mask",))]
    target = backend.kernel(sized(cell, loops), loops)
    for plan in plans(derive(cell, loops[0]).backward, padded_size(loops), target.limits):
        cases.assert_matches_reference(cell, loops, target._replace(forward=plan.tiling, backward=plan.tiling))


@needs(local)
@pytest.mark.parametrize("cell", [*map(BUILT_IN.get, cases.ELIGIBLE), cases.every_primitive], ids=lambda c: c.name)
def test_local_cell_with_every_control(cell):
    loops = [make_loop(cell, 9, 37, 56, cases.EVERY_CONTROL, seed) for seed in range(2)]
    assert_passes_trial(sized(cell, loops), loops, local)


@needs(local)
@pytest.mark.parametrize(("steps", "rows", "width"), [(1, 1, 1), (9, 16, 32), (9, 3000, 96), (40, 130, 128)])
def test_local_size(steps, rows, width):
    loops = [make_loop(BUILT_IN["lstm"], steps, rows, width, ("mask",))]
    cases.assert_matches_reference(BUILT_IN["lstm"], loops, local.kernel(sized(BUILT_IN["lstm"], loops), loops))
