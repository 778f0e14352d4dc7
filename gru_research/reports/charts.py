"""Charts as SVG. Users' text stays out of them: it is in the page around, where the browser chooses its font."""

import collections
import io
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FormatStrFormatter, MaxNLocator, NullFormatter

from gru_research.reports.comparable import UNUSED
from gru_research.reports.records import Group, Score

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#332288", "#882255", "#999933", "#000000")
GREY = "#c8c8c8"

_MOST_CURVES = 100
_MOST_POINTS = 200


def colour(rank: int) -> str:
    """The best groups have colours of their own."""
    return COLOURS[rank] if rank < len(COLOURS) else GREY


def is_logarithmic(score: Score, low: float, high: float) -> bool:
    """Whether an axis from `low` to `high` reads better in logarithms."""
    return not score.maximise and 0 < 30 * low < high


def curves(groups: Sequence[Group], score: Score) -> str | None:
    """A metric against the step: each group's mean, in a band from its lowest run to its highest."""
    series = [
        (rank, table) for rank, group in enumerate(groups[:_MOST_CURVES]) if len(table := _series(group, score.name))
    ]
    if not series:
        return None
    axes = _axes()
    for rank, table in reversed(series):
        steps, mean, low, high = table.T
        axes.plot(steps, mean, color=colour(rank), linewidth=1.4, marker="o" if len(steps) < 12 else "", markersize=3)
        if colour(rank) != GREY and (low < high).any():
            axes.fill_between(steps, low, high, color=colour(rank), alpha=0.15, linewidth=0)
    axes.set_xlabel("step")
    axes.xaxis.set(
        major_locator=MaxNLocator(7, integer=True, steps=[1, 2, 5, 10]), major_formatter=EngFormatter(sep="")
    )
    _scale(axes, "y", np.concatenate([table[:, 1] for _, table in series]), score)
    return _svg(axes)


def scatter(groups: Sequence[Group], key: str, score: Score) -> str | None:
    """Each finished run's score against a numeric setting."""
    pairs = [
        (group.settings[key], value)
        for group in groups
        for value in group.values(score.name)
        if group.settings[key] != UNUSED
    ]
    if not pairs or not all(isinstance(setting, int | float) for setting, _ in pairs):
        return None
    axes, (settings, scores) = _axes(), np.array(pairs, float).T
    axes.plot(settings, scores, "o", color=COLOURS[0], markersize=4, alpha=0.7)
    _scale(axes, "x", settings, Score(key))
    _scale(axes, "y", scores, score)
    return _svg(axes)


def _series(group: Group, name: str) -> np.ndarray:
    """Rows of step, mean, least and most. Neighbouring rows of a long run are averaged, to keep the page small."""
    seen = collections.defaultdict(list)
    for record in group.records:
        for row in record.metrics:
            if np.isfinite(row.get(name, np.nan)):
                seen[row["step"]].append(row[name])
    table = np.array([(step, sum(each) / len(each), min(each), max(each)) for step, each in sorted(seen.items())])
    if len(table) > _MOST_POINTS:
        return np.array([part.mean(axis=0) for part in np.array_split(table, _MOST_POINTS)])
    return table


def _axes() -> Axes:
    figure = Figure(figsize=(5.2, 3.1))
    figure.subplots_adjust(left=0.14, right=0.96, bottom=0.15, top=0.97)
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#eeeeee")
    return axes


def _scale(axes: Any, axis: str, values: np.ndarray, score: Score) -> None:
    if is_logarithmic(score, values.min(), values.max()):
        axes.set(**{f"{axis}scale": "log"})
        getattr(axes, f"{axis}axis").set(major_formatter=FormatStrFormatter("%g"), minor_formatter=NullFormatter())


def _svg(axes: Any) -> str:
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "gru_research"}):
        axes.figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
