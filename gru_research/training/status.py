"""Where a run stands. The trainer, sweeps, probes, reports and `load` all ask here."""

import json
from typing import Any, Literal, NamedTuple

from gru_research.core.errors import UserError
from gru_research.core.files import write_whole
from gru_research.training.config import Config
from gru_research.training.directory import FAILURE, RunDirectory, rescores

StatusName = Literal["new", "unfinished", "finished", "diverged", "failed", "pruned"]


class Status(NamedTuple):
    """A run's status, with the `error` of one that diverged, failed or was pruned."""

    name: StatusName
    error: str | None = None


def read_status(directory: RunDirectory, config: Config | None = None) -> Status:
    """Where the run stands, if it is to be trained and scored as `config` or its own says. Damage is a failure."""
    try:
        ending, failure = _ending(directory, config) if directory.exists() else None, read_failure(directory)
    except UserError as error:
        return Status("failed", str(error))
    if ending:
        return ending
    if failure:
        return Status(failure["status"], failure["error"])
    return Status("unfinished" if directory.exists() else "new")


def _ending(directory: RunDirectory, config: Config | None) -> Status | None:
    identity, results = directory.identity(), directory.results() or {}
    config = config or identity.config
    ended, steps = results.get("status"), identity.steps(config)
    if ended == "diverged" and results["steps"] <= steps:
        return Status("diverged", results["error"])
    trained = ended == "stopped_early" or (ended == "finished" and results["steps"] >= steps)
    return Status("finished") if trained and not rescores(identity, config) else None


def read_failure(directory: RunDirectory) -> dict[str, Any] | None:
    """The `status`, `error` and `overrides` of the last attempt at a run, if it failed."""
    return directory.read_json(FAILURE) if (directory.path / FAILURE).exists() else None


def record_failure(directory: RunDirectory, status: Status, overrides: dict[str, Any]) -> None:
    """Writes why a point of a sweep failed, even if it failed before it had a `config.json`."""
    directory.path.mkdir(parents=True, exist_ok=True)
    # Not `directory.write`, which would open the devices in a process that only hands out jobs.
    failure = {"status": status.name, "error": status.error, "overrides": overrides}
    write_whole(directory.path / FAILURE, json.dumps(failure, indent=2).encode())
