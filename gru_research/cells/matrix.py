"""Cells whose memory is a matrix for each head. A key k writes a value v into it, and a query q reads it."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn import initializers

from gru_research.cells.definition import cell
from gru_research.cells.gates import Gates, sigmoid
from gru_research.cells.initialisers import from_3_to_6
from gru_research.cells.state import State

_MATRICES = State(shape=lambda width, heads: (heads, width // heads, width // heads))
_VECTORS = State(shape=lambda width, heads: (heads, width // heads))


def retrieve(memory: Array, key: Array) -> Array:
    """Each head's matrix times its vector."""
    return jnp.einsum("bhij,bhj->bhi", memory, key)


@cell(state={"h": State(), "c": _MATRICES, "n": _VECTORS, "m": State(shape=lambda width, heads: heads)})
def mlstm(g: Gates, h: Array, c: Array, n: Array, m: Array, *, heads: int = 4) -> tuple[Array, ...]:
    """The mLSTM (Beck et al. 2024): C' = f C + i v kᵀ, n' = f n + i k, h' = o C'q / max(n'q, -n'q, 1); i = exp(Wx).

    Each head has one f and one i. C and n are kept divided by exp(m), where m' = max(log f + m, log i).
    """
    xq, xk, xv, xo = g.input("q", "k", "v", "o")
    q, k, v = (x.reshape(n.shape) for x in (xq, xk, xv))
    (xi,) = g.input("i", width=heads, bias=initializers.normal(0.1), init=initializers.zeros)
    (xf,) = g.input("f", width=heads, bias=from_3_to_6, init=initializers.zeros)
    log_i, log_kept = g.tap("log_input", xi), g.gate("log_forget", xf, jax.nn.log_sigmoid) + m
    m = jnp.maximum(log_kept, log_i)
    f, written = jnp.exp(log_kept - m)[..., None], jnp.exp(log_i - m)[..., None] * k * k.shape[-1] ** -0.5
    c, n = f[..., None] * c + v[..., None] * written[:, :, None], f * n + written
    # The floor is 1 in true units. The clip keeps it finite, where the output is 0 in any case.
    divisor = jnp.maximum(jnp.abs((n * q).sum(-1)), jnp.exp(jnp.clip(-m, -40, 40)))
    return g.gate("output", xo, sigmoid) * (retrieve(c, q) / divisor[..., None]).reshape(h.shape), c, n, m


def _unit(x: Array) -> Array:
    return x * lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)


@cell(state={"y": State(), "s": _MATRICES})
def deltanet(g: Gates, y: Array, s: Array, *, heads: int = 4, most_beta: float = 1.0) -> tuple[Array, Array]:
    """DeltaNet (Schlag et al. 2021; Yang et al. 2024): S' = S + β (v - S k) kᵀ, y' = RMSNorm(S'q).

    k and q have length 1, and β is `most_beta` sigmoid(Wx). At 2, a step can reflect the memory (Grazzi et al. 2025).
    """
    start, size = initializers.normal(0.02), s.shape[-1]
    q, k, v = (jax.nn.silu(x).reshape(s.shape[:3]) for x in g.input("q", "k", "v", bias=False, init=start))
    q, k = _unit(q), _unit(k)
    (x_beta,) = g.input("beta", width=heads, bias=False, init=start)
    beta = most_beta * g.gate("write", x_beta, sigmoid)
    s = s + (beta[..., None] * (v - retrieve(s, k)))[..., None] * k[:, :, None]
    return (_unit(retrieve(s, q)) * size**0.5 * g.param("gain", (size,), 1.0)[None, None]).reshape(y.shape), s
