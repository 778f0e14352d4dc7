"""What the local kernel asks of a GPU, beyond what every kernel asks. Ampere has all of it."""

from typing import NamedTuple, Protocol

from gru_research.recurrence.kernels.device import Device, Index, Ref, Tile

# A tile is one product of the tensor cores, 16 rows by 8 units, for each of the four warps of a warpgroup.
ROWS, UNITS = 16, 32


class Grid(NamedTuple):
    """For each of the work `items`, so many `blocks` of so many `warpgroups`."""

    items: int
    blocks: int
    warpgroups: int


class AmpereDevice(Device, Protocol):
    """The operations of one warpgroup, which is number `warpgroup` of the `block` of its work item."""

    block: Index
    warpgroup: Index

    def synchronise(self) -> None:
        """Waits for the whole block, whose earlier reads and writes of shared memory have then been done."""

    def prefetch(self, ref: Ref) -> None:
        """Starts to bring a tile of global memory into the L2 cache."""

    def read_operand(self, ref: Ref) -> Tile:
        """A `[ROWS, UNITS]` tile in shared memory, as the left side of a product."""

    def read_weights(self, ref: Ref) -> Tile:
        """The transpose of `[UNITS, UNITS]` weights in global memory, as the right side of a product."""

    def multiply_add(self, total: Tile, operand: Tile, weights: Tile) -> Tile:
        """`total + operand @ weights`, in float32."""
