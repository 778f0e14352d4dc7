"""Which folder each point of a sweep trains in: one that holds its run already, or else a new one."""

import collections
import contextlib
import hashlib
import itertools
import json
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from gru_research.core.errors import UserError
from gru_research.training.config import Config
from gru_research.training.definition import Definition
from gru_research.training.directory import Identity, RunDirectory

_DEFAULTS = Config().entries()
# What may change while a run stays the same run. A data file's name may too, but in a sweep it tells points apart.
RESUMABLE = [key for key in Config().flat("free", "scoring") if not key.startswith("data.")]


class Folder(NamedTuple):
    """A run's directory, with the identity that is stored there, if any."""

    directory: RunDirectory
    identity: Identity | None


class _Stored(NamedTuple):
    """A run in the sweep's folder, with its settings and the step that it has reached."""

    directory: RunDirectory
    identity: Identity
    entries: dict[str, Any]
    reached: int


def _training(settings: dict[str, Any]) -> str:
    """The same for runs that train alike, however long. Defaults are left out, so a release may add settings."""
    changed = {key: value for key, value in settings.items() if key not in _DEFAULTS or value != _DEFAULTS[key]}
    return json.dumps({key: value for key, value in changed.items() if key not in RESUMABLE}, sort_keys=True)


def _resumable(settings: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(settings.get(key) for key in RESUMABLE)


def _as_typed(settings: dict[str, Any], inherited: Sequence[str]) -> Iterator[dict[str, Any]]:
    """The settings of an earlier release's run as a sweep may give them: it can leave out any that are `inherited`."""
    for count in range(len(inherited) + 1):
        for left_out in itertools.combinations(inherited, count):
            yield {key: value for key, value in settings.items() if key not in left_out}


def _stored_runs(root: RunDirectory) -> list[_Stored]:
    found = []
    for directory in root.runs():
        # A damaged run keeps its name, and its point reports the damage.
        with contextlib.suppress(UserError):
            identity = directory.identity()
            found.append(_Stored(directory, identity, identity.config.entries(), directory.reached()))
    return found


class _Index:
    """The runs in a sweep's folder, by how they train."""

    def __init__(self, root: RunDirectory) -> None:
        self.runs = _stored_runs(root)
        self._tables: dict[Hashable, dict[str, list[_Stored]]] = {}

    def same_as(self, definition: Definition, training: str) -> list[_Stored]:
        """Those with the effective settings and the code of `definition`."""
        view = definition.kind, definition.config.optimizer.functions, frozenset((*definition.unread, *definition.idle))
        if view not in self._tables:
            table = self._tables[view] = collections.defaultdict(list)
            for run in self.runs:
                settings = definition.effective(run.entries)
                for key in set(map(_training, _as_typed(settings, list(run.identity.inherited)))):
                    table[key].append(run)
        return [run for run in self._tables[view][training] if not definition.changed_code(run.identity)]


def assign_folders(root: RunDirectory, definitions: Sequence[Definition]) -> list[Folder]:
    """A folder for each definition. Those that are equal in all that has an effect share one."""
    keys, families = [], collections.defaultdict[tuple[str, ...], dict[tuple[Any, ...], Definition]](dict)
    for definition in definitions:
        settings = definition.effective(definition.config.entries())
        family = _training(settings), *(each.program for each in definition.code.values())
        families[family].setdefault(_resumable(settings), definition)
        keys.append((family, _resumable(settings)))

    index = _Index(root)
    taken, folders = {run.directory.path.name for run in index.runs}, {}
    for family, members in families.items():
        continued = _continued(members, index.same_as(next(iter(members.values())), family[0]))
        for resumable, definition in members.items():
            if run := continued.get(resumable):
                folders[family, resumable] = Folder(run.directory, run.identity)
                continue
            name = _free_name(definition.config, [family, resumable if len(members) > 1 else None], taken)
            taken.add(name)
            folders[family, resumable] = Folder(RunDirectory(root.path / name), None)
    return [folders[key] for key in keys]


def _continued(members: dict[tuple[Any, ...], Definition], runs: list[_Stored]) -> dict[tuple[Any, ...], _Stored]:
    """Pairs points that differ only in `RESUMABLE` settings with runs: first the most alike, then the furthest on."""
    pairs = []
    for (resumable, definition), run in itertools.product(members.items(), runs):
        if (left := run.identity.steps(definition.config) - run.reached) >= 0:
            theirs = _resumable(definition.effective(run.entries))
            differences = sum(a != b for a, b in zip(resumable, theirs, strict=True))
            pairs.append(((differences, left), resumable, run))
    chosen: dict[tuple[Any, ...], _Stored] = {}
    for _, resumable, run in sorted(pairs, key=lambda pair: pair[0]):
        if resumable not in chosen and all(run is not other for other in chosen.values()):
            chosen[resumable] = run
    return chosen


def _free_name(config: Config, identity: Any, taken: set[str]) -> str:
    model = config.model
    layer = re.sub(r"\W+", "_", model.cell if model.block == "plain" else f"{model.block}_{model.cell}")[:40]
    digests = (hashlib.sha256(json.dumps([identity, k]).encode()).hexdigest()[:10] for k in itertools.count())
    names = (f"{layer}-h{model.hidden_size}-s{config.seed}-{digest}" for digest in digests)
    return next(name for name in names if name not in taken)
