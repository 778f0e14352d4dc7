"""A `lax.scan` that takes the gradients of its weights after the loop.

Autodiff adds `operand.T @ cotangent` into a whole weight matrix at every step. Here the backward loop only keeps
each product's cotangent, and one large product over all steps gives the same sum. Any function of a weight and an
operand can be deferred in this way, attention over an encoder's states included.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

Operation = Callable[[Any, Array], Array]
Apply = Callable[[str, Array], Array]
Step = Callable[[Apply, Any, Any, Any], tuple[Any, Any]]

# Steps in one trip of the compiled loop. On a GPU each trip costs a launch; on a CPU unrolling gains nothing.
UNROLL = {"cpu": 1, "gpu": 8, "tpu": 4}


def kept(x: Array) -> Array:
    """Marks a value inside a step as worth keeping for the backward pass, as the results of operations are."""
    return checkpoint_name(x, "product")


@jax.custom_jvp
def _marked(value: Array, marker: Array) -> Array:
    """`value`, whose cotangent also goes to `marker`. The marker is never read, so it costs nothing going forward."""
    return value


_marked.defjvp(lambda primals, tangents: (primals[0], tangents[0] + tangents[1]))


def deferred_scan(
    step: Step,
    operations: Mapping[str, Operation],
    weights: Mapping[str, Any],
    constants: Any,
    carry: Any,
    xs: Any,
    *,
    reverse: bool = False,
    remat: bool = False,
) -> tuple[Any, Any]:
    """Scans `step(apply, constants, carry, x) -> (carry, y)` over `xs`.

    Args:
        step: Calls `apply(name, operand)`, at most once a name, for `operations[name](weights[name], operand)`.
            It must take every traced value as an argument.
        operations: The functions whose weight gradients are deferred. They also take the operands of all steps,
            stacked on a leading axis.
        weights: The weights of each operation.
        constants: Small values that every step uses. Their gradients are summed inside the loop.
        carry: The initial carry.
        xs: Arrays with a leading time axis.
        reverse: Whether to run from the last step to the first.
        remat: Whether the backward pass computes the operations again. Gates are always computed again.
    """
    scan = functools.partial(lax.scan, reverse=reverse, unroll=UNROLL.get(jax.default_backend(), 1))
    policy = jax.checkpoint_policies.save_only_these_names(*(() if remat else ("product",)))

    def recorded(weights: Any, constants: Any, carry: Any, x: Any, markers: Any) -> tuple[Any, Any]:
        operands, products = {}, {}

        def apply(name: str, operand: Array) -> Array:
            assert name not in operands, f"{name} is applied twice in a step"
            operands[name] = operand
            products[name] = product = kept(operations[name](weights[name], operand))
            return product if markers is None else _marked(product, markers[name])

        carry, y = step(apply, constants, carry, x)
        return carry, (y, operands, products if markers is None else None)

    @jax.custom_vjp
    def run(weights: Any, constants: Any, carry: Any, xs: Any) -> tuple[Any, Any]:
        return scan(functools.partial(step, lambda name, x: operations[name](weights[name], x), constants), carry, xs)

    def forward(weights: Any, constants: Any, carry: Any, xs: Any) -> tuple[Any, Any]:
        steps = len(jax.tree.leaves(xs)[0])
        # This step is never computed. It gives each marker its product's type, sharding included.
        products = recorded(weights, constants, carry, jax.tree.map(lambda a: a[0], xs), None)[1][2]
        markers = jax.tree.map(lambda a: lax.broadcast(jnp.zeros_like(a), (steps,)), products)

        def marked_scan(constants: Any, carry: Any, xs: Any, markers: Any) -> tuple[Any, Any]:
            body = jax.checkpoint(lambda c, x: recorded(weights, constants, c, *x), prevent_cse=False, policy=policy)
            carry, (ys, operands, _) = scan(body, carry, (xs, markers))
            return (carry, ys), operands

        result, pull_back, operands = jax.vjp(marked_scan, constants, carry, xs, markers, has_aux=True)
        return result, (pull_back, weights, operands)

    def backward(saved: Any, cotangent: Any) -> tuple[Any, ...]:
        pull_back, weights, operands = saved
        *others, d_products = pull_back(cotangent)

        def all_steps(weights: Any) -> dict[str, Array]:
            return {name: operations[name](weights[name], x) for name, x in operands.items()}

        return (*jax.vjp(all_steps, weights)[1](d_products), *others)

    run.defvjp(forward, backward)
    return run(dict(weights), constants, carry, xs)
