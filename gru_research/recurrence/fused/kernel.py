"""The persistent kernel. It runs any pass, forward or backward, over a whole sequence in one launch."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jax import Array

from gru_research.recurrence.fused import attention
from gru_research.recurrence.fused.barriers import GridBarriers, producer
from gru_research.recurrence.fused.device import ROWS, HopperDevice
from gru_research.recurrence.fused.plan import LANE, LaunchPlan, Limits, Tiling, choose_plan
from gru_research.recurrence.fused.streams import Streams
from gru_research.recurrence.fused.work import BlockItem
from gru_research.recurrence.kernels.device import Index, Launcher, Refs, Tile
from gru_research.recurrence.kernels.passes import KernelPass
from gru_research.recurrence.kernels.program import Tiles
from gru_research.recurrence.kernels.work import PaddedSize, round_up, tile_inputs, tile_outputs
from gru_research.recurrence.step import Loop


def padded_size(loops: Sequence[Loop]) -> PaddedSize:
    """The size at which the kernel runs these loops."""
    rows, width = loops[0].shape
    return PaddedSize(len(loops), loops[0].projected.shape[0], round_up(rows, ROWS), round_up(width, LANE))


class FusedKernel(NamedTuple):
    """A `Kernel` on a device with these limits, and the tilings to use where they fit."""

    launcher: Launcher
    limits: Limits
    forward: Tiling | None = None
    backward: Tiling | None = None

    def padded_size(self, loops: Sequence[Loop]) -> PaddedSize:
        return padded_size(loops)

    def launch(
        self, kernel_pass: KernelPass, size: PaddedSize, reverse: Sequence[bool], arrays: Mapping[str, Array]
    ) -> dict[str, Array]:
        plan = choose_plan(kernel_pass, size, self.limits, self.backward if kernel_pass.backward else self.forward)
        inputs = tile_inputs(kernel_pass, arrays, plan.tiling.units)
        # Blocks exchange operands through global memory, so even inference writes them.
        outputs = tile_outputs(kernel_pass, size, with_operands=True)
        for name in (f"matrix_{product.detail}" for product in kernel_pass.program.products):
            inputs[name] = _by_block(arrays[name], size.width, plan.tiling.units)
        if kernel_pass.attends:
            read, written = attention.arguments(plan, arrays)
            inputs, outputs = inputs | read, outputs | written
        return self.launcher(functools.partial(_block, plan, reverse), plan.grid, inputs, outputs, plan.scratch)


def _by_block(matrix: Array, width: int, units: int) -> Array:
    """A matrix of one head in the form that `Products` reads."""
    instances, _, inner, _ = matrix.shape
    apart = matrix.reshape(instances, inner, -1, width // units, units)
    return apart.transpose(0, 3, 2, 4, 1).reshape(instances, -1, inner)


def _block(
    plan: LaunchPlan, reverse: Sequence[bool], device: HopperDevice, inputs: Refs, outputs: Refs, scratch: Refs
) -> None:
    # Items beyond what is resident wait their turn in this loop, and never in the device's queue, where the
    # blocks that they share an item with would spin for them.
    def every_item(role: Callable[[BlockItem], None]) -> None:
        def one_round(turn: Index, _: None) -> None:
            number = turn * plan.groups + device.group
            item = functools.partial(BlockItem, device, plan, reverse, number, inputs, outputs, scratch)
            device.when(number < plan.items, lambda: role(item()))

        device.loop(plan.rounds, one_round, None)

    device.fork(lambda: every_item(lambda item: _Consumer(item).run()), lambda: every_item(producer))


class _Carry(NamedTuple):
    """What the consumer holds between steps.

    Attributes:
        carried: The states, or their gradients.
        prepared: The inputs of the coming step, with what could be computed from them alone.
        unsent: The results of the last step, which the coming one stores while it waits.
    """

    carried: Tiles
    prepared: Tiles
    unsent: Tiles


class _Consumer:
    """The warpgroup that computes."""

    def __init__(self, item: BlockItem) -> None:
        self.item, self.device, self.kernel_pass = item, item.device, item.plan.kernel_pass
        self.streams = Streams(item)
        self.streams.request(0)
        self.fixed = item.read_once(self.kernel_pass.fixed)
        self.initial = item.read_once(self.kernel_pass.carried)
        self.barriers = GridBarriers(item)

    def run(self) -> None:
        """Does the whole work item."""
        item, device, steps = self.item, self.device, self.item.size.steps
        first = self._swap({})
        self.streams.request(1)
        nothing = {name: device.full(item.shape, 0.0, dtype) for name, dtype in self.kernel_pass.written.items()}
        last = device.loop(steps, self._step, _Carry(self.initial, first, nothing))
        self.streams.swap(last.unsent)
        self.streams.send(steps - 1)
        item.write(last.carried, 0)
        device.await_sends(read_only=False)

    def _swap(self, unsent: Tiles) -> Tiles:
        """Buffers a step's results, and prepares the inputs that have arrived."""
        arrived = self.streams.swap(unsent)
        return self.kernel_pass.run_ahead(self.device, self.item.shape, self.fixed, arrived)

    def _serve_other_steps(self, i: Index, carry: _Carry) -> Tiles:
        """Stores the results of the step before `i`, requests the inputs of `i + 2`, and prepares those of `i + 1`."""
        device = self.device

        def swap(*_: object) -> Tiles:
            return device.lax.optimization_barrier(self._swap(carry.unsent))

        # In a loop of one turn, or the compilers would move the work ahead down past the wait that it should fill.
        one = device.lax.min(i + device.opaque(1), 1)
        following = device.loop(one, swap, carry.prepared)
        self.barriers.await_signal()
        self.streams.request(i + 2)
        device.when(i > 0, lambda: self.streams.send(i - 1))
        return following

    def _step(self, i: Index, carry: _Carry) -> _Carry:
        program = self.kernel_pass.program
        following: Tiles = {} if program.barriers else self._serve_other_steps(i, carry)

        def collect(index: int) -> dict[str, list[Tile]]:
            # The wait at the first barrier is filled with all that serves other steps.
            if index == 0:
                following.update(self._serve_other_steps(i, carry))
            return self.barriers.collect(i, index)

        tiles = self.fixed | carry.carried | carry.prepared
        results = program.run(self.device, self.item.shape, tiles, functools.partial(self.barriers.publish, i), collect)
        carried, written = self.kernel_pass.split(results)
        return _Carry(carried, following, written)
