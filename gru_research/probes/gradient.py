"""The norm of the loss's gradient by the state, against the lag from the last step."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gru_research.core.errors import UserError
from gru_research.probes.carry import split_paths
from gru_research.probes.curves import Curve, Flow
from gru_research.probes.graph import Graph, Operands, Results
from gru_research.probes.recording import Recording, Trajectory
from gru_research.probes.scaled import Scaled, add, map_scaled, natural_log, norm, scaled, through, unscaled, zeros
from gru_research.probes.transition import limited

# Within this, neither the value nor the slope of a tanh or a sigmoid rounds to its limit. A gradient that is zero even
# when their arguments are held there is zero in exact arithmetic.
_UNSATURATED = 4.0


class _Parts(NamedTuple):
    """A gradient, split as in `Flow`. The two parts can cancel, so the total is kept on its own."""

    total: Any
    carry: Any
    gates: Any


def _zeros_like(gradient: Any) -> Any:
    return map_scaled(lambda x: zeros(x.values.shape), gradient)


@jax.jit
def _entering(gradient: Results) -> _Parts:
    """A gradient that is new to a layer has crossed none of its matrices."""
    return _Parts(gradient, gradient, _zeros_like(gradient))


_from_loss = jax.jit(lambda gradient: _entering(jax.tree.map(scaled, gradient)))
_sum = jax.jit(functools.partial(map_scaled, add))


def _part(stacked: Scaled, k: int) -> Scaled:
    return Scaled(stacked.values[k], stacked.exponent[k])


@functools.partial(jax.jit, static_argnames="by_weights")
def _backward(trajectory: Trajectory, arriving: _Parts, limit: Array, by_weights: bool) -> tuple[Scaled, _Parts]:
    """Takes the gradient by a call's `Results` back through its steps, with the three parts stacked on an axis.

    Returns the norms `[T, 3, B]` of a `Flow`, and the gradient by the call's `Operands`, with None for what has none.
    """
    transition, (_, rows, size) = trajectory.transition, trajectory.before.shape
    # What crosses a matrix joins the total and the gates' part, and leaves the carry's.
    takes_crossed = np.array([True, False, True])[:, None, None]

    def one_step(later: tuple[Scaled, Any], now: Any) -> tuple[Any, Any]:
        (by_state, by_transition), (x, state, by_output) = later, now
        projected, controls = x

        def split(carried: Array, gated: Array, projected: Any) -> Array:
            return split_paths(limited(limit), transition, carried, gated, (projected, controls))

        padding = [(0, 0), (0, 0), (0, size - transition.output_size)]
        entering = jnp.pad(jnp.where(controls.mask[None], by_output.values, 0), padding)
        parts = add(by_state, scaled(entering, by_output.exponent))
        along, across, below = jax.vmap(jax.vjp(split, state, state, projected)[1])(parts.values)
        crossed = scaled(jnp.where(takes_crossed, across[:1], 0), parts.exponent[:1])
        earlier = add(scaled(along, parts.exponent), crossed)

        by_inputs = jax.tree.map(lambda x: Scaled(x[0].reshape(rows, -1), parts.exponent[0]), below)
        if by_weights:
            _, pull_back = jax.vjp(lambda transition: transition(state, x), transition)
            by_transition = jax.tree.map(jnp.add, by_transition, *pull_back(unscaled(_part(parts, 0))))
        norms = norm(Scaled(parts.values[..., transition.intermediate_size :], parts.exponent))
        return (earlier, by_transition), (norms, by_inputs)

    outputs, final = jax.tree.map(lambda *x: jnp.stack(x, axis=-3), *arriving)
    start = final, jax.tree.map(jnp.zeros_like, transition) if by_weights else None
    steps = trajectory.inputs, trajectory.before, outputs
    (by_initial, by_transition), (norms, by_inputs) = lax.scan(one_step, start, steps, reverse=True)

    by_transition = jax.tree.map(lambda x: scaled(x.ravel()), by_transition)
    total, carry = (Operands(by_transition, (by_inputs, None), _part(by_initial, k)) for k in (0, 1))
    gates = Operands(_zeros_like(by_transition), (_zeros_like(by_inputs), None), _part(by_initial, 2))
    return norms, _Parts(total, carry, gates)


@functools.partial(jax.jit, static_argnames=("graph", "number"))
def _to_sources(
    graph: Graph, number: int, arguments: list[Array], results: dict[int, Results], gradient: Operands
) -> dict[int, Results]:
    """Takes the gradient by the operands of one call back to the `results` of those that feed it."""

    def operands(results: dict[int, Results]) -> Operands:
        given = graph.operands(number, arguments, results)
        return map_scaled(lambda like, x: x.reshape(like.values.shape), gradient, _only(given, gradient))

    _, pull_back = jax.vjp(operands, results)
    return through(lambda plain: pull_back(plain)[0], gradient)


def _only(operands: Operands, gradient: Operands) -> Any:
    """Those of the operands that have a gradient."""
    weights = None if gradient.transition is None else operands.transition
    return operands._replace(transition=weights, inputs=(operands.inputs[0], None))  # type: ignore[arg-type]


def _log_norms(recording: Recording, limit: float, first: int) -> dict[int, np.ndarray]:
    """The natural logarithms `[T, 3, B]` of each call's `Flow`, from the last call back to the `first`."""
    graph, found = recording.graph, {}
    arriving = [_from_loss(gradient) for gradient in recording.from_loss]
    previous = {later: earlier for calls in recording.layers.values() for earlier, later in itertools.pairwise(calls)}
    for number in reversed(range(first, len(graph.calls))):
        by_weights = graph.has_generated_weights(number)
        norms, leaving = _backward(recording.trajectories[number], arriving[number], np.float32(limit), by_weights)
        found[number] = natural_log(norms)
        sources = {k: recording.results[k] for k in graph.sources(number)}
        if max(sources, default=-1) < first:
            continue
        send = functools.partial(_to_sources, graph, number, recording.arguments, sources)
        for k, total in send(leaving.total).items():
            # From one chunk of a layer to the one before, each part stays what it was.
            continued = previous.get(number) == k
            parts = _Parts(total, send(leaving.carry)[k], send(leaving.gates)[k]) if continued else _entering(total)
            arriving[k] = _sum(arriving[k], parts)
    return found


def _mean_by_lag(log_norms: np.ndarray, real: np.ndarray) -> np.ndarray:
    """From natural logarithms `[T, 3, B]` to decimal ones `[3, lags]`.

    Only lags that every sequence has are kept, since a changing set of sequences would bend the curve.
    """
    rows = np.flatnonzero(real.any(0))
    lags = real[:, rows].sum(0).min()
    by_lag = np.stack([log_norms[real[:, row], :, row][::-1][:lags] for row in rows])
    with np.errstate(invalid="ignore"):
        return ((np.logaddexp.reduce(by_lag) - np.log(len(rows))) / np.log(10)).T


def _log10_norms(recording: Recording, limit: float, layers: Sequence[str]) -> dict[str, np.ndarray]:
    by_call, found = _log_norms(recording, limit, min(recording.layers[name][0] for name in layers)), {}
    for name in layers:
        calls = recording.layers[name]
        real = np.concatenate([recording.trajectories[k].real for k in calls])
        if not real.any():
            raise UserError(f"There is nothing to probe in {name}: every sequence is empty.")
        found[name] = _mean_by_lag(np.concatenate([by_call[k] for k in calls]), real)
    return found


def gradient_by_lag(recording: Recording, layers: Sequence[str] = ()) -> dict[str, Flow]:
    """The `Flow` of these `layers`, by default all. Lag 0 is the last step that a layer took."""
    layers = layers or list(recording.layers)
    found = _log10_norms(recording, np.inf, layers)
    # No gradient has crossed a gate by lag 0. Any other zero is checked.
    doubtful = any(np.isneginf(x[:, 1:]).any() for x in found.values())
    smooth = _log10_norms(recording, _UNSATURATED, layers) if doubtful else found
    return {name: Flow(*map(Curve, x, np.isneginf(x) & ~np.isneginf(smooth[name]))) for name, x in found.items()}
