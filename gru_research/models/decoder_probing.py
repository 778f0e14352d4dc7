"""Lets a `Runner` see each layer of a decoder whose attention is inside its loop.

Such layers feed each other at every step, so no runner can run one on its own. The loop is therefore run first, to
learn what each cell is given. The runner repeats each layer on those inputs. Then the loop is run again, with a zero
added to each output as it leaves its cell. Through that zero, the gradient that arrives goes to the runner's outputs.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gru_research.cells.definition import Cell
from gru_research.cells.gates import Gates
from gru_research.cells.state import States
from gru_research.models.decoder_step import Carry, DecoderStep, Masks
from gru_research.models.recurrent import Runner
from gru_research.recurrence.ops import Attended, Ops, cut, direct_ops
from gru_research.recurrence.step import Controls, Loop, Observer, advance, scanned_step

_SECOND = "second"


@dataclasses.dataclass(frozen=True)
class TwoCells:
    """A conditional decoder's first layer. Before its states stands the first cell's output, which attention reads."""

    first: Cell
    second: Cell

    @property
    def cell(self) -> Cell:
        """The cell that it is made of."""
        return self.first

    @property
    def name(self) -> str:
        """What messages call it."""
        return self.first.name

    def __call__(
        self, ops: Ops, state: States, projected: list[Array], controls: Controls, observe: Observer = Gates.observe
    ) -> tuple[States, Array]:
        def one(index: int, cell: Cell, state: States, inputs: Array, prefix: str) -> States:
            def product(k: int, operand: Array) -> Array:
                return ops.multiply((index, k), operand)

            def prefixed(name: str, x: Array, is_gate: bool) -> Array:
                return observe(prefix + name, x, is_gate)

            return advance(cell, state, [inputs], product, ops.vectors[index], controls, prefixed)[0]

        inputs = cut(projected, [sum(cell.layout.input_widths) for cell in (self.first, self.second)])
        middle = one(0, self.first, state[1:], inputs[0], "")
        last = one(1, self.second, middle, inputs[1], f"{_SECOND}/")
        return (middle[0], *last), jnp.concatenate([middle[0], last[0]], axis=-1)


@dataclasses.dataclass(frozen=True)
class _WatchedStep(DecoderStep):
    """One step, which adds the `zeros` to what leaves each cell, and notes each cell's `inputs` and own `outputs`."""

    zeros: Mapping[str, Array] = dataclasses.field(default_factory=dict)
    inputs: dict[str, Array] = dataclasses.field(default_factory=dict)
    outputs: dict[str, Array] = dataclasses.field(default_factory=dict)

    def _advance(self, ops: Ops, masks: Masks, name: str, state: States, projected: list[Array]) -> States:
        if name == _SECOND:
            state = (self.outputs[self.layers[0].names[0]], *state[1:])
        output, *others = super()._advance(ops, masks, name, state, projected)
        self.inputs[name], self.outputs[name] = jnp.concatenate(projected, axis=-1), output
        return output + self.zeros.get(name, 0), *others

    def without_zeros(self, carry: Carry) -> Carry:
        """What goes on to the next step. The runner follows that path itself."""
        names = [layer.names[0] for layer in self.layers]
        names[0] = _SECOND if self.second else names[0]
        pairs = zip(names, carry.states, strict=True)
        return carry._replace(
            states=[(self.outputs[x], *state[1:]) if x in self.outputs else state for x, state in pairs]
        )


def _scan(step: DecoderStep, loop: Loop, zeros: dict[str, Array]) -> tuple[Attended, dict[str, Array]]:
    """The outputs of the loop, and the inputs of each cell."""

    def body(carry: Carry, now: Any) -> tuple[Carry, Any]:
        watched = _WatchedStep(**vars(step), zeros=now[1])
        ops, attention = direct_ops(loop.invariants, loop.shape[1], loop.projected.dtype)
        carry, outputs = scanned_step(watched, ops, attention, carry, now[0])
        return watched.without_zeros(carry), (outputs, watched.inputs)

    return lax.scan(body, loop.initial, (loop.inputs(), zeros))[1]


def run_watched(step: DecoderStep, loop: Loop, runner: Runner) -> Attended:
    """The outputs of a decoder's loop, with each of its layers shown to `runner`."""
    fixed = lax.stop_gradient(loop)
    inputs, cells, outputs = _scan(step, fixed, {})[1], step.cells, {}

    def own_loop(name: str, initial: States) -> Loop:
        layout = cells[name].layout
        matrices = {k: fixed.recurrent[f"{name}/{k}"] for k in range(len(layout.products)) if k not in layout.nested}
        return Loop(inputs[name], matrices, fixed.vectors[f"{name}/vectors"], initial, fixed.controls.controls[name])

    for layer, state in zip(step.layers, fixed.initial.states, strict=True):
        if (name := layer.names[0]) not in cells:
            continue
        own = own_loop(name, layer.split(state)[0])
        if step.second and not layer.place.number:
            both = _joined(own, own_loop(_SECOND, own.initial))
            (result,) = runner([name], TwoCells(cells[name], cells[_SECOND]), [both], [False])  # type: ignore[arg-type]
            outputs[name], outputs[_SECOND] = jnp.split(result.outputs, 2, axis=-1)
        else:
            outputs[name] = runner([name], cells[name], [own], [False])[0].outputs
    return _scan(step, loop, jax.tree.map(lambda x: x - lax.stop_gradient(x), outputs))[0]


def _joined(first: Loop, second: Loop) -> Loop:
    """The loop of `TwoCells`."""
    matrices = {(index, k): x for index, loop in enumerate((first, second)) for k, x in loop.recurrent.items()}
    projected, vectors = jnp.concatenate([first.projected, second.projected], axis=-1), (first.vectors, second.vectors)
    return Loop(projected, matrices, vectors, (first.initial[0], *first.initial), first.controls)  # type: ignore[arg-type]
