"""Measurements that compile side by side, each in a process of its own, and are then timed one at a time."""

import contextlib
import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

# Compiles what a case needs, and returns the function that measures it.
Prepare = Callable[[Any], Callable[[], Any]]


class Failure(NamedTuple):
    """Why a case has no result."""

    reason: str


def default_workers() -> int:
    """One for each core, unless the cores are the device, or the device takes only one process."""
    import jax  # Not at the top, so that a new process starts quickly.

    return min(os.cpu_count() or 1, 16) if jax.default_backend() == "gpu" else 1


def share_the_gpu() -> None:
    """Keeps JAX, here and in new processes, from taking most of the GPU's memory when it starts."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception:
        return Failure(traceback.format_exc()[-2000:])


def _serve(prepare: Prepare, cases: Sequence[Any], parent: Connection) -> None:
    ready = [_attempt(prepare, case) for case in cases]
    parent.send(None)
    parent.recv()
    while ready:
        measure = ready.pop(0)
        parent.send(measure if isinstance(measure, Failure) else _attempt(measure))
    # A process that ended now would be torn down, with its share of the device, while the next one is timed.
    parent.recv()


class _Worker:
    """Once it crashes or hangs, each of its remaining cases is a failure."""

    def __init__(self, prepare: Prepare, cases: Sequence[Any]) -> None:
        context, self.cases, self.failure = multiprocessing.get_context("spawn"), cases, None
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(prepare, cases, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def receive(self, timeout: float) -> Any:
        if not self.failure:
            try:
                if self.pipe.poll(max(timeout, 0)):
                    return self.pipe.recv()
                self.failure = Failure("no result in time")
            except EOFError:
                self.failure = Failure("the process crashed")
            self.process.kill()
        return self.failure

    def results(self, timeout: float) -> list[Any]:
        if not self.failure:
            self.pipe.send(None)
        return [self.receive(timeout) for _ in self.cases]


def measure_apart(prepare: Prepare, cases: Sequence[Any], workers: int, timeout: float, each: int = 1) -> Iterator[Any]:
    """Yields `prepare(case)()`, or a `Failure`, for each case. Nothing else runs while one is measured.

    Args:
        prepare: A function that a new process can import.
        cases: Its arguments.
        workers: Processes at a time.
        timeout: Seconds that one case may take to prepare, and again to measure.
        each: Cases for one process.
    """
    for first in range(0, len(cases), workers * each):
        wave, start = cases[first : first + workers * each], time.monotonic()
        with contextlib.ExitStack() as stack:
            started = []
            for k in range(min(workers, len(wave))):
                started.append(_Worker(prepare, wave[k::workers]))
                stack.callback(started[-1].process.kill)
            for worker in started:
                worker.receive(start + timeout * len(worker.cases) - time.monotonic())
            results = [worker.results(timeout) for worker in started]
        yield from (results[k % workers][k // workers] for k in range(len(wave)))
