"""The tuning command lets in only what is right, repeatable and faster than the scan."""

import math

import pytest

from experiments.benchmarks import tune_fused
from experiments.benchmarks.processes import Failure, measure_apart
from gru_research.recurrence.fused.kernel import FusedKernel
from gru_research.recurrence.fused.plan import Limits, Tiling
from gru_research.recurrence.kernels import table
from gru_research.recurrence.kernels.passes import derive
from tests.recurrence.fused.cases import H100
from tests.recurrence.fused.simulator import Block, Simulator


@pytest.mark.parametrize("fault", [{"error": 0.011}, {"error": math.nan}, {"repeatable": False}, {"scan_ms": 0.9}])
def test_a_faulty_or_slow_kernel_is_not_admitted(fault):
    good = {"error": 0.003, "repeatable": True, "fused_ms": 1, "scan_ms": 2}
    assert tune_fused.admits(good)
    assert not tune_fused.admits(good | fault)
    assert not tune_fused.admits(Failure("hung"))


def test_the_checked_in_table_holds_only_what_was_admitted_and_what_the_steps_still_are():
    entries = table.read(table.PATH)
    assert entries and all(tune_fused.admits(entry.evidence) for entry in entries)
    cases = [("gru", "layer"), ("lstm", "layer"), ("gru", "inside"), ("gru", "conditional")]
    made = (tune_fused.Case(*case, 64, 64).shapes(2) for case in cases)
    assert {entry.signature for entry in entries} >= {derive(step, loops[0]).signature for step, loops in made}


def test_measured_sizes_cover_all_below_them_once():
    assert [tune_fused.covered(size, [256, 64, 128]) for size in (64, 128, 256)] == [(1, 64), (65, 128), (129, 256)]


def test_a_case_that_raises_crashes_or_hangs_is_a_failure_and_spares_other_processes():
    cases = ["lambda: 1", "lambda: __import__('os')._exit(1)", "lambda: __import__('time').sleep(600)", "1 / 0"]
    found = list(measure_apart(eval, [*cases, "lambda: 5"], workers=3, timeout=6, each=2))
    assert found[0] == 1 and "ZeroDivisionError" in found[3].reason
    assert [found[k].reason for k in (1, 2, 4)] == ["the process crashed", "no result in time", "the process crashed"]


def test_each_pass_is_timed_with_each_tiling(monkeypatch):
    monkeypatch.setattr(tune_fused, "LONG", 2)
    limits = Limits(4, H100.shared_bytes)
    simulator = Simulator(limits)
    times = tune_fused.time_tilings(tune_fused.Case("rnn", "layer", 64, 64), FusedKernel(simulator, limits), 2)()
    assert [set(each) for each in times] == [{Tiling(16), Tiling(32)}] * 2
    assert {grid.units for grid in simulator.grids} == {16, 32}


def test_a_trial_measures_the_error_and_notices_a_changed_result():
    class Drifting(Block):
        def full(self, shape, value, dtype):
            # From the fifth launch, which is the first repeat.
            return super().full(shape, value * (1.001 if len(simulator.grids) > 4 else 1), dtype)

    simulator = Simulator(H100, Drifting)
    target = FusedKernel(simulator, H100, Tiling(32), Tiling(32))
    result = tune_fused.trial(tune_fused.Case("rnn", "layer", 4, 16), target, repeats=2, steps=3)()
    assert 0 < result["error"] < tune_fused.TOLERANCE
    assert not result["repeatable"]
