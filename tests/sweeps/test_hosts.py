"""Two real processes on loopback."""

import contextlib
import os
import socket
import subprocess
import sys

import pytest

from gru_research import train
from gru_research.training.directory import RunDirectory


@contextlib.contextmanager
def two_hosts(*arguments, each=((), ())):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        cluster = (f"--cluster=127.0.0.1:{probe.getsockname()[1]}", "--hosts=2", "--config.mesh.data=2")
    with contextlib.ExitStack() as stack:
        hosts = []
        for host, own in enumerate(each):
            argv = [sys.executable, "-m", "gru_research", *arguments, *cluster, f"--host={host}", *own]
            environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "JAX_PLATFORMS": "cpu"}
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            hosts.append(stack.enter_context(subprocess.Popen(argv, env=environment, **pipes)))
            stack.callback(hosts[-1].kill)
        yield hosts


def read_until(process, text):
    assert any(text in line for line in process.stdout)


def test_hosts_save_together_on_sigterm_and_resume_after_a_kill(experiment, tiny, tmp_path):
    workdir = tmp_path / "run"
    command = ("train", f"--config={experiment('[]')}", f"--workdir={workdir}", "--config.train.steps=1000000")
    with two_hosts(*command, "--config.train.checkpoint_every=1000000") as (first, second):
        read_until(first, "step 10/")
        second.terminate()
        read_until(first, "Stopped at step")
        assert (first.wait(120), second.wait(120)) == (143, 143)
    (saved,) = (int(folder.name) for folder in workdir.glob("checkpoints/*"))

    with two_hosts(*command) as (first, second):
        read_until(first, f"from step {saved:,}")
        read_until(first, f"step {saved + 25:,}/")
        second.kill()

    steps = max(row["step"] for row in RunDirectory(workdir).metrics()) + 10
    config = tiny(**{"train.steps": steps})
    resumed, unbroken = (train(config, folder) for folder in (workdir, tmp_path / "unbroken"))
    assert resumed["test_loss"] == pytest.approx(unbroken["test_loss"], rel=1e-3)
    rows, expected = (RunDirectory(folder).metrics() for folder in (workdir, tmp_path / "unbroken"))
    assert [row["step"] for row in rows] == list(range(5, steps + 1, 5))
    assert [row["loss"] for row in rows] == pytest.approx([row["loss"] for row in expected], rel=1e-3)


def test_in_a_sweep_one_hosts_error_fails_that_run_on_both(experiment, tiny, tmp_path):
    from gru_research.sweeps.plan import plan

    taken, _ = plan(tiny(), [{"seed": 0}, {"seed": 1}], tmp_path / "w")
    command = ("sweep", experiment("grid({'seed': [0, 1]})"), f"--workdir={tmp_path}/w")
    # Only host 0 takes the lock, so only it meets the error.
    with RunDirectory(taken.workdir).locked(), two_hosts(*command) as hosts:
        for host in hosts:
            output = host.communicate(timeout=240)[0]
            assert host.returncode == 1 and "failed: Host 0" in output and "\nfinished\t" in output
