"""The rows of CSV and TSV files."""

import collections
import functools
import importlib.util
import io
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from gru_research.core.errors import UserError
from gru_research.core.text import MAX_LINE_CHARACTERS, PathLike, clean, display_name, raw_lines
from gru_research.formats.rows import Row

_DELIMITERS = "\t;,|"  # In a tie the rarer in prose wins.
_SAMPLE_LINES = 200
# A quoted cell with a doubled mark that opens a quotation. `"Why?""Because."` has none, and is prose.
_ESCAPED = re.compile(r'(?="""|.* ""\w)"[^"]*(?:""[^"]*)+"')
# A row as R writes it: all text is quoted, and a quotation mark inside has a backslash.
_BACKSLASHED = re.compile(r'(?:(?:"(?:\\"|[^"])*+"|[\w.+-]*+)[\t;,|\n])++')


@functools.cache
def _csv() -> Any:
    """An instance of the standard parser that is ours alone, since `csv.field_size_limit` holds for a whole process."""
    spec = importlib.util.find_spec("_csv")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(MAX_LINE_CHARACTERS)
    return module


def _reader(lines: Iterable[str], delimiter: str, strict: bool) -> Any:
    lines = (line.replace('\\"', '""') if '\\"' in line and _BACKSLASHED.fullmatch(line) else line for line in lines)
    return _csv().reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _parse(lines: Iterable[str], path: PathLike, delimiter: str) -> Iterator[Row]:
    reader, start = _reader(lines, delimiter, strict=True), 1
    try:
        for cells in reader:
            yield Row(start, cells)
            start = reader.line_num + 1
    except _csv().Error as error:
        raise UserError(
            f"{display_name(path)}, line {start} is not CSV: {error}. Put a cell that holds quotation marks in "
            "quotation marks, and double those inside."
        ) from error


def _cleaned(rows: Iterable[Row]) -> Iterator[Row]:
    return (Row(row.line, [clean(cell) for cell in row.cells]) for row in rows)


def read_csv(path: PathLike, encoding: str, names: Collection[str] = ()) -> Iterator[Row]:
    """The rows of a file with any of the usual delimiters. Given lower-case `names`, none unless a row has them."""
    # In CSV, unlike in a file of sentences, a lone CR ends a row: Excel for Mac can save them so.
    lines = (part for line in raw_lines(path, encoding, only_returns=True) for part in io.StringIO(line + "\n", None))
    sample = list(itertools.islice(lines, _SAMPLE_LINES))
    lines = (line for line in itertools.chain(sample, lines))
    # Excel's way to name the delimiter.
    for delimiter in _DELIMITERS:
        if sample[:1] == [f"sep={delimiter}\n"]:
            return _cleaned(itertools.islice(_parse(lines, path, delimiter), 1, None))
    for line, delimiter in itertools.product(sample if names else (), _DELIMITERS):
        if set(names) <= {clean(cell).strip('"').lower() for cell in line.split(delimiter)}:
            return _cleaned(_parse(lines, path, delimiter))
    if names:
        return iter(())
    delimiter = max(_DELIMITERS, key=lambda delimiter: _regularity(sample, delimiter))
    return _cleaned(_parse(lines, path, delimiter if _regularity(sample, delimiter) else ","))


def _regularity(sample: list[str], delimiter: str) -> float:
    """The share of rows that `delimiter` cuts into the commonest number of cells; 0 if it leaves most of them whole."""
    try:
        widths = collections.Counter(len(cells) for cells in _reader(sample, delimiter, strict=False) if cells)
    except _csv().Error:
        return 0
    width, count = max(widths.items(), key=lambda item: item[1], default=(1, 0))
    return count / widths.total() if width > 1 else 0


def read_tsv(path: PathLike, encoding: str, literal: bool = False) -> Iterator[Row]:
    """The rows of a tab-separated file. Quotation marks are text if `literal`, or if no spreadsheet put them there."""
    if not literal and _is_from_spreadsheet(path, encoding):
        yield from _cleaned(_parse((line + "\n" for line in _tsv_lines(path, encoding)), path, "\t"))
        return
    for number, line in enumerate(_tsv_lines(path, encoding), 1):
        cells = line.split("\t")
        # Rows from a spreadsheet may have been joined to others.
        if '""' in line and not literal:
            cells = [cell[1:-1].replace('""', '"') if _ESCAPED.fullmatch(cell) else cell for cell in cells]
        yield Row(number, [clean(cell) for cell in cells])


def _tsv_lines(path: PathLike, encoding: str) -> Iterator[str]:
    """A lone CR ends a row only in a file without line feeds. Corpora have stray ones inside their sentences."""
    lines = raw_lines(path, encoding, only_returns=True)
    first = list(itertools.islice(lines, 2))
    has_rows = len(first) == 1 and all("\t" in part for part in first[0].split("\r")[-1:] if part)
    return iter(first[0].split("\r")) if has_rows else itertools.chain(first, lines)


def _is_from_spreadsheet(path: PathLike, encoding: str) -> bool:
    """Whether the whole file is valid CSV, and its quotation marks are those that a program would add.

    Programs quote every cell of text, or else those that hold a quotation mark, a line break or a delimiter.
    """
    if not any('"' in line for line in _tsv_lines(path, encoding)):
        return False
    lines, copies = itertools.tee(line + "\n" for line in _tsv_lines(path, encoding))
    reader, read = _reader(lines, "\t", strict=True), 0
    seen = set[str]()
    try:
        for cells in reader:
            written = "".join(itertools.islice(copies, reader.line_num - read))
            read = reader.line_num
            seen.update(_evidence(cell, written) for cell in cells)
            if seen & {"rows between two stray marks", "bare mark"}:
                return False
    except _csv().Error:
        return False
    quotes_all = not seen & {"bare text", "bare delimiter"}
    quotes_delimiters = not seen & {"quoted text", "bare delimiter"}
    return "escaped" in seen or quotes_all or quotes_delimiters


def _evidence(cell: str, row: str) -> str:
    """What a cell shows, given how its `row` is written."""
    if "\n" in cell and "\t" in cell:
        return "rows between two stray marks"
    if '"' in cell:
        return "bare mark" if cell in row and '""' not in row else "escaped"
    is_quoted = f'"{cell}"' in row
    if is_quoted and ("\n" in cell or "\t" in cell):
        return "escaped"
    if not any(map(str.isalpha, cell)):
        return "number"
    return f"{'quoted' if is_quoted else 'bare'} {'delimiter' if ',' in cell else 'text'}"
