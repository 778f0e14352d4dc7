"""Attention inside the kernel. Blocks trade their units for whole rows, attend, and trade back.

A row's keys and values are read as `[width, POSITIONS]` tiles, one for each chunk of the source.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from gru_research.recurrence.fused.device import ROWS
from gru_research.recurrence.fused.plan import LaunchPlan
from gru_research.recurrence.fused.work import BlockItem
from gru_research.recurrence.kernels.device import Index, Ref, Tile
from gru_research.recurrence.kernels.gradient import Arrays
from gru_research.recurrence.kernels.memory import ABSENT, POSITIONS
from gru_research.recurrence.kernels.program import TileName

_READ = {False: ("score_bias",), True: ("weights", "d_scores_outside", "query", "context")}
# Going forward and going back: what blocks publish, what they get back, and what is written for each position.
ARRAYS = {False: ("query", "context", "scores"), True: ("d_context", "d_query", "d_scores")}


def arguments(plan: LaunchPlan, arrays: Mapping[str, Array]) -> tuple[Arrays, dict[str, ShapeDtypeStruct]]:
    """What attention adds to a launch's inputs and outputs."""
    back, (*rows, scores) = plan.kernel_pass.backward, ARRAYS[plan.kernel_pass.backward]
    inputs = {name: arrays[name] for name in ("keys", "values", "score_vector", *_READ[back]) if name in arrays}
    shapes = dict.fromkeys(rows, plan.size[:4]) | {scores: (*plan.size[:3], arrays["score_bias"].shape[-1])}
    return inputs, {name: ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}


class RowAttention:
    """A block's share of the rows of one work item."""

    def __init__(self, item: BlockItem) -> None:
        self.item, self.device, self.arrays = item, item.device, {**item.inputs, **item.outputs}
        self.shape = (item.plan.size.width, POSITIONS)

    def attend(self, i: Index) -> None:
        """Reads what all blocks have published for step `i`, and writes the results for this block's rows."""
        item, device, peers = self.item, self.device, self.item.plan.grid.peers
        one_row = self._backward if item.plan.kernel_pass.backward else self._forward

        def one_turn(turn: Index, _: None) -> None:
            row = turn * peers + device.peer
            device.when(row < ROWS, lambda: one_row(item.time(i), item.first_row + row))

        device.loop(-(-ROWS // peers), one_turn, None)

    def _at(self, name: str, *index: Index) -> Ref:
        return self.arrays[name].at[self.item.instance, *index]

    def _units(self, name: str, *index: Index) -> Tile:
        """A vector of units, repeated for each position."""
        return self.device.spread(self.device.read(self._at(name, *index)), self.shape)

    def _scorer(self, time: Index, row: Index) -> Callable[..., Tile]:
        program = self.item.plan.kernel_pass.score
        assert program
        fixed = {TileName("query"): self._units("query", time, row)}
        if TileName("score_vector") in program.inputs:
            fixed[TileName("score_vector")] = self._units("score_vector")

        def score(**tiles: Tile) -> Tile:
            (result,) = program.run(
                self.device, self.shape, fixed | {TileName(k): x for k, x in tiles.items()}
            ).values()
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

        peak, mass = (device.full((POSITIONS,), value, jnp.float32) for value in (ABSENT, 0.0))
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
