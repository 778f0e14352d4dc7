"""Finds where a non-finite loss came from, by running the failed step again."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from gru_research.cells.definition import Cell
from gru_research.core.mesh import DATA, VOCAB, on_each_device
from gru_research.models.blueprint import Blueprint, Params
from gru_research.models.seq2seq import Batch
from gru_research.recurrence import backends
from gru_research.recurrence.step import Loop, Unrolled
from gru_research.training.config import Config
from gru_research.training.update import numbers_of, step_dropout


def _bad(x: Array) -> Array:
    return ~jnp.isfinite(x).all()


@jax.jit
def _bad_parameters(params: Params) -> dict[str, Array]:
    return jax.tree.map(_bad, params)


def bad_parameter(params: Params) -> str | None:
    """Says which parameter is the first that is not finite, if any."""
    return next((f"the parameter {name}" for name, bad in jax.device_get(_bad_parameters(params)).items() if bad), None)


def culprit(config: Config, blueprint: Blueprint, params: Params, batch: Batch, step: int) -> str:
    """Says what is first not finite, in the update that follows `step` others: a parameter, a layer or a gradient."""
    if found := bad_parameter(params):
        return found
    mesh, numbers, labels = blueprint.mesh, numbers_of(config), list[str]()

    def flags(params: Params, batch: Batch) -> Array:
        rows = len(next(iter(batch.values())))
        dropout = step_dropout(
            config, numbers, jnp.int32(step), jax.lax.axis_index(DATA) * rows if mesh.size > 1 else 0
        )
        model, seen = blueprint.bind(params), dict[str, Any]()

        def watch(names: Sequence[str], cell: Cell, loops: Sequence[Loop], reverse: Sequence[bool]) -> list[Unrolled]:
            results = backends.run(cell, loops, reverse, config.model.backend)
            for name, loop, result in zip(names, loops, results, strict=True):
                seen[f"the input of the layer encoder/{name}"] = jnp.concatenate(loop.inputs()[0], axis=-1)
                seen[f"the output of the layer encoder/{name}"] = result.outputs
            return results

        seen["the output of the decoder"] = model.hidden(batch, dropout, watch)
        smoothing = numbers["output.label_smoothing"]
        loss, gradients = jax.value_and_grad(lambda p: blueprint.bind(p).loss(batch, dropout, smoothing))(params)
        seen["the loss of the output layer"] = loss
        seen |= {f"the gradient of the parameter {name}": x for name, x in gradients.items()}
        seen |= {f"the gradient norm of the parameter {name}": jnp.vdot(x, x) for name, x in gradients.items()}
        labels[:] = seen
        bad = jnp.stack([_bad(x) for x in seen.values()]).astype(jnp.int32)
        return jax.lax.pmax(bad, (DATA, VOCAB)) if mesh.size > 1 else bad

    program = on_each_device(flags, mesh, (blueprint.specs, PartitionSpec(DATA)), PartitionSpec())
    bad = jax.device_get(jax.jit(program)(params, batch))
    return labels[bad.argmax()] if bad.any() else "the global norm of the gradient"
