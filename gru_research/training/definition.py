"""A config together with the code that it names, as that code is now. It says whether a stored run is the same run."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from gru_research.cells.definition import CELLS, Cell
from gru_research.core import options
from gru_research.core.errors import UserError
from gru_research.core.fingerprints import Computation, Fingerprint
from gru_research.training import version_1
from gru_research.training.computations import UserCode, configured_cell
from gru_research.training.config import TASKS, Config
from gru_research.training.directory import Identity, RunDirectory
from gru_research.training.optimizer import OPTIMIZERS, SCHEDULES
from gru_research.training.task import Task

# What has been traced so far, by kind. The points of a sweep share one.
Traced = dict[str, list[Computation]]

# The setting that names each kind of code.
NAMED_BY = {
    "cell": "model.cell",
    "block": "model.block",
    "task": "data.task",
    "batches": "data.task",
    "optimiser": "optimizer.name",
    "schedule": "optimizer.schedule",
}

_log = logging.getLogger(__name__)
# The trainer reads these itself, whatever the task.
_TRAINERS = ("seed", "data.task", "model.uniform_init", "model.dropout.kind", "optimizer.", "train.", "mesh.data")


def unread_settings(config: Config, topics: Collection[str], reads: Collection[str] = ()) -> set[str]:
    """The settings of other `topics` than a task's, unless it was seen to read them."""
    return {leaf.key for leaf in config.leaves() if leaf.topic and leaf.topic not in topics and leaf.key not in reads}


def idle_settings(config: Config, reads: Collection[str] = ()) -> dict[str, str]:
    """The settings and entries of tables that other settings make idle, each with what it needs."""
    idle: dict[str, str] = {}
    for leaf in config.leaves():
        needs = leaf.field.metadata["needs"]
        if needs is None or leaf.key in reads:
            continue
        if isinstance(leaf.value, dict):
            idle |= {f"{leaf.key}.{entry}": needs.what for entry in leaf.value if not needs.holds(config, entry)}
        elif not needs.holds(config):
            idle[leaf.key] = needs.what
    return idle


def has_code(stored: Mapping[str, Fingerprint], kind: str, now: Computation | None, cell: Cell) -> bool:
    """Whether a run's code of one `kind` computes what `now` does. None stands for built-in code."""
    if now is None or kind not in stored:
        return now is None and kind not in stored
    if stored[kind].libraries == version_1.SOURCE_TEXT:
        return stored[kind].program == version_1.source_hash(cell)
    return now.matches(stored[kind])


class Definition:
    """All that a run is, short of its data. Making one checks `config`, and traces whatever is the user's own.

    Args:
        config: The settings.
        stored: The run whose vocabularies and other files the task uses.
        traced: What earlier definitions found, if no code can have changed since.

    Attributes:
        config: A checked copy.
        cell: The cell, before `model.gates`.
        kind: The class of the task.
        code: What each piece of the user's code computes, by the keys of `NAMED_BY`.
        given: The settings that the user gave.
        unread: The settings that the task never reads.
        idle: Those that other settings make idle, each with what it needs.
    """

    def __init__(self, config: Config, stored: RunDirectory | None = None, traced: Traced | None = None) -> None:
        self.config, self._traced = config.check(), {} if traced is None else traced
        self.given = self.config.given()
        self.cell, self.kind = CELLS.find(config.model.cell), TASKS.find(config.data.task)
        self.code: dict[str, Computation] = {}
        if not CELLS.is_built_in(self.cell):
            self._trace("cell", functools.partial(configured_cell, self.config, self.cell))
            self.cell = dataclasses.replace(self.cell, revision=self.code["cell"].program)
        code = functools.cache(lambda: UserCode(self.kind, self.config, self.cell, stored))
        if config.model.has_own_block:
            self._trace("block", lambda: code().block())
        if not TASKS.is_built_in(self.kind):
            self._trace("task", lambda: code().task())
            self._trace("batches", lambda: code().batches())
        optimizer, schedule = self.config.optimizer.functions
        if not OPTIMIZERS.is_built_in(optimizer):
            self._trace("optimiser", lambda: code().optimizer())
        if not SCHEDULES.is_built_in(schedule):
            self._trace("schedule", lambda: code().schedule())

        own = [self.code[kind] for kind in ("task", "batches") if kind in self.code]
        self._reads = {key for each in own for key in (*each.settings, *each.arguments)} - {"model.dropout.kind"}
        self.unread = unread_settings(self.config, self.kind.setting_topics, self._reads)
        self.idle = idle_settings(self.config, self._reads | self.unread)

    def _trace(self, kind: str, trace: Callable[[], Computation]) -> None:
        settings, known = self.config.flat(), self._traced.setdefault(kind, [])
        # Code is traced at one seed for all.
        same = (each for each in known if all(settings[k] == v for k, v in each.settings.items() if k != "seed"))
        if (found := next(same, None)) is None:
            known.append(found := trace())
        self.code[kind] = found

    @property
    def revision(self) -> tuple[str, ...] | None:
        """Tells this code from all its earlier forms, in JAX's caches and in ours. A cell has one of its own."""
        return tuple(each.program for kind, each in self.code.items() if kind != "cell") or None

    def unseen(self, keys: Iterable[str]) -> list[str]:
        """Those of `keys` that a user's task might read, and did not while it was traced."""
        if "task" not in self.code or self.kind.setting_topics is not Task.setting_topics:
            return []
        seen = (*_TRAINERS, *self._reads, *self.idle)
        return [key for key in keys if not any(key == each or key.startswith(each.rstrip(".") + ".") for each in seen)]

    def warn_of_idle(self) -> None:
        """Says which of the settings that the user gave have no effect."""
        for key in self.given:
            if key in self.idle:
                _log.warning(f"{key} has no effect here: it needs {self.idle[key]}.")
        if unseen := self.unseen(key for key in self.given if key not in self.unread):
            _log.warning(f"The task {self.kind.name} was not seen to read {', '.join(unseen)}.")

    @functools.cached_property
    def _option_defaults(self) -> dict[str, Any]:
        defaults = {
            f"{table}.{name}": default
            for table, functions in self.config.option_owners.items()
            for function in functions
            for name, default in options.defaults(function).items()
        }
        return defaults | {f"model.cell_options.{name}": value for name, value in self.cell.options.items()}

    def effective(self, entries: Mapping[str, Any]) -> dict[str, Any]:
        """Those of a config's `entries` that have an effect on this run, less options at their default."""
        defaults = self._option_defaults
        # One optimiser may have two names.
        if name := getattr(OPTIMIZERS.get(entries["optimizer.name"]), "__name__", None):
            entries = {**entries, "optimizer.name": name}
        return {
            key: value
            for key, value in entries.items()
            if key not in self.unread and key not in self.idle and not (key in defaults and defaults[key] == value)
        }

    def changed_code(self, stored: Identity) -> list[str]:
        """The kinds of code in which a stored run differs."""
        return [kind for kind in NAMED_BY if not has_code(stored.code, kind, self.code.get(kind), self.cell)]

    def difference(self, stored: Identity) -> str | None:
        """How a stored run differs from this one in its settings or code, if it does."""
        old, new = (self.effective(config.entries("result", "number")) for config in (stored.config, self.config))
        changed = [
            f"{key} is {_shown(old, key)} there and {_shown(new, key)} here"
            for key in new | old
            if _shown(old, key) != _shown(new, key)
        ]
        if changed:
            return f"another config: {'; '.join(changed[:5])}"
        if kinds := self.changed_code(stored):
            name = self.config.value_of(NAMED_BY[kinds[0]])
            return (
                f"other batches of the task {name}"
                if kinds[0] == "batches"
                else f"another definition of the {kinds[0]} {name}"
            )
        return None

    def identity(self, data: str, origin: str, steps_per_epoch: float, inherited: dict[str, Any]) -> Identity:
        """What to store."""
        code = {kind: each.fingerprint for kind, each in self.code.items()}
        metric, idle = self.kind.selection(self.config), sorted({*self.unread, *self.idle})
        return Identity(self.config, data, code, origin, metric, idle, inherited, steps_per_epoch)


def _shown(settings: Mapping[str, Any], key: str) -> str:
    return repr(settings[key]) if key in settings else "not set"


def inheriting(config: Config, stored: Identity) -> Config:
    """`config` with what a stored run has `inherited`, wherever `config` leaves that at its default."""
    if not stored.inherited or config.optimizer.name != stored.config.optimizer.name:
        return config
    entries, defaults = config.entries(), Config().entries()
    unset = [key for key in stored.inherited if not entries.get(key) or entries[key] == defaults.get(key)]
    return config.override({key: stored.inherited[key] for key in unset})


def refuse_unread(keys: Iterable[str], tasks: Iterable[str]) -> None:
    """Raises for settings that the user gave in vain."""
    if keys := list(keys):
        names = " or ".join(dict.fromkeys(tasks))
        raise UserError(f"data.task={names} never reads {', '.join(keys)}. Leave {'them' if keys[1:] else 'it'} out.")
