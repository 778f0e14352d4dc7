"""The operations that all kernels use, in Pallas Mosaic GPU. Only files of this name import Pallas."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from gru_research.recurrence.kernels.device import Index, Mbarriers, Ref, Refs, Scratch, SharedBuffer, Tile

# Untyped, because these functions differ between the versions of JAX that the kernels take.
plgpu: Any = mosaic_gpu

THREADS = 128  # In a warpgroup.


class MosaicDevice:
    """A `Device`, but for its place in the grid."""

    lax: Any = lax

    def layout(self, shape: tuple[int, ...]) -> Any:
        """How a tile lies in registers."""
        raise NotImplementedError

    def span(self, start: Index, size: int) -> Any:
        return pl.ds(start, size)

    def loop(self, count: Index, body: Callable[[Index, Any], Any], carry: Any) -> Any:
        return lax.fori_loop(0, count, body, carry)

    def full(self, shape: tuple[int, ...], value: float, dtype: DTypeLike) -> Tile:
        return plgpu.layout_cast(jnp.full(shape, value, dtype), self.layout(shape))

    def read(self, ref: Ref) -> Tile:
        return plgpu.load(ref, layout=self.layout(ref.shape), optimized=False)

    def write(self, ref: Ref, tile: Tile) -> None:
        # From 0.12 on, JAX refuses an assignment with bank conflicts, or one that covers only parts of cache lines.
        if hasattr(plgpu, "store"):
            plgpu.store(ref, tile, optimized=False)
        else:
            ref[...] = tile


def assembly(text: str, constraints: str = "", *operands: Any) -> None:
    """Emits PTX, inside `plgpu.inline_mgpu`."""
    llvm.inline_asm(ir.Type.parse("!llvm.void"), list(operands), text, constraints, has_side_effects=True)


def swizzled(swizzle: int, dtype: DTypeLike) -> tuple[Any, Any]:
    """The transforms of a `SharedBuffer`."""
    return plgpu.TilingTransform((8, swizzle // jnp.dtype(dtype).itemsize)), plgpu.SwizzleTransform(swizzle)


def _allocation(item: SharedBuffer | Mbarriers) -> Any:
    if isinstance(item, Mbarriers):
        return plgpu.Barrier(num_arrivals=item.arrivals, num_barriers=item.number)
    return plgpu.SMEM(item.shape, item.dtype, transforms=swizzled(item.swizzle, item.dtype) if item.swizzle else ())


def call_kernel(
    name: str,
    body: Callable[[Refs, Refs, Refs], None],
    inputs: Mapping[str, Array],
    outputs: Mapping[str, jax.ShapeDtypeStruct],
    scratch: Scratch,
    **grid: Any,
) -> dict[str, Array]:
    """Runs `body(inputs, outputs, scratch)` as a kernel, which profiles show under `name`."""

    def kernel(*refs: Ref, **allocated: Ref) -> None:
        given = dict(zip(inputs, refs[: len(inputs)], strict=True))
        results = dict(zip(outputs, refs[len(inputs) :], strict=True))
        body(given, results, allocated)

    kernel.__name__ = name
    results = plgpu.kernel(
        kernel,
        out_type=tuple(outputs.values()),
        scratch_types={name: _allocation(item) for name, item in scratch.items()},
        compiler_params=plgpu.CompilerParams(
            approx_math=True, unsafe_no_auto_barriers=True, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
        **grid,
    )(*inputs.values())
    return dict(zip(outputs, results, strict=True))
