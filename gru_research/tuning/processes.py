"""Measurements that compile side by side, each in a process of its own, and are then timed one at a time."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gru_research.core.workers import Worker

# Compiles what a case needs, and returns the function that measures it.
Prepare = Callable[[Any], Callable[[], Any]]

_MOST_WORKERS, _BYTES_FOR_A_WORKER = 16, 3 * 2**30
# In a worker, what `Prepare` returned.
_prepared: list[Callable[[], Any]] = []


def default_workers() -> int:
    """One for each core, as far as the GPU's memory goes. One alone if the cores are the device."""
    import jax  # Not at the top, so that a new process starts quickly.

    if jax.default_backend() != "gpu":
        return 1
    room = jax.local_devices()[0].memory_stats()["bytes_limit"] // _BYTES_FOR_A_WORKER
    return max(min(os.cpu_count() or 1, room, _MOST_WORKERS), 1)


def share_the_gpu() -> None:
    """Keeps JAX, here and in new processes, from taking most of the GPU's memory when it starts."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def _prepare(prepare: Prepare, case: Any) -> None:
    _prepared.append(prepare(case))


def _measure() -> Any:
    return _prepared[0]()


def _measured(worker: Worker, timeout: float) -> Any:
    worker.submit(_measure)
    return worker.result(timeout)


def measure_apart(prepare: Prepare, cases: Sequence[Any], workers: int, timeout: float) -> Iterator[Any]:
    """Yields `prepare(case)()`, or a `Failure`, for each case. Nothing else runs while one is measured.

    Args:
        prepare: A function that a new process can import.
        cases: Its arguments.
        workers: Processes at a time.
        timeout: Seconds that one case may take to prepare, and again to measure.
    """
    for first in range(0, len(cases), workers):
        deadline = time.monotonic() + timeout
        # A process that ended early would be torn down, with its share of the device, while the next one is timed.
        with contextlib.ExitStack() as stack:
            started = []
            for case in cases[first : first + workers]:
                started.append(worker := stack.enter_context(contextlib.closing(Worker(with_main=True))))
                worker.submit(_prepare, prepare, case)
            failures = [worker.result(max(deadline - time.monotonic(), 0)) for worker in started]
            results = [failure or _measured(worker, timeout) for worker, failure in zip(started, failures, strict=True)]
        yield from results
