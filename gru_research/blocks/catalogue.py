"""The built-in blocks."""

import jax
from jax import Array

from gru_research.blocks.definition import block
from gru_research.blocks.layer import Layer


@block(stream=False)
def plain(b: Layer, x: Array) -> Array:
    """Each cell reads the outputs of the one below."""
    return b.cell(b.dropout(x) if b.number else x)


@block
def residual(b: Layer, x: Array) -> Array:
    """Pre-norm: x + cell(norm(x)). An output of another width, as of two directions, is mapped back to that of x."""
    y = b.cell(b.norm("cell", x))
    return x + b.dropout(y if y.shape == x.shape else b.dense("out", y))


@block
def gated(b: Layer, x: Array, *, kernel: int = 4, expansion: int = 3) -> Array:
    """Griffin's recurrent block (De et al. 2024): a causal convolution, the cell and a GELU gate; then a gated MLP."""
    normed = b.norm("cell", x)
    y = b.cell(b.convolve("convolution", b.dense("in", normed), kernel))
    x = x + b.dropout(b.dense("out", y * jax.nn.gelu(b.dense("gate", normed, y.shape[-1]))))

    normed, inner = b.norm("mlp", x), expansion * b.width
    y = b.dense("mlp_in", normed, inner) * jax.nn.gelu(b.dense("mlp_gate", normed, inner))
    return x + b.dropout(b.dense("mlp_out", y))
