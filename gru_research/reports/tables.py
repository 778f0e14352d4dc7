"""Rows of seeds that compare with each other, and those as LaTeX."""

import math
import re
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from scipy.special import stdtrit

from gru_research.reports.labels import rounded, short_key, title_of
from gru_research.reports.records import Group, Score, ranked, swept_keys

CONFIDENCE = 0.95

_COMMANDS = {"\\": "textbackslash", "^": "textasciicircum", "~": "textasciitilde", "<": "textless", ">": "textgreater"}
_ESCAPES = {character: f"\\{command}{{}}" for character, command in (_COMMANDS | {"|": "textbar"}).items()}
_ESCAPES |= {character: f"\\{character}" for character in "#$%&_{}"}
# These would join in ligatures, or pass for an argument of the line break before them.
_ESCAPES |= {character: f"{{{character}}}" for character in "[]*"} | {
    character: f"{character}{{}}" for character in "-!?'`"
}
_ESCAPES['"'] = "\\texttt{\\char34}"


class Difference(NamedTuple):
    """A difference of two means, and its 95% interval if each is of two seeds or more."""

    mean: float
    interval: tuple[float, float] | None


def difference(values: Sequence[float], others: Sequence[float]) -> Difference:
    """The mean of `values` less that of `others`, with Welch's interval, which assumes no equal variances."""
    mean = statistics.fmean(values) - statistics.fmean(others)
    if min(len(values), len(others)) < 2:
        return Difference(mean, None)
    variances = [statistics.variance(each) / len(each) for each in (values, others)]
    if not (total := sum(variances)):
        return Difference(mean, (mean, mean))
    freedom = 1 / sum((x / total) ** 2 / (len(each) - 1) for x, each in zip(variances, (values, others), strict=True))
    margin = float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(total)
    return Difference(mean, (mean - margin, mean + margin))


class ScoreTable(NamedTuple):
    """The runs on one task and its data.

    Attributes:
        title: What sets it apart from the other tables of its study; empty for the only one.
        score: What ranks the rows.
        rows: The seeds of each setting by label, best first.
    """

    title: str
    score: Score
    rows: dict[str, Group]

    @property
    def everything(self) -> Group:
        """All its runs."""
        return Group({}, [run for row in self.rows.values() for run in row.records])

    @property
    def keys(self) -> list[str]:
        """The settings in which its rows differ."""
        return [key for key in swept_keys(self.everything.records) if key != "seed"]

    @property
    def scores(self) -> list[str]:
        """Its `score`, and the same on the test set, as far as the runs have them."""
        names = dict.fromkeys((self.score.name, self.score.name.replace("valid_", "test_", 1)))
        return [name for name in names if self.everything.values(name)]

    @property
    def runs(self) -> list[Any]:
        """Row by row, and the best of each first. So the best run of the best settings leads, and not the luckiest."""
        singles = ([Group({}, [run]) for run in row.records] for row in self.rows.values())
        return [single.records[0] for row in singles for single in ranked(row, self.score)]

    def from_best(self, label: str, name: str) -> Difference | None:
        """How a row's result differs from the best row's. None for that row, and for one on other data."""
        row, best = self.rows[label], next(iter(self.rows.values()))
        comparable = row is not best and row.records[0].problem == best.records[0].problem
        values = row.values(name), best.values(name)
        return difference(*values) if comparable and all(values) else None

    def latex(self) -> str:
        """A `tabular`, which needs the package booktabs."""
        keys, scores = self.keys, self.scores
        compared = scores[-1:] if len(self.rows) > 1 else []
        head = [*(escaped(short_key(key)) for key in keys), "seeds", *(escaped(title_of(name)) for name in scores)]
        head += ["from the best [95\\%]"] * len(compared)
        lines = [f"\\begin{{tabular}}{{{'l' * len(keys)}{'r' * (len(head) - len(keys))}}}", "\\toprule"]
        if self.title:
            lines.append(f"\\multicolumn{{{len(head)}}}{{l}}{{{escaped(self.title)}}} \\\\")
        lines += [_line(head), "\\midrule"]
        for label, row in self.rows.items():
            cells = [escaped("default" if row.settings[key] is None else str(row.settings[key])) for key in keys]
            cells.append(str(row.finished) + (f" of {len(row.records)}" if row.finished < len(row.records) else ""))
            cells += [_spread(row, name) for name in scores]
            lines.append(_line(cells + [_difference(self.from_best(label, name)) for name in compared]))
        return "\n".join([*lines, "\\bottomrule", "\\end{tabular}", ""])


def escaped(text: str) -> str:
    """`text` as LaTeX that prints it, on one line."""
    return "".join(_ESCAPES.get(character, character) if character.isprintable() else " " for character in text)


def _line(cells: Sequence[str]) -> str:
    return " & ".join(cells) + " \\\\"


def _math(value: float, figures: int = 4) -> str:
    plain = rounded(value, figures).replace(",", "{,}")
    return re.sub(r"e([-+]\d+)", lambda found: f" \\times 10^{{{int(found[1])}}}", plain)


def _spread(row: Group, name: str) -> str:
    if not (spread := row.spread(name)):
        return "--"
    return f"${_math(spread.mean)}" + ("$" if spread.deviation is None else f" \\pm {_math(spread.deviation, 2)}$")


def _difference(found: Difference | None) -> str:
    if not found:
        return "--"
    interval = f" $[{_math(found.interval[0], 2)},\\ {_math(found.interval[1], 2)}]$" if found.interval else ""
    return f"${'+' * (found.mean > 0)}{_math(found.mean, 2)}${interval}"
