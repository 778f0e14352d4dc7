"""Tunes the fused kernel on this GPU, and writes the table that lets `auto` pick it.

    python -m experiments.benchmarks.tune_fused --cells=gru,lstm --rows=64,128,256 --widths=256,512,1024

A size enters the table only if its fastest tiling is within 1% of float32 in every result and gradient, gives the
same bits on 1,000 repeats, and beats the scan. Sizes compile side by side in other processes, so a kernel that
crashes or hangs costs only the sizes of its process.
"""

import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

from experiments.benchmarks import loops as random_loops
from experiments.benchmarks import measure, processes
from experiments.benchmarks.processes import Failure
from gru_research.cells.catalogue import find_cell, load_cells
from gru_research.core.errors import UserError
from gru_research.recurrence import backends
from gru_research.recurrence.fused import backend
from gru_research.recurrence.fused.kernel import FusedKernel, padded_size
from gru_research.recurrence.fused.plan import Tiling, plans
from gru_research.recurrence.kernels import layer, table
from gru_research.recurrence.kernels.passes import derive
from gru_research.recurrence.step import Loop, Step

TOLERANCE, REPEATS = 0.01, 1000
# The kernel must beat the scan on the short sequence, where its fixed costs weigh most. Its tilings are compared on the
# long one, where a launch is a small share of the time.
SHORT, LONG = 8, 100
_SOURCE_LENGTH = 24

Result = dict[str, Any]


class Case(NamedTuple):
    """One size to tune: a "layer", or a decoder with attention in this place. `rows` is summed over directions."""

    cell: str
    place: str
    rows: int
    width: int

    @property
    def reverse(self) -> tuple[bool, ...]:
        """Two directions where there are rows for them, since that is where the scan does best."""
        return (False, True) if self.place == "layer" and self.rows >= 128 else (False,)

    def loops(self, steps: int) -> tuple[Step, list[Loop]]:
        """The step, and masked loops with random weights, inputs and initial states."""
        cell, rows = find_cell(self.cell), self.rows // len(self.reverse)
        if self.place == "layer":
            return cell.sized(self.width, self.width), [
                random_loops.make_loop(cell, steps, rows, self.width, ["mask"], k) for k in self.reverse
            ]
        step, loop = random_loops.make_decoder(
            cell, self.place, "additive", steps, rows, self.width, _SOURCE_LENGTH, dropout=0
        )
        return step, [loop]

    def shapes(self, steps: int) -> tuple[Step, list[Loop]]:
        """`loops`, without the cost of their values."""
        step, loops = self.loops(2)

        def lengthened(x: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((steps, *x.shape[1:]), x.dtype)

        return step, [
            loop._replace(projected=lengthened(loop.projected), controls=jax.tree.map(lengthened, loop.controls))
            for loop in loops
        ]


def _compiled(function: Callable[..., Any], *arguments: Any) -> Any:
    return jax.jit(function).lower(*arguments).compile(measure.UNTUNED)


def time_tilings(case: Case, target: FusedKernel, candidates: int) -> Callable[[], list[dict[Tiling, float]]]:
    """Compiles the likeliest tilings of the forward and the backward kernel. The result gives their ms, alone."""
    step, loops = case.shapes(LONG)
    passes, launches = derive(step, loops[0]), {}

    def note(body: Any, grid: Any, inputs: Any, outputs: Any, scratch: Any) -> dict[str, jax.Array]:
        plan, shapes = body.args[0], tuple((name, x.shape, x.dtype) for name, x in inputs.items())
        launches[plan.kernel_pass, plan.tiling] = (
            (lambda inputs: target.launcher(body, grid, inputs, outputs, scratch)),
            shapes,
        )
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), outputs)

    def compiled(each: Any, tiling: Tiling) -> Callable[[], measure.Contender]:
        noting = FusedKernel(note, target.limits, tiling, tiling)
        if (each, tiling) not in launches:
            run = functools.partial(layer.run, step, reverse=case.reverse, remat=False, kernel=noting)
            jax.eval_shape(lambda x: random_loops.with_gradients(run)(x, run(x)), loops)
        launch, shapes = launches[each, tiling]
        fill = _filler(shapes)
        kernel = _compiled(launch, fill.out_info)
        return lambda: measure.Contender(functools.partial(kernel, fill()))

    kernels = [
        {
            plan.tiling: compiled(each, plan.tiling)
            for plan in plans(each, padded_size(loops), target.limits)[:candidates]
        }
        for each in (passes.forward, passes.backward)
    ]
    return lambda: [measure.median_ms({k: make() for k, make in each.items()}, 5, 0.003) for each in kernels]


@functools.cache
def _filler(shapes: tuple[tuple[str, tuple[int, ...], Any], ...]) -> Any:
    """Makes small, varied inputs on the device."""

    def fill() -> dict[str, jax.Array]:
        waves = {name: jnp.sin(jnp.arange(shape[-1], dtype=jnp.float32)) / 32 for name, shape, _ in shapes}
        return {name: jnp.broadcast_to(waves[name].astype(dtype), shape) for name, shape, dtype in shapes}

    return _compiled(fill)


def trial(case: Case, target: FusedKernel, repeats: int = REPEATS, steps: int = SHORT) -> Callable[[], Result]:
    """Compiles one pair of tilings, and the scan. The result checks the first, and times both."""
    step, loops = case.loops(steps)
    runs = {
        "fused": functools.partial(layer.run, step, reverse=case.reverse, remat=False, kernel=target),
        "scan": functools.partial(backends.run, step, reverse=case.reverse, backend="scan"),
        "exact": random_loops.in_float32(step, case.reverse),
    }
    cotangent = jax.device_put(random_loops.random_like(jax.eval_shape(runs["scan"], loops)))
    # Two inputs take turns. With one, a block that read too early would find the last run's equal values in memory.
    inputs = jax.device_put([loops, [loop._replace(projected=-loop.projected) for loop in loops]])

    def still(same: jax.Array, these: Any, those: Any) -> jax.Array:
        return same & jnp.stack(jax.tree.leaves(jax.tree.map(jnp.array_equal, these, those))).all()

    programs = {name: _compiled(random_loops.with_gradients(run), inputs[0], cotangent) for name, run in runs.items()}
    first = [programs["fused"](each, cotangent) for each in inputs]
    error = random_loops.worst_error(first[0], programs.pop("exact")(inputs[0], cotangent))
    compare = _compiled(still, np.True_, *first)

    def finish() -> Result:
        same = np.True_
        for turn in range(repeats):
            same = compare(same, first[turn % 2], programs["fused"](inputs[turn % 2], cotangent))
        result = {"error": round(error, 5), "repeatable": bool(same)}
        contenders = {
            name: measure.Contender(functools.partial(x, inputs[0], cotangent)) for name, x in programs.items()
        }
        return result | {f"{name}_ms": round(ms, 4) for name, ms in measure.median_ms(contenders, 5, 0.004).items()}

    return finish


def admits(result: Result | Failure) -> bool:
    """Whether a trial ended, was accurate and repeatable, and won. An error of NaN is not below the tolerance."""
    if isinstance(result, Failure):
        return False
    return result["error"] < TOLERANCE and result["repeatable"] and result["fused_ms"] < result["scan_ms"]


def covered(size: int, sizes: Sequence[int]) -> tuple[int, int]:
    """A measured size stands for those down to the next measured one."""
    return max((other for other in sizes if other < size), default=0) + 1, size


def _prepare(cell_file: str, candidates: int, item: tuple[Case, list[Tiling] | None]) -> Callable[[], Any]:
    if cell_file:
        load_cells(cell_file)
    case, tilings = item
    target = backend.target(*case.shapes(LONG))
    if tilings:
        return trial(case, target._replace(forward=tilings[0], backward=tilings[1]))
    return time_tilings(case, target, candidates)


def _cases(options: Any) -> dict[Case, tuple[str, str]]:
    """Those that the kernel can run, with the step's name and signature. Largest first, for even shares."""
    cells = [find_cell(name).name for name in options.cells]
    layers = itertools.product(cells, ["layer"], options.rows, options.widths)
    decoders = itertools.product(options.decoder_cells, options.places, options.rows, options.decoder_widths)
    every, cases = itertools.starmap(Case, (*layers, *decoders)), {}
    for case in sorted(every, key=lambda case: (case.place == "layer", -case.rows * case.width)):
        step, loops = case.shapes(LONG)
        if reason := backend.obstacle(step, loops):
            print(f"{case}: left to the scan, because {reason}")
        else:
            cases[case] = step.name, derive(step, loops[0]).signature
    return cases


def _run(options: Any) -> None:
    if options.cell_file:
        load_cells(options.cell_file)
    processes.share_the_gpu()
    device, path = jax.devices()[0], Path(options.table)
    if reason := backend.device_obstacle(device):
        raise UserError(f"There is nothing to tune: {reason}.")
    cases, workers = _cases(options), options.workers or processes.default_workers()

    def measured(items: dict[Case, Any]) -> dict[Case, Any]:
        prepare = functools.partial(_prepare, options.cell_file, options.candidates)
        found = dict(
            zip(items, processes.measure_apart(prepare, [*items.items()], workers, options.timeout, 4), strict=True)
        )
        print(*(f"{case}: {result}" for case, result in found.items()), sep="\n", flush=True)
        return found

    times = {case: found for case, found in measured(dict.fromkeys(cases)).items() if not isinstance(found, Failure)}
    best = {case: [min(ms, key=ms.__getitem__) for ms in found] for case, found in times.items()}
    results = measured(best)
    entries = {entry[:4]: entry for entry in (table.read(path) if path.exists() else ())}
    for case, (name, signature) in cases.items():
        widths = options.widths if case.place == "layer" else options.decoder_widths
        sizes = covered(case.rows, options.rows), covered(case.width, widths)
        key = (device.device_kind, signature, *sizes)
        entries.pop(key, None)
        if case in results and admits(results[case]):
            evidence = {"step": name, "jax": jax.__version__, **results[case]}
            entries[key] = table.Entry(*key, SHORT, *best[case], evidence)
    table.write(path, entries.values())
    print(f"{sum(map(admits, results.values()))} of {len(cases)} sizes are in {path}.")


def main(arguments: Sequence[str]) -> None:
    """Tunes every combination of the listed cells and sizes."""
    if len(arguments) > 1:
        sys.exit(f"Unexpected argument {arguments[1]!r}.")
    try:
        _run(flags.FLAGS)
    except UserError as error:
        sys.exit(str(error))


class _Sizes(flags.ListParser):
    """Multiples of 64, separated by commas."""

    def parse(self, argument: Any) -> Any:
        sizes = [flags.IntegerParser(lower_bound=1).parse(item) for item in super().parse(argument)]
        if any(size % 64 for size in sizes):
            raise ValueError("The kernel pads to multiples of 64, so list those.")
        return sizes


if __name__ == "__main__":
    flags.DEFINE_list(
        "cells", "gru,lstm", "Cells to tune as layers. An entry serves every cell with the same products."
    )
    flags.DEFINE_list("decoder_cells", "gru", "Cells to tune in a decoder of one layer with additive attention.")
    flags.DEFINE_list("places", "inside,conditional", "The places of that attention.")
    flags.DEFINE_string("cell_file", "", "A file of your own cells.")
    flags.DEFINE(_Sizes(), "rows", "64,128,256", "Batch sizes on one device, times directions.")
    flags.DEFINE(_Sizes(), "widths", "256,512,1024", "Hidden sizes.")
    flags.DEFINE(_Sizes(), "decoder_widths", "256,512", "Hidden sizes of decoders.")
    flags.DEFINE_integer("candidates", 3, "Tilings to try for each pass, from the best guess on.", lower_bound=1)
    flags.DEFINE_integer("workers", None, "Processes that compile; by default one for each core.", lower_bound=1)
    flags.DEFINE_float("timeout", 180, "Seconds that one size may take.", lower_bound=0)
    flags.DEFINE_string("table", str(table.PATH), "The table to update.")
    app.run(main)
