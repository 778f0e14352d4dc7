"""`check_block`: a whole sequence must give what its steps give one at a time."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from gru_research.blocks.definition import Block
from gru_research.cells.definition import Cell
from gru_research.core.arguments import Size, checked
from gru_research.core.errors import UserError
from gru_research.models.recurrent import Recurrent

_MASK = np.array([[1, 1, 1, 1, 1, 1, 1, 1], [1, 0, 1, 1, 0, 1, 0, 0], [0, 0, 1, 1, 1, 1, 1, 0]], bool).T
_RESETS = np.array([[0, 0, 0, 1, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 1, 0, 0]], bool).T
_TOLERANCE = 1e-3


def _step_by_step(stack: Recurrent, inputs: Array) -> Array:
    """Each sequence alone, one call a step. Masks and resets are applied from outside."""
    start = stack.initial_state(1)

    def step(state: list, x: tuple[Array, Array, Array]) -> tuple[list, Array]:
        vector, real, reset = x
        old = jax.tree.map(lambda first, kept: jnp.where(reset, first, kept), start, state)
        output, new = stack(vector[None, None], initial_state=old)
        return jax.tree.map(lambda a, b: jnp.where(real, a, b), new, state), output[0, 0] * real

    return jax.vmap(lambda *xs: lax.scan(step, start, xs)[1], 1, 1)(inputs, _MASK, _RESETS)


@checked
def check_block(block: Block | str, cell: Cell | str = "gru", hidden_size: Size = 48, *, layers: Size = 2) -> float:
    """Raises `UserError` if a block sees the future, another sequence or padding, or forgets between calls.

    Returns:
        The relative error between a packed, padded batch and the same steps taken one at a time.
    """
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(*_MASK.shape, hidden_size)).astype(np.float32)

    def moved(x: Array) -> Array:
        # A branch that starts at zero would hide its mistakes.
        return jnp.where(x == 0, 0.1 * rng.normal(size=x.shape).astype(np.float32), x)

    @jax.jit
    def both_ways() -> tuple[Array, Array]:
        options = {"layers": layers, "block": block, "dtype": "float32", "time_major": True, "rngs": nnx.Rngs(0)}
        stack = Recurrent(cell, hidden_size, hidden_size, **options)  # type: ignore[arg-type]
        nnx.update(stack, jax.tree.map(moved, nnx.state(stack)))
        whole = stack(jnp.where(_MASK[..., None], inputs, jnp.nan), mask=_MASK, resets=_RESETS).outputs
        return whole, _step_by_step(stack, jnp.asarray(inputs))

    with jax.default_matmul_precision("highest"):
        whole, stepped = jax.device_get(both_ways())
    error = float(np.linalg.norm(whole - stepped) / np.linalg.norm(stepped))
    if not error <= _TOLERANCE:
        raise UserError(
            f"Block {getattr(block, 'name', block)!r}: a whole sequence is not what its steps give one at a time "
            f"(relative error {error:.2g}). Reach other steps only through b.cell, b.convolve, b.past and b.position."
        )
    return error
