"""The gradient against lag as training goes. A run keeps few checkpoints, so this is measured on the way."""

import json
import logging
import weakref

import jax

from gru_research.core.errors import UserError
from gru_research.probes.model import PORTABLE, ProbedModel
from gru_research.probes.options import SEQUENCES
from gru_research.training.directory import PROBE_STEPS
from gru_research.training.run import Run
from gru_research.training.state import TrainState
from gru_research.training.task import make_task

_log = logging.getLogger(__name__)
_models: weakref.WeakKeyDictionary[Run, ProbedModel | None] = weakref.WeakKeyDictionary()


def _model_of(run: Run) -> ProbedModel | None:
    if jax.process_count() > 1:
        raise UserError("Gradients cannot be recorded while training on several hosts. Probe the run afterwards.")
    config = run.config.override(PORTABLE)
    task = make_task(run.definition.kind, config, run.definition.cell, config.mesh.build(), run.directory)
    try:
        return ProbedModel(task, task.probe_batch(SEQUENCES, None))
    except UserError as error:
        # A sweep may hold a Transformer among its cells, and that must train all the same.
        _log.warning(f"No gradients are recorded in {run.directory}. {error}")
        return None


def record_gradients(run: Run, row: dict[str, float], state: TrainState) -> None:
    """A `watcher` for `train`, which saves the gradient by lag with each row of metrics, for `probe` to show."""
    if run not in _models:
        _models[run] = _model_of(run)
    if (model := _models[run]) is None:
        return
    # Tables that were split over devices may have more spare rows.
    last, model_def = jax.device_get(state.last_arrays()), model.task.model_def
    tables = {name: last[name][: len(model_def.shapes[name])] for name in model_def.tables}
    snapshot = model.record(last | tables).snapshot()
    (run.directory.path / PROBE_STEPS).mkdir(parents=True, exist_ok=True)
    run.directory.write(f"{PROBE_STEPS}/{run.step}.json", json.dumps(snapshot.to_json()))
