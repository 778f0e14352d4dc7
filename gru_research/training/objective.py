"""Calls a task's `loss` on flat arrays, on one device or a mesh, and holds it to its contract."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from gru_research.core.arguments import describe
from gru_research.core.errors import UserError
from gru_research.core.mesh import DATA, batch_specs, on_each_device, rows_of
from gru_research.core.noise import Dropout, Rate
from gru_research.models.model_def import Params, arrays_of
from gru_research.training.config import Config
from gru_research.training.task import Loss, Task

Hyperparameters = dict[str, Any]

# What a row of metrics.jsonl calls its own figures.
_TAKEN = ("step", "loss", "learning_rate", "gradient_norm", "clipped_share")


class Outcome(NamedTuple):
    """What a batch gives besides its gradient.

    Attributes:
        sums: The "loss", the count ("weight"), and "metric/NAME" for each metric.
        variables: What the model holds besides parameters, after the batch.
    """

    sums: dict[str, Array]
    variables: Params
    carry: Any


def hyperparameters_of(config: Config) -> dict[str, np.generic]:
    """The settings that enter the step as arguments, so that runs which differ only in them share it."""
    floats = {key: np.float32(value) for key, value in config.flat("number").items() if isinstance(value, float)}
    return {**floats, "seed": np.uint32(config.seed)}


def training_dropout(kind: Any, hyperparameters: Hyperparameters, number: Any, first_row: Any = 0) -> Dropout:
    """The dropout of the training batch `number`."""
    prefix = "model.dropout."
    rates = {key.removeprefix(prefix): rate for key, rate in hyperparameters.items() if key.startswith(prefix)}
    return Dropout(hyperparameters["seed"], kind=kind, first_row=first_row, **rates).fold(number)


def evaluation_dropout(kind: Any, horizontal: Rate) -> Dropout:
    """What remains of dropout outside training: the expectation of zoneout."""
    return Dropout(horizontal=horizontal, kind=kind) if kind == "zoneout" else Dropout()


def means_of(sums: Mapping[str, Any]) -> dict[str, float]:
    """The mean loss and metrics, from the `Outcome.sums` of some batches."""
    count = float(sums["weight"]) or np.nan
    names = ["loss", *(name for name in sums if name.startswith("metric/"))]
    return {name.removeprefix("metric/"): float(sums[name]) / count for name in names}


def fresh_carry(task: Task, arrays: Params) -> Any:
    """The task's `initial_carry`, as arrays."""
    carry = task.initial_carry(task.model_def.bind(arrays))
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), carry)


def objective(
    task: Task, model: Any, batch: Any, carry: Any, dropout: Dropout, hyperparameters: Hyperparameters
) -> tuple[Array, Outcome]:
    """What training minimises, summed over a batch."""
    task = copy.copy(task)
    task.hyperparameters = hyperparameters
    if dropout.training:
        model.train()
    else:
        model.eval()
    loss = task.loss(model, batch, carry, dropout)
    _check(task, loss, carry)
    total, count = jnp.asarray(loss.total, jnp.float32), lax.stop_gradient(jnp.asarray(loss.count, jnp.float32))
    metrics = {f"metric/{name}": jnp.asarray(value, jnp.float32) for name, value in loss.metrics.items()}
    # The next step must take the types that this one took.
    carry = jax.tree.map(lambda old, new: jnp.asarray(new).astype(old.dtype), carry, loss.carry)
    outcome = Outcome({"loss": total, "weight": count, **metrics}, task.model_def.split(arrays_of(model))[1], carry)
    return total if loss.penalty is None else total + count * loss.penalty, outcome


def _check(task: Task, loss: Any, carry: Any) -> None:
    where = f"loss() of the task {task.name}"
    if not isinstance(loss, Loss):
        raise UserError(f"{where} must return a Loss(total=..., count=...), not {type(loss).__name__}.")
    if not isinstance(loss.metrics, Mapping):
        raise UserError(f"{where} must give its metrics as a dict of sums, not {describe(loss.metrics)}.")
    parts = {"total": loss.total, "count": loss.count} | ({} if loss.penalty is None else {"penalty": loss.penalty})
    for name, value in (parts | {f"metric {name!r}": value for name, value in loss.metrics.items()}).items():
        if not isinstance(value, (Array, np.ndarray, np.generic, int, float)) or np.ndim(value):
            raise UserError(f"{where} must give a scalar as its {name}, not {describe(value)}. Sum over the batch.")
    if taken := [name for name in loss.metrics if name in _TAKEN]:
        raise UserError(f"{where} has a metric {taken[0]!r}, which is a name that the trainer uses. Rename it.")
    before, after = (jax.tree.map(np.shape, each) for each in (carry, loss.carry))
    if before != after:
        raise UserError(f"{where} must return a carry shaped as initial_carry() is, {before}, and gave {after}.")


class Share(NamedTuple):
    """One device's part in a batch: the index of its `first_row`, and how to take a sum or a mean over all parts."""

    first_row: Array | int = 0
    sum: Callable[[Any], Any] = lambda x: x
    mean: Callable[[Any], Any] = lambda x: x


def on_mesh(task: Task, function: Callable[..., tuple[Outcome, Any]], specs: Any = None) -> Callable[..., Any]:
    """`function(share, arrays, batch, carry, *rest)` as a function of all but its first argument.

    It returns an `Outcome` of the whole batch and one more thing, which lies on the mesh as `specs` say.
    """
    mesh, whole = task.mesh, PartitionSpec()
    if mesh.size == 1 or not task.per_device:
        return functools.partial(function, Share())

    def on_devices(arrays: Params, batch: Any, carry: Any, *rest: Any) -> Any:
        rows, remainder = divmod(rows_of(batch), mesh.shape[DATA])
        split = mesh.shape[DATA] > 1 and not remainder

        def on_one_device(*arguments: Any) -> Any:
            share = Share(lax.axis_index(DATA) * rows, functools.partial(lax.psum, axis_name=DATA), _mean)
            return function(share if split else Share(), *arguments)

        carried = PartitionSpec(DATA) if split else whole
        inputs = (task.model_def.specs, batch_specs(batch, mesh), carried, *[whole] * len(rest))
        outputs = (Outcome(whole, whole, carried), whole if specs is None else specs)  # type: ignore[arg-type]
        return on_each_device(on_one_device, mesh, inputs, outputs)(arrays, batch, carry, *rest)

    return on_devices


def _mean(variables: Params) -> Params:
    """Counters and random keys are the same on every device."""
    return {name: lax.pmean(x, DATA) if jnp.issubdtype(x.dtype, jnp.floating) else x for name, x in variables.items()}
