"""The rows of JSON and Parquet files. The names come first, and a nested one is written as in `translation.en`."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gru_research.core.errors import UserError
from gru_research.core.text import PathLike, clean, open_binary, raw_lines, reading, running_text
from gru_research.formats.rows import Row

Records = Iterable[tuple[int, dict[str, str]]]  # Each with its line.
Items = Iterable[tuple[int, Any]]

_ARRAY_OF_ITEMS = re.compile(r"\s*\[\s*[\[\]{]")
_PARQUET_BATCH = 4096
# Numbers stay as they are spelled.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


def as_rows(records: Callable[[], Records]) -> Iterator[Row]:
    """A header and a row for each record. Records may differ in their keys, so a pass of its own finds them."""
    forms = dict.fromkeys(tuple(record) for _, record in records())
    # The fullest records give the order, so that a first one with a gap does not turn a pair of languages round.
    names = list(dict.fromkeys(name for form in sorted(forms, key=len, reverse=True) for name in form))
    yield Row(1, [clean(name) for name in names], is_names=True)
    for line, record in records():
        yield Row(line, [clean(record.get(name, "")) for name in names])


def read_json(path: PathLike, encoding: str) -> Iterator[Row]:
    """One item a line, or else an array of them, which is read whole and numbered from 1.

    The items are all objects, or all lists of cells.
    """
    if not _ARRAY_OF_ITEMS.match(next(running_text(path, encoding), "")):
        return _rows_of(lambda: _items_in_lines(path, encoding), f"{path}, line")
    items = _decoded("".join(running_text(path, encoding)), path, 1)
    return _rows_of(lambda: enumerate(items, 1), f"{path}, item")


def _items_in_lines(path: PathLike, encoding: str) -> Items:
    for number, line in enumerate(raw_lines(path, encoding), 1):
        yield number, _decoded(line.strip() or "{}", path, number)


def _rows_of(items: Callable[[], Items], where: str) -> Iterator[Row]:
    if isinstance(next((item for _, item in items() if item), None), list):
        return (Row(number, _cells(item, f"{where} {number}")) for number, item in items())
    return as_rows(lambda: ((number, _record(item, f"{where} {number}")) for number, item in items()))


def _decoded(text: str, path: PathLike, first_line: int) -> Any:
    try:
        value = _DECODER.decode(text)
        # Half of a surrogate pair is valid JSON, and cannot be written to any file.
        if "\\ud" in text or "\\uD" in text:
            json.dumps(value, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        line, reason = first_line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        raise UserError(f"{path}, line {line} is not JSON: {reason}.") from error
    return value


def _cells(value: Any, where: str) -> list[str]:
    if value and not isinstance(value, list):
        raise UserError(f"{where} must be a JSON list, as the first is.")
    return [clean(_as_text(cell)) for cell in value or ()]


def _record(value: Any, where: str) -> dict[str, str]:
    if not isinstance(value, dict):
        raise UserError(f'{where} must be one JSON object, such as {{"source": ..., "target": ...}}.')
    return dict(_flattened(value))


def _flattened(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, _as_text(value)


def _as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False, default=str)


def read_parquet(path: PathLike, encoding: str) -> Iterator[Row]:
    """Rows are numbered from 1. The format is always UTF-8."""
    import pyarrow  # Takes a tenth of a second.
    from pyarrow import parquet

    def flat(table: Any) -> Any:
        return flat(table.flatten()) if any(pyarrow.types.is_struct(kind) for kind in table.schema.types) else table

    def texts(column: Any) -> list[str]:
        if column.type in (pyarrow.binary(), pyarrow.large_binary(), pyarrow.binary_view()):
            column = column.cast(pyarrow.large_string())
        return [clean(_as_text(value)) for value in column.to_pylist()]

    with reading(path), open_binary(path) as file:
        try:
            table, number = parquet.ParquetFile(file), 0
            yield Row(1, [clean(name) for name in flat(table.schema_arrow.empty_table()).column_names], is_names=True)
            for batch in table.iter_batches(_PARQUET_BATCH, use_threads=False):
                columns = map(texts, flat(pyarrow.Table.from_batches([batch])).columns)
                for cells in zip(*columns, strict=True):
                    yield Row(number := number + 1, list(cells))
        except pyarrow.ArrowException as error:
            raise UserError(f"{path} is not a Parquet table of text: {error}") from error
