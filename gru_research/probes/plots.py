"""Figures of findings. Each takes layers by name, and gives them a row each."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gru_research.core.arguments import checked
from gru_research.core.figures import Margins, axes_grid, drawable
from gru_research.probes.curves import Curve, Flow
from gru_research.probes.findings import LayerFindings

Layers = Mapping[str, LayerFindings]

_MOST_WORDS = 80
_GAPS = {"zero": "exactly 0", "underflow": "underflows", "not_finite": "not finite"}


def draw_curve(axes: Axes, curve: Curve, label: str, **style: Any) -> None:
    """One gradient against lag. Where it has no logarithm there is a gap, and the legend says why."""
    gaps = np.where(np.isfinite(curve.log10), "", curve.status)
    notes = []
    for status, words in _GAPS.items():
        lags = np.flatnonzero(gaps == status)
        if len(lags) > 1 and len(lags) == len(gaps) - lags[0]:
            notes.append(f"{words} from lag {lags[0]}")
        elif len(lags):
            notes.append(f"{words} at lag {lags[0]}" if len(lags) == 1 else f"{words} at {len(lags)} lags")
    label += f" ({', '.join(notes)})" if notes else ""
    shown = np.where(gaps == "", curve.log10, np.nan)
    axes.plot(shown, label=label, marker="." if (gaps == "").sum() < 3 else "", **style)
    axes.set(xlabel="lag", ylabel="log10 of the gradient's norm", xlim=(0, max(len(shown) - 1, 1)))
    axes.locator_params(axis="x", integer=True, nbins=5)
    axes.locator_params(axis="y", nbins=5)
    axes.ticklabel_format(axis="y", useOffset=False)


def keep_flat_curves_flat(axes: Axes) -> None:
    """Shows at least one decade, so that rounding is not magnified into a slope."""
    low, high = axes.get_ylim()
    margin = max(1 - (high - low), 0) / 2
    axes.set_ylim(low - margin, high + margin)


@checked
def gradient_figure(layers: Layers, title: str = "", with_attention: Mapping[str, Flow] | None = None) -> Figure:
    """The gradient against lag, and its split into the carry and the gates."""
    with axes_grid(len(layers), 2, title, margins=Margins()) as (figure, rows):
        for (whole, parts), (name, found) in zip(rows, layers.items(), strict=True):
            attending = (with_attention or {}).get(name)
            draw_curve(whole, found.gradient.total, "without attention" if attending else "total", color="black")
            if attending:
                draw_curve(whole, attending.total, "with attention", color="C2")
            draw_curve(parts, found.gradient.total, "total", color="black", alpha=0.3, linewidth=4)
            if found.has_carry:
                draw_curve(parts, found.gradient.carry, "along the carry")
                draw_curve(parts, found.gradient.gates, "through the gates")
            for axes, heading in ((whole, name), (parts, f"{name}, {'by path' if found.has_carry else 'no carry'}")):
                keep_flat_curves_flat(axes)
                axes.set_title(heading)
                axes.legend()
    return figure


@checked
def history_figure(panels: Mapping[str, Mapping[str, Curve]], title: str = "") -> Figure:
    """For each panel, gradients by label from the earliest to the latest. The legend names a few of many."""
    with axes_grid(1, len(panels), title, margins=Margins()) as (figure, (row,)):
        for axes, (heading, curves) in zip(row, panels.items(), strict=True):
            colours = matplotlib.colormaps["viridis"](np.linspace(0.85, 0, len(curves)))
            named = set(np.linspace(0, len(curves) - 1, 7).round())
            for k, (label, curve) in enumerate(curves.items()):
                draw_curve(axes, curve, label if k in named else "_", color=colours[k])
            keep_flat_curves_flat(axes)
            axes.set_title(heading)
            axes.legend()
    return figure


@checked
def jacobian_figure(layers: Layers, title: str = "") -> Figure:
    """Singular values over k steps, and Lyapunov exponents."""
    with axes_grid(len(layers), 2, title, margins=Margins()) as (figure, rows):
        for (left, right), (name, found) in zip(rows, layers.items(), strict=True):
            for k, values in found.log10_singular_values.items():
                zero = " (all 0)" if np.isneginf(values[0]) else ""
                left.plot(np.arange(len(values)) + 1, values, ".", markersize=3, label=f"k = {k}{zero}")
            right.plot(np.arange(len(found.lyapunov_exponents)) + 1, found.lyapunov_exponents, "o", markersize=3)
            left.set(title=f"{name}, over k steps", xlabel="rank", ylabel="log10 of the singular value")
            right.set(title=name, xlabel="rank", ylabel="Lyapunov exponent, nats a step")
            for axes in (left, right):
                axes.axhline(0, color="grey", linewidth=0.5)
                axes.locator_params(axis="x", integer=True, nbins=5)
                axes.locator_params(axis="y", nbins=4)
            if found.log10_singular_values:
                left.legend()
    return figure


def _draw_half_lives(axes: Axes, found: LayerFindings) -> None:
    if not found.has_carry:
        axes.text(0.5, 0.5, "no carry,\nand so no half-life", ha="center", va="center")
        axes.set_axis_off()
        return
    finite = found.half_life[np.isfinite(found.half_life) & (found.half_life > 0)]
    axes.plot(np.log10(np.sort(finite)), ".", markersize=3)
    counts = {"are 0": (found.half_life == 0).sum(), "are infinite": np.isposinf(found.half_life).sum()}
    notes = "".join(f"; {count} {words}" for words, count in counts.items() if count)
    axes.set(title="half-life", xlabel=f"units, sorted{notes}", ylabel="log10 of steps")


@checked
def gates_figure(layers: Layers, title: str = "") -> Figure:
    """A histogram of each tap, and the units' half-lives."""
    taps = max((len(found.taps) for found in layers.values()), default=0)
    with axes_grid(len(layers), 1 + taps, title, (2.7, 2.3), Margins()) as (figure, rows):
        for (*histograms, last), (name, found) in zip(rows, layers.items(), strict=True):
            for axes, (tap, seen) in zip(histograms, found.taps.items(), strict=False):
                axes.stairs(seen.shares, seen.edges, fill=True)
                saturated = f": {sum(seen.saturated):.0%} saturated" if seen.saturated else ""
                axes.set(title=tap + saturated, xlabel="value")
                axes.locator_params(nbins=3)
            for axes in histograms[len(found.taps) :]:
                axes.set_axis_off()
            _draw_half_lives(last, found)
            if histograms:
                histograms[0].set_ylabel(f"{name}\nshare of values")
    return figure


def _draw_heat_maps(column: Sequence[Axes], found: LayerFindings, words: Sequence[str], any_script: bool) -> None:
    # One order of units in every map: from the longest memory to the shortest.
    order, used = np.argsort(-found.half_life, kind="stable"), column[: len(found.taps)]
    for axes in column[len(used) :]:
        axes.set_axis_off()
    for axes, (tap, values) in zip(used, found.first_sequence.items(), strict=True):
        low, high = found.taps[tap].edges[[0, -1]]
        is_sorted = found.has_carry and values.shape[1] == len(order)
        by_unit = (values.T[order] if is_sorted else values.T).astype(float)
        colours = {"cmap": "RdBu_r" if low == -high else "viridis", "vmin": low, "vmax": high}
        image = axes.imshow(by_unit, aspect="auto", interpolation="nearest", **colours)
        axes.figure.colorbar(image, cax=axes.inset_axes((1.01, 0, 0.015, 1)), ticks=[low, high], format="%.2g")
        axes.set(ylabel=f"{tap}\nunits{', slowest first' * is_sorted}", yticks=[])
        if axes is not used[-1]:
            axes.set_xticks([])
    labels = [] if len(words) > _MOST_WORDS else list(words) if any_script else drawable(words)
    for axes in used[-1:]:
        if labels:
            axes.set_xticks(range(len(labels)), labels, rotation=90)
        if labels != list(words) or not labels:
            axes.set_xlabel("#N: no installed font has this word; the SVG shows it" if labels else "step")


@checked
def sequence_figure(
    layers: Layers, title: str = "", words: Mapping[str, Sequence[str]] | None = None, any_script: bool = False
) -> Figure:
    """A heat map of each tap over the first sequence, whose `words` go by layer.

    `any_script` suits an SVG, whose viewer has its own fonts.
    """
    words, taps = words or {}, max([1, *(len(found.taps) for found in layers.values())])
    longest = max([0, *(len(each) for each in words.values() if len(each) <= _MOST_WORDS)])
    # Words can be of any length, so with them the layout has to follow the labels.
    margins = None if longest else Margins(left=0.5, right=0.6, bottom=0.42, top=0.2)
    with axes_grid(taps, len(layers), title, (max(5.0, 0.2 * longest), 1.9), margins) as (figure, rows):
        for column, (name, found) in zip(rows.T, layers.items(), strict=True):
            _draw_heat_maps(column, found, words.get(name, ()), any_script)
            column[0].set_title(name)
    return figure
