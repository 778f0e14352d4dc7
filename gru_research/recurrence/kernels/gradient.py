"""Traces a step together with its `jax.vjp`.

Arrays go by name: `projected`, and `state{k}`, `vector{k}`, `control{k}` and `output{k}` for the leaves of a loop's
trees. Matrix k multiplies `operand{k}`, attention takes a `query`, and a gradient's name starts with `d_`.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gru_research.recurrence.kernels.program import ATTEND, PRODUCT, Program, TileName, ancestors, in_stages
from gru_research.recurrence.kernels.tracing import FlatTrace, exchange, trace_flat
from gru_research.recurrence.ops import Ops
from gru_research.recurrence.scores import score_terms
from gru_research.recurrence.step import Loop, Step, biased, take_step

Arrays = dict[str, Array]


def named(prefix: str, tree: Any) -> Arrays:
    """The leaves of a tree, by name."""
    return {f"{prefix}{k}": leaf for k, leaf in enumerate(jax.tree.leaves(tree))}


def unnamed(prefix: str, structure: Any, arrays: Mapping[str, Array]) -> Any:
    """The inverse of `named`."""
    return structure.unflatten(arrays[f"{prefix}{k}"] for k in range(structure.num_leaves))


def product_widths(matrix: Array) -> tuple[int, int]:
    """The width of the operand and of the result, for one of `Loop.recurrent`."""
    gates, heads, inputs, outputs = matrix.shape if matrix.ndim == 4 else (1, 1, *matrix.shape)
    return heads * inputs, gates * heads * outputs


def _exchanged(kind: str, array: str, d_array: str, operand: Array, width: int, marker: Array) -> Array:
    """An exchange of `array`, whose gradient is an exchange of `d_array`.

    The marker makes JAX ask for this gradient even where a cut keeps it from the operand.
    """
    there: Any = jax.custom_vjp(lambda x, marker: exchange(kind, array, x, width))
    there.defvjp(
        lambda x, marker: (exchange(kind, array, x, width), None),
        lambda _, d: (exchange(kind, d_array, d, operand.shape[-1]), None),
    )
    return there(operand.astype(jnp.float32), marker)


class _NamedStep:
    """A step as a function of float32 arrays that go by name. Once traced, it knows the structure of its `outputs`."""

    def __init__(self, step: Step, loop: Loop) -> None:
        self.step, self.loop = step, loop
        self.outputs: Any = None

    def __call__(self, controls: Arrays, varied: Arrays) -> Arrays:
        """The new states and the outputs. Only `varied` gets a gradient."""
        loop, units, marker = self.loop, self.loop.shape[1], varied["marker"]

        def multiply(key: Any, operand: Array) -> Array:
            k, width = sorted(loop.recurrent).index(key), product_widths(loop.recurrent[key])[1]
            return _exchanged(PRODUCT, f"operand{k}", f"d_product{k}", operand, width, marker)

        def attend(query: Array) -> Array:
            return _exchanged(ATTEND, "query", "d_context", query, units, marker)

        vectors, bias = unnamed("vector", jax.tree.structure((loop.vectors, loop.bias)), varied)
        state = unnamed("state", jax.tree.structure(loop.initial), varied)
        floats = unnamed("control", jax.tree.structure(loop.controls), controls)
        typed = jax.tree.map(lambda x, like: x.astype(like.dtype), floats, loop.controls)
        projected = biased(varied["projected"], bias, units)
        state, outputs = take_step(self.step, Ops(multiply, attend, vectors), state, projected, typed)
        self.outputs = jax.tree.structure(outputs)
        return named("state", state) | named("output", outputs)


def trace_both_ways(step: Step, loop: Loop) -> tuple[FlatTrace, Any]:
    """The step with its gradient, and the structure of its outputs."""
    (rows, units), forward = loop.shape, _NamedStep(step, loop)

    def by_row(tree: Any) -> Any:
        return jax.tree.map(lambda x: _float32((rows, x.shape[-1])), tree)

    # The cell sees its learned arrays in their own shapes. The bias, which it never sees, has a copy for each row.
    learned = jax.tree.map(lambda x: _float32(x.shape), loop.vectors)
    vectors = named("vector", (learned, by_row(loop.bias)))
    controls = named("control", by_row(loop.controls))
    varied = vectors | named("state", by_row(loop.initial))
    varied |= {"projected": by_row(loop.projected), "marker": _float32((rows, units))}

    def both_ways(given: Arrays) -> Arrays:
        at_this_step = functools.partial(forward, {name: given[name] for name in controls})
        results, pull_back = jax.vjp(at_this_step, {name: given[name] for name in varied})
        (gradients,) = pull_back({name: given[f"d_{name}"] for name in results})
        del gradients["marker"]
        # A vector's gradient is a running sum over time.
        for name in sorted(vectors):
            gradients[name] = given[f"d_{name}"] + gradients[name]
        return results | {f"d_{name}": x for name, x in gradients.items()}

    results = jax.eval_shape(forward, controls, varied)
    cotangents = {f"d_{name}": _float32(x.shape) for name, x in (results | vectors).items()}
    sums = [f"d_{name}" for name in named("vector", learned)]
    return trace_flat(both_ways, controls | varied | cotangents, loop.shape, sums), forward.outputs


def _float32(shape: tuple[int, ...]) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def score_programs(additive: bool) -> tuple[Program, Program]:
    """Each unit's `term` of an attention score, and its `d_query`."""

    def both_ways(given: Arrays) -> Arrays:
        vector = given["score_vector"] if additive else None
        term, pull_back = jax.vjp(lambda query: score_terms(given["keys"], query, vector), given["query"])
        return {"term": term, "d_query": pull_back(given["d_term"])[0]}

    shapes = dict.fromkeys(("keys", "query", "score_vector", "d_term"), _float32((1, 1)))
    inputs, instructions, outputs = trace_flat(both_ways, shapes, (1, 1))
    term, d_query = (
        in_stages(ancestors(instructions, [outputs[tile]]), inputs, {tile: outputs[tile]})
        for tile in (TileName("term"), TileName("d_query"))
    )
    return term, d_query
