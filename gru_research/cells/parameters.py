"""A cell's parameters: `{"input" | "bias" | "recurrent" | "vector" | "param": {name: array}}`, one array a gate."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import initializers

from gru_research.cells.catalogue import find_cell
from gru_research.cells.definition import Cell, require
from gru_research.cells.gates import Init, Initializer
from gru_research.cells.layout import WeightKey, columns, rows
from gru_research.cells.state import Shape
from gru_research.core.arguments import Size, checked, describe
from gru_research.core.arrays import as_array, is_key
from gru_research.core.errors import UserError

CellParams = dict[str, dict[str, Array]]


INITIALISERS: dict[str, Initializer] = {
    "orthogonal": initializers.orthogonal(),
    "identity": lambda key, shape, dtype: jnp.eye(shape[0], shape[1], dtype=dtype),
    "gaussian": initializers.variance_scaling(1.0, "fan_in", "normal"),
    "glorot": initializers.glorot_uniform(),
    "zeros": initializers.zeros,
}


_DEFAULTS = {"input": INITIALISERS["glorot"], "recurrent": INITIALISERS["orthogonal"]}
_ALWAYS = ("input", "bias", "recurrent", "vector")
# Where the matrices do not show a layer's width, an empty entry has it in its key. No `jax.tree` function sees that.
_WIDTH = "width="


def draw(key: Array, label: str, init: Init, shape: Shape) -> Array:
    """A float32 array whose key comes from its `label`, so that it does not depend on which others there are."""
    if not callable(init):
        return jnp.full(shape, init, jnp.float32)
    drawn = init(jax.random.fold_in(key, zlib.crc32(label.encode()) >> 1), shape, jnp.float32)
    if jnp.shape(drawn) != shape:
        raise UserError(f"The initialiser of {label} was asked for the shape {shape}, and gave {jnp.shape(drawn)}.")
    return jnp.asarray(drawn, jnp.float32)


def _blockwise(init: Initializer) -> Initializer:
    """Draws each block of a block-diagonal matrix as a matrix of its own."""

    def blocks(key: Array, shape: Shape, dtype: Any) -> Array:
        return jax.vmap(lambda key: init(key, shape[1:], dtype))(jax.random.split(key, shape[0]))

    return blocks


def check_initial_values(cell: Cell) -> None:
    """Refuses initial values for weights that the cell never asks for."""
    layout = cell.layout

    def asked(kind: str) -> list[str]:
        return [name for other, name in (*layout.weights, *layout.unreachable) if other == kind]

    require(cell, "biased projection", {**cell.bias, **cell.chrono_signs}, asked("bias"))
    require(cell, "input projection", cell.input_init, asked("input"))
    require(cell, "recurrent matrix", cell.recurrent_init, asked("recurrent"))
    if cell.chrono_steps and not set(cell.chrono_signs) & set(layout.inputs):
        raise UserError(f"Cell {cell.name!r} has no memory gate for chrono initialisation.")


@checked
def init_cell(cell: Cell | str, key: Array, input_size: Size, hidden_size: Size) -> CellParams:
    """Fresh float32 parameters. Each array's key comes from its name, so an ablation starts as its parent does."""
    if not is_key(key):
        raise UserError(f"key must be one random key, such as jax.random.key(0), not {describe(key)}.")
    cell = find_cell(cell).sized(input_size, hidden_size)
    check_initial_values(cell)
    changed: dict[str, Mapping[str, Init]] = {
        "input": cell.input_init,
        "bias": cell.bias,
        "recurrent": cell.recurrent_init,
    }

    def start(kind: str, name: str) -> Array:
        shape, own = cell.layout.weights[kind, name]
        if kind == "bias" and cell.chrono_steps and name in cell.chrono_signs:
            steps = 1 + draw(key, "chrono", initializers.uniform(max(cell.chrono_steps - 2, 0)), shape)
            return cell.chrono_signs[name] * jnp.log(steps)
        init = changed.get(kind, {}).get(name, _DEFAULTS[kind] if own is None else own)
        if kind in _DEFAULTS and len(shape) == 3 and callable(init):
            init = _blockwise(init)
        return draw(key, f"{kind}/{name}", init, shape)

    return _as_params(cell, {entry: start(*entry) for entry in cell.layout.weights})


def _as_params(cell: Cell, arrays: Mapping[WeightKey, Array]) -> CellParams:
    params: CellParams = {kind: {} for kind in _ALWAYS}
    for (kind, name), x in arrays.items():
        params.setdefault(kind, {})[name] = x
    return params if _width(params) == cell.layout.width else params | {f"{_WIDTH}{cell.layout.width}": {}}


def _width(params: Mapping[str, Mapping[str, Any]]) -> int | None:
    """The width that `params` state, or else that of their widest input projection."""
    for key in params:
        if key.startswith(_WIDTH) and key.removeprefix(_WIDTH).isdecimal():
            return int(key.removeprefix(_WIDTH))
    return max(map(columns, _input_shapes(params)), default=None)


def _input_shapes(params: Mapping[str, Mapping[str, Any]]) -> list[Shape]:
    """Refuses what is no matrix."""
    shapes = {name: _as_weights(x, ("input", name)).shape for name, x in params.get("input", {}).items()}
    for name, shape in shapes.items():
        if len(shape) not in (2, 3) or 0 in shape:
            raise UserError(f"params['input'][{name!r}] must be a [D, H] matrix, not of shape {shape}.")
    return list(shapes.values())


def sized_for(cell: Cell, params: Mapping[str, Mapping[str, Any]], input_size: int | None = None) -> Cell:
    """`cell` at the sizes that `params` were made for, given the width of the inputs if that is known."""
    width, stated = _width(params), [rows(shape) for shape in _input_shapes(params)]
    if width is None or not (stated or input_size):
        raise UserError(f"params are not those of {cell.name}: they lack its input matrices. Use init_cell.")
    if stated and input_size not in (None, stated[0]):
        raise UserError(f"The inputs are {input_size} wide, but the parameters are for a width of {stated[0]}.")
    return cell.sized(input_size or stated[0], width)


def check_params(cell: Cell, params: Mapping[str, Mapping[str, Any]]) -> CellParams:
    """The arrays in `params` that `cell` uses. Those of another cell, or of other sizes than its own, are refused.

    A variant may be given its parent's weights, though a clamp leaves some of them unused.
    """
    _input_shapes(params)
    layout = cell.layout
    given = [(kind, name) for kind, arrays in params.items() for name in arrays]
    if missing := [entry for entry in layout.weights if entry not in given]:
        raise UserError(f"params are not those of {cell.name}: they lack {_listed(missing)}.")
    if foreign := [entry for entry in given if entry not in layout.weights and entry not in layout.unreachable]:
        raise UserError(f"params are not those of {cell.name}, which has no {_listed(foreign)}.")

    arrays = {(kind, name): _as_weights(params[kind][name], (kind, name)) for kind, name in layout.weights}
    for entry, x in arrays.items():
        if x.shape != layout.weights[entry].shape:
            raise UserError(
                f"params{_listed([entry])} has the shape {x.shape}, but {layout.input_size} inputs and "
                f"{layout.width} units need {layout.weights[entry].shape}."
            )
    return _as_params(cell, arrays)


def _as_weights(x: Any, entry: WeightKey) -> Any:
    # An array stays where it is, in its own type.
    is_array = isinstance(x, Array | np.ndarray | jax.ShapeDtypeStruct) and jnp.issubdtype(x.dtype, jnp.floating)
    return x if is_array else as_array(x, f"params{_listed([entry])}")


def _listed(entries: Sequence[WeightKey]) -> str:
    return ", ".join(f"[{kind!r}][{name!r}]" for kind, name in entries)


def concatenate_gates(arrays: dict[str, Array], names: Sequence[str]) -> Array:
    """The gates `names` side by side."""
    return jnp.concatenate([arrays[name] for name in names], axis=-1)
