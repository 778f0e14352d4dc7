"""Attention inside the kernel. Blocks trade their units for whole rows, attend, and trade back.

A row's keys and values are read as `[width, POSITIONS]` tiles, one for each chunk of the source.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from gru_research.recurrence.fused.device import POSITIONS, ROWS, Index, Ref, Tile
from gru_research.recurrence.fused.gradient import Arrays
from gru_research.recurrence.fused.job import Job
from gru_research.recurrence.fused.plan import Plan, Size, round_up
from gru_research.recurrence.fused.program import Slot
from gru_research.recurrence.links import MASKED, Memory, mix
from gru_research.recurrence.scores import additive_scores

# The score of a position that only fills the last chunk.
_ABSENT = -1e30
_READ = {False: ("score_bias",), True: ("weights", "d_scores_outside", "query", "context")}
# Going forward and going back: what blocks publish, what they get back, and what is written for each position.
ARRAYS = {False: ("query", "context", "scores"), True: ("d_context", "d_query", "d_scores")}


def padded(memory: Memory, size: Size) -> Arrays:
    """A memory at the kernel's size."""
    (rows, length), units = memory.mask.shape, memory.keys.shape[-1]
    extra = [(0, size.rows - rows), (0, round_up(length, POSITIONS) - length), (0, size.width - units)]
    bias = jnp.pad(jnp.where(memory.mask, 0, jnp.float32(MASKED)), extra[:2], constant_values=_ABSENT)
    arrays = {"keys": jnp.pad(memory.keys, extra), "values": jnp.pad(memory.values, extra), "score_bias": bias}
    return arrays | ({} if memory.vector is None else {"score_vector": jnp.pad(memory.vector[0], extra[2])})


def in_chunks(memory: Arrays) -> Arrays:
    """`[copies, ...]` results of `padded`, as the kernel reads them."""
    return memory | {
        name: x.reshape(*x.shape[:2], -1, POSITIONS, x.shape[-1]).swapaxes(-1, -2)
        for name, x in memory.items()
        if name in ("keys", "values")
    }


def arguments(plan: Plan, arrays: Mapping[str, Array]) -> tuple[Arrays, dict[str, ShapeDtypeStruct]]:
    """What attention adds to a launch's inputs and outputs."""
    back, (*rows, scores) = plan.step.backward, ARRAYS[plan.step.backward]
    inputs = {name: arrays[name] for name in ("keys", "values", "score_vector", *_READ[back]) if name in arrays}
    shapes = dict.fromkeys(rows, tuple(plan.size)) | {scores: (*plan.size[:3], arrays["score_bias"].shape[-1])}
    return inputs, {name: ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}


def gradients(memory: Arrays, arrays: Arrays) -> Arrays:
    """The gradient of one copy's `padded` memory, from the arrays of both passes."""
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


class Attention:
    """A block's share of the rows of one job."""

    def __init__(self, job: Job, inputs: Mapping[str, Ref], outputs: Mapping[str, Ref]) -> None:
        self.job, self.device, self.arrays = job, job.device, {**inputs, **outputs}
        self.shape = (job.plan.size.width, POSITIONS)

    def attend(self, i: Index) -> None:
        """Reads what all blocks have published for step `i`, and writes the results for this block's rows."""
        job, device, peers = self.job, self.device, self.job.plan.grid.peers
        one_row = self._backward if job.plan.step.backward else self._forward

        def one_turn(turn: Index, _: None) -> None:
            row = turn * peers + device.peer
            device.when(row < ROWS, lambda: one_row(job.time(i), job.first_row + row))

        device.loop(-(-ROWS // peers), one_turn, None)

    def _at(self, name: str, *index: Index) -> Ref:
        return self.arrays[name].at[self.job.copy, *index]

    def _units(self, name: str, *index: Index) -> Tile:
        """A vector of units, repeated for each position."""
        return self.device.spread(self.device.read(self._at(name, *index)), self.shape)

    def _scorer(self, time: Index, row: Index) -> Callable[..., Tile]:
        program = self.job.plan.step.score
        assert program
        fixed = {Slot("query"): self._units("query", time, row)}
        if Slot("score_vector") in program.inputs:
            fixed[Slot("score_vector")] = self._units("score_vector")

        def score(**tiles: Tile) -> Tile:
            (result,) = program.run(self.device, self.shape, fixed | {Slot(k): x for k, x in tiles.items()}).values()
            return result

        return score

    def _over_chunks(self, row: Index, vectors: list[Ref], result: Ref, body: Callable[..., Any], carry: Any) -> Any:
        """`result, carry = body(carry, keys, values, *vectors)` for each chunk, read one chunk ahead."""
        device, chunks = self.device, self.arrays["keys"].shape[2]

        def positions(ref: Ref, k: Index) -> Ref:
            return ref.at[device.span(k * POSITIONS, POSITIONS)]

        def read(k: Index) -> list[Tile]:
            refs = [self._at("keys", row, k), self._at("values", row, k), *(positions(ref, k) for ref in vectors)]
            return [device.read(ref) for ref in refs]

        def one_chunk(k: Index, loop: tuple[Any, list[Tile]]) -> tuple[Any, list[Tile]]:
            following = read(device.lax.min(k + 1, chunks - 1))
            written, carry = body(loop[0], *(tile.astype(jnp.float32) for tile in loop[1]))
            device.write(positions(result, k), written)
            return carry, following

        return device.loop(chunks, one_chunk, (carry, read(0)))[0]

    def _forward(self, time: Index, row: Index) -> None:
        device, exp, score = self.device, self.device.lax.exp, self._scorer(time, row)

        # Each column of the tile keeps a running softmax of its own, so that columns meet only at the end.
        def body(carry: tuple[Tile, Tile, Tile], keys: Tile, values: Tile, bias: Tile) -> Any:
            (peak, mass, total), scores = carry, score(keys=keys).sum(0) + bias
            higher = device.lax.max(peak, scores)
            decay, share = exp(peak - higher), exp(scores - higher)
            total = total * device.spread(decay, self.shape) + values * device.spread(share, self.shape)
            return scores, (higher, mass * decay + share, total)

        peak, mass = (device.full((POSITIONS,), value, jnp.float32) for value in (_ABSENT, 0.0))
        start = (peak, mass, device.full(self.shape, 0.0, jnp.float32))
        bias, scores = self._at("score_bias", row), self._at("scores", time, row)
        peak, mass, total = self._over_chunks(row, [bias], scores, body, start)
        scale = exp(peak - peak.max())
        scale = scale / (mass * scale).sum()
        device.write(self._at("context", time, row), (total * device.spread(scale, self.shape)).sum(1))

    def _backward(self, time: Index, row: Index) -> None:
        device, slope = self.device, self._scorer(time, row)
        context, d_context = (self._units(name, time, row) for name in ("context", "d_context"))

        def body(total: Tile, keys: Tile, values: Tile, weights: Tile, outside: Tile) -> Any:
            d_scores = weights * ((values - context) * d_context).sum(0) + outside
            return d_scores, total + slope(keys=keys, d_term=device.spread(d_scores, self.shape))

        *vectors, d_scores = (self._at(name, time, row) for name in ("weights", "d_scores_outside", "d_scores"))
        total = self._over_chunks(row, vectors, d_scores, body, device.full(self.shape, 0.0, jnp.float32))
        device.write(self._at("d_query", time, row), total.sum(1))
