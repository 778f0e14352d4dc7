"""What a cell asks for in a layer of given sizes."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from gru_research.cells.gates import Init
from gru_research.cells.state import Shape

# The kind of a learned array and its name. The kinds are the keys of a cell's parameters.
WeightKey = tuple[str, str]


class Weight(NamedTuple):
    """A learned array. An `init` of None leaves it to the default for its kind."""

    shape: Shape
    init: Init | None


def columns(shape: Shape) -> int:
    """The width of the product with a matrix, which may be stored as blocks."""
    return math.prod(shape[:-2]) * shape[-1]


def rows(shape: Shape) -> int:
    """The width of that product's operand."""
    return math.prod(shape[:-1])


@dataclasses.dataclass(frozen=True)
class Layout:
    """The states, weights and taps of a cell.

    Attributes:
        input_size: The width of the input.
        width: The layer's width.
        shapes: The shape of each state, after the batch axis.
        starts: The value of each state at the start and after a reset.
        weights: Every learned array that can reach a state.
        unreachable: Those that cannot, as behind a clamp. They are not created.
        reads_x: Whether the raw input can reach a state.
        products: For each call of `g.recur`, the names of its matrices.
        nested: Those of `products`, by index, that it calls inside a loop, a branch or a `jit` of its own. Only plain
            autodiff can follow them there.
        taps: Names of the taps, in order.
        nested_taps: Those left out of `taps` for that reason. They can be clamped, but not recorded.
        gates: Those taps whose activation can be replaced.
        sums: The input projection to which a recurrent product is added, where neither has any other use.
        affine_groups: The states by index, in groups that each depend only on themselves and on earlier groups. Each
            group's new value is `a * old + b`, unit by unit. None if there are no such groups.
        no_gradient: Why reverse-mode autodiff cannot pass through the cell, if it cannot.
    """

    input_size: int
    width: int
    shapes: tuple[Shape, ...]
    starts: tuple[float | np.ndarray, ...]
    weights: dict[WeightKey, Weight]
    unreachable: frozenset[WeightKey]
    reads_x: bool
    products: tuple[tuple[str, ...], ...]
    nested: frozenset[int]
    taps: tuple[str, ...]
    nested_taps: tuple[str, ...]
    gates: tuple[str, ...]
    sums: dict[str, str]
    affine_groups: tuple[tuple[int, ...], ...] | None
    no_gradient: str | None

    def names(self, *kinds: str) -> tuple[str, ...]:
        """The names of the weights of these kinds, in the order in which the cell asks for them."""
        return tuple(name for kind, name in self.weights if kind in kinds)

    @property
    def inputs(self) -> tuple[str, ...]:
        """Names of the input projections, in the order in which they are joined."""
        return self.names("input")

    @property
    def recurrent(self) -> tuple[str, ...]:
        """Names of all recurrent matrices."""
        return self.names("recurrent")

    @property
    def vectors(self) -> tuple[str, ...]:
        """Names of the arrays from `g.vector` and `g.param`."""
        return self.names("vector", "param")

    @property
    def output_size(self) -> int:
        """The width of the first state."""
        return self.shapes[0][0]

    @property
    def affine(self) -> bool:
        """Whether a parallel scan can compute the states."""
        return self.affine_groups is not None

    @property
    def has_heads(self) -> bool:
        """Whether any matrix is block-diagonal."""
        return any(len(x.shape) == 3 for (kind, _), x in self.weights.items() if kind in ("input", "recurrent"))

    @property
    def input_widths(self) -> tuple[int, ...]:
        """The width of each input projection, and then that of the raw input if the cell reads it."""
        projections = tuple(columns(self.weights["input", name].shape) for name in self.inputs)
        return projections + (self.input_size,) * self.reads_x

    def product_widths(self, index: int) -> tuple[int, ...]:
        """The width of each result of one of `products`."""
        return tuple(columns(self.weights["recurrent", name].shape) for name in self.products[index])

    @property
    def widest_operand(self) -> int:
        """Of all `products`; with none, the layer's width."""
        return max((rows(self.weights["recurrent", name].shape) for name in self.recurrent), default=self.width)

    @property
    def gates_together(self) -> int:
        """All inputs, if the cell begins by adding one product to them, gate for gate, as an LSTM does. Else 1."""
        added = [tuple(map(self.sums.get, names)) for names in self.products]
        return len(self.inputs) if added == [self.inputs] and not (self.has_heads or self.reads_x) else 1

    @property
    def pieces(self) -> tuple[int, ...]:
        """`input_widths`, with the `gates_together` as one."""
        return self.input_widths if self.gates_together == 1 else (sum(self.input_widths),)
