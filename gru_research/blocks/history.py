"""What a block sees of earlier steps. Real steps come before padding here, and any of them may be a reset."""

import dataclasses
from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int, Shaped

# The key under which a block remembers how many steps have passed. No name of a user's is like it.
_COUNT = "steps so far"


@dataclasses.dataclass(frozen=True)
class Past:
    """The S steps that the T steps of a call may look at: those that were remembered, and then themselves."""

    values: Float[Array, "S B ..."]
    reach: Int[Array, "T B"]

    @property
    def lag(self) -> Int[Array, "T S"]:
        """How many steps before t each s lies."""
        steps, total = len(self.reach), len(self.values)
        return jnp.arange(total - steps, total)[:, None] - jnp.arange(total)[None]

    @property
    def visible(self) -> Bool[Array, "T S B"]:
        """Whether s is t itself, or an earlier step of the same sequence that is within reach."""
        lag = self.lag[..., None]
        return (lag >= 0) & (lag <= self.reach[:, None])


class History:
    """One call of one block.

    Args:
        mask: Which steps are real.
        resets: Which steps begin a sequence, if any does.
        before: What an earlier call remembered, by name. None at the start of a sequence.

    Attributes:
        after: What this call remembers. Each array has the batch as its first axis.
    """

    def __init__(
        self, mask: Bool[Array, "T B"], resets: Bool[Array, "T B"] | None, before: Mapping[str, Array] | None
    ) -> None:
        self.mask, self._resets, self._before = mask, resets, before
        self.after: dict[str, Array] = {}

    def position(self) -> Int[Array, "T B"]:
        """How many steps of its sequence come before each step."""
        time = lax.broadcasted_iota(jnp.int32, (len(self.mask) + 1, self.mask.shape[1]), 0)
        first = jnp.zeros_like(time) if self._before is None else -self._before[_COUNT].astype(jnp.int32)[None]
        if self._resets is not None:
            resets = jnp.pad(self._resets & self.mask, [(0, 1), (0, 0)])
            first = lax.cummax(jnp.where(resets, time, first), axis=0)
        position = time - first
        # A state is a float, so that gradients can pass by it.
        self.after[_COUNT] = self._from_end(position, 1)[0].astype(jnp.float32)
        return position[:-1]

    def past(self, name: str, x: Float[Array, "T B ..."], steps: int) -> Past:
        """`x`, after its last `steps` values from the call before."""
        earlier = jnp.zeros((steps, *x.shape[1:]), x.dtype)
        if self._before is not None:
            earlier = self._before[name].swapaxes(0, 1).astype(x.dtype)
        values = jnp.concatenate([earlier, x])
        self.after[name] = self._from_end(values, steps).swapaxes(0, 1).astype(jnp.promote_types(x.dtype, jnp.float32))
        return Past(x if self._before is None else values, jnp.minimum(self.position(), steps))

    def _from_end(self, x: Array, count: int) -> Array:
        """So many steps of `x`, from the index that is each row's number of real steps."""
        return take_steps(x, jnp.arange(count)[:, None] + self.mask.sum(0)[None])


def take_steps(x: Shaped[Array, "T B ..."], steps: Int[Array, "S B"]) -> Shaped[Array, "S B ..."]:
    """For each row of a time-major array, its own `steps`."""
    return jnp.take_along_axis(x, jnp.expand_dims(steps, range(2, x.ndim)), axis=0)
