"""What the backend refuses, what it plans, and what `auto` takes from the tuning table."""

import itertools
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh, PartitionSpec

from gru_research.cells.catalogue import BUILT_IN
from gru_research.core.errors import UserError
from gru_research.core.mesh import Shards
from gru_research.core.noise import Dropout
from gru_research.models.config import ModelConfig
from gru_research.models.seq2seq import Encoded, Seq2Seq
from gru_research.outputs.config import OutputConfig
from gru_research.recurrence import backends
from gru_research.recurrence.fused import backend, driver
from gru_research.recurrence.fused.plan import Limits, Tiling, borrowed, plans
from gru_research.recurrence.kernels.passes import derive
from gru_research.recurrence.kernels.work import PaddedSize
from gru_research.tuning.loops import make_decoder, make_loop
from tests.recurrence.kernels import cases
from tests.recurrence.kernels.cases import H100, as_cell

gru, gru_2014, lstm = (BUILT_IN[name].sized(24, 24) for name in ("gru", "gru_2014", "lstm"))


def test_a_cpu_is_refused_without_importing_pallas():
    script = """
import sys
from gru_research.recurrence import backends
print(*(backends.obstacle(name, None, []) for name in backends.KERNELS), "jax.experimental.pallas" in sys.modules)
"""
    script = f"import os; os.environ['JAX_PLATFORMS'] = 'cpu'{script}"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.count("this device is 'cpu'") == 2 and printed.endswith("False\n")


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (None, "compute_capability", "10.0", "needs a Hopper GPU"),
        (None, "compute_capability", "gfx942", "needs a Hopper GPU"),
        (jax, "__version_info__", (0, 10, 2), "written for JAX 0.11"),
        (jax, "__version_info__", (0, 13, 0), "written for JAX 0.11"),
        (backend.os, "environ", {"XLA_FLAGS": "--xla_gpu_command_buffer_scheduling_mode=CONCURRENT"}, "same time"),
        (backend.os, "environ", {"XLA_FLAGS": "--xla_gpu_graph_enable_concurrent_region"}, "same time"),
        (driver, "under_mps", lambda _: True, "MPS"),
        (None, "core_count", 1, "do not fit in 1 multiprocessors"),
        (None, "shared_memory_per_block_optin", 16 * 1024, "16 KiB"),
    ],
)
def test_what_could_hang_or_not_compile_is_refused(gpu, monkeypatch, owner, name, value, reason):
    assert backend.obstacle(gru, [make_loop(gru)]) is None
    monkeypatch.setattr(owner or gpu, name, value)
    with pytest.raises(UserError, match=reason):
        backends.choose("fused", gru, [make_loop(gru)])


@pytest.mark.parametrize(
    ("status", "enabled", "pipe", "shared"),
    [(0, 1, False, True), (0, 0, True, False), (1, 0, True, True), (1, 0, False, False)],
)
def test_the_driver_says_whether_mps_is_on_and_an_old_one_leaves_it_to_the_pipe(
    monkeypatch, tmp_path, status, enabled, pipe, shared
):
    def get_device(device, ordinal):
        device._obj.value = 10 + ordinal
        return 0

    def get_attribute(value, number, device):
        assert (number, device.value) == (133, 13)
        value._obj.value = enabled
        return status

    library = types.SimpleNamespace(cuInit=lambda _: 0, cuDeviceGet=get_device, cuDeviceGetAttribute=get_attribute)
    monkeypatch.setattr(driver.ctypes, "CDLL", lambda _: library)
    monkeypatch.setattr(driver, "_attribute", driver._attribute.__wrapped__)
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    (tmp_path / ("control" if pipe else "log")).touch()
    assert driver.under_mps(3) == shared


def cell_with(function):
    return as_cell(lambda g, h: function(g.input("h")[0] + g.recur(h, "h")[0]))


@pytest.mark.parametrize(
    ("cell", "reason"),
    [
        *((BUILT_IN[name].sized(24, 24), "a reduction over units") for name in cases.NORMALISED),
        (cell_with(lambda x: jnp.concatenate(jnp.split(x, 2, -1)[::-1], -1)), "on parts of a gate"),
        (cell_with(lambda x: jnp.tanh(jnp.concatenate([x, x], -1)[..., None])[:, : x.shape[1], 0]), "an axis after"),
        (cell_with(lambda x: x[:, ::-1]), "the primitive `rev`"),
        (cell_with(lambda x: x * jnp.arange(x.shape[1], dtype=x.dtype)[None]), "the primitive `iota`"),
        (cell_with(lambda x: x * np.arange(x.shape[1], dtype=np.float32)[None]), "a constant array"),
        (cell_with(lambda x: x.astype(jnp.float16)), "float16 values"),
    ],
)
def test_cells_that_are_not_elementwise_are_refused(cell, reason):
    assert reason in backend.loop_obstacle(cell, [make_loop(cell)], H100)


def test_types_and_sizes_are_refused():
    loop = make_loop(gru)
    assert "not float32" in backend.loop_obstacle(gru, [loop._replace(projected=np.float32(loop.projected))], H100)
    assert "1025" in backend.loop_obstacle(gru.sized(1025, 1025), [make_loop(gru, width=1025)], H100)
    assert "not 0" in backend.loop_obstacle(gru, [make_loop(gru, rows=0)], H100)
    with jax.enable_x64(True):
        assert "64-bit" in backend.loop_obstacle(gru, [loop], H100)


@pytest.mark.parametrize("check_vma", [False, True])
def test_shard_map_is_served_only_unchecked(check_vma):
    reasons, loop, spec = [], make_loop(lstm, rows=7), PartitionSpec("data")

    def body(x):
        reasons.append(backend.loop_obstacle(lstm, [loop._replace(projected=x[0])], H100))

    mesh = Mesh(np.array(jax.devices()[:1]), ("data",))
    jax.eval_shape(
        jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=None, check_vma=check_vma), loop.projected[None]
    )
    assert [reason is not None for reason in reasons] == [check_vma]


def test_a_mesh_without_shard_map_is_refused():
    loop = make_loop(gru)
    with jax.set_mesh(jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Explicit,))):
        assert "shard_map" in backend.loop_obstacle(gru, [loop], H100)


@pytest.mark.parametrize("limits", [H100, H100._replace(multiprocessors=114), Limits(16, H100.shared_bytes)], ids=str)
def test_every_plan_is_resident(limits):
    passes = derive(lstm, make_loop(lstm, controls=cases.EVERY_CONTROL))
    for step, rows, width in itertools.product(passes[:3], (64, 640), range(64, 1025, 64)):
        found = plans(step, PaddedSize(2, 50, rows, width), limits)
        assert found or limits.multiprocessors < 114
        for plan in found:
            assert plan.groups * plan.grid.peers <= limits.multiprocessors - (16 if plan.tiling.cluster == 4 else 0)
            assert plan.shared_bytes <= limits.shared_bytes
            assert plan.groups * plan.rounds >= 2 * rows // 64


@pytest.mark.parametrize(
    ("controls", "rows", "units"), [("", 128, 16), ("mask hold scale", 128, 8), ("mask hold scale", 256, 16)]
)
def test_a_heavy_step_gets_narrower_tiles_while_all_its_rows_fit(controls, rows, units):
    cell, size = BUILT_IN["peephole_lstm"].sized(24, 24), PaddedSize(1, 50, rows, 512)
    step = derive(cell, make_loop(cell, controls=controls.split())).backward
    assert borrowed(step, size, H100, Tiling(16, 2)).units == plans(step, size, H100)[0].tiling.units == units


def test_only_what_the_gradient_needs_is_saved():
    passes = derive(lstm, make_loop(lstm))
    # Four sums of a projection and a product, the output's gradient, and the cell state.
    assert sorted(jnp.dtype(dtype).name for dtype in passes.backward.streamed.values()) == ["bfloat16"] * 5 + [
        "float32"
    ]
    assert not passes.backward.written
    assert [slot.array for slot in passes.inference.written] == ["output0"]


def test_products_that_do_not_depend_on_each_other_share_a_meeting():
    assert derive(gru_2014, make_loop(gru_2014)).signature == "1x2 1x1"
    assert derive(*make_decoder(gru, "inside", "additive")).signature == "1x3+1x3 1x1+1x1 attention"


@pytest.mark.parametrize(("change", "reason"), [("tie_embeddings", "another width"), ("layer_norm", "a reduction")])
def test_a_decoder_that_the_kernel_cannot_run_takes_the_scan_unless_asked_for(gpu, change, reason):
    def build(backend):
        config = ModelConfig(hidden_size=24, embedding_size=8, backend=backend, **{change: True})
        model = Seq2Seq(config, gru, 16, OutputConfig().build(np.ones(16), Shards(), "bfloat16"), nnx.Rngs(0))
        states = jnp.zeros((2, 3, 48))
        model.decode(Encoded(states, states[..., 0] == 0, states[:, 0]), jnp.ones((2, 4), int), Dropout())

    with backends.record_backends() as choices:
        jax.eval_shape(lambda: build("auto"))
    assert [(choice.backend, reason in choice.reason) for choice in choices] == [("scan", True)]
    with pytest.raises(UserError, match=f"the gru decoder uses .*{reason}"):
        jax.eval_shape(lambda: build("fused"))
