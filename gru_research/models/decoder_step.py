"""The decoder's step, as a pure function. Training, search and the fused kernel all run this one."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from gru_research.blocks.definition import Block
from gru_research.blocks.history import History
from gru_research.blocks.layer import Layer
from gru_research.blocks.tracing import LayerSizes
from gru_research.cells.definition import Cell
from gru_research.cells.gates import Init
from gru_research.cells.state import Shape, States
from gru_research.core.numerics import standardise, widen
from gru_research.models.config import AttentionScore, Place
from gru_research.recurrence.ops import Ops, cut, pieces
from gru_research.recurrence.step import Controls, advance


class Carry(NamedTuple):
    """Each layer's states, and with input feeding the last readout."""

    states: list[States]
    feed: Float[Array, "N R"] | None


class Masks(NamedTuple):
    """Dropout: along time by cell, and the scales inside the layers and on the "output"."""

    controls: dict[str, Controls]
    scales: dict[str, Array | None]


class Features(NamedTuple):
    """What the readout is made from: the top layer's output, and a conditional decoder's context."""

    top: Float[Array, "*T N H"]
    context: Float[Array, "*T N H"] | None


def normalise(x: Array, gain: Array) -> Array:
    """Layer normalisation without a bias."""
    return standardise(widen(x)) * lax.broadcast_to_rank(gain, x.ndim)


def masked(x: Array, scale: Array | None) -> Array:
    """`x` under a dropout mask, if there is one."""
    return x if scale is None else x * scale


@dataclasses.dataclass(frozen=True)
class DecoderStep:
    """`layers` of `cell` in a `block`, with attention in `place`. Calling it does what must be inside the loop.

    Attributes:
        block: None for plain layers. The first one's input projections are then made before the loop, and the step is
            given those. With a block it is given the embeddings.
        second: The sizes of a conditional decoder's second cell.
    """

    cell: Cell
    block: Block | None
    layers: tuple[LayerSizes, ...]
    second: tuple[int, int] | None
    place: Place
    score: AttentionScore

    @property
    def name(self) -> str:
        """What messages call it."""
        return f"the {self.cell.name} decoder"

    @property
    def cells(self) -> dict[str, Cell]:
        """Each cell at its sizes, by name."""
        sizes = {layer.names[0]: layer.cell for layer in self.layers} | {"second": self.second}
        return {name: self.cell.sized(*each) for name, each in sizes.items() if each}

    def __call__(self, ops: Ops, carry: Carry, projected: list[Array], masks: Masks) -> tuple[Carry, Any]:
        if self.place == "inside":
            return self.whole(ops, carry, projected, masks)
        states, features = self._recur(ops, carry, projected, masks)
        return Carry(states, None), features

    def whole(self, ops: Ops, carry: Carry, projected: list[Array], masks: Masks) -> tuple[Carry, Array]:
        """One word: the new carry, and the vectors `[N, R]` for the output layer."""
        states, features = self._recur(ops, carry, projected, masks)
        output = masked(self.read_out(ops, features), masks.scales["output"])
        return Carry(states, None if carry.feed is None else output), output

    def _attend(self, ops: Ops, top: Array) -> Array:
        return ops.attend(top if self.score == "dot" else ops.multiply("query", top))

    def _advance(self, ops: Ops, masks: Masks, name: str, state: States, projected: list[Array]) -> States:
        def product(index: int, operand: Array) -> Array:
            return ops.multiply(f"{name}/{index}", operand)

        vectors = ops.vectors[f"{name}/vectors"]
        return advance(self.cells[name], state, projected, product, vectors, masks.controls[name])[0]

    def _project(self, ops: Ops, name: str, x: Array) -> list[Array]:
        bias = pieces(ops.vectors[f"{name}/bias"], self.cells[name].layout.input_widths)
        return _added(ops.multiply(f"{name}/input", x), bias)

    def transition(
        self, ops: Ops, masks: Masks, layer: LayerSizes, state: States, x: Array | list[Array]
    ) -> tuple[States, Array | None]:
        """One layer's cell, on its input or on a list of its projections. It also gives any context that it took."""
        name = layer.names[0]
        state = self._advance(ops, masks, name, state, x if isinstance(x, list) else self._project(ops, name, x))
        if self.place != "conditional" or layer.place.number:
            return state, None
        context = self._attend(ops, state[0])
        return self._advance(ops, masks, "second", state, self._project(ops, "second", context)), context

    def _recur(self, ops: Ops, carry: Carry, projected: list[Array], masks: Masks) -> tuple[list[States], Features]:
        if self.block:
            return self._recur_in_blocks(self.block, ops, carry, projected, masks)
        if carry.feed is not None:
            projected = _added(ops.multiply("feed", carry.feed), projected)
        first, context = self.transition(ops, masks, self.layers[0], carry.states[0], projected)
        states = [first]
        for layer, state in zip(self.layers[1:], carry.states[1:], strict=True):
            below = masked(states[-1][0], masks.scales[layer.dropout_name(0)])
            states.append(self.transition(ops, masks, layer, state, below)[0])
        return states, Features(states[-1][0], context)

    def _recur_in_blocks(
        self, block: Block, ops: Ops, carry: Carry, embedded: list[Array], masks: Masks
    ) -> tuple[list[States], Features]:
        x = widen(jnp.concatenate(embedded if carry.feed is None else [*embedded, carry.feed], axis=-1))[None]
        states, contexts = [], []
        for layer, state in zip(self.layers, carry.states, strict=True):
            cell_state, remembered = layer.split(state)
            supplier = _Supplier(self, ops, masks, layer, cell_state)
            history = History(jnp.ones(x.shape[:2], bool), None, remembered)
            x = block(Layer(layer.place, supplier, history), x)
            states.append(layer.join(supplier.state, history))
            contexts.append(supplier.context)
        return states, Features(x[0], contexts[0])

    def read_out(self, ops: Ops, features: Features) -> Array:
        """The vectors `[N, R]` for the output layer, for any number of steps in order of sentence."""
        (top, context), readout = features, ops.vectors["readout"]
        total = widen(ops.multiply("readout", top if context is None else jnp.concatenate([top, context], axis=-1)))
        if self.place in ("inside", "after"):
            total += self._attend(ops, top)
        if "gain" in readout:
            total = normalise(total, readout["gain"])
        return jnp.tanh(total + readout["bias"])


def _added(product: Array, parts: list[Array]) -> list[Array]:
    return [a + b for a, b in zip(cut([product], [part.shape[-1] for part in parts]), parts, strict=True)]


@dataclasses.dataclass
class _Supplier:
    """Answers one layer's block on a single step, whose time axis has length 1."""

    step: DecoderStep
    ops: Ops
    masks: Masks
    layer: LayerSizes
    state: States
    context: Array | None = None

    def look_up(self, name: str, shape: Shape, init: Init) -> Array:
        return self.ops.vectors[f"block{self.layer.place.number}"][name]

    def multiply(self, name: str, x: Array, width: int, init: Init) -> Array:
        product = self.ops.multiply(f"block{self.layer.place.number}/{name}", x.reshape(-1, x.shape[-1]))
        return product.reshape(*x.shape[:-1], width)

    def recur(self, x: Array, width: int) -> Array:
        self.state, self.context = self.step.transition(self.ops, self.masks, self.layer, self.state, x[0])
        return self.state[0][None]

    def drop(self, number: int, x: Array) -> Array:
        return masked(x[0], self.masks.scales[self.layer.dropout_name(number)])[None]
