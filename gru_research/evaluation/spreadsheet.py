"""Tables that people open in a spreadsheet, and save again."""

from collections.abc import Iterator, Sequence

from gru_research.core.errors import UserError
from gru_research.core.text import PathLike, display_name
from gru_research.formats.delimited import read_csv

MOST_CELL_CHARACTERS = 32_000  # Excel cuts a cell at 32,767.


def as_literal(sentence: str, guard: str = "'") -> str:
    """The sentence, after `guard` if a spreadsheet would take it for a formula or for the start of a quoted cell."""
    return guard + sentence if sentence.startswith(("=", "+", "-", "@", "＝", "＋", "－", "＠", '"')) else sentence


def read_columns(path: PathLike, names: Sequence[str], encoding: str) -> Iterator[tuple[int, list[str]]]:
    """Each row's line number and its cells under `names`, wherever the header row is."""
    rows = read_csv(path, encoding, names)
    for header in rows:
        cells = [cell.lower() for cell in header.cells]
        if not set(names) <= set(cells):
            continue
        if repeated := [name for name in names if cells.count(name) > 1]:
            raise UserError(f"{display_name(path)}, line {header.line} has more than one column named {repeated[0]!r}.")
        return ((row.line, [row.at(cells.index(name)) for name in names]) for row in rows)
    raise UserError(
        f"{display_name(path)} has no header row with the columns {' and '.join(names)}. Save the sheet as CSV."
    )
