"""What every kernel needs of JAX and of a loop, and what to tell a user where that is missing."""

import shlex
import sys
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.extend.backend import get_default_device

from gru_research.recurrence.kernels.passes import derive
from gru_research.recurrence.kernels.tracing import Unsupported
from gru_research.recurrence.step import Loop, Step

ONLY_SLOWER = "Otherwise carry on: the scan computes the same, only more slowly."


class Obstacle(str):
    """Why a kernel is not used. `remedy` says what to do about it, and is empty where nothing is lost."""

    remedy: str

    def __new__(cls, reason: str, remedy: str = "") -> Self:
        obstacle = super().__new__(cls, reason)
        obstacle.remedy = remedy
        return obstacle


def current_device() -> Any:
    """Where arrays go."""
    return get_default_device()


def on_gpu() -> bool:
    """Whether that is a GPU, of any make: only those report a compute capability."""
    return hasattr(current_device(), "compute_capability")


def capability(device: Any) -> tuple[int, ...]:
    """The compute capability of an NVIDIA GPU. For any other device it is empty, and so less than all."""
    parts = getattr(device, "compute_capability", "").split(".")
    return tuple(map(int, parts)) if all(map(str.isdigit, parts)) else ()


def jax_obstacle(device: Any) -> Obstacle | None:
    """Why this JAX can run no kernel on a GPU, or None."""
    if not (0, 11, 2) <= jax.__version_info__ < (0, 13):
        return Obstacle(f"the kernel is written for JAX 0.11.2 to 0.12, and this is {jax.__version__}", getting_jax())
    if not hasattr(device, "core_count") or not hasattr(device, "shared_memory_per_block_optin"):
        return Obstacle(
            "the device does not report its multiprocessors and shared memory",
            f"JAX's CUDA plugin may be older than JAX. {getting_jax()}",
        )
    return None


def getting_jax() -> str:
    """How to get the JAX with which the fused kernel has run on a GPU."""
    return f"Run: {shlex.join([sys.executable, '-m', 'pip', 'install', 'jax[cuda12]>=0.11.2,<0.12'])}"


def loop_obstacle(step: Step, loops: Sequence[Loop]) -> Obstacle | None:
    """Why no kernel can run these loops on any device, or None."""
    loop = loops[0]
    if loop.projected.dtype != jnp.bfloat16:
        return Obstacle(
            f"the kernel multiplies in bfloat16, not {loop.projected.dtype}",
            'Set model.precision=bfloat16, or pass dtype="bfloat16" in Python.',
        )
    if jax.config.read("jax_enable_x64"):
        return Obstacle("the kernel does not run in JAX's 64-bit mode", "Turn off jax_enable_x64 (JAX_ENABLE_X64).")
    if not all(loop.shape):
        return Obstacle(f"the kernel takes at least 1 row and 1 unit, not {loop.shape[0]} and {loop.shape[1]}")
    kinds = [jax.typeof(x) for x in jax.tree.leaves(loops)]
    meshes = {jax.sharding.get_abstract_mesh(), *(kind.sharding.mesh for kind in kinds)}
    partitioned = any(mesh.explicit_axes or (mesh.auto_axes and mesh.size > 1) for mesh in meshes)
    if partitioned or any(kind.manual_axis_type.varying for kind in kinds):
        return Obstacle(
            "on a mesh the kernel runs only inside `shard_map(..., check_vma=False)`",
            "Call the layer inside one, or use a single device.",
        )
    try:
        derive(step, loop)
    except Unsupported as error:
        return Obstacle(
            f"{step.name} uses {error}, and the kernel does only elementwise float32 arithmetic between products",
            f"Do without that in {step.name} if you can: docs/kernels.md lists what the kernels run. {ONLY_SLOWER}",
        )
    return None
