"""What is probed in a run: its model on one device in float32, and a fixed batch."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from gru_research.core.errors import UserError
from gru_research.models.blueprint import Params
from gru_research.models.recurrent import Runner, recurrent_modules
from gru_research.probes.gradient import Flow, gradient_by_lag
from gru_research.probes.recording import Recording, record, without_outputs
from gru_research.recurrence import backends
from gru_research.training import fine_tuning
from gru_research.training.feed import host_batch
from gru_research.training.objective import evaluation_dropout, fresh_carry, hyperparameters_of, objective
from gru_research.training.task import Task, initial_arrays

SEQUENCES = 16

# Small gradients need float32, and a run may come from a machine with other devices and backends.
PORTABLE = {"model.precision": "float32", "model.backend": "auto", "mesh.data": 1, "mesh.vocab": 1}


class Recorded(NamedTuple):
    """One pass of a subject.

    Attributes:
        loss: The mean loss.
        recordings: One for each probed module, with attention left out.
        attending: The same with attention; empty for a model that has none.
    """

    loss: float
    recordings: list[Recording]
    attending: list[Recording]

    @property
    def top(self) -> str:
        """The name of the last layer's forward direction."""
        return self.recordings[-1][-1][0].name


def gradients(recordings: Sequence[Recording]) -> dict[str, Flow]:
    """The gradient by lag in every layer."""
    return {name: flow for recording in recordings for name, flow in gradient_by_lag(recording).items()}


class Subject:
    """A task's model with a batch to probe it on.

    Args:
        task: The task, under `PORTABLE` settings.
        sequences: About how many sequences to use.
        given: The user's own examples.
        clamp: Taps to hold at constants, in the probed layers only.
        cuts: Taps whose gradient to stop there.
    """

    def __init__(
        self,
        task: Task,
        sequences: int,
        given: Any = None,
        clamp: Mapping[str, float] | None = None,
        cuts: Sequence[str] = (),
    ) -> None:
        self.task, self._clamp, self._cuts = task, dict(clamp or {}), cuts
        batch, words, self._attends, modules = task.probe_batch(sequences, given)
        self.batch, self.words = host_batch(task, batch), list(words)
        self._modules = list(modules) or self._called_modules()

    def _loss(self, arrays: Params, batch: Any, runners: Mapping[str, Runner]) -> tuple[Array, Array]:
        """The summed loss and its count, with these modules run by these runners."""
        model, dropout = self.task.blueprint.bind(arrays), self.task.config.model.dropout
        for path, runner in runners.items():
            module = recurrent_modules(model)[path]
            module.cell, module.runner = module.cell.clamp(**self._clamp).cut(*self._cuts), runner
        noise, carry = evaluation_dropout(dropout.kind, dropout.horizontal), fresh_carry(self.task, arrays)
        _, outcome = objective(self.task, model, batch, carry, noise, hyperparameters_of(self.task.config))
        return outcome.sums["loss"], outcome.sums["weight"]

    def _called_modules(self) -> list[str]:
        """The paths of the `Recurrent` modules that the loss calls, in that order."""
        calls, blueprint = [], self.task.blueprint

        def noting(path: str, names: Sequence[str], *layer: Any) -> Any:
            calls.append((path, names[0]))
            return backends.run(*layer)

        runners = {
            path: functools.partial(noting, path) for path in recurrent_modules(blueprint.bind(blueprint.shapes))
        }
        jax.eval_shape(functools.partial(self._loss, runners=runners), blueprint.shapes, self.batch)
        if not calls:
            raise UserError(f"There is nothing to probe: the loss of the task {self.task.name} calls no Recurrent.")
        if repeated := [path for path, name in calls if calls.count((path, name)) > 1]:
            raise UserError(f"The loss calls the Recurrent {repeated[0]} more than once, which cannot be probed.")
        return list(dict.fromkeys(path for path, _ in calls))

    @functools.cached_property
    def _record(self) -> Any:
        def plainly(names: Sequence[str], *layer: Any) -> Any:
            return backends.run(*layer)

        def one(arrays: Params, batch: Any, path: str) -> Recording:
            # The other modules run as usual, so the gradient that arrives at this one is that of the whole model.
            others = dict.fromkeys(self._modules, plainly)
            module = recurrent_modules(self.task.blueprint.bind(arrays))[path]
            _, layers = record(lambda runner: self._loss(arrays, batch, others | {path: runner})[0], module.params)
            prefix = f"{path}/" if len(self._modules) > 1 else ""
            return [[dataclasses.replace(ran, name=prefix + ran.name) for ran in layer] for layer in layers]

        def every(arrays: Params, batch: Any) -> tuple[Array, list[Recording]]:
            total, count = self._loss(arrays, batch, dict.fromkeys(self._modules, plainly))
            return total / count, [one(arrays, batch, path) for path in self._modules]

        return jax.jit(every)

    def initial_arrays(self) -> Params:
        """The arrays from which training started."""
        fresh = jax.jit(functools.partial(initial_arrays, self.task))(np.uint32(self.task.config.seed))
        return fresh | fine_tuning.taken_arrays(self.task)

    def record(self, arrays: Params) -> Recorded:
        """Runs the batch through the model with these arrays."""
        # From the host, arrays have no placement, so those from a seed and from a checkpoint share one program.
        loss, whole = self._record(jax.device_get(arrays), self.batch)
        if self._attends:
            return Recorded(float(loss), list(map(without_outputs, whole)), whole)
        return Recorded(float(loss), whole, [])
