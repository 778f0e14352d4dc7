"""What `backends` asks of the fused kernel."""

import os
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.backend import get_default_device

from gru_research.recurrence.fused import layer, table
from gru_research.recurrence.fused.passes import derive
from gru_research.recurrence.fused.plan import Limits, borrowed, plans
from gru_research.recurrence.fused.tracing import Unsupported
from gru_research.recurrence.step import Loop, Step, Unrolled

WIDEST = 1024
# Two kernels that each held a part of the device would spin for ever. XLA runs one at a time unless told otherwise.
_CONCURRENCY_FLAG = re.compile(
    r"xla_gpu_command_buffer_scheduling_mode=CONCURRENT\w*|xla_gpu_graph_enable_concurrent_region(?!=(false|0))",
    re.IGNORECASE,
)


def obstacle(step: Step, loops: Sequence[Loop]) -> str | None:
    """Why the kernel cannot run these loops here, or None."""
    device = get_default_device()
    return device_obstacle(device) or loop_obstacle(step, loops, limits_of(device))


def device_obstacle(device: Any) -> str | None:
    """Why the kernel can run nothing on this device, in this process, or None."""
    if getattr(device, "compute_capability", None) != "9.0":
        return f"the kernel needs a Hopper GPU, and this device is {device.device_kind!r}"
    if jax.__version_info__[:2] != (0, 11) or jax.__version_info__ < (0, 11, 2):
        return f"the kernel needs JAX 0.11.2 or a later 0.11, and this is {jax.__version__}"
    if not hasattr(device, "core_count") or not hasattr(device, "shared_memory_per_block_optin"):
        return "the device does not report its multiprocessors and shared memory"
    if flag := _CONCURRENCY_FLAG.search(os.environ.get("XLA_FLAGS", "")):
        return f"{flag[0]} in XLA_FLAGS lets kernels run at the same time"
    if any(name.startswith("CUDA_MPS_") for name in os.environ):
        return "under CUDA MPS other processes can hold a part of the device"
    return None


def limits_of(device: Any) -> Limits:
    """The limits that a GPU reports."""
    return Limits(device.core_count, device.shared_memory_per_block_optin)


def loop_obstacle(step: Step, loops: Sequence[Loop], limits: Limits) -> str | None:
    """Why the kernel cannot run these loops on a device with these limits, or None."""
    loop = loops[0]
    rows, width = loop.shape
    if loop.projected.dtype != jnp.bfloat16:
        return f"the kernel multiplies in bfloat16, not {loop.projected.dtype}"
    if jax.config.read("jax_enable_x64"):
        return "the kernel does not run in JAX's 64-bit mode"
    if not rows or not 0 < width <= WIDEST:
        return f"the kernel takes at least 1 row and 1 to {WIDEST} units, not {rows} and {width}"
    kinds = [jax.typeof(x) for x in jax.tree.leaves(loops)]
    meshes = {jax.sharding.get_abstract_mesh(), *(kind.sharding.mesh for kind in kinds)}
    partitioned = any(mesh.explicit_axes or (mesh.auto_axes and mesh.size > 1) for mesh in meshes)
    if partitioned or any(kind.manual_axis_type.varying for kind in kinds):
        return "on a mesh the kernel runs only inside `shard_map(..., check_vma=False)`"
    try:
        passes = derive(step, loop)
    except Unsupported as error:
        return f"{step.name} uses {error}, and the kernel does only elementwise float32 arithmetic between products"
    if not all(plans(each, layer.padded_size(loops), limits) for each in (passes.forward, passes.backward)):
        return (
            f"the weights of {step.name} at width {width} do not fit in {limits.multiprocessors} multiprocessors "
            f"with {limits.shared_bytes // 1024} KiB of shared memory each"
        )
    return None


def unproven(step: Step, loops: Sequence[Loop]) -> str | None:
    """Why `auto` should not pick a kernel that could run, or None."""
    device, passes, size = get_default_device(), derive(step, loops[0]), layer.padded_size(loops)
    kind, both = device.device_kind, (passes.forward, passes.backward)
    if table.find(kind, passes.signature, size):
        return None
    # The scan catches up only where the kernel must take rows in turns, which a larger step does sooner.
    if table.vouches(kind, passes.signature, size) and all(
        plans(x, size, limits_of(device))[0].rounds == 1 for x in both
    ):
        return None
    steps, (rows, width) = loops[0].projected.shape[0], loops[0].shape
    return f"the tuning table has no entry for {step.name} on {kind} at {steps} steps, {rows} rows and width {width}"


def target(step: Step, loops: Sequence[Loop]) -> layer.Target:
    """This machine's GPU, with the tuned tilings if there are any."""
    from gru_research.recurrence.fused import mosaic  # Imports Pallas, which is slow and differs between versions.

    device, passes, size = get_default_device(), derive(step, loops[0]), layer.padded_size(loops)
    entry, limits = table.find(device.device_kind, passes.signature, size), limits_of(device)
    tuned = [(passes.forward, entry.forward), (passes.backward, entry.backward)] if entry else []
    return layer.Target(mosaic.launch, limits, *(borrowed(each, size, limits, tiling) for each, tiling in tuned))


def run(step: Step, loops: Sequence[Loop], reverse: Sequence[bool], remat: bool) -> list[Unrolled]:
    """Unrolls one or two directions, for which there is no `obstacle`."""
    return layer.run(step, loops, tuple(map(bool, reverse)), remat, target(step, loops))
