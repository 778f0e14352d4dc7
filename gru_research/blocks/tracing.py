"""Traces a block function to learn what it asks for in one layer."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gru_research.blocks.definition import Block
from gru_research.blocks.history import History
from gru_research.blocks.layer import Layer, StackPosition
from gru_research.cells.definition import Cell
from gru_research.cells.gates import Init
from gru_research.cells.layout import Weight, WeightKey
from gru_research.cells.state import Shape, States
from gru_research.cells.tracing import check_name, explaining, lasting, refuse_closed_over
from gru_research.core.errors import UserError

_STEPS, _ROWS = 2, 3


class LayerSizes(NamedTuple):
    """The sizes inside one layer.

    Attributes:
        place: Where it stands.
        cell: The input size and the width of its cell, if it has one.
        remembered: The name of each array that the block keeps between calls, and its shape after the batch axis.
        dropped: The width of each array under dropout.
        output_size: The width of its output.
    """

    place: StackPosition
    cell: tuple[int, int] | None
    remembered: tuple[tuple[str, Shape], ...]
    dropped: tuple[int, ...]
    output_size: int

    @property
    def names(self) -> tuple[str, ...]:
        """Of its directions. A layer without a cell has one."""
        directions = ("forward", "backward") if self.cell and self.place.bidirectional else ("forward",)
        return tuple(f"layer{self.place.number}_{direction}" for direction in directions)

    def split(self, state: Sequence[Any] | None) -> tuple[Any, dict[str, Array] | None]:
        """The state of its first direction in two parts: the cell's states, and what the block remembers."""
        if state is None or not self.remembered:
            return state, None
        own = len(state) - len(self.remembered)
        if [jnp.shape(x)[1:] for x in state[max(own, 0) :]] != [shape for _, shape in self.remembered]:
            raise UserError(f"The state of {self.names[0]} is not this block's. Begin with the stack's initial_state.")
        return tuple(state[:own]), {
            name: jnp.asarray(x) for (name, _), x in zip(self.remembered, state[own:], strict=True)
        }

    def join(self, cell_state: States, history: History) -> States:
        """The inverse of `split`."""
        return (*cell_state, *(history.after[name] for name, _ in self.remembered))

    def dropout_name(self, number: int) -> str:
        """The name from which one of its dropout masks is drawn."""
        return f"below_{self.names[0]}" + (f"/{number}" if number else "")


class _Recorder:
    """Answers a block's requests with zeros, and notes each one."""

    def __init__(self, cell_at: Callable[[int, int], Cell], directions: int) -> None:
        self._cell_at, self._directions = cell_at, directions
        self.weights: dict[WeightKey, Weight] = {}
        self.cell: tuple[int, int] | None = None
        self.dropped: list[int] = []

    def look_up(self, name: str, shape: Shape, init: Init) -> Array:
        check_name(name, "b.param", ("param", name) in self.weights)
        self.weights["param", name] = Weight(shape, init)
        return jnp.zeros(shape, jnp.float32)

    def multiply(self, name: str, x: Array, width: int, init: Init) -> Array:
        check_name(name, "b.dense", ("matrix", name) in self.weights)
        self.weights["matrix", name] = Weight((x.shape[-1], width), init)
        return jnp.zeros((*x.shape[:-1], width), jnp.float32)

    def recur(self, x: Array, width: int) -> Array:
        if self.cell:
            raise UserError("it calls b.cell twice. Use two layers, which can tell themselves apart by b.number")
        self.cell = x.shape[-1], width
        outputs = self._directions * self._cell_at(*self.cell).layout.output_size
        return jnp.zeros((*x.shape[:2], outputs), jnp.float32)

    def drop(self, number: int, x: Array) -> Array:
        self.dropped.append(x.shape[-1])
        return x


def trace_block(
    block: Block, place: StackPosition, input_size: int, cell_at: Callable[[int, int], Cell]
) -> tuple[LayerSizes, dict[WeightKey, Weight]]:
    """The sizes inside one layer, and the block's own weights. `cell_at` gives the cell for an input size and width."""
    calls: list[tuple[_Recorder, History]] = []

    def run() -> Array:
        recorder = _Recorder(cell_at, 1 + place.bidirectional)
        history = History(jnp.ones((_STEPS, _ROWS), bool), None, None)
        calls.append((recorder, history))
        return block(Layer(place, recorder, history), jnp.zeros((_STEPS, _ROWS, input_size), jnp.float32))

    def again(entry: WeightKey) -> Weight:
        run()
        return calls[-1][0].weights[entry]

    with explaining(f"Block {block.name!r}", f"at width {place.width} with {input_size} inputs", block.function):
        traced = jax.make_jaxpr(run)()
        refuse_closed_over(traced, "Learned values must come from b.dense or b.param")
    recorder, history = calls[0]
    remembered = tuple((name, x.shape[1:]) for name, x in sorted(history.after.items()))
    sizes = LayerSizes(place, recorder.cell, remembered, tuple(recorder.dropped), traced.out_avals[0].shape[-1])
    return sizes, {entry: lasting(x, functools.partial(again, entry)) for entry, x in recorder.weights.items()}
