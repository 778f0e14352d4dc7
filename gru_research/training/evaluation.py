"""Scores a model on a split of its task."""

import collections
import functools
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from gru_research.core.mesh import place, place_batch
from gru_research.models.model_def import Params
from gru_research.training.feed import host_batch
from gru_research.training.objective import (
    Outcome,
    Share,
    evaluation_dropout,
    fresh_carry,
    hyperparameters_of,
    means_of,
    objective,
    on_mesh,
)
from gru_research.training.programs import Programs
from gru_research.training.task import Task


def scores(task: Task, programs: Programs, arrays: Params, split: str) -> dict[str, Any]:
    """The mean loss, the task's metrics and its further scores. Empty if there is no such split."""
    kind, whole = task.config.model.dropout.kind, NamedSharding(task.mesh, PartitionSpec())
    hyperparameters = place(hyperparameters_of(task.config), task.mesh, PartitionSpec())

    def one_batch(share: Share, arrays: Params, batch: Any, carry: Any, hyperparameters: Any) -> tuple[Outcome, None]:
        dropout = evaluation_dropout(kind, hyperparameters["model.dropout.horizontal"])
        _, outcome = objective(task, task.model_def.bind(arrays), batch, carry, dropout, hyperparameters)
        return Outcome(share.sum(outcome.sums), {}, outcome.carry), None

    carry = programs.call("carry", functools.partial(fresh_carry, task), arrays, out_shardings=whole)
    parts = []
    for batch in task.batches(split) or ():
        arguments = arrays, place_batch(host_batch(task, batch), task.mesh), carry, hyperparameters
        (sums, _, carry), _ = programs.call("evaluate", on_mesh(task, one_batch), *arguments, out_shardings=whole)
        parts.append(sums)
    if not parts:
        return {}
    # In Python's floats, since float32 would lose digits over a long split.
    totals = collections.defaultdict[str, float](float)
    for sums in jax.device_get(parts):
        for name, value in sums.items():
            totals[name] += float(value)
    means = means_of(totals)
    found = means | task.summarise(dict(means)) | task.further_scores(task.model_def.bind(arrays), split)
    return {name: value if isinstance(value, str) else float(value) for name, value in found.items()}
