"""One time step of any cell, with masks, resets and dropout. Every backend, and search, runs this."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array, lax, tree
from jax.typing import DTypeLike
from jaxtyping import Bool, Float

from gru_research.cells.definition import Cell
from gru_research.cells.gates import Gates, Linear
from gru_research.cells.state import Shape, States
from gru_research.core.errors import UserError
from gru_research.recurrence.ops import (
    Attended,
    Invariants,
    Memory,
    Ops,
    Widths,
    cut,
    pieces,
    product_name,
    product_pieces,
)

Observer = Callable[[str, Array, bool], Array]


class Controls(NamedTuple):
    """What steers a step besides its input. None switches it off.

    For a whole sequence each has a leading time axis, of length 1 where every step is alike.

    Attributes:
        mask: Where False, the step keeps the state and outputs zero.
        resets: Where True, each state goes back to its start before the step.
        scale: Multiplies each operand of `g.recur` (dropout along time). A narrower one takes its first columns.
        hold: For each state, flattened, the share of the old value that stays (zoneout).
    """

    mask: Bool[Array, "*T B 1"] | None = None
    resets: Bool[Array, "*T B 1"] | None = None
    scale: Float[Array, "*T B H"] | None = None
    hold: tuple[Float[Array, "*T B H"], ...] | None = None


# What a scan hands each step: the `pieces` of its input projections, and its controls.
Inputs = tuple[list[Array], Any]


class Composite(Protocol):
    """A step made of cells, products and attention, such as a decoder's."""

    def __hash__(self) -> int: ...

    @property
    def name(self) -> str:
        """What messages call it."""

    @property
    def cell(self) -> Cell:
        """The cell that it is made of."""

    def __call__(self, ops: Ops, state: Any, projected: list[Array], controls: Any, /) -> tuple[Any, Any]:
        """The new state and the outputs."""


Step = Cell | Composite


class Loop(NamedTuple):
    """One direction of one layer, ready for a backend. A `Composite` has its own trees in place of a cell's.

    Attributes:
        projected: The input projections and the raw input, as in `Layout.input_widths`, in the compute type.
        recurrent: One joined matrix for each index of `cell.layout.products`, in the compute type. With heads
            it is `[gates, heads, inputs a head, outputs a head]`.
        vectors: The learned vectors, each `[1, H]`, the arrays of `g.param`, and the matrices of `Layout.nested`.
        initial: The states before the first step.
        controls: Masks, resets and dropout.
        memory: What the step attends to. The outputs are then `Attended`.
        bias: What is still to be added to `projected`. A backend that adds it at each step saves a pass over that.
    """

    projected: Float[Array, "T B P"]
    recurrent: Mapping[Any, Float[Array, "H _"]]
    vectors: dict[str, Any]
    initial: Any
    controls: Any
    memory: Memory | None = None
    bias: Float[Array, "1 P"] | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and units of the first state."""
        first = tree.leaves(self.initial)[0]
        return first.shape[0], first.shape[-1]

    @property
    def invariants(self) -> Invariants:
        """What is the same at every step."""
        return Invariants(self.recurrent, self.vectors, self.memory)

    def inputs(self, widths: Widths | None = None) -> Inputs:
        """What a scan runs over, in `pieces` of these `widths`, or else as wide as the first state."""
        projected = biased(self.projected, self.bias, widths or self.shape[1])
        return projected, every_step(self.controls, len(self.projected))


class Unrolled(NamedTuple):
    """The output of every step, and the states after the last."""

    outputs: Any
    state: Any


def by_row(flags: Any, like: Array) -> Any:
    """`[B, 1]` values, in a shape that broadcasts against `like`."""
    return flags if like.ndim == 2 else flags.reshape(len(flags), *(1,) * (like.ndim - 1))


def _start(value: float | np.ndarray, dtype: DTypeLike) -> Any:
    return value if isinstance(value, float) else value[None].astype(dtype)


def _held(hold: Array, old: Array, new: Array, start: float | np.ndarray) -> Array:
    """Zoneout."""
    hold = by_row(hold, old) if hold.shape[-1] == 1 else hold.reshape(old.shape)
    if not np.isfinite(start).all():
        # No share of infinity can be kept.
        old = jnp.where(jnp.isfinite(old), old, new)
    return hold * old + (1 - hold) * new


def advance(
    cell: Cell,
    state: States,
    projected: Sequence[Array],
    product: Callable[[int, Array], Array],
    vectors: Mapping[str, Array],
    controls: Controls = Controls(),  # noqa: B008
    observe: Observer = Gates.observe,
) -> tuple[States, Array]:
    """The new states and the output.

    Args:
        cell: The cell, at the layer's sizes.
        state: The old states.
        projected: This step's part of `Loop.projected`, with its bias, whole or in `pieces`.
        product: `product(k, operand)` gives the results for `cell.layout.products[k]`, side by side.
        vectors: As in `Loop`.
        controls: This step's mask, resets and dropout.
        observe: Sees, and may change, the value at each tap.
    """
    layout, dtype, rows = cell.layout, state[0].dtype, len(state[0])
    inputs = cut(projected, layout.input_widths)
    projections = dict(zip(layout.inputs, inputs, strict=False))

    def fetch(arrays: Mapping[str, Array], kind: str, name: str, shape: Shape) -> Array:
        if (kind, name) in layout.weights:
            return arrays[name].astype(dtype)
        if (kind, name) not in layout.unreachable:
            raise UserError(f"Cell {cell.name!r} asks for {name!r} only at times. Its weights must not vary by batch.")
        # Weights that cannot reach the state do not exist, and any value may stand in for them.
        return lax.full(shape, 0, dtype)

    def read() -> Array:
        return inputs[-1].astype(dtype) if layout.reads_x else lax.full((rows, layout.input_size), 0, dtype)

    def project(names: tuple[str, ...], linear: Linear) -> list[Array]:
        return [fetch(projections, "input", name, (rows, linear.width)) for name in names]

    def multiply(operand: Array, names: tuple[str, ...], linear: Linear) -> list[Array]:
        results = {}
        if live := tuple(name for name in names if name in layout.recurrent):
            if controls.scale is not None:
                operand = operand * controls.scale[:, : operand.shape[1]].astype(operand.dtype)
            index = layout.products.index(live)
            if index in layout.nested:
                parts = product_pieces(layout.width, vectors[product_name(index)], operand)
            else:
                parts = [product(index, operand)]
            results = dict(zip(live, cut(parts, layout.product_widths(index)), strict=True))
        return [fetch(results, "recurrent", name, (rows, linear.width)) for name in names]

    def look_up(kind: str, name: str, shape: Shape, _: Any) -> Array:
        return fetch(vectors, kind, name, (1, *shape) if kind == "vector" else shape)

    def watch(name: str, x: Array, is_gate: bool) -> Array:
        return x if name in layout.nested_taps else observe(name, x, is_gate)

    old = state
    if (resets := controls.resets) is not None:
        pairs = zip(state, layout.starts, strict=True)
        old = tuple(jnp.where(by_row(resets, x), _start(start, dtype), x) for x, start in pairs)
    new = tuple(x.astype(dtype) for x in cell(Gates(layout.width, read, project, multiply, look_up, watch), old))
    if controls.hold is not None:
        new = tuple(map(_held, controls.hold, old, new, layout.starts))
    if controls.mask is None:
        return new, new[0]
    kept = tuple(jnp.where(by_row(controls.mask, a), b, a) for a, b in zip(state, new, strict=True))
    return kept, jnp.where(controls.mask, new[0], 0)


def take_step(
    step: Step, ops: Ops, state: Any, projected: list[Array], controls: Any, observe: Observer = Gates.observe
) -> tuple[Any, Any]:
    """The new state and the outputs. `observe` sees the taps of a cell."""
    if isinstance(step, Cell):
        return advance(step, state, projected, ops.multiply, ops.vectors, controls, observe)
    return step(ops, state, projected, controls)


def scanned_step(step: Step, ops: Ops, attention: list[Array], state: Any, x: Inputs) -> tuple[Any, Any]:
    """The body of a scan. Its outputs are in the compute type."""
    state, outputs = take_step(step, ops, state, *x)
    outputs = tree.map(lambda y: y.astype(x[0][0].dtype), outputs)
    return state, Attended(outputs, *attention) if attention else outputs


def biased(projected: Float[Array, "*T B P"], bias: Float[Array, "_ P"] | None, widths: Widths) -> list[Array]:
    """The `pieces` of their sum."""
    if bias is None:
        return pieces(projected, widths)
    bias = lax.broadcast_to_rank(bias.astype(projected.dtype), projected.ndim)
    return [x + b for x, b in zip(pieces(projected, widths), pieces(bias, widths), strict=True)]


def every_step(controls: Controls, steps: int) -> Controls:
    """`controls` with each time axis at full length, to be scanned over."""
    return tree.map(lambda x: jnp.broadcast_to(x, (steps, *x.shape[1:])), controls)
