"""Which kernel `auto` picks, and what it says when a GPU takes the scan. The devices are stand-ins."""

import logging

import jax
import numpy as np
import pytest

from gru_research.cells.catalogue import BUILT_IN
from gru_research.core.errors import UserError
from gru_research.recurrence import backends
from gru_research.recurrence.fused import backend, driver
from gru_research.recurrence.fused.plan import Tiling
from gru_research.recurrence.kernels import requirements, table
from gru_research.tuning.loops import make_decoder, make_loop, sized

GRU = BUILT_IN["gru"].sized(256, 256)
A100 = {"device_kind": "NVIDIA A100", "compute_capability": "8.0", "core_count": 108}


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


@pytest.mark.parametrize(("version", "remedy"), [((0, 13, 0), "pip"), ((0, 12, 2), "gru-research tune")])
def test_the_packaged_table_proves_nothing_of_another_jax(gpu, warnings, monkeypatch, version, remedy):
    monkeypatch.setattr(jax, "__version_info__", version)
    (warning,) = warnings(GRU, tuned(), tuned())
    assert remedy in warning and "'jax[cuda12]>=0.11.2,<0.12'" in warning
    note(gpu, "fused", 256)
    assert chosen(width=256) == ("fused" if version < (0, 13) else "scan")


@pytest.mark.parametrize(
    ("change", "reason", "remedy"),
    [
        ({"compute_capability": "8.0"}, "needs a Hopper", "H100 or H200"),
        ({"core_count": 1}, "do not fit", "Lower model.hidden_size"),
        ({"core_count": 16}, "fused kernel is not tuned for gru on NVIDIA H100", "gru-research tune"),
    ],
)
def test_another_device_is_explained_once_for_all_shapes(gpu, warnings, change, reason, remedy):
    vars(gpu).update(change)
    (warning,) = warnings(GRU, tuned(steps=8), tuned(steps=9))
    assert reason in warning and remedy in warning


def test_the_environment_is_explained(gpu, warnings, monkeypatch):
    monkeypatch.setattr(driver, "under_mps", lambda _: True)
    warnings(GRU, tuned())
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_graph_enable_concurrent_region")
    mps, flag = warnings(GRU, tuned())
    assert "MPS does not manage" in mps and "out of XLA_FLAGS" in flag


def test_a_narrow_layer_on_an_older_gpu_is_told_to_tune(gpu, warnings):
    vars(gpu).update(A100)
    (warning,) = warnings(GRU, tuned(width=64))
    assert "the local kernel is not tuned for gru on NVIDIA A100" in warning and "gru-research tune" in warning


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
    monkeypatch.setattr(requirements, "get_default_device", lambda: jax.devices("cpu")[0])
    assert warnings(GRU, tuned()) == []


def chosen(cell=GRU, steps=8, rows=64, width=64, directions=1, controls=()):
    loop = make_loop(cell, 2, rows, width, controls)
    projected = jax.ShapeDtypeStruct((steps, *loop.projected.shape[1:]), loop.projected.dtype)
    return backends.choose("auto", sized(cell, [loop]), [loop._replace(projected=projected)] * directions).backend


def note(device, name, width=64, long_ms=1.0, fault="", tilings=(), **evidence):
    """Saves an entry for a GRU of up to 128 rows, as `tune` would."""
    signature = backends.KERNELS[name].signature(GRU.sized(width, width), [make_loop(GRU, width=width)])
    scope = table.Scope(name, signature, (1, 128), (width, width), 8)
    table.save(table.folder(device), table.Entry(scope, tilings, {"long_ms": long_ms} | evidence, fault))


def test_the_packaged_table_has_its_limits(gpu):
    assert {chosen(), chosen(rows=128, directions=2), chosen(BUILT_IN["lstm_coupled"])} == {"fused"}
    assert {chosen(steps=7), chosen(rows=257), chosen(rows=129, directions=2)} == {"scan"}
    # A step that was never tuned takes the sizes of others, while all its rows fit at once.
    assert [chosen(BUILT_IN["gru_2014"], rows=rows, width=1024) for rows in (64, 257)] == ["fused", "scan"]
    step, loop = make_decoder(BUILT_IN["lstm"], "inside", "dot", 8)
    assert backends.choose("auto", step, [loop]).backend == "fused"
    gpu.core_count = 4
    assert chosen(BUILT_IN["gru_2014"], rows=256) == "scan"


@pytest.mark.parametrize(
    ("kind", "multiprocessors", "large"), [("NVIDIA H200", 132, "fused"), ("NVIDIA H100 PCIe", 114, "scan")]
)
def test_any_hopper_takes_the_sizes_that_it_has_the_multiprocessors_for(gpu, kind, multiprocessors, large):
    gpu.device_kind, gpu.core_count = kind, multiprocessors
    assert [chosen(rows=rows, width=512) for rows in (64, 256)] == ["fused", large]


def test_local_is_taken_only_for_the_cell_size_device_and_code_that_were_proved(gpu, monkeypatch):
    vars(gpu).update(A100)
    assert chosen() == "scan"
    note(gpu, "local")
    assert {chosen(), chosen(rows=1, width=33, steps=500, controls=("mask", "scale_once"))} == {"local"}
    others = [chosen(BUILT_IN["lstm_coupled"]), chosen(width=32), chosen(width=65), chosen(rows=129), chosen(steps=7)]
    assert set(others) == {"scan"}
    for owner, name, value in ((gpu, "device_kind", "NVIDIA A10"), (gpu, "core_count", 14), (table, "version", str)):
        with monkeypatch.context() as changed:
            changed.setattr(owner, name, value)
            assert chosen() == "scan"


def test_the_faster_of_two_proved_kernels_wins(gpu):
    note(gpu, "local", long_ms=2.0)
    note(gpu, "fused", long_ms=1.0)
    assert chosen() == "fused"
    note(gpu, "local", long_ms=0.5)
    assert chosen() == "local"


def test_a_fault_overrides_the_packaged_table_and_a_wrong_kernel_is_refused_even_by_name(gpu, warnings):
    note(gpu, "fused", 256, fault=table.SLOWER)
    assert [chosen(rows=rows, width=256) for rows in (64, 128)] == ["fused", "scan"]
    note(gpu, "fused", 256, fault="it failed (the process crashed)")
    assert chosen(width=256) == "scan" and warnings(GRU, tuned()) == []
    assert backends.choose("fused", GRU, [tuned()]).backend == "fused"
    note(gpu, "fused", 256, fault="its results changed between runs", wrong=True)
    with pytest.raises(UserError, match="its results changed"):
        backends.choose("fused", GRU, [tuned(steps=2)])


@pytest.mark.parametrize("content", ["", "[1]", '{"backend": "local"}'])
def test_a_damaged_entry_proves_nothing(gpu, caplog, content):
    vars(gpu).update(A100)
    note(gpu, "local")
    (file,) = table.folder(gpu).iterdir()
    file.write_text(content)
    assert chosen() == "scan" and f"{file} cannot be read" in caplog.text


def test_the_tilings_that_were_tuned_here_are_used(gpu):
    assert backend.kernel(GRU, [tuned()])[2:] == (Tiling(8, 1), Tiling(8, 4))
    note(gpu, "fused", 256, tilings=(Tiling(16, 2), Tiling(16, 1)))
    assert backend.kernel(GRU, [tuned()])[2:] == (Tiling(16, 2), Tiling(16, 1))
