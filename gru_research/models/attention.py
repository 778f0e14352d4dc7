"""The parameters of attention over an encoded source."""

import jax
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Bool, Float

from gru_research.core.numerics import matmul
from gru_research.models.config import AttentionScore
from gru_research.models.recurrent import trainable, values
from gru_research.recurrence.ops import Memory


class Attention(nnx.Module):
    """Additive (Bahdanau et al. 2015) or scaled dot (Luong et al. 2015) attention.

    The source is projected to the context's width before the loop, which equals projecting each context inside it.
    """

    def __init__(
        self, score: AttentionScore, source: int, query: int, context: int, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        self.score, self.dtype = score, dtype
        shapes = {"keys": (source, query), "values": (source, context)}
        if score == "additive":
            shapes |= {"query": (query, query), "vector": (query, 1)}
        glorot = jax.nn.initializers.glorot_uniform()
        for name, shape in shapes.items():
            setattr(self, name, trainable(glorot(rngs.params(), shape)))

    def _array(self, name: str) -> Array:
        return values(getattr(self, name))

    def matrices(self) -> dict[str, Array]:
        """What a step multiplies by."""
        return {"query": self._array("query")} if self.score == "additive" else {}

    def memory(self, source: Float[Array, "B S D"], mask: Bool[Array, "B S"]) -> Memory:
        """What a step attends to."""
        keys, vector = self._array("keys"), None
        if self.score == "dot":
            keys = keys * keys.shape[1] ** -0.5
        else:
            vector = self._array("vector").T
        return Memory(matmul(source, keys, self.dtype), matmul(source, self._array("values"), self.dtype), mask, vector)
