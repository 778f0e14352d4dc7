"""Finds cells by name, and loads a user's file of definitions."""

import contextlib

from gru_research.cells.definition import CELLS, Cell
from gru_research.cells.state import Misfit
from gru_research.core.arguments import checked
from gru_research.core.errors import UserError
from gru_research.core.registry import DEFINITIONS
from gru_research.core.text import PathLike
from gru_research.core.user_code import blaming, run_python

BUILT_IN: dict[str, Cell] = CELLS.built_in


@checked
def find_cell(cell: Cell | str) -> Cell:
    """The cell of that name. A user's cell hides a built-in one."""
    return cell if isinstance(cell, Cell) else CELLS.find(cell)


@checked
def load_cells(path: PathLike) -> None:
    """Runs a user's file, which registers its cells, blocks, tasks, optimisers and schedules. Each cell is traced."""
    before = len(DEFINITIONS)
    run_python(path)
    if len(DEFINITIONS) == before:
        raise UserError(
            f"{path} defines no cell, block, task, optimiser or schedule. Decorate a function with @gru_research.cell."
        )
    for _, definition in DEFINITIONS[before:]:
        if isinstance(definition, Cell):
            # What fails only at the example's sizes is told when a layer has them.
            with blaming(path), contextlib.suppress(Misfit):
                _ = definition.layout
