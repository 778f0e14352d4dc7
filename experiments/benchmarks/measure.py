"""Timing, tables and plots that every benchmark shares."""

import hashlib
import importlib.metadata
import math
import os
import pickle
import platform
import re
import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from gru_research.core.files import replacing
from gru_research.core.workers import Failure
from gru_research.tuning import processes
from gru_research.tuning.timing import Contender
from gru_research.tuning.timing import median_ms as median_ms
from gru_research.tuning.timing import seconds_per_call as seconds_per_call

# `gpu` sets these variables for the benchmarks that it runs. At `SMALL` sizes a figure means nothing.
RESULTS = Path(os.getenv("BENCHMARK_RESULTS") or Path(__file__).resolve().parents[2] / "docs" / "results")
SMALL = bool(os.getenv("BENCHMARK_SMALL"))
SMALL_TRANSLATOR = {
    "model.hidden_size": 16,
    "model.embedding_size": 16,
    "data.batch_size": 8,
    "data.buckets": 1,
    "data.vocab_size": 300,
    "decode.length_ratio": 0.2,
    "decode.dictionary": False,
    "train.steps": 4,
}
_KEPT_ROWS = os.getenv("BENCHMARK_ROWS")


def compiled(function: Callable[..., Any], *arguments: Any, options: Mapping[str, Any] | None = None) -> Contender:
    """A JAX function, compiled for these arguments. Its memory is the compiler's own account."""
    start = time.perf_counter()
    executable = jax.jit(function).lower(*arguments).compile(options and dict(options))
    seconds = time.perf_counter() - start
    use: Any = executable.memory_analysis()
    peak = use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes - use.alias_size_in_bytes
    return Contender(lambda: executable(*arguments), jax.block_until_ready, seconds, peak)


def apart(prepare: processes.Prepare, cases: Sequence[Any], workers: int, timeout: float) -> Iterator[Any]:
    """`measure_apart`. Under `gpu` each result is kept, so that a benchmark that was stopped goes on where it was."""

    def file(case: Any) -> Path | None:
        return Path(_KEPT_ROWS, hashlib.sha256(repr(case).encode()).hexdigest()[:16]) if _KEPT_ROWS else None

    kept = [path if path and path.exists() else None for path in map(file, cases)]
    missing = [case for case, path in zip(cases, kept, strict=True) if not path]
    measured = processes.measure_apart(prepare, missing, workers, timeout)
    for case, path in zip(cases, kept, strict=True):
        result = pickle.loads(path.read_bytes()) if path else next(measured)
        if not path and not isinstance(result, Failure) and (new := file(case)):
            with replacing(new) as temporary:
                temporary.write_bytes(pickle.dumps(result))
        yield result


def device_name() -> str:
    """The accelerator's kind, or the number of CPU cores that this process may use."""
    device = jax.devices()[0]
    if device.platform != "cpu":
        return str(device.device_kind)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"CPU, {cores} {'core' if cores == 1 else 'cores'}"


def provenance(command: str, packages: Iterable[str] = ("jax", "flax")) -> str:
    """The sentence that says how a table was made."""
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    command = f"XLA_FLAGS={shlex.quote(flags)} {command}" if (flags := os.getenv("XLA_FLAGS")) else command
    return f"Written by `{command}` on {device_name()} ({platform.machine()}), with {versions}."


def result_path(benchmark: str, suffix: str, folder: Path = RESULTS) -> Path:
    """Where a benchmark's result for this device goes, such as `layer-nvidia-h200.md`."""
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{benchmark}-{re.sub('[^a-z0-9]+', '-', device_name().lower()).strip('-')}{suffix}"


def markdown_table(rows: Sequence[Mapping[str, object]]) -> str:
    """A table with one column for each key. Floats get three figures, and a missing value a dash."""

    def text(value: object) -> str:
        if isinstance(value, float):
            return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"
        return "-" if value is None else str(value)

    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([text(row.get(column)) for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot_bars(path: Path, groups: Mapping[str, Mapping[str, float]], label: str, log: bool = True) -> None:
    """Draws one group of horizontal bars for each key of `groups`, with one colour for each system."""
    from matplotlib.figure import Figure  # Slow to import, and a benchmark's subprocesses never plot.

    systems = list(dict.fromkeys(system for group in groups.values() for system in group))
    figure = Figure(figsize=(8, 1.5 + len(groups) * (0.1 * len(systems) + 0.1)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(systems)
    for k, system in enumerate(systems):
        places = [row - 0.4 + (k + 0.5) * height for row in range(len(groups))]
        axes.barh(places, [group.get(system, math.nan) for group in groups.values()], height, label=system, log=log)
    axes.set_yticks(range(len(groups)), list(groups))
    axes.set(xlabel=label, title=device_name(), ylim=(len(groups) - 0.5, -0.5))
    figure.legend(loc="outside lower center", ncols=min(len(systems), 4), frameon=False)
    figure.savefig(path, dpi=110)
