"""A layer around the kernel: padding, the gradient, and `vmap`."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gru_research.recurrence.fused import attention, kernel
from gru_research.recurrence.fused.device import ROWS, Launcher
from gru_research.recurrence.fused.gradient import Arrays, named, unnamed
from gru_research.recurrence.fused.passes import Pass, Passes, control_type, derive
from gru_research.recurrence.fused.plan import LANE, Limits, Size, Tiling, choose, round_up
from gru_research.recurrence.links import Attended
from gru_research.recurrence.step import Loop, Step, Unrolled


class Target(NamedTuple):
    """A device, and the tilings to use where they fit."""

    launcher: Launcher
    limits: Limits
    forward: Tiling | None = None
    backward: Tiling | None = None


class Padded(NamedTuple):
    """Loops at the kernel's size, stacked. The controls get no gradient."""

    arrays: Arrays
    matrices: list[Array]
    memory: Arrays
    controls: Arrays


def padded_size(loops: Sequence[Loop]) -> Size:
    """The size at which the kernel runs these loops."""
    rows, width = loops[0].shape
    return Size(len(loops), loops[0].projected.shape[0], round_up(rows, ROWS), round_up(width, LANE))


@functools.partial(jax.jit, static_argnames=("step", "reverse", "remat", "target"))
def run(step: Step, loops: Sequence[Loop], reverse: tuple[bool, ...], remat: bool, target: Target) -> list[Unrolled]:
    """Unrolls one or two directions, in one launch going forward and one going back."""
    passes, size, (rows, width) = derive(step, loops[0]), padded_size(loops), loops[0].shape
    layer = functools.partial(_recur, _Layer(passes, size, reverse, target))
    padded = jax.tree.map(lambda *x: jnp.stack(x), *(_pad(loop, size) for loop in loops))
    results = (jax.checkpoint(layer) if remat else layer)(padded)

    def shrink(x: Array) -> Array:
        return x.reshape(*x.shape[:2], -1, size.width)[:, :rows, :, :width].reshape(len(x), rows, -1)

    def unrolled(k: int, loop: Loop) -> Unrolled:
        structure = jax.tree.structure(loop.initial)
        arrays = {name: shrink(x[k]) for name, x in results.items() if name != "scores"}
        outputs, state = unnamed("output", passes.outputs, arrays), unnamed("state", structure, arrays)
        if loop.memory:
            scores = results["scores"][k, :, :rows, None, : loop.memory.mask.shape[1]]
            outputs = Attended(outputs, jax.nn.softmax(scores))
        return Unrolled(outputs, jax.tree.map(lambda x: x[0], state))

    return [unrolled(k, loop) for k, loop in enumerate(loops)]


def _pad(loop: Loop, size: Size) -> Padded:
    """Autodiff undoes this, which drops the padding's gradients."""
    rows, width = loop.shape

    def gates(x: Array, axis: int) -> Array:
        apart = x.reshape(*x.shape[:axis], -1, width, *x.shape[axis + 1 :])
        extra = [(0, size.width - width if k == axis + 1 else 0) for k in range(apart.ndim)]
        return jnp.pad(apart, extra).reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])

    def grow(x: Array, dtype: Any, narrow: bool = False) -> Array:
        # Each row gets its own copy of a vector, so that the kernel sums a vector's gradient only over time.
        x = jnp.broadcast_to(x.astype(dtype), (len(x), rows, x.shape[-1]))
        return jnp.pad(x if narrow else gates(x, 2), [(0, 0), (0, size.rows - rows), (0, 0)])

    tiles = named("vector", (loop.vectors, loop.bias)) | named("state", loop.initial)
    controls = {name: grow(x, control_type(x), x.shape[-1] == 1) for name, x in named("control", loop.controls).items()}
    if (rows, width) != size[2:]:
        controls["valid"] = grow(jnp.ones((1, 1, width)), jnp.bfloat16)
    return Padded(
        {name: grow(x[None], jnp.float32) for name, x in tiles.items()}
        | {"projected": grow(loop.projected, jnp.bfloat16)},
        [gates(gates(matrix, 0), 1) for matrix in jax.tree.leaves(loop.recurrent)],
        attention.padded(loop.memory, size) if loop.memory else {},
        controls,
    )


class _Layer:
    """What is known while tracing."""

    def __init__(self, passes: Passes, size: Size, reverse: tuple[bool, ...], target: Target) -> None:
        self.passes, self.size, self.reverse, self.target = passes, size, reverse, target

    def launch(self, step: Pass, padded: Padded, more: Arrays) -> Arrays:
        tiling = self.target.backward if step.backward else self.target.forward
        reverse = [flag != step.backward for flag in self.reverse]

        @jax.custom_batching.custom_vmap
        def call(arrays: Arrays) -> Arrays:
            size = self.size._replace(copies=len(arrays["projected"]))
            return kernel.launch(self.target.launcher, choose(step, size, self.target.limits, tiling), reverse, arrays)

        # Pallas's own rule would multiply the grid, past what is resident. More copies are only more jobs.
        @call.def_vmap
        def as_more_copies(count: int, batched: Any, arrays: Arrays) -> tuple[Arrays, Any]:
            def fold(x: Array, is_batched: bool) -> Array:
                x = x if is_batched else jnp.broadcast_to(x, (count, *x.shape))
                return x.reshape(-1, *x.shape[2:])

            results = call(jax.tree.map(fold, arrays, batched[0]))
            apart = {name: x.reshape(count, -1, *x.shape[1:]) for name, x in results.items()}
            return apart, dict.fromkeys(results, True)

        if step.backward:
            matrices = named("matrix_d_product", [matrix.swapaxes(1, 2) for matrix in padded.matrices])
        else:
            matrices = named("matrix_operand", padded.matrices)
        return call(padded.arrays | padded.controls | attention.in_chunks(padded.memory) | matrices | more)


def _public(results: Arrays) -> Arrays:
    return {name: x for name, x in results.items() if name.startswith(("output", "state", "scores"))}


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _recur(layer: _Layer, padded: Padded) -> Arrays:
    return _public(layer.launch(layer.passes.inference, padded, {}))


def _forward(layer: _Layer, padded: Padded) -> tuple[Arrays, Any]:
    results = layer.launch(layer.passes.forward, padded, {})
    return _public(results), (padded, {k: x for k, x in results.items() if not k.startswith(("output", "state"))})


def _backward(layer: _Layer, residuals: tuple[Padded, Arrays], cotangents: Arrays) -> tuple[Padded]:
    padded, saved = residuals
    given = {f"d_{name}": x for name, x in cotangents.items()}
    if padded.memory:
        given |= {"weights": jax.nn.softmax(saved["scores"]), "d_scores_outside": cotangents["scores"]}
    results = layer.launch(layer.passes.backward, padded, saved | given)
    results["d_projected"] = results[layer.passes.d_projected]

    # The backward pass publishes the gradient of each exchange, unless a cut keeps all gradient from it.
    d_matrices = [
        jnp.einsum("ctbh,ctbg->chg", saved[f"operand{k}"], results[f"d_product{k}"])
        if f"d_product{k}" in results
        else jnp.zeros_like(matrix)
        for k, matrix in enumerate(padded.matrices)
    ]
    if "d_context" in results:
        d_memory = jax.vmap(attention.gradients)(padded.memory, saved | given | results)
    else:
        d_memory = jax.tree.map(jnp.zeros_like, padded.memory)
    d_arrays = {name: results[f"d_{name}"] for name in padded.arrays}
    return (Padded(d_arrays, d_matrices, d_memory, jax.tree.map(jnp.zeros_like, padded.controls)),)


_recur.defvjp(_forward, _backward)
