"""What a training step changes, and which parts of it have one row a word."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gru_research.models.model_def import ModelDef, Params


class Pending(NamedTuple):
    """The `gradients` and `sums` of the `batches` that the next update has had so far."""

    gradients: Params
    sums: dict[str, Array]
    batches: Array


class TrainState(NamedTuple):
    """All that a step changes.

    Attributes:
        averaged: The moving average of the parameters. None, inside the loop, where it would only be a copy.
        variables: What the model holds besides parameters, such as batch statistics.
        optimizer: The optimiser's state, which may be any tree.
        carry: What the task keeps between batches.
        window: Sums since the last row of metrics.
        step: Updates so far.
        failed: Whether the next update had a non-finite loss or gradient. The state is frozen from then on.
        pending: Inside the loop, under `train.accumulate`. It is zero after each update, and so is never saved.
    """

    params: Params
    averaged: Params | None
    variables: Params
    optimizer: Any
    carry: Any
    window: dict[str, Array]
    step: Array
    failed: Array
    pending: Pending | None = None

    def last_arrays(self) -> Params:
        """The model as the last update left it."""
        return self.params | self.variables

    def averaged_arrays(self) -> Params:
        """The model that validation scores."""
        return (self.averaged or self.params) | self.variables

    def entries(self) -> dict[str, Any]:
        """What a checkpoint holds of it."""
        counters = {"window": self.window, "step": self.step, "failed": self.failed}
        models = {"last": self.last_arrays(), "averaged": self.averaged_arrays()}
        return models | {"optimizer": self.optimizer, "carry": self.carry, "counters": counters}

    @classmethod
    def of_entries(cls, entries: dict[str, Any], model_def: ModelDef) -> "TrainState":
        """The inverse of `entries`."""
        (params, variables), (averaged, _) = model_def.split(entries["last"]), model_def.split(entries["averaged"])
        return cls(params, averaged, variables, entries["optimizer"], entries["carry"], **entries["counters"])


def average_keeps(decay: Any, step: Any) -> Array:
    """The share of the moving average that outlasts the update `step`, counted from 0."""
    return jnp.minimum(decay, step / (step + 10))


def table_at(path: Any, x: Any, params: Params, model_def: ModelDef) -> str | None:
    """The word table whose rows the array `x` at `path` has, as the table's average and its moments do."""
    keys = (key.key for key in path if isinstance(key, jax.tree_util.DictKey))
    return next((name for name in keys if name in model_def.tables and x.shape == params[name].shape), None)
