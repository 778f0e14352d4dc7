"""A `lax.scan` that takes the gradients of its weights after the loop.

Autodiff adds `operand.T @ cotangent` into a whole weight matrix at every step. Here the backward loop only keeps
each product's cotangent, and one large product over all steps gives the same sum. Any function of a weight and an
operand can be deferred in this way, attention over an encoder's states included.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax, tree

from gru_research.core.numerics import platform

Operation = Callable[[Any, Array], Any]
Apply = Callable[[str, Array], Any]
ScanBody = Callable[[Apply, Any, Any, tuple[Any, Any]], tuple[Any, Any]]
Sums = Mapping[tuple[str, int], int]

# The steps that one trip of the compiled loop may take. On a GPU each trip costs a launch; on a CPU unrolling gains
# nothing.
UNROLL = {"cpu": (1,), "gpu": (8, 7, 6), "tpu": (4,)}
_FEWEST_STEPS_TO_TRANSPOSE, _FEW_ROWS = 16, range(2, 33)


@jax.custom_jvp
def _marked(value: Array, computed: Array, marker: Array) -> Array:
    """`value`, whose cotangent goes to the other two. They are never read, so they cost nothing."""
    return value


_marked.defjvp(lambda primals, tangents: (primals[0], tangents[1] + tangents[2]))


def _floats(values: Any) -> Any:
    """A tree without the arrays that have no gradient."""
    return tree.map(lambda x: x if jnp.issubdtype(x.dtype, jnp.inexact) else None, values)


def _in_order(numbered: Mapping[int, Array]) -> list[Array]:
    return [numbered[i] for i in range(len(numbered))]


def _replaced(results: dict[str, Any], sums: Sums, by: Callable[[int], Any]) -> dict[str, Any]:
    """`results` with `by(i)` for each that is summed with input i."""
    return results | {
        name: [by(sums[name, k]) if (name, k) in sums else x for k, x in enumerate(results[name])]
        for name, _ in sums
        if name in results
    }


def _scan(body: Callable[[Any, Any], Any], carry: Any, xs: Any, reverse: bool) -> tuple[Any, Any]:
    steps = len(tree.leaves(xs)[0])
    # The step is compiled once for each place in a trip, and again for each step that is left over.
    unroll = min(UNROLL.get(platform(), (1,)), key=lambda trip: trip + steps % trip)
    return lax.scan(body, carry, xs, reverse=reverse, unroll=unroll)


def _recycling_scan(body: Callable[[Any, Any], Any], carry: Any, xs: tuple[Any, Any], reverse: bool) -> tuple[Any, Any]:
    """A scan over pairs that yields pairs, whose first parts are alike. On a CPU the new one overwrites the old.

    There, faulting in the pages of a new array takes longer than the arithmetic that fills it.
    """
    spent, others = xs
    if platform() != "cpu" or not spent:
        return _scan(body, carry, xs, reverse)
    steps = len(tree.leaves(spent)[0])

    def read(arrays: Any, time: Array | int) -> Any:
        return tree.map(lambda x: lax.dynamic_index_in_dim(x, time, keepdims=False), arrays)

    def in_place(loop: tuple[Any, Any, Any], x: tuple[Array, Any]) -> tuple[Any, Any]:
        (carry, arrays, current), (time, other) = loop, x
        carry, (new, y) = body(carry, (current, other))
        arrays = tree.map(lambda array, row: lax.dynamic_update_index_in_dim(array, row, time, 0), arrays, new)
        # Reading ahead leaves an update as its array's only reader. With another, XLA copies the whole array.
        return (carry, arrays, read(arrays, time - 1 if reverse else time + 1)), y

    start = (carry, spent, read(spent, steps - 1 if reverse else 0))
    (carry, recycled, _), ys = _scan(in_place, start, (jnp.arange(steps), others), reverse)
    return carry, (recycled, ys)


def _for_backward_step(weight: Any, operands: Array | None) -> Callable[[], Any]:
    """Gives `weight` inside the backward loop, which multiplies by its transpose.

    On a CPU, and with few rows, that is up to twice as fast if it is stored transposed. With one row it is far slower.
    """
    steps, rows = (0, 0) if operands is None else operands.shape[:2]
    is_matrix = isinstance(weight, Array) and weight.ndim == 2
    if not (platform() == "cpu" and is_matrix and steps >= _FEWEST_STEPS_TO_TRANSPOSE and rows in _FEW_ROWS):
        return lambda: weight
    transposed = lax.optimization_barrier(weight.T)
    return lambda: transposed.T


class _Scan(NamedTuple):
    """The arguments of `deferred_scan` that are known while tracing."""

    step: ScanBody
    operations: Mapping[str, Operation]
    sums: Sums
    reverse: bool
    remat: bool

    def operate(self, operands: Mapping[str, Array], weights: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.operations[name](weights[name], x) for name, x in operands.items()}


class _Residuals(NamedTuple):
    """What the forward pass keeps. All but the first two have a time axis.

    Attributes:
        inputs: As given, but each of the `sums` stands in place of its input.
        carries: The carry before each step.
        operands: Those of each operation.
        results: Those of each operation, less what is in a sum. None are kept under `remat`.
    """

    weights: Any
    constants: Any
    inputs: list[Array]
    controls: Any
    carries: Any
    operands: dict[str, Array]
    results: dict[str, Any]


def _forward(scan: _Scan, weights: Any, constants: Any, carry: Any, xs: Any) -> tuple[Any, _Residuals]:
    inputs, controls = xs
    # An operand that is part of the carry is stored once, and known by its place there.
    places: dict[str, int] = {}

    def body(carry: Any, x: Any) -> tuple[Any, Any]:
        summands, (others, controls) = x
        operands: dict[str, Array | None] = {}
        results: dict[str, Any] = {}

        def apply(name: str, operand: Array) -> Any:
            assert name not in results, f"{name} is applied twice in a step"
            places.update((name, k) for k, leaf in enumerate(tree.leaves(carry)) if leaf is operand)
            operands[name] = None if name in places else operand
            results[name] = scan.operations[name](weights[name], operand)
            return results[name]

        new, y = scan.step(apply, constants, carry, (_in_order(summands | others), controls))
        summed = {i: summands[i] + results[name][k] for (name, k), i in scan.sums.items()}
        kept = {} if scan.remat else _replaced(results, scan.sums, lambda _: None)
        return new, (summed, (y, carry, operands, kept))

    others = dict(enumerate(inputs))
    summands = {i: others.pop(i) for i in scan.sums.values()}
    carry, (summed, stacked) = _recycling_scan(body, carry, (summands, (others, controls)), scan.reverse)
    ys, carries, operands, results = stacked
    operands |= {name: tree.leaves(carries)[k] for name, k in places.items()}
    return (carry, ys), _Residuals(weights, constants, _in_order(summed | others), controls, carries, operands, results)


def _step_again(scan: _Scan, weights: Mapping[str, Any], constants: Any, carry: Any, x: Any, markers: Any) -> Any:
    """The step on its kept results. The gradient by `markers` is that by the result of each operation."""
    inputs, _ = x

    def apply(name: str, operand: Array) -> Any:
        # Without `remat` only its cotangent is used, which takes the gradient on to the operand.
        computed = scan.operations[name](weights[name](), operand)
        kept = {name: computed if scan.remat else markers[name]}
        # The input already holds the sum.
        value = _replaced(kept, scan.sums, lambda i: jnp.zeros_like(inputs[i]))[name]
        return tree.map(_marked, value, computed, markers[name])

    return scan.step(apply, constants, carry, x)


def _backward(scan: _Scan, saved: _Residuals, cotangent: Any) -> tuple[Any, ...]:
    d_last_carry, d_ys = cotangent
    operands = {} if scan.remat else saved.operands
    weights = {name: _for_backward_step(x, operands.get(name)) for name, x in saved.weights.items()}

    def body(totals: tuple[Any, Any], x: Any) -> tuple[Any, Any]:
        d_constants, d_carry = totals
        (inputs, results), (controls, carry, d_y) = x
        markers = results
        if scan.remat:
            # This gives each marker its type, sharding included, and is never computed.
            markers = scan.operate(tree.map(lambda x: x[0], saved.operands), saved.weights)
        markers = _replaced(markers, scan.sums, inputs.__getitem__)

        step = functools.partial(_step_again, scan, weights)
        _, pull_back = jax.vjp(step, saved.constants, carry, (inputs, controls), markers)
        d_step_constants, d_carry, (d_inputs, d_controls), d_results = _floats(pull_back((d_carry, d_y)))
        d_constants = tree.map(jnp.add, d_constants, d_step_constants)

        # The gradient by a summed result is that by its input. That by a kept one takes the result's place in memory.
        d_results = _replaced(d_results, scan.sums, lambda _: None)
        d_kept = {name: d_results.pop(name) for name in results}
        return (d_constants, d_carry), ((d_inputs, d_kept), (d_controls, d_results))

    start = tree.map(jnp.zeros_like, _floats(saved.constants)), d_last_carry
    recycled, others = (saved.inputs, saved.results), (saved.controls, saved.carries, d_ys)
    (d_constants, d_carry), stacked = _recycling_scan(body, start, (recycled, others), not scan.reverse)
    (d_inputs, d_kept), (d_controls, d_not_kept) = stacked

    d_results = _replaced(d_kept | d_not_kept, scan.sums, d_inputs.__getitem__)
    _, pull_back = jax.vjp(functools.partial(scan.operate, saved.operands), saved.weights)
    (d_weights,) = pull_back(d_results)
    return d_weights, d_constants, d_carry, (d_inputs, d_controls)


def deferred_scan(
    step: ScanBody,
    operations: Mapping[str, Operation],
    weights: Mapping[str, Any],
    constants: Any,
    carry: Any,
    xs: tuple[Any, Any],
    *,
    sums: Sums,
    reverse: bool = False,
    remat: bool = False,
) -> tuple[Any, Any]:
    """Scans `step(apply, constants, carry, x) -> (carry, y)` over `xs`.

    Args:
        step: Calls `apply(name, operand)`, at most once a name, for `operations[name](weights[name], operand)`.
            It must take every traced value as an argument.
        operations: The functions whose results are kept, and whose weight gradients are deferred. They also take
            the operands of all steps, stacked on a leading axis.
        weights: The weights of each operation.
        constants: Small values that every step uses. Their gradients are summed inside the loop.
        carry: The initial carry.
        xs: A list of inputs, which are floats, and controls. All have a leading time axis.
        sums: `{(name, k): i}` where the step uses the kth result of an operation and input i only through their sum.
            That sum is then kept in place of both.
        reverse: Whether to run from the last step to the first.
        remat: Whether the backward pass computes the operations again. Gates are always computed again.
    """
    scan = _Scan(step, operations, sums, reverse, remat)

    @jax.custom_vjp
    def run(*arguments: Any) -> tuple[Any, Any]:
        # With no gradient to come, no sum is worth keeping.
        return _forward(scan._replace(sums={}), *arguments)[0]

    run.defvjp(functools.partial(_forward, scan), functools.partial(_backward, scan))
    return run(dict(weights), constants, carry, xs)
