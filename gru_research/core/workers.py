"""A child process that calls functions for its parent. Sweeps, probes, `tune` and the benchmarks all use this one.

The pools of `concurrent.futures` do not fit. They cannot give a worker an environment of its own or stop just that one,
and they run the user's script again in each.
"""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from multiprocessing import spawn
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

from gru_research.core.errors import UserError

_LONGEST_TRACEBACK = 2000


class Failure(NamedTuple):
    """Why a call has no result. `by_user` says that its settings or code were refused."""

    reason: str
    by_user: bool = False


class Worker:
    """Makes one call at a time, and ends with its parent. What it prints goes to standard error.

    Args:
        environment: Variables to add to ours.
        with_main: Whether it first imports our main module, for functions and classes that are defined there.
    """

    def __init__(self, environment: Mapping[str, str] | None = None, with_main: bool = False) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,
                env={**os.environ, **(environment or {}), "PYTHONPATH": os.pathsep.join(sys.path)},
                # In a session of its own it hears of Ctrl-C once, from us.
                start_new_session=True,
            )
        preparation = spawn.get_preparation_data("worker") if with_main else {}
        self._send({key: value for key, value in preparation.items() if key.startswith("init_main")})

    def _send(self, message: Any) -> None:
        with contextlib.suppress(ConnectionError):  # Its death is noticed where its result is read.
            self._connection.send(message)

    def fileno(self) -> int:
        """Lets `multiprocessing.connection.wait` tell which of several workers has a result."""
        return self._connection.fileno()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Starts a call. The function must be one that another process can import."""
        self._send((function, arguments))

    def result(self, timeout: float | None = None) -> Any:
        """What the call returned, or a `Failure`. After a failure the process is gone, so one that hangs slows none."""
        try:
            result = self._connection.recv() if self._connection.poll(timeout) else Failure("no result in time")
        except (EOFError, ConnectionError):
            result = Failure(_cause_of_death(self.process.wait()))
        if isinstance(result, Failure):
            self.close()
        return result

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Waits for what `function` returns, and raises if it fails."""
        self.submit(function, *arguments)
        if isinstance(result := self.result(), Failure):
            raise (UserError if result.by_user else RuntimeError)(result.reason)
        return result

    def close(self) -> None:
        """Kills it."""
        self.process.kill()
        self.process.wait()
        self._connection.close()


def _cause_of_death(status: int) -> str:
    if status >= 0:
        return f"its process exited with status {status}"
    hint = ", perhaps because the system ran out of memory" if status == -signal.SIGKILL else ""
    return f"its process was killed by {signal.Signals(-status).name}{hint}"


def _listen(connection: Connection, messages: queue.SimpleQueue[bytes]) -> None:
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            messages.put(connection.recv_bytes())
    # The parent was killed. A worker that lingered would hold its device, and its runs' locks.
    os._exit(0)


def _call(message: bytes) -> Any:
    try:
        function, arguments = pickle.loads(message)
        return function(*arguments)
    except UserError as error:
        return Failure(str(error), by_user=True)
    except Exception:
        return Failure(traceback.format_exc()[-_LONGEST_TRACEBACK:].strip())


def serve(descriptor: int) -> None:
    """All that the child process does."""
    connection, messages = Connection(descriptor), queue.SimpleQueue[bytes]()
    # Its own children must not keep the connection open after it has died.
    os.set_inheritable(descriptor, False)
    sys.stdout = sys.stderr
    threading.Thread(target=_listen, args=(connection, messages), daemon=True).start()
    spawn.prepare(pickle.loads(messages.get()))
    while True:
        connection.send(_call(messages.get()))
