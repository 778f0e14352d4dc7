"""How a step reaches its weights and its source. Each backend supplies these operations in its own way."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Bool, Float

from gru_research.core.numerics import matmul, platform, widen
from gru_research.recurrence.deferred import Apply, Operation
from gru_research.recurrence.scores import additive_scores

# The score of a masked position. It is finite, so that a row of padding attends evenly.
MASKED = -1e9
# On a CPU a product for each of a few heads is faster than a batched one, whose transposes are not vectorised.
_MOST_HEADS_APART = 8

# The width of each piece of an array, or of all of them.
Widths = int | Sequence[int]


class Memory(NamedTuple):
    """What a step can attend to. With a `vector` the scores are additive, and without one they are dot products."""

    keys: Float[Array, "B S H"]
    values: Float[Array, "B S W"]
    mask: Bool[Array, "B S"]
    vector: Float[Array, "1 H"] | None


class Invariants(NamedTuple):
    """All that is the same at every step: matrices in the compute type, a tree of small arrays, and a memory."""

    matrices: Mapping[Any, Array]
    vectors: Any
    memory: Memory | None = None


class Ops(NamedTuple):
    """The `Invariants` as a step sees them. A step uses each matrix, and the memory, at most once.

    Attributes:
        multiply: `multiply(key, operand)` is the product with a matrix.
        attend: The contexts `[N, W]` for N = B * Q queries in order of sentence.
        vectors: The vectors.
    """

    multiply: Callable[[Any, Array], Array]
    attend: Callable[[Array], Array]
    vectors: Any


class Attended(NamedTuple):
    """The outputs of a step that has a memory, and the weights with which it attended."""

    outputs: Any
    attention: Float[Array, "*T B Q S"]


def cut(parts: Sequence[Array], widths: Sequence[int]) -> list[Array]:
    """Arrays that lie side by side, as arrays of these `widths`."""
    if [part.shape[-1] for part in parts] == list(widths):
        return list(parts)
    assert sum(part.shape[-1] for part in parts) == sum(widths), "the cell is not at the sizes of its loop"
    return jnp.split(jnp.concatenate(parts, axis=-1), np.cumsum(widths[:-1]), axis=-1)


def pieces(joined: Array, widths: Widths) -> list[Array]:
    """An array of gates side by side, in the pieces in which a scan should hold it: of these `widths`, or all of one.

    XLA's CPU backend does not vectorise a loop that slices gates out of a time step's slice, so there each piece is an
    array of its own: a gate, or all of `Layout.gates_together`. On an accelerator, fewer arrays mean fewer kernels.
    """
    if isinstance(widths, int):
        count, rest = divmod(joined.shape[-1], widths)
        widths = [joined.shape[-1]] if rest else [widths] * count
    return cut([joined], widths) if platform() == "cpu" else [joined]


def block_product(operand: Float[Array, "*T N I"], blocks: Float[Array, "G heads i o"]) -> list[Array]:
    """The product with each of G block-diagonal matrices."""
    gates, heads, inputs, outputs = blocks.shape
    joined = jnp.concatenate(list(blocks), axis=-1)
    if platform() == "cpu" and heads <= _MOST_HEADS_APART:
        pairs = zip(jnp.split(operand, heads, axis=-1), joined, strict=True)
        by_head = [jnp.split(matmul(x, block, block.dtype), gates, axis=-1) for x, block in pairs]
        return [jnp.concatenate(gate, axis=-1) for gate in zip(*by_head, strict=True)]
    operand = operand.astype(blocks.dtype).reshape(*operand.shape[:-1], heads, inputs)
    products = jnp.einsum("...hi,hio->...ho", operand, joined)
    return [x.reshape(*x.shape[:-2], heads * outputs) for x in jnp.split(products, gates, axis=-1)]


def plain_product(operand: Float[Array, "B I"], matrix: Array) -> Array:
    """The product with one matrix as it is stored, written as simply as possible, to check the others against."""
    if matrix.ndim == 2:
        return operand @ matrix
    heads = zip(jnp.split(operand, len(matrix), axis=-1), matrix, strict=True)
    return jnp.concatenate([head @ block for head, block in heads], axis=-1)


def product_pieces(width: int, matrix: Array, operand: Float[Array, "*T N H"]) -> list[Array]:
    """The product with joined matrices, in `pieces` of that `width`, or with heads one for each gate."""
    if matrix.ndim == 4:
        return block_product(operand, matrix)
    # A step makes one product. The gradient of all steps makes one for each piece, which spares joining them.
    if operand.ndim == 2:
        return pieces(matmul(operand, matrix, matrix.dtype), width)
    return [matmul(operand, piece, matrix.dtype) for piece in pieces(matrix, width)]


def _dot(keys: Float[Array, "B S H"], query: Float[Array, "*T B Q H"]) -> Float[Array, "*T B Q S"]:
    return widen(jnp.einsum("...bqh,bsh->...bqs", query, keys))


def mix(values: Float[Array, "B S W"], weights: Float[Array, "*T B Q S"]) -> Float[Array, "*T B Q W"]:
    """The contexts."""
    return jnp.einsum("...bqs,bsw->...bqw", weights, values)


def product_name(key: Any) -> str:
    """The name of a matrix's operation."""
    return f"matrix {key}"


def deferrable(
    invariants: Invariants, widths: int | Mapping[Any, int]
) -> tuple[dict[str, Operation], dict[str, Any], dict[str, Any]]:
    """The operations, weights and constants of `deferred_scan`. Each product comes in `pieces` of its width."""
    widths = dict.fromkeys(invariants.matrices, widths) if isinstance(widths, int) else widths
    weights: dict[str, Any] = {product_name(key): matrix for key, matrix in invariants.matrices.items()}
    operations: dict[str, Operation] = {
        product_name(key): functools.partial(product_pieces, widths[key]) for key in widths
    }
    constants = {"vectors": invariants.vectors}
    if memory := invariants.memory:
        operations["context"], weights["context"], constants["mask"] = mix, memory.values, memory.mask
        if memory.vector is None:
            operations["scores"], weights["scores"] = _dot, memory.keys
        else:
            # Only kept: their gradient is no matrix product, and a CPU would hold a `[T, B, S, H]` array to defer it.
            operations["scores"], weights["scores"] = (lambda _, scores: scores), None
            constants |= {"keys": widen(memory.keys), "vector": memory.vector}
    return operations, weights, constants


def deferred_ops(apply: Apply, constants: Mapping[str, Any], dtype: DTypeLike) -> tuple[Ops, list[Array]]:
    """`Ops` on the parts of `deferrable`, and a list that receives the attention weights."""
    seen = []

    def attend(queries: Array) -> Array:
        mask = constants["mask"]
        query = queries.astype(dtype).reshape(len(mask), -1, queries.shape[-1])
        if "keys" in constants:
            scores = apply("scores", additive_scores(constants["keys"], query, constants["vector"]))
        else:
            scores = apply("scores", query)
        seen.append(jax.nn.softmax(jnp.where(mask[:, None], scores, MASKED)))
        return widen(apply("context", seen[0].astype(dtype))).reshape(len(queries), -1)

    def multiply(key: Any, operand: Array) -> Array:
        return jnp.concatenate(apply(product_name(key), operand.astype(dtype)), axis=-1)

    return Ops(multiply, attend, constants["vectors"]), seen


def direct_ops(invariants: Invariants, units: int, dtype: DTypeLike) -> tuple[Ops, list[Array]]:
    """`deferred_ops`, outside `deferred_scan`."""
    operations, weights, constants = deferrable(invariants, units)
    return deferred_ops(lambda name, operand: operations[name](weights[name], operand), constants, dtype)
