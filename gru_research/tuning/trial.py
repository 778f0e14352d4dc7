"""One kernel on one layer: its tilings are timed, and the fastest is held to float32 and timed against the scan."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gru_research.core.runtime import UNTUNED
from gru_research.recurrence import backends
from gru_research.recurrence.fused.kernel import FusedKernel
from gru_research.recurrence.fused.plan import Tiling, plans
from gru_research.recurrence.kernels import layer as kernel_layer
from gru_research.recurrence.kernels.passes import derive
from gru_research.recurrence.kernels.table import SLOWER
from gru_research.tuning import loops as random_loops
from gru_research.tuning.layers import LayerCase
from gru_research.tuning.timing import Contender, median_ms

TOLERANCE, REPEATS = 0.01, 1000
# Kernels and tilings are compared with each other at this length, where a launch is a small share of the time.
LONG = 100
# For the fused kernel its tiling in one direction, and for one that has no choice None.
Candidate = Tiling | None
Evidence = dict[str, Any]


def _compiled(function: Callable[..., Any], *arguments: Any) -> Any:
    return jax.jit(function).lower(*arguments).compile(UNTUNED)


def tiled(kernel: Any, tilings: Sequence[Candidate]) -> Any:
    """`kernel` with these tilings going forward and going back, if it has any."""
    return kernel._replace(forward=tilings[0], backward=tilings[1]) if isinstance(kernel, FusedKernel) else kernel


def _run(layer: LayerCase, kernel: Any) -> random_loops.Unroll:
    return functools.partial(kernel_layer.run, layer.step, reverse=layer.reverse, remat=False, kernel=kernel)


def _launches(layer: LayerCase, kernel: Any) -> list[tuple[Any, ...]]:
    """The arguments of the last two launches in a gradient, the forward and the backward, with inputs as shapes."""
    noted = []

    def note(body: Any, grid: Any, inputs: Any, outputs: Any, scratch: Any) -> dict[str, jax.Array]:
        noted.append((body, grid, {name: (x.shape, x.dtype) for name, x in inputs.items()}, outputs, scratch))
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), outputs)

    run = _run(layer, kernel._replace(launcher=note))
    jax.eval_shape(lambda loops: random_loops.with_gradients(run)(loops, run(loops)), layer.loops)
    return noted[-2:]


def _alone(launcher: Any, body: Any, grid: Any, shapes: Any, outputs: Any, scratch: Any) -> Callable[[], Contender]:
    """Compiles one launch. The result makes small, varied inputs for it."""

    def fill() -> dict[str, jax.Array]:
        waves = {name: jnp.sin(jnp.arange(shape[-1], dtype=jnp.float32)) / 32 for name, (shape, _) in shapes.items()}
        return {name: jnp.broadcast_to(waves[name].astype(dtype), shape) for name, (shape, dtype) in shapes.items()}

    inputs = _compiled(fill)
    launch = _compiled(lambda inputs: launcher(body, grid, inputs, outputs, scratch), inputs.out_info)
    return lambda: Contender(functools.partial(launch, inputs()))


def time_tilings(layer: LayerCase, kernel: Any, candidates: int) -> Callable[[], list[dict[Candidate, float]]]:
    """Compiles the likeliest tilings of the forward and of the backward pass. The result gives their ms, alone."""
    layer = layer.with_steps(LONG)
    passes, size = derive(layer.step, layer.loops[0]), kernel.padded_size(layer.loops)
    launches = functools.cache(lambda tiling: _launches(layer, tiled(kernel, (tiling, tiling))))
    ways = []
    for way, kernel_pass in enumerate((passes.forward, passes.backward)):
        tilings: list[Candidate] = [None]
        if isinstance(kernel, FusedKernel):
            tilings = [plan.tiling for plan in plans(kernel_pass, size, kernel.limits)[:candidates]]
        ways.append({tiling: _alone(kernel.launcher, *launches(tiling)[way]) for tiling in tilings})
    return lambda: [median_ms({tiling: make() for tiling, make in way.items()}, 5, 0.003) for way in ways]


def _still_same(same: jax.Array, these: Any, those: Any) -> jax.Array:
    return same & jnp.stack(jax.tree.leaves(jax.tree.map(jnp.array_equal, these, those))).all()


def trial(layer: LayerCase, kernel: Any, repeats: int = REPEATS) -> Callable[[], Evidence]:
    """Compiles the kernel, and the backend that would run without it. The result checks and times both."""
    step, reverse = layer.step, layer.reverse
    runs: dict[str, random_loops.Unroll] = {
        "kernel": _run(layer, kernel),
        "scan": functools.partial(
            backends.run, step, reverse=reverse, backend=backends.without_kernels(step, layer.loops[0])
        ),
        "exact": random_loops.in_float32(step, reverse),
    }
    loops = [random_loops.randomised(loop, seed) for seed, loop in enumerate(layer.loops)]
    # Two inputs take turns. With one, a block that read too early would find the last run's equal values in memory.
    inputs = jax.device_put([loops, [loop._replace(projected=-loop.projected) for loop in loops]])
    cotangent = jax.device_put(random_loops.random_like(jax.eval_shape(runs["scan"], loops)))
    programs = {name: _compiled(random_loops.with_gradients(run), inputs[0], cotangent) for name, run in runs.items()}
    still_same = _compiled(_still_same, np.True_, *[programs["kernel"].out_info] * 2)

    def finish() -> Evidence:
        exact = programs.pop("exact")(inputs[0], cotangent)
        first, same = [programs["kernel"](each, cotangent) for each in inputs], np.True_
        for turn in range(repeats):
            same = still_same(same, first[turn % 2], programs["kernel"](inputs[turn % 2], cotangent))
        calls = {name: Contender(functools.partial(x, inputs[0], cotangent)) for name, x in programs.items()}
        return {
            "error": round(random_loops.worst_error(first[0], exact), 5),
            "scan_error": round(random_loops.worst_error(calls["scan"].call(), exact), 5),
            "repeatable": bool(same),
            **{f"{name}_ms": round(ms, 4) for name, ms in median_ms(calls, 5, 0.004).items()},
        }

    return finish


def wrong(evidence: Evidence) -> str:
    """What is wrong with a kernel's results, or "". A cell with kinks loses more to bfloat16 on any backend."""
    allowed = float(np.clip(np.nan_to_num(2 * evidence.get("scan_error", 0)), TOLERANCE, 10 * TOLERANCE))
    if not evidence["error"] < allowed:
        return f"its error against float32 was {evidence['error']:.1%}"
    return "" if evidence["repeatable"] else "its results changed between runs"


def fault_of(evidence: Evidence) -> str:
    """Why a trial does not admit the kernel, or ""."""
    return wrong(evidence) or ("" if evidence["kernel_ms"] < evidence["scan_ms"] else SLOWER)
