"""The arrays of a launch, which are all `[instances, steps, rows, gates * width]`, and one warpgroup's part of them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

from gru_research.recurrence.kernels.device import Device, Index, Ref, Refs, Tile
from gru_research.recurrence.kernels.passes import KernelPass
from gru_research.recurrence.kernels.program import TileName, Tiles


class PaddedSize(NamedTuple):
    """`instances` independent layers, such as directions. No product mixes the `heads` that share the `width`."""

    instances: int
    steps: int
    rows: int
    width: int
    heads: int = 1

    @property
    def head_width(self) -> int:
        return self.width // self.heads


def round_up(size: int, multiple: int) -> int:
    """The least multiple of `multiple` that holds `size`."""
    return -(-size // multiple) * multiple


def tile_inputs(kernel_pass: KernelPass, arrays: Mapping[str, Array], units: int) -> dict[str, Array]:
    """The arrays that a pass reads as tiles. One that has a single column, such as a mask, becomes one tile wide."""
    names = [tile.array for tile in (*kernel_pass.carried, *kernel_pass.fixed, *kernel_pass.streamed)]
    inputs = {name: arrays[name] for name in (*names, "valid") if name in arrays}
    return {name: jnp.repeat(x, units, axis=-1) if x.shape[-1] == 1 else x for name, x in inputs.items()}


def tile_outputs(kernel_pass: KernelPass, size: PaddedSize, with_operands: bool) -> dict[str, ShapeDtypeStruct]:
    """The last value of what is carried, all that is written, and perhaps the operands of the products."""

    def array(steps: int, gates: int, dtype: DTypeLike) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((size.instances, steps, size.rows, gates * size.width), dtype)

    # An array's last gate comes last, and sets its width.
    outputs = {name: array(1, gate + 1, jnp.float32) for name, gate in kernel_pass.carried}
    outputs |= {name: array(size.steps, gate + 1, dtype) for (name, gate), dtype in kernel_pass.written.items()}
    for product in kernel_pass.program.products if with_operands else ():
        outputs[product.detail] = array(size.steps, len(product.operands), jnp.bfloat16)
    return outputs


class WorkItem:
    """One tile of rows of one instance, through all steps, as one warpgroup sees it.

    Args:
        device: The warpgroup.
        size: That of the launch.
        shape: The rows and units of a tile.
        reverse: One or two flags, from which the instances take their direction in turn.
        number: Which item this is.
        inputs: The arrays that the launch reads.
        outputs: Those that it writes.
    """

    def __init__(
        self,
        device: Device,
        size: PaddedSize,
        shape: tuple[int, int],
        reverse: Sequence[bool],
        number: Index,
        inputs: Refs,
        outputs: Refs,
    ) -> None:
        self.device, self.size, self.shape, self.number = device, size, shape, number
        self.inputs, self.outputs = inputs, outputs
        items_of_instance = size.rows // shape[0]
        self.instance = device.lax.div(number, items_of_instance)
        self.first_row = device.lax.rem(number, items_of_instance) * shape[0]
        self.rows = device.span(self.first_row, shape[0])
        self._reversed = int(reverse[0]) + (reverse[-1] - reverse[0]) * device.lax.rem(self.instance, len(reverse))

    def time(self, i: Index) -> Index:
        """The place of the `i`th step in the sequence."""
        return i + self._reversed * (self.size.steps - 1 - 2 * i)

    def time_ahead(self, i: Index) -> Index:
        """`time`, for reading ahead. Past the end it repeats the last step, so that no step is special."""
        return self.time(self.device.lax.min(i, self.size.steps - 1))

    def tile(self, array: Ref, time: Index, gate: int = 0) -> Ref:
        """This warpgroup's rows and units. An array only one tile wide, such as a mask, serves all."""
        units = self.shape[1]
        start = 0 if array.shape[-1] == units else gate * self.size.width + self.device.peer * units
        return array.at[self.instance, time, self.rows, self.device.span(start, units)]

    def read_once(self, names: Sequence[TileName]) -> Tiles:
        """Tiles that do not change with time. One that the launch was not given is zero."""

        def read(name: TileName) -> Tile:
            if name.array in self.inputs:
                return self.device.read(self.tile(self.inputs[name.array], 0, name.gate))
            return self.device.full(self.shape, 0.0, jnp.float32)

        return {name: read(name) for name in names}

    def write(self, tiles: Tiles, time: Index) -> None:
        """Writes tiles to the outputs of their names."""
        for name, tile in tiles.items():
            self.device.write(self.tile(self.outputs[name.array], time, name.gate), tile)

    def read_valid(self) -> Tile | None:
        """Where this warpgroup's tiles hold no padding, or None if the launch has none."""
        return self.device.read(self.tile(self.inputs["valid"], 0)) != 0 if "valid" in self.inputs else None

    def without_padding(self, operand: Tile, valid: Tile | None) -> Tile:
        """Padding can compute NaN, as in x / h, and a zero weight would not stop that. Only an operand spreads it."""
        if valid is None:
            return operand
        return self.device.lax.select_n(valid, self.device.full(operand.shape, 0.0, operand.dtype), operand)
