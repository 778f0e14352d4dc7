"""Sends batches to the device many steps at a time.

A batch sent with each step waits in device memory while the host runs ahead, and so moves the step's scratch memory.
On a GPU, XLA then records most of the step's CUDA graph again.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from gru_research.core.mesh import place, place_batch
from gru_research.data.batches import Batch
from gru_research.data.partitions import Partition
from gru_research.training.tasks import Task

_MOST_BATCHES, _MOST_BYTES = 32, 2**23


class Stock(NamedTuple):
    """Batches of one shape, stacked on their second axis, and the step that each is for."""

    batches: dict[str, Any]
    steps: Any

    @property
    def shape(self) -> tuple[Any, ...]:
        """Stocks of one shape share a program."""
        return _shape(self.batches)

    def at(self, step: Array) -> dict[str, Array]:
        """The batch of `step`."""
        position = jnp.argmax(self.steps == step)
        return {name: x[:, position] for name, x in self.batches.items()}


def _shape(batch: Batch) -> tuple[Any, ...]:
    return tuple(batch[name].shape for name in sorted(batch))


def _capacity(batch: Batch) -> int:
    return min(max(_MOST_BYTES // sum(x.nbytes for x in batch.values()), 1), _MOST_BATCHES)


def stock_of(batches: Mapping[int, Batch]) -> Stock:
    """The stock of these steps. Its shape depends only on theirs: spare places repeat the first."""
    steps = list(batches)
    steps += steps[:1] * (_capacity(batches[steps[0]]) - len(steps))
    stacked = {name: np.stack([batches[step][name] for step in steps], axis=1) for name in batches[steps[0]]}
    return Stock(stacked, np.array(steps, np.int32))


def packed(trees: Sequence[Any]) -> Any:
    """The host arrays of several runs, stacked for `vmap`. Those of a lone run stay as they are."""
    return jax.tree.map(lambda *x: np.stack(x), *trees) if len(trees) > 1 else trees[0]


class Feed:
    """The batches of runs that step together, up to the step `end`."""

    def __init__(self, tasks: Sequence[Task], mesh: Mesh, end: int) -> None:
        self._tasks, self._mesh, self._end = tasks, mesh, end
        self._ready: dict[int, tuple[Partition | None, Stock]] = {}

    def at(self, step: int) -> tuple[Partition | None, Stock]:
        """The partition of `step`, and a stock on the device that holds its batch."""
        if step not in self._ready:
            self._ready = self._send(step)
        return self._ready[step]

    def examples(self, first: int) -> list[Stock]:
        """A stock of each shape that is known to come from step `first` on."""
        batches = self._tasks[0].examples(range(first, self._end))
        return [self._placed([stock_of({first: batch})] * len(self._tasks)) for batch in batches]

    def _send(self, first: int) -> dict[int, tuple[Partition | None, Stock]]:
        """Looks ahead until the stock of some shape is full."""
        partitions, shaped = {}, collections.defaultdict[Any, dict[int, tuple[Batch, ...]]](dict)
        for step in range(first, self._end):
            (partitions[step], *_), batches = zip(*(task.batch(step) for task in self._tasks), strict=True)
            alike = shaped[_shape(batches[0])]
            alike[step] = batches
            if len(alike) == _capacity(batches[0]):
                break
        ready: dict[int, tuple[Partition | None, Stock]] = {}
        for alike in shaped.values():
            by_run = zip(*alike.values(), strict=True)
            stock = self._placed([stock_of(dict(zip(alike, own, strict=True))) for own in by_run])
            ready |= {step: (partitions[step], stock) for step in alike}
        return ready

    def _placed(self, stocks: Sequence[Stock]) -> Stock:
        batches, steps = packed(stocks)
        return Stock(place_batch(batches, self._mesh), place(steps, self._mesh, PartitionSpec()))
