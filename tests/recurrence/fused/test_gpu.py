"""The kernel on a real device."""

import jax
import pytest

from experiments.benchmarks.loops import make_decoder, make_loop
from gru_research.cells.catalogue import BUILT_IN
from gru_research.recurrence.fused import backend
from gru_research.recurrence.fused.kernel import padded_size
from gru_research.recurrence.fused.plan import plans
from gru_research.recurrence.kernels.passes import derive
from tests.recurrence.fused import cases

REASON = backend.device_obstacle(jax.devices()[0])
pytestmark = pytest.mark.skipif(REASON is not None, reason=str(REASON))


@pytest.mark.parametrize("cell", [*map(BUILT_IN.get, cases.ELIGIBLE), cases.every_primitive], ids=lambda c: c.name)
def test_cell_with_every_control(cell):
    loops = [make_loop(cell, 9, 100, 200, cases.EVERY_CONTROL, seed) for seed in range(2)]
    cases.assert_matches_reference(cell, loops, backend.target(cell, loops), (False, True))


@pytest.mark.parametrize("score", ["additive", "dot"])
@pytest.mark.parametrize(("name", "place", "layers"), [("gru", "inside", 1), ("lstm", "conditional", 2)])
def test_decoder(name, place, layers, score):
    step, loop = make_decoder(BUILT_IN[name], place, score, 9, 100, 200, 19, layers)
    cases.assert_matches_reference(step, [loop], backend.target(step, [loop]))


@pytest.mark.parametrize(("name", "rows", "width"), [("gru_2014", 1, 256), ("gru", 1000, 650), ("lstm", 130, 1024)])
def test_every_tiling(name, rows, width):
    cell = BUILT_IN[name]
    loops = [make_loop(cell, 9, rows, width, ("mask",))]
    target = backend.target(cell, loops)
    for plan in plans(derive(cell, loops[0]).backward, padded_size(loops), target.limits):
        cases.assert_matches_reference(cell, loops, target._replace(forward=plan.tiling, backward=plan.tiling))
