"""Cells built to keep a gradient over thousands of steps."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import initializers

from gru_research.cells.definition import cell
from gru_research.cells.gates import Gates, sigmoid, tanh
from gru_research.cells.initialisers import uniform_through, uniform_within


@cell
def indrnn(g: Gates, h: Array, *, bound: float = 1.0) -> Array:
    """IndRNN (Li et al. 2018): h' = relu(Wx + u h), with one recurrent weight a unit, held within `bound`."""
    (x,) = g.input("h", init=initializers.normal(0.001))
    u = jnp.clip(g.vector("recurrent", initializers.uniform(bound)), -bound, bound)
    return g.gate("candidate", x + u * h, jax.nn.relu)


@cell(chrono={"f": 1.0})
def janet(g: Gates, h: Array, *, beta: float = 1.0) -> Array:
    """JANET (van der Westhuizen and Lasenby 2018): s = Wx + Uh, h' = sigmoid(s) h + sigmoid(beta - s) tanh(Wx + Uh)."""
    # Chrono initialisation, for up to 100 steps unless `model.gates.chrono` says otherwise.
    (xf,), (xn,) = g.input("f", bias=uniform_through(jnp.log, 1, 99)), g.input("n")
    hf, hn = g.recur(h, "f", "n", init=initializers.glorot_uniform())
    s = xf + hf
    return g.gate("forget", s, sigmoid) * h + g.gate("input", beta - s, sigmoid) * g.gate("candidate", xn + hn, tanh)


@cell(state=("y", "z"))
def cornn(
    g: Gates, y: Array, z: Array, *, dt: float = 0.042, gamma: float = 2.7, epsilon: float = 4.7
) -> tuple[Array, Array]:
    """coRNN (Rusch and Mishra 2021): z' = z + dt (tanh(Wx + Uy + Vz) - gamma y - epsilon z), y' = y + dt z'."""
    start = uniform_within((g.x.shape[1] + 2 * g.width) ** -0.5)
    (x,) = g.input("force", bias=start, init=start)
    (coupling,) = g.recur(jnp.concatenate([y, z], axis=1), "force", init=start)
    z = z + dt * (g.gate("force", x + coupling, tanh) - gamma * y - epsilon * z)
    return y + dt * z, z


@cell(state=("y", "z"))
def lem(g: Gates, y: Array, z: Array, *, dt: float = 1.0) -> tuple[Array, Array]:
    """LEM (Rusch et al. 2022): z' = (1 - a) z + a tanh(Wx + Uy), y' = (1 - b) y + b tanh(Wx + Uz').

    The step sizes a and b are each dt sigmoid(Wx + Uy).
    """
    start = uniform_within(g.width**-0.5)
    xa, xb, xz, xy = g.input("a", "b", "z", "y", bias=start, init=start)
    ya, yb, yz = g.recur(y, "a", "b", "z", init=start)
    a, b = dt * g.gate("z_step", xa + ya, sigmoid), dt * g.gate("y_step", xb + yb, sigmoid)
    z = (1 - a) * z + a * g.gate("z_candidate", xz + yz, tanh)
    (zy,) = g.recur(z, "y", init=start)
    return (1 - b) * y + b * g.gate("y_candidate", xy + zy, tanh), z
