"""What a child process of a sweep does, in the pool or under Slurm."""

import functools
import logging
from collections.abc import Iterator

from gru_research.core import runtime
from gru_research.core.user_code import run_python
from gru_research.sweeps.points import forcing


@functools.cache
def start(files: tuple[str, ...]) -> None:
    """Makes a fresh process ready for jobs, with the cells that `files` define."""
    runtime.prepare_process()
    logger = logging.getLogger("gru_research")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)
    for file in files:
        # Jobs come with their widths, so `matched` need not find any.
        with forcing({"model.hidden_size": 1}):
            defined = run_python(file)
            # These may make cells too, such as the variants of an ablation.
            for name in ("get_config", "get_sweep"):
                if isinstance(made := defined.get(name, list)(), Iterator):
                    list(made)


def train_job(encoded: str, files: tuple[str, ...], pack: int, probe: bool) -> None:
    """`run_job`, on a job that another process has `encoded`."""
    start(files)
    from gru_research.sweeps.jobs import job_from_json, run_job  # Imports JAX, which must wait for `start`.

    run_job(job_from_json(encoded), pack, probe)
