"""Counts a model's parameters from shapes alone."""

import contextlib
import json
from typing import NamedTuple

from gru_research.cells.catalogue import find_cell
from gru_research.cells.state import Misfit
from gru_research.core.mesh import one_abstract_device
from gru_research.training import fine_tuning
from gru_research.training.config import TASKS, Config
from gru_research.training.task import Task, make_task

# The widths at which a cell works may lie this far apart.
_LONGEST_GAP = 256


class Fit(NamedTuple):
    """A width at which a model can be built, and its size there."""

    width: int
    parameters: int


class ParameterCounter:
    """Remembers its counts, and the data that they needed."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._tasks: list[tuple[dict[str, object], Task]] = []

    def next_fit(self, config: Config, least: int) -> Fit:
        """At the first width from `least` at which the cell and the block work."""
        last = least + _LONGEST_GAP
        for width in range(least, last):
            with contextlib.suppress(Misfit):
                return Fit(width, self.count(config, width))
        return Fit(last, self.count(config, last))

    def count(self, config: Config, hidden_size: int) -> int:
        """The parameters of the model of `config`, at that width."""
        # With a stated precision JAX opens no device, which the workers of a sweep will need.
        changes = {"model.hidden_size": hidden_size, "model.precision": "float32", "mesh.data": 1, "mesh.vocab": 1}
        config = config.override(changes).check()
        key = json.dumps([config.flat("result"), config.data.files])
        if key not in self._counts:
            self._counts[key] = self._task(config).model_def.size
        return self._counts[key]

    def _task(self, config: Config) -> Task:
        """The task of `config`. One whose `__init__` read only what is the same here is copied, to spare its data."""
        settings, cell = config.flat(), find_cell(config.model.cell)
        for read, known in self._tasks:
            if all(settings[key] == value for key, value in read.items()):
                return known.with_config(config, cell)
        with config.noting_reads() as reads:
            stored = fine_tuning.files_for(config, None)
            task = make_task(TASKS.find(config.data.task), config, cell, one_abstract_device(), stored)
        # Data that is read later, as the model is built, depends on these.
        self._tasks.append(({key: settings[key] for key in settings if key in reads or key.startswith("data.")}, task))
        return task
