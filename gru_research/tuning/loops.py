"""Random loops in bfloat16, and their results and gradients under any backend. `tune` and tests check with these."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from gru_research.cells.definition import Cell
from gru_research.cells.parameters import init_cell
from gru_research.core.noise import Dropout
from gru_research.models.config import AttentionScore, ModelConfig, Place
from gru_research.models.decoder import Decoder
from gru_research.recurrence import reference
from gru_research.recurrence.ops import Memory
from gru_research.recurrence.preparation import loop_weights, start_states
from gru_research.recurrence.step import Controls, Loop, Step, Unrolled

Unroll = Callable[[list[Loop]], list[Unrolled]]


def _normal(random: np.random.Generator, shape: tuple[int, ...], scale: float, dtype: Any) -> Any:
    return (scale * random.standard_normal(shape, np.float32)).astype(dtype)


def make_loop(
    cell: Cell, steps: int = 3, rows: int = 5, width: int = 24, controls: Sequence[str] = (), seed: int = 0
) -> Loop:
    """A layer's loop, with nothing at zero. The controls "scale_once" and "hold_once" are alike at every step."""
    random, layout = np.random.default_rng(seed), cell.sized(width, width).layout

    def chance(share: float, *shape: int) -> np.ndarray:
        return random.random(shape) < share

    makers: dict[str, Callable[[], Any]] = {
        "mask": lambda: chance(0.7, steps, rows, 1),
        "resets": lambda: chance(0.3, steps, rows, 1),
        "scale": lambda: chance(0.8, steps, rows, layout.widest_operand) * np.float32(1.25),
        "scale_once": lambda: chance(0.8, 1, rows, layout.widest_operand) * np.float32(1.25),
        "hold": lambda: tuple(chance(0.3, steps, rows, math.prod(shape)).astype(np.float32) for shape in layout.shapes),
        "hold_once": lambda: (np.full((1, 1, 1), 0.3, np.float32),) * len(cell.state),
    }

    def weights() -> Any:
        params = init_cell(cell, jax.random.key(0), width, width)
        return loop_weights(layout, params, jnp.bfloat16)

    projected = jax.ShapeDtypeStruct((steps, rows, sum(layout.input_widths)), jnp.bfloat16)
    initial = jax.eval_shape(lambda: start_states(layout, rows))
    bias = jax.ShapeDtypeStruct((1, projected.shape[-1]), jnp.float32)
    like: Any = (projected, *jax.eval_shape(weights), initial, Controls(), None, bias)
    chosen = Controls(**{name.removesuffix("_once"): makers[name]() for name in controls})
    return randomised(Loop(*like), seed)._replace(controls=chosen)


def sized(step: Step, loops: Sequence[Loop]) -> Step:
    """`step` at the width of loops from `make_loop`."""
    width = max(x.shape[-1] for x in jax.tree.leaves(loops[0].initial))
    return step.sized(width, width) if isinstance(step, Cell) else step


def make_decoder(
    cell: Cell,
    place: Place,
    score: AttentionScore,
    steps: int = 3,
    rows: int = 5,
    width: int = 24,
    length: int = 11,
    layers: int = 1,
    dropout: float = 0.2,
) -> tuple[Step, Loop]:
    """A decoder's step, and a loop with the model's shapes on sources of ragged lengths."""
    config = ModelConfig(hidden_size=width, embedding_size=8, attention=place, attention_score=score, layers=layers)
    noise = Dropout(1, vertical=dropout, horizontal=dropout, output=dropout)
    made = []

    def build() -> Loop:
        decoder = Decoder(config, cell, 8, width, jnp.bfloat16, nnx.Rngs(0))
        made.append(decoder.recurrence)
        invariants = decoder.invariants(jnp.zeros((rows, length, 8)), jnp.ones((rows, length), bool))
        carry = decoder.start(jnp.zeros((rows, 8)))
        return decoder.loop(invariants, carry, jnp.zeros((steps, rows, 8)), noise)

    like = jax.eval_shape(build)
    return made[0], randomised(like)


def randomised(like: Loop, seed: int = 0) -> Loop:
    """A loop with the shapes of `like`, and values of the sizes that training meets."""
    random = np.random.default_rng(seed)

    def normal(tree: Any, scale: float) -> Any:
        return jax.tree.map(lambda x: _normal(random, x.shape, scale, x.dtype), tree)

    def flags(tree: Any, share: float) -> Any:
        return jax.tree.map(lambda x: (random.random(x.shape) < share).astype(x.dtype), tree)

    controls, memory, small = flags(like.controls, 0.8), like.memory, like.shape[1] ** -0.5
    if isinstance(controls, Controls):
        controls = controls._replace(resets=flags(controls.resets, 0.1), hold=flags(controls.hold, 0.2))
    if memory:
        rows, length = memory.mask.shape
        mask: Any = np.arange(length)[None] < random.integers(1, length + 1, (rows, 1))
        keys = normal(memory.keys, small if memory.vector is None else 1)
        memory = Memory(keys, normal(memory.values, 1), mask, normal(memory.vector, 2 * small))
    return like._replace(
        projected=normal(like.projected, 1),
        recurrent={key: normal(matrix, matrix.shape[-2] ** -0.5) for key, matrix in like.recurrent.items()},
        vectors=normal(like.vectors, 0.5),
        # Positive, since a state may be a normaliser.
        initial=jax.tree.map(lambda x: random.uniform(0.2, 0.8, x.shape).astype(x.dtype), like.initial),
        controls=controls,
        memory=memory,
        bias=normal(like.bias, 0.5),
    )


def in_float32(step: Step, reverse: Sequence[bool] = (False,)) -> Unroll:
    """The reference scan in true float32, with its results in the types that a backend gives."""

    def run(loops: list[Loop]) -> list[Unrolled]:
        return [reference.run(sized(step, loops), loop, back, False) for loop, back in zip(loops, reverse, strict=True)]

    def widened(loops: list[Loop]) -> list[Unrolled]:
        with jax.default_matmul_precision("highest"):
            results = run(jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x, loops))
        return jax.tree.map(lambda x, like: x.astype(like.dtype), results, jax.eval_shape(run, loops))

    return widened


def with_masks(loop: Loop, other: Any) -> Loop:
    """`loop` with the parts that get no gradient taken from `other`, or left out."""
    memory = loop.memory and loop.memory._replace(mask=other and other.memory.mask)
    return loop._replace(controls=other and other.controls, memory=memory)


def with_gradients(run: Unroll) -> Callable[..., Any]:
    """A function of loops that gives `run`'s results, and the gradient under a cotangent: by default a random one."""

    def both(loops: list[Loop], cotangent: Any = None) -> Any:
        def of_weights(weights: list[Loop]) -> list[Unrolled]:
            return run([with_masks(loop, given) for loop, given in zip(weights, loops, strict=True)])

        results, pull_back = jax.vjp(of_weights, [with_masks(loop, None) for loop in loops])
        return results, pull_back(random_like(results) if cotangent is None else cotangent)

    return both


def random_like(tree: Any) -> Any:
    """Normal values in the shapes and types of `tree`."""
    random = np.random.default_rng(1)
    return jax.tree.map(lambda x: _normal(random, x.shape, 1, x.dtype), tree)


def worst_error(got: Any, want: Any) -> float:
    """The largest relative error, in norm, among the arrays of two trees. It is NaN if any is."""
    pairs = ([np.asarray(x, np.float32) for x in pair] for pair in zip(*map(jax.tree.leaves, (got, want)), strict=True))
    return float(np.max([np.linalg.norm(a - b) / (np.linalg.norm(b) + 1e-30) for a, b in pairs]))
