"""The local kernel's operations in Pallas Mosaic GPU, for compute capability 8.0 and later."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.mosaic.gpu import utils as mosaic
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu

from gru_research.recurrence.kernels.device import Body, Ref, Refs, Scratch, Tile
from gru_research.recurrence.kernels.mosaic import THREADS, MosaicDevice, assembly, call_kernel, plgpu
from gru_research.recurrence.local.device import ROWS, UNITS, Grid

# From 0.12 on, JAX asks whether inline code writes to a reference.
_ONLY_READ = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()


def _side_by_side(layout: Any) -> Any:
    """The form of a layout in which the four warps share the rows, and split the units."""
    return layout(jnp.bfloat16, m_warps=1)


class Ampere(MosaicDevice):
    """An `AmpereDevice`."""

    def __init__(self, grid: Grid) -> None:
        self.group, self.block = lax.axis_index("local_item"), lax.axis_index("local_block")
        self.warpgroup = lax.axis_index("local_warpgroup")
        self.peer = self.block * grid.warpgroups + self.warpgroup

    def layout(self, shape: tuple[int, ...]) -> Any:
        """Every tile lies in registers as a product's result does."""
        return _side_by_side(plgpu.Layout.MMA_ACC)

    def synchronise(self) -> None:
        @plgpu.inline_mgpu()
        def barrier(_: Any) -> None:
            gpu.barrier()

        barrier()

    def prefetch(self, ref: Ref) -> None:
        @plgpu.inline_mgpu(arg_types=(_ONLY_READ,))
        def touch(_: Any, tile: Any) -> None:
            def constant(value: int) -> Any:
                return mosaic.c(value, ir.IndexType.get())

            # The threads name evenly spaced values, so that every sector of the cache is among them.
            thread = arith.remui(gpu.thread_id(gpu.Dimension.x), constant(THREADS))
            place = arith.muli(thread, constant(ROWS * UNITS // THREADS))
            value = mosaic.memref_slice(
                tile, (arith.divui(place, constant(UNITS)), arith.remui(place, constant(UNITS)))
            )
            assembly("prefetch.L2 [$0];", "l", mosaic.memref_ptr(value))

        touch(ref)

    def write(self, ref: Ref, tile: Tile) -> None:
        """Shared memory holds only operands. They are swizzled, and an assignment avoids bank conflicts there."""
        if ref.at[...].memory_space == plgpu.SMEM:
            ref[...] = tile
        else:
            super().write(ref, tile)

    def read_operand(self, ref: Ref) -> Tile:
        return plgpu.load(ref, layout=_side_by_side(plgpu.Layout.MMA_LHS))

    def read_weights(self, ref: Ref) -> Tile:
        return plgpu.load(ref.T, layout=_side_by_side(plgpu.Layout.MMA_RHS), optimized=False)

    def multiply_add(self, total: Tile, operand: Tile, weights: Tile) -> Tile:
        return plgpu.mma(total, operand, weights)


def launch(
    body: Body, grid: Grid, inputs: Mapping[str, Array], outputs: Mapping[str, jax.ShapeDtypeStruct], scratch: Scratch
) -> dict[str, Array]:
    """The `Launcher` for a GPU."""

    def warpgroup(inputs: Refs, outputs: Refs, scratch: Refs) -> None:
        body(Ampere(grid), inputs, outputs, scratch)

    blocks = {"grid": (grid.blocks, grid.items), "grid_names": ("local_block", "local_item")}
    warpgroups = {"num_threads": grid.warpgroups, "thread_name": "local_warpgroup"}
    return call_kernel("local_recurrence", warpgroup, inputs, outputs, scratch, **blocks, **warpgroups)
