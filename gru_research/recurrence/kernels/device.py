"""What every kernel asks of a GPU. `mosaic` answers with Pallas, and the tests with a simulator."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

Tile = Any  # Values in registers, such as one gate of a warpgroup's rows and units.
Ref = Any  # Global or shared memory, or barriers; `ref.at[...]` is a part of it.
Index = Any  # An integer that is known only while the kernel runs.
Refs = Mapping[str, Ref]


class SharedBuffer(NamedTuple):
    """Shared memory. `swizzle` is the width, in bytes, of the pattern in which it is stored; 0 is row-major."""

    shape: tuple[int, ...]
    dtype: DTypeLike
    swizzle: int = 0


class Mbarriers(NamedTuple):
    """`number` barriers in shared memory, each of which opens once for every `arrivals` copies or calls of `arrive`."""

    number: int = 1
    arrivals: int = 1


Scratch = Mapping[str, SharedBuffer | Mbarriers]


class Device(Protocol):
    """The operations of one warpgroup.

    Attributes:
        lax: Elementwise functions, by their names in `jax.lax`.
        group: Its group, which does one work item at a time.
        peer: Its place in that group, which says which units it owns.
    """

    lax: Any
    group: Index
    peer: Index

    def span(self, start: Index, size: int) -> Any:
        """A slice for `ref.at`."""

    def loop(self, count: Index, body: Callable[[Index, Any], Any], carry: Any) -> Any:
        """`carry = body(i, carry)` for each `i` below `count`."""

    def full(self, shape: tuple[int, ...], value: float, dtype: DTypeLike) -> Tile:
        """A constant tile."""

    def read(self, ref: Ref) -> Tile:
        """A plain read."""

    def write(self, ref: Ref, tile: Tile) -> None:
        """A plain write."""


# Takes a device, inputs, outputs and scratch. The `repr` of its bound arguments says all that it depends on.
Body = functools.partial


class Launcher(Protocol):
    """Runs `body(device, inputs, outputs, scratch)` on every warpgroup of a grid, and returns the outputs."""

    def __call__(
        self,
        body: Body,
        grid: Any,
        inputs: Mapping[str, Array],
        outputs: Mapping[str, ShapeDtypeStruct],
        scratch: Scratch,
    ) -> dict[str, Array]: ...
