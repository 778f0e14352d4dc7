"""Exact cross-entropy in blocks, with its gradient taken while each block's logits are at hand.

The loss of a token is `logsumexp(logits) - expected logit under the target`. The second term is linear, and needs no
logits. For the first, a block of tokens meets the whole vocabulary where that fits, which takes three matrix
products. Otherwise the vocabulary is walked in tiles, twice: once for the normalisers and once for the gradient.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from gru_research.core.mesh import Shards
from gru_research.core.noise import Rate
from gru_research.core.numerics import platform
from gru_research.outputs.layer import IMPOSSIBLE, Tokens

_WIDEST_TILE = 65_536
_ONES = 8  # Columns added to a product. One would do, but matrix units take eight.


class Blocking(NamedTuple):
    """The static side of the loss: `words` real rows among all shards, in blocks of `block` tokens by `tile` rows."""

    words: int
    block: int
    tile: int
    shards: Shards
    dtype: np.dtype


def blocking(words: int, tokens: int, rows: int, shards: Shards, dtype: np.dtype) -> Blocking:
    """Block sizes for this device.

    A CPU is bound by the products, so it never pays for a fourth. An accelerator is bound by memory: its blocks stay
    under 1 GiB, and its tiles within the L2 cache.
    """
    if platform() == "cpu":
        # Larger blocks multiply faster, and smaller ones skip more padding.
        block, tile = next((n for n in (512, 256) if 4 * n <= tokens and n * rows <= 2**26), 128), rows
        # Equal blocks, since a last one that is nearly empty costs as much as a full one.
        block = math.ceil(tokens / math.ceil(tokens / block))
    else:
        block, tile = (2**28 // rows, rows) if rows <= _WIDEST_TILE else (8192, 2048)
    return Blocking(words, min(block, tokens), tile, shards, dtype)


def _repeat(times: Array | int, body: Callable[[Any, Any], Any], carry: Any) -> Any:
    return body(0, carry) if isinstance(times, int) and times == 1 else lax.fori_loop(0, times, body, carry)


def _add_at(total: Array, start: Array, part: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(total, lax.dynamic_slice_in_dim(total, start, len(part)) + part, start, 0)


class Smoothing(NamedTuple):
    """A `rate` of each target is spread over the words: evenly, or by the probabilities `spread` of this shard's."""

    rate: Rate
    spread: Float[Array, " V"] | None = None


class _Gradients(NamedTuple):
    table: Array
    bias: Array
    hidden: Array


class _Normaliser(NamedTuple):
    """For each token, `logsumexp(logits)` is `peak + log(mass)`. With a single tile, its `exponentials` are kept."""

    peak: Array
    mass: Array
    exponentials: Array | None

    def weighted_sum(self, weights: Array) -> Array:
        return (weights * (self.peak + jnp.log(self.mass))).sum()


def _is_word(sizes: Blocking, rows: int) -> Array:
    return sizes.shards.first(rows) + jnp.arange(rows) < sizes.words


def _linear_term(
    table: Array, bias: Array, hidden: Array, sizes: Blocking, tokens: Tokens, smoothing: Smoothing | None
) -> Array:
    """This shard's share of minus the expected logit under the target."""
    own_rows = functools.partial(sizes.shards.own_rows, ids=tokens.targets)
    target = (own_rows(table) * hidden).sum(-1) + own_rows(bias)
    if smoothing is None:
        return -(tokens.weights * target).sum()
    is_word = _is_word(sizes, len(table))
    if smoothing.spread is None:
        sum_of_rows = jnp.where(is_word[:, None], table, 0).sum(0)
        mean = ((hidden * sum_of_rows[None]).sum(-1) + (bias * is_word).sum()) / sizes.words
    else:
        mean_row = (smoothing.spread[:, None] * table).sum(0)
        mean = (hidden * mean_row[None]).sum(-1) + (bias * smoothing.spread).sum()
    return -(tokens.weights * ((1 - smoothing.rate) * target + smoothing.rate * mean)).sum()


class _Blocks:
    """The tokens in blocks. Padding goes to the end, where whole blocks of it are skipped."""

    def __init__(self, sizes: Blocking, tokens: Tokens) -> None:
        self._size, count = sizes.block, len(tokens.targets)
        blocks = -(-count // sizes.block)
        spare = blocks * sizes.block - count
        self.order = jnp.argsort(tokens.weights == 0) if blocks > 1 else jnp.arange(count)
        self.hidden = jnp.pad(tokens.hidden[self.order], ((0, spare), (0, 0))).astype(sizes.dtype)
        self.weights = jnp.pad(tokens.weights[self.order], (0, spare))
        self.needed = -(-jnp.count_nonzero(self.weights) // sizes.block) if blocks > 1 else 1

    def at(self, index: Array) -> tuple[Array, Array]:
        """The hidden states and the weights of one block."""
        take = functools.partial(lax.dynamic_slice_in_dim, start_index=index * self._size, slice_size=self._size)
        return take(self.hidden), take(self.weights)


class _Tiles:
    """This shard's words in tiles."""

    def __init__(self, sizes: Blocking, table: Array, bias: Array) -> None:
        self._size, self._shards, self._dtype = sizes.tile, sizes.shards, sizes.dtype
        self._count = -(-len(table) // sizes.tile)
        self._table = table.astype(sizes.dtype)
        self._bias = jnp.where(_is_word(sizes, len(table)), bias, IMPOSSIBLE)

    def _first(self, tile: Array | int) -> Array:
        # The last tile is moved back to fit, and leaves the rows that it shares to the one before.
        return jnp.minimum(tile * self._size, len(self._table) - self._size)

    def _rows(self, x: Array, tile: Array | int) -> Array:
        return lax.dynamic_slice_in_dim(x, self._first(tile), self._size)

    def _logits(self, hidden: Array, tile: Array | int) -> Array:
        is_own = self._first(tile) + jnp.arange(self._size) >= tile * self._size
        bias = jnp.where(is_own, self._rows(self._bias, tile), IMPOSSIBLE)
        return (hidden @ self._rows(self._table, tile).T).astype(jnp.float32) + bias[None]

    def normaliser(self, hidden: Array, weights: Array) -> _Normaliser:
        """Of one block, over all shards."""
        if self._count == 1:
            logits = self._logits(hidden, 0)
            peak = self._shards.max(logits.max(-1))
            exponentials = jnp.exp(logits - peak[:, None]).astype(self._dtype)
            return _Normaliser(peak, self._shards.sum(exponentials.sum(-1, dtype=jnp.float32)), exponentials)

        def add_tile(tile: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            old_peak, mass = carry
            logits = self._logits(hidden, tile)
            peak = jnp.maximum(old_peak, logits.max(-1))
            return peak, mass * jnp.exp(old_peak - peak) + jnp.exp(logits - peak[:, None]).sum(-1)

        own_peak, own_mass = lax.fori_loop(0, self._count, add_tile, (jnp.full_like(weights, IMPOSSIBLE), 0 * weights))
        peak = self._shards.max(own_peak)
        return _Normaliser(peak, self._shards.sum(own_mass * jnp.exp(own_peak - peak)), None)

    def add_gradients(self, sums: _Gradients, hidden: Array, weights: Array, normaliser: _Normaliser) -> _Gradients:
        """Adds one block's share to the `table` and the `bias` of `sums`. The result's `hidden` is the block's own."""
        product = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)
        # Scaling the narrow operands spares a pass over the logits. The columns of ones yield the bias's gradient.
        scale = (weights / normaliser.mass)[:, None]
        scaled = (jnp.pad(hidden, ((0, 0), (0, _ONES)), constant_values=1) * scale).astype(self._dtype)

        def add_tile(tile: Array, sums: _Gradients) -> _Gradients:
            exponentials = normaliser.exponentials
            if exponentials is None:
                exponentials = jnp.exp(self._logits(hidden, tile) - normaliser.peak[:, None]).astype(self._dtype)
            by_row = product(exponentials.T, scaled)
            return _Gradients(
                table=_add_at(sums.table, self._first(tile), by_row[:, :-_ONES]),
                bias=_add_at(sums.bias, self._first(tile), by_row[:, -1]),
                hidden=sums.hidden + product(exponentials, self._rows(self._table, tile)),
            )

        sums = _repeat(self._count, add_tile, sums._replace(hidden=jnp.zeros(hidden.shape, jnp.float32)))
        return sums._replace(hidden=sums.hidden * scale)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def cross_entropy(sizes: Blocking, table: Array, bias: Array, tokens: Tokens, smoothing: Smoothing | None) -> Array:
    """The weighted sum of smoothed cross-entropies. The token weights and any `smoothing` count as constants."""
    tokens = jax.tree.map(jnp.asarray, tokens)
    linear = _linear_term(table, bias, tokens.hidden.astype(jnp.float32), sizes, tokens, smoothing)
    blocks, tiles = _Blocks(sizes, tokens), _Tiles(sizes, table, bias)

    def add_block(index: Array, total: Array) -> Array:
        hidden, weights = blocks.at(index)
        return total + tiles.normaliser(hidden, weights).weighted_sum(weights)

    return _repeat(blocks.needed, add_block, jnp.float32(0)) + sizes.shards.sum(linear)


def _forward(
    sizes: Blocking, table: Array, bias: Array, tokens: Tokens, smoothing: Smoothing | None
) -> tuple[Array, _Gradients]:
    """The loss, and as residuals its whole gradient."""
    tokens = jax.tree.map(jnp.asarray, tokens)
    differentiate = jax.value_and_grad(_linear_term, (0, 1, 2))
    linear, parts = differentiate(table, bias, tokens.hidden.astype(jnp.float32), sizes, tokens, smoothing)
    of_linear = _Gradients(*parts)
    blocks, tiles = _Blocks(sizes, tokens), _Tiles(sizes, table, bias)

    def add_block(index: Array, carry: tuple[Array, _Gradients]) -> tuple[Array, _Gradients]:
        total, sums = carry
        hidden, weights = blocks.at(index)
        normaliser = tiles.normaliser(hidden, weights)
        added = tiles.add_gradients(sums, hidden, weights, normaliser)
        by_hidden = lax.dynamic_update_slice_in_dim(sums.hidden, added.hidden, index * sizes.block, 0)
        return total + normaliser.weighted_sum(weights), added._replace(hidden=by_hidden)

    start = of_linear._replace(hidden=jnp.zeros(blocks.hidden.shape, jnp.float32))
    total, sums = _repeat(blocks.needed, add_block, (jnp.float32(0), start))
    in_order = of_linear.hidden.at[blocks.order].add(sums.hidden[: len(blocks.order)], unique_indices=True)
    by_hidden = sizes.shards.sum(in_order).astype(tokens.hidden.dtype)
    return total + sizes.shards.sum(linear), sums._replace(hidden=by_hidden)


def _backward(sizes: Blocking, gradients: _Gradients, cotangent: Array) -> Any:
    table, bias, hidden = (x * cotangent.astype(x.dtype) for x in gradients)
    return table, bias, Tokens(hidden, None, None), None  # type: ignore[arg-type]


cross_entropy.defvjp(_forward, _backward)
