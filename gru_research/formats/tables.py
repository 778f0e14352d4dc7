"""Streams the rows of a file, in the format that its ending names. What its columns mean is left to callers."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from gru_research.core.errors import UserError
from gru_research.core.text import COMPRESSED, PathLike, display_name
from gru_research.formats import delimited, markup, records
from gru_research.formats.rows import Row

_READERS: dict[str, Callable[[PathLike, str], Iterator[Row]]] = {
    ".tsv": delimited.read_tsv,
    ".csv": delimited.read_csv,
    ".jsonl": records.read_json,
    ".ndjson": records.read_json,
    ".json": records.read_json,
    ".parquet": records.read_parquet,
    ".tmx": markup.read_xml,
    ".xml": markup.read_xml,
    ".sgm": markup.read_sgml,
    ".sgml": markup.read_sgml,
}
DELIMITED = (".tsv", ".csv")
MARKUP_ENDINGS = (".tmx", ".xml", ".sgm", ".sgml")


def ending_of(path: PathLike) -> str:
    """Such as `.tsv`, for a plain or a compressed file."""
    stem, ending = os.path.splitext(os.fspath(path).lower())
    return os.path.splitext(stem)[1] if ending in COMPRESSED else ending


def is_table(path: PathLike) -> bool:
    """Whether `read_rows` knows the file's ending."""
    return ending_of(path) in _READERS


def read_rows(path: PathLike, encoding: str = "utf-8") -> Iterator[Row]:
    """Every row of a plain or compressed table, blank ones too."""
    if not is_table(path):
        raise UserError(
            f"The ending of {display_name(path)} does not say what kind of table it is. Give it one of "
            f"{', '.join(_READERS)}, which {' or '.join(COMPRESSED)} may follow."
        )
    # Most formats are read twice, and a second reading of a pipe would wait for ever.
    if Path(path).expanduser().is_fifo():
        raise UserError(f"{display_name(path)} is a pipe, but a table must be a regular file.")
    return _READERS[ending_of(path)](path, encoding)
