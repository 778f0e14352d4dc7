"""How a pass is laid over a device, such that every block is resident at once."""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp

from gru_research.recurrence.fused.device import ROWS, Barriers, Buffer, Grid
from gru_research.recurrence.fused.passes import Pass

# bfloat16 values in the 128-byte swizzle in which tensor cores read their operands. Widths are padded to this.
LANE = 64
UNITS, TEAMS = (8, 16, 32), (1, 2, 4)
_WIDEST_PRODUCT, _WIDEST_CHUNK = 256, 128
_ALIGNMENT = 1024
# Tiles times units that a block can hold between steps. The compiler spills registers from about 300. On an H100 that
# cost a few percent at 400, and more than tripled the time of a step at 550.
_MOST_HELD = 420
# A cluster cannot span two of Hopper's processing clusters, of which there are at most this many. Each has
# its multiprocessors in pairs, so only a team of more than two can leave some unused.
_PROCESSING_CLUSTERS = 8


class Limits(NamedTuple):
    """A device's number of multiprocessors, and the shared memory that one block may have."""

    multiprocessors: int
    shared_bytes: int

    def resident(self, team: int) -> int:
        """Blocks that surely run at once, at one a multiprocessor, in clusters of `team`."""
        return self.multiprocessors - _PROCESSING_CLUSTERS * max(team - 2, 0)


class Size(NamedTuple):
    """`copies` independent layers, such as directions, with padded `rows` and `width`."""

    copies: int
    steps: int
    rows: int
    width: int


class Tiling(NamedTuple):
    """The choices that tuning makes.

    Attributes:
        units: Hidden units of one block.
        team: Blocks that split the inner axis of a product, so that each fetches only a part of the operand.
    """

    units: int
    team: int = 1


@dataclasses.dataclass(frozen=True)
class Plan:
    """A job is `ROWS` rows of one copy. A group of blocks does one job at a time, and fetches each operand in
    pieces that are `chunk` wide, through a ring of `slots` buffers."""

    step: Pass
    size: Size
    tiling: Tiling
    groups: int
    chunk: int
    slots: int

    @property
    def jobs(self) -> int:
        return self.size.copies * self.size.rows // ROWS

    @property
    def rounds(self) -> int:
        """Jobs that the busiest group does."""
        return math.ceil(self.jobs / self.groups)

    @property
    def overloaded(self) -> bool:
        """Whether a block holds far more values than it has registers."""
        return len({*self.step.carried, *self.step.program.inputs}) * self.tiling.units > _MOST_HELD

    @property
    def grid(self) -> Grid:
        units, team = self.tiling
        return Grid(self.groups, self.size.width // units, team, units, self.jobs)

    @property
    def scratch(self) -> dict[str, Buffer | Barriers]:
        """The shared memory of one block."""
        (units, team), step, products = self.tiling, self.step, self.step.program.products
        scratch: dict[str, Buffer | Barriers] = {"streams": Barriers(arrivals=max(len(step.streamed), 1))}
        for k, dtype in enumerate(step.streamed.values()):
            scratch[f"in{k}"] = Buffer((ROWS, units), dtype)
        for k, dtype in enumerate(step.written.values()):
            scratch[f"out{k}"] = Buffer((ROWS, units), dtype)
        if products:
            scratch["weights"] = Barriers(arrivals=len(products))
            scratch["ring"] = Buffer((self.slots, ROWS, self.chunk), jnp.bfloat16, 2 * LANE)
            scratch["chunks"] = Barriers(self.slots)
        for _, operands, results, name in products:
            shape = (team * len(results) * units, len(operands) * self.size.width // team)
            scratch[f"matrix_{name}"] = Buffer(shape, jnp.bfloat16, 2 * LANE)
        if team > 1:
            gates = [sum(len(product.results) for product in stage.products) for stage in step.program.stages]
            scratch["inbox"] = Buffer((team, max(gates), ROWS, units), jnp.float32, 4 * units)
        if step.program.meetings:
            scratch["published"] = scratch["signalled"] = Barriers()
        if step.attends:
            scratch["met"] = Barriers()
        return scratch

    @property
    def shared_bytes(self) -> int:
        """An upper bound: four more units of alignment hold the barriers, and attention's sums across warps."""
        buffers = (item for item in self.scratch.values() if isinstance(item, Buffer))
        sizes = (math.prod(shape) * jnp.dtype(dtype).itemsize for shape, dtype, _ in buffers)
        return 4 * _ALIGNMENT + sum(round_up(size, _ALIGNMENT) for size in sizes)


def round_up(size: int, multiple: int) -> int:
    """The least multiple of `multiple` that holds `size`."""
    return -(-size // multiple) * multiple


def fit(step: Pass, size: Size, tiling: Tiling, limits: Limits) -> Plan | None:
    """The plan with this tiling, or None if the device cannot hold one whole group."""
    (units, team), exchanges = tiling, step.program.products
    groups = min(size.copies * size.rows // ROWS, limits.resident(team) // (size.width // units))
    inner = [len(exchange.operands) * size.width for exchange in exchanges]
    if groups < 1 or (team > 1 and not exchanges) or any(length % (team * LANE) for length in inner):
        return None
    if any(team * len(exchange.results) * units > _WIDEST_PRODUCT for exchange in exchanges):
        return None
    for chunk in range(_WIDEST_CHUNK, 0, -LANE):
        if any(length % (team * chunk) for length in inner):
            continue
        operands = max(sum(len(each.operands) for each in stage.products) for stage in step.program.stages)
        chunks = operands * size.width // (team * chunk)
        # A slot is refilled while the next is multiplied, so a ring that wraps needs two.
        for slots in range(chunks, min(chunks, 2) - 1, -1):
            plan = Plan(step, size, tiling, groups, chunk, slots)
            if plan.shared_bytes <= limits.shared_bytes:
                return plan
    return None


def plans(step: Pass, size: Size, limits: Limits) -> list[Plan]:
    """Every plan that fits, with the best guess first."""

    def cost(plan: Plan) -> tuple[int, ...]:
        # As measured: the widest tiles spill registers. Attention wants many blocks, to share the rows. A team pays
        # where the operand is wider than the result, as in a backward pass, and a pair is never far from the best.
        # Past half of the multiprocessors, fewer and wider blocks fetch the operand fewer times.
        units, team = plan.tiling
        wide = any(len(exchange.operands) > len(exchange.results) for exchange in step.program.products)
        teams = (2, 4, 1) if wide else TEAMS
        crowded = 2 * plan.groups * plan.grid.peers > limits.multiprocessors
        return plan.rounds, plan.overloaded, units == UNITS[-1], units * step.attends, teams.index(team), crowded, units

    fitted = (fit(step, size, Tiling(units, team), limits) for units in UNITS for team in TEAMS)
    return sorted((plan for plan in fitted if plan), key=cost)


def borrowed(step: Pass, size: Size, limits: Limits, tuned: Tiling) -> Tiling:
    """A tiling that was tuned for another step with the same products, unless this one is too heavy for it."""
    plan, guess = choose(step, size, limits, tuned), choose(step, size, limits, None)
    return (guess if plan.overloaded and not guess.overloaded else plan).tiling


def choose(step: Pass, size: Size, limits: Limits, preferred: Tiling | None) -> Plan:
    """The plan with the preferred tiling if that fits, or else the best guess."""
    return (preferred and fit(step, size, preferred, limits)) or plans(step, size, limits)[0]
