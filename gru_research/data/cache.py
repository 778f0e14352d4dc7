"""Tokenised corpora on disk. An entry is written whole, so parallel processes at worst repeat each other's work."""

import contextlib
import functools
import hashlib
import json
import logging
import os
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np

from gru_research.core.files import cache_directory, replacing

CachedArrays = tuple[dict[str, Any], list[np.ndarray]]  # Notes that JSON can hold, and arrays.
Stretch = tuple[int, int, str]  # Where an array starts and stops in a file, and its type.

_log = logging.getLogger(__name__)
_ALIGNMENT = 8


@functools.cache
def _code() -> str:
    """A hash of the code that makes entries, so that editing it cannot leave stale ones in use."""
    package = Path(__file__).parents[1]
    files = [package / "core/text.py", *sorted(package.glob("formats/*.py")), *sorted(package.glob("data/*.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _path(key: Any) -> Path:
    name = hashlib.sha256(json.dumps([_code(), key], sort_keys=True).encode()).hexdigest()[:32]
    return cache_directory() / "corpora" / f"{name}.npz"


def read(key: Any) -> CachedArrays | None:
    """The entry under `key`, or None if it is missing or fails the archive's checksums."""
    path = _path(key)
    if not path.exists():
        return None
    try:
        with path.open("rb") as file, np.load(file) as archive:
            notes = json.loads(archive["notes"].tobytes())
            return notes["notes"], [archive[f"arr_{i}"] for i in range(notes["arrays"])]
    except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile) as error:
        _log.info("The cached corpus %s is damaged (%s), and will be rebuilt.", path, error)
        return None


def fetch(key: Any, make: Callable[[], CachedArrays]) -> CachedArrays:
    """The entry under `key`, made and stored if need be."""
    if entry := read(key):
        return entry
    notes, arrays = make()
    _write(key, notes, arrays)
    return notes, arrays


def _write(key: Any, notes: dict[str, Any], arrays: list[np.ndarray]) -> None:
    path = _path(key)
    encoded = np.frombuffer(json.dumps({"notes": notes, "arrays": len(arrays)}).encode(), np.uint8)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary:
            np.savez(temporary, *arrays, notes=encoded)
    except OSError as error:
        _log.warning("Cannot cache the corpus in %s (%s). Set GRU_RESEARCH_CACHE to move it.", path.parent, error)


def read_mapped(key: Any, dtype: np.dtype) -> CachedArrays | None:
    """The entry that `fetch_mapped` stored under `key`, or None if it is missing or damaged."""
    path = _path(key).with_suffix(".bin")
    with contextlib.suppress(OSError), path.open("rb") as file:
        if (entry := read(key)) is None:
            return None
        if entry[0]["checksum"] == _checksum(file):
            return entry[0], _mapped(file, dtype)
        _log.info("The cached corpus %s is damaged, and will be rebuilt.", path)
    return None


def fetch_mapped(key: Any, dtype: np.dtype, make: Callable[[IO[bytes]], dict[str, Any]]) -> CachedArrays:
    """As `fetch`, for one array that need not fit in memory. `make` writes its bytes, and returns the notes."""
    if entry := read_mapped(key, dtype):
        return entry
    path = _path(key).with_suffix(".bin")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary, temporary.open("w+b") as written:
            notes = make(written) | {"checksum": _checksum(written)}
            arrays = _mapped(written, dtype)
    except OSError:
        # The cache is full or read-only, of which `_write` warns.
        with tempfile.TemporaryFile() as unnamed:
            notes = make(unnamed) | {"checksum": ""}
            arrays = _mapped(unnamed, dtype)
    _write(key, notes, [])
    return notes, arrays


def scratch_beside(file: IO[bytes]) -> IO[bytes]:
    """A nameless file on the disk of the one that `make` was given. The system's temporary folder may be memory."""
    return tempfile.TemporaryFile(dir=os.path.dirname(file.name) if isinstance(file.name, str) else None)


def append(file: IO[bytes], blocks: Iterable[np.ndarray]) -> Stretch:
    """Writes one of several arrays of a mapped entry, a block at a time."""
    file.write(bytes(-file.tell() % _ALIGNMENT))
    start, dtype = file.tell(), ""
    for block in blocks:
        file.write(block.data)
        dtype = block.dtype.str
    return start, file.tell(), dtype


def _mapped(file: IO[bytes], dtype: np.dtype) -> list[np.ndarray]:
    file.flush()
    return [np.memmap(file, dtype, "r")]


def _checksum(file: Any) -> str:
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()
