import os
import random
import signal
import subprocess
import sys
import time
from multiprocessing import get_context

import pytest

from gru_research import Range, UserError, grid, run_search, run_sweep
from gru_research.sweeps import jobs
from gru_research.training.directory import RunDirectory


def history(point):
    return RunDirectory(point.workdir).metrics(), point.results["test_loss"]


def test_failures_stop_no_other_and_a_second_launch_does_only_what_is_left(tiny, tmp_path, monkeypatch):
    sweep = [{"optimizer.learning_rate": 1e30}, {"seed": 2, "mesh.data": 99}, {"seed": 1}, {"seed": 1}]
    diverged, failed, finished, repeated = run_sweep(tiny(), sweep, tmp_path)
    assert (diverged.status, failed.status, finished.status) == ("diverged", "failed", "finished")
    assert "diverged at step" in diverged.error and "99" in failed.error and repeated == finished

    trained, train_pack = [], jobs.train_pack
    monkeypatch.setattr(
        jobs, "train_pack", lambda *given, **named: (trained.extend(given[1]), train_pack(*given, **named))
    )
    sweep[1] = {"seed": 2}
    assert [point.status for point in run_sweep(tiny(), sweep, tmp_path)] == ["diverged", *["finished"] * 3]
    assert trained == [failed.workdir] and not list(tmp_path.glob("*/failure.json"))


def test_more_steps_extend_the_same_runs(tiny, tmp_path):
    (short,) = run_sweep(tiny(), [{}], tmp_path / "a")
    extended, unbroken = (run_sweep(tiny(**{"train.steps": 30}), [{}], tmp_path / name)[0] for name in "ab")
    assert extended.workdir == short.workdir and history(extended) == history(unbroken)


def test_a_pack_that_does_not_fit_is_halved(tiny, tmp_path, monkeypatch):
    def train_pack(configs, *rest, real=jobs.train_pack, **named):
        if len(configs) > 2:
            raise UserError("Out of memory")
        return real(configs, *rest, **named)

    monkeypatch.setattr(jobs, "train_pack", train_pack)
    packed = run_sweep(tiny(), grid({"seed": range(4)}), tmp_path / "packed", pack=4)
    (alone,) = run_sweep(tiny(), [{"seed": 3}], tmp_path / "alone")
    assert all(point.results["packed"] for point in packed) and not alone.results["packed"]
    assert packed[3].results["test_loss"] == pytest.approx(alone.results["test_loss"], rel=1e-4)


def test_workers_know_the_files_cells_and_a_crash_fails_only_its_run(experiment, command, tmp_path):
    code = """
import os, sys
print("chatter")

@cell(state=("h",))
def own(g, h):
    (x,), (r,) = g.input("n"), g.recur(h, "n")
    return tanh(x + r)

@cell(state=("h",))
def crashing(g, h):
    (x,) = g.input("n")
    return os._exit(9) if "workers" in sys.orig_argv[3] else x + h
"""
    path = experiment("grid({'model.cell': [crashing, own.named('variant')]})", code)
    done = command("sweep", path, f"--workdir={tmp_path}/w")
    crashed, finished = (line for line in done.stdout.splitlines() if line != "chatter")
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert crashed.startswith("failed") and "status 9" in crashed and finished.startswith("finished")


def launch(path, workdir, *flags):
    argv = [sys.executable, "-m", "gru_research", "sweep", path, f"--workdir={workdir}", *flags]
    return subprocess.Popen(argv, stderr=subprocess.PIPE, text=True, start_new_session=True)


def read_until(process, text):
    assert any(text in line for line in process.stderr)


@pytest.fixture
def ctrl_c_is_heard():
    """A shell's background job ignores SIGINT, and so would every process that these tests start from one."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("ctrl_c_is_heard")
def test_ctrl_c_saves_and_neither_it_nor_a_kill_leaves_a_worker(experiment, tiny, tmp_path):
    path, workdir = experiment("[{}]"), tmp_path / "w"
    endless = ("--config.train.steps=1000000", "--config.train.checkpoint_every=1000000")
    for number, status, sign in ((signal.SIGINT, 130, "step 10/"), (signal.SIGKILL, -9, "Resuming")):
        with launch(path, workdir, *endless) as process:
            read_until(process, sign)
            os.killpg(process.pid, number)
            # The workers hold this pipe too, so it ends only when all of them have.
            assert "Traceback" not in process.stderr.read()
        assert process.returncode == status
    (saved,) = (int(folder.name) for folder in workdir.glob("*/checkpoints/*"))
    config = tiny(**{"train.steps": saved + 10})
    resumed, unbroken = (run_sweep(config, [{}], folder)[0] for folder in (workdir, tmp_path / "unbroken"))
    assert history(resumed) == history(unbroken)


@pytest.mark.skipif(not os.environ.get("GRU_RESEARCH_KILLS"), reason="set GRU_RESEARCH_KILLS to a number of kills")
def test_kills_at_random_moments_change_nothing(tiny, tmp_path):
    kills, rng, context = int(os.environ["GRU_RESEARCH_KILLS"]), random.Random(0), get_context("forkserver")
    context.set_forkserver_preload(["gru_research.sweeps.jobs"])
    config, workdir = tiny(**{"train.steps": 60}), tmp_path / "killed"

    def progress():
        return {path: path.stat().st_size for path in workdir.glob("*/metrics.jsonl")}

    for _ in range(kills):
        process = context.Process(target=run_sweep, args=(config, grid({"seed": range(5 * kills)}), workdir))
        before = progress()
        process.start()
        while process.is_alive() and not any(size > before.get(path, 0) for path, size in progress().items()):
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.6))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL and not list(workdir.glob("*/failure.json"))
    sweep = grid({"seed": range(len(list(workdir.iterdir())))})
    resumed, unbroken = (run_sweep(config, sweep, folder) for folder in (workdir, tmp_path / "unbroken"))
    assert list(map(history, resumed)) == list(map(history, unbroken))


def test_a_search_prunes_and_continues_as_if_unbroken(tiny, tmp_path, monkeypatch):
    pytest.importorskip("optuna")
    space = {"optimizer.learning_rate": Range(1e-4, 0.3, log=True), "model.gates.chrono": [0]}
    unbroken = run_search(tiny(), space, tmp_path / "a", trials=9)
    assert {point.status for point in unbroken} == {"finished", "pruned"}

    def train_pack(*given, real=jobs.train_pack, **named):
        if len(list(tmp_path.glob("b/*/config.json"))) == 5:
            raise KeyboardInterrupt
        return real(*given, **named)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(jobs, "train_pack", train_pack)
        run_search(tiny(), space, tmp_path / "b", trials=9)
    resumed = run_search(tiny(), space, tmp_path / "b", trials=9)
    assert [(point.name, point.status) for point in resumed] == [(point.name, point.status) for point in unbroken]
