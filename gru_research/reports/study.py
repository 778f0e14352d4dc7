"""`Study`: the runs of a folder, compared over their seeds."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from gru_research.core.arguments import checked
from gru_research.core.errors import UserError, unknown
from gru_research.core.text import PathLike
from gru_research.probes import measures
from gru_research.probes.curves import Curve
from gru_research.probes.options import ProbeOptions
from gru_research.reports import records
from gru_research.reports.charts import AxisScale, Chart, Panel, Series
from gru_research.reports.labels import NAME, short_labels, title_of
from gru_research.reports.record import Record, binned
from gru_research.reports.records import Group
from gru_research.reports.tables import ScoreTable

# A run's line, from x to y; or None if it has none.
Line = Mapping[Any, float] | None

_MOST_TABLES = 9
_QUANTILES = np.linspace(0, 1, 41)
_BASELINES = {"memoryless": "without memory", "chance": "chance"}


@dataclasses.dataclass(frozen=True)
class Study:
    """Runs, grouped into `tables` by task and data, and into rows by their other settings.

    Some methods choose runs, and return another study. Others return a `Chart`, with a panel for each table.

    Attributes:
        runs: Every run. Only those that have finished count in statistics and in the probes' charts.
    """

    runs: list[Record]
    _table_keys: tuple[str, ...] | None = None
    _names: tuple[str, ...] = ()

    @functools.cached_property
    def tables(self) -> list[ScoreTable]:
        """One for each task and its data, or for each task if that would give more than nine."""
        keys = [key for key in records.swept_keys(self.runs) if key != "seed" and key != NAME]
        parts = self._parts()
        common = [key for key in keys if all(len({run.settings.get(key) for run in part}) == 1 for part in parts)]
        (titles,) = short_labels([[part[0].settings for part in parts]], self._table_keys or common)
        keys += [NAME] * bool(self._names)
        scores = list(map(records.main_score, parts))
        rows = [records.ranked(records.grouped(part, keys), score) for part, score in zip(parts, scores, strict=True)]
        labels = short_labels([[row.settings for row in each] for each in rows], keys)
        return [
            ScoreTable(title if len(parts) > 1 else "", score, dict(zip(names, groups, strict=True)))
            for title, score, names, groups in zip(titles, scores, labels, rows, strict=True)
        ]

    def _parts(self) -> list[list[Record]]:
        if self._table_keys is not None:
            return [group.records for group in records.grouped(self.runs, self._table_keys)]
        ordered = [run for group in records.grouped(self.runs, ["data.task", "data.length"]) for run in group.records]
        parts = binned(ordered, lambda run: run.problem)
        return list((parts if len(parts) <= _MOST_TABLES else binned(ordered, lambda r: r.problem[0])).values())

    @functools.cached_property
    def labels(self) -> list[str]:
        """Those of all rows: as `named` gave them, or else by their mean rank. The order sets the colours."""
        ranks = [(label, k, row) for table in self.tables for k, (label, row) in enumerate(table.rows.items())]

        def place(each: list[tuple[str, int, Group]]) -> tuple[int, float]:
            name = each[0][2].settings.get(NAME)
            return self._names.index(name) if name else 0, sum(rank for _, rank, _ in each) / len(each)

        by_label = binned(ranks, lambda each: each[0])
        return sorted(by_label, key=lambda label: place(by_label[label]))

    def latex(self) -> str:
        """The tables: means and sample standard deviations over seeds, and differences from the best row."""
        note = "% Needs \\usepackage{booktabs}. Mean and sample standard deviation over seeds, best row first.\n"
        return note + "\n\\medskip\n\n".join(table.latex() for table in self.tables)

    # Choosing runs.

    def __add__(self, other: "Study") -> "Study":
        """The runs of both. To compare two ways of probing the same runs, give each a name first."""
        return Study(self.runs + other.runs, self._table_keys, tuple(dict.fromkeys(self._names + other._names)))

    def _check_keys(self, keys: Sequence[str]) -> None:
        known = {key for run in self.runs for key in run.settings}
        if wrong := [key for key in keys if key not in known]:
            raise unknown("setting", wrong[0], known)

    def _with_runs(self, runs: list[Record], wanted: object) -> Self:
        if not runs:
            raise UserError(f"No run has the settings {wanted}.")
        return dataclasses.replace(self, runs=runs)

    @checked
    def where(self, settings: Mapping[str, Any]) -> Self:
        """The runs that have these settings."""
        self._check_keys(list(settings))
        return self._with_runs([run for run in self.runs if run.has(settings)], settings)

    @checked
    def named(self, names: Mapping[str, Mapping[str, Any]]) -> Self:
        """The runs that have the settings of one of `names`, labelled by it. Of several, the most specific counts."""
        by_size, runs = sorted(names, key=lambda name: -len(names[name])), []
        for run in self.runs:
            if name := next((name for name in by_size if run.has(names[name])), None):
                others = {key: value for key, value in run.settings.items() if key != NAME}
                runs.append(dataclasses.replace(run, settings={NAME: name} | others))
        return dataclasses.replace(self._with_runs(runs, list(names.values())), _names=tuple(names))

    @checked
    def best_of(self, *keys: str) -> Self:
        """For each row, only the values of `keys` that did best on validation, as when a learning rate is tuned."""
        self._check_keys(keys)
        runs = []
        for table in self.tables:
            rivals = binned(table.rows.values(), lambda row: repr(row.settings | dict.fromkeys(keys)))
            runs += [run for best, *_ in rivals.values() for run in best.records]
        return dataclasses.replace(self, runs=runs)

    @checked
    def by(self, *keys: str) -> Self:
        """With a table, and so a panel, for each value of `keys`. With no keys, one for everything."""
        self._check_keys(keys)
        return dataclasses.replace(self, _table_keys=keys)

    def probed(self, **options: Any) -> Self:
        """With the findings that these options of `probe` left, such as `clamp` or `parameters`, as the plain ones."""
        return self.with_findings(ProbeOptions.of(options).suffix)

    def with_findings(self, suffix: str) -> Self:
        """`probed`, by the suffix of the findings' files."""
        runs = [dataclasses.replace(run, findings={"": run.findings.get(suffix)}, history={}) for run in self.runs]
        return dataclasses.replace(self, runs=runs) if suffix else self

    # Charts.

    def _chart(self, panel: Callable[[ScoreTable], Panel], heading: str = "") -> Chart:
        panels = [panel(table) for table in self.tables]
        titled = (dataclasses.replace(x, title=": ".join(filter(None, (x.title, heading)))) for x in panels if x.series)
        return Chart(list(titled), self.labels)

    @staticmethod
    def _lines(table: ScoreTable, line: Callable[[Record], Line]) -> dict[str, Series]:
        found = {}
        for label, row in table.rows.items():
            lines = [each for run in row.records if (each := line(run))]
            x = sorted({place for each in lines for place in each})
            y = np.array([[each.get(place, math.nan) for place in x] for each in lines], float)
            if np.isfinite(y).any():
                found[label] = Series(np.array(x), y)
        return found

    def _of_layer(self, layer: str | None, values: Callable[[Any], Any], x: Any, heading: str, **axes: Any) -> Chart:
        """Lines of the `values` of a layer's findings, at the places `x` or, if that is a number, counting from it."""
        known = {name for run in self.runs for name in (run.probed or {}).get("layers", ())}
        if layer and known and layer not in known:
            raise unknown("layer", layer, known)

        def line(run: Record) -> Line:
            found = run.probed and run.probed["layers"].get(layer or run.probed["top"])
            y = values(found) if found else []
            return dict(enumerate(y, x) if isinstance(x, int) else zip(x, y, strict=False))

        heading = ", ".join(filter(None, (layer, heading)))
        return self._chart(lambda table: Panel("lines", table.title, self._lines(table, line), **axes), heading)

    @checked
    def curve(self, name: str | None = None) -> Chart:
        """A figure of `metrics.jsonl` against the step, by default the score. Unfinished runs count too."""

        def panel(table: ScoreTable) -> Panel:
            key = name or table.score.name
            series = self._lines(table, lambda run: {row["step"]: row[key] for row in run.metrics if key in row})
            scale = _scale(table, key, [each.mean for each in series.values()])
            return Panel("lines", table.title, series, "step", title_of(key), yscale=scale, levels=_levels(table, key))

        return self._chart(panel)

    @checked
    def gradient(self, step: int | None = None, layer: str | None = None) -> Chart:
        """The gradient against lag, as log10 of its share of that at lag 0.

        Args:
            step: 0, or a step that `--probe` recorded, in the top layer. By default, the parameters that were probed.
            layer: By default the top one.
        """
        axes: dict[str, Any] = {"xlabel": "lag", "ylabel": "gradient's norm, relative to lag 0", "yscale": "log10"}
        if step is None:
            which = {run.probed["parameters"] for run in self.runs if run.probed}
            heading = "at initialisation" if which == {"initial"} else "after training"
            return self._of_layer(layer, lambda found: measures.relative(Curve.from_json(found)), 0, heading, **axes)
        if layer:
            raise UserError('Only the top layer is kept by step. For another at step 0, probe parameters="initial".')

        def line(run: Record) -> Line:
            return dict(enumerate(measures.relative(run.gradients[step]))) if step in run.gradients else None

        heading = f"at step {step:,}" if step else "at initialisation"
        return self._chart(lambda table: Panel("lines", table.title, self._lines(table, line), **axes), heading)

    def gradient_in_training(self) -> Chart:
        """log10 of the share of the gradient that reaches the last lag, against the step. It needs `--probe`."""

        def line(run: Record) -> Line:
            return {k: measures.relative(curve)[-1] for k, curve in run.gradients.items()} if run.history else None

        axes: dict[str, Any] = {"xlabel": "step", "ylabel": "gradient left at the last lag", "yscale": "log10"}
        return self._chart(lambda table: Panel("lines", table.title, self._lines(table, line), **axes))

    @checked
    def carry_share(self, layer: str | None = None) -> Chart:
        """The carry's share of the gradient against lag."""
        return self._of_layer(layer, measures.carry_share, 0, "", xlabel="lag", ylabel=title_of("carry_share"))

    @checked
    def half_lives(self, layer: str | None = None) -> Chart:
        """log10 of the units' half-lives, from the shortest to the longest."""

        def quantiles(found: dict[str, Any]) -> Any:
            lives = measures.stored_half_lives(found)
            with np.errstate(divide="ignore"):
                return np.log10(np.quantile(lives, _QUANTILES, method="lower")) if len(lives) else []

        axes = {"xlabel": "share of units, from the quickest", "ylabel": "half-life, steps", "yscale": "log10"}
        return self._of_layer(layer, quantiles, _QUANTILES, "", **axes)

    @checked
    def lyapunov_exponents(self, layer: str | None = None) -> Chart:
        """From the largest."""
        axes = {"xlabel": "rank", "ylabel": "Lyapunov exponent, nats a step"}
        return self._of_layer(layer, measures.stored_exponents, 1, "", **axes)

    @checked
    def dots(self, name: str | None = None) -> Chart:
        """A result or a measure, by default the test score, as a row of seeds for each setting."""

        def panel(table: ScoreTable) -> Panel:
            key = name or [table.score.name, *table.scores][-1]
            labels = [label for label in self.labels if label in table.rows] if self._names else list(table.rows)
            series = {x: Series(np.zeros(0), np.array(y)) for x in labels if (y := table.rows[x].values(key))}
            scale = _scale(table, key, [each.y for each in series.values()])
            return Panel("rows", table.title, series, title_of(key), xscale=scale, levels=_levels(table, key))

        return self._chart(panel)

    @checked
    def against(self, x: str, y: str | None = None) -> Chart:
        """A point for each run. `x` and `y` name results, measures or numeric settings; `y` is by default the score."""

        def panel(table: ScoreTable) -> Panel:
            key, series = y or table.score.name, {}
            for label, row in table.rows.items():
                pairs = [(run.result(x), run.result(key)) for run in row.records]
                if pairs := [pair for pair in pairs if None not in pair]:
                    series[label] = Series(*np.array(pairs, float).T)
            xscale = _scale(table, x, [each.x for each in series.values()])
            yscale = _scale(table, key, [each.y for each in series.values()])
            return Panel("points", table.title, series, title_of(x), title_of(key), xscale, yscale, _levels(table, key))

        return self._chart(panel)


def _scale(table: ScoreTable, name: str, values: Sequence[np.ndarray]) -> AxisScale:
    finite = np.concatenate([np.zeros(0), *(x[np.isfinite(x)] for x in values)])
    is_bounded = name in ("carry_share", "saturation") or (table.score.maximise and name in table.scores)
    return "log" if len(finite) and not is_bounded and records.spans_decades(finite.min(), finite.max()) else "linear"


def _levels(table: ScoreTable, name: str) -> dict[str, float]:
    """What trivial models score, if the task says so and it is the same for every run."""
    metric = name.removeprefix("valid_").removeprefix("test_")
    found = {words: set(table.everything.values(f"{kind}_{metric}")) for kind, words in _BASELINES.items()}
    return {words: values.pop() for words, values in found.items() if len(values) == 1}


@checked
def read_study(workdir: PathLike) -> Study:
    """The runs in a sweep's folder, or one run, with what `probe` has stored about their present parameters.

    >>> read_study("runs/cells").where({"model.layers": 1}).gradient().save("gradient.pdf")
    """
    return Study(records.read_records(workdir))
