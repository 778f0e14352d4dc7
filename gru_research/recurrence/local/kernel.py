"""The local kernel. It runs any pass, forward or backward, over a whole sequence in one launch."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from gru_research.recurrence.kernels.device import Index, Launcher, Ref, Refs, SharedBuffer, Tile
from gru_research.recurrence.kernels.passes import KernelPass
from gru_research.recurrence.kernels.program import Instruction, TileName, Tiles
from gru_research.recurrence.kernels.work import PaddedSize, WorkItem, round_up, tile_inputs, tile_outputs
from gru_research.recurrence.local.device import ROWS, UNITS, AmpereDevice, Grid
from gru_research.recurrence.step import Loop

# A head's weights stay in the registers of one multiprocessor, of which an LSTM of this width fills half.
WIDEST_HEAD = 128
# The bytes of one row of a tile. Stored in that pattern, eight rows lie in different banks of shared memory.
_SWIZZLE = 2 * UNITS
_PREFETCH_STEPS = 4


def padded_size(loops: Sequence[Loop]) -> PaddedSize:
    """The size at which the kernel runs these loops: with the least padding, and then in the most heads."""
    (rows, width), steps = loops[0].shape, loops[0].projected.shape[0]

    def own_heads(matrix: Array) -> int:
        # A head of a wider operand or result lies across other units than the same head of the state.
        is_square = matrix.ndim == 4 and all(matrix.shape[1] * side == width for side in matrix.shape[2:])
        return matrix.shape[1] if is_square else 1

    most = math.gcd(*map(own_heads, loops[0].recurrent.values())) or 1
    sizes = [
        PaddedSize(len(loops), steps, round_up(rows, ROWS), heads * round_up(width // heads, UNITS), heads)
        for heads in range(1, most + 1)
        if most % heads == 0
    ]
    return min(sizes, key=lambda size: (size.head_width > WIDEST_HEAD, size.width, -size.heads))


def grid_of(kernel_pass: KernelPass, size: PaddedSize) -> Grid:
    """A block has a warpgroup for each tile of a head. With no product, every tile is a block of its own."""
    warpgroups = size.head_width // UNITS if kernel_pass.program.products else 1
    return Grid(size.instances * size.rows // ROWS, size.width // (warpgroups * UNITS), warpgroups)


def scratch_of(kernel_pass: KernelPass, grid: Grid) -> dict[str, SharedBuffer]:
    """Each product's operand, twice: a warpgroup may write that of one step while another still reads the last."""
    return {
        product.detail: SharedBuffer((2, len(product.operands), grid.warpgroups, ROWS, UNITS), jnp.bfloat16, _SWIZZLE)
        for product in kernel_pass.program.products
    }


class LocalKernel(NamedTuple):
    """A `Kernel`."""

    launcher: Launcher

    def padded_size(self, loops: Sequence[Loop]) -> PaddedSize:
        return padded_size(loops)

    def launch(
        self, kernel_pass: KernelPass, size: PaddedSize, reverse: Sequence[bool], arrays: Mapping[str, Array]
    ) -> dict[str, Array]:
        inputs = tile_inputs(kernel_pass, arrays, UNITS)
        outputs = tile_outputs(kernel_pass, size, with_operands=kernel_pass.kind != "inference")
        for name in (f"matrix_{product.detail}" for product in kernel_pass.program.products):
            # A register of weights holds neighbours along the inner axis.
            inputs[name] = arrays[name].swapaxes(-1, -2)
        grid = grid_of(kernel_pass, size)
        body = functools.partial(_warpgroup, kernel_pass, size, reverse)
        return self.launcher(body, grid, inputs, outputs, scratch_of(kernel_pass, grid))


def _warpgroup(
    kernel_pass: KernelPass,
    size: PaddedSize,
    reverse: Sequence[bool],
    device: AmpereDevice,
    inputs: Refs,
    outputs: Refs,
    scratch: Refs,
) -> None:
    item = WorkItem(device, size, (ROWS, UNITS), reverse, device.group, inputs, outputs)
    products, fixed = _Products(device, item, kernel_pass, scratch), item.read_once(kernel_pass.fixed)

    def streams(i: Index) -> dict[TileName, Ref]:
        time = item.time_ahead(i)
        return {name: item.tile(inputs[name.array], time, name.gate) for name in kernel_pass.streamed}

    def read(i: Index) -> Tiles:
        return {name: device.read(ref) for name, ref in streams(i).items()}

    def one_step(i: Index, carry: tuple[Tiles, Tiles]) -> tuple[Tiles, Tiles]:
        carried, streamed = carry
        # The next step's inputs arrive while this one is computed. The compiler gives them only about half of it,
        # which is enough from the cache, and not from memory.
        following = read(i + 1)
        for ref in streams(i + _PREFETCH_STEPS).values():
            device.prefetch(ref)
        tiles = fixed | carried | kernel_pass.run_ahead(device, item.shape, fixed, streamed)
        publish, collect = functools.partial(products.publish, i), functools.partial(products.collect, i)
        carried, written = kernel_pass.split(kernel_pass.program.run(device, item.shape, tiles, publish, collect))
        item.write(written, item.time(i))
        return carried, following

    final, _ = device.loop(size.steps, one_step, (item.read_once(kernel_pass.carried), read(0)))
    item.write(final, 0)


class _Products:
    """Products within a block. Each warpgroup keeps the weights of its own units in registers for the whole item."""

    def __init__(self, device: AmpereDevice, item: WorkItem, kernel_pass: KernelPass, scratch: Refs) -> None:
        self.device, self.item, self.stages, self.scratch = device, item, kernel_pass.program.stages, scratch
        self.tiles_of_head = range(item.size.head_width // UNITS)
        self.valid = item.read_valid()
        self.weights = {
            (product.detail, result, gate): self._read_weights(product.detail, result, gate)
            for product in kernel_pass.program.products
            for result in range(len(product.results))
            for gate in range(len(product.operands))
        }

    def _read_weights(self, name: str, result: int, gate: int) -> list[Tile]:
        """What leads from each tile of one gate of the operand to this warpgroup's units of one gate of the result."""
        device, width = self.device, self.item.size.head_width
        matrix = self.item.inputs[f"matrix_{name}"].at[self.item.instance, device.block]
        units = device.span(result * width + device.warpgroup * UNITS, UNITS)
        inner = [device.span(gate * width + k * UNITS, UNITS) for k in self.tiles_of_head]
        return [device.read_weights(matrix.at[units, part]) for part in inner]

    def publish(self, i: Index, operands: Mapping[str, list[Tile]]) -> None:
        """Gives the block this warpgroup's units of the operands at step `i`, and saves them for the gradient."""
        device, item = self.device, self.item
        for name, tiles in operands.items():
            for gate, tile in enumerate(tiles):
                operand = item.without_padding(tile, self.valid).astype(jnp.bfloat16)
                device.write(self.scratch[name].at[device.lax.rem(i, 2), gate, device.warpgroup], operand)
                if name in item.outputs:
                    item.write({TileName(name, gate): operand}, item.time(i))

    def collect(self, i: Index, index: int) -> dict[str, list[Tile]]:
        """This warpgroup's units of each gate of the products of a stage."""
        self.device.synchronise()
        return {product.detail: self._multiply(i, product) for product in self.stages[index].products}

    def _multiply(self, i: Index, product: Instruction) -> list[Tile]:
        device, name = self.device, product.detail
        shared = self.scratch[name].at[device.lax.rem(i, 2)]
        # Each gate of the operand has sums of its own, since a product must wait for the last one into the same sum.
        terms: list[list[Tile]] = [[] for _ in product.results]
        for gate in range(len(product.operands)):
            operand = [device.read_operand(shared.at[gate, k]) for k in self.tiles_of_head]
            for result, found in enumerate(terms):
                total = device.full(self.item.shape, 0.0, jnp.float32)
                for tile, weights in zip(operand, self.weights[name, result, gate], strict=True):
                    total = device.multiply_add(total, tile, weights)
                found.append(total)
        return [functools.reduce(operator.add, found) for found in terms]
