"""What a step attends to, in the form in which a kernel reads it, and its gradient, which is taken after the loop."""

import jax
import jax.numpy as jnp
from jax import Array

from gru_research.recurrence.kernels.gradient import Arrays
from gru_research.recurrence.kernels.work import PaddedSize, round_up
from gru_research.recurrence.ops import MASKED, Memory, mix
from gru_research.recurrence.scores import additive_scores

POSITIONS = 8  # Source positions in a tile of keys or values.
# The score of a position that only fills the last chunk.
ABSENT = -1e30


def padded(memory: Memory, size: PaddedSize) -> Arrays:
    """A memory at the kernel's size."""
    (rows, length), units = memory.mask.shape, memory.keys.shape[-1]
    extra = [(0, size.rows - rows), (0, round_up(length, POSITIONS) - length), (0, size.width - units)]
    bias = jnp.pad(jnp.where(memory.mask, 0, jnp.float32(MASKED)), extra[:2], constant_values=ABSENT)
    arrays = {"keys": jnp.pad(memory.keys, extra), "values": jnp.pad(memory.values, extra), "score_bias": bias}
    return arrays | ({} if memory.vector is None else {"score_vector": jnp.pad(memory.vector[0], extra[2])})


def in_chunks(memory: Arrays) -> Arrays:
    """`[instances, ...]` results of `padded`, as the kernel reads them."""
    return memory | {
        name: x.reshape(*x.shape[:2], -1, POSITIONS, x.shape[-1]).swapaxes(-1, -2)
        for name, x in memory.items()
        if name in ("keys", "values")
    }


def gradients(memory: Arrays, arrays: Arrays) -> Arrays:
    """The gradient of one instance's `padded` memory, from the arrays of both passes."""
    keys, values, vector = memory["keys"], memory["values"], memory.get("score_vector")
    query, d_scores = arrays["query"], arrays["d_scores"]
    weights, d_context = (arrays[name][:, :, None].astype(values.dtype) for name in ("weights", "d_context"))
    d = {"values": jax.linear_transpose(lambda x: mix(x, weights), values)(d_context)[0]}
    if vector is None:
        d["keys"] = jnp.einsum("tbs,tbh->bsh", d_scores.astype(keys.dtype), query.astype(keys.dtype))
    else:

        def scores(keys: Array, vector: Array) -> Array:
            return additive_scores(keys, query.swapaxes(0, 1), vector[None]).swapaxes(0, 1)

        d["keys"], d["score_vector"] = jax.vjp(scores, keys, vector)[1](d_scores)
    return d | {"score_bias": jnp.zeros_like(memory["score_bias"])}
