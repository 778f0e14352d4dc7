import gc
import logging
import os
import random
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import pytest

# Set before JAX is imported, and inherited by the commands that tests start.
_CACHE = tempfile.TemporaryDirectory(prefix="gru_research-tests-")
os.environ.setdefault("GRU_RESEARCH_CACHE", _CACHE.name)
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("JAX_NUMPY_RANK_PROMOTION", "raise")
# Compiling is most of the suite's time.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1 --xla_cpu_opt_preset=FAST_COMPILE")
# Tracing makes many small objects, and each full collection walks all of JAX's caches.
gc.set_threshold(200_000, 50, 100)


def pytest_configure():
    """Before any test module imports the functions that this replaces."""
    from tests import shapes

    shapes.enforce()


@pytest.fixture(scope="session", autouse=True)
def compilation_cache():
    """Tests in this process share compiled programs with the commands that they start."""
    from gru_research.core.runtime import prepare_process

    prepare_process()


@pytest.fixture(autouse=True)
def library_logging():
    """Undoes what a call of the command line's `main` does to the logger."""
    yield
    logger = logging.getLogger("gru_research")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """A stand-in for an H100 on which the kernels run and nothing is tuned, until a test changes something."""
    import jax

    from gru_research.recurrence.fused import driver
    from gru_research.recurrence.kernels import requirements

    device = types.SimpleNamespace(
        device_kind="NVIDIA H100 80GB HBM3",
        compute_capability="9.0",
        core_count=132,
        shared_memory_per_block_optin=227 * 1024,
        local_hardware_id=0,
    )
    monkeypatch.setattr(requirements, "get_default_device", lambda: device)
    monkeypatch.setattr(driver, "under_mps", lambda _: False)
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    monkeypatch.setenv("GRU_RESEARCH_CACHE", str(tmp_path / "cache"))
    return device


@pytest.fixture
def shared_data():
    """The folder of real corpora; skips the test without one."""
    folder = os.environ.get("GRU_RESEARCH_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("GRU_RESEARCH_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def cases():
    """The folder of small files as people have them."""
    return Path(__file__).with_name("cases")


@pytest.fixture(scope="session")
def toy_settings(tmp_path_factory):
    """A model that learns in seconds to turn `s3 s7 s1` into `t3 t7 t1`. Tests that use it share compiled programs."""
    folder, rng, settings = tmp_path_factory.mktemp("toy"), random.Random(0), {}
    for split, count in (("train", 400), ("valid", 8), ("test", 8)):
        sentences = [[rng.randrange(17) for _ in range(rng.randint(2, 6))] for _ in range(count)]
        for side, letter in (("source", "s"), ("target", "t")):
            path = folder / f"{split}.{side}"
            path.write_text("".join(" ".join(f"{letter}{word}" for word in words) + "\n" for words in sentences))
            settings[f"data.{split}_{side}"] = str(path)
    return settings | {
        "data.tokenizer": "space",
        "data.batch_size": 16,
        "data.buckets": 1,
        "model.hidden_size": 24,
        "model.embedding_size": 16,
        "model.dropout.output": 0.1,
        "optimizer.learning_rate": 0.02,
        "optimizer.warmup_steps": 5,
        "decode.beam_size": 2,
        "decode.valid_beam_size": 2,
        "train.steps": 20,
        "train.log_every": 5,
        "train.valid_every": 10,
        "train.checkpoint_every": 10,
    }


@pytest.fixture(scope="session")
def toy(toy_settings):
    """`toy(**{"dotted.key": value})` is the toy config with those changes."""
    from gru_research import Config

    return lambda **changes: Config().override(toy_settings | changes)


@pytest.fixture(scope="session")
def bare():
    """Changes to the toy config, for a test that must compile a model of its own and does not depend on its layers."""
    return {"model.attention": "none", "model.bidirectional": False}


@pytest.fixture(scope="session")
def task_of():
    """`task_of(config)` is the task that the trainer would make."""
    from gru_research import find_cell
    from gru_research.training.config import TASKS
    from gru_research.training.task import make_task

    def make(config):
        config = config.check()
        return make_task(TASKS.find(config.data.task), config, find_cell(config.model.cell), config.mesh.build())

    return make


@pytest.fixture(scope="session")
def toy_run(toy, tmp_path_factory):
    """The directory of a toy run that has learnt its task. Copy it before changing it."""
    from gru_research import train

    workdir = tmp_path_factory.mktemp("runs") / "toy"
    every = {"train.log_every": 50, "train.valid_every": 200, "train.checkpoint_every": 200}
    train(toy(**{"train.steps": 600, "optimizer.learning_rate": 0.01}, **every), workdir)
    return workdir


@pytest.fixture(scope="session")
def command():
    """`command("verb", "--flag=x", input="text")` runs the command line in a process of its own."""

    def run(*arguments, **options):
        argv = [sys.executable, "-m", "gru_research", *map(str, arguments)]
        return subprocess.run(argv, capture_output=True, encoding="utf-8", timeout=300, check=False, **options)

    return run
