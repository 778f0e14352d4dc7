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

from gru_research.recurrence.kernels.program import ATTEND, PRODUCT, Program, TileName, ancestors, schedule
from gru_research.recurrence.kernels.tracing import FlatTrace, exchange, trace
from gru_research.recurrence.links import Links
from gru_research.recurrence.scores import score_terms
from gru_research.recurrence.step import Loop, Step, biased, take_step

Arrays = dict[str, Array]


def named(prefix: str, tree: Any) -> Arrays:
    """The leaves of a tree, by name."""
    return {f"{prefix}{k}": leaf for k, leaf in enumerate(jax.tree.leaves(tree))}


def unnamed(prefix: str, structure: Any, arrays: Mapping[str, Array]) -> Any:
    """The inverse of `named`."""
    return structure.unflatten(arrays[f"{prefix}{k}"] for k in range(structure.num_leaves))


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
            k = sorted(loop.recurrent).index(key)
            return _exchanged(PRODUCT, f"operand{k}", f"d_product{k}", operand, loop.recurrent[key].shape[1], marker)

        def attend(query: Array) -> Array:
            return _exchanged(ATTEND, "query", "d_context", query, units, marker)

        vectors, bias = unnamed("vector", jax.tree.structure((loop.vectors, loop.bias)), varied)
        state = unnamed("state", jax.tree.structure(loop.initial), varied)
        floats = unnamed("control", jax.tree.structure(loop.controls), controls)
        typed = jax.tree.map(lambda x, like: x.astype(like.dtype), floats, loop.controls)
        projected = biased(varied["projected"], bias, units)
        state, outputs = take_step(self.step, Links(multiply, attend, vectors), state, projected, typed)
        self.outputs = jax.tree.structure(outputs)
        return named("state", state) | named("output", outputs)


def trace_both_ways(step: Step, loop: Loop, gates: dict[str, int]) -> tuple[FlatTrace, Any]:
    """The step with its gradient, and the structure of its outputs. `gates` counts those of each input."""
    (rows, units), forward = loop.shape, _NamedStep(step, loop)
    gates = gates | {"marker": 1}
    vectors = [name for name in gates if name.startswith("vector")]

    def arguments(given: Mapping[str, Any]) -> tuple[Arrays, Arrays]:
        controls = {name: given[name] for name in gates if name.startswith("control")}
        varied = {name: given[name] for name in gates if name not in controls}
        return controls, varied

    def both_ways(given: Arrays) -> Arrays:
        controls, varied = arguments(given)
        results, pull_back = jax.vjp(functools.partial(forward, controls), varied)
        (gradients,) = pull_back({name: given[f"d_{name}"] for name in results})
        del gradients["marker"]
        # A vector's gradient is a running sum over time.
        for name in sorted(vectors):
            gradients[name] = given[f"d_{name}"] + gradients[name]
        return results | {f"d_{name}": x for name, x in gradients.items()}

    shapes = {name: jax.ShapeDtypeStruct((rows, count * units), jnp.float32) for name, count in gates.items()}
    results = jax.eval_shape(forward, *arguments(shapes))
    cotangents = {f"d_{name}": x.shape[-1] // units for name, x in results.items()}
    sums = {f"d_{name}": gates[name] for name in vectors}
    return trace(both_ways, gates | cotangents | sums, loop.shape), forward.outputs


def score_programs(additive: bool) -> tuple[Program, Program]:
    """Each unit's `term` of an attention score, and its `d_query`."""

    def both_ways(given: Arrays) -> Arrays:
        vector = given["score_vector"] if additive else None
        term, pull_back = jax.vjp(lambda query: score_terms(given["keys"], query, vector), given["query"])
        return {"term": term, "d_query": pull_back(given["d_term"])[0]}

    gates = dict.fromkeys(("keys", "query", "score_vector", "d_term"), 1)
    inputs, instructions, outputs = trace(both_ways, gates, (1, 1))
    term, d_query = (
        schedule(ancestors(instructions, [outputs[tile]]), inputs, {tile: outputs[tile]})
        for tile in (TileName("term"), TileName("d_query"))
    )
    return term, d_query
