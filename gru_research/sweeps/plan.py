"""From a sweep to its runs: each point checked, given a folder, and compared with what that folder holds."""

import dataclasses
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gru_research.core.errors import UserError
from gru_research.core.files import write_whole
from gru_research.core.fingerprints import Fingerprint, libraries
from gru_research.core.mesh import one_abstract_device
from gru_research.core.text import PathLike
from gru_research.sweeps.folders import RESUMABLE, Folder, assign_folders
from gru_research.training import fine_tuning, version_1
from gru_research.training.config import Config
from gru_research.training.definition import Definition, Traced, inheriting, refuse_unread
from gru_research.training.directory import RunDirectory, identity_text
from gru_research.training.status import Status, StatusName, read_status, record_failure
from gru_research.training.task import make_task

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Point:
    """One point of a sweep, as it stood when it was last read.

    Attributes:
        overrides: What the sweep sets, as the config holds it, less what has no effect.
        workdir: Its run directory.
        code: What each piece of the user's code computed when the sweep was planned.
        results: The content of `results.json`, if it has finished.
        error: Why it diverged or failed.
    """

    overrides: dict[str, Any]
    config: Config = dataclasses.field(repr=False)
    workdir: str
    code: dict[str, Fingerprint] = dataclasses.field(repr=False)
    status: StatusName = "new"
    results: dict[str, Any] | None = dataclasses.field(default=None, repr=False)
    error: str | None = None

    @property
    def name(self) -> str:
        """The name of its folder."""
        return os.path.basename(self.workdir)

    @property
    def pending(self) -> bool:
        """Whether to train it. A failure may not come back, but a diverged run would diverge again."""
        return self.status not in ("finished", "diverged")

    def read(self) -> "Point":
        """The point as its folder now shows it."""
        directory = RunDirectory(self.workdir)
        status, error = read_status(directory, self.config)
        results = directory.results() if status == "finished" else None
        return dataclasses.replace(self, status=status, results=results, error=error)

    def record_failure(self, error: str, status: StatusName) -> None:
        """Writes why it failed."""
        record_failure(RunDirectory(self.workdir), Status(status, error), self.overrides)


def as_assignments(overrides: Mapping[str, Any]) -> str:
    """`key=value key=value`."""
    return " ".join(f"{key}={value}" for key, value in overrides.items())


def code_of(definition: Definition) -> dict[str, Fingerprint]:
    """Enough for another process to see whether it has the same code."""
    return {kind: Fingerprint(each.program, libraries()) for kind, each in definition.code.items()}


def definition_in(config: Config, workdir: PathLike | None = None, traced: Traced | None = None) -> Definition:
    """The definition of a run that is to be trained in `workdir`."""
    return Definition(config, fine_tuning.files_for(config, RunDirectory(workdir) if workdir else None), traced)


def plan(config: Config, sweep: Iterable[Mapping[str, Any]], workdir: PathLike) -> list[Point]:
    """The points of `sweep` in order, each checked. Those that train alike share a folder. Nothing is written."""
    root = RunDirectory(workdir)
    if root.exists():
        raise UserError(f"{root} holds a single run. A sweep needs a folder of its own.")
    if root.path.exists() and not root.path.is_dir():
        raise UserError(f"{root} is a file, not a folder.")
    given = list(sweep) if isinstance(sweep, Iterable) and not isinstance(sweep, str | Mapping) else []
    if not given or not all(isinstance(point, Mapping) for point in given):
        raise UserError('A sweep is a list of one or more {"dotted.key": value}, such as grid({"seed": [0, 1]}).')
    definitions, traced = [], Traced()
    for number, overrides in enumerate(given, 1):
        try:
            definitions.append(definition_in(config.override(overrides), traced=traced))
            _check_files(definitions[-1])
        except UserError as error:
            raise UserError(f"Point {number} of {len(given)} ({as_assignments(overrides)}): {error}") from error
    folders = assign_folders(root, definitions)
    _check_given(definitions, folders)
    points = [_point(*each).read() for each in zip(given, definitions, folders, strict=True)]
    _check_finished_inputs(points, definitions, folders)
    return points


def _point(overrides: Mapping[str, Any], definition: Definition, folder: Folder) -> Point:
    config = inheriting(definition.config, folder.identity) if folder.identity else definition.config
    keys = [*overrides, *(folder.identity.inherited if folder.identity else ())]
    shown = {key: config.value_of(key) for key in keys if key not in definition.idle and key not in definition.unread}
    return Point(shown, config, str(folder.directory), code_of(definition))


def _check_files(definition: Definition) -> None:
    for name, path in definition.config.data.files.items():
        if f"data.{name}" not in definition.unread and not os.path.exists(os.path.expanduser(path)):
            raise UserError(f"There is no file {path} (data.{name}).")


def _check_given(definitions: Sequence[Definition], folders: Sequence[Folder]) -> None:
    """Refuses a setting that no point's task reads, and says which others have no effect on some point."""
    new = [definition for definition, folder in zip(definitions, folders, strict=True) if not folder.identity]
    given = dict.fromkeys(key for definition in new for key in definition.given)
    tasks = [definition.kind.name for definition in definitions]
    refuse_unread((key for key in given if all(key in definition.unread for definition in definitions)), tasks)

    # A user's task has not said what it reads, but a sweep over what it ignores would compare a run with itself.
    own = [definition for definition in definitions if "task" in definition.code]
    entries = [definition.config.entries() for definition in own]
    varied = [key for key in given if key not in RESUMABLE and len({repr(each.get(key)) for each in entries}) > 1]
    if unseen := [key for key in varied if all(definition.unseen([key]) for definition in own)]:
        raise UserError(
            f"The sweep varies {unseen[0]}, which the task {own[0].kind.name} was not seen to read. If it does so "
            "later in training, read the setting in its __init__ too."
        )
    idle = {key: need for definition in new for key, need in definition.idle.items() if key in definition.given}
    for key, need in idle.items():
        _log.warning(f"{key} has no effect without {need}. Points that differ only in it there share one run.")


def _check_finished_inputs(points: list[Point], definitions: list[Definition], folders: list[Folder]) -> None:
    """Finished runs are skipped unopened, and would be compared with new ones as if they had read the same files."""
    current: dict[str, str] = {}
    for point, definition, (directory, stored) in zip(points, definitions, folders, strict=True):
        if point.status != "finished" or stored is None:
            continue
        data = stored.data
        if definition.config.data.files:
            if (key := repr(definition.config.data)) not in current:
                task = make_task(definition.kind, definition.config, definition.cell, one_abstract_device(), directory)
                current[key] = task.data_fingerprint()
            data = current[key]
        directory.check_inputs(stored, data, fine_tuning.origin_fingerprint(definition.config))


def pending(points: Sequence[Point]) -> list[Point]:
    """The points to train, each folder once."""
    runs = {point.workdir: point for point in points}
    todo = [point for point in runs.values() if point.pending]
    repeats = f" ({len(points) - len(runs):,} repeated points share theirs)" if len(runs) < len(points) else ""
    _log.info(f"{len(todo):,} of {len(runs):,} runs to train{repeats}.")
    return todo


def upgrade(points: Iterable[Point]) -> None:
    """Gives finished runs of format 1 today's fingerprint of their cell, so that they compare with those to come."""
    for point in {point.workdir: point for point in points if point.status == "finished" and point.code}.values():
        directory = RunDirectory(point.workdir)
        stored = directory.identity()
        if any(each.libraries == version_1.SOURCE_TEXT for each in stored.code.values()):
            identity = Definition(stored.config).identity(stored.data, "", 0, stored.inherited)
            write_whole(directory.path / "config.json", identity_text(identity).encode())
