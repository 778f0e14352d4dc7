"""A chart is data that can draw itself: panels side by side, with a series for each setting."""

import dataclasses
import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from gru_research.core.arguments import checked
from gru_research.core.cloud import as_path
from gru_research.core.errors import UserError, unknown
from gru_research.core.figures import FORMATS, axes_grid, drawable, render
from gru_research.core.files import write_whole
from gru_research.core.text import PathLike

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#332288", "#882255", "#999933", "#000000")
GREY = "#c8c8c8"
# Each colour is used twice: solid, and then dashed or hollow.
STYLED = 2 * len(COLOURS)

# On a "log10" axis the numbers are logarithms, and the ticks show their powers.
AxisScale = Literal["linear", "log", "log10"]

_MOST_SERIES, _MOST_ROWS, _MOST_BESIDE, _COLUMNS, _PANEL_WIDTH = 100, 30, 15, 3, 3.7
# Lines are thinned to keep files small. The chart's data stay whole.
_POINTS_IN_A_FIGURE, _FEWEST_POINTS, _MOST_POINTS = 4000, 20, 200
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def colour(rank: int) -> str:
    """That of the series with this place in `Chart.labels`."""
    return COLOURS[rank % len(COLOURS)] if rank < STYLED else GREY


@dataclasses.dataclass(frozen=True)
class Series:
    """The runs of one setting.

    Attributes:
        x: For lines, the `[N]` places along the axis. For points, each run's own. For rows, empty.
        y: For lines, `[runs, N]` with NaN where a run has no value. Otherwise `[runs]`.
    """

    x: np.ndarray
    y: np.ndarray

    def _over_runs(self, reduce: Callable[..., np.ndarray]) -> np.ndarray:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Where no run has a value.
            return reduce(self.y, axis=0)

    @property
    def mean(self) -> np.ndarray:
        """Over the runs."""
        return self._over_runs(np.nanmean)

    @property
    def band(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and the highest of the runs."""
        return self._over_runs(np.nanmin), self._over_runs(np.nanmax)


@dataclasses.dataclass(frozen=True)
class Panel:
    """One pair of axes.

    Attributes:
        kind: "lines" are means in a band; "points" are single runs; "rows" give each setting a row of dots, along x.
        series: By label.
        levels: Values to mark with a dotted line, such as the score of chance, by name.
    """

    kind: Literal["lines", "points", "rows"]
    title: str
    series: dict[str, Series]
    xlabel: str
    ylabel: str = ""
    xscale: AxisScale = "linear"
    yscale: AxisScale = "linear"
    levels: Mapping[str, float] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Chart:
    """Panels that share a legend. `a + b` puts two charts into one figure. One without data is false.

    Attributes:
        labels: Of the series, in the order that gives them their colours.
    """

    panels: list[Panel]
    labels: list[str]

    def __add__(self, other: "Chart") -> "Chart":
        return Chart(self.panels + other.panels, list(dict.fromkeys(self.labels + other.labels)))

    def __bool__(self) -> bool:
        return bool(self.panels)

    @property
    def is_drawable(self) -> bool:
        """Whether matplotlib's fonts have every character of the labels. If not, numbers stand in for some."""
        return drawable(self.labels) == self.labels

    def figure(self, title: str = "", any_script: bool = False) -> Figure:
        """A matplotlib figure. `any_script` suits an SVG, whose viewer has fonts of its own for the labels."""
        if not self:
            raise UserError("No finished run has data for this chart. One of the probes' needs `probe` first.")
        names = dict(zip(self.labels, self.labels if any_script else drawable(self.labels), strict=True))
        lines = sum(min(len(panel.series), _MOST_SERIES) for panel in self.panels)
        points = int(np.clip(_POINTS_IN_A_FIGURE // lines, _FEWEST_POINTS, _MOST_POINTS))
        columns = 2 if len(self.panels) == 4 else min(len(self.panels), _COLUMNS)
        with axes_grid(math.ceil(len(self.panels) / columns), columns, title, self._panel_size(names)) as (
            figure,
            cells,
        ):
            for axes in cells.flat[len(self.panels) :]:
                axes.remove()
            for axes, panel in zip(cells.flat, self.panels, strict=False):
                _draw(axes, panel, names, points)
            _share_ranges(cells.flat, self.panels)
            self._add_legend(figure, names)
        return figure

    @checked
    def save(self, path: PathLike, title: str = "") -> None:
        """Writes the figure as a PDF, PNG or SVG file, by the ending of `path`."""
        if (kind := os.path.splitext(path)[1][1:].lower()) not in FORMATS:
            raise unknown("kind of picture", kind, FORMATS)
        write_whole(as_path(path), render(self.figure(title, any_script=kind == "svg"), kind))

    def _panel_size(self, names: Mapping[str, str]) -> tuple[float, float]:
        rows = [list(panel.series)[:_MOST_ROWS] for panel in self.panels if panel.kind == "rows"]
        widest = max((len(names[label]) for each in rows for label in each), default=0)
        return _PANEL_WIDTH + 0.06 * max(widest - 8, 0), max([2.9, *(0.9 + 0.17 * len(each) for each in rows)])

    def _add_legend(self, figure: Figure, names: Mapping[str, str]) -> None:
        kinds = {label: panel.kind for panel in self.panels if panel.kind != "rows" for label in panel.series}
        entries = {}
        for rank, label in enumerate(self.labels if len(self.labels) > 1 else ()):
            if label in kinds:
                entries[names[label] if rank < STYLED else "the next best"] = Line2D(
                    [], [], **_style(rank, kinds[label])
                )
        for name in (name for panel in self.panels for name in panel.levels):
            entries[name] = Line2D([], [], color="grey", linestyle=":")
        if not entries:
            return
        (width, height), entry_width = figure.get_size_inches(), 0.6 + 0.06 * max(map(len, entries))
        if len(self.panels) == 1 and kinds and len(entries) <= _MOST_BESIDE:
            place, columns, size = "outside right upper", 1, (_PANEL_WIDTH + entry_width, height)
        else:
            place, columns = "outside lower center", int(np.clip(width / entry_width, 1, len(entries)))
            size = width, height + 0.18 * math.ceil(len(entries) / columns)
        figure.set_size_inches(size)
        legend = figure.legend(list(entries.values()), [""] * len(entries), loc=place, ncols=columns)  # type: ignore[call-overload]
        # Set afterwards, since matplotlib would drop a label that starts with an underscore.
        for text, name in zip(legend.get_texts(), entries, strict=True):
            text.set_text(name)


def _style(rank: int, kind: str) -> dict[str, Any]:
    second = len(COLOURS) <= rank < STYLED
    if kind == "lines":
        return {"color": colour(rank), "linestyle": "--" if second else "-", "linewidth": 1.3}
    face = {"markerfacecolor": "none"} if second else {}
    return {"color": colour(rank), "linestyle": "", "marker": "o", "markersize": 4, "alpha": 0.8, **face}


def _draw(axes: Axes, panel: Panel, names: Mapping[str, str], points: int) -> None:
    ranks = {label: rank for rank, label in enumerate(names)}
    if panel.kind == "rows":
        _draw_rows(axes, dict(list(panel.series.items())[:_MOST_ROWS]), names, ranks)
    elif panel.kind == "points":
        for label, series in panel.series.items():
            axes.plot(series.x, series.y, **_style(ranks[label], "points"))
    else:
        # The first are drawn last, and so lie on top.
        for label in sorted(panel.series, key=ranks.__getitem__)[:_MOST_SERIES][::-1]:
            _draw_line(axes, panel.series[label], ranks[label], points)
    for level in panel.levels.values():
        (axes.axvline if panel.kind == "rows" else axes.axhline)(level, color="grey", linestyle=":")
    axes.set(title=panel.title, xlabel=panel.xlabel, ylabel=panel.ylabel)
    axes.grid(color="#eeeeee")
    axes.set_axisbelow(True)
    _set_scale(axes, "x", panel.xscale, whole=panel.kind == "lines" and panel.xlabel in ("step", "lag", "rank"))
    if panel.kind != "rows":
        _set_scale(axes, "y", panel.yscale)


def _draw_line(axes: Axes, series: Series, rank: int, points: int) -> None:
    shown = np.unique(np.linspace(0, len(series.x) - 1, points).round().astype(int))
    x, mean, low, high = (values[shown] for values in (series.x, series.mean, *series.band))
    axes.plot(x, mean, **_style(rank, "lines"), marker="o" if len(x) < 8 else "", markersize=2.5)
    if rank < STYLED and (low < high).any():
        axes.fill_between(x, low, high, color=colour(rank), alpha=0.15, linewidth=0)


def _draw_rows(axes: Axes, rows: dict[str, Series], names: Mapping[str, str], ranks: Mapping[str, int]) -> None:
    for row, (label, series) in enumerate(rows.items()):
        axes.plot(series.y, np.full(len(series.y), row), **_style(ranks[label], "points"))
    axes.plot([series.mean for series in rows.values()], range(len(rows)), "|", color="black", markersize=10)
    axes.set_yticks(range(len(rows)), [names[label] for label in rows], fontsize=8)
    axes.set_ylim(len(rows) - 0.5, -0.5)


def _power(exponent: float, _: Any = None) -> str:
    return f"{10**exponent:g}" if -2 <= exponent <= 3 else "10" + str(round(exponent)).translate(_SUPERSCRIPTS)


def _set_scale(axes: Any, side: str, scale: AxisScale, whole: bool = False) -> None:
    """Ticks are plain text, since the figures parse no formulas."""
    axis = getattr(axes, f"{side}axis")
    if scale == "log":
        axes.set(**{f"{side}scale": "log"})
        axis.set(major_locator=LogLocator(numticks=7), major_formatter=lambda x, _: _power(math.log10(x)))
        axis.set(minor_locator=LogLocator(subs=[]), minor_formatter=NullFormatter())
    elif scale == "log10":
        # Two ticks at least, which also keeps rounding from being magnified into a slope.
        low, high = axis.get_view_interval()
        if math.floor(high) <= math.ceil(low):
            axes.set(**{f"{side}lim": (math.floor(low), math.ceil(high))})
        axis.set(major_locator=MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]), major_formatter=_power)
    elif whole:
        axis.set(major_locator=MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]), major_formatter=EngFormatter(sep=""))
    else:
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.ticklabel_format(axis=side, useOffset=False)


def _share_ranges(cells: Sequence[Axes], panels: Sequence[Panel]) -> None:
    """Two panels of the same quantity, as before and after training, are there to be compared."""
    pairs = [(axes, panel) for axes, panel in zip(cells, panels, strict=False) if panel.yscale == "log10"]
    if len(pairs) == 2 and pairs[0][1].ylabel == pairs[1][1].ylabel:
        limits = [limit for axes, _ in pairs for limit in axes.get_ylim()]
        for axes, _ in pairs:
            axes.set_ylim(min(limits), max(limits))
