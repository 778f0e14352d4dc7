"""Adaptive search with Optuna: each trial is an ordinary run, and poor ones are stopped early."""

import contextlib
import hashlib
import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

from gru_research.core.arguments import Size, checked
from gru_research.core.errors import UserError
from gru_research.core.text import PathLike
from gru_research.sweeps.folders import RESUMABLE
from gru_research.sweeps.jobs import Pruned, run_job
from gru_research.sweeps.plan import Point, plan
from gru_research.sweeps.points import Range, Space, choices
from gru_research.training.config import TASKS, Config
from gru_research.training.directory import JOURNAL, RunDirectory

_log = logging.getLogger(__name__)


def corners(space: Space) -> list[dict[str, Any]]:
    """Points that try both ends of every range and every listed value, to check a space before any work."""
    if not isinstance(space, dict) or not space:
        raise UserError('A space is a dict such as {"optimizer.learning_rate": Range(1e-4, 1e-2, log=True)}.')
    if free := [key for key in space if key in RESUMABLE]:
        raise UserError(f"{free[0]} does not name a run, so a search cannot vary it. Set it in get_config().")
    ends = {
        key: values.examples() if isinstance(values, Range) else choices(key, values) for key, values in space.items()
    }
    return [{key: each[k % len(each)] for key, each in ends.items()} for k in range(max(map(len, ends.values())))]


@checked
def run_search(
    config: Config,
    space: Mapping[str, Any],
    workdir: PathLike,
    trials: Size,
    metric: str | None = None,
    probe: bool = False,
) -> list[Point]:
    """Trains in this process until the search has `trials` trials, and returns them all in order.

    Args:
        config: What the trials change. Its seed is also the sampler's.
        space: A `Range` or a list for each key.
        workdir: The search's folder, on a disk. A second call continues the search.
        trials: How many in all, those of earlier calls included.
        metric: Any that `train.select` could name, such as "valid_accuracy"; by default the validation loss. A trial
            stops when its best so far is worse than the median at that step.
        probe: Whether each run records its gradient by lag with each row of metrics.
    """
    try:
        import optuna
        from optuna.storages.journal import JournalFileBackend, JournalStorage
    except ImportError:
        raise UserError("Adaptive search needs Optuna: pip install optuna.") from None
    name, direction = TASKS.find(config.data.task).selection(config.override({"train.select": metric or "loss"}))
    metric, tried, root = f"valid_{name}", plan(config, corners(space), workdir), RunDirectory(workdir)
    if not root.is_local:
        raise UserError("Adaptive search appends to a journal, so its workdir must be on a disk.")
    # Listed values as the config holds them, since the journal takes only plain ones.
    space = {
        key: values if isinstance(values, Range) else list(dict.fromkeys(point.config.value_of(key) for point in tried))
        for key, values in space.items()
    }
    states = optuna.trial.TrialState
    # Scores from another config, cell, space or length of training must not steer this search.
    settings = [point.config.entries("result", "number", "scoring") | point.config.data.files for point in tried]
    code = [[each.program for each in point.code.values()] for point in tried]
    identity = repr((_changed(settings), code, space, config.train.steps, config.train.epochs, metric))
    with root.locked(), _quiet(optuna):
        study = optuna.create_study(
            study_name=hashlib.sha256(identity.encode()).hexdigest()[:10],
            storage=JournalStorage(JournalFileBackend(os.fspath(root.path / JOURNAL))),
            direction="maximize" if direction == "max" else "minimize",
            pruner=optuna.pruners.MedianPruner(n_startup_trials=4),
            load_if_exists=True,
        )
        for number in range(trials):
            if number == len(study.get_trials(deepcopy=False)):
                # A seed for each trial, so that a search that was interrupted asks what an unbroken one would.
                study.sampler = optuna.samplers.TPESampler(seed=(config.seed * 1_000_003 + number) % 2**32)
                study.ask()
            stored = study.get_trials(deepcopy=False)[number]
            if stored.state == states.RUNNING:
                trial = optuna.Trial(study, stored._trial_id)
                (point,) = plan(config, [{key: _suggest(trial, key, space[key]) for key in space}], workdir)
                point = _train(trial, point, metric, probe)
                if point.results:
                    study.tell(trial, point.results[metric])
                else:
                    # A run that diverged counts as pruned, since the sampler learns nothing from a failure.
                    study.tell(trial, state=states.FAIL if point.status == "failed" else states.PRUNED)
        return plan(config, [trial.params for trial in study.trials], workdir)


def _changed(settings: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Defaults are left out, so that a search goes on in a release that has more settings."""
    defaults = Config().entries()
    return [{key: value for key, value in each.items() if defaults.get(key) != value} for each in settings]


@contextlib.contextmanager
def _quiet(optuna: Any) -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)


def _suggest(trial: Any, key: str, values: Any) -> Any:
    if not isinstance(values, Range):
        return trial.suggest_categorical(key, values)
    if values.whole:
        return trial.suggest_int(key, int(values.low), int(values.high), log=values.log)
    return trial.suggest_float(key, values.low, values.high, log=values.log)


def _train(trial: Any, point: Point, metric: str, probe: bool) -> Point:
    """A run that was interrupted, or that an earlier trial chose too, has some scores already."""
    told: set[int] = set(trial.study.get_trials(deepcopy=False)[trial.number].intermediate_values)

    def report(row: dict[str, Any]) -> None:
        if metric in row and row["step"] not in told:
            told.add(row["step"])
            trial.report(row[metric], row["step"])

    def watch(run: Any, row: dict[str, Any], state: Any) -> None:
        report(row)
        if metric in row and run.train.steps // 5 <= row["step"] < run.train.steps and trial.should_prune():
            raise Pruned(f"At step {row['step']:,} its {metric}, {row[metric]:.4g}, was worse than the median.")

    for row in RunDirectory(point.workdir).metrics():
        report(row)
    run_job([point], probe=probe, watcher=watch)
    point = point.read()
    if point.results and metric not in point.results:
        scores = ", ".join(name for name in point.results if name.startswith("valid_"))
        advice = f"It has {scores}" if scores else "Give it a validation set, or set data.holdout"
        raise UserError(f"The task {point.config.data.task} gave no {metric} for adaptive search. {advice}.")
    return point
