"""The one place where users' text files are read. Only a line feed ends a line."""

import bz2
import codecs
import collections
import contextlib
import gzip
import io
import itertools
import lzma
import os
import sys
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

from gru_research.core.errors import UserError

PathLike = str | os.PathLike[str]
STDIO = "-"
BOUNDARY = "<p>"  # hunalign's line between paragraphs.
MAX_LINE_CHARACTERS = 1_000_000

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open}
COMPRESSED = tuple(_OPENERS)

# Bytes that do not decode become NUL, which no text holds, so the error can name their line.
codecs.register_error("gru_research.nul", lambda error: ("\0", getattr(error, "end")))  # noqa: B009


def clean(sentence: str) -> str:
    """Composes accents, drops byte-order marks, and makes each run of any white space one plain space."""
    return " ".join(unicodedata.normalize("NFC", sentence.replace("\ufeff", "")).split())


def metric_title(name: str) -> str:
    """How a metric is written for people."""
    return name.replace("_", " ").replace("bleu", "BLEU")


def display_name(path: PathLike) -> str:
    """How messages refer to `path`."""
    return "standard input" if path == STDIO else os.fspath(path)


def raw_lines(path: PathLike, encoding: str = "utf-8", *, only_returns: bool = False) -> Iterator[str]:
    """Streams the lines of a plain or compressed file, or of `"-"`, less their endings and a byte-order mark.

    A file whose lines all end in a lone carriage return is refused, unless the caller splits it (`only_returns`).
    """
    lines = _checked_reads(path, encoding, lambda file: file.readline(MAX_LINE_CHARACTERS + 2), only_returns)
    for number, line in enumerate(lines, 1):
        line = line.removesuffix("\n").removesuffix("\r").removeprefix("\ufeff")
        if len(line) > MAX_LINE_CHARACTERS:
            raise UserError(
                f"{display_name(path)}, line {number} is over the limit of {MAX_LINE_CHARACTERS:,} characters."
            )
        yield line


def running_text(path: PathLike, encoding: str = "utf-8") -> Iterator[str]:
    """Streams a file whose lines may have any length, many at a time. Each ends in a line feed, the last one too.

    A line that is over the limit of `raw_lines` comes in several parts, which end before a space if there is one.
    """
    held = ""
    for block in _checked_reads(path, encoding, lambda file: file.read(MAX_LINE_CHARACTERS)):
        text = (held + block.replace("\ufeff", "")).replace("\r\n", "\n")
        cut = text.rfind("\n") + 1
        if not cut and len(text) > MAX_LINE_CHARACTERS:
            # Something is always held back: it may be half of a CRLF, and it shows that the line is still open.
            cut = space if (space := text.rfind(" ")) > 0 else -1
        if cut:
            yield text[:cut]
        held = text[cut:]
    if held:
        yield held.removesuffix("\r") + "\n"


def _checked_reads(
    path: PathLike, encoding: str, read: Callable[[IO[str]], str], only_returns: bool = False
) -> Iterator[str]:
    """All that `read` takes from a file, call by call. What is not text is refused, with the number of its line."""
    name, number = display_name(path), 1
    advice = f"is not {encoding} text. Name the file's encoding with --encoding, such as gbk or utf-16"
    try:
        with reading(path), _open(path, encoding) as file:
            while text := read(file):
                if number == 1 and "\n" not in text and text.count("\r") > 1 and text[-1] == "\r" and not only_returns:
                    raise UserError(f"{name} ends its lines with carriage returns alone. Save it with LF or CRLF.")
                if "\0" in text:
                    number += text.count("\n", 0, text.index("\0"))
                    raise UserError(f"{name}, line {number} {advice}.")
                yield text
                number += text.count("\n")
    except UnicodeError as error:
        raise UserError(f"{name}, line {number} {advice} ({error}).") from error
    except LookupError as error:
        raise UserError(f"--encoding={encoding} is not a text encoding.") from error


@contextlib.contextmanager
def reading(path: PathLike) -> Iterator[None]:
    """Explains a file that is missing, or whose compression is damaged."""
    try:
        yield
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise UserError(f"Cannot read {display_name(path)}: {getattr(error, 'strerror', None) or error}.") from error


def open_binary(path: PathLike) -> IO[bytes]:
    """The bytes of a plain or compressed file, or of `"-"`, decompressed."""
    if path == STDIO:
        return open(sys.stdin.fileno(), "rb", closefd=False)
    return _OPENERS.get(os.path.splitext(path)[1].lower(), open)(os.path.expanduser(path), "rb")


@contextlib.contextmanager
def _open(path: PathLike, encoding: str) -> Iterator[IO[str]]:
    with open_binary(path) as binary:
        yield io.TextIOWrapper(binary, encoding, errors="gru_research.nul", newline="\n")


def read_lines(path: PathLike, encoding: str = "utf-8") -> list[str]:
    """Every line of a file, cleaned. Blank lines stay, so that line numbers hold."""
    return [clean(line) for line in raw_lines(path, encoding)]


def read_parallel(paths: Sequence[PathLike], encoding: str = "utf-8") -> list[list[str]]:
    """Line-aligned files, cleaned."""
    return equally_long(list(map(display_name, paths)), [read_lines(path, encoding) for path in paths])


def equally_long(names: Sequence[str], files: Sequence[Sequence[str]]) -> list[list[str]]:
    """The lines of each file that `side_by_side` gives."""
    length = sum(1 for _ in side_by_side(names, files))
    return [list(lines[:length]) for lines in files]


def side_by_side(names: Sequence[str], files: Sequence[Iterable[str]]) -> Iterator[Any]:
    """Streams line-aligned files as tuples. Blank lines at the end of a file count only where another has text."""
    rows, blank = enumerate(itertools.zip_longest(*files), 1), 0
    for number, row in rows:
        if None in row:
            shortest = f"{names[row.index(None)]} has {number - 1}"
            with_text = (found for found in itertools.chain([(number, row)], rows) if any(found[1]))
            for last, row in collections.deque(with_text, maxlen=1):
                longest = f"{next(itertools.compress(names, row))} has {last} lines"
                raise UserError(f"{longest} but {shortest}. Line-aligned files must have the same number of lines.")
            return
        if not any(row):
            blank += 1
            continue
        if blank:
            yield from [("",) * len(files)] * blank
            blank = 0
        yield row
