"""One side of a text, from lines or any table. `FILE#NAME` chooses a column by number, name, language or author."""

import collections
import dataclasses
import logging
import os
import re
from collections.abc import Iterator, Sequence

from gru_research.core.errors import UserError
from gru_research.core.text import PathLike, clean, display_name, equally_long, raw_lines
from gru_research.formats.contents import SAMPLE_ROWS, content_of
from gru_research.formats.headings import Side
from gru_research.formats.markup import SEGMENT_ID
from gru_research.formats.rows import Row
from gru_research.formats.sentences import SentenceTable
from gru_research.formats.tables import DELIMITED, MARKUP_ENDINGS, ending_of, is_table, read_rows

_log = logging.getLogger(__name__)
# What joins references in a line, and the fields of an n-best list.
_JOINT = re.compile(r"\t| \|\|\| ")


@dataclasses.dataclass
class Text:
    """The cleaned lines that a file has for one side.

    Attributes:
        name: How messages refer to it.
        versions: Its lines. References may come in several versions.
        ids: What a test set in markup calls each segment.
    """

    name: str
    versions: list[list[str]]
    ids: list[str] | None = None

    @property
    def lines(self) -> list[str]:
        """The first version."""
        return self.versions[0]

    def take(self, indices: Sequence[int]) -> "Text":
        """The segments at `indices`."""
        versions = [[lines[i] for i in indices] for lines in self.versions]
        return Text(self.name, versions, self.ids and [self.ids[i] for i in indices])


def file_of(name: PathLike) -> str:
    """The file that `FILE` or `FILE#NAME` reads."""
    path, _, _ = (name := os.fspath(name)).rpartition("#")
    return path if is_table(path) and not os.path.exists(os.path.expanduser(name)) else name


def _open(name: PathLike, side: Side, encoding: str, usual: Sequence[str]) -> tuple[SentenceTable, list[int]] | None:
    """A table and its columns for a side. None if the file holds plain lines."""
    path = file_of(name)
    chosen = os.fspath(name)[len(path) + 1 :]
    if not is_table(path):
        return None
    table = SentenceTable(read_rows(path, encoding), path)
    if not chosen and not table.has_header and ending_of(path) in DELIMITED and not _is_regular(table.sample):
        return None
    if not table.sample:
        return table, [0]
    advice = f"Choose one as in {path}#NAME, by its number from 1, its name or its language."
    if chosen:
        table = SentenceTable(read_rows(path, encoding), path, names=[chosen]) if table.named(chosen) else table
        by_author = [column for column in table.sentences if table.headings[column].author == chosen]
        found = by_author or table.in_language(chosen) or [table.column(chosen, advice)]
        found = [column for column in found if table.headings[column].side == side] or found
    else:
        found = _columns_of(table, side, usual)
    languages = {table.headings[column].language for column in found}
    are_references = all(table.headings[column].side == "target" for column in found) and len(languages) == 1
    if len(found) != 1 and not (side == "target" and are_references):
        raise table.doubt(f"which column is the {side}?", advice)
    for column in found:
        table.check_flat(column, "")
    return table, found


def _usual_count(counts: Sequence[int]) -> int | None:
    """The count that nearly all have, if there is one."""
    common = (count for count, n in collections.Counter(counts).items() if n >= 0.8 * len(counts))
    return next(common, None)


def _is_regular(rows: Sequence[Row]) -> bool:
    """Whether they are a table's, and not sentences that have a delimiter here and there."""
    widths = [len(row.cells) for row in rows]
    return set(widths) == {1} or _usual_count(widths) not in (None, 1)


def _columns_of(table: SentenceTable, side: Side, usual: Sequence[str]) -> list[int]:
    """The columns that can be this side."""
    if table.first.width == 1:
        return [0]
    if len(table.sentences) == 1:
        return table.sentences
    for name in filter(None, usual):
        if found := table.in_language(name):
            return found
    if found := [column for column in table.sentences if table.headings[column].side == side]:
        return found
    # Beside a source and nothing else, the other column is its translation, and the other way round.
    others = [column for column in table.sentences if not table.headings[column].side]
    return others if side != "hypothesis" and len(table.sentences) == 2 else []


def stream_lines(name: PathLike, side: Side, encoding: str = "utf-8", usual: Sequence[str] = ()) -> Iterator[str]:
    """The cleaned sentences of a side. Of several references it takes the first.

    Args:
        name: A file, perhaps with `#NAME`, or `"-"`.
        side: What its sentences are to be.
        encoding: That of the file.
        usual: Names or languages of the column, which count where the table has them.
    """
    if (opened := _open(name, side, encoding, usual)) is None:
        return map(clean, raw_lines(name, encoding))
    table, columns = opened
    return (row.at(columns[0]) for row in table.rows(columns) if not table.is_header(row))


def read_text(name: PathLike, side: Side, encoding: str = "utf-8", joined: int | None = None) -> Text:
    """All that a file has for a side.

    Args:
        name: As for `stream_lines`.
        side: Likewise.
        encoding: Likewise.
        joined: How many versions each plain line holds, between tabs or `|||`. None: a tab is a space.
    """
    if (opened := _open(name, side, encoding, ())) is None:
        lines, shown = list(raw_lines(name, encoding)), display_name(name)
        _check_plain(lines, shown)
        return Text(shown, _split_versions(lines, shown, joined))
    table, columns = opened
    rows = [row for row in table.rows(columns) if not table.is_header(row)]
    has_ids = ending_of(table.path) in MARKUP_ENDINGS and table.first.at(0) == SEGMENT_ID
    versions = [[row.at(column) for row in rows] for column in columns]
    return Text(display_name(name), versions, [row.at(0) for row in rows] if has_ids else None)


def _check_plain(lines: Sequence[str], name: str) -> None:
    rows = [Row(number, [line.strip()]) for number, line in enumerate(lines[:SAMPLE_ROWS], 1) if line.strip()]
    if content_of(rows, 0) == "nested":
        raise UserError(
            f"{name} is read as lines of text, but holds lists or objects, as in {rows[0]}. Give JSON Lines as a file "
            "with the ending .jsonl."
        )


def _split_versions(lines: list[str], name: str, joined: int | None) -> list[list[str]]:
    if joined is None or joined == 1:
        filled = [line for line in lines if line.strip()] if joined else []
        if _usual_count([len(_JOINT.findall(x)) for x in filled]) and any(_JOINT.search(x.strip()) for x in filled):
            raise UserError(
                f"{name} has tabs or ||| in its lines, as in {filled[0][:80]!r}. If each joins N references, add "
                "--num_refs=N. If it is a table, give it the ending .tsv and choose a column, as in FILE.tsv#2."
            )
        return [[clean(line) for line in lines]]
    rows = [_JOINT.split(line) if line.strip() else [""] * joined for line in lines]
    for number, cells in enumerate(rows, 1):
        if len(cells) != joined:
            raise UserError(f"{name}, line {number} has {len(cells)} references, but --num_refs={joined}.")
    return [[clean(cells[version]) for cells in rows] for version in range(joined)]


def line_up(texts: Sequence[Text], reference: Text | None = None) -> list[Text]:
    """`texts`, line by line with each other. Segments that a `reference` in markup does not translate are left out."""
    known = reference if reference and reference.ids else next((text for text in texts if text.ids), None)
    if known is not None:
        kept = [i for i, versions in enumerate(zip(*known.versions, strict=True)) if any(versions)]
        texts = [_in_order_of(known, text) for text in texts]
        if known is reference and len(kept) < len(known.lines):
            _log.info(f"Left out {len(known.lines) - len(kept):,} segments that have no reference in {known.name}.")
            texts = [text.take(kept) if len(text.lines) == len(known.lines) else text for text in texts]
    names, files = zip(*((text.name, lines) for text in texts for lines in text.versions), strict=True)
    versions = iter(equally_long(names, files))
    return [Text(text.name, [next(versions) for _ in text.versions]) for text in texts]


def _in_order_of(known: Text, text: Text) -> Text:
    """Systems may list a test set's documents in another order."""
    assert known.ids is not None
    places = {name: place for place, name in enumerate(text.ids or ())}
    is_reordered = len(places) == len(text.lines) == len(known.ids) and places.keys() == set(known.ids)
    return text.take([places[name] for name in known.ids]) if is_reordered else text
