"""One run between its steps: metrics, validation, early stopping, checkpoints and results."""

import contextlib
import dataclasses
import importlib.metadata
import json
import logging
import math
import platform
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gru_research.core import cluster, fingerprints
from gru_research.core.errors import UserError, unknown
from gru_research.core.mesh import VOCAB
from gru_research.core.text import PathLike
from gru_research.models.model_def import Params
from gru_research.training import checkpoints, contract, evaluation, fine_tuning, version_1
from gru_research.training.admission import check_directory, define_run
from gru_research.training.config import Config
from gru_research.training.definition import Traced
from gru_research.training.directory import FORMAT_VERSION, UNCHANGED, RunDirectory, rescores
from gru_research.training.metrics import MetricsLog
from gru_research.training.objective import means_of
from gru_research.training.programs import shared_programs
from gru_research.training.state import TrainState
from gru_research.training.status import read_status
from gru_research.training.task import make_task
from gru_research.training.update import Update

_log = logging.getLogger(__name__)
_LIBRARIES = ("gru_research", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "sacrebleu")
# The settings of the loop that no compiled program depends on.
_ON_THE_HOST = ("train.valid_every", "train.valid_epochs", "train.patience", "train.select", "train.init_from")

_copy = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree))


class Diverged(UserError):
    """Training met a loss or gradient that is not finite."""


@dataclasses.dataclass
class Progress:
    """What a checkpoint holds besides arrays.

    Attributes:
        best: The best scores of any scheduled validation. The extra one at the end of a run does not count here, so
            that an extended run equals an unbroken one.
        stale: Scheduled validations since then.
        rate_scale: What plateaus have left of the learning rate.
        tokens: Targets trained on in steady state, during `seconds`.
        step_bytes: The most memory that a compiled step needs on one device.
        backends: What ran the recurrence, and why.
    """

    best: dict[str, float] = dataclasses.field(default_factory=dict)
    best_step: int = 0
    stale: int = 0
    rate_scale: float = 1.0
    tokens: float = 0.0
    seconds: float = 0.0
    compile_seconds: float = 0.0
    step_bytes: int = 0
    backends: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    format_version: int = FORMAT_VERSION


class Run:
    """A run, locked until `resources` closes. Making one checks everything before it writes anything.

    Args:
        config: Its settings.
        workdir: Its directory.
        resources: Holds its lock and its open files.
        traced: What the other runs of its pack found out about the user's code.
        in_sweep: As for `define_run`.

    Attributes:
        train: The settings of the loop, all in steps.
        metric: What chooses the best parameters, and whether "min" or "max" is best.
    """

    def __init__(
        self, config: Config, workdir: PathLike, resources: contextlib.ExitStack, traced: Traced, in_sweep: bool
    ) -> None:
        self.directory, self._resources = RunDirectory(workdir), resources
        self.definition, self._stored = define_run(config, self.directory, traced, in_sweep)
        self.config = config = self.definition.config
        self.metric, files = self.definition.kind.selection(config), fine_tuning.files_for(config, self.directory)
        if self._stored:
            resources.enter_context(self.directory.locked())
        with fingerprints.revision(self.definition.revision):
            self.task = make_task(self.definition.kind, self.config, self.definition.cell, config.mesh.build(), files)
            self.train = self.config.train.in_steps(self.task.steps_per_epoch())
            self._data, self._origin = self.task.data_fingerprint(), fine_tuning.origin_fingerprint(config)
            contract.check_batches(self.task, self.train.steps * self.train.accumulate)
        if not self._stored:
            resources.enter_context(self.directory.locked())
            # Another process may have come and gone meanwhile.
            self._stored = self.directory.identity() if self.directory.exists() else None
            check_directory(self.definition, self.directory, self._stored)
        self._check_progress()
        self.progress, self.step = Progress(), 0
        self._best: Params = {}
        self._last_scores: dict[str, float] | None = None

    def _check_progress(self) -> None:
        if not self._stored:
            return
        self.directory.check_inputs(self._stored, self._data, self._origin)
        if (reached := self.directory.reached()) > self.train.steps:
            raise UserError(
                f"{self.directory} holds a run of {reached:,} steps, which cannot go back to "
                f"train.steps={self.train.steps}. {UNCHANGED}"
            )

    @property
    def is_complete(self) -> bool:
        """Whether there is nothing left to train or to score."""
        return self._stored is not None and read_status(self.directory, self.config).name == "finished"

    @property
    def stopped_early(self) -> bool:
        """Whether validation has run out of patience."""
        return 0 < self.train.patience <= self.progress.stale

    def is_due(self, every: int) -> bool:
        """Whether something that comes after `every` so many steps comes now."""
        return every > 0 and self.step > 0 and self.step % every == 0

    def update(self, pack: Sequence[Config] = ()) -> Update:
        """Its step, alone or as the first of a `pack`."""
        return Update(self.task, self._sums, shared_programs(self.program_key), pack)

    def begin(self) -> TrainState:
        """The state of the last checkpoint, or a fresh one."""
        task, (program, self._sums) = self.task, contract.trace_loss(self.task)
        static = {key: value for key, value in self.config.flat("result").items() if key not in _ON_THE_HOST}
        settings = json.dumps([static, task.steps_per_epoch(), self.config.model.backend, self.config.model.remat])
        self.program_key: Hashable = (task.name, task.model_def, program, self.definition.revision, settings)
        update = self.update()
        if task.partition_of(0) or task.mesh.shape[VOCAB] > 1:
            update.check_rows()
        state = self._resume(update.shapes) or update.start(fine_tuning.taken_arrays(task))
        self._store_identity()
        self._metrics = MetricsLog(self.directory, self.step, self._rows_of_unbroken_run(state))
        self._resources.callback(self._metrics.close)
        self._checkpoints = checkpoints.CheckpointWriter(self.directory, self.step)
        self._resources.callback(self._checkpoints.close)
        return state

    def _resume(self, like: TrainState) -> TrainState | None:
        shapes = like.entries() | {"best": like.last_arrays()}
        found = checkpoints.read_latest(
            self.directory,
            lambda _, notes: version_1.old_entries(shapes) if version_1.is_old_checkpoint(notes) else shapes,
        )
        if found is None:
            return None
        entries, notes = found.arrays, found.notes
        if version_1.is_old_checkpoint(notes):
            entries, notes = version_1.migrate_checkpoint(entries, notes, shapes)
        self.step, self.progress, self._best = found.step, Progress(**notes), entries["best"]
        _log.info(f"Resuming {self.directory} from step {self.step:,}.")
        return TrainState.of_entries(entries, self.task.model_def)

    def _store_identity(self) -> None:
        directory, stored = self.directory, self._stored
        origin, inherited = (stored.origin, stored.inherited) if stored else (self._origin, {})
        identity = self.definition.identity(self._data, origin, self.task.steps_per_epoch(), inherited)
        with cluster.together():
            # Scores must never stand beside settings that did not give them.
            if stored and directory.writes and rescores(stored, self.config):
                (directory.path / "results.json").unlink(missing_ok=True)
            directory.save_identity(identity)
            if self.task.stored is not directory:
                self.task.store_files(directory)
        with cluster.together():
            if directory.writes:
                return
            # A listing, because NFS remembers for a while that a file did not exist.
            if not any(file.name == "config.json" for file in directory.path.iterdir()):
                raise UserError(f"The hosts do not see the same {directory}. Use a shared disk or a gs:// bucket.")
            self._stored = directory.identity()
            check_directory(self.definition, self.directory, self._stored)
            self._check_progress()

    def _rows_of_unbroken_run(self, state: TrainState) -> list[dict[str, Any]]:
        """The rows of metrics up to this step, less what only ending here added."""
        rows = [row for row in self.directory.metrics() if row["step"] <= self.step]
        if rows and rows[-1]["step"] == self.step and not self.is_due(self.train.valid_every):
            last = {name: value for name, value in rows.pop().items() if not name.startswith("valid_")}
            rows += [] if state.window["steps"] else [last]
        return rows

    def _scores(self, arrays: Params, split: str) -> dict[str, Any]:
        found = evaluation.scores(self.task, shared_programs(self.program_key), arrays, split)
        if found and self.metric[0] not in found:
            raise unknown(f"metric of the task {self.task.name}:", self.metric[0], found)
        return {f"{split}_{name}": value for name, value in found.items()}

    def _beats_best(self, scores: dict[str, float]) -> bool:
        def merit(scores: dict[str, float]) -> list[float]:
            name, direction = self.metric
            values = scores[f"valid_{name}"] * (1 if direction == "max" else -1), -scores["valid_loss"]
            return [-math.inf if math.isnan(value) else value for value in values]

        return bool(scores) and (not self.progress.best or merit(scores) > merit(self.progress.best))

    def validate(self, state: TrainState) -> dict[str, float]:
        """Scores the averaged parameters. On schedule, it keeps them if they are the best so far."""
        found = self._scores(state.averaged_arrays(), "valid")
        progress, scores = self.progress, {name: value for name, value in found.items() if isinstance(value, float)}
        if not self.is_due(self.train.valid_every):
            self._last_scores = scores
        elif self._beats_best(scores):
            progress.best, progress.best_step, progress.stale = scores, self.step, 0
            self._best = _copy(state.averaged_arrays())
        elif scores:
            progress.stale += 1
            if progress.stale % self.config.optimizer.plateau_patience == 0:
                progress.rate_scale *= self.config.optimizer.plateau_factor
        return scores

    def log(self, window: dict[str, Any], layers: list[str], scores: dict[str, float]) -> dict[str, float]:
        """Writes a row with `scores`, and with means over the steps in `window` if there are any."""
        row: dict[str, Any] = dict(scores)
        if steps := window["steps"]:
            row = means_of(window) | row
            row |= {"learning_rate": window["learning_rate"] / steps, "gradient_norm": window["gradient_norm"] / steps}
            row["clipped_share"] = window["clipped"] / steps
            row |= {f"gradient_norm/{name}": norm / steps for name, norm in zip(layers, window["layers"], strict=True)}
        row = {"step": self.step} | {name: float(value) for name, value in row.items()}
        self._metrics.add(row)
        return row

    def _scheduled_best(self, state: TrainState) -> Params:
        return self._best if self.progress.best else state.averaged_arrays()

    def save(self, state: TrainState) -> None:
        """Starts a checkpoint."""
        self._metrics.flush()
        entries = state.entries() | {"best": self._scheduled_best(state)}
        self._checkpoints.save(checkpoints.Checkpoint(self.step, entries, dataclasses.asdict(self.progress)))

    def finish(self, state: TrainState, update: Update) -> dict[str, Any]:
        """Saves, tests the best parameters, and writes `results.json`."""
        # A run that resumes at its last step takes no step after which to validate.
        if self._last_scores is None and self.step and not self.is_due(self.train.valid_every):
            self.log(jax.device_get(state.window), update.layers, self.validate(state))
        self.save(state)
        best, scores, best_step = self._scheduled_best(state), self.progress.best, self.progress.best_step
        if not scores or self._beats_best(self._last_scores or {}):
            best, scores, best_step = state.averaged_arrays(), self._last_scores or {}, self.step
        status = "stopped_early" if self.stopped_early else "finished"
        results = {"status": status, "steps": self.step, "best_step": best_step, "metric": list(self.metric)}
        results |= scores | self._scores(best, "test") | self.task.baselines()
        results |= self.task.further_results(self.task.model_def.bind(best), self.directory) | self._setting(update)
        self._checkpoints.wait()
        with cluster.together():
            self.directory.save_results(results)
        return results

    def diverge(self, step: int, culprit: str, update: Update) -> Diverged:
        """Records that update number `step` was not finite."""
        self._checkpoints.wait()
        saved = self.directory.checkpoint_steps()
        kept = f"The checkpoint of step {saved[0]} is kept." if saved else "No checkpoint had been saved."
        message = (
            f"Training diverged at step {step}: the loss or its gradient is non-finite, first in {culprit}. {kept} "
            "Try a lower optimizer.learning_rate or optimizer.clip_norm, in a new workdir."
        )
        # The results of a run that was extended still describe its best parameters, if it has saved no later ones.
        earlier = self.directory.results() or {}
        earlier = earlier if saved[:1] == [earlier.get("steps")] else {}
        with cluster.together():
            self.directory.save_results(
                earlier | {"status": "diverged", "steps": step, "error": message} | self._setting(update)
            )
        return Diverged(message)

    def _setting(self, update: Update) -> dict[str, Any]:
        progress, mesh = self.progress, self.task.mesh
        return {
            "parameters": self.task.model_def.size,
            "target_tokens_per_second": progress.tokens / progress.seconds if progress.seconds else None,
            "train_seconds": progress.seconds,
            "compile_seconds": progress.compile_seconds,
            "step_memory_bytes": progress.step_bytes,
            "device": mesh.devices.flat[0].device_kind,
            "devices": mesh.size,
            "packed": update.packed,
            "backend": "+".join(dict.fromkeys(backend for backend, _ in progress.backends)) or "none",
            "backend_reason": "; ".join(reason for _, reason in progress.backends) or "no recurrent step was taken",
            "versions": {"python": platform.python_version()}
            | {name: importlib.metadata.version(name) for name in _LIBRARIES},
        }
