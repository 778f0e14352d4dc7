"""Compiles for GPUs that are not there: the time that training steps take to build, and the kernels' registers.

    pip install --no-deps --target=plugin jax-cuda13-plugin==0.11.2 jax-cuda13-pjrt==0.11.2
    PYTHONPATH=plugin JAX_PLATFORMS=cpu python -m experiments.benchmarks.compiling

Needs JAX 0.11.2, `ptxas` and libdevice under CUDA_ROOT, and Multi30k in GRU_RESEARCH_DATA. Nothing is run, and so
nothing is autotuned. Writes `docs/results/compiling.md`.
"""

import argparse
import contextlib
import os
import re
import sys
import tempfile
import time
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
from jax.experimental import topologies

from experiments.benchmarks import measure
from gru_research import find_cell, preset
from gru_research.core import runtime
from gru_research.core.workers import Failure
from gru_research.recurrence import backends
from gru_research.recurrence.fused import driver
from gru_research.recurrence.kernels import requirements
from gru_research.training.config import TASKS
from gru_research.training.contract import trace_loss
from gru_research.training.feed import buffer_of, host_batch
from gru_research.training.programs import Programs
from gru_research.training.task import make_task
from gru_research.training.update import Update, step_hyperparameters
from gru_research.tuning import processes
from gru_research.tuning.loops import make_loop, with_gradients

Row = dict[str, Any]
# XLA's `GpuTargetConfigProto`, with an H100's figures for every compute capability.
_TARGET = """
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  device_memory_size: 84978434048 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
}}
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info {{ major: 9 minor: 10 }} runtime_version {{ major: 13 }}
"""
# Backend, compute capability, cell and width.
KERNELS = [
    *(("local", capability, "lstm", 64) for capability in ("8.0", "8.6", "8.9", "9.0", "10.0", "12.0")),
    *(("local", "8.0", *each) for each in (("gru", 128), ("lstm", 128), ("slstm", 256), ("mogrifier_lstm", 64))),
    *(("fused", "9.0", cell, 512) for cell in ("lstm", "slstm", "lem", "cornn", "mogrifier_lstm")),
]


@contextlib.contextmanager
def absent_gpu(capability: str) -> Iterator[Callable[..., Any]]:
    """Inside, the package takes itself to be on that GPU. Yields `trace(function, *arguments)`, which traces for it."""
    major, minor = map(int, capability.split("."))
    os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={os.getenv('CUDA_ROOT', '/usr/local/cuda')}"
    target = _TARGET.format(
        major=major, minor=minor, extension="feature_extension: ACCELERATED_FEATURES" * (major >= 9)
    )
    (device,) = topologies.get_topology_desc("", "cuda", target_config=target, topology="1x1x1").devices
    sharding = jax.sharding.SingleDeviceSharding(device)
    described = types.SimpleNamespace(
        device_kind=device.device_kind,
        compute_capability=capability,
        core_count=132,
        shared_memory_per_block_optin=232448,
        local_hardware_id=0,
    )

    def trace(function: Callable[..., Any], *arguments: Any) -> Any:
        placed = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments)
        return jax.jit(function).trace(*placed)

    with (
        mock.patch.object(jax, "default_backend", lambda: "gpu"),
        mock.patch.object(requirements, "get_default_device", lambda: described),
        mock.patch.object(driver, "under_mps", lambda _: False),
        mock.patch("jax.experimental.mosaic.gpu.utils._infer_arch", lambda: (major, minor)),
    ):
        yield trace


def _cpu_seconds() -> float:
    """Of this process and of those that it has waited for, such as `ptxas`."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def steps_row(case: tuple[str, str, str]) -> Callable[[], Row]:
    """The five training steps of the `benchmark` preset."""
    backend, state_of_cache, cache = case
    os.environ["GRU_RESEARCH_CACHE"] = cache
    runtime.prepare_process()
    seconds = dict.fromkeys(("Tracing", "Lowering", "Compiling"), 0.0)

    @contextlib.contextmanager
    def timing(phase: str) -> Iterator[None]:
        start = _cpu_seconds()
        yield
        seconds[phase] += _cpu_seconds() - start

    with absent_gpu("9.0") as trace:
        config = preset("benchmark").override({"model.backend": backend}).check()
        task = make_task(TASKS.find(config.data.task), config, find_cell(config.model.cell), config.mesh.build())
        update = Update(task, trace_loss(task).sums, Programs())
        state = jax.eval_shape(update.enter, update.shapes)
        for batch in task.batch_of_each_shape(range(config.train.steps)):
            with timing("Tracing"):
                traced = trace(
                    update.next_step, state, buffer_of({0: host_batch(task, batch)}), step_hyperparameters(config)
                )
            with timing("Lowering"):
                lowered = traced.lower()
            if state_of_cache == "cold":
                with timing("Compiling"):
                    lowered.compile(runtime.UNTUNED)
    return lambda: {"Backend": backend, "Cache": state_of_cache} | {name: x or None for name, x in seconds.items()}


def kernel_row(case: tuple[str, str, str, int]) -> Callable[[], Row]:
    """One masked layer of 64 rows, forward and backward."""
    backend, capability, name, width = case
    cell = find_cell(name).sized(width, width)
    row: Row = {"Backend": backend, "Compute capability": capability, "Cell": name, "Width": width}
    with tempfile.TemporaryDirectory() as folder, absent_gpu(capability) as trace:
        os.environ.update({"MOSAIC_GPU_DUMP_TO": folder, "MOSAIC_GPU_DUMP_PTXAS": "1"})
        layer = with_gradients(lambda loops: backends.run(cell, loops, [False], backend))
        trace(layer, [make_loop(cell, 8, 64, width, ["mask"])]).lower().compile(runtime.UNTUNED)
        reports = [file.read_text() for file in sorted(Path(folder).glob("*.ptxas"))]
    for column, pattern in (("Registers", r"Used (\d+) registers"), ("Spilled bytes", r"(\d+) bytes spill stores")):
        row[column] = ", ".join(re.findall(pattern, report)[0] for report in reports)
    return lambda: row


def _table(prepare: processes.Prepare, cases: list[Any], workers: int = 1) -> str:
    rows = list(processes.measure_apart(prepare, cases, workers, timeout=3000))
    if failure := next((row for row in rows if isinstance(row, Failure)), None):
        sys.exit(failure.reason)
    return measure.markdown_table(rows)


def main() -> None:
    """Each row has a process of its own."""
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as cache:
        steps = _table(steps_row, [("fused", "cold", cache), ("fused", "warm", cache), ("scan", "cold", cache)])
    parts = [
        "# Compiling for a GPU, without one",
        measure.provenance("python -m experiments.benchmarks.compiling"),
        "CPU seconds for the five training steps of the `benchmark` preset on an H100, with no autotuning. `train` "
        "compiles them side by side. With a warm cache it loads them, which cannot be timed here.",
        steps,
        "A thread's registers and spills, in the forward and in the backward kernel of a masked layer of 64 rows:",
        _table(kernel_row, KERNELS, min(os.cpu_count() or 1, 4)),
    ]
    print(text := "\n\n".join(parts))
    (measure.RESULTS / "compiling.md").write_text(f"{text}\n")


if __name__ == "__main__":
    main()
