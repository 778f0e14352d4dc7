"""Sentence pairs from a table of any format. Its header, its content and the settings say which columns they are."""

import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator

from gru_research.core.errors import UserError
from gru_research.core.text import BOUNDARY
from gru_research.data.config import NAME_THE_COLUMNS, DataConfig
from gru_research.data.pairs import Pair
from gru_research.formats.contents import differ_in_length
from gru_research.formats.delimited import read_tsv
from gru_research.formats.sentences import Header, SentenceTable
from gru_research.formats.tables import MARKUP_ENDINGS, ending_of, read_rows

_log = logging.getLogger(__name__)
_SIDES = ("source", "target")
_NAME_LANGUAGES = f"Set data.source_language and data.target_language. Or: {NAME_THE_COLUMNS}"
_MERGED = " ~~~ "  # hunalign puts it between the sentences of a group.
# All that makes a header of numbered columns under `data.literal`. Runs of format 1 were read so, and it must not grow.
_LITERAL_LABELS = frozenset(
    """source target src tgt trg input output text sentence translation original reference ref lang language
    english chinese mandarin japanese korean german french spanish italian portuguese russian arabic hindi czech dutch
    en zh ja jp cn ko de fr es it pt ru ar hi cs nl eng cmn zho jpn kor deu fra spa ita por rus
    中文 英文 汉语 英语 日文 日语 日本語 英語 原文 译文 訳文""".split()  # noqa: SIM905
)


@dataclasses.dataclass(frozen=True)
class Direction:
    """How the training set was read, so that the other sets are read the same way.

    Attributes:
        languages: Those of the source and the target, where known.
        is_reversed: Whether its header put the target before the source.
    """

    languages: tuple[str, str] = ("", "")
    is_reversed: bool = False


class PairTable:
    """A corpus in one file.

    Args:
        path: The file.
        config: The settings.
        is_tsv: Whether it is tab-separated, whatever its ending.
        like: The direction of the training set, if this is another.
    """

    def __init__(self, path: str, config: DataConfig, is_tsv: bool, like: Direction | None = None) -> None:
        self._path, self._config, self._like = path, config, like or Direction()
        self._is_tsv = is_tsv or ending_of(path) == ".tsv"
        self._names = [config.source_column, config.target_column]
        # Columns that are taken literally by their numbers heed no name in the header.
        self._by_numbers = config.literal and all(name.isdecimal() for name in self._names)
        self._header = self._literal_header() if self._by_numbers and config.header == "auto" else config.header
        self._table, self._was_read = self._open(self._header), False
        self._columns = (
            self._choose() if self._table.sample or (any(self._names) and self._table.first.cells) else [0, 1]
        )

    def _open(self, header: Header) -> SentenceTable:
        path, config = self._path, self._config
        rows = read_tsv(path, config.encoding, config.literal) if self._is_tsv else read_rows(path, config.encoding)
        return SentenceTable(rows, path, header, self._names)

    def _literal_header(self) -> Header:
        cells = [self._open("no").first.at(int(name) - 1) for name in self._names]
        words = {word for cell in cells for word in cell.lower().replace("-", "_").rstrip("0123456789").split("_")}
        return "yes" if words <= _LITERAL_LABELS else "no"

    @property
    def direction(self) -> Direction:
        """How it is read."""
        if not self._table.sample or self._by_numbers:
            return Direction()
        source, target = (self._table.headings[column].tag for column in self._columns)
        return Direction((source, target), not any(self._names) and self._columns[0] > self._columns[1])

    def _choose(self) -> list[int]:
        """By the settings of columns, then by languages, then by the names of the sides, and last by position."""
        table = self._table
        chosen = [table.column(name, NAME_THE_COLUMNS) if name else None for name in self._names]
        if not (self._config.literal and all(self._names)):
            chosen = [self._by_language(side, chosen[side]) for side in (0, 1)]
        if chosen[0] is not None and chosen[0] == chosen[1]:
            raise UserError(f"{self._path}: the source and the target are both column {chosen[0] + 1}.")
        for side in (0, 1):
            chosen[side] = self._by_side(side, chosen) if chosen[side] is None else chosen[side]
        spare = iter(self._by_position(chosen) if None in chosen else ())
        columns = [next(spare) if column is None else column for column in chosen]
        for column, name in zip(columns, self._names, strict=True):
            if not name:
                self._check_content(column, columns)
        return columns

    def _check_content(self, column: int, pair: list[int]) -> None:
        """Refuses a column that only its name or its place makes a side of the `pair`."""
        table = self._table
        table.check_flat(column, f"If they are the text: {NAME_THE_COLUMNS}")
        has_rival = any(table.contents[other] == "text" for other in table.sentences if other not in pair)
        if has_rival and table.contents[column] not in ("text", "empty") and not table.headings[column].language:
            raise table.doubt(f"column {column + 1} does not seem to hold sentences.", NAME_THE_COLUMNS)

    def _by_language(self, side: int, chosen: int | None) -> int | None:
        table, key = self._table, f"data.{_SIDES[side]}_language"
        named = getattr(self._config, f"{_SIDES[side]}_language")
        language = named or (self._like.languages[side] if chosen is None else "")
        if not language or not table.has_header:
            return chosen
        # The sets of one corpus may be in different varieties, such as en-US and en-GB.
        found = table.in_language(language) or ([] if named else table.in_language(language.partition("-")[0]))
        if not found and any(table.headings[column].language for column in table.sentences):
            asked = f"{key}={language}" if named else f"{language}, as the {_SIDES[side]} of the training set is"
            raise table.doubt(f"no column is in {asked}.", _NAME_LANGUAGES)
        if chosen is not None and found and chosen not in found:
            raise table.doubt(f"column {chosen + 1} is not in {key}={language}.", "Leave one of the settings out.")
        if chosen is not None or not found:
            return chosen
        found = [column for column in found if table.headings[column].side != "hypothesis"] or found
        return self._one_of([c for c in found if table.headings[c].side == _SIDES[side]] or found, side)

    def _one_of(self, columns: list[int], side: int) -> int:
        """The only one of `columns`, or the first of several references in one language."""
        kinds = {(self._table.headings[column].side, self._table.headings[column].tag) for column in columns}
        if len(columns) > 1 and not (len(kinds) == 1 and kinds.pop()[0] == "target"):
            raise self._table.doubt(f"which column is the {_SIDES[side]}?", _NAME_LANGUAGES)
        return columns[0]

    def _candidates(self, chosen: list[int | None]) -> list[int]:
        """The columns of sentences that are still free. Those that the header names as such exclude the rest."""
        headings = {column: self._table.headings[column] for column in self._table.sentences}
        headings = {column: heading for column, heading in headings.items() if heading.side != "hypothesis"}
        in_languages = [column for column, heading in headings.items() if heading.language]
        named = [column for column, heading in headings.items() if heading.is_usual]
        # Beside two languages, a `source` with no `target` says where the pair came from.
        has_sides = set(_SIDES) <= {heading.side for heading in headings.values() if not heading.language}
        columns = in_languages if len(in_languages) > 1 and not has_sides else named
        return [column for column in (columns if len(columns) > 1 else headings) if column not in chosen]

    def _by_side(self, side: int, chosen: list[int | None]) -> int | None:
        found = [column for column in self._candidates(chosen) if self._table.headings[column].side == _SIDES[side]]
        # `source_text` is surer than `source_dataset`.
        found = [column for column in found if self._table.headings[column].is_usual] or found
        return self._one_of(found, side) if found else None

    def _by_position(self, chosen: list[int | None]) -> list[int]:
        table, free, missing = self._table, self._candidates(chosen), chosen.count(None)
        if len(table.first.cells) < 2:
            raise table.doubt("there is one column, and pairs need two.", "Tabs separate them in a TSV.")
        has_names = any(table.headings[column].is_usual for column in free)
        # By custom the pair comes first, and any further text is a note. The keys of a record have no such custom.
        is_customary = not has_names and not table.first.is_names and {0, 1} <= {*free, *chosen}
        if len(free) > missing and is_customary and not differ_in_length(table.sample, 0, 1):
            free = [column for column in free if column < 2]
        if len(free) != missing:
            has_languages = any(table.headings[column].language for column in free)
            raise table.doubt(
                "which columns are the sentences?", _NAME_LANGUAGES if has_languages else NAME_THE_COLUMNS
            )
        if missing == 2 and self._like.is_reversed:
            question = "is the target first, as in the training set?"
            raise table.doubt(question, f"Give this file the same header. Or: {NAME_THE_COLUMNS}")
        if missing == 2 and (self._config.source_language or self._config.target_language):
            _log.warning(
                f"{self._path} names no languages, so data.source_language and data.target_language cannot choose its "
                f"columns. The first of {table.first} is taken as the source. If it is not: {NAME_THE_COLUMNS}"
            )
        return free

    def __iter__(self) -> Iterator[Pair]:
        """Its pairs. A blank row is an empty pair, unless it ends the file."""
        table, (source, target) = self._open(self._header) if self._was_read else self._table, self._columns
        self._was_read = True
        if not table.sample:
            return iter(())
        header = f"{table.first} is taken as a header. " if table.has_header and not table.first.is_names else ""
        _log.info(
            f"{self._path}: {header}The source is column {source + 1} and the target column {target + 1}, as in "
            f"{table.sample[0]}."
        )
        rows = table.rows(self._columns)
        if self._config.literal and self._is_tsv:
            above = [(False, "", "")] * (table.first.line - 1 if table.has_header else 0)
            below = ((any(row.cells), row.at(source), row.at(target)) for row in rows)
            return _without_blank_end(itertools.chain(above, below))
        pairs = ((row.at(source), row.at(target)) for row in rows if not table.is_header(row))
        if ending_of(self._path) in MARKUP_ENDINGS and not self._is_tsv:
            # A unit may be in other languages, and a test set may hold segments that nobody translated.
            return filter(all, pairs)
        return _without_blank_end((any(pair), *pair) for pair in without_boundaries(pairs))


def without_boundaries(pairs: Iterable[Pair]) -> Iterator[Pair]:
    """`pairs` less the marks that hunalign leaves."""
    for pair in pairs:
        if BOUNDARY in pair or _MERGED in pair[0] or _MERGED in pair[1]:
            source, target = (" ".join(x for x in side.split(_MERGED) if x != BOUNDARY) for side in pair)
            yield from [(source, target)] if source or target else []
        else:
            yield pair


def _without_blank_end(rows: Iterable[tuple[bool, str, str]]) -> Iterator[Pair]:
    blank = 0
    for has_text, source, target in rows:
        if has_text:
            yield from [("", "")] * blank
            yield source, target
        blank = 0 if has_text else blank + 1
