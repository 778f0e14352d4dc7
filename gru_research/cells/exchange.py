"""Weights of `gru` and `lstm` to and from PyTorch and Flax. Neither library is imported."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gru_research.cells import classic
from gru_research.cells.definition import Cell
from gru_research.cells.parameters import CellParams, check_params, concatenate_gates, sized_for
from gru_research.core.arguments import Count, checked
from gru_research.core.arrays import as_array
from gru_research.core.errors import UserError

_CELLS = {"gru": classic.gru, "lstm": classic.lstm}
# Our projections in PyTorch's order, each with its letter in Flax.
_GATES = {"gru": {"r": "r", "z": "z", "n": "n"}, "lstm": {"i": "i", "f": "f", "n": "g", "o": "o"}}
_TORCH = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def _name(cell: Cell | str) -> str:
    """Which of `_CELLS` is meant. A variant keeps its parent's name, but not its equations."""
    for name, built_in in _CELLS.items():
        if cell == name or (isinstance(cell, Cell) and cell.sized(*built_in.sizes) == built_in):
            return name
    given = repr(cell) if isinstance(cell, str) else f"your own or changed {cell.name!r}"
    raise UserError(f"Only gru and lstm have a counterpart in PyTorch and Flax, not {given}.")


def _require_shape(cell: str, name: str, array: Array, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise UserError(f"These are not the weights of a plain {cell}: {name} is {array.shape}, not {shape}.")


def _matrix_shape(name: str, array: Array) -> tuple[int, ...]:
    if array.ndim != 2 or not array.size:
        raise UserError(f"{name} must be a matrix, not of shape {array.shape}.")
    return array.shape


def _assemble(cell: str, inputs: dict, recurrent: dict, input_bias: dict, recurrent_bias: dict) -> CellParams:
    # The two biases of a gate add up, except in the GRU's candidate, where the reset gate scales one of them.
    apart = {"recurrent_bias": recurrent_bias.pop("n")} if cell == "gru" else {}
    bias = {name: x + recurrent_bias.get(name, 0) for name, x in input_bias.items()}
    params = {"input": inputs, "bias": bias, "recurrent": recurrent, "vector": apart}
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), params)


def _torch_suffix(layer: int, backward: bool) -> str:
    return f"_l{layer}{'_reverse' if backward else ''}"


def _from_tensor(value: Any, name: str) -> Array:
    # NumPy cannot read a tensor that needs a gradient, lies on a GPU, or is in bfloat16.
    return as_array(value.detach().cpu().float().numpy() if hasattr(value, "detach") else value, name)


@checked
def from_torch(cell: Cell | str, state_dict: Mapping[str, Any], layer: Count = 0, backward: bool = False) -> CellParams:
    """One direction of one layer from the `state_dict()` of a `torch.nn.GRU` or `torch.nn.LSTM`."""
    cell, suffix = _name(cell), _torch_suffix(layer, backward)
    names = list(_GATES[cell])
    keys = [kind + suffix for kind in _TORCH]
    if f"weight_hr{suffix}" in state_dict:
        raise UserError(f"These are not the weights of a plain {cell}: weight_hr{suffix} projects its output.")
    # A layer made with `bias=False` has neither bias.
    needed = keys if any(key in state_dict for key in keys[2:]) else keys[:2]
    if missing := [key for key in needed if key not in state_dict]:
        raise UserError(f"The state dict has no {' or '.join(missing)}. It has: {', '.join(state_dict)}.")

    given = {key: _from_tensor(state_dict[key], key) for key in needed}
    width, units = (_matrix_shape(key, given[key])[1] for key in keys[:2])
    rows = len(names) * units
    groups = []
    for key, shape in zip(keys, [(rows, width), (rows, units), (rows,), (rows,)], strict=True):
        array = given.get(key, jnp.zeros(shape))
        _require_shape(cell, key, array, shape)
        groups.append(dict(zip(names, jnp.split(array.T, len(names), axis=-1), strict=True)))
    return _assemble(cell, *groups)


@checked
def to_torch(cell: Cell | str, params: CellParams, layer: Count = 0, backward: bool = False) -> dict[str, np.ndarray]:
    """The entries of a PyTorch state dict for one direction of one layer, as NumPy arrays."""
    cell = _name(cell)
    params = check_params(sized_for(_CELLS[cell], params), params)
    names = list(_GATES[cell])
    second = dict.fromkeys(names, 0 * params["bias"]["n"]) | (
        {"n": params["vector"]["recurrent_bias"]} if cell == "gru" else {}
    )
    arrays = (params["input"], params["recurrent"], params["bias"], second)
    suffix = _torch_suffix(layer, backward)
    return {f"{kind}{suffix}": np.array(concatenate_gates(x, names).T) for kind, x in zip(_TORCH, arrays, strict=True)}


@checked
def from_flax(cell: Cell | str, params: Mapping[str, Any]) -> CellParams:
    """From the `params` of a `flax.linen.GRUCell`, `LSTMCell` or `OptimizedLSTMCell`."""
    cell = _name(cell)
    gates = _GATES[cell]
    wanted = [side + letter for side in "ih" for letter in gates.values()]
    if set(params) != set(wanted):
        raise UserError(
            f"These are not the parameters of Flax's {cell} cell, which has {', '.join(wanted)}. "
            f"They have: {', '.join(params) or 'nothing'}."
        )
    for key, dense in params.items():
        if not isinstance(dense, Mapping) or set(dense) - {"bias"} != {"kernel"}:
            raise UserError(f"params[{key!r}] must be a dict of a kernel and, if it has one, a bias.")
    arrays = {(key, kind): as_array(x, f"{key}/{kind}") for key in wanted for kind, x in params[key].items()}
    width, units = _matrix_shape(f"{wanted[0]}/kernel", arrays[wanted[0], "kernel"])

    def take(side: str, kind: str, shape: tuple[int, ...]) -> dict[str, Array]:
        found = {}
        for name, letter in gates.items():
            found[name] = arrays.get((side + letter, kind), jnp.zeros(shape))
            _require_shape(cell, f"{side}{letter}/{kind}", found[name], shape)
        return found

    kernels = take("i", "kernel", (width, units)), take("h", "kernel", (units, units))
    return _assemble(cell, *kernels, take("i", "bias", (units,)), take("h", "bias", (units,)))


@checked
def to_flax(cell: Cell | str, params: CellParams) -> dict[str, dict[str, Any]]:
    """The `params` of the matching cell in `flax.linen`."""
    cell = _name(cell)
    params = check_params(sized_for(_CELLS[cell], params), params)
    found: dict[str, dict[str, Any]] = {}
    for name, letter in _GATES[cell].items():
        found[f"i{letter}"], found[f"h{letter}"] = (
            {"kernel": params["input"][name]},
            {"kernel": params["recurrent"][name]},
        )
        found[f"{'i' if cell == 'gru' else 'h'}{letter}"]["bias"] = params["bias"][name]
    if cell == "gru":
        found["hn"]["bias"] = params["vector"]["recurrent_bias"]
    return found
