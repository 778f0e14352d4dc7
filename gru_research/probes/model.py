"""A task's model as the probes run it: on one device, in float32, on a fixed batch."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import jaxpr_as_fun

from gru_research.core import fingerprints
from gru_research.models.model_def import Params
from gru_research.models.recurrent import Recurrent, recurrent_modules
from gru_research.probes.curves import Curve, Snapshot
from gru_research.probes.gradient import gradient_by_lag
from gru_research.probes.graph import Graph, graph_of, mark_layer
from gru_research.probes.options import NothingToProbe
from gru_research.probes.recording import Recording, record_graph
from gru_research.training import fine_tuning
from gru_research.training.feed import host_batch
from gru_research.training.objective import evaluation_dropout, fresh_carry, hyperparameters_of, objective
from gru_research.training.task import ProbeBatch, Task, initial_arrays

# Small gradients need float32, and a run may come from a machine with other devices and backends.
PORTABLE = {"model.precision": "float32", "model.backend": "auto", "mesh.data": 1, "mesh.vocab": 1}


class Recorded(NamedTuple):
    """The mean loss of a batch, and its recording. For a model that attends, there is another `with_attention`."""

    loss: float
    recording: Recording
    with_attention: Recording | None

    def snapshot(self) -> Snapshot:
        """The gradient in the top layer."""

        def top(recording: Recording) -> Curve:
            return gradient_by_lag(recording, [recording.top])[recording.top].total

        return Snapshot(top(self.recording), top(self.with_attention) if self.with_attention else None)


@dataclasses.dataclass(frozen=True)
class _Shared:
    """Wraps a traced function, and is equal to any other that computes the same."""

    key: Hashable
    value: Any = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=32)
def _first_seen(shared: _Shared) -> Any:
    """Runs that compute the same get one object, and with it the programs that were compiled for that."""
    return shared.value


def _taps(module: Recurrent) -> set[str]:
    return {*module.cell.layout.taps, *module.cell.layout.nested_taps}


class ProbedModel:
    """A task's model with a batch to probe it on.

    Args:
        task: The task, under `PORTABLE` settings.
        batch: From its `probe_batch`.
        clamp: Taps to hold at constants, in the probed layers only.
        cuts: Taps whose gradient to stop there.
    """

    def __init__(
        self, task: Task, batch: ProbeBatch, clamp: Mapping[str, float] | None = None, cuts: Sequence[str] = ()
    ) -> None:
        self.task, self._modules = task, batch.modules
        self._clamp, self._cuts = dict(clamp or {}), cuts
        self._batch, self._hyperparameters = host_batch(task, batch.batch), hyperparameters_of(task.config)
        self._attending = None if batch.with_attention is None else host_batch(task, batch.with_attention)
        self._graph, self._constants = self._trace()

    def _loss(self, arrays: Params, batch: Any, hyperparameters: Any) -> tuple[Array, Array]:
        """The summed loss and its count."""
        model, dropout = self.task.model_def.bind(arrays), self.task.config.model.dropout
        modules = {path: x for path, x in recurrent_modules(model).items() if path in (self._modules or [path])}
        for path, module in modules.items():
            module.runner = functools.partial(mark_layer, module=path)
        self._operate_on(list(modules.values()))
        noise, carry = evaluation_dropout(dropout.kind, dropout.horizontal), fresh_carry(self.task, arrays)
        _, outcome = objective(self.task, model, batch, carry, noise, hyperparameters)
        return outcome.sums["loss"], outcome.sums["weight"]

    def _operate_on(self, modules: Sequence[Recurrent]) -> None:
        """Modules may have different cells. A tap is changed in those that have it; one that none has is refused."""
        if not self._clamp and not self._cuts:
            return
        known = {tap for module in modules for tap in _taps(module)}
        for module in modules:
            foreign = known - _taps(module)
            clamps = {tap: value for tap, value in self._clamp.items() if tap not in foreign}
            module.cell = module.cell.clamp(**clamps).cut(*(tap for tap in self._cuts if tap not in foreign))

    def _trace(self) -> tuple[Graph, list[Array]]:
        shapes = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in self.task.model_def.shapes.items()}
        graph, constants = graph_of(self._loss, shapes, self._batch, self._hyperparameters)
        if not graph.calls:
            raise NothingToProbe(f"There is nothing to probe: the loss of the task {self.task.name} runs no cell.")
        key = fingerprints.hash_of(graph.closed), graph.calls, fingerprints.revision.value
        return _first_seen(_Shared(key, (graph, constants)))

    def initial_arrays(self) -> Params:
        """The arrays from which training started."""
        draw, seed = functools.partial(initial_arrays, self.task), np.uint32(self.task.config.seed)
        closed, shapes = jax.make_jaxpr(draw, return_shape=True)(seed)
        compiled: Callable[..., Any] = _first_seen(_Shared(fingerprints.hash_of(closed), jax.jit(jaxpr_as_fun(closed))))
        return jax.tree.unflatten(jax.tree.structure(shapes), compiled(seed)) | fine_tuning.taken_arrays(self.task)

    def _record(self, arrays: Params, batch: Any) -> tuple[float, Recording]:
        # From the host, arrays have no placement, so those from a seed and from a checkpoint share one program.
        given = jax.tree.leaves((jax.device_get(arrays), batch, self._hyperparameters))
        (total, count), recording = record_graph(self._graph, [*self._constants, *given])
        return float(total) / (float(count) or np.nan), recording

    def record(self, arrays: Params) -> Recorded:
        """Runs the batch through the model with these arrays."""
        attending = None if self._attending is None else self._record(arrays, self._attending)[1]
        return Recorded(*self._record(arrays, self._batch), attending)
