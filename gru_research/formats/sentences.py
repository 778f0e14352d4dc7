"""A table of sentences: its header, and the columns that hold them. In doubt, it shows the first row and asks."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Literal

from gru_research.core.errors import UserError, unknown
from gru_research.core.text import BOUNDARY, PathLike
from gru_research.formats.contents import SAMPLE_ROWS, content_of, counts_columns
from gru_research.formats.headings import Heading, parse_heading
from gru_research.formats.rows import Row, caseless

Header = Literal["auto", "yes", "no"]

_MOST_TITLE_ROWS, _MOST_WORDS_IN_A_NAME = 10, 3


class SentenceTable:
    """The rows of a file, of which the first thousand show its layout.

    Args:
        rows: All of its rows.
        path: Its file.
        header: Whether it has one.
        names: Names that the user gave for columns. A row that has one is the header.

    Attributes:
        first: The header, or else the first row with text.
        sample: The first rows of data that have text.
        headings: What the header says of each column.
        contents: What the sample has in each column.
        sentences: The columns that hold sentences, and not ids, scores or other notes.
    """

    def __init__(
        self, rows: Iterator[Row], path: PathLike, header: Header = "auto", names: Collection[str] = ()
    ) -> None:
        top = list(itertools.islice(rows, SAMPLE_ROWS))
        filled = [row for row in top if _filled_cells(row)]
        found = _find_header(filled, header, {caseless(name) for name in names if name and not name.isdecimal()})
        titles = _titles(top) if header == "auto" and not found else 0
        data, filled = (
            top[top.index(found) + 1 if found else titles :],
            [row for row in top[titles:] if _filled_cells(row)],
        )
        self.path, self.has_header, self._data = path, found is not None, itertools.chain(data, rows)
        self.first = found or next(iter(filled), Row(1, []))
        self.sample = [row for row in data if _filled_cells(row) and not self.is_header(row)]
        self.headings = [parse_heading(cell) if found else Heading() for cell in self.first.cells]
        self.contents = [content_of(self.sample, column) for column in range(len(self.headings))]
        self.sentences = self._sentence_columns()

    def is_header(self, row: Row) -> bool:
        """Whether a row repeats the header, as where files were joined."""
        return self.has_header and not self.first.is_names and row.cells == self.first.cells

    def _sentence_columns(self) -> list[int]:
        columns = list(zip(self.headings, self.contents, strict=True))
        texts = [heading for heading, content in columns if content == "text" and not heading.is_note]
        wanted = {"text"} if len(texts) > 1 else {"text", "formula", "nested"}
        if not wanted & set(self.contents):
            # Where nothing else is there, as in a list of made-up words, short cells are the sentences.
            wanted = {"id", "label"}
        # Beside a `text` and its `translation`, a `source` that holds a few labels says where they came from.
        has_named_pair = sum(heading.is_usual for heading in texts) > 1

        def holds_sentences(column: int) -> bool:
            heading, content = columns[column]
            if heading.tag in ("id", "no", "nr") and not heading.side:
                # These are also the codes of Indonesian, Norwegian and Ndebele.
                return content in wanted and any(" " in row.at(column) for row in self.sample)
            is_named = heading.is_usual and bool(heading.side or heading.language)
            if heading.side and has_named_pair:
                return content in ("text", "nested", "empty")
            return is_named or (content in wanted and not heading.is_note)

        return list(filter(holds_sentences, range(len(columns))))

    def check_flat(self, column: int, advice: str) -> None:
        """Refuses a column of lists or objects, whose brackets would be taken for words."""
        if self.contents[column] == "nested":
            problem = f"column {column + 1} holds lists or objects, as in {self.sample[0].at(column)[:40]!r}."
            raise self.doubt(problem, f"Give each sentence a column of its own. {advice}".strip())

    def column(self, name: str, advice: str) -> int:
        """The column with a number from 1, or with a name in the header."""
        cells = self.first.cells
        if name.isdecimal():
            if not 1 <= int(name) <= len(cells):
                raise UserError(f"{self.path}, {self.first} has no column {name}, only 1 to {len(cells)}.")
            return int(name) - 1
        found = self.named(name)
        if not found:
            raise UserError(f"{self.path}, {self.first}: {unknown('column', name, cells)}")
        if len(found) > 1:
            raise self.doubt(f"which of the columns named {name!r} is meant?", advice)
        return found[0]

    def named(self, name: str) -> list[int]:
        """The columns that have this name, or else this last part of a nested one."""
        keys = [caseless(cell) for cell in self.first.cells]
        whole = [column for column, key in enumerate(keys) if key == caseless(name)]
        return whole or [column for column, key in enumerate(keys) if key.endswith(f".{caseless(name)}")]

    def in_language(self, language: str) -> list[int]:
        """The columns of sentences in a language, given by any code or name."""
        wanted = parse_heading(f"translation.{language}")
        return self.named(language) or [column for column in self.sentences if self.headings[column].is_in(wanted)]

    def doubt(self, question: str, advice: str) -> UserError:
        """The error that shows the first row."""
        return UserError(f"{self.path}, {self.first}: {question} {advice}")

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        """The rows below the header, once. One in which the `columns` may have shifted is refused."""
        first, needed = self.first, max(columns) + 1
        widths = {first.width, *(row.width for row in self.sample[:1] if len(row.cells) == len(first.cells))}
        for row in self._data:
            # A delimiter inside a sentence would shift the columns, and only their number shows it.
            is_odd = len(row.cells) != len(first.cells) and (len(row.cells) < needed or row.width not in widths)
            if is_odd and _filled_cells(row):
                raise UserError(
                    f"{self.path}, line {row.line} has {len(row.cells)} columns, but line {first.line} has "
                    f"{len(first.cells)}. Every row needs the same number, and a sentence that holds the delimiter "
                    "must be in quotation marks."
                )
            yield row


def _filled_cells(row: Row) -> list[str]:
    return [cell for cell in row.cells if cell and cell != BOUNDARY]


def _find_header(filled: Sequence[Row], header: Header, names: Collection[str]) -> Row | None:
    """The header among the first rows with text. Titles may stand above it."""
    if not filled or filled[0].is_names:
        return next(iter(filled), None)
    if header == "no":
        if names:
            raise UserError("Columns can have names only in a header, but data.header is no.")
        return None
    top = filled[:_MOST_TITLE_ROWS]
    # A title has fewer cells than the table.
    first = next(row for row in top if len(_filled_cells(row)) >= min(2, max(len(_filled_cells(x)) for x in top)))
    rows = top[top.index(first) :]
    below = filled[filled.index(first) + 1 :]
    has_numbers = _heads_numbers(first, below)
    # The names of groups of columns may stand above those of the columns.
    has_groups = has_numbers or len(_filled_cells(first)) < len(first.cells)
    for row in rows:
        if set(names) & set(map(caseless, row.cells)):
            return row
        headings = [parse_heading(cell) for cell in _filled_cells(row)]
        has_sides = {"source", "target"} <= {heading.side for heading in headings if heading.is_usual}
        has_names = has_sides or (row in rows[: 1 + has_groups] and _are_names(headings))
        if has_names and not _has_a_label(row, filled):
            return row
    return first if names or header == "yes" or has_numbers or counts_columns(first, below) else None


def _titles(top: Sequence[Row]) -> int:
    """How many rows stand above a table without a header: lone cells that end in a blank row, or that are comments."""
    start = next((number for number, row in enumerate(top[:_MOST_TITLE_ROWS]) if len(_filled_cells(row)) > 1), 0)
    above = [row for row in top[:start] if _filled_cells(row)]
    is_set_off = bool(above) and (not top[start - 1].width or all(row.at(0).startswith("#") for row in above))
    return start if is_set_off else 0


def _are_names(headings: Sequence[Heading]) -> bool:
    usual = [heading for heading in headings if heading.is_usual]
    # One language twice is a word and its translation, such as `English` and `Englisch`.
    if len(usual) > 1:
        return len(set(usual)) > 1 or not usual[0].language
    only_notes = all(heading.is_usual or heading.is_note for heading in headings)
    return bool(usual) and only_notes and (len(headings) > 1 or not usual[0].language)


def _heads_numbers(first: Row, below: Sequence[Row]) -> bool:
    """Whether a row of short cells has a word above a column of numbers."""
    is_short = all(len(cell.split()) <= _MOST_WORDS_IN_A_NAME for cell in first.cells)
    words = (column for column, cell in enumerate(first.cells) if cell and content_of([first], column) == "text")
    return is_short and any(content_of(below, column) == "number" for column in words)


def _has_a_label(row: Row, rows: Sequence[Row]) -> bool:
    """Whether a name comes again in a column of labels, as where each row starts with the codes of its languages."""
    others = [other for other in rows if other.cells != row.cells]
    named = (column for column, cell in enumerate(row.cells) if parse_heading(cell).is_usual)
    again = (column for column in named if any(other.at(column) == row.at(column) for other in others))
    return any(content_of([row, *others], column) == "label" for column in again)
