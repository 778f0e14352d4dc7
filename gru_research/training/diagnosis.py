"""Finds where a non-finite loss came from, by running the failed step again."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gru_research.cells.definition import Cell
from gru_research.core.mesh import DATA, VOCAB, place_batch
from gru_research.models.model_def import Params
from gru_research.models.recurrent import Recurrent, recurrent_modules
from gru_research.recurrence import backends
from gru_research.recurrence.step import Loop, Unrolled
from gru_research.training.feed import training_batch
from gru_research.training.objective import Outcome, Share, hyperparameters_of, objective, on_mesh, training_dropout
from gru_research.training.state import TrainState
from gru_research.training.task import Task


def _bad(x: Array) -> Array:
    return ~jnp.isfinite(x).all()


@jax.jit
def _bad_parameters(params: Params) -> dict[str, Array]:
    return jax.tree.map(_bad, params)


def bad_parameter(params: Params) -> str | None:
    """Says which parameter is the first that is not finite, if any."""
    return next((f"the parameter {name}" for name, bad in jax.device_get(_bad_parameters(params)).items() if bad), None)


def _watch(
    seen: dict[str, Array],
    path: str,
    stack: Recurrent,
    names: Sequence[str],
    cell: Cell,
    loops: Sequence[Loop],
    reverse: Sequence[bool],
) -> list[Unrolled]:
    results = backends.run(cell, loops, reverse, stack.backend if isinstance(cell, Cell) else "reference")
    for name, loop, result in zip(names, loops, results, strict=True):
        seen[f"the input of the layer {path}/{name}"] = jnp.concatenate(loop.inputs()[0], axis=-1)
        seen[f"the output of the layer {path}/{name}"] = result.outputs
    return results


def culprit(task: Task, state: TrainState, number: int) -> str:
    """Says what is first not finite, on the batch `number`: a parameter, a layer or a gradient."""
    if found := bad_parameter(state.params):
        return found
    model_def, labels = task.model_def, list[str]()

    def flags(watching: bool, share: Share, arrays: Params, batch: Any, carry: Any, hyperparameters: Any) -> Any:
        dropout = training_dropout(task.config.model.dropout.kind, hyperparameters, jnp.int32(number), share.first_row)
        (params, variables), model, seen = model_def.split(arrays), model_def.bind(arrays), dict[str, Array]()
        for path, stack in recurrent_modules(model).items() if watching else ():
            stack.runner = functools.partial(_watch, seen, path, stack)

        def loss(model: Any) -> tuple[Array, Outcome]:
            return objective(task, model, batch, carry, dropout, hyperparameters)

        seen["the loss"], outcome = loss(model)
        gradients = jax.grad(lambda params: loss(model_def.bind(params | variables))[0])(params)
        seen |= {f"the gradient of the parameter {name}": x for name, x in gradients.items()}
        seen |= {f"the gradient norm of the parameter {name}": jnp.vdot(x, x) for name, x in gradients.items()}
        labels[:] = seen
        bad = jnp.stack([_bad(x) for x in seen.values()]).astype(jnp.int32)
        return outcome, jax.lax.pmax(bad, (DATA, VOCAB)) if task.per_device and task.mesh.size > 1 else bad

    batch = place_batch(training_batch(task, number), task.mesh)
    arguments = state.last_arrays(), batch, state.carry, hyperparameters_of(task.config)
    try:
        _, bad = jax.jit(on_mesh(task, functools.partial(flags, True)))(*arguments)
    except jax.errors.UnexpectedTracerError:  # A layer inside a scan of the user's cannot be seen from outside.
        _, bad = jax.jit(on_mesh(task, functools.partial(flags, False)))(*arguments)
    bad = jax.device_get(bad)
    return labels[bad.argmax()] if bad.any() else "the global norm of the gradient"
