"""Texts with their labels or numbers, from a table; and texts alone, from a table or from lines."""

import logging
import unicodedata
from collections.abc import Container

import numpy as np

from gru_research.core.errors import UserError
from gru_research.core.text import PathLike, clean, display_name, raw_lines
from gru_research.data.columns import NUMBERS, ColumnLayout
from gru_research.data.config import DataConfig
from gru_research.data.examples import Examples
from gru_research.formats.tables import is_table, read_rows

_log = logging.getLogger(__name__)
_SUMMARIES = ("total", "grand total", "sum", "average", "mean")


def read_labelled(path: PathLike, config: DataConfig, targets: Container[str]) -> Examples:
    """The rows that have a text and a target. `targets` says what one can be, as for `ColumnLayout`."""
    rows = list(read_rows(path, config.encoding))
    if not any(row.width for row in rows):
        raise UserError(f"{path} is empty.")
    layout = ColumnLayout(rows, path, config, targets, needs_targets=True)
    text, target = layout.text, layout.target
    assert target is not None
    whole = [row for row in layout.data if row.at(text) and row.at(target)]
    if not whole:
        raise UserError(
            f"No row of {path} has both a text, in column {text + 1}, and a target, in column {target + 1}."
        )
    _log.info(f"{path}: the text is in column {text + 1} and the target in column {target + 1}, as in {whole[0]}.")
    if partial := [row for row in layout.data if row.width and not (row.at(text) and row.at(target))]:
        _log.warning(f"{path}: left out {len(partial):,} rows that lack a text or a target, such as {partial[0]}.")

    if _plain(whole[-1].at(text)).rstrip(":") in _SUMMARIES:
        _log.warning(f"{path}, {whole[-1]} is taken as an example. If it sums up the sheet, delete it.")

    texts, cells = [row.at(text) for row in whole], [row.at(target) for row in whole]
    if targets is not NUMBERS:
        _warn_of_spellings(set(cells), path)
        return Examples(texts, list(np.array(cells)[:, None]))
    if wrong := [row for row in whole if row.at(target) not in NUMBERS]:
        raise UserError(
            f"{path}, {wrong[0]}: column {target + 1} must be a number such as 1234.5, with a point and no unit. "
            "If that row is a header, set data.header=yes; for another column, data.target_column."
        )
    return Examples(texts, list(np.array([float(cell) for cell in cells])[:, None]))


def _warn_of_spellings(labels: set[str], path: PathLike) -> None:
    seen: dict[str | float, str] = {}
    for label in sorted(labels):
        other = seen.setdefault(float(label) if label in NUMBERS else _plain(label), label)
        if other != label:
            _log.warning(f"{path} has the labels {other!r} and {label!r}, which count as two classes.")


def _plain(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".")


def read_texts(path: PathLike, config: DataConfig, targets: Container[str]) -> list[str]:
    """A text for each line, or for each row below a table's header. A blank one is empty."""
    if not is_table(path):
        return _read_lines(path, config.encoding, targets)
    rows = list(read_rows(path, config.encoding))
    while rows and not rows[-1].width:
        rows.pop()
    if not rows:
        return []
    layout = ColumnLayout(rows, path, config, targets, needs_targets=False)
    return [row.at(layout.text) for row in layout.data]


def _read_lines(path: PathLike, encoding: str, targets: Container[str]) -> list[str]:
    lines = list(raw_lines(path, encoding))
    rows = [[clean(cell) for cell in line.split("\t")] for line in lines if line.strip()]
    labelled = [cells for cells in rows if len(cells) > 1 and any(cell in targets for cell in cells)]
    if len(labelled) > len(rows) / 2:
        raise UserError(
            f"{display_name(path)} is read as lines of text, but has targets after or before a tab, as in "
            f"{labelled[0]}. Give a table as --input=FILE.tsv."
        )
    return [clean(line) for line in lines]
