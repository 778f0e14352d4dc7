"""What `auto` says when a GPU takes the scan. The devices are stand-ins."""

import logging
import types

import jax
import numpy as np
import pytest

from experiments.benchmarks.loops import make_loop, sized
from gru_research.cells.catalogue import BUILT_IN
from gru_research.recurrence import backends
from gru_research.recurrence.fused import backend
from gru_research.recurrence.kernels import table

GRU = BUILT_IN["gru"].sized(256, 256)


@pytest.fixture
def gpu(monkeypatch):
    """An H100 on which the kernel runs, until a test changes something."""
    device = types.SimpleNamespace(
        device_kind=table.read(table.PATH)[0].device,
        compute_capability="9.0",
        core_count=132,
        shared_memory_per_block_optin=227 * 1024,
    )
    monkeypatch.setattr(backend, "get_default_device", lambda: device)
    monkeypatch.setattr(backend, "os", types.SimpleNamespace(environ={}))
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    return device


@pytest.fixture
def warnings(caplog, monkeypatch):
    """`warnings(cell, loop, ...)` chooses a backend for each loop, and returns all that has been logged."""
    monkeypatch.setattr(backends, "_remedies_given", set())

    def choose(cell, *loops, name="auto"):
        for loop in loops:
            backends.choose(name, sized(cell, [loop]), [loop])
        records = [record for record in caplog.records if record.name.startswith("gru_research")]
        assert all(record.levelno == logging.WARNING for record in records)
        return [record.getMessage() for record in records]

    return choose


def tuned(cell=GRU, steps=8, width=256):
    return make_loop(cell, steps, 64, width)


@pytest.mark.parametrize(("python", "remedy"), [((3, 11), "delete .venv"), ((3, 12), "'jax[cuda12]>=0.11.2,<0.12'")])
def test_the_remedy_for_an_old_jax_depends_on_python(gpu, warnings, monkeypatch, python, remedy):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    monkeypatch.setattr(backend, "sys", types.SimpleNamespace(version_info=python, executable="python"))
    (warning,) = warnings(GRU, tuned(), tuned())
    assert "needs JAX 0.11.2" in warning and remedy in warning


@pytest.mark.parametrize(
    ("change", "reason", "remedy"),
    [
        ({"compute_capability": "8.0"}, "needs a Hopper", "H100 or H200"),
        ({"core_count": 1}, "do not fit", "Lower model.hidden_size"),
        ({"device_kind": "NVIDIA H200"}, "no entry for gru on NVIDIA H200", "model.backend=fused"),
    ],
)
def test_another_device_is_explained_once_for_all_shapes(gpu, warnings, change, reason, remedy):
    vars(gpu).update(change)
    (warning,) = warnings(GRU, tuned(steps=8), tuned(steps=9))
    assert reason in warning and remedy in warning


@pytest.mark.parametrize(
    ("variables", "remedy"),
    [
        ({"XLA_FLAGS": "--xla_gpu_graph_enable_concurrent_region"}, "out of XLA_FLAGS"),
        ({"CUDA_MPS_PIPE_DIRECTORY": "pipes"}, "MPS does not manage"),
    ],
)
def test_the_environment_is_explained(gpu, warnings, variables, remedy):
    backend.os.environ.update(variables)
    (warning,) = warnings(GRU, tuned())
    assert remedy in warning


def test_each_cause_in_the_model_gets_its_own_warning(gpu, warnings):
    in_float32 = tuned()._replace(projected=np.float32(tuned().projected))
    warnings(GRU, in_float32, make_loop(GRU, width=1025))
    precision, width, cell = warnings(BUILT_IN["ln_gru"], tuned(BUILT_IN["ln_gru"]))
    assert "model.precision=bfloat16" in precision
    assert "model.hidden_size to 1024" in width
    assert "a reduction over units" in cell and "Do without that in ln_gru" in cell


def test_nothing_is_said_where_nothing_is_lost_or_the_scan_was_asked_for(gpu, warnings):
    assert [backends.choose("auto", GRU, [tuned(steps=steps)]).backend for steps in (8, 7)] == ["fused", "scan"]
    assert warnings(GRU, make_loop(GRU, width=1025), name="scan") == []


def test_nothing_is_said_on_a_cpu(warnings, monkeypatch):
    monkeypatch.setattr(backend, "get_default_device", lambda: jax.devices("cpu")[0])
    assert warnings(GRU, tuned()) == []
