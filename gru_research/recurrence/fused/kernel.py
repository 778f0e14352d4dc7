"""The persistent kernel. It runs any pass, forward or backward, over a whole sequence in one launch."""

import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from gru_research.recurrence.fused import attention
from gru_research.recurrence.fused.device import ROWS, Device, Index, Launcher, Ref, Tile
from gru_research.recurrence.fused.job import Job
from gru_research.recurrence.fused.meetings import Meetings, courier
from gru_research.recurrence.fused.plan import Plan
from gru_research.recurrence.fused.program import Slot
from gru_research.recurrence.fused.streams import Streams, Tiles


def launch(launcher: Launcher, plan: Plan, reverse: Sequence[bool], arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Runs a pass.

    Args:
        launcher: The device.
        plan: The pass and its tiling.
        reverse: The direction of the copies, in turn.
        arrays: `[copies, steps or 1, rows, gates * width or 1]` for each slot that the pass reads, and if there is
            padding for `valid`; `[copies, inner, gates * width]` for each `matrix_{operand}`; and any memory.
            A carried slot that is left out starts at zero.

    Returns:
        The written slots, the last value of the carried ones, and the operands of each exchange.
    """
    step, (copies, steps, rows, width), units = plan.step, plan.size, plan.tiling.units
    names = [slot.array for slot in (*step.carried, *step.fixed, *step.streamed)]
    inputs = {name: arrays[name] for name in (*names, "valid") if name in arrays}
    inputs = {name: jnp.repeat(x, units, axis=-1) if x.shape[-1] == 1 else x for name, x in inputs.items()}
    outputs = {}
    # An array's last gate comes last, and sets its width.
    for slots, length in ((dict.fromkeys(step.carried, jnp.float32), 1), (step.written, steps)):
        for (name, gate), dtype in slots.items():
            outputs[name] = jax.ShapeDtypeStruct((copies, length, rows, (gate + 1) * width), dtype)
    for _, operands, results, name in step.program.products:
        inner, matrix = len(operands) * width, arrays[f"matrix_{name}"]
        by_block = matrix.reshape(copies, inner, len(results), width // units, units).transpose(0, 3, 2, 4, 1)
        inputs[f"matrix_{name}"] = by_block.reshape(copies, -1, inner)
        outputs[name] = jax.ShapeDtypeStruct((copies, steps, rows, inner), jnp.bfloat16)
    if step.attends:
        read, written = attention.arguments(plan, arrays)
        inputs, outputs = inputs | read, outputs | written
    return launcher(functools.partial(_block, plan, reverse), plan.grid, inputs, outputs, plan.scratch)


def _block(
    plan: Plan,
    reverse: Sequence[bool],
    device: Device,
    inputs: Mapping[str, Ref],
    outputs: Mapping[str, Ref],
    scratch: Mapping[str, Ref],
) -> None:
    # Jobs beyond what is resident wait their turn in this loop, and never in the device's queue, where the
    # blocks that they share a job with would spin for them.
    def every_job(role: Callable[[Job, Mapping[str, Ref], Mapping[str, Ref]], None]) -> None:
        def one_round(turn: Index, _: None) -> None:
            number = turn * plan.groups + device.group
            device.when(number < plan.jobs, lambda: role(Job(device, plan, reverse, number, scratch), inputs, outputs))

        device.loop(plan.rounds, one_round, None)

    device.fork(lambda: every_job(_compute), lambda: every_job(courier))


def _compute(job: Job, inputs: Mapping[str, Ref], outputs: Mapping[str, Ref]) -> None:
    device, step, steps, shape = job.device, job.plan.step, job.plan.size.steps, (ROWS, job.plan.tiling.units)
    streams = Streams(job, inputs, outputs)
    streams.request(0)

    def start(slot: Slot) -> Tile:
        if slot.array in inputs:
            return device.read(job.tile(inputs[slot.array], 0, slot.gate))
        return device.full(shape, 0.0, jnp.float32)

    fixed, initial = ({slot: start(slot) for slot in slots} for slots in (step.fixed, step.carried))
    meetings = Meetings(job, inputs, outputs)

    def prepare(arrived: Tiles) -> Tiles:
        tiles = arrived | step.ahead.run(device, shape, fixed | arrived)
        return {slot: tile for slot, tile in tiles.items() if slot in step.program.inputs}

    first = prepare(streams.swap({}))
    streams.request(1)

    def one_step(i: Index, loop: tuple[Tiles, Tiles, Tiles]) -> tuple[Tiles, Tiles, Tiles]:
        carried, current, unsent = loop
        following: Tiles = {}

        def swap(*_: object) -> Tiles:
            return device.lax.optimization_barrier(prepare(streams.swap(unsent)))

        def turn_over() -> None:
            # In a loop of one turn, or the compilers would move the work ahead down past the wait that it should fill.
            following.update(device.loop(device.lax.min(i + device.opaque(1), 1), swap, current))
            meetings.await_signal()
            streams.request(i + 2)
            device.when(i > 0, lambda: streams.send(i - 1))

        def collect(index: int) -> dict[str, list[Tile]]:
            # All that serves other steps is done while the blocks first meet.
            if index == 0:
                turn_over()
            return meetings.collect(i, index)

        if not step.program.meetings:
            turn_over()
        publish = functools.partial(meetings.publish, i)
        results = step.program.run(device, shape, fixed | carried | current, publish, collect)
        written = {slot: results[slot].astype(dtype) for slot, dtype in step.written.items()}
        return {slot: results[slot] for slot in step.carried}, following, written

    nothing = {slot: device.full(shape, 0.0, dtype) for slot, dtype in step.written.items()}
    final, _, unsent = device.loop(steps, one_step, (initial, first, nothing))
    streams.swap(unsent)
    streams.send(steps - 1)
    for slot, tile in final.items():
        device.write(job.tile(outputs[slot.array], 0, slot.gate), tile)
    device.await_sends(read_only=False)
