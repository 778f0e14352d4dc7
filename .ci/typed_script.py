"""A user's script, for mypy alone: no public name may be `Any`."""

# mypy: warn-unused-ignores
from typing import assert_type

import jax
from flax import nnx

import gru_research as gr


@gr.cell(state={"h": gr.State()})
def leaky(g: gr.Gates, h: jax.Array, *, keep: float = 0.9) -> jax.Array:
    """A cell."""
    (x,) = g.input("h")
    assert_type(x, jax.Array)
    assert_type(g.width, int)
    return keep * h + gr.tanh(x)


@gr.block
def added(b: gr.Layer, x: jax.Array) -> jax.Array:
    """A block."""
    return x + b.cell(x)


assert_type(leaky.with_options(keep=0.5), gr.Cell)
assert_type(added, gr.Block)
assert_type(gr.Recurrent(leaky, 3, 8, block=added, rngs=nnx.Rngs(0)).output_size, int)
assert_type(gr.preset("adding").model.hidden_size, int)
gr.init_cell(leaky, jax.random.key(0), "three", 8)  # type: ignore[arg-type]
gr.unrol  # type: ignore[attr-defined]  # noqa: B018
