"""`Recurrent`: stacked and bidirectional layers for any Flax NNX model."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from gru_research.blocks.catalogue import plain
from gru_research.blocks.definition import Block, find_block
from gru_research.blocks.history import History, take_steps
from gru_research.blocks.layer import Layer, StackPosition
from gru_research.blocks.tracing import LayerSizes, trace_block
from gru_research.cells.catalogue import find_cell
from gru_research.cells.definition import Cell
from gru_research.cells.gates import Init
from gru_research.cells.parameters import CellParams, check_params, draw, init_cell
from gru_research.cells.state import Shape, States
from gru_research.core.arguments import Count, Size, checked
from gru_research.core.arrays import check_dtype
from gru_research.core.errors import UserError, unknown
from gru_research.core.noise import NO_DROPOUT, Dropout
from gru_research.core.numerics import matmul, widen
from gru_research.recurrence import backends
from gru_research.recurrence.identity import pinned
from gru_research.recurrence.preparation import prepare_loop, product_dtype, source_of, start_states, without_padding
from gru_research.recurrence.step import Loop, Unrolled
from gru_research.recurrence.unroll import to_time_major

# Runs the directions of one layer, given their names, in place of a backend. Probes look inside a model with it.
Runner = Callable[[Sequence[str], Cell, Sequence[Loop], Sequence[bool]], list[Unrolled]]


def trainable(arrays: Any) -> Any:
    """A tree of arrays as an attribute of a module."""
    return nnx.data(jax.tree.map(nnx.Param, arrays))


def values(params: Any) -> Any:
    """The arrays of a `trainable` tree."""
    return jax.tree.map(lambda param: param.get_value(), params, is_leaf=lambda x: isinstance(x, nnx.Variable))


class Recurrent(nnx.Module):
    """Recurrent layers of any cell.

    >>> layer = Recurrent("lstm", 3, 8, layers=2, bidirectional=True, rngs=nnx.Rngs(0))
    >>> outputs, states = layer(jnp.ones((4, 5, 3)), lengths=[5, 2, 0, 1])
    >>> outputs.shape, len(states)
    ((4, 5, 16), 4)

    The options are those of `unroll`, and the `block` that each layer is. States come as a list, in the order of
    `names`: layer by layer, forward first. What a block remembers follows the cell's states in the forward one.
    """

    @checked
    def __init__(
        self,
        cell: Cell | str,
        input_size: Size,
        hidden_size: Size,
        *,
        layers: Size = 1,
        bidirectional: bool = False,
        block: Block | str = plain,
        backend: backends.Backend = "auto",
        dtype: DTypeLike | None = None,
        remat: bool = False,
        time_major: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        check_dtype(dtype)
        self.cell, self.block = find_cell(cell), find_block(block)
        self.input_size, self.hidden_size = input_size, hidden_size
        self.backend, self.dtype, self.remat, self.time_major = backend, dtype, remat, time_major
        self.directions = ("forward", "backward") if bidirectional else ("forward",)
        self.runner: Runner | None = None
        self.layers: tuple[LayerSizes, ...] = ()
        for number in range(layers):
            self._add_layer(StackPosition(number, layers, hidden_size, bidirectional), rngs)

    def _add_layer(self, place: StackPosition, rngs: nnx.Rngs) -> None:
        @functools.cache
        def cell_at(input_size: int, width: int) -> Cell:
            return pinned(self.cell.sized(input_size, width))

        layer, weights = trace_block(self.block, place, self.output_size, cell_at)
        self.layers += (layer,)
        if layer.cell:
            self.cell = cell_at(*layer.cell)
            for name in layer.names:
                self.set_params(name, init_cell(self.cell, rngs.params(), *layer.cell))
        if weights:
            key, arrays = rngs.params(), dict[str, dict[str, Array]]()
            for (kind, name), (shape, init) in weights.items():
                arrays.setdefault(kind, {})[name] = draw(key, f"{kind}/{name}", 0.0 if init is None else init, shape)
            setattr(self, f"block{place.number}", trainable(arrays))

    @property
    def names(self) -> tuple[str, ...]:
        """Of each direction of each layer."""
        return tuple(name for layer in self.layers for name in layer.names)

    @property
    def output_size(self) -> int:
        """The width of the outputs."""
        return self.layers[-1].output_size if self.layers else self.input_size

    @property
    def is_plain(self) -> bool:
        """Whether the layers are nothing but their cells."""
        return self.block == plain

    def cell_of(self, name: str) -> Cell:
        """The cell at the sizes that it has in one of `names`."""
        layer = next((layer for layer in self.layers if name in layer.names), None)
        if layer is None:
            raise unknown("layer", name, self.names)
        if not layer.cell:
            raise UserError(f"{name} has no cell: the block {self.block.name} does not call b.cell there.")
        return self.cell.sized(*layer.cell)

    @checked
    def params(self, name: str) -> CellParams:
        """The arrays of the cell in one of `names`."""
        self.cell_of(name)
        return values(getattr(self, name))

    @checked
    def set_params(self, name: str, params: CellParams) -> None:
        """Replaces the arrays of one of `names` with others of the same cell and sizes."""
        setattr(self, name, trainable(check_params(self.cell_of(name), params)))

    def block_params(self, layer: LayerSizes) -> dict[str, dict[str, Array]]:
        """The `matrix` and `param` arrays of one layer's block, by name."""
        return {"matrix": {}, "param": {}} | values(getattr(self, f"block{layer.place.number}", {}))

    @checked
    def initial_state(self, rows: Count) -> list[States]:
        """The states at the start of a sequence, for a task that carries them from batch to batch."""
        states = []
        for layer in self.layers:
            own = start_states(self.cell_of(layer.names[0]).layout, rows) if layer.cell else ()
            remembered = tuple(jnp.zeros((rows, *shape), jnp.float32) for _, shape in layer.remembered)
            states += [own + remembered, own][: len(layer.names)]
        return states

    @checked
    def __call__(
        self,
        inputs: ArrayLike,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        initial_state: Sequence[Any] | None = None,
        dropout: Dropout = NO_DROPOUT,
        runner: Runner | None = None,
    ) -> Unrolled:
        """The last layer's outputs, and every final state. `resets` marks the first step of each packed sequence."""
        may_have_gaps = mask is not None
        x, mask, resets = to_time_major(inputs, lengths, mask, resets, self.time_major)
        if x.shape[-1] != self.input_size:
            raise UserError(f"The inputs are {x.shape[-1]} wide, but the layers are for a width of {self.input_size}.")
        if initial_state is not None and len(initial_state) != len(self.names):
            raise UserError(f"initial_state must list one state for each of {', '.join(self.names)}.")
        starts = dict(zip(self.names, initial_state or [None] * len(self.names), strict=True))

        # A block counts on finding the steps before each real step right before it.
        order = None
        if mask is not None and may_have_gaps and any(layer.remembered for layer in self.layers):
            order = jnp.argsort(~mask, axis=0, stable=True)
            x, mask, resets = _reordered((x, mask, resets), order)
        x, states = self._run(x, _Call(mask, resets, starts, dropout, runner or self.runner))
        if order is not None:
            x = _reordered(x, jnp.argsort(order, axis=0))
        return Unrolled(x if self.time_major else x.swapaxes(0, 1), states)

    def _run(self, x: Array, call: "_Call") -> tuple[Array, list[States]]:
        real = jnp.ones(x.shape[:2], bool) if call.mask is None else call.mask
        states: list[States] = []
        for layer in self.layers:
            first = layer.names[0]
            cell_start, remembered = layer.split(call.starts[first])
            supplier = _Supplier(self, layer, call._replace(starts=call.starts | {first: cell_start}))
            history = History(real, call.resets, remembered)
            if not self.is_plain:
                x = without_padding(widen(x), real[..., None])
            x = self.block(Layer(layer.place, supplier, history), x)
            states += [layer.join(supplier.finals[0], history), *supplier.finals[1:]]
        if not self.is_plain:
            x = jnp.where(real[..., None], x, 0).astype(supplier.dtype)
        return x, states


class _Call(NamedTuple):
    """What all layers share in one call of a `Recurrent`."""

    mask: Array | None
    resets: Array | None
    starts: dict[str, Any]
    dropout: Dropout
    runner: Runner | None


class _Supplier:
    """Answers one layer's block on a whole sequence. `finals` has the last states of the cell, by direction."""

    def __init__(self, stack: Recurrent, layer: LayerSizes, call: _Call) -> None:
        self._stack, self._layer, self._call = stack, layer, call
        self._weights = stack.block_params(layer)
        self.dtype = product_dtype(stack.dtype, self._weights)
        self.finals: list[States] = [()]

    def look_up(self, name: str, shape: Shape, init: Init) -> Array:
        return self._weights["param"][name]

    def multiply(self, name: str, x: Array, width: int, init: Init) -> Array:
        return matmul(x, self._weights["matrix"][name], self.dtype)

    def drop(self, number: int, x: Array) -> Array:
        return self._call.dropout.apply(self._layer.dropout_name(number), x, self._call.dropout.vertical)

    def recur(self, x: Array, width: int) -> Array:
        stack, names, (mask, resets, starts, dropout, runner) = self._stack, self._layer.names, self._call
        cell, reverse = stack.cell_of(names[0]), [False, True][: len(names)]
        loops, sources = [], []
        for name, back in zip(names, reverse, strict=True):
            params = _drop_weights(stack.params(name), dropout.fold(name))
            marks = _last_steps(resets, mask) if back and resets is not None else resets
            loops.append(prepare_loop(cell, params, x, mask, marks, starts[name], dropout.fold(name), stack.dtype))
            sources.append(source_of(loops[-1], cell, params, x))
        if runner:
            results = runner(names, cell, loops, reverse)
        else:
            results = backends.run(cell, loops, reverse, stack.backend, stack.remat, sources)
        self.finals = [result.state for result in results]
        return jnp.concatenate([result.outputs for result in results], axis=-1)


def _reordered(arrays: Any, order: Array) -> Any:
    """Time-major arrays, with each row's steps in its own `order`."""
    return jax.tree.map(lambda x: take_steps(x, order), arrays)


def recurrent_modules(model: nnx.Module) -> dict[str, Recurrent]:
    """Each `Recurrent` inside `model`, by its path. Setting its `runner` looks inside it, whoever calls it."""
    return {"/".join(map(str, path)): node for path, node in nnx.iter_graph(model) if isinstance(node, Recurrent)}


def _drop_weights(params: CellParams, dropout: Dropout) -> CellParams:
    return params | {"recurrent": {gate: dropout.drop_weights(gate, x) for gate, x in params["recurrent"].items()}}


def _last_steps(resets: Array, mask: Array | None) -> Array:
    """Where a backward pass must reset: at the last real step before each of `resets`."""
    real = jnp.ones_like(resets) if mask is None else mask
    sequence, beyond = jnp.cumsum(resets & real, axis=0), len(resets) + 1
    upcoming = lax.cummin(jnp.where(real, sequence, beyond), axis=0, reverse=True)
    following = jnp.concatenate([upcoming[1:], jnp.full_like(upcoming[:1], beyond)])
    return (following != sequence) & (following != beyond)
