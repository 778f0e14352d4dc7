"""What the experiments on cells share: arms of several seeds each, their tables and their figures."""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.measure import RESULTS, markdown_table, provenance
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gru_research import Config, run_sweep
from gru_research.core import runtime
from gru_research.probes.plots import render
from gru_research.sweeps.plan import Point
from gru_research.training.directory import RunDirectory

Key = TypeVar("Key")


def train_arms(config: Config, sweep: Sequence[Mapping[str, Any]], arms: Sequence[Key]) -> dict[Key, list[Point]]:
    """Trains `sweep` in the folder that the command line names. It lists each of `arms` in turn, seed by seed."""
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("--workdir", required=True, help="The sweep's folder. What is finished there is kept.")
    runtime.prepare()
    points = run_sweep(config, sweep, parser.parse_args().workdir)
    # Divergence is a result, and any other failure is not.
    if failed := [point for point in points if point.pending]:
        sys.exit(f"{failed[0].name} did not finish: {failed[0].error}")
    seeds = len(points) // len(arms)
    return {arm: points[k * seeds : (k + 1) * seeds] for k, arm in enumerate(arms)}


def scores(points: Sequence[Point], name: str) -> list[float]:
    """One entry of `results.json` for each seed; NaN for a run that diverged."""
    return [point.results[name] if point.results else math.nan for point in points]


def validation(point: Point) -> dict[int, float]:
    """The validation loss by step."""
    return {row["step"]: row["valid_loss"] for row in RunDirectory(point.workdir).metrics() if "valid_loss" in row}


def steps_to_reach(points: Sequence[Point], loss: float) -> str:
    """For each seed, the first step with a validation loss under `loss`."""
    reached = (next((step for step, x in validation(point).items() if x < loss), None) for point in points)
    return ", ".join("never" if step is None else str(step) for step in reached)


def spread(values: Sequence[float], digits: int) -> str:
    """The mean and standard deviation over seeds, and how many diverged."""
    finite = [value for value in values if math.isfinite(value)]
    parts = [f"{statistics.mean(finite):.{digits}f}"] if finite else []
    parts += [f"± {statistics.stdev(finite):.{digits}f}"] if len(finite) > 1 else []
    parts += [f"({len(values) - len(finite)} diverged)"] if len(finite) < len(values) else []
    return " ".join(parts)


def size(points: Sequence[Point]) -> str:
    """An arm's width, with its number of parameters."""
    results = RunDirectory(points[0].workdir).results() or {}
    return f"{points[0].config.model.hidden_size} ({results['parameters']:,})"


def draw_seeds(axes: Axes, arms: Mapping[str, Sequence[float]], label: str) -> None:
    """A row for each arm, with a dot for each seed and a bar at their mean."""
    for row, values in enumerate(arms.values()):
        axes.plot(values, [row] * len(values), "o", color="C0", alpha=0.6, markersize=4)
        axes.plot(sum(values) / len(values), row, "|", color="black", markersize=11)
    axes.set_yticks(range(len(arms)), list(arms))
    axes.set(xlabel=label, ylim=(len(arms) - 0.5, -0.5))
    axes.grid(axis="y", color="0.92")


def logarithmic(axes: Axes, side: str = "y") -> None:
    """A log scale with plain labels, since the figures parse no formulas."""
    axes.set(**{f"{side}scale": "log"})
    getattr(axes, f"{side}axis").set(major_formatter=lambda x, _: f"{x:g}".replace("e-0", "e-"), minor_formatter="")


def publish(figure: Figure, *tables: Sequence[Mapping[str, object]]) -> None:
    """Writes the running experiment's tables and figure to `docs/results`, under its name."""
    name = Path(sys.argv[0]).stem
    text = "\n\n".join([*map(markdown_table, tables), provenance(f"python experiments/{name}.py --workdir=DIR")])
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.md").write_text(f"{text}\n\n![]({name}.png)\n", encoding="utf-8")
    (RESULTS / f"{name}.png").write_bytes(render(figure, "png"))
    print(f"{text}\n\nThis took {time.process_time() / 60:.1f} CPU-minutes.")
