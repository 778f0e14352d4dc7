"""Timing, tables and plots that every benchmark shares."""

import importlib.metadata
import math
import os
import platform
import re
import shlex
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

RESULTS = Path(__file__).resolve().parents[2] / "docs" / "results"
# Compiler options for a program whose speed hardly matters. Tuning is most of the time that compiling takes on a GPU.
UNTUNED = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}


class Contender(NamedTuple):
    """One system, ready to be timed.

    Attributes:
        call: Starts the work once.
        wait: Given the last result of `call`, returns when the device has finished.
        compile_seconds: Tracing and compiling, or capturing a graph; None for a system that does neither.
        peak_bytes: Arguments, results and temporaries of one call; None where the system cannot tell.
    """

    call: Callable[[], Any]
    wait: Callable[[Any], Any] = jax.block_until_ready
    compile_seconds: float | None = None
    peak_bytes: int | None = None


def compiled(function: Callable[..., Any], *arguments: Any, options: Mapping[str, Any] | None = None) -> Contender:
    """A JAX function, compiled for these arguments. Its memory is the compiler's own account."""
    start = time.perf_counter()
    executable = jax.jit(function).lower(*arguments).compile(options and dict(options))
    seconds = time.perf_counter() - start
    use: Any = executable.memory_analysis()
    peak = use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes - use.alias_size_in_bytes
    return Contender(lambda: executable(*arguments), jax.block_until_ready, seconds, peak)


def seconds_per_call(contender: Contender, calls: int = 1) -> float:
    """The mean over `calls` calls in a row, with one wait at the end."""
    start = time.perf_counter()
    for _ in range(calls):
        result = contender.call()
    contender.wait(result)
    return (time.perf_counter() - start) / calls


def median_ms(contenders: Mapping[str, Contender], repeats: int = 7, sample_seconds: float = 0.02) -> dict[str, float]:
    """Milliseconds a call, after one call to warm up.

    The contenders take turns, so that a change in the machine's load falls on all of them alike. Quick ones are
    called several times a sample, so that waiting for the device is a small share of it.
    """
    for contender in contenders.values():
        seconds_per_call(contender)
    calls = dict.fromkeys(contenders, 1)
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, contender in contenders.items():
            samples[name].append(seconds_per_call(contender, calls[name]))
            calls[name] = math.ceil(sample_seconds / min(samples[name]))
    return {name: 1e3 * statistics.median(seconds) for name, seconds in samples.items()}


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
