"""Trains, on this machine, every point of a sweep that is not finished yet."""

import os
from collections.abc import Sequence
from typing import Any

from gru_research.core.arguments import Count, checked
from gru_research.core.text import PathLike
from gru_research.sweeps.plan import Point, pending, plan, upgrade
from gru_research.training.config import Config


@checked
def run_sweep(
    config: Config,
    sweep: Any,
    workdir: PathLike,
    *,
    pack: Count = 0,
    workers: Count | None = 0,
    files: Sequence[PathLike] = (),
    probe: bool = False,
) -> list[Point]:
    """Trains each point in a folder inside `workdir`, and returns the points in order, with results or an error.

    Args:
        config: What the points change.
        sweep: A list of `{"dotted.key": value}`.
        workdir: The sweep's folder. What is finished there is skipped, and the rest resumes.
        pack: Most runs in one program. 1: never pack. 0: pack where that is faster.
        workers: Child processes. 0: train in this process. None: one for each GPU, or else one.
        files: Python files that define the user's cells, tasks and optimisers, for child processes to run.
        probe: Whether each run records its gradient by lag with each row of metrics.
    """
    points = plan(config, sweep, workdir)
    if todo := pending(points):
        # Importing the trainer takes a second, which a finished sweep need not wait for.
        from gru_research.launchers import pool
        from gru_research.sweeps import jobs

        upgrade(points)
        if workers == 0:
            for job in jobs.make_jobs(todo, pack=pack):
                jobs.run_job(job, pack, probe)
        else:
            pool.run_in_workers(todo, [os.fspath(file) for file in files], workers, pack, probe)
    return [point.read() if point.pending else point for point in points]
