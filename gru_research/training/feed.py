"""Sends batches to the device many steps at a time.

A batch sent with each step waits in device memory while the host runs ahead, and so moves the step's scratch memory.
On a GPU, XLA then records most of the step's CUDA graph again.
"""

import collections
import logging
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from gru_research.core.arguments import describe
from gru_research.core.errors import UserError
from gru_research.core.mesh import DATA, batch_specs, place, rows_of
from gru_research.training.programs import shape_of
from gru_research.training.task import ActiveRows, Task

_log = logging.getLogger(__name__)
_MOST_BATCHES, _MOST_BYTES = 32, 2**23
_MANY_SHAPES = 40


class Buffer(NamedTuple):
    """Prefetched batches of one shape, stacked, and the number of each."""

    batches: Any
    numbers: Any

    def at(self, number: Array) -> Any:
        """The batch of that `number`."""
        position = jnp.argmax(self.numbers == number)
        return jax.tree.map(lambda x: x[position], self.batches)


def host_batch(task: Task, batch: Any) -> Any:
    """What a task gave as a batch, as NumPy arrays of the types that JAX will use."""

    def array(x: Any) -> np.ndarray:
        converted = np.asarray(x)
        if converted.dtype.kind in "OSU":
            raise UserError(f"A batch of the task {task.name} must hold only arrays of numbers, not {describe(x)}.")
        # A copy, since a task may fill one array again for each batch.
        return converted.astype(jax.dtypes.canonicalize_dtype(converted.dtype))

    if not jax.tree.leaves(batch):
        raise UserError(f"A batch of the task {task.name} must hold at least one array, and is {describe(batch)}.")
    return jax.tree.map(array, batch)


def training_batch(task: Task, number: int) -> Any:
    """The task's batch of that `number`, which must divide over the mesh."""
    batch, devices = host_batch(task, task.batch(number)), task.mesh.shape[DATA]
    if devices > 1 and rows_of(batch) % devices:
        raise UserError(
            f"A training batch of the task {task.name} has {rows_of(batch)} rows, which do not divide over "
            f"mesh.data={devices} devices. The trainer pads no batch, since the task would count the padding."
        )
    return batch


def _capacity(batch: Any) -> int:
    return min(max(_MOST_BYTES // max(sum(x.nbytes for x in jax.tree.leaves(batch)), 1), 1), _MOST_BATCHES)


def buffer_of(batches: Mapping[int, Any]) -> Buffer:
    """The buffer of these batches, by number. Its shape depends only on theirs: spare places repeat the first."""
    numbers = list(batches)
    numbers += numbers[:1] * (_capacity(batches[numbers[0]]) - len(numbers))
    return Buffer(jax.tree.map(lambda *x: np.stack(x), *map(batches.get, numbers)), np.array(numbers, np.int32))


def packed(trees: Sequence[Any]) -> Any:
    """The host arrays of several runs, stacked for `vmap`. Those of a lone run stay as they are."""
    if len(set(map(shape_of, trees))) > 1:
        raise UserError("Runs in a pack need batches of one shape at each step, whatever their seeds.")
    return jax.tree.map(lambda *x: np.stack(x), *trees) if len(trees) > 1 else trees[0]


class Feed:
    """The batches of runs that step together, up to the number `end`."""

    def __init__(self, tasks: Sequence[Task], end: int) -> None:
        self._tasks, self._mesh, self._end = tasks, tasks[0].mesh, end
        self._ready: dict[int, tuple[ActiveRows | None, Buffer]] = {}
        self._shapes: set[Hashable] = set()

    def at(self, number: int) -> tuple[ActiveRows | None, Buffer]:
        """The partition of the batch `number`, and a buffer on the device that holds that batch."""
        if number not in self._ready:
            self._ready = self._send(number)
        return self._ready[number]

    def of_each_shape(self, first: int) -> list[Buffer]:
        """A buffer of each shape that is known to come from the batch `first` on."""
        task = self._tasks[0]
        batches = (host_batch(task, batch) for batch in task.batch_of_each_shape(range(first, self._end)))
        return [self._placed({first: [batch] * len(self._tasks)}) for batch in batches]

    def _send(self, first: int) -> dict[int, tuple[ActiveRows | None, Buffer]]:
        """Looks ahead until the buffer of some shape is full."""
        partitions, by_shape = {}, collections.defaultdict[Hashable, dict[int, list[Any]]](dict)
        for number in range(first, self._end):
            batches = [training_batch(task, number) for task in self._tasks]
            partitions[number] = self._tasks[0].partition_of(number)
            alike = by_shape[shape_of(batches[0])]
            alike[number] = batches
            if len(alike) == _capacity(batches[0]) or len(by_shape) == _MANY_SHAPES:
                break
        if len(self._shapes) < _MANY_SHAPES <= len(self._shapes | by_shape.keys()):
            _log.warning(f"The task {self._tasks[0].name} has batches of {_MANY_SHAPES} shapes, and each is compiled.")
        self._shapes |= by_shape.keys()
        ready: dict[int, tuple[ActiveRows | None, Buffer]] = {}
        for alike in by_shape.values():
            buffer = self._placed(alike)
            ready |= {number: (partitions[number], buffer) for number in alike}
        return ready

    def _placed(self, alike: Mapping[int, Sequence[Any]]) -> Buffer:
        """One buffer on the device, from each run's batch of each number."""
        by_run = [{number: batches[run] for number, batches in alike.items()} for run in range(len(self._tasks))]
        specs = batch_specs(next(iter(by_run[0].values())), self._mesh)
        stacked = jax.tree.map(lambda spec: PartitionSpec(None, *spec), specs)
        return place(packed(list(map(buffer_of, by_run))), self._mesh, Buffer(stacked, PartitionSpec()))
