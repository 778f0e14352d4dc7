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

from gru_research.recurrence.fused.program import ATTEND, PRODUCT, Program, Slot, ancestors, schedule
from gru_research.recurrence.fused.tracing import Trace, exchange, trace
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


def trace_both_ways(step: Step, loop: Loop, gates: dict[str, int]) -> tuple[Trace, Any]:
    """The step with its gradient, and the structure of its outputs."""
    (rows, units), keys, structures = loop.shape, sorted(loop.recurrent), []

    def forward(controls: Arrays, varied: Arrays) -> Arrays:
        def exchanged(kind: str, array: str, d_array: str, operand: Array, width: int) -> Array:
            # The marker makes JAX ask for this gradient even where a cut keeps it from the operand.
            there: Any = jax.custom_vjp(lambda x, marker: exchange(kind, array, x, width))
            there.defvjp(
                lambda x, marker: (exchange(kind, array, x, width), None),
                lambda _, d: (exchange(kind, d_array, d, operand.shape[-1]), None),
            )
            return there(operand.astype(jnp.float32), varied["marker"])

        def multiply(key: Any, operand: Array) -> Array:
            k = keys.index(key)
            return exchanged(PRODUCT, f"operand{k}", f"d_product{k}", operand, loop.recurrent[key].shape[1])

        def tree(prefix: str, like: Any, arrays: Arrays) -> Any:
            return unnamed(prefix, jax.tree.structure(like), arrays)

        vectors, bias = tree("vector", (loop.vectors, loop.bias), varied)
        links = Links(multiply, lambda x: exchanged(ATTEND, "query", "d_context", x, units), vectors)
        floats = tree("control", loop.controls, controls)
        typed = jax.tree.map(lambda x, like: x.astype(like.dtype), floats, loop.controls)
        projected = biased(varied["projected"], bias, units)
        state, outputs = take_step(step, links, tree("state", loop.initial, varied), projected, typed)
        structures.append(jax.tree.structure(outputs))
        return named("state", state) | named("output", outputs)

    def arguments(given: Mapping[str, Any]) -> tuple[Arrays, Arrays]:
        controls = {name: x for name, x in given.items() if name.startswith("control")}
        return controls, {name: given[name] for name in gates if name not in controls}

    def both_ways(given: Arrays) -> Arrays:
        controls, varied = arguments(given)
        results, pull_back = jax.vjp(functools.partial(forward, controls), varied)
        (d,) = pull_back({name: given[f"d_{name}"] for name in results})
        # A vector's gradient is a running sum over time.
        d |= {name: given[f"d_{name}"] + d[name] for name in d if name.startswith("vector")}
        return results | {f"d_{name}": x for name, x in d.items() if name != "marker"}

    gates = gates | {"marker": 1}
    shapes = {name: jax.ShapeDtypeStruct((rows, count * units), jnp.float32) for name, count in gates.items()}
    cotangents = jax.eval_shape(forward, *arguments(shapes))
    cotangents |= {name: x for name, x in shapes.items() if name.startswith("vector")}
    more = {f"d_{name}": x.shape[-1] // units for name, x in cotangents.items()}
    return trace(both_ways, gates | more, loop.shape), structures[0]


def score_programs(additive: bool) -> tuple[Program, Program]:
    """Each unit's `term` of an attention score, and its `d_query`."""

    def both_ways(given: Arrays) -> Arrays:
        vector = given["score_vector"] if additive else None
        term, pull_back = jax.vjp(lambda query: score_terms(given["keys"], query, vector), given["query"])
        return {"term": term, "d_query": pull_back(given["d_term"])[0]}

    gates = dict.fromkeys(("keys", "query", "score_vector", "d_term"), 1)
    inputs, operations, outputs = trace(both_ways, gates, (1, 1))
    term, d_query = (
        schedule(ancestors(operations, [outputs[slot]]), inputs, {slot: outputs[slot]})
        for slot in (Slot("term"), Slot("d_query"))
    )
    return term, d_query
