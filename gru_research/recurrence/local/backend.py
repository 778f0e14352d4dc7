"""What `backends` and `tune` ask of the local kernel."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

from gru_research.cells.definition import Cell
from gru_research.recurrence.kernels import layer, requirements, table
from gru_research.recurrence.kernels.cache import CachedLauncher
from gru_research.recurrence.kernels.passes import derive
from gru_research.recurrence.kernels.requirements import ONLY_SLOWER, Obstacle, current_device
from gru_research.recurrence.local.kernel import WIDEST_HEAD, LocalKernel, grid_of, padded_size, scratch_of
from gru_research.recurrence.step import Controls, Loop, Step, Unrolled

# The least that a block may have on any GPU since Ampere.
_SHARED_BYTES = 99 * 1024


def obstacle(step: Step, loops: Sequence[Loop]) -> Obstacle | None:
    """Why the kernel cannot run these loops here, or None."""
    return device_obstacle(current_device()) or loop_obstacle(step, loops)


def device_obstacle(device: Any) -> Obstacle | None:
    """Why the kernel can run nothing on this device, or None."""
    if requirements.capability(device) < (8, 0):
        return Obstacle(f"the kernel needs an NVIDIA GPU since Ampere, and this device is {device.device_kind!r}")
    return requirements.jax_obstacle(device)


def loop_obstacle(step: Step, loops: Sequence[Loop]) -> Obstacle | None:
    """Why the kernel cannot run these loops on any device, or None."""
    if not isinstance(step, Cell):
        return Obstacle(f"the kernel runs layers of cells, and not {step.name}")
    if reason := requirements.loop_obstacle(step, loops):
        return reason
    size, passes = padded_size(loops), derive(step, loops[0])
    if passes.forward.program.products and size.head_width > WIDEST_HEAD:
        return Obstacle(
            f"the kernel takes up to {WIDEST_HEAD} units in a head, not {loops[0].shape[1] // size.heads}",
            f"Lower model.hidden_size, or give the cell more heads. {ONLY_SLOWER}",
        )
    for each in (passes.forward, passes.backward):
        buffers = scratch_of(each, grid_of(each, size)).values()
        if sum(2 * math.prod(buffer.shape) for buffer in buffers) >= _SHARED_BYTES:
            return Obstacle(f"the operands of {step.name} do not fit in the shared memory of a block")
    return None


def signature(step: Step, loops: Sequence[Loop]) -> str:
    """An entry serves only a cell with the same arithmetic and heads, whatever its masks and dropout."""
    passes = derive(step, loops[0]._replace(controls=Controls()))
    arithmetic = hashlib.sha256(repr((passes.forward, passes.backward)).encode()).hexdigest()[:12]
    return f"{arithmetic} in {padded_size(loops).heads} head(s)"


def tuned(step: Step, loops: Sequence[Loop]) -> table.Entry | None:
    """What `tune` found for these loops on this kind of device."""
    entries = table.saved(table.folder(current_device()))
    return table.find(entries, "local", signature(step, loops), padded_size(loops))


def unproven(step: Step, loops: Sequence[Loop]) -> Obstacle | None:
    """Why `auto` should not pick the kernel where it could run, or None. Only `tune` proves it."""
    entry = tuned(step, loops)
    return None if entry and not entry.fault else table.untuned("local", step, loops[0], current_device(), entry)


def untried() -> str | None:
    """Says so if `tune` has proved the kernel for no cell on this kind of device."""
    proved = any(
        entry.scope.backend == "local" and not entry.fault for entry in table.saved(table.folder(current_device()))
    )
    return None if proved else "`gru-research tune` has not yet proved the kernel on this device"


def kernel(step: Step, loops: Sequence[Loop]) -> LocalKernel:
    """The kernel on this machine's GPU."""
    from gru_research.recurrence.local import mosaic  # Imports Pallas, which is slow and differs between versions.

    return LocalKernel(CachedLauncher(mosaic.launch))


def run(step: Step, loops: Sequence[Loop], reverse: Sequence[bool], remat: bool) -> list[Unrolled]:
    """Unrolls one or two directions, for which there is no `obstacle`."""
    return layer.run(step, loops, tuple(map(bool, reverse)), remat, kernel(step, loops))
