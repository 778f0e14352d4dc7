"""`unroll` and `step`: a cell on plain arrays."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from gru_research.cells.catalogue import find_cell
from gru_research.cells.definition import Cell
from gru_research.cells.parameters import CellParams, check_params, sized_for
from gru_research.cells.state import States
from gru_research.core.arguments import checked
from gru_research.core.arrays import as_array, known_values
from gru_research.core.errors import UserError
from gru_research.core.noise import NO_DROPOUT, Dropout
from gru_research.recurrence import backends
from gru_research.recurrence.identity import pinned
from gru_research.recurrence.ops import direct_ops
from gru_research.recurrence.preparation import prepare_loop, source_of
from gru_research.recurrence.step import Unrolled, take_step


@checked
def unroll(
    cell: Cell | str,
    params: CellParams,
    inputs: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    reverse: bool = False,
    initial_state: Sequence[ArrayLike] | ArrayLike | None = None,
    dropout: Dropout = NO_DROPOUT,
    backend: backends.Backend = "auto",
    dtype: DTypeLike | None = None,
    remat: bool = False,
    time_major: bool = False,
) -> Unrolled:
    """Runs a cell over sequences, and returns `(outputs, final states)`.

    >>> params = init_cell("gru", jax.random.key(0), input_size=3, hidden_size=8)
    >>> outputs, (h,) = unroll("gru", params, jnp.ones((2, 5, 3)), lengths=[5, 2])

    Args:
        cell: A cell, or its name.
        params: Its parameters, from `init_cell`.
        inputs: `[B, T, D]`.
        lengths: `[B]`, each from 0 to T. Later steps are masked.
        mask: `[B, T]`. Where False, a step keeps the state and outputs zero.
        resets: `[B, T]`. Where True, each state goes back to its start before the step.
        reverse: Whether to run from the last step to the first. Outputs stay in the order of the inputs.
        initial_state: One `[B, ...]` array for each state. By default, the cell's own start.
        dropout: Its horizontal part applies.
        backend: "auto", "reference", "scan", "associative", "fused" or "local".
        dtype: The type of matrix products and outputs: by default bfloat16 on accelerators and float32 on a CPU.
        remat: Whether to save memory by computing the recurrent products, and large states, again in the backward pass.
        time_major: Whether inputs, mask, resets and outputs have time as their first axis.
    """
    inputs, mask, resets = to_time_major(inputs, lengths, mask, resets, time_major)
    cell = pinned(sized_for(find_cell(cell), params, inputs.shape[-1]))
    params = check_params(cell, params)
    loop = prepare_loop(cell, params, inputs, mask, resets, initial_state, dropout, dtype)
    ((outputs, state),) = backends.run(cell, [loop], [reverse], backend, remat, [source_of(loop, cell, params, inputs)])
    return Unrolled(outputs if time_major else outputs.swapaxes(0, 1), state)


@checked
def step(
    cell: Cell | str,
    params: CellParams,
    state: Sequence[ArrayLike] | ArrayLike | None,
    inputs: ArrayLike,
    dtype: DTypeLike | None = None,
) -> States:
    """The states after one step on `[B, D]` inputs. The first is the output. A `state` of None is the start."""
    inputs = as_array(inputs, "inputs")
    if inputs.ndim != 2:
        raise UserError(f"inputs must be [B, D], not {inputs.shape}.")
    cell = sized_for(find_cell(cell), params, inputs.shape[-1])
    loop = prepare_loop(cell, check_params(cell, params), inputs[None], None, None, state, NO_DROPOUT, dtype)
    ops, _ = direct_ops(loop.invariants, loop.shape[1], loop.projected.dtype)
    return take_step(cell, ops, loop.initial, *jax.tree.map(lambda x: x[0], loop.inputs()))[0]


def to_time_major(
    inputs: ArrayLike, lengths: ArrayLike | None, mask: ArrayLike | None, resets: ArrayLike | None, time_major: bool
) -> tuple[Array, Array | None, Array | None]:
    """Checks a caller's arrays, and returns `[T, B, D]` inputs with their `[T, B]` mask and resets."""
    inputs = as_array(inputs, "inputs")
    if inputs.ndim != 3:
        raise UserError(f"inputs must be {'[T, B, D]' if time_major else '[B, T, D]'}, not {inputs.shape}.")

    def flags(name: str, given: ArrayLike | None) -> Array | None:
        if given is None:
            return None
        array = as_array(given, name).astype(bool)
        if array.shape != inputs.shape[:2]:
            raise UserError(f"{name} must have the shape {inputs.shape[:2]}, not {array.shape}.")
        return array if time_major else array.T

    mask, resets = flags("mask", mask), flags("resets", resets)
    ordered = inputs if time_major else inputs.swapaxes(0, 1)
    if lengths is not None:
        lengths = _as_lengths(lengths, *ordered.shape[:2])
        inside = jnp.arange(len(ordered))[:, None] < lengths[None]
        mask = inside if mask is None else mask & inside
    return ordered, mask, resets


def _as_lengths(given: ArrayLike, steps: int, rows: int) -> Array:
    lengths = as_array(given, "lengths")
    if lengths.shape != (rows,):
        raise UserError(f"lengths must have the shape {(rows,)}, not {lengths.shape}.")
    if lengths.dtype == bool:
        raise UserError("lengths must be whole numbers, not booleans.")
    # Under `jit` even a list becomes traced, so the values are read from what was given.
    known = known_values(given)
    if known is not None and not (possible := np.isin(known, np.arange(steps + 1))).all():
        row = possible.argmin()
        raise UserError(f"lengths[{row}] must be a whole number from 0 to the {steps} steps, not {known[row]}.")
    return lengths
