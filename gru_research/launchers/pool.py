"""Runs jobs on this machine: a queue, and one worker process for each GPU."""

import collections
import contextlib
import json
import os
import selectors
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from gru_research.sweeps.jobs import Job, by_devices, encode, fail, make_jobs, split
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


class _Worker:
    def __init__(self, arguments: Sequence[str], environment: dict[str, str]) -> None:
        self.environment, self.job = environment, Job()
        # In a session of its own it hears of Ctrl-C once, from us. Several progress bars cannot share a terminal.
        self.process: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", "gru_research.launchers.worker", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | environment | {"TTY_COMPATIBLE": "0", "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,
        )

    def give(self, job: Job) -> None:
        self.job = job
        with contextlib.suppress(BrokenPipeError):  # Its death is noticed where its answer is read.
            self.process.stdin.write(f"{encode(job)}\n".encode())
            self.process.stdin.flush()

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()
        self.process.wait()
        self.process.stdout.close()


def run_in_workers(points: Sequence[Point], files: Sequence[str], workers: int | None, pack: int, probe: bool) -> None:
    """Trains `points` in child processes, which first run `files`. None outlives this call."""
    gpus = visible_gpus()
    for size, group in by_devices(points).items():
        environments = worker_environments(gpus, size, workers)
        jobs = collections.deque(make_jobs(group, len(environments), pack))
        _drain(jobs, environments, [json.dumps({"pack": pack, "probe": probe}), *files])


def _drain(jobs: collections.deque[Job], environments: list[dict[str, str]], arguments: list[str]) -> None:
    with _supervising() as workers, selectors.DefaultSelector() as selector:

        def hire(environment: dict[str, str]) -> None:
            workers.append(worker := _Worker(arguments, environment))
            selector.register(worker.process.stdout, selectors.EVENT_READ, worker)
            worker.give(jobs.popleft())

        for environment in environments[: len(jobs)]:
            hire(environment)
        while selector.get_map():
            worker = selector.select()[0][0].data
            alive = worker.process.stdout.readline()
            if alive and jobs:
                worker.give(jobs.popleft())
                continue
            selector.unregister(worker.process.stdout)
            worker.close()
            if not alive:
                jobs.extendleft(_after_death(worker.job, worker.process.returncode))
            if jobs:
                hire(worker.environment)


def _after_death(job: Job, status: int) -> list[Job]:
    """What to try again. Only a run that had the worker to itself is blamed."""
    left = [point for point in job if point.read().pending]
    if len(job) > 1:
        return split(left, min(2, len(left)))[::-1]
    cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
    hint = " The system may have run out of memory." if status == -signal.SIGKILL else ""
    for point in left:
        fail(point, f"Its worker {cause}.{hint}")
    return []


@contextlib.contextmanager
def _supervising() -> Iterator[list[_Worker]]:
    """On the way out, workers save and stop. A second Ctrl-C kills them."""
    workers: list[_Worker] = []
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
                worker.process.kill()
                worker.close()
