"""Measurements that compile side by side, each in a process of its own, and are then timed one at a time."""

import concurrent.futures
import contextlib
import multiprocessing
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from gru_research.core.errors import UserError

# Compiles what a case needs, and returns the function that measures it.
Prepare = Callable[[Any], Callable[[], Any]]

_MOST_WORKERS, _BYTES_FOR_A_WORKER = 16, 3 * 2**30
# In a worker, what `Prepare` returned.
_prepared: list[Callable[[], Any]] = []


class Failure(NamedTuple):
    """Why a case has no result. `by_user` says that its settings or code were refused."""

    reason: str
    by_user: bool = False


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


def _end_with_parent() -> None:
    def watch() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _prepare(prepare: Prepare, case: Any) -> None:
    _prepared.append(prepare(case))


def _measure() -> Any:
    return _prepared[0]()


class _Worker:
    """A process for one case."""

    def __init__(self, prepare: Prepare, case: Any) -> None:
        self.pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _end_with_parent)
        others = set(multiprocessing.active_children())
        self.preparing = self.pool.submit(_prepare, prepare, case)
        self.processes = set(multiprocessing.active_children()) - others

    def result(self, future: concurrent.futures.Future[Any], timeout: float) -> Any:
        """After a failure the process is gone, so a kernel that hangs slows no other."""
        if not concurrent.futures.wait([future], max(timeout, 0)).done:
            failure = Failure("no result in time")
        elif isinstance(error := future.exception(), concurrent.futures.BrokenExecutor):
            failure = Failure("the process crashed")
        elif isinstance(error, UserError):
            failure = Failure(str(error), by_user=True)
        elif error:
            failure = Failure("".join(traceback.format_exception(error.__cause__ or error))[-2000:].strip('"\n'))
        else:
            return future.result()
        self.close()
        return failure

    def close(self) -> None:
        for process in self.processes:
            process.kill()
        self.pool.shutdown()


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
            started = [
                stack.enter_context(contextlib.closing(_Worker(prepare, case)))
                for case in cases[first : first + workers]
            ]
            failures = [worker.result(worker.preparing, deadline - time.monotonic()) for worker in started]
            results = [
                failure or worker.result(worker.pool.submit(_measure), timeout)
                for worker, failure in zip(started, failures, strict=True)
            ]
        yield from results
