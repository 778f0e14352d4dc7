"""A run's findings as text and as files of plots."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from gru_research.core.files import write_whole
from gru_research.core.text import PathLike
from gru_research.probes.curves import Curve
from gru_research.probes.findings import LayerFindings
from gru_research.probes.options import file_suffix
from gru_research.probes.runs import RunFindings
from gru_research.training.directory import RunDirectory

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _power(log10: float) -> str:
    """Ten to that power, which need not fit a float."""
    if not math.isfinite(log10):
        return "0" if log10 == -math.inf else "-"
    exponent = math.floor(log10)
    mantissa, _, carried = f"{10 ** (log10 - exponent):.2e}".partition("e")
    return f"{mantissa}e{exponent + int(carried):+03d}"


def _column(curve: Curve, lags: Sequence[int]) -> list[str]:
    return ["underflow" if curve.lost[lag] else _power(curve.log10[lag]) for lag in lags]


def _gradient_table(findings: RunFindings, layer: str) -> Iterator[str]:
    flow = findings.layers[layer].gradient
    last = len(flow.total.log10) - 1
    lags = sorted({0, last, *(k * 10**p for p in range(len(str(last))) for k in (1, 2, 5) if k * 10**p < last)})
    curves = {"total": flow.total, "carry": flow.carry, "gates": flow.gates}
    if layer == findings.top and 0 in findings.history:
        curves["at step 0"] = findings.history[0].gradient
    if layer in findings.with_attention:
        curves["with attention"] = findings.with_attention[layer].total
    columns = {"lag": list(map(str, lags))} | {name: _column(curve, lags) for name, curve in curves.items()}
    widths = [max(map(len, [name, *column])) for name, column in columns.items()]
    for row in (columns, *zip(*columns.values(), strict=True)):
        yield "  " + "  ".join(text.rjust(width) for text, width in zip(row, widths, strict=True))


def layer_lines(found: LayerFindings) -> Iterator[str]:
    """The main figures of one layer."""
    for k, values in found.log10_singular_values.items():
        smallest = "under 1e-12 of that" if np.isnan(values[-1]) else _power(values[-1])
        yield f"singular values over {k} step{'s' * (k > 1)}: from {_power(values[0])} down to {smallest}"
    if len(found.lyapunov_exponents):
        yield f"largest Lyapunov exponent: {found.lyapunov_exponents[0]:.3g} nats a step"
    if found.has_carry:
        median, longest = np.quantile(found.half_life, [0.5, 1], method="lower")
        yield f"half-life in steps: median {median:.3g}, longest {longest:.3g}"
    else:
        yield "no carry, and so no half-life: every path from one state to the next crosses a recurrent matrix"
    for tap, seen in found.taps.items():
        ends = zip(seen.saturated or (), ("under", "over"), seen.thresholds or (), strict=False)
        yield f"{tap}: mean {seen.mean:.3g}" + "".join(f", {share:.0%} {side} {edge}" for share, side, edge in ends)


def summary(findings: RunFindings) -> str:
    """The main figures, for a terminal."""
    path = ", without attention except in the last column" if findings.with_attention else ""
    lines = [
        f"{findings.title}: loss {findings.loss:.4g} on {findings.sequences} sequence{'s' * (findings.sequences > 1)}",
        f"\nGradient norm in {findings.top}{path}",
        *_gradient_table(findings, findings.top),
    ]
    if (last := list(findings.layers)[-1]).rpartition("/")[0] != findings.top.rpartition("/")[0]:
        lines += [f"\nGradient norm in {last}", *_gradient_table(findings, last)]
    for name, found in findings.layers.items():
        lines += [f"\n{name}", *(f"  {line}" for line in layer_lines(found))]
    return "\n".join(lines)


def _history_panels(findings: RunFindings) -> dict[str, dict[str, Curve]]:
    probed = f"{findings.parameters} parameters"
    curves = {f"step {step:,}": x.gradient for step, x in findings.history.items()} | {probed: findings.gradient.total}
    if not findings.with_attention:
        return {findings.top: curves}
    attending = {f"step {step:,}": x.with_attention for step, x in findings.history.items() if x.with_attention}
    return {
        f"{findings.top}, without attention": curves,
        f"{findings.top}, with attention": attending | {probed: findings.with_attention[findings.top].total},
    }


def save_plots(findings: RunFindings, folder: PathLike, kind: str = "png") -> list[str]:
    """Writes the figures as "png", "pdf" or "svg", and returns the files' names.

    Names tell of surgery and other changes, so that such plots stand beside the plain ones.
    """
    # matplotlib is slow to import.
    from gru_research.core.figures import render
    from gru_research.probes import plots

    path, layers, title = RunDirectory(folder).path, findings.layers, findings.title
    path.mkdir(parents=True, exist_ok=True)
    figures: dict[tuple[str, str], Figure] = {
        ("gradient", kind): plots.gradient_figure(layers, title, findings.with_attention),
        ("training", kind): plots.history_figure(_history_panels(findings), title),
        ("jacobian", kind): plots.jacobian_figure(layers, title),
        ("gates", kind): plots.gates_figure(layers, title),
    }
    if any(layer.taps for layer in layers.values()):
        # Words may be in any script, which only the viewer of an SVG has the fonts for.
        for each in dict.fromkeys([kind, "svg"] if findings.words else [kind]):
            heat_map = plots.sequence_figure(layers, title, findings.layer_words, any_script=each == "svg")
            figures["heat_map", each] = heat_map
    suffix = file_suffix(findings.parameters, findings.changes)
    names = [f"{name}{suffix}.{each}" for name, each in figures]
    for name, ((_, each), figure) in zip(names, figures.items(), strict=True):
        write_whole(path / name, render(figure, each))
    return names
