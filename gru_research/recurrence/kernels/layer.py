"""A layer around a kernel: padding, the gradient, and `vmap`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gru_research.recurrence.kernels import memory
from gru_research.recurrence.kernels.gradient import Arrays, named, unnamed
from gru_research.recurrence.kernels.passes import KernelPass, Passes, control_type, derive
from gru_research.recurrence.kernels.work import PaddedSize
from gru_research.recurrence.ops import Attended
from gru_research.recurrence.step import Loop, Step, Unrolled


class Kernel(Protocol):
    """A way to run a pass on a device."""

    def __hash__(self) -> int: ...

    def padded_size(self, loops: Sequence[Loop]) -> PaddedSize:
        """The size at which it runs these loops."""

    def launch(
        self, kernel_pass: KernelPass, size: PaddedSize, reverse: Sequence[bool], arrays: Mapping[str, Array]
    ) -> Arrays:
        """Runs a pass over a whole sequence.

        Args:
            kernel_pass: The pass.
            size: The size of the arrays.
            reverse: The direction of the instances, in turn.
            arrays: `[instances, steps or 1, rows, gates * width or 1]` for each tile that the pass reads, and if there
                is padding for `valid`; `[instances, heads, inner, outer]` for each `matrix_{operand}`, where both axes
                hold one head's gates side by side; and any memory. A carried tile that is left out starts at zero.

        Returns:
            The written tiles, the last value of the carried ones, and, but for inference, each exchange's operands.
        """


class Padded(NamedTuple):
    """Loops at the kernel's size, stacked. The controls get no gradient."""

    arrays: Arrays
    matrices: list[Array]
    memory: Arrays
    controls: Arrays


@functools.partial(jax.jit, static_argnames=("step", "reverse", "remat", "kernel"))
def run(step: Step, loops: Sequence[Loop], reverse: tuple[bool, ...], remat: bool, kernel: Kernel) -> list[Unrolled]:
    """Unrolls one or two directions, in one launch going forward and one going back."""
    passes, size, (rows, width) = derive(step, loops[0]), kernel.padded_size(loops), loops[0].shape
    layer = functools.partial(_recur, _Layer(passes, size, reverse, kernel))
    padded = jax.tree.map(lambda *x: jnp.stack(x), *(_pad(loop, size) for loop in loops))
    results = (jax.checkpoint(layer) if remat else layer)(padded)

    def shrink(x: Array) -> Array:
        by_head = x.reshape(*x.shape[:2], -1, size.head_width)
        return by_head[:, :rows, :, : width // size.heads].reshape(len(x), rows, -1)

    def unrolled(k: int, loop: Loop) -> Unrolled:
        structure = jax.tree.structure(loop.initial)
        arrays = {name: shrink(x[k]) for name, x in results.items() if name != "scores"}
        outputs, state = unnamed("output", passes.outputs, arrays), unnamed("state", structure, arrays)
        if loop.memory:
            scores = results["scores"][k, :, :rows, None, : loop.memory.mask.shape[1]]
            outputs = Attended(outputs, jax.nn.softmax(scores))
        return Unrolled(outputs, jax.tree.map(lambda x: x[0], state))

    return [unrolled(k, loop) for k, loop in enumerate(loops)]


def _by_head(matrix: Array, heads: int) -> Array:
    """One of `Loop.recurrent` as a whole matrix for each of the kernel's `heads`, which may hold several of its own."""
    if matrix.ndim == 2:
        return matrix[None]
    gates, own_heads, inputs, outputs = matrix.shape
    together = own_heads // heads
    blocks = matrix.reshape(gates, heads, together, inputs, 1, outputs)
    on_diagonal = np.eye(together, dtype=bool).reshape(1, 1, together, 1, together, 1)
    whole = jnp.where(on_diagonal, blocks, 0).reshape(gates, heads, together * inputs, together * outputs)
    return whole.transpose(1, 2, 0, 3).reshape(heads, together * inputs, -1)


def _pad(loop: Loop, size: PaddedSize) -> Padded:
    """Autodiff undoes this, which drops the padding's gradients."""
    rows, width = loop.shape
    head_width = width // size.heads

    def gates(x: Array, axis: int) -> Array:
        apart = x.reshape(*x.shape[:axis], -1, head_width, *x.shape[axis + 1 :])
        extra = [(0, size.head_width - head_width if k == axis + 1 else 0) for k in range(apart.ndim)]
        return jnp.pad(apart, extra).reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])

    def grow(x: Array, dtype: Any, narrow: bool = False) -> Array:
        # Each row gets its own copy of a vector, so that the kernel sums a vector's gradient only over time.
        x = jnp.broadcast_to(x.astype(dtype), (len(x), rows, x.shape[-1]))
        return jnp.pad(x if narrow else gates(x, 2), [(0, 0), (0, size.rows - rows), (0, 0)])

    def by_unit(x: Array) -> Array:
        return jnp.broadcast_to(x.reshape(1, -1), (1, max(x.size, width)))

    tiles = named("vector", (jax.tree.map(by_unit, loop.vectors), loop.bias)) | named("state", loop.initial)
    controls = {name: grow(x, control_type(x), x.shape[-1] == 1) for name, x in named("control", loop.controls).items()}
    if (rows, width) != (size.rows, size.width):
        controls["valid"] = grow(jnp.ones((1, 1, width)), jnp.bfloat16)
    return Padded(
        {name: grow(x[None], jnp.float32) for name, x in tiles.items()}
        | {"projected": grow(loop.projected, jnp.bfloat16)},
        [gates(gates(_by_head(matrix, size.heads), 1), 2) for matrix in jax.tree.leaves(loop.recurrent)],
        memory.padded(loop.memory, size) if loop.memory else {},
        controls,
    )


class _Layer:
    """What is known while tracing."""

    def __init__(self, passes: Passes, size: PaddedSize, reverse: tuple[bool, ...], kernel: Kernel) -> None:
        self.passes, self.size, self.reverse, self.kernel = passes, size, reverse, kernel

    def launch(self, kernel_pass: KernelPass, padded: Padded, more: Arrays) -> Arrays:
        reverse = [flag != kernel_pass.backward for flag in self.reverse]

        @jax.custom_batching.custom_vmap
        def call(arrays: Arrays) -> Arrays:
            size = self.size._replace(instances=len(arrays["projected"]))
            return self.kernel.launch(kernel_pass, size, reverse, arrays)

        # Pallas's own rule would multiply the grid, past what is resident. More instances are only more work items.
        @call.def_vmap
        def as_more_instances(count: int, batched: Any, arrays: Arrays) -> tuple[Arrays, Any]:
            def fold(x: Array, is_batched: bool) -> Array:
                x = x if is_batched else jnp.broadcast_to(x, (count, *x.shape))
                return x.reshape(-1, *x.shape[2:])

            results = call(jax.tree.map(fold, arrays, batched[0]))
            apart = {name: x.reshape(count, -1, *x.shape[1:]) for name, x in results.items()}
            return apart, dict.fromkeys(results, True)

        if kernel_pass.backward:
            matrices = named("matrix_d_product", [matrix.swapaxes(-1, -2) for matrix in padded.matrices])
        else:
            matrices = named("matrix_operand", padded.matrices)
        return call(padded.arrays | padded.controls | memory.in_chunks(padded.memory) | matrices | more)


def _public(results: Arrays) -> Arrays:
    return {name: x for name, x in results.items() if name.startswith(("output", "state", "scores"))}


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _recur(layer: _Layer, padded: Padded) -> Arrays:
    return _public(layer.launch(layer.passes.inference, padded, {}))


def _forward(layer: _Layer, padded: Padded) -> tuple[Arrays, Any]:
    results = layer.launch(layer.passes.forward, padded, {})
    return _public(results), (padded, {k: x for k, x in results.items() if not k.startswith(("output", "state"))})


def _matrix_gradient(operand: Array, d_product: Array, size: PaddedSize) -> Array:
    """One product over all steps and rows, for each instance and head."""

    def by_head(x: Array) -> Array:
        apart = x.reshape(*x.shape[:3], -1, size.heads, size.head_width)
        return apart.swapaxes(3, 4).reshape(*x.shape[:3], size.heads, -1)

    return jnp.einsum("ntbhi,ntbho->nhio", by_head(operand), by_head(d_product))


def _backward(layer: _Layer, residuals: tuple[Padded, Arrays], cotangents: Arrays) -> tuple[Padded]:
    padded, saved = residuals
    given = {f"d_{name}": x for name, x in cotangents.items()}
    if padded.memory:
        given |= {"weights": jax.nn.softmax(saved["scores"]), "d_scores_outside": cotangents["scores"]}
    results = layer.launch(layer.passes.backward, padded, saved | given)
    results["d_projected"] = results[layer.passes.d_projected]

    # The backward pass publishes the gradient of each exchange, unless a cut keeps all gradient from it.
    d_matrices = [
        _matrix_gradient(saved[f"operand{k}"], results[f"d_product{k}"], layer.size)
        if f"d_product{k}" in results
        else jnp.zeros_like(matrix)
        for k, matrix in enumerate(padded.matrices)
    ]
    if "d_context" in results:
        d_memory = jax.vmap(memory.gradients)(padded.memory, saved | given | results)
    else:
        d_memory = jax.tree.map(jnp.zeros_like, padded.memory)
    d_arrays = {name: results[f"d_{name}"] for name in padded.arrays}
    return (Padded(d_arrays, d_matrices, d_memory, jax.tree.map(jnp.zeros_like, padded.controls)),)


_recur.defvjp(_forward, _backward)
