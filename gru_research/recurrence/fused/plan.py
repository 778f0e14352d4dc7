"""How a pass is laid over a device, such that every block is resident at once."""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp

from gru_research.recurrence.fused.device import ROWS, Grid
from gru_research.recurrence.kernels.device import Mbarriers, SharedBuffer
from gru_research.recurrence.kernels.passes import KernelPass
from gru_research.recurrence.kernels.work import PaddedSize, round_up

# bfloat16 values in the 128-byte swizzle in which tensor cores read their operands. Widths are padded to this.
LANE = 64
UNITS, CLUSTERS = (8, 16, 32), (1, 2, 4)
_WIDEST_PRODUCT, _WIDEST_CHUNK = 256, 128
_ALIGNMENT = 1024
# Tiles times units that a block can hold between steps. The compiler spills registers from about 300. On an H100 that
# cost a few percent at 400, and more than tripled the time of a step at 550.
_MOST_HELD = 420
# A cluster cannot span two of Hopper's GPCs (graphics processing clusters), of which there are at most this many.
# Each has its multiprocessors in pairs, so only a cluster of more than two can leave some unused.
_GPCS = 8


class Limits(NamedTuple):
    """A device's number of multiprocessors, and the shared memory that one block may have."""

    multiprocessors: int
    shared_bytes: int

    def resident(self, cluster: int) -> int:
        """Blocks that surely run at once, at one a multiprocessor, in clusters of `cluster`."""
        return self.multiprocessors - _GPCS * max(cluster - 2, 0)


class Tiling(NamedTuple):
    """The choices that tuning makes.

    Attributes:
        units: Hidden units of one block.
        cluster: Blocks that split the inner axis of a product, so that each fetches only a part of the operand.
    """

    units: int
    cluster: int = 1


@dataclasses.dataclass(frozen=True)
class LaunchPlan:
    """A work item is `ROWS` rows of one instance. A group of blocks does one item at a time, and fetches each
    operand in pieces that are `chunk` wide, through a ring of `slots` buffers."""

    kernel_pass: KernelPass
    size: PaddedSize
    tiling: Tiling
    groups: int
    chunk: int
    slots: int

    @property
    def items(self) -> int:
        return self.size.instances * self.size.rows // ROWS

    @property
    def rounds(self) -> int:
        """Items that the busiest group does."""
        return math.ceil(self.items / self.groups)

    @property
    def overloaded(self) -> bool:
        """Whether a block holds far more values than it has registers."""
        return len({*self.kernel_pass.carried, *self.kernel_pass.program.inputs}) * self.tiling.units > _MOST_HELD

    @property
    def grid(self) -> Grid:
        units, cluster = self.tiling
        return Grid(self.groups, self.size.width // units, cluster, units, self.items)

    @property
    def scratch(self) -> dict[str, SharedBuffer | Mbarriers]:
        """The shared memory of one block."""
        (units, cluster), kernel_pass, products = self.tiling, self.kernel_pass, self.kernel_pass.program.products
        scratch: dict[str, SharedBuffer | Mbarriers] = {
            "streams": Mbarriers(arrivals=max(len(kernel_pass.streamed), 1))
        }
        for k, dtype in enumerate(kernel_pass.streamed.values()):
            scratch[f"in{k}"] = SharedBuffer((ROWS, units), dtype)
        for k, dtype in enumerate(kernel_pass.written.values()):
            scratch[f"out{k}"] = SharedBuffer((ROWS, units), dtype)
        if products:
            scratch["weights"] = Mbarriers(arrivals=len(products))
            scratch["ring"] = SharedBuffer((self.slots, ROWS, self.chunk), jnp.bfloat16, 2 * LANE)
            scratch["chunks"] = Mbarriers(self.slots)
        for _, operands, results, name in products:
            shape = (cluster * len(results) * units, len(operands) * self.size.width // cluster)
            scratch[f"matrix_{name}"] = SharedBuffer(shape, jnp.bfloat16, 2 * LANE)
        if cluster > 1:
            gates = [sum(len(product.results) for product in stage.products) for stage in kernel_pass.program.stages]
            scratch["inbox"] = SharedBuffer((cluster, max(gates), ROWS, units), jnp.float32, 4 * units)
        if kernel_pass.program.barriers:
            scratch["published"] = scratch["signalled"] = Mbarriers()
        if kernel_pass.attends:
            scratch["passed"] = Mbarriers()
        return scratch

    @property
    def shared_bytes(self) -> int:
        """An upper bound: four more units of alignment hold the barriers, and attention's sums across warps."""
        buffers = (item for item in self.scratch.values() if isinstance(item, SharedBuffer))
        sizes = (math.prod(shape) * jnp.dtype(dtype).itemsize for shape, dtype, _ in buffers)
        return 4 * _ALIGNMENT + sum(round_up(size, _ALIGNMENT) for size in sizes)


def fit(kernel_pass: KernelPass, size: PaddedSize, tiling: Tiling, limits: Limits) -> LaunchPlan | None:
    """The plan with this tiling, or None if the device cannot hold one whole group."""
    (units, cluster), exchanges = tiling, kernel_pass.program.products
    groups = min(size.instances * size.rows // ROWS, limits.resident(cluster) // (size.width // units))
    inner = [len(exchange.operands) * size.width for exchange in exchanges]
    if groups < 1 or (cluster > 1 and not exchanges) or any(length % (cluster * LANE) for length in inner):
        return None
    if any(cluster * len(exchange.results) * units > _WIDEST_PRODUCT for exchange in exchanges):
        return None
    for chunk in range(_WIDEST_CHUNK, 0, -LANE):
        if any(length % (cluster * chunk) for length in inner):
            continue
        operands = max(sum(len(each.operands) for each in stage.products) for stage in kernel_pass.program.stages)
        chunks = operands * size.width // (cluster * chunk)
        # A slot is refilled while the next is multiplied, so a ring that wraps needs two.
        for slots in range(chunks, min(chunks, 2) - 1, -1):
            plan = LaunchPlan(kernel_pass, size, tiling, groups, chunk, slots)
            if plan.shared_bytes <= limits.shared_bytes:
                return plan
    return None


def plans(kernel_pass: KernelPass, size: PaddedSize, limits: Limits) -> list[LaunchPlan]:
    """Every plan that fits, with the best guess first."""

    def cost(plan: LaunchPlan) -> tuple[int, ...]:
        # As measured: the widest tiles spill registers. Attention wants many blocks, to share the rows. A cluster pays
        # where the operand is wider than the result, as in a backward pass, and a pair is never far from the best.
        # Past half of the multiprocessors, fewer and wider blocks fetch the operand fewer times.
        units, cluster = plan.tiling
        wide = any(len(exchange.operands) > len(exchange.results) for exchange in kernel_pass.program.products)
        clusters = (2, 4, 1) if wide else CLUSTERS
        crowded = 2 * plan.groups * plan.grid.peers > limits.multiprocessors
        spills = plan.overloaded, units == UNITS[-1]
        return plan.rounds, *spills, units * kernel_pass.attends, clusters.index(cluster), crowded, units

    fitted = (fit(kernel_pass, size, Tiling(units, cluster), limits) for units in UNITS for cluster in CLUSTERS)
    return sorted((plan for plan in fitted if plan), key=cost)


def borrowed(kernel_pass: KernelPass, size: PaddedSize, limits: Limits, tuned: Tiling) -> Tiling:
    """A tiling that was tuned for another step with the same products, unless this one is too heavy for it."""
    plan, guess = choose_plan(kernel_pass, size, limits, tuned), choose_plan(kernel_pass, size, limits, None)
    return (guess if plan.overloaded and not guess.overloaded else plan).tiling


def choose_plan(kernel_pass: KernelPass, size: PaddedSize, limits: Limits, preferred: Tiling | None) -> LaunchPlan:
    """The plan with the preferred tiling if that fits, or else the best guess."""
    return (preferred and fit(kernel_pass, size, preferred, limits)) or plans(kernel_pass, size, limits)[0]
