"""Opens trained runs. Nothing in a run directory is executed: a user's code comes from the file that they name."""

import dataclasses
import functools
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import jax

from gru_research.cells.catalogue import load_cells
from gru_research.cells.definition import CELLS, Cell
from gru_research.core import fingerprints
from gru_research.core.arguments import Count, Size, checked
from gru_research.core.errors import UserError
from gru_research.core.fingerprints import Computation
from gru_research.core.runtime import explaining_memory
from gru_research.core.text import PathLike
from gru_research.decoding.ensemble import Combination
from gru_research.models.model_def import ModelDef, Params
from gru_research.training import checkpoints, evaluation
from gru_research.training.computations import UserCode, configured_cell
from gru_research.training.config import TASKS, Config
from gru_research.training.definition import has_code, refuse_unread, unread_settings
from gru_research.training.directory import RunDirectory, find_runs
from gru_research.training.programs import Programs
from gru_research.training.status import read_status
from gru_research.training.task import Task, make_task

Parameters = Literal["best", "last", "averaged"]

_log = logging.getLogger(__name__)
# What `evaluate` may change: the data, and how the model runs and searches.
_EVALUATED = ("data.", "decode.", "model.backend", "model.precision", "model.remat", "model.gates.clamp.")
# The run's vocabularies have fixed these.
_FIXED = ("task", "tokenizer", "vocab_size", "min_count", "joint_vocabulary")


class StoredRun:
    """A run directory, opened for reading.

    Attributes:
        cell: The cell that it was trained with, before `model.gates`.
        kind: The class of its task.
        revision: Tells the user's task and block from their earlier forms.
    """

    def __init__(self, workdir: PathLike) -> None:
        self.directory = RunDirectory(workdir)
        self.identity = self.directory.identity()
        self.config, code = self.identity.config, self.identity.code
        self.cell = self._own_cell() if "cell" in code else CELLS.built_in[self.config.model.cell]
        self.kind = TASKS.find(self.config.data.task) if "task" in code else TASKS.built_in[self.config.data.task]
        traced, now = UserCode(self.kind, self.config, self.cell, self.directory), dict[str, Computation]()
        if self.config.model.has_own_block:
            now["block"] = traced.block()
        self._check("block", self.config.model.block, has_code(code, "block", now.get("block"), self.cell))
        if "task" in code:
            now["task"] = traced.task()
            self._check("task", self.config.data.task, has_code(code, "task", now["task"], self.cell))
        self.revision = tuple(each.program for each in now.values()) or None

    def _own_cell(self) -> Cell:
        cell = CELLS.find(self.config.model.cell)
        now = configured_cell(self.config, cell)
        self._check("cell", cell.name, has_code(self.identity.code, "cell", now, cell))
        return dataclasses.replace(cell, revision=now.program)

    def _check(self, kind: str, name: str, same: bool) -> None:
        if not same:
            raise UserError(
                f"{self.directory} was trained with another definition of the {kind} {name}. "
                "Pass that file as --cells=FILE.py."
            )

    def settings(self, changes: Mapping[str, Any]) -> Config:
        """Its config with `changes`, by default on one device."""
        # A backend that training asked for by name may not exist on this machine.
        config = self.config.override({"model.backend": "auto", "mesh.data": 1, "mesh.vocab": 1, **changes})
        config.data.options = config.typed_options("data.options", [self.kind.__init__])
        self.kind.check_config(config)
        return config

    def task(self, changes: Mapping[str, Any] | Config) -> Task:
        """Its task under other `settings`."""
        config = changes if isinstance(changes, Config) else self.settings(changes)
        with fingerprints.revision(self.revision):
            return make_task(self.kind, config, self.cell, config.mesh.build(), self.directory)

    def arrays(self, model_def: ModelDef, which: Parameters = "best") -> Params:
        """One set of parameters and other variables from the newest checkpoint, laid out for `model_def`."""

        def wanted(step: int, notes: Any) -> checkpoints.Tree:
            return {self.directory.best_entry(step) if which == "best" else which: model_def.shapes}

        with explaining_memory("Split the vocabulary over several devices with --mesh_vocab."):
            found = checkpoints.read_latest(self.directory, wanted)
        if found is None:
            raise UserError(f"{self.directory} has no checkpoint yet.")
        (arrays,) = found.arrays.values()
        return arrays


class Trained:
    """A trained run, as `load` gives it.

    Attributes:
        config: Its settings.
        model: Its NNX module, in `eval()` mode.
        task: Its task.
    """

    def __init__(self, run: StoredRun, parameters: Parameters = "best", shards: int = 1) -> None:
        self.run, self.directory, self.config = run, run.directory, run.config
        self.task = run.task({"mesh.vocab": shards})
        self.arrays = run.arrays(self.task.model_def, parameters)

    @functools.cached_property
    def model(self) -> Any:
        """The module with the trained arrays."""
        model = self.task.model_def.bind(self.arrays)
        model.eval()
        return model

    @checked
    def evaluate(
        self,
        input: PathLike | None = None,
        settings: Mapping[str, Any] | None = None,
        split: Literal["test", "valid"] = "test",
    ) -> dict[str, Any]:
        """The `loss`, the task's metrics, and its baselines.

        Args:
            input: A file to score in place of the test set.
            settings: Other settings of the data or of search, such as `{"data.length": 500}`.
            split: The set to score.
        """
        changes = dict(settings or {})
        if input is not None:
            changes, split = changes | self.run.kind.testing_on(input), "test"
        if fixed := [key for key in changes if not key.startswith(_EVALUATED) or key.endswith(_FIXED)]:
            raise UserError(
                f"{fixed[0]} is fixed by training. A run can be evaluated on other data, or by other search."
            )
        config = self.run.settings({"mesh.vocab": self.task.config.mesh.vocab, **changes})
        is_own = "task" in self.run.identity.code
        if not is_own:
            refuse_unread(unread_settings(config, self.task.setting_topics) & changes.keys(), [self.task.name])
        with explaining_memory("Lower data.batch_size or data.length."), config.noting_reads() as reads:
            task = self.run.task(config)
            self._check_fits(task.model_def, changes)
            with fingerprints.revision(self.run.revision):
                scores = evaluation.scores(task, Programs(), self.arrays, split)
        # A user's task has only now shown all that it reads.
        if is_own:
            if input is not None and not reads & self.run.kind.testing_on(input).keys():
                raise UserError(f"The task {task.name} never reads data.test_file, so it cannot score {input}.")
            refuse_unread(sorted(changes.keys() & config.flat().keys() - reads), [task.name])
        if not scores:
            raise UserError(f"{self.directory} has no {split} set. Name a file to score.")
        return scores | task.baselines()

    def _check_fits(self, model_def: ModelDef, changes: Mapping[str, Any]) -> None:
        if any(name not in self.arrays or x.shape != self.arrays[name].shape for name, x in model_def.shapes.items()):
            raise UserError(f"With {', '.join(changes)} changed, the model has other parameters than the trained one.")

    def predict(self, inputs: Any, encoding: str = "utf-8") -> list[Any]:
        """A prediction for each example: those in a file of that name, or those in a list or an array."""
        task = self.task.with_config(self.task.config.override({"data.encoding": encoding}), self.run.cell)
        with fingerprints.revision(self.run.revision):
            return list(task.predict(self.model, inputs))

    @checked
    def stream(self, prompt: str = "", length: Count = 200, temperature: float = 1.0, seed: Count = 0) -> Iterator[str]:
        """`length` pieces of text that continue `prompt`, as they are drawn. At `temperature` 0, the likeliest."""
        if temperature < 0:
            raise UserError(f"temperature must be at least 0, not {temperature}.")
        with fingerprints.revision(self.run.revision):
            pieces = iter(self.task.generate(self.model, prompt, length, temperature, seed))

        def next_piece() -> str | None:
            with fingerprints.revision(self.run.revision):
                return next(pieces, None)

        return iter(next_piece, None)

    def generate(self, prompt: str = "", length: int = 200, temperature: float = 1.0, seed: int = 0) -> str:
        """All that `stream` gives."""
        return "".join(self.stream(prompt, length, temperature, seed))


def _members_of(workdir: PathLike) -> list[StoredRun]:
    found = find_runs(workdir)
    if found[0].path == RunDirectory(workdir).path:
        return [StoredRun(workdir)]
    done = [run for run in found if read_status(run).name == "finished"]
    if not done:
        raise UserError(f"No run in {workdir} has finished.")
    if len(done) < len(found):
        _log.warning(f"Left out {len(found) - len(done)} of the {len(found)} runs in {workdir}, as not finished.")
    return [StoredRun(run.path) for run in done]


@checked
def load(
    workdir: PathLike | Sequence[PathLike],
    *,
    cells: PathLike | None = None,
    parameters: Parameters = "best",
    weights: Sequence[float] = (),
    combination: Combination = "probability",
    dictionary: PathLike | None = None,
    encoding: str = "utf-8",
    mesh_vocab: Size | None = None,
) -> Any:
    """Opens a run of any task as `Trained`. A translation run also translates, and several make an ensemble.

    Args:
        workdir: A run, a sweep's folder (which stands for its finished runs), or a list of those.
        cells: The file that defines the runs' own cells and tasks, unless they are defined already.
        parameters: The "best" by validation, the "last", or their moving average at the last step ("averaged").
        weights: The weight of each run in an ensemble.
        combination: The mean "probability", the mean "log_probability", or a "vote".
        dictionary: A Marian `lex.s2t` or a fast_align table, to use instead of the run's own dictionary.
        encoding: The encoding of that file.
        mesh_vocab: Devices that share the vocabulary; by default as in training, if there are so many.
    """
    if cells:
        load_cells(cells)
    workdirs = [workdir] if isinstance(workdir, str | os.PathLike) else list(workdir)
    runs = [run for each in workdirs for run in _members_of(each)]
    if not runs:
        raise UserError("Name at least one workdir.")
    if others := [run for run in runs if run.kind is not runs[0].kind]:
        raise UserError(f"{runs[0].directory} and {others[0].directory} were trained on different tasks.")
    trained_on = min(run.config.mesh.vocab for run in runs)
    shards = mesh_vocab or (trained_on if trained_on <= jax.device_count() else 1)
    choices: dict[str, Any] = {"weights": weights} if weights else {}
    choices |= {"combination": combination} if combination != "probability" else {}
    choices |= {"dictionary": dictionary, "encoding": encoding} if dictionary else {}
    return runs[0].kind.as_loaded([Trained(run, parameters, shards) for run in runs], **choices)
