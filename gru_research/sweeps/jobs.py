"""A job is a list of points that can share one compiled program. It is what a worker, or a Slurm task, is handed."""

import collections
import dataclasses
import json
import logging
import math
import traceback
from collections.abc import Sequence
from typing import Any

import jax

from gru_research.core.cluster import FailedTogether
from gru_research.core.errors import UserError
from gru_research.core.fingerprints import Fingerprint
from gru_research.probes.history import record_gradients
from gru_research.sweeps.plan import Point, as_assignments, code_of, definition_in
from gru_research.training.config import Config
from gru_research.training.directory import FAILURE, RunDirectory
from gru_research.training.status import StatusName
from gru_research.training.trainer import Watcher, pack_key, train_pack

Job = list[Point]

_log = logging.getLogger(__name__)
_LARGEST_PACK = 64


class Pruned(Exception):
    """Raised by a watcher, to end a run that is not worth finishing."""


def by_devices(points: Sequence[Point]) -> dict[int, list[Point]]:
    """The points that need each number of devices."""
    groups = collections.defaultdict(list)
    for point in points:
        groups[point.config.mesh.data * point.config.mesh.vocab].append(point)
    return groups


def make_jobs(points: Sequence[Point], workers: int = 1, pack: int = 0) -> list[Job]:
    """Groups `points` into jobs of at most `pack`, and small enough that each of `workers` gets one."""
    groups = collections.defaultdict(list)
    for point in points:
        groups[pack_key(point.config) or point.workdir].append(point)
    most = min(pack or _LARGEST_PACK, math.ceil(len(points) / workers))
    return [part for group in groups.values() for part in split(group, math.ceil(len(group) / most))]


def split(job: Job, parts: int) -> list[Job]:
    """`job` in nearly equal parts, which therefore mostly share a program."""
    return [job[len(job) * k // parts : len(job) * (k + 1) // parts] for k in range(parts)]


def job_to_json(job: Job) -> str:
    """One line of JSON, for another process."""
    return json.dumps([dataclasses.asdict(dataclasses.replace(point, results=None)) for point in job])


def job_from_json(line: str) -> Job:
    """The job that `job_to_json` was given."""

    def point(config: dict[str, Any], code: dict[str, Any], **rest: Any) -> Point:
        fingerprints = {kind: Fingerprint(each["program"], each["libraries"]) for kind, each in code.items()}
        return Point(config=Config().with_tree(config), code=fingerprints, **rest)

    return [point(**each) for each in json.loads(line)]


def run_job(job: Job, pack: int = 0, probe: bool = False, watcher: Watcher | None = None) -> None:
    """Trains what is pending in `job`: as a pack if `pack` says so, or if it is 0 and a pack is faster.

    With `probe`, each run records its gradient by lag as it trains.
    """

    def probing(*seen: Any) -> None:
        record_gradients(*seen)
        if watcher:
            watcher(*seen)

    job = [point for point in job if point.read().pending]
    together = pack > 1 if pack else jax.default_backend() != "cpu"
    for part in split(job, 1 if together and job else len(job)):
        _train(part, probing if probe else watcher)


def _train(job: Job, watcher: Watcher | None) -> None:
    """A pack that fails is halved, until it fits in memory or the run at fault is alone."""
    try:
        for point in job:
            _log.info(f"{point.name} {as_assignments(point.overrides)}")
            (RunDirectory(point.workdir).path / FAILURE).unlink(missing_ok=True)
        _check_code(job[0])
        train_pack([point.config for point in job], [point.workdir for point in job], watcher, in_sweep=True)
        return
    except Pruned as error:
        fail(job[0], str(error), "pruned")
        return
    except Exception as error:
        message = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        if jax.process_count() > 1 and not isinstance(error, FailedTogether):
            # The other hosts are still inside this run, so this one cannot go on to the next.
            fail(job[0], message)
            raise
        if not isinstance(error, UserError | OSError):
            _log.error(traceback.format_exc())
    # Outside the handler, whose traceback would keep the failed attempt's arrays on the device.
    if len(job) == 1:
        fail(job[0], message)
        return
    _log.warning(f"A pack of {len(job)} failed, and is split in two: {message}")
    for half in split(job, 2):
        _train(half, watcher)


def _check_code(point: Point) -> None:
    """A worker reads the user's files later than the sweep did."""
    for kind, now in code_of(definition_in(point.config, point.workdir)).items() if point.code else ():
        planned = point.code.get(kind, now)
        if planned.libraries == now.libraries and not planned.matches(now):
            raise UserError(f"The {kind} has changed since the sweep started. Launch the sweep again.")


def fail(point: Point, message: str, status: StatusName = "failed") -> None:
    """Reports and records a failure."""
    _log.error(f"{point.name} {status}: {message}")
    try:
        point.record_failure(message, status)
    except OSError as error:
        # As on a full disk. The point stays unfinished, which the exit status shows too.
        _log.error(f"That cannot be recorded in {point.workdir}: {error.strerror}.")
