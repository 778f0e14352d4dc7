"""Writes `report.html` and `report.csv`."""

import base64
import collections
import csv
import io
import logging
import math
import os
import unicodedata
from collections.abc import Sequence
from typing import Any

import jinja2
from etils import epath

from gru_research.core.arguments import checked
from gru_research.core.errors import UserError
from gru_research.core.files import write_whole
from gru_research.core.text import PathLike, metric_title
from gru_research.data.vocabulary import Vocabulary
from gru_research.evaluation.spreadsheet import as_text
from gru_research.reports import charts, records
from gru_research.reports.comparable import UNUSED, Record
from gru_research.reports.records import Group, Score
from gru_research.sweeps.plan import describe
from gru_research.training.directory import RunDirectory

_log = logging.getLogger(__name__)
_TITLES = {"loss": "training loss", "target_tokens_per_second": "targets/s"}
_COSTS = ("parameters", "steps", "target_tokens_per_second")
_CSV_ONLY = ("best_step", "train_seconds", "compile_seconds", "device", "backend")
_MOST_PROBED = 10
_PICTURES = (("*.png", "png", b"\x89PNG\r\n\x1a\n"), ("*.svg", "svg+xml", b"<?xml"))


@checked
def write_report(workdir: PathLike, attention: bool = True) -> str:
    """Writes both files into the folder of a run or a sweep, and returns the page's path.

    Args:
        workdir: The folder.
        attention: Whether to load the best model, to draw its attention on the sample translations.
    """
    root, runs = RunDirectory(workdir).path, records.read_records(workdir)
    swept, score = records.swept_keys(runs), records.main_score(runs)
    keys = [key for key in swept if key != "seed"]
    groups = records.ranked(records.grouped(runs, keys), score)
    # The best run of the best settings, rather than the luckiest of all.
    order = [each.records[0] for g in groups for each in records.ranked((Group({}, [r]) for r in g.records), score)]
    best = order[0] if order else None
    everything, scores = Group({}, runs), records.score_names(runs, score)
    curves = dict.fromkeys(("loss", "valid_loss", score.name, "gradient_norm"))
    page = _template().render(
        title=root.name,
        single=runs[0].directory.path == root,
        counts=collections.Counter(run.status for run in runs),
        swept=swept,
        keys=keys,
        score=score.name,
        unused=UNUSED,
        columns=[name for name in (*scores, "loss", *_COSTS) if everything.values(name)],
        groups=groups,
        curves={name: charts.curves(groups, score if name == score.name else Score(name)) for name in curves},
        effects=[_effect(levels, score) for levels in records.effects(runs, keys) if everything.values(score.name)],
        troubled=[run for run in runs if run.status != "finished"],
        best=best,
        attention=_attention(best) if best and attention else ([], ""),
        probes=_probes([root, *(run.directory.path for run in order)]),
    )
    write_whole(root / "report.csv", _csv(runs, swept, scores).encode("utf-8-sig", "replace"))
    write_whole(root / "report.html", page.encode("utf-8", "replace"))
    return os.fspath(root / "report.html")


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or "", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": _number, "describe": describe}
    environment.tests["upright"] = lambda text: (
        len(text) < 2 or all(unicodedata.east_asian_width(c) in "WF" for c in text)
    )
    environment.globals |= {"colour": charts.colour, "coloured": len(charts.COLOURS), "title_of": _title}
    return environment.get_template("page.html")


def _title(name: str) -> str:
    return _TITLES.get(name) or metric_title(name).replace("valid ", "validation ", 1)


def _number(value: float, figures: int = 4) -> str:
    return f"{value:,.0f}" if 10 ** (figures - 1) <= abs(value) < 1e12 else f"{value:.{figures}g}"


def _effect(levels: list[Group], score: Score) -> dict[str, Any]:
    """A key with many numeric values gets a chart. Any other gets a row for each value, with a dot for each run."""
    keys, values = list(levels[0].settings), [value for level in levels for value in level.values(score.name)]
    low, high = min(values), max(values)

    def place(value: float) -> float:
        if charts.is_logarithmic(score, low, high):
            return 100 * math.log(value / low) / math.log(high / low)
        return 100 * (value - low) / (high - low) if high > low else 50

    chart = charts.scatter(levels, keys[0], score) if len(levels) > records.MOST_LEVELS else None
    return {"names": keys, "levels": levels, "chart": chart, "place": place, "low": low, "high": high}


def _attention(run: Record) -> tuple[list[Any], str]:
    """A map for each sample translation, or why there are none."""
    if not (samples := run.results.get("samples")) or run.settings["model.attention"] in ("none", UNUSED):
        return [], ""
    from gru_research.training.loading import load

    try:
        sources, translations = ([sample[side] for sample in samples] for side in ("source", "translation"))
        model = load(run.directory.path, mesh_vocab=1)
        maps = model.attention(sources, translations)
    except UserError as error:
        _log.warning(f"No attention maps: {error}")
        return [], str(error)

    def shown(pieces: list[str], vocabulary: Vocabulary) -> list[str]:
        # Without the marks that tell how pieces join, which many fonts lack.
        return [*(vocabulary.detokenize([piece]) for piece in pieces[:-1]), pieces[-1]]

    return [
        each._replace(
            source=shown(each.source, model.source_vocabulary), target=shown(each.target, model.target_vocabulary)
        )
        for each in maps
    ], ""


def _probes(folders: Sequence[epath.Path]) -> dict[str, dict[str, str]]:
    """For the first few folders that `probe` has drawn in, each picture as a data URL.

    An SVG goes before a PNG of the same name, since it shows words in any script. As an image it runs no script.
    """
    found: dict[str, dict[str, str]] = {}
    for folder in dict.fromkeys(folders):
        pictures = {
            file.stem: f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
            for pattern, kind, start in _PICTURES
            for file in sorted((folder / "probe").glob(pattern))
            if (data := file.read_bytes()).startswith(start)
        }
        if pictures:
            found[folder.name] = pictures
        if len(found) == _MOST_PROBED:
            break
    return found


def _csv(runs: Sequence[Record], swept: Sequence[str], scores: Sequence[str]) -> str:
    keys, text = list(dict.fromkeys(("seed", *swept))), io.StringIO()
    rows: list[list[Any]] = [["run", "status", *keys, *scores, "loss", *_COSTS, *_CSV_ONLY, "error"]]
    for run in runs:
        results = [*map(run.result, (*scores, "loss")), *map(run.results.get, (*_COSTS, *_CSV_ONLY))]
        rows.append([run.name, run.status, *map(run.settings.get, keys), *results, run.error])
    csv.writer(text).writerows(
        [as_text(cell.strip()) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return text.getvalue()
