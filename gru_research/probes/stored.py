"""Findings as data in a run's folder, tied to the parameters that they describe.

Reading them needs no model, so a report needs none of the user's code.
"""

import contextlib
import json
from typing import Any

from gru_research.core.errors import UserError
from gru_research.core.files import write_whole
from gru_research.probes.curves import Snapshot
from gru_research.training.directory import PROBES, RunDirectory

# Raised when a figure changes its meaning. Older files are then passed over, as stale ones are.
_VERSION = 1


def parameters_id(directory: RunDirectory, parameters: str) -> str:
    """Identifies a set of the run's parameters as they are now, and how far it has trained."""
    steps, checksum = directory.checkpoint_steps()[:1], ""
    # If the newest checkpoint is damaged, an older one is probed. Training sets it aside before it saves again.
    with contextlib.suppress(UserError, OSError, KeyError):
        checksum = directory.checksum(parameters) if steps and parameters != "initial" else ""
    return f"{steps} {checksum}"


def save(directory: RunDirectory, suffix: str, findings: dict[str, Any], source: dict[str, Any]) -> None:
    """Stores `findings` with their `source`: the `parameters_id`, the `request_id` and the names of their `plots`."""
    (directory.path / PROBES).mkdir(exist_ok=True)
    content = json.dumps(findings | {"source": source | {"version": _VERSION}}, allow_nan=False)
    write_whole(directory.path / PROBES / f"findings{suffix}.json", content.encode())


def remove_if_stale(directory: RunDirectory, suffix: str) -> None:
    """Deletes the findings of that `suffix` with their plots, if they are stale. New ones may have other plots."""
    if read(directory).get(suffix, True) is None:
        for path in directory.probe_files():
            if path.stem.partition("-")[2] == suffix[1:]:
                path.unlink(missing_ok=True)


def read(directory: RunDirectory) -> dict[str, dict[str, Any] | None]:
    """Each stored set of findings, by its `file_suffix`. None stands for one that is stale or damaged."""
    folder, found = directory.path / PROBES, dict[str, dict[str, Any] | None]()
    for path in sorted(folder.glob("findings*.json"), key=lambda path: path.stem) if folder.is_dir() else ():
        suffix = path.stem.removeprefix("findings")
        found[suffix] = None
        with contextlib.suppress(UserError, OSError, KeyError, TypeError):
            findings = directory.read_json(f"{PROBES}/{path.name}")
            source, now = findings["source"], parameters_id(directory, findings["parameters"])
            if (source["version"], source["parameters_id"]) == (_VERSION, now):
                found[suffix] = findings
    return found


def read_history(directory: RunDirectory) -> dict[int, Snapshot]:
    """What `record_gradients` saved, by step."""
    history = {}
    for step, path in directory.probe_steps().items():
        try:
            history[step] = Snapshot.from_json(json.loads(path.read_bytes()))
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged ({error}). Delete it.") from error
    return history
