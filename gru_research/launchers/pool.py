"""Runs jobs on this machine: a queue, and one worker process for each GPU."""

import collections
import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from multiprocessing import connection
from typing import Any

from gru_research.core.workers import Failure, Worker
from gru_research.launchers.worker import train_job
from gru_research.sweeps.jobs import Job, by_devices, fail, job_to_json, make_jobs, split
from gru_research.sweeps.plan import Point


def visible_gpus() -> list[str]:
    """The GPUs that workers may use, found without opening one."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        names = [name.strip() for name in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
        # CUDA reads the list up to its first invalid entry, such as -1.
        return names[: next((k for k, name in enumerate(names) if not name or name[0] == "-"), None)]
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    return [name for name in subprocess.run(query, capture_output=True, text=True).stdout.split() if name[:4] == "GPU-"]


def worker_environments(gpus: Sequence[str], each: int, workers: int | None) -> list[dict[str, str]]:
    """What sets apart each worker for runs on `each` devices. More workers than there is room for share GPUs."""
    shares = [",".join(gpus[k : k + each]) for k in range(0, len(gpus) - each + 1, each)]
    count = workers or len(shares) or 1
    if not shares:
        return [{}] * count
    # JAX would otherwise take three quarters of a GPU's memory in the first process.
    sharing = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if count > len(shares) else {}
    return [{"CUDA_VISIBLE_DEVICES": shares[k % len(shares)], **sharing} for k in range(count)]


def run_in_workers(points: Sequence[Point], files: Sequence[str], workers: int | None, pack: int, probe: bool) -> None:
    """Trains `points` in child processes, which first run `files`. None outlives this call."""
    gpus = visible_gpus()
    for size, group in by_devices(points).items():
        environments = worker_environments(gpus, size, workers)
        jobs = collections.deque(make_jobs(group, len(environments), pack))
        _drain(jobs, environments, tuple(files), pack, probe)


def _drain(jobs: collections.deque[Job], environments: list[dict[str, str]], *options: Any) -> None:
    """Gives the next job to whichever worker is free. One that fails is replaced by another with its environment."""
    running: dict[Any, tuple[Job, dict[str, str]]] = {}
    with _supervising() as workers:

        def give_next(environment: dict[str, str], worker: Worker | None = None) -> None:
            if worker is None:
                # Several progress bars cannot share a terminal.
                workers.append(worker := Worker(environment | {"TTY_COMPATIBLE": "0"}))
            running[worker] = (job := jobs.popleft()), environment
            worker.submit(train_job, job_to_json(job), *options)

        for environment in environments[: len(jobs)]:
            give_next(environment)
        while running:
            worker: Any = connection.wait(running)[0]
            job, environment = running.pop(worker)
            if failure := worker.result():
                jobs.extendleft(_to_try_again(job, failure))
            if jobs:
                give_next(environment, None if failure else worker)
            else:
                worker.close()


def _to_try_again(job: Job, failure: Failure) -> list[Job]:
    """Only a run that had the worker to itself is blamed."""
    left = [point for point in job if point.read().pending]
    if len(job) > 1:
        return split(left, min(2, len(left)))[::-1]
    for point in left:
        fail(point, f"Its worker failed: {failure.reason.rstrip('.')}.")
    return []


@contextlib.contextmanager
def _supervising() -> Iterator[list[Worker]]:
    """On the way out, workers save and stop. A second Ctrl-C kills them."""
    workers: list[Worker] = []
    try:
        yield workers
    finally:
        try:
            for worker in workers:
                worker.process.terminate()
            for worker in workers:
                worker.process.wait()
        finally:
            for worker in workers:
                worker.close()
