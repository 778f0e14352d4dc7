"""A run directory: data only, each file whole or absent, and one writer at a time."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from etils import epath

from gru_research.core import locks
from gru_research.core.cloud import as_path
from gru_research.core.errors import UserError
from gru_research.core.files import remove_partial_files, write_whole
from gru_research.core.fingerprints import Fingerprint
from gru_research.core.text import PathLike
from gru_research.training import version_1
from gru_research.training.config import Config

FORMAT_VERSION = 2
FAILURE = "failure.json"
JOURNAL = "optuna.jsonl"
PROBES = "probe"
# One file a step: a resumed run then replaces the steps that it repeats, on a disk or in a bucket.
PROBE_STEPS = "probe/steps"
UNCHANGED = "Choose another workdir; this one is unchanged."
_OURS = ("checkpoints", "metrics.jsonl", "results.json", "tensorboard")
_PROBE_FILE = re.compile(r"(findings|gradient|training|jacobian|gates|heat_map)(-.*)?\.(json|png|pdf|svg)")


@dataclasses.dataclass(frozen=True)
class Identity:
    """What `config.json` holds: all that makes a run the same run, and all that a report needs in order to read it.

    Attributes:
        data: The fingerprint of the data.
        code: That of each piece of the user's code: "cell", "block", "task", "batches", "optimiser" and "schedule".
        origin: That of the parameters which `train.init_from` gave.
        metric: What chooses the best parameters, and whether "min" or "max" is best.
        idle: The settings that have no effect on this run. None: it did not record them.
        inherited: Settings that make today's code train it as the release that started it would.
        steps_per_epoch: 0 if its task has no epochs.
    """

    config: Config
    data: str = ""
    code: dict[str, Fingerprint] = dataclasses.field(default_factory=dict)
    origin: str = ""
    metric: Sequence[str] = ("loss", "min")
    idle: Sequence[str] | None = ()
    inherited: dict[str, Any] = dataclasses.field(default_factory=dict)
    steps_per_epoch: float = 0

    def to_json(self) -> dict[str, Any]:
        """Plain data, with the settings at the top level."""
        parts = dataclasses.asdict(self)
        settings, fingerprints = parts.pop("config"), {name: parts.pop(name) for name in ("data", "origin", "code")}
        return {"format_version": FORMAT_VERSION, **settings, **parts, "fingerprints": fingerprints}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Identity":
        """The inverse of `to_json`."""
        settings = {name: value for name, value in stored.items() if name != "format_version"}
        parts = {name: settings.pop(name) for name in ("metric", "idle", "inherited", "steps_per_epoch")}
        parts |= settings.pop("fingerprints")
        parts["code"] = {kind: Fingerprint(**each) for kind, each in parts["code"].items()}
        return cls(Config().with_tree(settings | parts["inherited"]), **parts)

    def steps(self, config: Config) -> int:
        """How many steps `config` asks of this run."""
        return config.train.in_steps(self.steps_per_epoch).steps


class RunDirectory:
    """The files of one run, on a disk or in a bucket. Making one touches nothing."""

    def __init__(self, path: PathLike) -> None:
        if not os.fspath(path):
            raise UserError("The workdir's name is empty.")
        self.is_local, self.path = "://" not in os.fspath(path), as_path(path)
        self.checkpoints = self.path / "checkpoints"
        self.check_lock: Callable[[], None] = lambda: None

    def __str__(self) -> str:
        return os.fspath(self.path)

    @property
    def writes(self) -> bool:
        """Whether this process is the one, among the hosts of a run, that writes all but the checkpoints."""
        return jax.process_index() == 0

    def exists(self) -> bool:
        """Whether a run was started here."""
        return (self.path / "config.json").exists()

    def runs(self) -> list["RunDirectory"]:
        """The runs directly inside it, as in a sweep's folder. Some may have failed before they started."""
        inside = (RunDirectory(path) for path in sorted(self.path.iterdir())) if self.path.is_dir() else ()
        return [run for run in inside if run.path.is_dir() and (run.exists() or (run.path / FAILURE).exists())]

    def check_free(self, names: Sequence[str]) -> None:
        """Refuses to start a run where it would hide a sweep, or overwrite one of its own files or of `names`."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self} is a file, not a folder.")
        if taken := [name for name in (*_OURS, *names) if (self.path / name).exists()]:
            raise UserError(f"{self} holds {taken[0]} but no config.json. Choose another workdir.")
        if (self.path / JOURNAL).exists() or any(run.is_ours() for run in self.runs()):
            raise UserError(
                f"{self} holds a sweep or other runs, which a run there would hide. Choose another workdir."
            )

    def check_inputs(self, stored: Identity, data: str, origin: str) -> None:
        """Refuses to go on if the fingerprint of the `data` has changed, or that of an `origin` which still exists."""
        if stored.data != data:
            raise UserError(f"{self} holds a run on other data: the files have changed since it started. {UNCHANGED}")
        if origin and stored.origin != origin:
            changed = f"{stored.config.train.init_from} has changed since it started"
            raise UserError(f"{self} holds a run from other parameters: {changed}. {UNCHANGED}")

    def is_ours(self) -> bool:
        """Whether it holds a run, and not some other program's `config.json`."""
        with contextlib.suppress(UserError, OSError):
            return (self.path / FAILURE).exists() or "fingerprints" in self.read_json("config.json")
        return False

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Makes the directory and holds it against other processes."""
        if not self.writes:
            self.path.mkdir(parents=True, exist_ok=True)
            yield
            return
        with locks.locked(self.path) as self.check_lock:
            remove_partial_files(self.path)
            yield

    def write(self, name: str, content: str | bytes) -> None:
        """Writes a file whole or not at all."""
        if self.writes:
            self.check_lock()
            write_whole(self.path / name, content.encode() if isinstance(content, str) else content)

    def read_json(self, name: str) -> Any:
        """What a JSON file of the run holds."""
        try:
            return json.loads((self.path / name).read_bytes())
        except ValueError as error:
            raise UserError(f"{self.path / name} is damaged: {error}.") from error

    def identity(self) -> Identity:
        """What `config.json` holds."""
        if not self.exists():
            raise UserError(f"{self} holds no run: it has no config.json.")
        stored = self.read_json("config.json")
        if not isinstance(stored, dict) or not {"format_version", "fingerprints"} <= stored.keys():
            raise UserError(f"{self} has a config.json that is not ours. Choose another workdir.")
        if (version := stored["format_version"]) not in range(1, FORMAT_VERSION + 1):
            raise UserError(
                f"{self} has format version {version}, and this release reads {FORMAT_VERSION}. Upgrade it."
            )
        try:
            return Identity.from_json(version_1.migrate_config(stored) if version == 1 else stored)
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{self.path / 'config.json'} is damaged ({type(error).__name__}: {error}).") from error

    def save_identity(self, identity: Identity) -> None:
        """Writes `config.json`, which makes the directory a run."""
        self.write("config.json", identity_text(identity))

    def results(self) -> dict[str, Any] | None:
        """What `results.json` holds, or None before the run first ends."""
        return self.read_json("results.json") if (self.path / "results.json").exists() else None

    def save_results(self, results: dict[str, Any]) -> None:
        """Writes `results.json`."""
        self.write("results.json", json.dumps(results, indent=2, ensure_ascii=False))

    def reached(self) -> int:
        """The step of its last checkpoint or of its finished results. It cannot go back from there."""
        results = self.results() or {}
        finished = results["steps"] if results.get("status") in ("finished", "stopped_early") else 0
        return max([finished, *self.checkpoint_steps()])

    def checkpoint_steps(self) -> list[int]:
        """The steps that have a finished checkpoint, newest first."""
        folders = self.checkpoints.iterdir() if self.checkpoints.exists() else ()
        # Orbax ends a save by renaming its folder, or in a bucket by writing this file.
        whole = (path for path in folders if self.is_local or (path / "commit_success.txt").exists())
        return sorted((int(path.name) for path in whole if path.name.isdecimal()), reverse=True)

    def best_entry(self, step: int) -> str:
        """The entry of the checkpoint `step` that holds the best parameters.

        A checkpoint's "best" heeds only scheduled validations, so that a run which is extended later is as an unbroken
        one. If the extra validation at the end of a run did better, `results.json` says so.
        """
        return "averaged" if (self.results() or {}).get("best_step") == step else "best"

    def checksum(self, parameters: str) -> str:
        """That of the "best", "last" or "averaged" parameters in the newest checkpoint."""
        step = self.checkpoint_steps()[0]
        notes = self.read_json(f"checkpoints/{step}/notes/metadata")
        return str(notes["checksums"][self.best_entry(step) if parameters == "best" else parameters])

    def probe_files(self) -> list[epath.Path]:
        """The findings and plots that `probe` has left."""
        folder = self.path / PROBES
        return [path for path in folder.iterdir() if _PROBE_FILE.fullmatch(path.name)] if folder.is_dir() else []

    def probe_steps(self) -> dict[int, epath.Path]:
        """The gradients that were recorded in training, in the order of their steps."""
        folder = self.path / PROBE_STEPS
        paths = folder.glob("*.json") if folder.is_dir() else ()
        return dict(sorted((int(path.stem), path) for path in paths if path.stem.isdecimal()))

    def remove_probes(self, step: int) -> None:
        """Deletes what `probe` has left, and the gradients that were recorded after `step`."""
        if self.writes:
            for path in [*self.probe_files(), *(path for k, path in self.probe_steps().items() if k > step)]:
                path.unlink(missing_ok=True)

    def metrics(self) -> list[dict[str, Any]]:
        """The whole rows of `metrics.jsonl`."""
        path, rows = self.path / "metrics.jsonl", []
        # Whatever follows the last line feed was cut short by a crash or a full disk.
        for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else (), 1):
            try:
                rows.append(json.loads(line))
            except ValueError as error:
                raise UserError(f"{path}, line {number} is damaged: {error}. Delete that line.") from error
        return rows


def identity_text(identity: Identity) -> str:
    """The content of `config.json`."""
    return json.dumps(identity.to_json(), indent=2, ensure_ascii=False)


def rescores(identity: Identity, config: Config) -> bool:
    """Whether results made under `identity` are not those that `config` asks for, though the training is the same."""
    old, new = identity.config.flat("scoring"), config.flat("scoring")
    return any(old[key] != new[key] for key in new if key not in (identity.idle or ()))


def find_runs(workdir: PathLike) -> list[RunDirectory]:
    """The run in `workdir`, or those directly inside it."""
    root = RunDirectory(workdir)
    if found := [root] if root.exists() or (root.path / FAILURE).exists() else root.runs():
        return found
    raise UserError(f"{root} holds no run: neither it nor a folder in it has a config.json.")
