"""A `Launcher` that runs the kernel's own body on NumPy arrays, and is as unkind as a GPU is allowed to be.

Blocks take turns in a random order, and each runs on until it must wait. Memory starts as NaN. A fetch reads its
source at once, and leaves NaN in its destination until the barrier is awaited. A send or a product reads shared
memory only when it is awaited. Other blocks see a plain write only after a signal, and may fetch it only if a fence
came before that signal.
"""

import collections
import dataclasses
import operator
import random
import threading
import types

import jax
import numpy as np
import scipy.special

from gru_research.recurrence.fused.device import ROWS, Buffer
from gru_research.recurrence.fused.plan import Limits

LAX = types.SimpleNamespace(
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "eq", "ne", "ge", "gt", "le", "lt")},
    **{name: getattr(np, name) for name in ("abs", "cos", "sin", "exp", "exp2", "log", "sign", "sqrt", "tanh")},
    **{name: getattr(np, name) for name in ("bitwise_and", "bitwise_or", "bitwise_not")},
    div=lambda x, y: x // y if isinstance(x, int) else x / y,
    rem=operator.mod,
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


class Block:
    """A `Device`."""

    lax = LAX

    def __init__(self, machine, group, peer):
        self.machine, self.group, self.peer, self.member = machine, group, peer, peer % machine.grid.team
        self.scratch = {
            name: Ref(
                name, np.full(item.shape, np.nan, item.dtype) if isinstance(item, Buffer) else np.arange(item.number)
            )
            for name, item in machine.scratch.items()
        }
        self.arrivals = collections.defaultdict(list)
        self.sends, self.products, self.unfenced, self.unreleased = [], [], [], []
        self.uncommitted, self.needs_fence = set(), False
        self.turn, self.ready, self.finished = threading.Semaphore(0), lambda: True, False

    def span(self, start, size):
        return slice(start, start + size)

    def opaque(self, value):
        return value

    def loop(self, count, body, carry):
        for i in range(count):
            carry = body(i, carry)
        return carry

    def when(self, condition, body):
        if condition:
            body()

    def full(self, shape, value, dtype):
        return np.full(shape, value, dtype)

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
            self.unfenced.append((ref, tile))

    def commit(self):
        self.uncommitted.clear()

    def fence(self):
        self.commit()
        self.unreleased, self.unfenced, self.needs_fence = self.unreleased + self.unfenced, [], False

    def fetch(self, source, destination, barrier):
        require(not self.needs_fence or source.name not in self.machine.outputs, "a fetch follows a wait with no fence")
        require(source.name not in self.machine.unfenced, f"{source.name} was written with no fence")
        self._start_copy(source.array, destination, barrier)

    def share(self, tile, destination, barrier, member):
        other = self.machine.blocks[self.group, self.peer - self.member + member]
        require(not other.finished, "a block writes to a teammate that has finished")
        remote = other.scratch[destination.name]
        for index in destination.path:
            remote = remote[index]
        other._start_copy(tile, remote, barrier)

    def _start_copy(self, values, destination, barrier):
        require(destination.name not in self.uncommitted, f"{destination.name} is overwritten with no commit")
        require((values.shape, values.dtype) == (destination.shape, destination.array.dtype), "a copy does not match")
        arrivals = self.arrivals[barrier.name, barrier.array.item()]
        arrivals.append((destination, values.copy()))
        require(len(arrivals) <= self.machine.scratch[barrier.name].arrivals, f"{barrier.name} opens twice unawaited")
        destination.array[...] = np.nan

    def await_barrier(self, barrier):
        arrivals = self.arrivals[barrier.name, barrier.array.item()]
        self.machine.wait(self, lambda: len(arrivals) == self.machine.scratch[barrier.name].arrivals)
        _land(arrivals)

    def send(self, source, destination):
        require(source.name not in self.uncommitted, f"{source.name} is sent with no commit")
        require((source.shape, source.array.dtype) == (destination.shape, destination.array.dtype), "a send mismatches")
        self.sends.append((destination, source.array))

    def await_sends(self, read_only):
        _land(self.sends)

    def signal(self, counter):
        self.machine.unfenced.update(ref.name for ref, _ in self.unfenced)
        _land(self.unreleased)
        _land(self.unfenced)
        self.machine.counters[counter] += 1

    def await_count(self, counter, count):
        self.machine.wait(self, lambda: self.machine.counters[counter] >= count)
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
        require(not self.sends and not any(self.arrivals.values()), "a block ends with copies under way")
        _land(self.unreleased + self.unfenced)


def _land(writes):
    while writes:
        ref, values = writes.pop(0)
        ref.array[...] = values


class Machine:
    """One launch. A block is a thread, and only one runs at a time."""

    def __init__(self, simulator, grid, scratch, outputs):
        self.outputs = outputs
        self.grid, self.scratch, self.counters = grid, scratch, [0] * grid.counters
        self.blocks = {(g, p): simulator.block(self, g, p) for g in range(grid.groups) for p in range(grid.peers)}
        self.yielded, self.errors, self.unfenced = threading.Semaphore(0), [], set()

    def wait(self, block, ready):
        if not ready():
            block.ready = ready
            self.yielded.release()
            block.turn.acquire()
            require(not self.errors, "stopped")

    def run(self, body):
        def main(block):
            block.turn.acquire()
            try:
                require(not self.errors, "stopped")
                with np.errstate(all="ignore"):
                    body(block)
                block.finish()
            except Exception as error:  # Raised again below, in the caller's thread.
                self.errors.append(error)
            block.finished = True
            self.yielded.release()

        for block in self.blocks.values():
            threading.Thread(target=main, args=(block,), daemon=True).start()
        order = random.Random(0)
        while live := [block for block in self.blocks.values() if not block.finished]:
            if runnable := [block for block in live if self.errors or block.ready()]:
                order.choice(runnable).turn.release()
                self.yielded.acquire()
            else:
                self.errors.append(Fault("every block is waiting"))
        if self.errors:
            raise self.errors[0]


@dataclasses.dataclass(eq=False)
class Simulator:
    """Refuses a grid that a device with `limits` could not hold at once, and notes each one that it runs."""

    limits: Limits
    block: type[Block] = Block
    grids: list = dataclasses.field(default_factory=list)

    def __call__(self, body, grid, inputs, outputs, scratch):
        require(grid.groups * grid.peers <= self.limits.multiprocessors, "the grid is not resident")
        require(grid.peers % grid.team == 0, "the grid is not made of whole teams")

        def run(inputs):
            self.grids.append(grid)
            given = {name: Ref(name, np.asarray(x)) for name, x in inputs.items()}
            results = {name: Ref(name, np.full(x.shape, np.nan, x.dtype)) for name, x in outputs.items()}
            Machine(self, grid, scratch, outputs).run(lambda block: body(block, given, results, block.scratch))
            return {name: ref.array for name, ref in results.items()}

        return jax.pure_callback(run, dict(outputs), dict(inputs))
