"""The gradient against lag as training goes. A run keeps few checkpoints, so this is measured on the way."""

import json
import weakref
from typing import Any, NamedTuple

import jax
import numpy as np

from gru_research.core.errors import UserError
from gru_research.probes.findings import plain
from gru_research.probes.gradient import Curve
from gru_research.probes.model import PORTABLE, SEQUENCES, Recorded, Subject, gradients
from gru_research.training.directory import RunDirectory
from gru_research.training.run import Run
from gru_research.training.state import State
from gru_research.training.task import make_task

# One file a step: a resumed run then replaces the steps that it repeats, on a disk or in a bucket.
_FOLDER = "probe/steps"

_subjects: weakref.WeakKeyDictionary[Run, Subject] = weakref.WeakKeyDictionary()


class Snapshot(NamedTuple):
    """The gradient by lag in the top layer's forward direction, at one moment of training."""

    gradient: Curve
    with_attention: Curve | None

    @classmethod
    def of(cls, recorded: Recorded) -> "Snapshot":
        """From one pass of a subject."""
        without, attending = (gradients(each[-1:]) for each in (recorded.recordings, recorded.attending))
        return cls(without[recorded.top].total, attending[recorded.top].total if attending else None)

    def to_json(self) -> dict[str, Any]:
        """Plain data."""
        return plain(self.gradient) | {"with_attention": plain(self.with_attention)}


def _subject_of(run: Run) -> Subject:
    if jax.process_count() > 1:
        raise UserError("Gradients cannot be recorded while training on several hosts. Probe the run afterwards.")
    config = run.config.override(PORTABLE)
    return Subject(
        make_task(run.definition.kind, config, run.definition.cell, config.mesh.build(), run.directory), SEQUENCES
    )


def record_gradients(run: Run, row: dict[str, float], state: State) -> None:
    """A `watcher` for `train`, which saves the gradient by lag with each row of metrics, for `probe` to show."""
    if run not in _subjects:
        _subjects[run] = _subject_of(run)
    subject = _subjects[run]
    # Tables that were split over devices may have more spare rows.
    last, blueprint = jax.device_get(state.last_arrays()), subject.task.blueprint
    tables = {name: last[name][: len(blueprint.shapes[name])] for name in blueprint.tables}
    snapshot = Snapshot.of(subject.record(last | tables))
    (run.directory.path / _FOLDER).mkdir(parents=True, exist_ok=True)
    run.directory.write(f"{_FOLDER}/{run.step}.json", json.dumps(snapshot.to_json()))


def _curve(stored: dict[str, Any]) -> Curve:
    log10, status = np.array(stored["log10_gradient_norm"], np.float64), np.array(stored["status"])
    vanished = np.isnan(log10) & (status != "not_finite")
    return Curve(np.where(vanished, -np.inf, log10), vanished & (status == "underflow"))


def read_history(directory: RunDirectory) -> dict[int, Snapshot]:
    """What `record_gradients` saved, by step."""
    folder, history = directory.path / _FOLDER, {}
    for path in folder.glob("[0-9]*.json") if folder.exists() else ():
        try:
            stored = json.loads(path.read_bytes())
            attending = stored["with_attention"] and _curve(stored["with_attention"])
            history[int(path.stem)] = Snapshot(_curve(stored), attending)
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged ({error}). Delete it.") from error
    return dict(sorted(history.items()))
