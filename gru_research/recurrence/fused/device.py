"""What the kernel asks of a GPU. `mosaic` answers with Pallas, and the tests with a simulator."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

ROWS = 64  # Batch rows in a tile: the height of one tensor core product.
POSITIONS = 8  # Source positions in a tile of keys or values.

Tile = Any  # Values in registers: `[ROWS, units]`, or `[width, POSITIONS]` or one of its two sides.
Ref = Any  # Global or shared memory, or barriers; `ref.at[...]` is a part of it.
Index = Any  # An integer that is known only while the kernel runs.


class Buffer(NamedTuple):
    """Shared memory. `swizzle` is the width, in bytes, of the pattern in which it is stored; 0 is row-major."""

    shape: tuple[int, ...]
    dtype: DTypeLike
    swizzle: int = 0


class Barriers(NamedTuple):
    """`number` barriers, each of which opens once for every `arrivals` copies or calls of `arrive`."""

    number: int = 1
    arrivals: int = 1


class Grid(NamedTuple):
    """`groups` independent groups of `peers` blocks, in clusters of `team`, with `counters` that start at zero."""

    groups: int
    peers: int
    team: int
    units: int
    counters: int


class Device(Protocol):
    """The operations of one block.

    Plain reads and writes go through one path to memory, and `fetch`, `send` and `product` through another, the
    asynchronous proxy. Only `commit` and `fence` order the two.
    """

    lax: Any  # Elementwise functions, by their names in `jax.lax`.
    group: Index
    peer: Index
    member: Index  # The block's place in its team.

    def fork(self, first: Callable[[], None], second: Callable[[], None]) -> None:
        """Runs the two at the same time, each in a warpgroup of its own."""

    def span(self, start: Index, size: int) -> Any:
        """A slice for `ref.at`."""

    def opaque(self, value: int) -> Index:
        """`value`, hidden from the optimiser, so that what is computed from it stays where it is written."""

    def loop(self, count: Index, body: Callable[[Index, Any], Any], carry: Any) -> Any:
        """`carry = body(i, carry)` for each `i` below `count`."""

    def when(self, condition: Any, body: Callable[[], None]) -> None:
        """Runs `body` if `condition` holds."""

    def full(self, shape: tuple[int, ...], value: float, dtype: DTypeLike) -> Tile:
        """A constant tile."""

    def spread(self, side: Tile, shape: tuple[int, int]) -> Tile:
        """One side of a `[width, POSITIONS]` tile, repeated along the other."""

    def read(self, ref: Ref) -> Tile:
        """A plain read."""

    def write(self, ref: Ref, tile: Tile) -> None:
        """A plain write."""

    def commit(self) -> None:
        """Orders plain accesses to shared memory before later copies."""

    def fence(self) -> None:
        """Orders the plain writes to global memory that this block has acquired before later copies."""

    def fetch(self, source: Ref, destination: Ref, barrier: Ref) -> None:
        """Starts a copy from global to shared memory, which arrives at `barrier`."""

    def share(self, tile: Tile, destination: Ref, member: int) -> None:
        """Starts a write of a float32 tile to a teammate's shared memory."""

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


Body = Callable[[Device, Mapping[str, Ref], Mapping[str, Ref], Mapping[str, Ref]], None]


class Launcher(Protocol):
    """Runs `body(device, inputs, outputs, scratch)` on every block of a grid, and returns the outputs."""

    def __call__(
        self,
        body: Body,
        grid: Grid,
        inputs: Mapping[str, Array],
        outputs: Mapping[str, ShapeDtypeStruct],
        scratch: Mapping[str, Buffer | Barriers],
    ) -> dict[str, Array]: ...
