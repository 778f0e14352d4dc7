"""What the cells of a column are, judged by their text alone."""

import re
from collections.abc import Sequence
from typing import Literal

from gru_research.core.text import BOUNDARY
from gru_research.formats.rows import Row

# A "formula" is a few words that come again and again, perhaps with other numbers: `User manuals`, `Genesis 1:3`.
# "nested" cells are lists or objects, spelled as in JSON or Python.
Content = Literal["empty", "number", "id", "label", "formula", "nested", "text"]

SAMPLE_ROWS = 1000  # So many show what a file holds.

_NEARLY_ALL = 0.8
_NUMBER = re.compile(r"[-+−#]?[.,]?\d[\d.,:/'-]*(e[-+]?\d+)? ?%?|\d{4}-\d\d-\d\d[ T]\d.*|nan|n/a", re.IGNORECASE)
# One word with a digit, or with parts as a host, a path or a key has them.
_ID = re.compile(r"(?=\D*\d|.*[A-Za-z][./\\_:@][A-Za-z])[!-~]+|https?://\S+|[0-9a-f]{8,}")
_LABEL = re.compile(r"[\w-]+", re.ASCII)
_FEW_WORDS = re.compile(r"\S+( \S+){0,3}(?<![.!?。！？])")
_NESTED = re.compile(r"""[\[{]+["'].*[\]}]|\[[-\d.,\[\] ]*\]""")


def content_of(rows: Sequence[Row], column: int) -> Content:
    """What nearly all the cells of a column are."""
    cells = [cell for row in rows if (cell := row.at(column)) and cell != BOUNDARY]

    def mostly(pattern: re.Pattern[str]) -> bool:
        return sum(bool(pattern.fullmatch(cell)) for cell in cells) >= _NEARLY_ALL * len(cells)

    if not cells:
        return "empty"
    if mostly(_NESTED):
        return "nested"
    if mostly(_NUMBER):
        return "number"
    if mostly(_ID):
        return "id"
    if _repeat(cells, 3) and mostly(_LABEL):
        return "label"
    if _repeat([re.sub(r"\d+", "0", cell) for cell in cells], 10) and mostly(_FEW_WORDS):
        return "formula"
    return "text"


def _repeat(cells: Sequence[str], times: int) -> bool:
    """Whether they are all alike, or each comes so many `times` on average."""
    return len(cells) > 1 and len(set(cells)) <= max(len(cells) // times, 1)


def counts_columns(first: Row, below: Sequence[Row]) -> bool:
    """Whether a row above text is as `0, 1` or `Column1, Column2`, which programs write where columns have no names."""
    cells = [cell for cell in first.cells if cell]
    stem = cells[0][:-1]
    counts = ([f"{stem}{start + number}" for number in range(len(cells))] for start in (0, 1))
    is_counting = len(cells) > 1 and cells in counts
    return is_counting and any(content_of(below, column) == "text" for column in range(len(first.cells)))


def differ_in_length(rows: Sequence[Row], one: int, other: int) -> bool:
    """Whether one column is so much shorter than the other that it would hardly be its translation."""

    def is_shorter(short: int, long: int) -> bool:
        less, more = ("".join(row.at(column) for row in rows) for column in (short, long))
        # Chinese is short in characters, and English is short in bytes beside Hindi.
        return 2 * len(less) < len(more) and 2 * len(less.encode()) < len(more.encode())

    return is_shorter(one, other) or is_shorter(other, one)
