"""Descendants of the LSTM. Unless a docstring says otherwise, c' = f c + i n and h' = o tanh(c')."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import initializers

from gru_research.cells.definition import cell
from gru_research.cells.gates import Gates, sigmoid, tanh
from gru_research.cells.initialisers import from_3_to_6, uniform_within
from gru_research.cells.state import State

_CHRONO = {"f": 1.0, "i": -1.0}


@cell(state=("h", "c"), bias={"f": 3.0}, chrono=_CHRONO)
def multiplicative_lstm(g: Gates, h: Array, c: Array) -> tuple[Array, Array]:
    """The multiplicative LSTM (Krause et al. 2016): m = (Wx) (Uh), and each gate is of Wx + Um."""
    orthogonal = initializers.orthogonal(0.7)
    xi, xf, xn, xo = g.input("i", "f", "n", "o")
    (xm,), (hm,) = g.input("m", bias=False), g.recur(h, "m", init=orthogonal)
    mi, mf, mn, mo = g.recur(g.tap("intermediate", xm * hm), "i", "f", "n", "o", init=orthogonal)
    i, f = g.gate("input", xi + mi, sigmoid), g.gate("forget", xf + mf, sigmoid)
    c = f * c + i * g.gate("candidate", xn + mn, tanh)
    return g.gate("output", xo + mo, sigmoid) * g.gate("content", c, tanh), c


@cell(state=("h", "c"))
def mogrifier_lstm(g: Gates, h: Array, c: Array, *, rounds: int = 5) -> tuple[Array, Array]:
    """The Mogrifier (Melis et al. 2020): in turns x = 2 sigmoid(Qh) x and h = 2 sigmoid(Rx) h, then an LSTM's step."""
    x, glorot = g.x, initializers.glorot_uniform()
    for k in range(1, rounds + 1):
        if k % 2:
            (qh,) = g.recur(h, f"q{k}", width=x.shape[1], init=glorot)
            x = 2 * g.gate(f"round{k}", qh, sigmoid) * x
        else:
            (rx,) = g.recur(x, f"r{k}", init=glorot)
            h = 2 * g.gate(f"round{k}", rx, sigmoid) * h
    i, f, n, o = g.recur(jnp.concatenate([x, h], axis=1), "i", "f", "n", "o", init=glorot)
    i = g.gate("input", i + g.vector("i_bias"), sigmoid)
    f = g.gate("forget", f + g.vector("f_bias", 1.0), sigmoid)
    c = f * c + i * g.gate("candidate", n + g.vector("n_bias"), tanh)
    return g.gate("output", o + g.vector("o_bias"), sigmoid) * g.gate("content", c, tanh), c


@cell(state={"r": State(shape=lambda width, projection: projection or width // 2), "c": State()}, chrono=_CHRONO)
def projected_lstm(g: Gates, r: Array, c: Array, *, projection: int = 0) -> tuple[Array, Array]:
    """The peephole LSTM with a projection (Sak et al. 2014): r' = P (o tanh(c')) is the output, and feeds the gates.

    Its width is `projection`, or half the layer's if that is 0.
    """
    start = uniform_within(0.02)
    xi, xf, xn, xo = g.input("i", "f", "n", "o", bias=start, init=start)
    ri, rf, rn, ro = g.recur(r, "i", "f", "n", "o", init=start)
    i = g.gate("input", xi + ri + g.vector("peep_i", start) * c, sigmoid)
    f = g.gate("forget", xf + rf + g.vector("peep_f", start) * c, sigmoid)
    c = f * c + i * g.gate("candidate", xn + rn, tanh)
    o = g.gate("output", xo + ro + g.vector("peep_o", start) * c, sigmoid)
    (r,) = g.recur(o * g.gate("content", c, tanh), "projection", width=r.shape[1], init=start)
    return r, c


def cumax(x: Array) -> Array:
    """The cumulative sum of a softmax: a gate that rises from 0 to 1 along the units."""
    return jnp.cumsum(jax.nn.softmax(x), axis=-1)


@cell(state=("h", "c"), chrono=_CHRONO)
def on_lstm(g: Gates, h: Array, c: Array, *, chunk: int = 8) -> tuple[Array, Array]:
    """ON-LSTM (Shen et al. 2019): master gates F = cumax(Wx + Uh) and I = 1 - cumax(Wx + Uh), each shared by a `chunk`.

    With w = F I: c' = (f w + F - w) c + (i w + I - w) n.
    """
    start, levels = initializers.variance_scaling(1 / 3, "fan_in", "uniform"), g.width // chunk
    xi, xf, xn, xo = g.input("i", "f", "n", "o", init=start)
    hi, hf, hn, ho = g.recur(h, "i", "f", "n", "o", init=start)
    x_keep, x_write = g.input("keep", "write", width=levels, init=start)
    h_keep, h_write = g.recur(h, "keep", "write", width=levels, init=start)
    keep = g.gate("master_forget", x_keep + h_keep, cumax).repeat(chunk, axis=1)
    write = g.tap("master_input", 1 - cumax(x_write + h_write)).repeat(chunk, axis=1)
    both = keep * write
    i, f = g.gate("input", xi + hi, sigmoid), g.gate("forget", xf + hf, sigmoid)
    c = (f * both + keep - both) * c + (i * both + write - both) * g.gate("candidate", xn + hn, tanh)
    return g.gate("output", xo + ho, sigmoid) * g.gate("content", c, tanh), c


@cell(state={"h": State(), "c": State(), "n": State(), "m": State(init=-jnp.inf)})
def slstm(g: Gates, h: Array, c: Array, n: Array, m: Array, *, heads: int = 4) -> tuple[Array, ...]:
    """The sLSTM (Beck et al. 2024): i = exp(Wx + Uh), c' = f c + i z, n' = f n + i, h' = o c' / n'; U has `heads`.

    c and n are kept divided by exp(m), where m' = max(log f + m, log i), so that neither overflows.
    """
    (xi,), (xf,) = g.input("i", bias=initializers.normal(0.1)), g.input("f", bias=from_3_to_6)
    xz, xo = g.input("z", "o")
    hi, hf, hz, ho = g.recur(h, "i", "f", "z", "o", heads=heads, init=initializers.zeros)
    log_i, log_kept = g.tap("log_input", xi + hi), g.gate("log_forget", xf + hf, jax.nn.log_sigmoid) + m
    m = jnp.maximum(log_kept, log_i)
    i, f = jnp.exp(log_i - m), jnp.exp(log_kept - m)
    c, n = f * c + i * g.gate("candidate", xz + hz, tanh), f * n + i
    return g.gate("output", xo + ho, sigmoid) * c / n, c, n, m
