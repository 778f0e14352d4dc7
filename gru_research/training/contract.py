"""Tries a task before it trains, and names the promise that it breaks."""

import itertools
from typing import Any, NamedTuple

import jax
import numpy as np

from gru_research.core import fingerprints
from gru_research.core.errors import UserError
from gru_research.recurrence import backends
from gru_research.training.feed import host_batch, training_batch
from gru_research.training.objective import (
    Outcome,
    Share,
    fresh_carry,
    hyperparameters_of,
    objective,
    on_mesh,
    training_dropout,
)
from gru_research.training.programs import shape_of
from gru_research.training.task import Task

_BATCHES_TRIED, _FEW_SHAPES = 24, 8


class TracedLoss(NamedTuple):
    """What tracing a task's loss shows: a hash of its `program`, and the names of its `sums`."""

    program: str
    sums: list[str]


def check_batches(task: Task, count: int) -> None:
    """Refuses a task whose first batches, of `count` in all, depend on more than their number, or vary in shape."""
    first = training_batch(task, 0)
    tried = range(1, min(count, _BATCHES_TRIED))
    shapes = {shape_of(first), *(shape_of(training_batch(task, number)) for number in tried)}
    if fingerprints.Values(first).program != fingerprints.Values(training_batch(task, 0)).program:
        raise UserError(
            f"batch(0) of the task {task.name} differs when asked twice, so a run could not resume. Make each batch "
            "from the seed and the step alone, as with np.random.default_rng([self.config.seed, step])."
        )
    first_valid = ([host_batch(task, b) for b in itertools.islice(task.batches("valid") or (), 1)] for _ in range(2))
    if len({fingerprints.Values(batches).program for batches in first_valid}) > 1:
        raise UserError(
            f'batches("valid") of the task {task.name} differs when asked twice, so scores would not compare. '
            "Give it a fixed seed, and make a new list or generator each time."
        )
    if len(shapes) > max(_FEW_SHAPES, task.config.data.buckets):
        raise UserError(
            f"The first {len(tried) + 1} batches of the task {task.name} have {len(shapes)} shapes, and each shape "
            f"makes the step recompile. Pad them to a few shapes, or allow more than {_FEW_SHAPES} with data.buckets."
        )
    if task.config.train.accumulate > 1 and task.partition_of(0):
        raise UserError("Partitions change between batches, so their gradients cannot add up. Set train.accumulate=1.")


def trace_loss(task: Task) -> TracedLoss:
    """Traces the loss of the first batch, which refuses one that is malformed."""
    if not task.model_def.trained:
        raise UserError(f"The model of the task {task.name} has no nnx.Param to train.")

    def loss(share: Share, arrays: Any, batch: Any, carry: Any, hyperparameters: Any) -> tuple[Outcome, Any]:
        dropout = training_dropout(task.config.model.dropout.kind, hyperparameters, np.int32(0), share.first_row)
        value, outcome = objective(task, task.model_def.bind(arrays), batch, carry, dropout, hyperparameters)
        return outcome, value

    def first_step(arrays: Any, batch: Any, hyperparameters: Any) -> Any:
        return on_mesh(task, loss)(arrays, batch, fresh_carry(task, arrays), hyperparameters)

    arguments = task.model_def.shapes, training_batch(task, 0), hyperparameters_of(task.config)
    with backends.by_definition():
        traced, (outcome, _) = jax.make_jaxpr(first_step, return_shape=True)(*arguments)
    return TracedLoss(fingerprints.hash_of(traced), list(outcome.sums))
