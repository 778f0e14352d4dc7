"""Cells in which each unit's memory sees no other unit's."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import initializers
from jax.scipy.special import logit

from gru_research.cells.definition import cell
from gru_research.cells.gates import Gates, identity, sigmoid
from gru_research.cells.initialisers import uniform_through, uniform_within


@cell(state=("h", "c"))
def sru(g: Gates, h: Array, c: Array) -> tuple[Array, Array]:
    """The SRU (Lei et al. 2018): c' = f c + (1 - f) Wx, h' = r c' + (1 - r) √3 x; f and r are sigmoid(Wx + v c).

    An input of another width than the layer's is projected for the highway.
    """
    start, peep = initializers.lecun_uniform(), uniform_within(math.sqrt(3 / g.width))
    xf, xr = g.input("f", "r", init=start)
    (xn,) = g.input("n", bias=False, init=start)
    (x,) = (g.x,) if g.x.shape[1] == g.width else g.input("highway", bias=False, init=start)
    f = g.gate("forget", xf + g.vector("peep_f", peep) * c, sigmoid)
    r = g.gate("reset", xr + g.vector("peep_r", peep) * c, sigmoid)
    c = f * c + (1 - f) * g.gate("candidate", xn, identity)
    return r * c + (1 - r) * math.sqrt(3) * x, c


@cell(state=("y", "re", "im"))
def lru(
    g: Gates, y: Array, re: Array, im: Array, *, r_min: float = 0.9, r_max: float = 0.999, max_phase: float = 6.28
) -> tuple[Array, ...]:
    """The LRU (Orvieto et al. 2023): s' = λ s + gain Bx, y' = Re(C s') + D x, for a complex state s = re + i im.

    λ = exp(-exp(nu) + i exp(theta)) starts uniform on a ring. The gain is √(1 - |λ|²) times a learned factor.
    """
    nu = g.vector("nu", uniform_through(lambda square: jnp.log(-0.5 * jnp.log(square)), r_min**2, r_max**2))
    theta = g.vector("theta", uniform_through(jnp.log, 1e-4, max_phase))
    radius, phase = g.tap("radius", jnp.exp(-jnp.exp(nu))), jnp.exp(theta)
    cos, sin = radius * jnp.cos(phase), radius * jnp.sin(phase)
    gain = jnp.sqrt(-jnp.expm1(-2 * jnp.exp(nu))) * jnp.exp(g.vector("log_gain"))
    b_re, b_im = g.input("re", "im", bias=False, init=initializers.normal((2 * g.x.shape[1]) ** -0.5))
    re, im = cos * re - sin * im + gain * b_re, sin * re + cos * im + gain * b_im
    (y,) = g.recur(jnp.concatenate([re, im], axis=1), "c", init=initializers.normal(g.width**-0.5))
    if g.x.shape[1] == g.width:
        return y + g.vector("d", initializers.normal(1.0)) * g.x, re, im
    return y + g.input("d", bias=False, init=initializers.lecun_normal())[0], re, im


@cell
def rg_lru(g: Gates, h: Array, *, heads: int = 4, c: float = 8.0) -> Array:
    """The RG-LRU (De et al. 2024): h' = a h + √(1 - a²) i x, where a = sigmoid(Λ)^(c r), and r and i are sigmoid(Wx).

    The gates' matrices have `heads`. An input of another width than the layer's is projected, and gated without heads.
    """
    start, fits = initializers.lecun_normal(), g.x.shape[1] == g.width
    (x,) = (g.x,) if fits else g.input("x", bias=False, init=start)
    xr, xi = g.input("r", "i", heads=heads if fits else 1, init=start)
    decay = g.vector("decay", uniform_through(lambda a: logit(a ** (1 / c)), 0.9, 0.999))
    log_a = c * g.gate("recurrence", xr, sigmoid) * jax.nn.log_sigmoid(decay)
    # The root has no finite slope at 0.
    gain = jnp.sqrt(jnp.maximum(-jnp.expm1(2 * log_a), 1e-6))
    return g.tap("keep", jnp.exp(log_a)) * h + gain * g.gate("input", xi, sigmoid) * x
