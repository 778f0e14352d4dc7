"""`write_report`: the page, the CSV file, the LaTeX table and the figures."""

import csv
import io
import os
from typing import Any, Literal

from gru_research.core.arguments import checked
from gru_research.core.figures import render
from gru_research.core.files import write_whole
from gru_research.core.text import PathLike
from gru_research.evaluation.spreadsheet import as_literal
from gru_research.probes.measures import TITLES
from gru_research.reports import records
from gru_research.reports.figures import FILE_NAME, figures_of, probe_variants
from gru_research.reports.page import COSTS, inline_svg, page
from gru_research.reports.study import Study, read_study
from gru_research.training.directory import RunDirectory

_CSV_ONLY = ("best_step", "train_seconds", "compile_seconds", "device", "backend")


@checked
def write_report(
    workdir: PathLike,
    attention: bool = True,
    *,
    figures: Literal["pdf", "png", "svg", "none"] = "pdf",
    by: list[str] | None = None,
) -> str:
    """Writes the files `report.*` into the folder of a run or a sweep, and returns the page's path.

    Args:
        workdir: The folder.
        attention: Whether to load the best model, to draw its attention on the sample translations.
        figures: The format in which each figure is also written as a file.
        by: The settings whose values get a table and a panel each. By default, each task and its data do.
    """
    root, study = RunDirectory(workdir).path, read_study(workdir)
    study = study if by is None else study.by(*by)
    drawings, contents = [], {}
    for figure in figures_of(study):
        drawn = figure.chart.figure(any_script=True)
        drawings.append((figure, inline_svg(drawn)))
        if figures != "none":
            # Laying a figure out takes as long as drawing it, so it is drawn anew only if fonts lack its labels.
            drawn = drawn if figures == "svg" or figure.chart.is_drawable else figure.chart.figure()
            contents[f"report.{figure.name}.{figures}"] = render(drawn, figures)
    contents["report.csv"] = _csv(study).encode("utf-8-sig", "replace")
    contents["report.tex"] = study.latex().encode("utf-8", "replace")
    contents["report.html"] = page(root, study, drawings, attention).encode("utf-8", "replace")

    for name, content in contents.items():
        write_whole(root / name, content)
    for path in root.glob("report.*"):
        if FILE_NAME.fullmatch(path.name) and path.name not in contents:
            path.unlink(missing_ok=True)
    return os.fspath(root / "report.html")


def _csv(study: Study) -> str:
    runs = study.runs
    keys = dict.fromkeys(("seed", *records.swept_keys(runs)))
    scores = [*records.score_names(runs, records.main_score(runs)), "loss"]
    columns: dict[str, list[Any]] = {"run": [run.name for run in runs], "status": [run.status for run in runs]}
    columns |= {key: [run.settings.get(key) for run in runs] for key in keys}
    columns |= {name: [run.result(name) for run in runs] for name in scores}
    columns |= {name: [run.results.get(name) for run in runs] for name in (*COSTS, *_CSV_ONLY)}
    for suffix in ("", *probe_variants(study)):
        found = [run.measures for run in study.with_findings(suffix).runs]
        columns |= {name + suffix: [each.get(name) for each in found] for name in TITLES if any(found)}
    columns["error"] = [run.error for run in runs]

    text = io.StringIO()
    rows = (columns, *zip(*columns.values(), strict=True))
    csv.writer(text).writerows([as_literal(x.strip()) if isinstance(x, str) else x for x in row] for row in rows)
    return text.getvalue()
