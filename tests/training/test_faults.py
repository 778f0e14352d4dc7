"""Faults that need a process of their own. GRU_RESEARCH_KILLS=50 kills more often than the default, twice."""

import json
import os
import random
import resource
import signal
import subprocess
import sys
import time

import jax
import pytest

from gru_research import preset, train

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU is exact to the bit")
KILLS = int(os.environ.get("GRU_RESEARCH_KILLS", "2"))
# Saving takes longer than these steps, so most kills land inside a save.
SETTINGS = {
    "data.length": 5,
    "model.hidden_size": 8,
    "model.dropout.output": 0.1,
    "train.log_every": 3,
    "train.valid_every": 12,
    "train.checkpoint_every": 5,
    "train.steps": 30 * KILLS,
}


def arguments(workdir, **changes):
    flags = [f"--config.{key}={value}" for key, value in (SETTINGS | changes).items()]
    return ["train", "--config=adding", f"--workdir={workdir}", *flags]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    train(preset("adding").override(SETTINGS | {"train.checkpoint_every": 1000}), workdir)
    return workdir


def assert_resumes_to(unbroken, workdir):
    results = train(preset("adding").override(SETTINGS | {"train.checkpoint_every": 1000}), workdir)
    assert (workdir / "metrics.jsonl").read_text() == (unbroken / "metrics.jsonl").read_text()
    wanted = json.loads((unbroken / "results.json").read_text())
    assert [results[key] for key in ("test_loss", "best_step")] == [wanted[key] for key in ("test_loss", "best_step")]
    assert not list(workdir.glob("damaged-*"))


def test_kills_at_random_moments_leave_the_unbroken_result(unbroken, tmp_path):
    rng = random.Random(0)
    for _ in range(KILLS):
        argv = [sys.executable, "-m", "gru_research", *arguments(tmp_path)]
        with subprocess.Popen(argv, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as process:
            lines = rng.randint(2, 8)
            for _ in zip(range(lines), process.stderr, strict=False):
                pass
            time.sleep(rng.uniform(0, 0.1))
            process.kill()
        assert process.returncode == -signal.SIGKILL
    assert_resumes_to(unbroken, tmp_path)


def test_a_disk_that_refuses_a_checkpoint_gives_a_message_and_loses_nothing(unbroken, tmp_path):
    train(preset("adding").override(SETTINGS | {"train.steps": 12}), tmp_path)
    limit = f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, (8000, 8000))"
    code = f"{limit}; import sys; from gru_research.cli.main import main; sys.exit(main())"
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments(tmp_path)], capture_output=True, text=True, check=False
    )
    assert done.returncode == 1 and "Cannot save a checkpoint" in done.stderr and "Traceback" not in done.stderr
    assert_resumes_to(unbroken, tmp_path)


OPTIMISED = """
import json, sys
from gru_research import Config, prepare_process, train
prepare_process()
config = Config().override(json.loads(sys.argv[1]))
for workdir, steps in (("unbroken", 20), ("resumed", 7), ("resumed", 20)):
    train(config.override({"train.steps": steps}), workdir)
"""


def test_resuming_is_exact_with_all_of_xlas_optimisations_on(tmp_path):
    """The rest of the suite turns most of them off, and users do not."""
    for_speed = ("JAX_DISABLE_MOST_OPTIMIZATIONS", "JAX_NUM_CPU_DEVICES", "XLA_FLAGS")
    environment = {name: value for name, value in os.environ.items() if name not in for_speed}
    settings = SETTINGS | {"data.task": "adding", "model.cell": "lstm", "model.hidden_size": 64, "data.length": 20}
    subprocess.run([sys.executable, "-c", OPTIMISED, json.dumps(settings)], cwd=tmp_path, env=environment, check=True)
    unbroken, resumed = ((tmp_path / name / "metrics.jsonl").read_text() for name in ("unbroken", "resumed"))
    assert resumed == unbroken and "valid_loss" in unbroken
