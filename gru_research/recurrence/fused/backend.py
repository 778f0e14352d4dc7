"""What `backends` asks of the fused kernel."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.extend.backend import get_default_device

from gru_research.recurrence.fused.kernel import FusedKernel, padded_size
from gru_research.recurrence.fused.plan import Limits, borrowed, plans
from gru_research.recurrence.kernels import layer, table
from gru_research.recurrence.kernels.passes import derive
from gru_research.recurrence.kernels.tracing import Unsupported
from gru_research.recurrence.step import Loop, Step, Unrolled

WIDEST = 1024
# Shorter sequences stay on the scan by design: see Tuning in docs/fused.md.
_FEWEST_TUNED_STEPS = 8
# Two kernels that each held a part of the device would spin for ever. XLA runs one at a time unless told otherwise.
_CONCURRENCY_FLAG = re.compile(
    r"xla_gpu_command_buffer_scheduling_mode=CONCURRENT\w*|xla_gpu_graph_enable_concurrent_region(?!=(false|0))",
    re.IGNORECASE,
)

_ONLY_SLOWER = "Otherwise carry on: the scan computes the same, only more slowly."


class Obstacle(str):
    """Why the kernel is not used. `remedy` says what to do about it, and is empty where nothing is lost."""

    remedy: str

    def __new__(cls, reason: str, remedy: str = "") -> Self:
        obstacle = super().__new__(cls, reason)
        obstacle.remedy = remedy
        return obstacle


def on_gpu() -> bool:
    """Whether arrays go to a GPU, of any make: only those report a compute capability."""
    return hasattr(get_default_device(), "compute_capability")


def obstacle(step: Step, loops: Sequence[Loop]) -> Obstacle | None:
    """Why the kernel cannot run these loops here, or None."""
    device = get_default_device()
    return device_obstacle(device) or loop_obstacle(step, loops, limits_of(device))


def device_obstacle(device: Any) -> Obstacle | None:
    """Why the kernel can run nothing on this device, in this process, or None."""
    if getattr(device, "compute_capability", None) != "9.0":
        return Obstacle(
            f"the kernel needs a Hopper GPU, and this device is {device.device_kind!r}",
            "Use an H100 or H200 if you have one. Otherwise set model.backend=scan, which silences this.",
        )
    if jax.__version_info__[:2] != (0, 11) or jax.__version_info__ < (0, 11, 2):
        return Obstacle(f"the kernel needs JAX 0.11.2 or a later 0.11, and this is {jax.__version__}", _getting_jax())
    if not hasattr(device, "core_count") or not hasattr(device, "shared_memory_per_block_optin"):
        return Obstacle(
            "the device does not report its multiprocessors and shared memory",
            f"JAX's CUDA plugin may be older than JAX. {_getting_jax()}",
        )
    if flag := _CONCURRENCY_FLAG.search(os.environ.get("XLA_FLAGS", "")):
        return Obstacle(f"{flag[0]} in XLA_FLAGS lets kernels run at the same time", "Take that flag out of XLA_FLAGS.")
    if any(name.startswith("CUDA_MPS_") for name in os.environ):
        return Obstacle(
            "under CUDA MPS other processes can hold a part of the device",
            "Run on a GPU that MPS does not manage, with no CUDA_MPS_ variable set.",
        )
    return None


def _getting_jax() -> str:
    if sys.version_info < (3, 12):
        return (
            "That JAX needs Python 3.12 or newer, so install gru_research again under one. "
            "With the launchers, delete .venv and run them with PYTHON set to its path."
        )
    return f"Run: {shlex.join([sys.executable, '-m', 'pip', 'install', 'jax[cuda12]>=0.11.2,<0.12'])}"


def limits_of(device: Any) -> Limits:
    """The limits that a GPU reports."""
    return Limits(device.core_count, device.shared_memory_per_block_optin)


def loop_obstacle(step: Step, loops: Sequence[Loop], limits: Limits) -> Obstacle | None:
    """Why the kernel cannot run these loops on a device with these limits, or None."""
    loop = loops[0]
    rows, width = loop.shape
    if loop.projected.dtype != jnp.bfloat16:
        return Obstacle(
            f"the kernel multiplies in bfloat16, not {loop.projected.dtype}",
            'Set model.precision=bfloat16, or pass dtype="bfloat16" in Python.',
        )
    if jax.config.read("jax_enable_x64"):
        return Obstacle("the kernel does not run in JAX's 64-bit mode", "Turn off jax_enable_x64 (JAX_ENABLE_X64).")
    if not rows or not 0 < width <= WIDEST:
        return Obstacle(
            f"the kernel takes at least 1 row and 1 to {WIDEST} units, not {rows} and {width}",
            f"Lower model.hidden_size to {WIDEST} if you can. {_ONLY_SLOWER}" if width > WIDEST else "",
        )
    kinds = [jax.typeof(x) for x in jax.tree.leaves(loops)]
    meshes = {jax.sharding.get_abstract_mesh(), *(kind.sharding.mesh for kind in kinds)}
    partitioned = any(mesh.explicit_axes or (mesh.auto_axes and mesh.size > 1) for mesh in meshes)
    if partitioned or any(kind.manual_axis_type.varying for kind in kinds):
        return Obstacle(
            "on a mesh the kernel runs only inside `shard_map(..., check_vma=False)`",
            "Call the layer inside one, or use a single device.",
        )
    try:
        passes = derive(step, loop)
    except Unsupported as error:
        return Obstacle(
            f"{step.name} uses {error}, and the kernel does only elementwise float32 arithmetic between products",
            f"Do without that in {step.name} if you can: docs/fused.md lists what the kernel runs. {_ONLY_SLOWER}",
        )
    if not all(plans(each, padded_size(loops), limits) for each in (passes.forward, passes.backward)):
        return Obstacle(
            f"the weights of {step.name} at width {width} do not fit in {limits.multiprocessors} multiprocessors "
            f"with {limits.shared_bytes // 1024} KiB of shared memory each",
            f"Lower model.hidden_size if you can, or a decoder's layers. {_ONLY_SLOWER}",
        )
    return None


def unproven(step: Step, loops: Sequence[Loop]) -> Obstacle | None:
    """Why `auto` should not pick a kernel that could run, or None."""
    device, passes, size = get_default_device(), derive(step, loops[0]), padded_size(loops)
    kind, both = device.device_kind, (passes.forward, passes.backward)
    if table.find(kind, passes.signature, size):
        return None
    # The scan catches up only where the kernel must take rows in turns, which a larger step does sooner.
    if table.is_tuned(kind, passes.signature, size) and all(
        plans(x, size, limits_of(device))[0].rounds == 1 for x in both
    ):
        return None
    steps, (rows, width) = loops[0].projected.shape[0], loops[0].shape
    reason = f"the tuning table has no entry for {step.name} on {kind} at {steps} steps, {rows} rows and width {width}"
    if steps < _FEWEST_TUNED_STEPS:
        return Obstacle(reason)
    return Obstacle(
        reason,
        "Set model.backend=fused to use the kernel untuned, or tune this size as docs/fused.md describes.",
    )


def target(step: Step, loops: Sequence[Loop]) -> FusedKernel:
    """This machine's GPU, with the tuned tilings if there are any."""
    from gru_research.recurrence.fused import mosaic  # Imports Pallas, which is slow and differs between versions.

    device, passes, size = get_default_device(), derive(step, loops[0]), padded_size(loops)
    entry, limits = table.find(device.device_kind, passes.signature, size), limits_of(device)
    tuned = [(passes.forward, entry.forward), (passes.backward, entry.backward)] if entry else []
    return FusedKernel(mosaic.launch, limits, *(borrowed(each, size, limits, tiling) for each, tiling in tuned))


def run(step: Step, loops: Sequence[Loop], reverse: Sequence[bool], remat: bool) -> list[Unrolled]:
    """Unrolls one or two directions, for which there is no `obstacle`."""
    return layer.run(step, loops, tuple(map(bool, reverse)), remat, target(step, loops))
