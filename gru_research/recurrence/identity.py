"""What a user's cell computes: its values, its derivative and its initial parameters."""

import dataclasses
import secrets
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gru_research.cells.catalogue import BUILT_IN
from gru_research.cells.definition import Cell
from gru_research.cells.parameters import init_cell
from gru_research.core.fingerprints import Computation, Trace, Values, fixed_arrays, initial_values, tracing
from gru_research.recurrence.ops import plain_product, product_name
from gru_research.recurrence.preparation import joined_gates
from gru_research.recurrence.step import advance, by_row

# One row for each size of activation, so that a clip at a large value shows in the samples too.
_SIZES = np.array([[2], [15], [500]], np.float32)


def cell_computation(cell: Cell, settings: Mapping[str, Any] | None = None) -> Computation:
    """What `cell` computes now at its sizes, with the globals and helpers that its function sees at this moment.

    Args:
        cell: The cell.
        settings: Those from which its sizes and options come.
    """
    return Computation(_parts(cell, fixed_arrays), {"model.cell": cell.name, **(settings or {})})


def _parts(cell: Cell, fill: Callable[..., Any]) -> list[Trace | Values]:
    """The step with its derivative, on arguments that `fill` makes from shapes and a seed, and the initial values."""
    cell = dataclasses.replace(cell, revision=secrets.token_hex(8))
    with tracing():
        layout = cell.layout
    # The raw input has no name, and comes last.
    inputs = dict(zip((*layout.inputs, "~"), layout.input_widths, strict=False))

    def step(state: Any, projected: dict[str, Array], matrices: dict[str, Array], vectors: dict[str, Array]) -> Any:
        taps = {}

        def observe(name: str, x: Array, is_gate: bool) -> Array:
            taps[name] = x
            return x

        def product(k: int, operand: Array) -> Array:
            return jnp.concatenate([plain_product(operand, matrices[name]) for name in layout.products[k]], axis=-1)

        nested = {product_name(k): joined_gates(matrices, layout.products[k], jnp.float32) for k in layout.nested}
        new, _ = advance(cell, state, [projected[name] for name in inputs], product, vectors | nested, observe=observe)
        return new, taps

    def with_derivative(arguments: Any, cotangents: Any) -> Any:
        if layout.no_gradient:
            return step(*arguments)
        new, pull_back, taps = jax.vjp(step, *arguments, has_aux=True)
        return new, taps, pull_back(cotangents)

    def shaped(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    def weights(kind: str, *leading: int) -> dict[str, jax.ShapeDtypeStruct]:
        return {name: shaped(*leading, *layout.weights[kind, name].shape) for name in layout.names(kind)}

    states = tuple(shaped(len(_SIZES), *shape) for shape in layout.shapes)
    activations = fill((states, {name: shaped(len(_SIZES), width) for name, width in inputs.items()}), 0)
    activations = jax.tree.map(lambda x: x * by_row(_SIZES, x), activations)
    learned = fill((weights("recurrent"), weights("vector", 1) | weights("param")), 1)
    parts: list[Trace | Values] = [
        Trace(with_derivative, (*activations, *learned), fill(states, 2)),
        initial_values(lambda key: init_cell(cell, key, *cell.sizes)),
        Values({name: cell.chrono_signs.get(name, 0.0) for name in layout.inputs}),
    ]
    return [*parts, Values(layout.starts)] if cell.declared else parts


def _zeros(shapes: Any, seed: int) -> Any:
    return jax.tree.map(lambda x: np.broadcast_to(np.float32(0), x.shape), shapes)


def pinned(cell: Cell) -> Cell:
    """`cell`, marked with what it computes now, so that no program compiled for it before an edit is used after."""
    code = (cell.function, cell.edits.activations)
    if cell.revision or any(code == (ours.function, ours.edits.activations) for ours in BUILT_IN.values()):
        return cell
    return dataclasses.replace(cell, revision=Computation(_parts(cell, _zeros), {}).program)
