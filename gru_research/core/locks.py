"""One writer at a time in a folder: a lock on a disk, and a lease in a bucket."""

import contextlib
import json
import math
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import filelock
from etils import epath

from gru_research.core.cloud import filesystem
from gru_research.core.errors import UserError

LOCK_FILE = ".lock"
LEASE_SECONDS = 60.0
RENEW_SECONDS = 15.0
_ABSENT = 0  # The generation that Cloud Storage gives to an object that does not exist.


@contextlib.contextmanager
def locked(folder: epath.Path) -> Iterator[Callable[[], None]]:
    """Makes `folder` and holds it. Yields `check()`, to call before each write, which raises if the hold is lost."""
    hold = _leased if "://" in os.fspath(folder) else _flocked
    with hold(folder) as check:
        yield check


def _in_use(folder: epath.Path) -> str:
    return f"{folder} is in use by another process. Stop it, or choose another workdir."


@contextlib.contextmanager
def _flocked(folder: epath.Path) -> Iterator[Callable[[], None]]:
    """The system frees this lock however the process ends, and never before."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(os.fspath(folder / LOCK_FILE), timeout=0).acquire()
    except filelock.Timeout:
        raise UserError(_in_use(folder)) from None
    with held:
        yield lambda: None


@contextlib.contextmanager
def _leased(folder: epath.Path) -> Iterator[Callable[[], None]]:
    lease, ended = _Lease(folder), threading.Event()

    def keep() -> None:
        while not ended.wait(RENEW_SECONDS):
            # The next round tries again, and the writer meets a lasting failure in its own check.
            with contextlib.suppress(Exception):
                lease.check()

    lease.acquire()
    keeper = threading.Thread(target=keep, name="lease", daemon=True)
    try:
        keeper.start()
        yield lease.check
    finally:
        ended.set()
        keeper.join()
        # The lease expires anyway, so a failure here must not hide the block's own result.
        with contextlib.suppress(Exception):
            lease.release()


class _Record(NamedTuple):
    """One generation of the lock file. `expires` is a Unix time, so the machines' clocks must roughly agree."""

    generation: int
    holder: str = ""
    expires: float = 0.0


class _Lease:
    """Every change names the generation that it replaces, so of two processes that race, just one succeeds."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder, self._path = folder, os.fspath(folder / LOCK_FILE)
        self._name = secrets.token_hex(8)

    def acquire(self) -> None:
        """Creates the lease, or takes over one that has expired."""
        record = self._read()
        if (left := record.expires - time.time()) > 0:
            raise UserError(f"{_in_use(self._folder)} If it was killed, try again in {math.ceil(left)} seconds.")
        if not self._replace(record, time.time() + LEASE_SECONDS):
            raise UserError(_in_use(self._folder))

    def check(self) -> None:
        """Raises unless the lease is still ours, and renews it when that is due."""
        record = self._read()
        due = record.expires - time.time() <= LEASE_SECONDS - RENEW_SECONDS
        if record.holder != self._name or (due and not self._replace(record, time.time() + LEASE_SECONDS)):
            raise UserError(f"This process has lost its lease on {self._folder}, where another may be writing now.")

    def release(self) -> None:
        """Lets it expire now. gcsfs cannot delete on a condition, and so might delete a successor's lease."""
        if (record := self._read()).holder == self._name:
            self._replace(record, 0.0)

    def _read(self) -> _Record:
        bucket = filesystem(self._path)
        try:
            # In this order, a change between the two calls makes `_replace` fail, as it should.
            generation = int(bucket.info(self._path).get("generation", 1))
            content = bucket.cat_file(self._path)
        except FileNotFoundError:
            return _Record(_ABSENT)
        # A run that was copied from a disk has an empty lock file.
        return _Record(generation, **json.loads(content or "{}"))

    def _replace(self, old: _Record, expires: float) -> bool:
        """Writes our name over `old`. False if another process came first."""
        content = json.dumps({"holder": self._name, "expires": expires}).encode()
        mode = "create" if old.generation == _ABSENT else "overwrite"
        try:
            filesystem(self._path).pipe_file(self._path, content, mode=mode, if_generation_match=old.generation)
        except OSError:
            if (new := self._read()) == old:
                raise
            # We may have lost to ourselves: to our other thread, or to a request that gcsfs sent twice.
            return new.holder == self._name
        return True
