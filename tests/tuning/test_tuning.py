"""`tune` lets in only what is right, repeatable and faster than the scan. Its kernels run on the simulator."""

import functools
import json
import math

import jax
import pytest

from gru_research.cells.catalogue import BUILT_IN
from gru_research.cli.main import main
from gru_research.core.workers import Failure, Worker
from gru_research.recurrence import backends
from gru_research.recurrence.fused import backend as fused
from gru_research.recurrence.fused.kernel import FusedKernel
from gru_research.recurrence.fused.plan import Limits, Tiling
from gru_research.recurrence.kernels import table
from gru_research.recurrence.local import backend as local
from gru_research.recurrence.local.kernel import LocalKernel
from gru_research.tuning import processes, trial, tuner
from gru_research.tuning.layers import LayerCase, Request, layers_of
from gru_research.tuning.loops import make_loop
from gru_research.tuning.processes import measure_apart
from tests.recurrence.kernels.simulator import LocalSimulator, LocalWarpgroup, Simulator

GOOD = {"error": 0.003, "scan_error": 0.003, "repeatable": True, "kernel_ms": 1, "scan_ms": 2}
RNN = BUILT_IN["rnn"].sized(16, 16)
ADDING = ["--config=adding", "--config.model.cell=rnn", "--config.data.length=3", "--config.model.hidden_size=16"]
ADDING += ["--config.data.batch_size=4", "--config.model.precision=bfloat16"]


@pytest.mark.parametrize(
    "fault",
    [
        {"error": 0.011},
        {"error": math.nan},
        {"error": 0.02, "scan_error": math.nan},
        {"error": 0.2, "scan_error": math.inf},
        {"repeatable": False},
        {"scan_ms": 0.9},
    ],
)
def test_a_faulty_or_slow_kernel_is_not_admitted(fault):
    assert not trial.fault_of(GOOD) and not trial.fault_of(GOOD | {"error": 0.03, "scan_error": 0.025})
    assert trial.fault_of(GOOD | fault)


def test_the_standard_sizes_are_those_of_the_packaged_table_which_holds_only_what_was_admitted():
    layers = [make() for make in layers_of(Request(rows=(64, 128), widths=(256,)))]
    scopes = {tuner._scope("fused", layer) for layer in layers if "fused" in layer.kernels}
    assert len(scopes) == 8 and scopes <= {entry.scope for entry in table.packaged()}
    assert not any(entry.fault or trial.fault_of(entry.evidence) for entry in table.packaged())


def test_a_case_that_raises_crashes_or_hangs_costs_only_itself(monkeypatch):
    started = []
    monkeypatch.setattr(processes, "Worker", lambda **options: started.append(Worker(**options)) or started[-1])
    cases = ["lambda: __import__('os')._exit(1)", "lambda: 1", "lambda: __import__('time').sleep(600)", "1 / 0"]
    found = list(measure_apart(eval, [*cases, "lambda: 5"], workers=3, timeout=4))
    assert [found[1], found[4]] == [1, 5] and found[3].reason.endswith("ZeroDivisionError: division by zero")
    assert [found[0].reason, found[2].reason] == ["its process exited with status 1", "no result in time"]
    assert len(started) == 5 and all(worker.process.returncode is not None for worker in started)


def test_each_pass_is_timed_with_each_tiling(monkeypatch):
    monkeypatch.setattr(trial, "LONG", 2)
    limits = Limits(4, fused.H100.shared_bytes)
    simulator = Simulator(limits)
    times = trial.time_tilings(
        LayerCase(RNN.sized(64, 64), [make_loop(RNN, 2, 64, 64)], (False,)), FusedKernel(simulator, limits), 2
    )()
    assert [set(each) for each in times] == [{Tiling(16), Tiling(32)}] * 2
    assert {grid.units for grid in simulator.grids} == {16, 32}


def test_a_trial_notices_a_changed_result_and_a_wrong_one():
    class Drifting(LocalWarpgroup):
        def multiply_add(self, total, operand, weights):
            # From the fifth launch, which is the first repeat.
            return (1.2 if len(simulator.grids) > 4 else 1) * super().multiply_add(total, operand, weights)

    simulator, layer = LocalSimulator(Drifting), LayerCase(RNN.sized(24, 24), [make_loop(RNN)], (False,))
    drifting, wrong = (trial.trial(layer, LocalKernel(simulator), repeats=2)() for _ in range(2))
    assert 0 < drifting["error"] < trial.TOLERANCE and "changed between runs" in trial.fault_of(drifting)
    assert wrong["repeatable"] and "error against float32" in trial.fault_of(wrong)


@pytest.fixture
def tune(gpu, monkeypatch, capsys):
    """The verb on a stand-in for an A100, in this process. The simulator is said to be twice as fast as the scan."""
    vars(gpu).update(device_kind="NVIDIA A100", compute_capability="8.0")
    monkeypatch.setattr(local, "kernel", lambda *_: LocalKernel(LocalSimulator()))
    monkeypatch.setattr(processes, "measure_apart", lambda prepare, cases, *_: [prepare(case)() for case in cases])
    monkeypatch.setattr(trial, "LONG", 3)
    monkeypatch.setattr(trial, "trial", functools.partial(trial.trial, repeats=2))
    monkeypatch.setattr(trial, "median_ms", lambda calls, *_: {name: 2.0 if name == "scan" else 1.0 for name in calls})
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    def run(*flags):
        status = main(["tune", *flags])
        return status, *capsys.readouterr()

    return run


def test_tuning_a_config_makes_auto_take_the_kernel_and_is_not_repeated(tune, monkeypatch):
    loops = [make_loop(RNN, 3, 4, 16)]
    assert "to tune" in tune(*ADDING, "--dry_run")[1] and backends.choose("auto", RNN, loops).backend == "scan"
    status, printed, said = tune(*ADDING, "--json")
    assert status == 0 and "Not fused, because the kernel needs a Hopper" in said and "2.0 times the scan" in said
    assert all(0 < entry["evidence"]["error"] < 0.01 for entry in json.loads(printed))
    assert backends.choose("auto", RNN, loops).backend == "local"

    monkeypatch.setattr(trial, "time_tilings", lambda *_: lambda: Failure("no result in time"))
    assert "(tuned before)" in tune(*ADDING)[1] and backends.choose("auto", RNN, loops).backend == "local"
    assert "left out, because it failed (no result in time)" in tune(*ADDING, "--again")[1]
    assert backends.choose("auto", RNN, loops).backend == "scan"


def test_the_cells_of_a_users_file_are_tuned_at_the_standard_sizes(tune, tmp_path, monkeypatch):
    from gru_research.cells.definition import CELLS

    file = tmp_path / "mine.py"
    file.write_text("import gru_research as gr\n@gr.cell\ndef tuned_leak(g, h): return 0.5 * h + g.input('x')[0]\n")
    try:
        status, printed, _ = tune(f"--cells={file}", "--dry_run", "--rows=64", "--widths=64")
    finally:
        CELLS.pop("tuned_leak", None)
    assert status == 0 and printed.count("local, tuned_leak, 64 rows") == 4 and "gru" not in printed


def test_a_translator_shows_its_encoder_and_its_decoder(toy_settings):
    layers = [make() for make in layers_of(Request(config="default", overrides=tuple(toy_settings.items())))]
    assert {(layer.step.name, layer.reverse) for layer in layers} == {
        ("gru", (False, True)),
        ("the gru decoder", (False,)),
    }
    assert all(isinstance(x, jax.ShapeDtypeStruct) for layer in layers for x in jax.tree.leaves(layer.loops))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--rows=100"], "multiples of 64"),
        (["--widths=wide"], "multiples of 64"),
        (["--config=adding", "--cell=gru"], "--cell cannot be given"),
        (["--cell=gruu"], "gru"),
        (["--config=adding", "--config.model.precision=float32"], "There is nothing to tune"),
    ],
)
def test_mistakes_are_named(tune, flags, message):
    status, _, said = tune(*flags)
    assert status == 1 and message in said
