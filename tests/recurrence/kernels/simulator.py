"""A `Launcher` that runs a kernel's own body on NumPy arrays, and is as unkind as a GPU is allowed to be.

Warpgroups take turns in a random order, and each runs on until it must wait. Memory starts as NaN. A fetch reads its
source at once, and leaves NaN in its destination until the barrier is awaited. A send or a product reads shared
memory only when it is awaited. Other blocks see a plain write only after a signal, and may fetch it only after a fence.
"""

import collections
import dataclasses
import itertools
import operator
import random
import threading
import types

import jax
import numpy as np
import scipy.special

from gru_research.recurrence.fused.device import ROWS
from gru_research.recurrence.fused.plan import Limits
from gru_research.recurrence.kernels.device import SharedBuffer

LAX = types.SimpleNamespace(
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "eq", "ne", "ge", "gt", "le", "lt")},
    **{name: getattr(np, name) for name in ("abs", "cos", "sin", "exp", "exp2", "log", "sign", "sqrt", "tanh")},
    **{name: getattr(np, name) for name in ("bitwise_and", "bitwise_or", "bitwise_not")},
    div=lambda x, y: x // y if isinstance(x, int) else x / y,
    rem=operator.mod,
    optimization_barrier=lambda x: x,
    max=np.maximum,
    min=np.minimum,
    erf=scipy.special.erf,
    rsqrt=lambda x: 1 / np.sqrt(x),
    select_n=lambda which, no, yes: np.where(which, yes, no),
)


class Fault(Exception):
    """The kernel did something that on a GPU could hang, or race."""


def require(condition, message):
    if not condition:
        raise Fault(message)


class Ref:
    """A part of a named array, which remembers the indices that led to it."""

    def __init__(self, name, array, path=()):
        self.name, self.array, self.path, self.shape, self.at = name, array, path, array.shape, self

    dtype = property(lambda self: self.array.dtype)

    def __getitem__(self, index):
        index = index if isinstance(index, tuple) else (index,)
        for part, size in zip(index, self.shape, strict=False):
            start, stop = (part.start or 0, part.stop or size) if isinstance(part, slice) else (part, part + 1)
            require(0 <= start < stop <= size, f"{self.name}{self.shape} is indexed out of bounds, at {index}")
        return Ref(self.name, self.array[(*index, ...)], (*self.path, index))


def _allocate(scratch):
    def memory(item):
        return np.full(item.shape, np.nan, item.dtype) if isinstance(item, SharedBuffer) else np.arange(item.number)

    return {name: Ref(name, memory(item)) for name, item in scratch.items()}


class Device:
    lax = LAX

    def span(self, start, size):
        return slice(start, start + size)

    def loop(self, count, body, carry):
        for i in range(count):
            carry = body(i, carry)
        return carry

    def full(self, shape, value, dtype):
        return np.full(shape, value, dtype)


class Block(Device):
    """A block of the fused kernel, which is a `HopperDevice`."""

    def __init__(self, machine, group, peer):
        self.machine, self.group, self.peer, self.rank = machine, group, peer, peer % machine.grid.cluster
        self.scratch = _allocate(machine.scratch)
        self.arrivals = collections.defaultdict(list)
        self.sends, self.products, self.unreleased, self.shares = [], [], [], []
        self.uncommitted, self.needs_fence = set(), False
        self.running = 2

    def fork(self, first, second):
        (first, second)[self.machine.current.role]()

    def opaque(self, value):
        return value

    def when(self, condition, body):
        if condition:
            body()

    def spread(self, side, shape):
        return np.broadcast_to(side[:, None] if len(side) == shape[0] else side, shape)

    def read(self, ref):
        if ref.name in self.scratch:
            self.uncommitted.add(ref.name)
        return ref.array.copy()

    def write(self, ref, tile):
        require((ref.shape, ref.array.dtype) == (tile.shape, tile.dtype), f"a write to {ref.name} does not match it")
        if ref.name in self.scratch:
            self.uncommitted.add(ref.name)
            ref.array[...] = tile
        else:
            self.unreleased.append((ref, tile))

    def commit(self):
        self.uncommitted.clear()

    def fence(self):
        self.needs_fence = False

    def fetch(self, source, destination, barrier):
        require(not self.needs_fence or source.name not in self.machine.outputs, "a fetch follows a wait with no fence")
        require(destination.name not in self.uncommitted, f"{destination.name} is overwritten with no commit")
        self.arrive(barrier, _start_copy(source.array, destination))

    def share(self, tile, destination, rank):
        other = self.machine.blocks[self.group, self.peer - self.rank + rank]
        require(other.running, "a block writes to a cluster peer that has finished")
        remote = other.scratch[destination.name]
        for index in destination.path:
            remote = remote[index]
        other.shares.append(_start_copy(tile, remote))

    def await_shares(self, tiles):
        self.machine.wait(lambda: len(self.shares) == tiles)
        _land(self.shares)

    def arrive(self, barrier, copy=None):
        arrivals = self.arrivals[barrier.name, barrier.array.item()]
        arrivals.append(copy)
        require(len(arrivals) <= self.machine.scratch[barrier.name].arrivals, f"{barrier.name} opens twice unawaited")

    def await_barrier(self, barrier):
        arrivals = self.arrivals[barrier.name, barrier.array.item()]
        self.machine.wait(lambda: len(arrivals) == self.machine.scratch[barrier.name].arrivals)
        _land(arrivals)

    def send(self, source, destination):
        require(source.name not in self.uncommitted, f"{source.name} is sent with no commit")
        require((source.shape, source.array.dtype) == (destination.shape, destination.array.dtype), "a send mismatches")
        self.sends.append((destination, source.array))

    def await_sends(self, read_only):
        _land(self.sends)

    def signal(self, counter):
        _land(self.unreleased)
        self.machine.counters[counter] += 1

    def await_count(self, counter, count):
        self.machine.wait(lambda: self.machine.counters[counter] >= count)
        self.needs_fence = True

    def accumulate(self, width, body):
        accumulator = np.zeros((ROWS, width), np.float32)
        body(accumulator)
        self.await_products(0)
        return accumulator

    def product(self, accumulator, left, right):
        self.products.append((accumulator, left.array, right.array))

    def await_products(self, unfinished):
        while len(self.products) > unfinished:
            accumulator, left, right = self.products.pop(0)
            accumulator += left.astype(np.float32) @ right.astype(np.float32).T

    def finish(self):
        self.running -= 1
        if not self.running:
            require(not any([self.sends, self.shares, *self.arrivals.values()]), "a block ends with copies under way")
            _land(self.unreleased)


def _start_copy(values, destination):
    require((values.shape, values.dtype) == (destination.shape, destination.dtype), "a copy does not match")
    copy = (destination, values.copy())
    destination.array[...] = np.nan
    return copy


def _land(writes):
    for ref, values in filter(None, writes):
        ref.array[...] = values
    writes.clear()


class LocalWarpgroup(Device):
    """An `AmpereDevice`. `counts` has the number of barriers that each warpgroup of its block has reached."""

    def __init__(self, machine, group, block, warpgroup, scratch, counts):
        self.machine, self.group, self.block, self.warpgroup = machine, group, block, warpgroup
        self.peer, self.scratch, self.counts = block * len(counts) + warpgroup, scratch, counts

    def read(self, ref):
        return ref.array.copy()

    def write(self, ref, tile):
        require((ref.shape, ref.dtype) == (tile.shape, tile.dtype), f"a write to {ref.name} does not match it")
        ref.array[...] = tile

    def prefetch(self, ref):
        """Making the `Ref` has checked its bounds."""

    def synchronise(self):
        self.counts[self.warpgroup] += 1
        self.machine.wait(lambda: min(self.counts) >= self.counts[self.warpgroup])

    def read_operand(self, ref):
        return ref.array.astype(np.float32)

    def read_weights(self, ref):
        return ref.array.T.astype(np.float32)

    def multiply_add(self, total, operand, weights):
        return total + operand @ weights

    def finish(self):
        pass


class Warpgroup:
    def __init__(self, block, role):
        self.block, self.role = block, role
        self.turn, self.ready, self.finished = threading.Semaphore(0), lambda: True, False


class Machine:
    """One launch. A warpgroup is a thread, and only one runs at a time."""

    def __init__(self, grid, scratch, outputs):
        self.grid, self.scratch, self.outputs = grid, scratch, outputs
        self.yielded, self.errors, self.current = threading.Semaphore(0), [], None

    def wait(self, ready):
        if not ready():
            waiting, self.current.ready = self.current, ready
            self.yielded.release()
            waiting.turn.acquire()
            require(not self.errors, "stopped")

    def run(self, body, warpgroups):
        def main(warpgroup):
            warpgroup.turn.acquire()
            try:
                require(not self.errors, "stopped")
                with np.errstate(all="ignore"):
                    body(warpgroup.block)
                warpgroup.block.finish()
            except Exception as error:  # Raised again below, in the caller's thread.
                self.errors.append(error)
            warpgroup.finished = True
            self.yielded.release()

        for warpgroup in warpgroups:
            threading.Thread(target=main, args=(warpgroup,), daemon=True).start()
        order = random.Random(0)
        while live := [each for each in warpgroups if not each.finished]:
            if runnable := [each for each in live if self.errors or each.ready()]:
                self.current = order.choice(runnable)
                self.current.turn.release()
                self.yielded.acquire()
            else:
                self.errors.append(Fault("every block is waiting"))
        if self.errors:
            raise self.errors[0]


@dataclasses.dataclass(eq=False, kw_only=True)
class _Launcher:
    """Notes each grid that it runs."""

    grids: list = dataclasses.field(default_factory=list)

    def __call__(self, body, grid, inputs, outputs, scratch):
        def run(inputs):
            self.grids.append(grid)
            given = {name: Ref(name, np.asarray(x)) for name, x in inputs.items()}
            results = {name: Ref(name, np.full(x.shape, np.nan, x.dtype)) for name, x in outputs.items()}
            machine = Machine(grid, scratch, outputs)
            machine.run(lambda device: body(device, given, results, device.scratch), self.warpgroups(machine, grid))
            return {name: ref.array for name, ref in results.items()}

        return jax.pure_callback(run, dict(outputs), dict(inputs))


@dataclasses.dataclass(eq=False)
class Simulator(_Launcher):
    """For the fused kernel. It refuses a grid that a device with `limits` could not hold at once."""

    limits: Limits
    block: type[Block] = Block

    def warpgroups(self, machine, grid):
        require(grid.groups * grid.peers <= self.limits.multiprocessors, "the grid is not resident")
        require(grid.peers % grid.cluster == 0, "the grid is not made of whole clusters")
        machine.counters = [0] * grid.counters
        machine.blocks = {(g, p): self.block(machine, g, p) for g in range(grid.groups) for p in range(grid.peers)}
        return [Warpgroup(block, role) for block in machine.blocks.values() for role in (0, 1)]


@dataclasses.dataclass(eq=False)
class LocalSimulator(_Launcher):
    """For the local kernel."""

    device: type[LocalWarpgroup] = LocalWarpgroup

    def warpgroups(self, machine, grid):
        found = []
        for item, block in itertools.product(range(grid.items), range(grid.blocks)):
            shared = _allocate(machine.scratch), [0] * grid.warpgroups
            found += [Warpgroup(self.device(machine, item, block, k, *shared), k) for k in range(grid.warpgroups)]
        return found
