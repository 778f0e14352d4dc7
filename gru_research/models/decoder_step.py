"""The decoder's step, as a pure function. Training, search and the fused kernel all run this one."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from gru_research.cells.definition import Cell
from gru_research.cells.layout import State
from gru_research.core.numerics import standardise, widen
from gru_research.models.config import Place, Score
from gru_research.recurrence.links import Links, pieces
from gru_research.recurrence.step import Controls, advance_joined


class Carry(NamedTuple):
    """Each layer's states, and with input feeding the last readout."""

    states: list[State]
    feed: Float[Array, "N R"] | None


class Masks(NamedTuple):
    """Dropout: along time by cell, and the scales below each later layer and on the "output"."""

    controls: dict[str, Controls]
    scales: dict[str, Array | None]


class Features(NamedTuple):
    """What the readout is made from: the top layer's output, and a conditional decoder's context."""

    top: Float[Array, "*T N H"]
    context: Float[Array, "*T N H"] | None


def normalise(x: Array, gain: Array) -> Array:
    """Layer normalisation without a bias."""
    return standardise(widen(x)) * lax.broadcast_to_rank(gain, x.ndim)


def scaled(x: Array, scale: Array | None) -> Array:
    """`x` under a dropout mask, if there is one."""
    return x if scale is None else x * scale


@dataclasses.dataclass(frozen=True)
class DecoderStep:
    """The layers `names` of `cell`, with attention in `place`. Calling it does what must be inside the loop."""

    cell: Cell
    names: tuple[str, ...]
    place: Place
    score: Score

    @property
    def name(self) -> str:
        """What messages call it."""
        return f"the {self.cell.name} decoder"

    def __call__(self, links: Links, carry: Carry, projected: list[Array], masks: Masks) -> tuple[Carry, Any]:
        if self.place == "inside":
            return self.whole(links, carry, projected, masks)
        states, features = self._recur(links, carry, projected, masks)
        return Carry(states, None), features

    def whole(self, links: Links, carry: Carry, projected: list[Array], masks: Masks) -> tuple[Carry, Array]:
        """One word: the new carry, and the vectors `[N, R]` for the output layer."""
        states, features = self._recur(links, carry, projected, masks)
        output = scaled(self.read_out(links, features), masks.scales["output"])
        return Carry(states, None if carry.feed is None else output), output

    def _attend(self, links: Links, top: Array) -> Array:
        return links.attend(top if self.score == "dot" else links.multiply("query", top))

    def _recur(self, links: Links, carry: Carry, projected: list[Array], masks: Masks) -> tuple[list[State], Features]:
        units = carry.states[0][0].shape[-1]

        def added(name: str, operand: Array, parts: list[Array]) -> list[Array]:
            return [a + b for a, b in zip(pieces(links.multiply(name, operand), units), parts, strict=True)]

        def advance(name: str, state: State, below: Array | None) -> State:
            inputs = projected
            if below is not None:
                inputs = added(f"{name}/input", below, pieces(links.vectors[f"{name}/bias"], units))
            elif carry.feed is not None:
                inputs = added("feed", carry.feed, projected)
            vectors, controls = links.vectors[f"{name}/vectors"], masks.controls[name]
            return advance_joined(
                self.cell, state, inputs, lambda k, h: links.multiply(f"{name}/{k}", h), vectors, controls
            )[0]

        states, context = [advance(self.names[0], carry.states[0], None)], None
        if self.place == "conditional":
            context = self._attend(links, states[0][0])
            states[0] = advance("second", states[0], context)
        for name, state in zip(self.names[1:], carry.states[1:], strict=True):
            states.append(advance(name, state, scaled(states[-1][0], masks.scales[name])))
        return states, Features(states[-1][0], context)

    def read_out(self, links: Links, features: Features) -> Array:
        """The vectors `[N, R]` for the output layer, for any number of steps in order of sentence."""
        (top, context), readout = features, links.vectors["readout"]
        total = widen(links.multiply("readout", top if context is None else jnp.concatenate([top, context], axis=-1)))
        if self.place in ("inside", "after"):
            total += self._attend(links, top)
        if "gain" in readout:
            total = normalise(total, readout["gain"])
        return jnp.tanh(total + readout["bias"])
