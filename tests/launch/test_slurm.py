"""Slurm's options, and with GRU_RESEARCH_SLURM=1 a real one-node cluster.

That needs root, and Debian's slurm-wlm, munge and iproute2. The daemons get network and process namespaces of their
own, so they see only their own loopback, and end with the test.
"""

import json
import os
import subprocess
import sys
import time

import pytest

from gru_research import UserError
from gru_research.launchers.slurm import resources

CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=120
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=low Nodes=localhost Default=YES PriorityTier=1
PartitionName=high Nodes=localhost PriorityTier=2
"""
DAEMONS = """
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # With only 127.0.0.1, glibc resolves no IPv4 address for Slurm.
hostname localhost
head -c 128 /dev/urandom >munge.key && chmod 600 munge.key
munged -F -f --key-file=munge.key --socket="$PWD/munge.socket" --pid-file=munged.pid --seed-file=munged.seed &
until [ -e munge.socket ]; do sleep 0.1; done
slurmctld -D & slurmd -D &
wait
"""
EXPERIMENT = """
from gru_research import *

@cell(state=("h",))
def own(g, h):
    (x,), (r,) = g.input("n"), g.recur(h, "n")
    return tanh(x + r)

def get_config():
    settings = {"model.cell": "own", "data.length": 5, "model.hidden_size": 8, "train.steps": 20}
    return preset("adding").override(settings | {"train.checkpoint_every": 10**7})

def get_sweep():
    return grid({"seed": [0, 1]})
"""


@pytest.mark.parametrize(
    ("devices", "options", "expected"),
    [
        (1, {}, (1, 1, 1)),
        (16, {}, (2, 8, 8)),
        (8, {"gpus-per-node": "4"}, (2, 4, 4)),
        (4, {"nodes": "2", "gpus_per_node": "0"}, (2, 2, None)),
    ],
)
def test_a_mesh_becomes_nodes_with_a_process_for_each_device(devices, options, expected):
    asked = resources(devices, options | {"partition": "p"})
    assert (asked["nodes"], asked["ntasks_per_node"], asked["gpus_per_node"]) == expected
    assert asked["additional_parameters"] == {"requeue": True, "partition": "p"}


@pytest.mark.parametrize(("options", "cores"), [({}, 4), ({"cpus-per-task": "6"}, 6)])
def test_both_sbatch_and_srun_are_told_the_cores_of_a_task(options, cores, tmp_path, monkeypatch):
    submitit = pytest.importorskip("submitit")
    for name, body in {"sbatch": f'cp "$1" "{tmp_path}/script"; echo Submitted batch job 7', "srun": ""}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    executor = submitit.SlurmExecutor(tmp_path / "logs")
    executor.update_parameters(**resources(1, options))
    executor.submit(print)
    lines = (tmp_path / "script").read_text().splitlines()
    assert [line.split()[0] for line in lines if f"--cpus-per-task={cores}" in line.split()] == ["#SBATCH", "srun"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nodes": "2"}, "does not divide"),
        ({"time": "1:00:00"}, "minutes"),
        ({"gres": "gpu:1"}, "gpus_per_node"),
        ({"comment": "two\nlines"}, "not an option"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        resources(3, options)


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.5)


@pytest.fixture
def cluster(tmp_path):
    """`cluster("command", ...)` runs a command on the one node, in `tmp_path`."""
    if not os.environ.get("GRU_RESEARCH_SLURM"):
        pytest.skip("set GRU_RESEARCH_SLURM=1 to start a real Slurm")
    (tmp_path / "slurm.conf").write_text(CONFIGURATION.format(folder=tmp_path))
    (tmp_path / "experiment.py").write_text(EXPERIMENT)
    environment = os.environ | {"SLURM_CONF": f"{tmp_path}/slurm.conf", "JAX_NUM_CPU_DEVICES": "1"}
    place = {"cwd": tmp_path, "env": environment}
    isolated = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child", "sh", "-ec", DAEMONS]
    with (tmp_path / "daemons.log").open("w") as log, subprocess.Popen(isolated, stderr=log, **place) as daemons:

        def run(*argv):
            inside = ["nsenter", f"--target={daemons.pid}", "--net", "--uts", *argv]
            return subprocess.run(inside, capture_output=True, text=True, timeout=300, **place)

        try:
            wait_until((tmp_path / "slurmd.pid").exists)
            wait_until(lambda: "idle" in run("sinfo").stdout)
            yield run
        finally:
            daemons.kill()


def submit(cluster, *arguments):
    flags = ("--slurm", "--slurm.gpus_per_node=0", "--slurm.cpus_per_task=1")
    return cluster(sys.executable, "-m", "gru_research", *arguments, *flags)


def test_a_sweep_runs_as_a_job_array(cluster, tmp_path):
    sweep = ("sweep", "experiment.py", "--workdir=my sweep")
    refused = submit(cluster, *sweep, "--slurm.partition=absent")
    assert refused.returncode == 1 and "Slurm refused" in refused.stderr and "Traceback" not in refused.stderr
    queued = submit(cluster, *sweep, "--slurm.hold")
    jobs = [line.rpartition("job=")[2] for line in queued.stdout.splitlines()]
    assert [job[-2:] for job in jobs] == ["_0", "_1"], queued.stderr
    assert "still has jobs" in submit(cluster, *sweep).stderr
    cluster("scontrol", "release", ",".join(jobs))
    wait_until(lambda: not cluster("squeue", "--noheader").stdout)
    assert [json.loads(path.read_text())["status"] for path in tmp_path.glob("*/*/results.json")] == ["finished"] * 2
    assert not list(tmp_path.glob("my sweep/**/*.pkl"))


def test_two_processes_save_and_are_requeued_when_preempted_and_when_time_runs_out(cluster, tmp_path):
    endless = ("--config.mesh.data=2", "--config.train.steps=10000000")
    queued = submit(cluster, "train", "--config=experiment.py", "--workdir=run", *endless)
    assert queued.returncode == 0, queued.stderr
    job, log = queued.stdout.strip(), tmp_path / "slurm-logs" / f"{queued.stdout.strip()}_0_log.out"

    def training(attempt):
        return log.exists() and "loss" in "".join(log.read_text().split("Training ")[attempt:])

    preempt = ("sbatch", "--partition=high", "--ntasks=2", "--wrap=true")
    for attempt, stop in enumerate((preempt, ("scancel", "--signal=USR2", job)), 1):
        wait_until(lambda attempt=attempt: training(attempt))
        cluster(*stop)
        wait_until(lambda: cluster("squeue", "--noheader", "--format=%T", f"--jobs={job}").stdout == "PENDING\n")
        assert len(list(tmp_path.glob("run/checkpoints/*"))) == attempt
        # Slurm holds a requeued job for two minutes.
        cluster("scontrol", "update", f"job={job}", "StartTime=now")
    assert "Resuming" in log.read_text() and f"Requeued job {job}" in log.read_text()
