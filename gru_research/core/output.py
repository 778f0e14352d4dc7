"""Where `--output` goes: to a stream, or to a file that appears whole and replaces nothing of value."""

import bz2
import contextlib
import functools
import gzip
import io
import lzma
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from gru_research.core.errors import UserError
from gru_research.core.files import replacing
from gru_research.core.protected import why_protected
from gru_research.core.text import STDIO, PathLike

_COMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    # Without a name and a time in the header, equal texts give equal files.
    ".gz": lambda file: gzip.GzipFile("", "wb", fileobj=file, mtime=0),
    ".xz": functools.partial(lzma.LZMAFile, mode="wb"),
    ".bz2": functools.partial(bz2.BZ2File, mode="wb"),
}
_DESCRIPTOR = re.compile(r"(?:/dev|/proc/(?P<process>\d+)(?:/task/\d+)?)/fd/(?P<number>\d+)")
_MOST_LINKS = 40  # Linux's limit.
# Not the prefix of a run's own partial files, which training deletes: an output may be on its way into that folder.
_UNFINISHED_PREFIX = ".gru_research-output-"


@contextlib.contextmanager
def text_output(path: PathLike, inputs: Iterable[PathLike] = ()) -> Iterator[IO[str]]:
    """A UTF-8 stream to standard output (`"-"`) or to a file, which may be compressed but not one of `inputs`."""
    if path == STDIO:
        yield sys.stdout
        return
    target = Path(path).expanduser()
    compress = _COMPRESSORS.get(target.suffix.lower(), lambda file: file)
    with contextlib.ExitStack() as stack:
        if is_stream(target):
            file = stack.enter_context(_open_stream(target))
        else:
            _check_file(target, inputs)
            temporary = stack.enter_context(replacing(target.resolve(), _UNFINISHED_PREFIX))
            file = stack.enter_context(temporary.open("wb"))
        yield stack.enter_context(io.TextIOWrapper(compress(file), "utf-8", newline="\n"))


def is_stream(path: PathLike) -> bool:
    """Whether `path` is appended to and never replaced: a pipe, a device, or an open file such as `/dev/stdout`."""
    target = Path(path).expanduser()
    return path == STDIO or _descriptor(target) is not None or target.is_fifo() or target.is_char_device()


def _descriptor(path: Path) -> re.Match[str] | None:
    """The file descriptor to which `path` leads. `resolve` would go one link too far, to the file behind it."""
    for _ in range(_MOST_LINKS):
        path = Path(os.path.realpath(path.parent), path.name)
        if (found := _DESCRIPTOR.fullmatch(str(path))) or not path.is_symlink():
            return found
        path = path.parent / path.readlink()
    raise UserError(f"Cannot write {path}: its links form a loop.")


def _open_stream(path: Path) -> IO[bytes]:
    found = _descriptor(path)
    try:
        if found is None or found["process"] not in (None, str(os.getpid())):
            return path.open("ab")
        # Writing nothing fails now, before any work, if the descriptor is closed or only for reading.
        os.write(descriptor := int(found["number"]), b"")
        # Opened anew, the file would have a position of its own, and the shell's next line would overwrite ours.
        return open(descriptor, "ab", closefd=False)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error


def _check_file(path: Path, inputs: Iterable[PathLike]) -> None:
    if not (folder := Path(os.path.realpath(path)).parent).is_dir():
        raise UserError(f"Cannot write {path}: there is no folder {folder}.")
    if path.is_dir():
        raise UserError(f"Cannot write {path}: it is a folder.")
    for source in inputs:
        source = Path("/dev/stdin" if source == STDIO else source).expanduser()
        if path.exists() and source.exists() and path.samefile(source):
            raise UserError(f"{path} is also an input, and would be overwritten. Choose another output file.")
    # A run's file may itself be a link, so both ends count.
    if reason := why_protected(path.parent.resolve() / path.name) or why_protected(path.resolve()):
        raise UserError(f"{path} {reason}. Choose another output file.")
