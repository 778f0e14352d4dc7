"""What `backends` and `tune` ask of the fused kernel."""

import os
import re
from collections.abc import Sequence
from typing import Any

import jax

from gru_research.recurrence.fused import driver
from gru_research.recurrence.fused.kernel import FusedKernel, padded_size
from gru_research.recurrence.fused.plan import Limits, Tiling, borrowed, choose_plan, fit, plans
from gru_research.recurrence.kernels import layer, requirements, table
from gru_research.recurrence.kernels.cache import CachedLauncher
from gru_research.recurrence.kernels.passes import KernelPass, derive
from gru_research.recurrence.kernels.program import ATTEND
from gru_research.recurrence.kernels.requirements import ONLY_SLOWER, Obstacle, current_device
from gru_research.recurrence.kernels.work import PaddedSize
from gru_research.recurrence.step import Loop, Step, Unrolled

WIDEST = 1024
# The device and the JAX with which the packaged table was made.
H100 = Limits(multiprocessors=132, shared_bytes=227 * 1024)
_TABLES_JAX = (0, 11)
# Two kernels that each held a part of the device would spin for ever. XLA runs one at a time unless told otherwise.
_CONCURRENCY_FLAG = re.compile(
    r"xla_gpu_command_buffer_scheduling_mode=CONCURRENT\w*|xla_gpu_graph_enable_concurrent_region(?!=(false|0))",
    re.IGNORECASE,
)


def obstacle(step: Step, loops: Sequence[Loop]) -> Obstacle | None:
    """Why the kernel cannot run these loops here, or None."""
    device = current_device()
    return device_obstacle(device) or loop_obstacle(step, loops, limits_of(device))


def device_obstacle(device: Any) -> Obstacle | None:
    """Why the kernel can run nothing on this device, in this process, or None."""
    if requirements.capability(device) != (9, 0):
        return Obstacle(
            f"the kernel needs a Hopper GPU, and this device is {device.device_kind!r}",
            "Use an H100 or H200 if you have one. Otherwise set model.backend=scan, which silences this.",
        )
    if reason := requirements.jax_obstacle(device):
        return reason
    if flag := _CONCURRENCY_FLAG.search(os.environ.get("XLA_FLAGS", "")):
        return Obstacle(f"{flag[0]} in XLA_FLAGS lets kernels run at the same time", "Take that flag out of XLA_FLAGS.")
    if driver.under_mps(device.local_hardware_id):
        return Obstacle(
            "under CUDA MPS other processes can hold a part of the device", "Run on a GPU that MPS does not manage."
        )
    return None


def limits_of(device: Any) -> Limits:
    """The limits that a GPU reports."""
    return Limits(device.core_count, device.shared_memory_per_block_optin)


def loop_obstacle(step: Step, loops: Sequence[Loop], limits: Limits) -> Obstacle | None:
    """Why the kernel cannot run these loops on a device with these limits, or None."""
    if reason := requirements.loop_obstacle(step, loops):
        return reason
    width = loops[0].shape[1]
    if width > WIDEST:
        return Obstacle(
            f"the kernel takes up to {WIDEST} units, not {width}",
            f"Lower model.hidden_size to {WIDEST} if you can. {ONLY_SLOWER}",
        )
    if not all(plans(each, padded_size(loops), limits) for each in _both_ways(step, loops)):
        return Obstacle(
            f"the weights of {step.name} at width {width} do not fit in {limits.multiprocessors} multiprocessors "
            f"with {limits.shared_bytes // 1024} KiB of shared memory each",
            f"Lower model.hidden_size if you can, or a decoder's layers. {ONLY_SLOWER}",
        )
    return None


def _both_ways(step: Step, loops: Sequence[Loop]) -> tuple[KernelPass, KernelPass]:
    passes = derive(step, loops[0])
    return passes.forward, passes.backward


def signature(step: Step, loops: Sequence[Loop]) -> str:
    """An entry serves every step with the same products, so a user's cell needs none of its own."""
    return derive(step, loops[0]).signature


def tuned(step: Step, loops: Sequence[Loop]) -> table.Entry | None:
    """What `tune` found for these loops on this kind of device."""
    entries = table.saved(table.folder(current_device()))
    return table.find(entries, "fused", signature(step, loops), padded_size(loops))


def _packaged(step: Step, loops: Sequence[Loop], limits: Limits) -> table.Entry | None:
    """The H100's entry, if this device has the multiprocessors to take the rows in as few turns."""
    size = padded_size(loops)
    entry = table.find(table.packaged(), "fused", signature(step, loops), size)
    for each, tiling in zip(_both_ways(step, loops), entry.tilings, strict=True) if entry else ():
        there = choose_plan(each, size, H100, Tiling(*tiling))
        here = fit(each, size, there.tiling, limits)
        if not here or here.rounds > there.rounds:
            return None
    return entry


def _is_tuned_alike(signature: str, size: PaddedSize) -> bool:
    """Whether these products were never tuned, and others were at this size, likewise with or without attention."""
    if any(entry.scope.signature == signature for entry in table.packaged()):
        return False
    alike = (entry for entry in table.packaged() if (ATTEND in entry.scope.signature) == (ATTEND in signature))
    return any(entry.covers(size) for entry in alike)


def unproven(step: Step, loops: Sequence[Loop]) -> Obstacle | None:
    """Why `auto` should not pick the kernel where it could run, or None."""
    device, size = current_device(), padded_size(loops)
    limits = limits_of(device)
    entry = tuned(step, loops)
    if not entry and jax.__version_info__[:2] != _TABLES_JAX:
        return Obstacle(
            f"the fused kernel has not been proved under JAX {jax.__version__}",
            f"Run `gru-research tune` once, or take a JAX under which it has. {requirements.getting_jax()}",
        )
    if entry := entry or _packaged(step, loops, limits):
        return table.untuned("fused", step, loops[0], device, entry) if entry.fault else None
    # The scan catches up only where the kernel must take rows in turns, which a larger step does sooner.
    at_once = all(plans(each, size, limits)[0].rounds == 1 for each in _both_ways(step, loops))
    if at_once and _is_tuned_alike(signature(step, loops), size):
        return None
    return table.untuned("fused", step, loops[0], device, None)


def kernel(step: Step, loops: Sequence[Loop]) -> FusedKernel:
    """The kernel on this machine's GPU, with the tuned tilings if there are any."""
    from gru_research.recurrence.fused import mosaic  # Imports Pallas, which is slow and differs between versions.

    size, limits = padded_size(loops), limits_of(current_device())
    entry = tuned(step, loops) or table.find(table.packaged(), "fused", signature(step, loops), size)
    pairs = zip(_both_ways(step, loops), entry.tilings if entry else (), strict=False)
    tilings = [borrowed(each, size, limits, Tiling(*tiling)) for each, tiling in pairs]
    return FusedKernel(CachedLauncher(mosaic.launch), limits, *tilings)


def run(step: Step, loops: Sequence[Loop], reverse: Sequence[bool], remat: bool) -> list[Unrolled]:
    """Unrolls one or two directions, for which there is no `obstacle`."""
    return layer.run(step, loops, tuple(map(bool, reverse)), remat, kernel(step, loops))
