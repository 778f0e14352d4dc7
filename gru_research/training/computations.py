"""What a user's cell, block, task, optimiser and schedule compute. Each is traced at the seed 0, on one device."""

import contextlib
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from gru_research.cells import classic
from gru_research.cells.definition import Cell
from gru_research.core.errors import UserError
from gru_research.core.fingerprints import Computation, Trace, Values, fixed_arrays, initial_values, tracing
from gru_research.core.mesh import one_abstract_device
from gru_research.core.noise import Dropout
from gru_research.models.model_def import ModelDef, Params, arrays_of
from gru_research.models.recurrent import Recurrent
from gru_research.recurrence import backends
from gru_research.recurrence.identity import cell_computation
from gru_research.training.config import Config
from gru_research.training.directory import RunDirectory
from gru_research.training.feed import host_batch
from gru_research.training.objective import (
    evaluation_dropout,
    fresh_carry,
    hyperparameters_of,
    means_of,
    objective,
    training_dropout,
)
from gru_research.training.task import Task, make_task

# How a run is carried out, which is no part of what it computes.
_PLAIN_RUN = {"seed": 0, "model.precision": "float32", "model.backend": "auto", "model.remat": False}
_ONE_DEVICE = {"mesh.data": 1, "mesh.vocab": 1}
_LATER_BATCHES = (1, 10, 100, 1000, 10_000)
_WIDEST, _BLOCK_STEPS = 12, 12


def configured_cell(config: Config, cell: Cell) -> Computation:
    """A cell at the width and with the options of `config`."""
    settings = {key: config.value_of(key) for key in ("model.hidden_size", "model.cell_options")}
    return cell_computation(config.model.sized_cell(cell), settings)


class UserCode:
    """Traces the code that `config` names. Each result knows which settings were read in order to get it."""

    def __init__(self, kind: type[Task], config: Config, cell: Cell, stored: RunDirectory | None) -> None:
        self._settings, self._config = config.flat(), config.override(_PLAIN_RUN | _ONE_DEVICE)
        self._kind, self._cell, self._stored = kind, cell, stored
        self._built: tuple[Task, set[str]] | None = None

    def _task(self) -> tuple[Task, set[str]]:
        """The task with its model, and the settings that they read."""
        if not self._built:
            with tracing(), self._config.noting_reads() as reads:
                task = make_task(self._kind, self._config, self._cell, one_abstract_device(), self._stored)
                _ = self._config.data.task, task.model_def
            self._built = task, reads
        return self._built

    def _values(self, keys: Iterable[str]) -> dict[str, Any]:
        return {key: self._settings[key] for key in sorted(keys)}

    def block(self) -> Computation:
        """The initial values, outputs and gradients of a stack of this block, around a cell that stands for any."""
        model = self._config.model

        def stack(rngs: nnx.Rngs) -> Recurrent:
            return model.recurrent(classic.rnn, model.hidden_size, rngs, time_major=True)

        def with_derivative(params: Params, inputs: Any, seed: Any, rate: Any) -> Any:
            outputs, pull_back = jax.vjp(
                lambda p, x: model_def.bind(p)(x, dropout=Dropout(seed, rate)).outputs, params, inputs
            )
            return outputs, pull_back(jnp.cos(outputs))

        with tracing(), backends.by_definition(), self._config.noting_reads() as reads:
            model_def = ModelDef(stack, one_abstract_device())
            inputs = jax.ShapeDtypeStruct((_BLOCK_STEPS, 2, model.hidden_size), jnp.float32)
            trace = Trace(with_derivative, *fixed_arrays((model_def.shapes, inputs)), np.uint32(0), np.float32(0))
            start = initial_values(lambda key: arrays_of(stack(nnx.Rngs(key))))
        return Computation([trace, start], self._values(reads))

    def task(self) -> Computation:
        """The initial values, the loss with its gradient, the evaluation and the summary."""
        (task, built), kind = self._task(), self._config.model.dropout.kind
        model_def, hyperparameters, sums = task.model_def, hyperparameters_of(self._config), dict[str, Any]()

        def losses(params: Params, batch: Any, hyperparameters: Any) -> Any:
            variables = model_def.split(arrays_of(task.model(nnx.Rngs(0))))[1]
            carry = fresh_carry(task, params | variables)

            def loss(params: Params, dropout: Any) -> Any:
                return objective(task, model_def.bind(params | variables), batch, carry, dropout, hyperparameters)

            training = jax.grad(loss, has_aux=True)(params, training_dropout(kind, hyperparameters, np.int32(0)))
            _, evaluation = loss(params, evaluation_dropout(kind, hyperparameters["model.dropout.horizontal"]))
            sums.update(evaluation.sums)
            return training, evaluation

        params = model_def.split(model_def.shapes)[0]
        params = jax.tree.map(lambda x, like: x.astype(like.dtype), fixed_arrays(params), params)
        # The program shows how the rates are used. At 0 the samples are the same in a release that has more rates.
        rates = jax.tree.map(np.zeros_like, hyperparameters)
        with tracing(), backends.by_definition(), self._config.noting_reads() as reads:
            trace = Trace(losses, params, host_batch(task, task.batch(0)), rates)
            start = initial_values(lambda key: arrays_of(task.model(nnx.Rngs(key))))
            means = means_of({name: 1 / (2 + k) if name != "weight" else 1 for k, name in enumerate(sums)})
            summary = Values({**task.summarise(means), "selects " + " ".join(task.metric): 0})
        rates_used = [key for key, used in trace.used()[2].items() if used]
        return Computation([trace, start, summary], self._values(built | reads | {"model.dropout.kind"}), rates_used)

    def batches(self) -> Computation:
        """Some training batches, and all of validation and test."""
        task, built = self._task()
        with tracing(), self._config.noting_reads() as reads:
            training = [task.batch(0)]
            for number in _LATER_BATCHES:
                # A task need not have more batches than its run takes.
                with contextlib.suppress(Exception):
                    training.append(task.batch(number))
            splits = [training, task.batches("valid") or (), task.batches("test") or ()]
            arrays = [_joined(host_batch(task, batch) for batch in batches) for batches in splits]
        return Computation([Values(arrays)], self._values(built | reads))

    def optimizer(self) -> Computation:
        """A few updates of parameters with the names of the model's, and small shapes."""
        (task, built), config = self._task(), self._config.optimizer
        shapes = task.model_def.split(task.model_def.shapes)[0]
        small = {
            name: jax.ShapeDtypeStruct([min(n, _WIDEST) for n in x.shape], jnp.float32) for name, x in shapes.items()
        }

        def updates(params: Params, gradients: list[Params], rate: Any, weight_decay: Any) -> Any:
            rule = config.rule(lambda count: rate / (1 + count), weight_decay)
            state, found = rule.init(params), []
            for each in gradients:
                extras = {"value": _bowl(params), "grad": each, "value_fn": _bowl}
                update, state = rule.update(each, state, params, **extras)
                found.append(update)
            return found

        with self._config.noting_reads() as reads:
            trace = Trace(
                updates, fixed_arrays(small), fixed_arrays([small] * 2, seed=1), np.float32(0.1), np.float32(0.25)
            )
        return Computation([trace, Values(config.default_rate)], self._values(built | reads))

    def schedule(self) -> Computation:
        """The schedule, at steps of many sizes."""
        config, counts = self._config.optimizer, np.unique(np.geomspace(1, 1e6, 200).astype(np.int32)) - 1
        with self._config.noting_reads() as reads:
            try:
                trace = Trace(jax.vmap(lambda count: jnp.float32(config.scaling(1000.0)(count))), counts)
            except jax.errors.ConcretizationTypeError as error:
                advice = "Its step is a traced number: use jnp.where in place of if"
                raise UserError(f"The schedule {config.schedule} cannot be compiled. {advice}.") from error
        return Computation([trace], self._values(reads))


def _bowl(params: Params) -> jax.Array:
    return jnp.stack([jnp.square(x).sum() for x in params.values()]).sum()


def _joined(batches: Iterable[Any]) -> list[np.ndarray]:
    """The elements of many batches, in one array for each of their leaves."""
    return [np.concatenate([x.ravel() for x in leaves]) for leaves in zip(*map(jax.tree.leaves, batches), strict=False)]
