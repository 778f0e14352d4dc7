"""One pass through a model, kept in the form that every probe reads."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Float

from gru_research.core.arguments import checked, describe
from gru_research.core.errors import UserError
from gru_research.models.recurrent import Runner
from gru_research.probes.graph import Graph, Operands, Results, graph_of, mark_layer
from gru_research.probes.transition import Transition

_LARGE_INPUT = 100


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["transition", "inputs", "before", "taps", "driven_taps"],
    meta_fields=["reverse"],
)
@dataclasses.dataclass(frozen=True)
class Trajectory:
    """One direction of one layer on a batch. Time runs in the order in which it read its input.

    Attributes:
        inputs: What each step was given. The mask is never None.
        before: The state before each step.
        taps: Each tap's name, in the cell's order, with its flattened values `[T, B, _]`.
        driven_taps: Their values at one step with very large inputs, which show whether a tap is bounded.
    """

    reverse: bool
    transition: Transition
    inputs: Any
    before: Float[Array, "T B N"]
    taps: collections.OrderedDict[str, Array]
    driven_taps: dict[str, Array]

    @property
    def real(self) -> np.ndarray:
        """`[T, B]`: which steps are not padding."""
        return np.asarray(self.inputs[1].mask)[..., 0]

    def without_restarts(self) -> "Trajectory":
        """With the steps masked that forget by command: at a reset, or from an infinite start, as an sLSTM has."""
        projected, controls = self.inputs
        mask = np.asarray(controls.mask) & ~np.isinf(np.asarray(self.before)).any(-1, keepdims=True)
        mask = mask if controls.resets is None else mask & ~np.asarray(controls.resets)
        return dataclasses.replace(self, inputs=(projected, controls._replace(mask=mask, resets=None)))


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["arguments", "trajectories", "results", "from_loss"],
    meta_fields=["graph"],
)
@dataclasses.dataclass(frozen=True)
class Recording:
    """What went on in each call of a recurrent layer, in the order of `graph.calls`.

    Attributes:
        arguments: Those of the graph.
        from_loss: The loss's gradient by each call's results, other than through a later call.
    """

    graph: Graph
    arguments: list[Array]
    trajectories: list[Trajectory]
    results: list[Results]
    from_loss: list[Results]

    @functools.cached_property
    def layers(self) -> dict[str, list[int]]:
        """The numbers of the calls that make up each layer, by name.

        A call that goes on from the final state of another, with the same weights, belongs to the same layer: the
        sequence came in chunks. Any other call of the same name is a layer of its own, with `#2` after its name.
        """
        several = len({call.module for call in self.graph.calls}) > 1
        layers, counts = dict[str, list[int]](), collections.Counter[str]()
        for number, call in enumerate(self.graph.calls):
            if earlier := next((calls for calls in layers.values() if self._continues(calls[-1], number)), None):
                earlier.append(number)
                continue
            name = f"{call.module}/{call.name}" if several else call.name
            counts[name] += 1
            layers[name if counts[name] == 1 else f"{name}#{counts[name]}"] = [number]
        return layers

    def _continues(self, earlier: int, later: int) -> bool:
        if self.graph.calls[earlier] != self.graph.calls[later]:
            return False
        ended = jax.tree.leaves((self.results[earlier].final, self.trajectories[earlier].transition))
        started = jax.tree.leaves((self.trajectories[later].before[0], self.trajectories[later].transition))
        return all(np.array_equal(a, b, equal_nan=True) for a, b in zip(ended, started, strict=True))

    @property
    def top(self) -> str:
        """The name of the last layer that read forward."""
        return max(self.layers, key=lambda name: [(not self.graph.calls[k].reverse, k) for k in self.layers[name]][-1])

    def trajectory(self, layer: str) -> Trajectory:
        """That of a layer, with its chunks joined."""
        first, *later = chunks = [self.trajectories[number] for number in self.layers[layer]]
        if not later:
            return first
        by_step = ({name: getattr(each, name) for name in ("inputs", "before", "taps")} for each in chunks)
        return dataclasses.replace(first, **jax.tree.map(lambda *x: np.concatenate(x), *by_step))


@functools.partial(jax.jit, static_argnames="reverse")
def _unroll(operands: Operands, reverse: bool) -> tuple[Trajectory, Results]:
    transition, inputs, initial = operands
    rows = len(initial)

    def step(state: Array, x: Any) -> tuple[Array, Any]:
        taps, level = collections.OrderedDict[str, Array](), get_opaque_trace_state()

        def observe(name: str, value: Array, is_gate: bool) -> Array:
            if get_opaque_trace_state() != level:  # No value can leave a loop of the cell's own.
                return value
            # A tap may hold one value for all rows, as a learned leak does.
            by_row = value.reshape(rows if value.shape[:1] == (rows,) else 1, -1)
            taps[name] = jnp.broadcast_to(by_row, (rows, by_row.shape[1])).astype(jnp.float32)
            return value

        new = transition(state, x, observe)
        return new, (state, jnp.where(x[1].mask, new[:, : transition.output_size], 0), taps)

    final, (before, outputs, taps) = lax.scan(step, initial, inputs)
    projected, controls = jax.tree.map(lambda x: x[0], inputs)
    rng = np.random.default_rng(0)
    large = [jnp.asarray(_LARGE_INPUT * rng.standard_normal(x.shape, np.float32)) for x in projected]
    _, (_, _, driven) = step(initial, (large, controls))
    return Trajectory(reverse, transition, inputs, before, taps, driven), Results(outputs, final)


@functools.partial(jax.jit, static_argnames="graph")
def _forward(graph: Graph, arguments: list[Array]) -> tuple[Any, list[Trajectory], list[Results], list[Results]]:
    trajectories, results = [], dict[int, Results]()
    for number, call in enumerate(graph.calls):
        trajectory, results[number] = _unroll(graph.operands(number, arguments, results), call.reverse)
        trajectories.append(trajectory)
    # Autodiff would underflow inside a layer, so it is asked only for the gradient that arrives there.
    output, from_loss = jax.value_and_grad(functools.partial(graph.output, arguments), has_aux=True)(results)
    return output, trajectories, list(results.values()), list(from_loss.values())


def record_graph(graph: Graph, arguments: list[Array]) -> tuple[tuple[Array, Any], Recording]:
    """Runs the graph of a function that returns a loss and one more thing. Returns those, and the recording."""
    output, *recorded = _forward(graph, arguments)
    return output, Recording(graph, arguments, *recorded)


@checked
def record(loss: Callable[[Runner], Array], params: Any = None) -> tuple[Array, Recording]:
    """The loss, and what went on in each recurrent layer. It can be compiled.

    Args:
        loss: Computes the loss, passing its argument as `runner` to each `Recurrent` that is to be probed.
        params: Not needed: the weights are those that the layers ran with.
    """

    def traced() -> tuple[Array, None]:
        value = loss(mark_layer)
        if not isinstance(value, Array) or value.ndim or not jnp.issubdtype(value.dtype, jnp.floating):
            raise UserError(f"loss must return one floating-point number as a JAX array, not {describe(value)}.")
        return value, None

    graph, arguments = graph_of(traced)
    if not graph.calls:
        raise UserError("loss never used its argument. Pass it on, as in `lambda runner: stack(x, runner=runner)...`.")
    (value, _), recording = record_graph(graph, arguments)
    return value, recording
