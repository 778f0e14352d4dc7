"""What every format is read into."""

from typing import NamedTuple

from gru_research.core.text import clean


def caseless(name: str) -> str:
    """A column's name, in the form in which two are compared."""
    return clean(name).casefold()


class Row(NamedTuple):
    """The cleaned `cells` of a row that starts on `line`. If `is_names`, the format says that they name the columns."""

    line: int
    cells: list[str]
    is_names: bool = False

    def at(self, column: int) -> str:
        """The cell in a column, counted from 0. Spreadsheets leave out empty cells at the end of a row."""
        return self.cells[column] if column < len(self.cells) else ""

    @property
    def width(self) -> int:
        """The number of cells up to the last one that is filled."""
        return max((number for number, cell in enumerate(self.cells, 1) if cell), default=0)

    def __str__(self) -> str:
        shown = [cell if len(cell) <= 40 else f"{cell[:37]}..." for cell in self.cells]
        return f"line {self.line} ({', '.join(map(repr, shown))})"
