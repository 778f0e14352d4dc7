"""All that is done for a cell before its loop: input projections, joined weights, initial states and dropout masks."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import block_diag
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Bool, Float

from gru_research.cells.definition import Cell
from gru_research.cells.layout import Layout
from gru_research.cells.parameters import CellParams, concatenate_gates
from gru_research.cells.state import States
from gru_research.core.arguments import describe
from gru_research.core.arrays import as_array, check_dtype
from gru_research.core.errors import UserError
from gru_research.core.noise import Dropout, is_off
from gru_research.core.numerics import compute_dtype, matmul, platform
from gru_research.recurrence.ops import Widths, block_product, pieces, product_name
from gru_research.recurrence.step import Controls, Loop

# A masked step is computed, then dropped, and a NaN there would reach the gradient as 0 * NaN. So what the padding
# holds is replaced, and not by zero, at which a norm has no derivative.
_PADDING = 0.125
_MOST_IN_ONE_PRODUCT = 2**19


class RawInputs(NamedTuple):
    """A loop's raw `inputs` and its `params`, and how to `project` any stretch of the inputs, given its mask."""

    inputs: Float[Array, "T B D"]
    params: CellParams
    project: Callable[[Array, Any], Array]


def without_padding(inputs: Float[Array, "T B D"], mask: Bool[Array, "T B 1"] | None) -> Array:
    """`inputs`, with a harmless value at each masked step."""
    return inputs if mask is None else jnp.where(mask, inputs, _PADDING)


def product_dtype(asked: DTypeLike | None, weights: Any) -> DTypeLike:
    """The type of products. Unless another is `asked` for, weights in float64 keep theirs."""
    in_float64 = any(x.dtype == jnp.float64 for x in jax.tree.leaves(weights))
    return jnp.float64 if asked is None and in_float64 else compute_dtype(asked)


def joined_gates(gates: dict[str, Array], names: Sequence[str], dtype: DTypeLike) -> Array:
    """The matrices `names` side by side, or with heads stacked."""
    has_heads = gates[names[0]].ndim == 3
    joined = (jnp.stack([gates[name] for name in names]) if has_heads else concatenate_gates(gates, names)).astype(
        dtype
    )
    # XLA's GPU backend would join the gates again for each use, and finish their gradient once for each gate.
    return lax.optimization_barrier(joined) if platform() == "gpu" else joined


def input_bias(layout: Layout, params: CellParams) -> Float[Array, "1 P"]:
    """The biases of all input projections, with zeros where there is none."""
    names = (*layout.inputs, None)
    parts = zip(names, layout.input_widths, strict=False)
    biases = [params["bias"][name] if name in params["bias"] else jnp.zeros(width) for name, width in parts]
    return jnp.concatenate(biases)[None]


def input_matrix(layout: Layout, params: CellParams, dtype: DTypeLike) -> Float[Array, "D P"]:
    """One whole matrix that gives all of `Loop.projected`, for an input that is known only inside a loop."""
    whole = {name: block_diag(*x) if x.ndim == 3 else x for name, x in params["input"].items()}
    raw = {"": jnp.eye(layout.input_size)} if layout.reads_x else {}
    return joined_gates(whole | raw, [*layout.inputs, *raw], dtype)


def project(inputs: Float[Array, "T B D"], matrix: Float[Array, "D P"], widths: Widths) -> Float[Array, "T B P"]:
    """The product for all steps. It is made in `pieces`, so that a scan takes them without a copy."""
    return jnp.concatenate([matmul(inputs, piece, matrix.dtype) for piece in pieces(matrix, widths)], axis=-1)


def _projected(
    layout: Layout, widths: Sequence[int], params: CellParams, dtype: DTypeLike, inputs: Array, mask: Array | None
) -> Array:
    inputs, matrices = without_padding(inputs, mask), [params["input"][name] for name in layout.inputs]
    if any(matrix.ndim == 3 for matrix in matrices):
        parts = [
            block_product(inputs, x.astype(dtype)[None])[0] if x.ndim == 3 else matmul(inputs, x, dtype)
            for x in matrices
        ]
    elif matrices:
        widths = widths[: len(widths) - layout.reads_x]
        parts = [project(inputs, joined_gates(params["input"], layout.inputs, dtype), widths)]
    else:
        parts = []
    return jnp.concatenate(parts + [inputs.astype(dtype)] * layout.reads_x, axis=-1)


def _projection_pieces(layout: Layout, inputs: Float[Array, "T B D"]) -> Sequence[int]:
    """The widths in which `inputs` are projected. While the results fit in the cache, one product is fastest."""
    widths = layout.input_widths
    if math.prod(inputs.shape[:2]) * sum(widths) > _MOST_IN_ONE_PRODUCT:
        return layout.pieces
    return (sum(widths[:-1]), widths[-1]) if layout.reads_x else (sum(widths),)


def loop_weights(layout: Layout, params: CellParams, dtype: DTypeLike) -> tuple[dict[int, Array], dict[str, Array]]:
    """The `recurrent` and `vectors` of a `Loop`."""
    recurrent = {k: joined_gates(params["recurrent"], names, dtype) for k, names in enumerate(layout.products)}
    vectors = {name: params["vector"][name][None] for name in layout.names("vector")}
    vectors |= {name: params["param"][name] for name in layout.names("param")}
    nested = {product_name(k): recurrent.pop(k) for k in layout.nested}
    return recurrent, vectors | nested


def horizontal_dropout(dropout: Dropout, layout: Layout, steps: int, rows: int) -> Controls:
    """The `scale` or `hold` that `dropout` asks for."""
    rate = dropout.horizontal
    if dropout.kind != "zoneout":
        shape = steps if dropout.kind == "step" else 1, rows, layout.widest_operand
        return Controls(scale=dropout.scale("horizontal", shape, rate))
    if is_off(rate):
        return Controls()
    if dropout.seed is None:
        # Zoneout is evaluated at its expectation.
        return Controls(hold=(jnp.full((1, 1, 1), rate, jnp.float32),) * len(layout.shapes))
    sizes = map(math.prod, layout.shapes)
    draws = (dropout.fold(f"zoneout{k}").uniform((steps, rows, size)) for k, size in enumerate(sizes))
    return Controls(hold=tuple((draw < rate).astype(jnp.float32) for draw in draws))


def start_states(layout: Layout, rows: int) -> States:
    """The states at the start of a sequence."""
    pairs = zip(layout.shapes, layout.starts, strict=True)
    return tuple(jnp.full((rows, *shape), start, jnp.float32) for shape, start in pairs)


def _initial(cell: Cell, given: Any, zeros: Float[Array, " B"]) -> States:
    states = start_states(cell.layout, len(zeros))
    if given is not None:
        wanted = [x.shape for x in states]
        states = tuple(as_array(x, "The state") for x in jax.tree.leaves(given))
        if (shapes := [x.shape for x in states]) != wanted:
            raise UserError(
                f"The state of {cell.name} is {len(wanted)} array(s) of the shapes {wanted}, not {describe(shapes)}."
            )
    # Adding the zeros gives a state the sharding of the inputs, which the carry of a scan needs.
    return tuple(jnp.expand_dims(zeros, range(1, x.ndim)) + x.astype(zeros.dtype) for x in states)


def prepare_loop(
    cell: Cell,
    params: CellParams,
    inputs: Array,
    mask: Array | None,
    resets: Array | None,
    initial_state: Sequence[ArrayLike] | ArrayLike | None,
    dropout: Dropout,
    dtype: DTypeLike | None,
) -> Loop:
    """One direction of a cell at its layer's sizes, for time-major arrays."""
    layout, (steps, rows, width) = cell.layout, inputs.shape
    if width != layout.input_size:
        raise UserError(f"The inputs are {width} wide, but the parameters are for a width of {layout.input_size}.")
    check_dtype(dtype)
    dtype = product_dtype(dtype, params)

    controls = horizontal_dropout(dropout, layout, steps, rows)._replace(
        mask=None if mask is None else mask[..., None], resets=None if resets is None else resets[..., None]
    )
    projected = _projected(layout, _projection_pieces(layout, inputs), params, dtype, inputs, controls.mask)
    zeros = jnp.zeros_like(projected.sum((0, 2)), jnp.promote_types(dtype, jnp.float32))
    initial = _initial(cell, initial_state, zeros)
    return Loop(projected, *loop_weights(layout, params, dtype), initial, controls, bias=input_bias(layout, params))


def source_of(loop: Loop, cell: Cell, params: CellParams, inputs: Array, gates_apart: bool = False) -> RawInputs:
    """The `RawInputs` of a loop that `prepare_loop` made from these arguments."""
    widths = cell.layout.input_widths if gates_apart else _projection_pieces(cell.layout, inputs)
    return RawInputs(inputs, params, functools.partial(_projected, cell.layout, widths, params, loop.projected.dtype))
