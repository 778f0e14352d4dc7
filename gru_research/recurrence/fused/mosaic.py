"""The fused kernel's operations in Pallas Mosaic GPU, for Hopper."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import FragmentedArray
from jax.experimental.mosaic.gpu import utils as mosaic
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import gpu, llvm

from gru_research.recurrence.fused.device import ROWS, Grid
from gru_research.recurrence.kernels.device import Body, Index, Ref, Refs, Scratch, SharedBuffer, Tile
from gru_research.recurrence.kernels.memory import POSITIONS
from gru_research.recurrence.kernels.mosaic import THREADS, MosaicDevice, assembly, call_kernel, plgpu, swizzled

# `plgpu.semaphore_wait` with a bound. A poll takes some hundreds of nanoseconds, so a block whose peers never start
# fails the launch after about a minute. It counts polls, not time, so that being preempted does not count. One thread
# polls but all trap: after a trap in a divergent branch, ptxas serialises the tensor core instructions. Pallas has
# barriers 0 to 2.
_BOUNDED_WAIT = """{
  .reg .pred late, again;
  .reg .u32 seen, polls;
  setp.ne.u32 late, 0, 0;
  mov.u32 polls, 0;
  @!$2 bra meet;
poll:
  ld.relaxed.gpu.global.u32 seen, [$0];
  add.u32 polls, polls, 1;
  setp.lt.u32 late, seen, $1;
  setp.lt.and.u32 again, polls, 0x8000000, late;
  @again bra poll;
  fence.acquire.gpu;
meet:
  bar.red.or.pred late, 3, 128, late;
  @late trap;
}"""

# `plgpu.async_store_smem` arrives at the receiver's barrier for every tile, with a release that compiles to a
# device-wide memory barrier. Here the receiver arrives instead, at a barrier that Pallas does not manage.
_START_SHARING = "@$1 mbarrier.init.shared::cta.b64 [$0], 128; fence.mbarrier_init.release.cluster;"
_AWAIT_SHARES = """{
  .reg .b64 phase;
  .reg .pred done;
  mbarrier.arrive.expect_tx.shared::cta.b64 phase, [$0], $1;
wait:
  mbarrier.try_wait.shared::cta.b64 done, [$0], phase;
  @!done bra wait;
}"""
# Counters lie in different cache lines, so that the polls of one work item do not queue with those of another.
_APART = 64


def _instruction(text: str) -> None:
    plgpu.inline_mgpu()(lambda _: assembly(text))()


def _int32(value: int) -> Any:
    return mosaic.c(value, ir.IntegerType.get_signless(32))


def _shared_address(ref: Any) -> Any:
    return llvm.ptrtoint(ir.IntegerType.get_signless(32), mosaic.memref_ptr(ref))


def _leader() -> Any:
    return mosaic.single_thread_predicate(mosaic.ThreadSubset.WARPGROUP)


class Hopper(MosaicDevice):
    """A `HopperDevice`. Its warps meet only at barriers, and in `commit`, `await_sends` and `await_products`."""

    def __init__(self, grid: Grid, shares: Ref | None = None) -> None:
        self.grid, self.shares = grid, shares
        self.group = lax.axis_index("fused_group")
        self.rank = lax.axis_index("fused_rank") if grid.cluster > 1 else 0
        self.peer = lax.axis_index("fused_cluster") * grid.cluster + self.rank
        self.counters = self._allocate_counters()

    def _allocate_counters(self) -> Ref:
        return pl.get_global(plgpu.SemaphoreType.REGULAR((self.grid.counters * _APART,)))

    def fork(self, first: Callable[[], None], second: Callable[[], None]) -> None:
        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))
        def start_sharing(_: Any, barrier: Any) -> None:
            assembly(_START_SHARING, "r,b", _shared_address(barrier), _leader())

        def prepared() -> None:
            if self.shares is not None:
                start_sharing(self.shares)
            first()

        lax.cond(lax.axis_index("fused_role") == 0, prepared, second)

    def layout(self, shape: tuple[int, ...]) -> Any:
        """Every tile lies in registers as a product's result does, and its sides as the sums of one do."""
        return plgpu.Layout.WGMMA if len(shape) == 2 else plgpu.Layout.WGMMA.reduce(int(shape != (POSITIONS,)))

    def opaque(self, value: int) -> Index:
        @plgpu.inline_mgpu(return_type=plgpu.ShapeDtypeStruct((), jnp.int32, layout=plgpu.Layout.WG_SPLAT(())))
        def move(_: Any) -> Any:
            i32 = ir.IntegerType.get_signless(32)
            moved: Any = llvm.inline_asm(i32, [], f"mov.s32 $0, {value};", "=r", has_side_effects=True)
            return FragmentedArray.splat(moved, (), is_signed=True)

        return move()

    def when(self, condition: Any, body: Callable[[], None]) -> None:
        pl.when(condition)(body)

    def spread(self, side: Tile, shape: tuple[int, int]) -> Tile:
        return plgpu.layout_cast(lax.broadcast_in_dim(side, shape, [shape.index(len(side))]), self.layout(shape))

    def commit(self) -> None:
        plgpu.commit_smem()

    def fence(self) -> None:
        # Without `.global` this compiles to a device-wide memory barrier.
        _instruction("fence.proxy.async.global;")

    def fetch(self, source: Ref, destination: Ref, barrier: Ref) -> None:
        plgpu.copy_gmem_to_smem(source, destination, barrier)

    def share(self, tile: Tile, destination: Ref, rank: int) -> None:
        swizzle = 4 * self.grid.units

        @plgpu.inline_mgpu(
            arg_types=(plgpu.Layout.WGMMA, plgpu.RefType(swizzled(swizzle, tile.dtype)), plgpu.RefType())
        )
        def store(context: Any, values: Any, inbox: Any, word: Any) -> None:
            barrier = mosaic.BarrierRef(mosaic.memref_ptr(word), _int32(0), word, 1)
            (axis,) = (axis for axis in gpu.Dimension if context.cluster_size[axis] > 1)
            place = mosaic.c(rank, ir.IndexType.get())
            values.store_tiled_async(inbox, barrier, axis, place, swizzle, optimized=False, tiling_rank=2)

        store(tile, destination, self.shares)

    def await_shares(self, tiles: int) -> None:
        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))
        def wait(_: Any, barrier: Any) -> None:
            bytes_each = tiles * ROWS * self.grid.units * 4 // THREADS
            assembly(_AWAIT_SHARES, "r,r", _shared_address(barrier), _int32(bytes_each))

        wait(self.shares)

    def arrive(self, barrier: Ref) -> None:
        plgpu.barrier_arrive(barrier)

    def await_barrier(self, barrier: Ref) -> None:
        plgpu.barrier_wait(barrier)

    def send(self, source: Ref, destination: Ref) -> None:
        plgpu.copy_smem_to_gmem(source, destination)

    def await_sends(self, read_only: bool) -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=read_only)

    def signal(self, counter: Index) -> None:
        plgpu.semaphore_signal(self.counters.at[counter * _APART], memory_scope="gpu")

    def await_count(self, counter: Index, count: Index) -> None:
        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.Layout.WG_SPLAT(())))
        def wait(_: Any, semaphore: Any, target: Any) -> None:
            assembly(_BOUNDED_WAIT, "l,r,b", mosaic.memref_ptr(semaphore), target.registers.item(), _leader())

        wait(self.counters.at[counter * _APART], count)

    def accumulate(self, width: int, body: Callable[[Any], None]) -> Any:
        def scoped(accumulator: Any) -> Any:
            body(accumulator)
            return accumulator[...]

        return pl.run_scoped(scoped, plgpu.ACC((ROWS, width), jnp.float32))

    def product(self, accumulator: Any, left: Ref, right: Ref) -> None:
        # A product follows a wait's loop. Left to add this fence there itself, ptxas can serialise the products.
        _instruction("wgmma.fence.sync.aligned;")
        plgpu.wgmma(accumulator, left, right.transpose((1, 0)))

    def await_products(self, unfinished: int) -> None:
        plgpu.wgmma_wait(unfinished)
        plgpu.inline_mgpu()(lambda _: mosaic.warpgroup_barrier())()


def launch(
    body: Body, grid: Grid, inputs: Mapping[str, Array], outputs: Mapping[str, jax.ShapeDtypeStruct], scratch: Scratch
) -> dict[str, Array]:
    """The `Launcher` for a GPU."""

    def block(inputs: Refs, outputs: Refs, scratch: Refs) -> None:
        body(Hopper(grid, scratch.get("shares")), inputs, outputs, scratch)

    clusters = grid.peers // grid.cluster
    axes: dict[str, Any] = {"grid": (grid.groups, clusters), "grid_names": ("fused_group", "fused_cluster")}
    if grid.cluster > 1:
        axes |= {"cluster": (grid.cluster,), "cluster_names": ("fused_rank",)}
        scratch = {**scratch, "shares": SharedBuffer((2,), jnp.int32)}
    return call_kernel(
        "fused_recurrence", block, inputs, outputs, scratch, num_threads=2, thread_name="fused_role", **axes
    )
