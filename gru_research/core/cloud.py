"""Paths that may lie in a bucket, where they see what other processes have written."""

import os
from typing import Any

from etils import epath
from etils.epath import backend, gpath

from gru_research.core.text import PathLike


def filesystem(path: PathLike) -> Any:
    """The fsspec file system of a path in a bucket. gcsfs keeps listings for ever, so it is made to forget them."""
    found = backend.fsspec_backend.fs(path)
    found.invalidate_cache()
    return found


class _BucketPath(gpath.PosixGPath):
    @property
    def _backend(self) -> backend.Backend:
        # epath asks for this before each access. It would prefer TensorFlow's client, which has caches of its own.
        filesystem(self)
        return backend.fsspec_backend


def as_path(name: PathLike) -> epath.Path:
    """An absolute path on a disk, or a path in a bucket. No listing is stale for it, or for paths made from it."""
    name = os.fspath(name)
    return _BucketPath(epath.Path(name)) if "://" in name else epath.Path(os.path.abspath(os.path.expanduser(name)))
