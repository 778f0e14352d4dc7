"""Files that appear whole or not at all, and the cache folder."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from gru_research.core.text import PathLike

if TYPE_CHECKING:
    from etils import epath

PARTIAL_PREFIX = ".gru_research-partial-"


def cache_directory() -> Path:
    """Where tokenised corpora and compiled programs are kept. Deleting it loses nothing but time."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gru_research"
    return Path(os.environ.get("GRU_RESEARCH_CACHE") or default)


@contextlib.contextmanager
def replacing(path: PathLike, prefix: str = PARTIAL_PREFIX) -> Iterator[Path]:
    """Yields a temporary path beside `path` on a disk, which takes its place if the block succeeds.

    After a crash or a power cut, `path` has either its old content or all of the new.
    """
    target = Path(path)
    temporary = target.with_name(f"{prefix}{secrets.token_hex(8)}{target.suffix}")
    try:
        yield temporary
        _sync(temporary)
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
        _sync(target.parent)
    finally:
        temporary.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    """Returns when the disk has the content of a file, or the names in a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_whole(path: "epath.Path", content: bytes) -> None:
    """Writes a file whole or not at all, on a disk or in a bucket."""
    if "://" in os.fspath(path):
        from gru_research.core.cloud import filesystem  # Keeps epath out of every command's start-up.

        # An object appears only when its upload is complete.
        filesystem(path).pipe_file(os.fspath(path), content)
    else:
        with replacing(path) as temporary:
            temporary.write_bytes(content)


def remove_partial_files(folder: "epath.Path | Path") -> None:
    """Deletes what a killed `write_whole` left in `folder`. Call it while holding the folder's lock."""
    for partial in folder.glob(f"{PARTIAL_PREFIX}*"):
        partial.unlink(missing_ok=True)
