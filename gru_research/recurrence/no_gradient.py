"""A cell that JAX cannot differentiate still runs forward. Asking for its gradient gets a message with the cause."""

from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gru_research.cells.definition import Cell
from gru_research.core.errors import UserError
from gru_research.recurrence.step import Step


def message(cell: Cell) -> str:
    """Why `cell` has no gradient, and what to do."""
    return (
        f"Cell {cell.name!r} has no gradient, because {cell.layout.no_gradient}. Use a Python loop or lax.scan with a "
        "fixed number of steps, or give that part a derivative with jax.custom_vjp."
    )


def _refuse(cotangent: Any, x: Any, *, text: str) -> NoReturn:
    raise UserError(text)


# The identity, whose transpose raises. A `custom_vjp` would also rule out forward mode, which works.
_guard = Primitive("no_gradient")
_guard.def_impl(lambda x, text: x)
_guard.def_abstract_eval(lambda x, text: x)
mlir.register_lowering(_guard, lambda context, x, text: [x])
batching.defvectorized(_guard)
ad.deflinear2(_guard, _refuse)


def refusing_gradient(step: Step, results: Any) -> Any:
    """The `results` of a loop over `step`."""
    cell = step if isinstance(step, Cell) else step.cell
    if not cell.layout.no_gradient:
        return results
    return jax.tree.map(lambda x: _guard.bind(x, text=message(cell)), results)
