"""The report's HTML page, which needs no other file."""

import base64
import collections
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import jinja2
import matplotlib.figure
from etils import epath

from gru_research.core.figures import render
from gru_research.probes.measures import TITLES
from gru_research.reports import charts, records
from gru_research.reports.attention import attention_maps
from gru_research.reports.comparable import UNUSED
from gru_research.reports.figures import PlacedChart
from gru_research.reports.labels import rounded, title_of
from gru_research.reports.record import binned
from gru_research.reports.records import Group, Score
from gru_research.reports.study import Study
from gru_research.reports.tables import ScoreTable
from gru_research.sweeps.plan import as_assignments
from gru_research.training.directory import PROBES

COSTS = ("parameters", "steps", "target_tokens_per_second")

# Plots of single runs are added while the page stays small enough to mail.
_MOST_PROBED, _PAGE_BYTES = 10, 4_500_000
_PICTURES = (("*.png", "png", b"\x89PNG\r\n\x1a\n"), ("*.svg", "svg+xml", b"<?xml"))


def page(root: epath.Path, study: Study, drawings: Sequence[tuple[PlacedChart, str]], attention: bool) -> str:
    """The page about the runs in `root`. `drawings` are its figures, each with its `inline_svg`."""
    runs, order = study.runs, [run for table in study.tables for run in table.runs]
    best = order[0] if order else None
    content = {
        "title": root.name,
        "single": runs[0].directory.path == root,
        "counts": collections.Counter(run.status for run in runs),
        "swept": records.swept_keys(runs),
        "unused": UNUSED,
        "tables": [(table, _columns(table), _effects(table)) for table in study.tables],
        "ranks": {label: rank for rank, label in enumerate(study.labels)},
        "measures": [name for name in TITLES if any(name in run.measures for run in runs)],
        "unprobed": sum(run.status == "finished" and not run.probed for run in runs),
        "sections": binned(drawings, lambda drawing: drawing[0].section),
        "troubled": [run for run in runs if run.status != "finished"],
        "best": best,
        "attention": attention_maps(best) if best and attention else ([], ""),
    }
    template = _template()
    room = math.inf if content["single"] else _PAGE_BYTES - len(template.render(content, pictures={}).encode())
    current = [run.directory.path for run in order if None not in run.findings.values()]
    return template.render(content, pictures=_pictures(current, room))


def inline_svg(figure: matplotlib.figure.Figure) -> str:
    """The figure as an element of the page, in which labels are text that matplotlib has escaped."""
    text = render(figure, "svg").decode()
    figure.set_layout_engine("none")
    text = re.sub(r"<metadata>.*?</metadata>", "", text[text.index("<svg") :], flags=re.DOTALL)
    # A tenth of a point is finer than a screen, and groups need no names.
    text = re.sub(r"<(path|use) [^>]*>", lambda tag: re.sub(r"(\d\.\d)\d{3,}|(\s)\s+", r"\1\2", tag[0]), text)
    return re.sub(r'\n *(?=<)|(?<=<g) id="[^"]*"', "", text)


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or "", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"rounded": rounded, "as_assignments": as_assignments}
    environment.tests["upright"] = lambda text: (
        len(text) < 2 or all(unicodedata.east_asian_width(c) in "WF" for c in text)
    )
    environment.globals |= {"colour": charts.colour, "dashed": range(len(charts.COLOURS), charts.STYLED)}
    environment.globals["title_of"] = title_of
    return environment.get_template("page.html")


def _columns(table: ScoreTable) -> list[str]:
    names = (*records.score_names(table.everything.records, table.score), "loss", *COSTS)
    return [name for name in names if table.everything.values(name)]


def _effects(table: ScoreTable) -> list[dict[str, Any]]:
    """Those of the keys with few values. With one key, the table itself shows its effect."""
    effects = records.effects(table.everything.records, table.keys) if table.everything.values(table.score.name) else []
    few = [levels for levels in effects if len(levels) <= records.MOST_LEVELS or not _is_numeric(levels)]
    return [_effect(levels, table.score) for levels in few] if len(effects) > 1 else []


def _is_numeric(levels: list[Group]) -> bool:
    return all(isinstance(x, int | float) or x in (None, UNUSED) for level in levels for x in level.settings.values())


def _effect(levels: list[Group], score: Score) -> dict[str, Any]:
    """A row for each value of a key, with a dot for each run."""
    values = [value for level in levels for value in level.values(score.name)]
    low, high = min(values), max(values)

    def place(value: float) -> float:
        if not score.maximise and records.spans_decades(low, high):
            return 100 * math.log(value / low) / math.log(high / low)
        return 100 * (value - low) / (high - low) if high > low else 50

    return {"names": list(levels[0].settings), "levels": levels, "place": place, "low": low, "high": high}


def _pictures(folders: Sequence[epath.Path], room: float) -> dict[str, dict[str, str]]:
    """For the first few runs that `probe` has drawn, each picture as a data URL.

    An SVG goes before a PNG of the same name, since it shows words in any script. As an image it runs no script.
    """
    found: dict[str, dict[str, str]] = {}
    for folder in folders:
        pictures = {
            file.stem: f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
            for pattern, kind, start in _PICTURES
            for file in sorted((folder / PROBES).glob(pattern))
            if (data := file.read_bytes()).startswith(start)
        }
        room -= sum(map(len, pictures.values()))
        if room < 0 or len(found) == _MOST_PROBED:
            break
        if pictures:
            found[folder.name] = pictures
    return found
