"""Without a TPU: the programs lower for one, and the launcher and buckets work against stand-ins."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from etils import epath
from etils.epath import backend
from fsspec.implementations.memory import MemoryFileSystem

from gru_research import Dropout, load, run_sweep
from gru_research.models import search
from gru_research.reports.files import write_report
from gru_research.training.directory import RunDirectory
from gru_research.training.programs import Programs
from gru_research.training.update import Update, step_hyperparameters

LAUNCHER = Path(__file__).parents[2] / "launch" / "tpu.sh"


@pytest.mark.parametrize("mesh", [(1, 1), (2, 2)])
def test_training_and_search_lower_for_tpu(toy, task_of, monkeypatch, mesh):
    config = toy(**{"mesh.data": mesh[0], "mesh.vocab": mesh[1], "model.hidden_size": 40})
    # So that the code takes the paths that it takes on a TPU, such as bfloat16 products.
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    task = task_of(config)
    update, batch = Update(task, ["loss", "weight"], Programs()), task.batch(0)
    plan = search.SearchSettings(((task.model_def, Dropout()),), "probability", 2, 12, 0, 1.0)
    sources = search.Sources(batch["source"], np.full(len(batch["source"]), 12, np.int32), None)
    for traced in (
        jax.jit(update.step).trace(update.shapes, batch, step_hyperparameters(config)),
        search.search.trace(plan, [[task.model_def.shapes]], np.ones(1, np.float32), sources),
    ):
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
        assert "bf16" in text and "callback" not in text
        assert ("all_reduce" in text) == (mesh != (1, 1))


class Bucket(MemoryFileSystem):
    """Like a real one, it cannot append, and a folder exists only while something is in it."""

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(os.fspath(path).removeprefix("gs://"))

    def mkdir(self, *_, **__):
        pass

    def _open(self, path, mode="rb", **options):
        assert "a" not in mode
        return super()._open(path, mode, **options)


def test_a_sweep_in_a_bucket_resumes_translates_and_reports(toy, tmp_path, monkeypatch):
    def keep_checkpoints_on_disk(self, path, real=RunDirectory.__init__):
        # Orbax reaches buckets through a client of its own, which has no stand-in.
        real(self, path)
        self.checkpoints = epath.Path(tmp_path / "checkpoints" / self.path.name)

    monkeypatch.setattr(Bucket, "store", {})
    monkeypatch.setattr(backend.fsspec_backend, "fs", lambda _: Bucket(skip_instance_cache=True))
    monkeypatch.setattr("etils.epath.gpath._is_tf_installed", lambda: False)
    monkeypatch.setattr(RunDirectory, "__init__", keep_checkpoints_on_disk)
    monkeypatch.chdir(tmp_path)
    for steps in (10, 20):
        (point,) = run_sweep(toy(**{"train.steps": steps}), [{}], "gs://bucket/sweep")
        assert point.status == "finished" and point.workdir.startswith("gs://bucket/sweep/")
    assert [row["step"] for row in RunDirectory(point.workdir).metrics()] == [5, 10, 15, 20]
    assert len(load("gs://bucket/sweep").translate(["s1 s2"])) == 1
    assert write_report("gs://bucket/sweep", attention=False) == "gs://bucket/sweep/report.html"
    assert any("/tensorboard/" in name for name in Bucket.store) and not any(".partial" in n for n in Bucket.store)
    assert os.listdir(tmp_path) == ["checkpoints"]


def launch(*arguments, **options):
    argv = [LAUNCHER, "--name=slice", "--zone=z", *arguments]
    return subprocess.run(argv, capture_output=True, text=True, timeout=60, **options)


def test_a_dry_run_prints_commands_for_every_worker():
    pack, copy, install = map(shlex.split, launch("--project=p", "--dry_run", "setup").stdout.splitlines())
    assert pack[0] == "bash" and copy[:5] == ["gcloud", "compute", "tpus", "tpu-vm", "scp"]
    assert {"--worker=all", "--zone=z", "--project=p"} <= set(copy) & set(install)
    created = launch("create", "--accelerator-type=v4-32", "--version=v", "--dry_run").stdout
    assert created == "gcloud compute tpus tpu-vm create slice --accelerator-type=v4-32 --version=v --zone=z\n"
    assert "gs://" in launch("--dry_run", "start", "train", "--workdir=runs/a").stderr


@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in worker needs flock")
def test_arguments_reach_a_worker_unchanged_and_one_job_runs_at_a_time(tmp_path):
    scripts = {
        "bin/gcloud": 'cd "${0%/*}/.."\nfor a; do case $a in --command=*) exec sh -c "${a#*=}";; esac; done',
        "gru_research/.venv/bin/python": "printf '%s\\0' \"$@\" >../received\nexec sleep 60",
    }
    for name, text in scripts.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    os.mkfifo(tmp_path / "received")
    environment = os.environ | {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    given = ["train", "--workdir=gs://b/it's 中文", '--config.data.train_tsv=a "b" & $HOME; `c` * \\\nd', ""]
    assert launch("start", *given, env=environment).returncode == 0
    received = (tmp_path / "received").read_text().split("\0")[:-1]
    second = launch("start", *given, env=environment)
    assert launch("stop", env=environment).returncode == 0
    assert received == ["-m", "gru_research", *given, "--cluster=tpu"]
    assert second.returncode == 1 and "A job is running" in second.stderr
