"""Finds a table's header, and its columns of text and of targets. In doubt, it shows the row and asks."""

import collections
import logging
import math
from collections.abc import Container, Sequence

from gru_research.core.errors import UserError, unknown
from gru_research.core.text import PathLike
from gru_research.data.config import NAME_THE_COLUMNS, DataConfig
from gru_research.formats.contents import SAMPLE_ROWS, content_of, counts_columns
from gru_research.formats.rows import Row, caseless

# The first of each are the surest: beside a `text`, a `source` says where that came from.
TEXT_NAMES = (
    *("text", "sentence", "review", "question", "tweet", "message", "comment", "document", "content", "body"),
    *("utterance", "input", "source"),
)
TARGET_NAMES = (
    *("label", "labels", "class", "target", "category", "sentiment", "intent", "topic", "tag", "rating", "score"),
    *("value", "output"),
)

_log = logging.getLogger(__name__)
_MOST_TITLE_ROWS = 10
_MOST_WORDS_IN_A_NAME = 3


class Numbers:
    """Contains each text that spells a finite number."""

    def __contains__(self, cell: object) -> bool:
        try:
            return isinstance(cell, str) and math.isfinite(float(cell))
        except ValueError:
            return False


NUMBERS = Numbers()


class ColumnLayout:
    """Which rows of a table are data, and which of its columns are the text and the target.

    Args:
        rows: All of its rows.
        path: Its file.
        config: The settings.
        targets: What a target can be: `NUMBERS`, or the labels of training. Empty if those are still to be found.
        needs_targets: False if only the text is wanted.

    Attributes:
        text: The column of text, counted from 0.
        target: That of the targets, if they are needed or happen to be there.
        data: The rows below the header.
    """

    def __init__(
        self, rows: Sequence[Row], path: PathLike, config: DataConfig, targets: Container[str], needs_targets: bool
    ) -> None:
        self._path, self._config, self._targets, self._needs_targets = path, config, targets, needs_targets
        filled = [row for row in rows if row.width]
        self._first = self._first_row(filled)
        self._rest = filled[filled.index(self._first) + 1 :]
        # A header comes again where files were joined, so a few copies of a row do not show that it is data.
        others = [row for row in self._rest if row.cells != self._first.cells]
        if len(others) > 0.8 * len(self._rest):
            self._rest = others
        self._used = sorted({i for row in (self._first, *self._rest) for i, cell in enumerate(row.cells) if cell})
        self._check_widths()
        self.text, self.target = self._columns()
        self._check_flat()
        self._check_labels()
        self.data = list(rows)
        if self._is_header():
            _log.info(f"{path}, {self._first} is taken as the header.")
            self.data = [row for row in rows[rows.index(self._first) + 1 :] if row.cells != self._first.cells]

    def _first_row(self, filled: Sequence[Row]) -> Row:
        """The header if there is one, and else the first row of data. Titles may stand above it."""
        top, config = filled[:_MOST_TITLE_ROWS], self._config
        texts, targets = {*TEXT_NAMES, caseless(config.source_column)}, {*TARGET_NAMES, caseless(config.target_column)}

        def has_names(row: Row) -> bool:
            words = {caseless(cell) for cell in row.cells if cell and cell not in NUMBERS}
            return row.is_names or bool(words & texts and words & targets)

        headers = filter(has_names, top)
        whole = (row for row in top if sum(map(bool, row.cells)) > 1)
        return next(headers, None) or next(whole, top[0])

    def _check_widths(self) -> None:
        for row in self._rest:
            # A delimiter inside a text would shift the columns, and only their number shows it.
            if row.width > len(self._first.cells):
                raise UserError(
                    f"{self._path}, {row} has more columns than {self._first}. Put a cell that holds the delimiter in "
                    "quotation marks."
                )

    # The columns.

    def _columns(self) -> tuple[int, int | None]:
        if len(self._used) == 1:
            if self._needs_targets:
                raise UserError(
                    f"{self._path}, {self._first} has one column, and needs one of text and one of targets. Tabs "
                    "separate them in a .tsv, and commas or semicolons in a .csv."
                )
            return self._used[0], None
        text = self._chosen("source_column")
        target = self._chosen("target_column") if self._needs_targets else None
        if text is not None and text == target:
            raise UserError(f"data.source_column and data.target_column are both column {text + 1}.")
        text = self._usual(TEXT_NAMES, but=target) if text is None else text
        target = self._usual(TARGET_NAMES, but=text) if target is None else target
        if text is None and target is None and len(self._used) == 2:
            target = self._target_by_content()
        others = [column for column in self._used if column not in (text, target)]
        if len(others) == 1 and (text is None) != (target is None):
            text, target = (others[0], target) if text is None else (text, others[0])
        if text is None or (target is None and self._needs_targets):
            advice = NAME_THE_COLUMNS if self._needs_targets else "Give the texts alone, or under the header `text`."
            raise UserError(f"{self._path}, {self._first}: which column is the text, and which the target? {advice}")
        return text, target

    def _chosen(self, setting: str) -> int | None:
        """The column that a setting names, unless it is empty."""
        name, cells = getattr(self._config, setting), self._first.cells
        where = f"{self._path}, {self._first}, data.{setting}"
        if name.isdecimal():
            if not 1 <= int(name) <= len(cells):
                raise UserError(f"{where}: there is no column {name}, only 1 to {len(cells)}.")
            return int(name) - 1
        if name and caseless(name) not in map(caseless, cells):
            raise UserError(f"{where}: {unknown('column', name, cells)}")
        return self._column_named(name) if name else None

    def _column_named(self, name: str) -> int | None:
        found = [column for column, cell in enumerate(self._first.cells) if caseless(cell) == caseless(name)]
        if len(found) > 1:
            raise UserError(f"{self._path}, {self._first} has two columns named {name!r}. {NAME_THE_COLUMNS}")
        return found[0] if found else None

    def _usual(self, names: Sequence[str], but: int | None) -> int | None:
        """The column whose header has the first of the usual `names`, or else the only one that has any."""
        if self._config.header == "no" and not self._first.is_names:
            return None
        found = {name: self._column_named(name) for name in names}
        # A word that comes again below is a label, such as `question`, and no header.
        found = {name: i for name, i in found.items() if i is not None and i != but and not self._recurs(i)}
        return found.get(names[0], next(iter(found.values())) if len(found) == 1 else None)

    def _cells(self, column: int) -> list[str]:
        return [cell for row in (self._first, *self._rest) if (cell := row.at(column))]

    def _recurs(self, column: int) -> bool:
        return not self._first.is_names and self._first.at(column) in self._cells(column)[1:]

    def _share(self, column: int, kind: Container[str]) -> float:
        cells = self._cells(column)
        return sum(cell in kind for cell in cells) / max(len(cells), 1)

    def _target_by_content(self) -> int | None:
        """Of two columns, the one that cannot be the text."""
        for kind in (self._targets, *([] if self._needs_targets else [NUMBERS])):
            less, more = sorted(self._used, key=lambda column: self._share(column, kind))
            if self._share(more, kind) > 2 * self._share(less, kind):
                return more
        fewer, text = sorted(self._used, key=lambda column: (len(set(self._cells(column))), -column))
        size = {column: sum(map(len, self._cells(column))) for column in self._used}
        # Labels come second by custom. To be taken from the first column, they must be shorter as well as fewer.
        is_plain = self._needs_targets and self._share(text, NUMBERS) <= 0.5
        return fewer if is_plain and (fewer > text or size[fewer] < size[text]) else None

    def _check_flat(self) -> None:
        """Refuses lists, whose brackets would be taken for words, or each combination for a class, unless chosen."""
        target = self.target if self._needs_targets else None
        for column, name in ((self.text, self._config.source_column), (target, self._config.target_column)):
            if column is not None and not name and content_of(self._rest[:SAMPLE_ROWS], column) == "nested":
                raise UserError(
                    f"{self._path}, {self._first}: column {column + 1} holds lists or objects, as in "
                    f"{self._cells(column)[-1][:40]!r}. Give each row one text and one target. To take the column as "
                    f"it stands: {NAME_THE_COLUMNS}"
                )

    def _check_labels(self) -> None:
        """Refuses labels that were chosen as the text, and texts or ids that were chosen as the labels."""
        if self.target is None or self._targets is NUMBERS:
            return
        texts, targets = (collections.Counter(self._cells(column)) for column in (self.text, self.target))
        if self._targets:
            is_swapped = self._share(self.text, self._targets) > max(self._share(self.target, self._targets), 0.5)
        else:
            is_swapped = len(targets) > max(len(texts), targets.total() / 2)
            if not is_swapped and len(targets) > max(0.9 * targets.total(), 20):
                problem = f"column {self.target + 1} is no column of labels, since hardly any of its values comes twice"
                raise UserError(f"{self._path}, {self._first}: {problem}. {NAME_THE_COLUMNS}")
        if is_swapped:
            raise UserError(
                f"{self._path}, {self._first}: column {self.text + 1}, with {len(texts):,} distinct values, looks like "
                f"the labels, and column {self.target + 1}, with {len(targets):,}, like the text. {NAME_THE_COLUMNS}"
            )

    # The header.

    def _is_header(self) -> bool:
        config, first = self._config, self._first
        names = {caseless(name) for name in (config.source_column, config.target_column) if not name.isdecimal()}
        if first.is_names:
            return True
        if (names - {""}) & set(map(caseless, first.cells)):
            if config.header == "no":
                raise UserError("Columns can have names only in a header, but data.header is no.")
            return True
        if config.header != "no" and counts_columns(first, self._rest[:SAMPLE_ROWS]):
            return True
        target = "" if self.target is None else first.at(self.target)
        # The setting holds for every file of a run, but a row with a true target is no header.
        if config.header == "no" or (target in self._targets and self._targets is not NUMBERS):
            return False
        if config.header == "yes":
            return True
        if self.target is not None and (target in self._targets or self._recurs(self.target)):
            return False
        if caseless(first.at(self.text)) in TEXT_NAMES or caseless(target) in TARGET_NAMES:
            return True
        return self.target is not None and bool(target) and self._heads_targets(self.target)

    def _heads_targets(self, column: int) -> bool:
        """Whether a first row is a header, given that its cell in the `column` of targets is like no other."""
        cell = self._first.at(column)
        is_word = cell[0].isalpha() and len(self._first.at(self.text).split()) <= _MOST_WORDS_IN_A_NAME
        if is_word and self._rest and all(other in NUMBERS for other in self._cells(column)[1:]):
            return True
        if self._targets is NUMBERS:
            return False
        # In training, a wrong guess would make a class of it. Elsewhere it costs one example.
        question = f"{self._path}, {self._first} has the only label {cell!r}. Is it a header?"
        if not self._targets:
            raise UserError(f"{question} Set data.header=yes if it is, and data.header=no if not.")
        _log.warning(f"{question} It is taken as an example, unless data.header=yes.")
        return False
