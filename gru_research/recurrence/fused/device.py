"""What the fused kernel asks of a Hopper GPU, beyond what every kernel asks."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from gru_research.recurrence.kernels.device import Device, Index, Ref, Tile

ROWS = 64  # Batch rows in a tile: the height of one tensor core product.


class Grid(NamedTuple):
    """`groups` independent groups of `peers` blocks, in clusters of `cluster`, with `counters` that start at zero."""

    groups: int
    peers: int
    cluster: int
    units: int
    counters: int


class HopperDevice(Device, Protocol):
    """The operations of one block, whose place in its cluster is `rank`.

    Plain reads and writes go through one path to memory, and `fetch`, `send` and `product` through another, the
    asynchronous proxy. Only `commit` and `fence` order the two.
    """

    rank: Index

    def fork(self, first: Callable[[], None], second: Callable[[], None]) -> None:
        """Runs the two at the same time, each in a warpgroup of its own."""

    def opaque(self, value: int) -> Index:
        """`value`, hidden from the optimiser, so that what is computed from it stays where it is written."""

    def when(self, condition: Any, body: Callable[[], None]) -> None:
        """Runs `body` if `condition` holds."""

    def spread(self, side: Tile, shape: tuple[int, int]) -> Tile:
        """One side of a `[width, POSITIONS]` tile, repeated along the other."""

    def commit(self) -> None:
        """Orders plain accesses to shared memory before later copies."""

    def fence(self) -> None:
        """Orders the plain writes to global memory that this block has acquired before later copies."""

    def fetch(self, source: Ref, destination: Ref, barrier: Ref) -> None:
        """Starts a copy from global to shared memory, which arrives at `barrier`."""

    def share(self, tile: Tile, destination: Ref, rank: int) -> None:
        """Starts a write of a float32 tile to the shared memory of another block of the cluster."""

    def await_shares(self, tiles: int) -> None:
        """Waits until so many shared tiles have come."""

    def arrive(self, barrier: Ref) -> None:
        """Arrives at a barrier, after this warpgroup's earlier reads and writes."""

    def await_barrier(self, barrier: Ref) -> None:
        """Waits for the barrier to open."""

    def send(self, source: Ref, destination: Ref) -> None:
        """Starts a copy from shared to global memory."""

    def await_sends(self, read_only: bool) -> None:
        """Waits until every `send` has finished, or has only read its source."""

    def signal(self, counter: Index) -> None:
        """Adds 1 to a counter, and releases this block's earlier writes."""

    def await_count(self, counter: Index, count: Index) -> None:
        """Waits until a counter reaches `count`, and acquires the writes that were released with it."""

    def accumulate(self, width: int, body: Callable[[Any], None]) -> Any:
        """The float32 `[ROWS, width]` sum of the products that `body(accumulator)` starts."""

    def product(self, accumulator: Any, left: Ref, right: Ref) -> None:
        """Starts adding `left @ right.T`."""

    def await_products(self, unfinished: int) -> None:
        """Waits, in the whole warpgroup, for all but the latest `unfinished` products."""
