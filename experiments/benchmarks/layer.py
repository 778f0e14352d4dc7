"""One recurrent layer with its input projection: our backends against Flax, PyTorch and, if installed, FlashRNN.

    python -m experiments.benchmarks.layer

Writes `docs/results/layer-DEVICE.md` and a plot beside it. Two CPU cores take about four minutes.
"""

import functools
import importlib.util
import itertools
import re
import shlex
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from flax import linen
from jax import Array

from experiments.benchmarks import measure
from experiments.benchmarks.layer_peers import EAGER, FLASH, FLAX, GRAPHED, LINEN_CELLS, Case, torch_contenders
from experiments.benchmarks.measure import Contender
from gru_research.cells.catalogue import find_cell
from gru_research.cells.parameters import init_cell
from gru_research.core.noise import NO_DROPOUT
from gru_research.core.numerics import compute_dtype
from gru_research.core.runtime import UNTUNED
from gru_research.core.workers import Failure
from gru_research.recurrence import backends
from gru_research.recurrence.preparation import prepare_loop
from gru_research.recurrence.unroll import to_time_major, unroll
from gru_research.tuning import processes
from gru_research.tuning.loops import worst_error

# On a CPU a case gets this, over steps * rows * width^2, samples: from one for a call of seconds up to nine.
CPU_WORK = 3.5e9


_STANDARD = [(50, 64, 256), (50, 128, 512), (50, 256, 512), (50, 64, 1024), (512, 64, 512)]
_NARROW = [(100, 32, 32), (784, 64, 64), (784, 64, 128), (35, 20, 200)]
_FORWARD = [*_NARROW, (200, 1, 64), (50, 1, 512), (50, 128, 512)]
CASES = [
    *(Case("standard", cell, *shape) for cell in ("gru", "lstm") for shape in _STANDARD),
    Case("untuned", "gru", 50, 1, 512),
    Case("untuned", "lstm", 50, 8, 650),
    Case("untuned", "gru", 50, 100, 200),
    Case("untuned", "lstm", 50, 100, 650),
    Case("untuned", "gru", 50, 128, 512, ragged=True),
    Case("custom", "peephole_lstm", 50, 128, 512),
    *(Case("narrow", cell, *shape) for cell in ("gru", "lstm") for shape in _NARROW),
    Case("heads", "slstm", 784, 32, 256),
    *(Case("forward", cell, *shape) for cell in ("gru", "lstm") for shape in _FORWARD),
]


def _forward_and_back(layer: Callable[..., Array], params: Any, x: Array, cotangent: Array, lengths: Any) -> Any:
    return jax.vjp(lambda params, x: layer(params, x, lengths).astype(x.dtype), params, x)[1](cotangent)


def _forward(layer: Callable[..., Array], params: Any, x: Array, _: Array, lengths: Any) -> Any:
    return layer(params, x, lengths).astype(x.dtype)


def _jax_contenders(case: Case, names: Sequence[str]) -> tuple[dict[str, Contender], dict[str, object]]:
    """Ours and Flax, with float32 parameters and the device's usual compute type; what `auto` chose, and its error."""
    cell, dtype, (inputs, cotangent, lengths) = find_cell(case.cell), compute_dtype(), case.data()
    cell = cell.sized(case.width, case.width)
    data = jax.device_put((inputs.astype(dtype), cotangent.astype(dtype), lengths))

    def contender(
        layer: Callable[..., Array], init: Callable[[Array], Any], data: Any = data, options: Any = None
    ) -> Contender:
        # Only shapes matter to the time, and compiling the real initialisers would take longer than the benchmark.
        draw = np.random.default_rng(0).standard_normal
        shapes = jax.eval_shape(init, jax.random.key(0))
        params = jax.tree.map(lambda x: jax.device_put(draw(x.shape, np.float32) * case.width**-0.5), shapes)
        # Else a backend would be credited with the tracing that the one before it did.
        jax.clear_caches()
        function = functools.partial(_forward_and_back if case.backward else _forward, layer)
        return measure.compiled(function, params, *data, options=options)

    def ours(backend: Any, params: Any, x: Array, lengths: Any) -> Array:
        return unroll(cell, params, x, lengths=lengths, backend=backend, dtype=x.dtype, time_major=True).outputs

    def loop(key: Array) -> Any:
        return prepare_loop(
            cell, init(key), *to_time_major(data[0], data[2], None, None, True), None, NO_DROPOUT, dtype
        )

    init = functools.partial(init_cell, cell, input_size=case.width, hidden_size=case.width)
    loops = [jax.eval_shape(loop, jax.random.key(0))]
    wanted = dict.fromkeys(["auto", *names, *([] if case.backward else ["reference"])])
    able = [name for name in wanted if not backends.obstacle(name, cell, loops)]
    contenders = {name: contender(functools.partial(ours, name), init) for name in able}
    rnn = linen.RNN(LINEN_CELLS[case.cell](case.width, dtype=dtype), time_major=True)
    contenders[FLAX] = contender(
        lambda params, x, lengths: rnn.apply(params, x, seq_lengths=lengths),  # type: ignore[arg-type,return-value]
        lambda key: rnn.init(key, data[0]),
    )
    notes: dict[str, object] = {"auto chose": backends.choose("auto", cell, loops).backend}
    if dtype != jnp.float32:
        with jax.default_matmul_precision("highest"):
            wide = (*(x.astype(jnp.float32) for x in data[:2]), data[2])
            exact = contender(functools.partial(ours, "reference"), init, wide, UNTUNED).call()
        notes["auto's error"] = worst_error(contenders["auto"].call(), exact)
    return contenders, notes


class Row(NamedTuple):
    """What was measured for one case."""

    case: Case
    notes: dict[str, object]
    ms: dict[str, float]
    mebibytes: dict[str, float | None]
    compile_seconds: dict[str, float | None]

    def speedup(self, ours: str, peer: str) -> float | None:
        """How many times faster ours is, if both ran."""
        return self.ms[peer] / self.ms[ours] if peer in self.ms and ours in self.ms else None


def prepare_case(names: Sequence[str], repeats: int | None, case: Case) -> Callable[[], Row]:
    """Compiles every system for one case. The result times them."""
    contenders, notes = _jax_contenders(case, names)
    if importlib.util.find_spec("torch") and jax.default_backend() in ("cpu", "gpu"):
        contenders |= torch_contenders(case, jax.default_backend() == "gpu")
    affordable = int(np.clip(CPU_WORK / (case.steps * case.rows * case.width**2), 1, 9))
    repeats = repeats or (affordable if jax.default_backend() == "cpu" else 7)
    return lambda: _row(case, contenders, measure.median_ms(contenders, repeats), {"Samples": repeats} | notes)


def _row(case: Case, contenders: dict[str, Contender], ms: dict[str, float], notes: dict[str, object]) -> Row:
    """Keeps each system at its best precision."""
    best: dict[str, str] = {}
    for name in contenders:
        system = name.partition("/")[0]
        best[system] = min(name, best.get(system, name), key=ms.__getitem__)
    peaks = {system: contenders[name].peak_bytes for system, name in best.items()}
    precisions = ", ".join(name.partition("/")[2] for name in best.values() if "/" in name)
    return Row(
        case,
        notes | {"PyTorch's precision": precisions or None},
        {system: ms[name] for system, name in best.items()},
        {system: peak and peak / 2**20 for system, peak in peaks.items()},
        {system: contenders[name].compile_seconds for system, name in best.items()},
    )


def report(rows: Sequence[Row], folder: Path, workers: int) -> Path:
    """Writes the tables and the plot."""
    path, plot = (measure.result_path("layer", suffix, folder) for suffix in (".md", ".png"))
    measure.plot_bars(plot, {str(row.case): row.ms for row in rows}, "ms")

    def table(columns: Callable[[Row], dict[str, Any]]) -> str:
        return measure.markdown_table([{"Cell, steps, batch, width": row.case, **columns(row)} for row in rows])

    summary = []
    for group in dict.fromkeys(row.case.group for row in rows):
        for ours, peer in itertools.product(("auto", *backends.KERNELS), (FLAX, EAGER, GRAPHED, FLASH, "reference")):
            if ratios := [ratio for row in rows if row.case.group == group and (ratio := row.speedup(ours, peer))]:
                lost = f"{sum(ratio < 1 for ratio in ratios)} of {len(ratios)}"
                figures = {"Geometric mean": statistics.geometric_mean(ratios), "Worst": min(ratios), "Rows lost": lost}
                summary.append({"Shapes": group, "Ours": ours, "Against": peer, **figures})
    packages = ["jax", "flax", *(["torch"] if any(EAGER in row.ms for row in rows) else [])]
    sections = [
        "# One layer",
        measure.provenance(shlex.join(["python", "-m", "experiments.benchmarks.layer", *sys.argv[1:]]), packages),
        "A row is forward and backward unless it says otherwise, with the input projection. "
        f"JAX systems keep float32 weights and multiply in {compute_dtype()}; "
        "PyTorch is shown at its fastest precision. A dash means that a system cannot run the row, or cannot tell.",
        "## Speed-up\n\nAbove 1, ours is faster.",
        measure.markdown_table(summary),
        "## Median time (ms)",
        table(lambda row: {**row.ms, **row.notes}),
        f"![Time of each system on each shape]({plot.name})",
        "## Peak memory (MiB)\n\nArguments, results and temporaries: XLA's account, or on a GPU PyTorch's eager peak.",
        table(lambda row: row.mebibytes),
        f"## Compile time (s)\n\nWith {workers} row(s) compiling at a time.",
        table(lambda row: row.compile_seconds),
    ]
    path.write_text("\n\n".join(sections) + "\n")
    return path


def main(arguments: Sequence[str]) -> None:
    """Runs the cases whose names match `--only`."""
    if len(arguments) > 1:
        sys.exit(f"Unexpected argument {arguments[1]!r}.")
    processes.share_the_gpu()
    cases = [case for case in CASES if re.search(flags.FLAGS.only, f"{case.group} {case}")]
    if measure.SMALL:
        cases = [*{case.group: case._replace(steps=3, rows=2, width=16) for case in cases}.values()]
    if not cases:
        sys.exit(f"No case matches {flags.FLAGS.only!r}. The cases are: {'; '.join(map(str, CASES))}.")
    prepare_one, rows = functools.partial(prepare_case, flags.FLAGS.also, flags.FLAGS.repeats), []
    workers = flags.FLAGS.workers or processes.default_workers()
    for case, row in zip(cases, measure.apart(prepare_one, cases, workers, timeout=600), strict=True):
        if isinstance(row, Failure):
            print(f"{case} failed: {row.reason}", file=sys.stderr)
            continue
        print(case, {name: round(ms, 3) for name, ms in row.ms.items()}, row.notes, file=sys.stderr)
        rows.append(row)
    print(report(rows, Path(flags.FLAGS.folder), workers))
    if len(rows) < len(cases):
        sys.exit(f"{len(cases) - len(rows)} row(s) failed, and are missing from the table.")


if __name__ == "__main__":
    flags.DEFINE_string("only", "", "A pattern for the cases to run, such as 'gru 50, 64, 256' or 'narrow|heads'.")
    flags.DEFINE_integer("repeats", None, "Samples of each system; 1 to 9 on a CPU and 7 elsewhere.", lower_bound=1)
    flags.DEFINE_integer("workers", None, "Rows that compile at a time; on a GPU, one for each core.", lower_bound=1)
    flags.DEFINE_list("also", "", "Backends to time besides auto, such as scan,fused,local.")
    flags.DEFINE_string("folder", str(measure.RESULTS), "Where to write.")
    app.run(main)
