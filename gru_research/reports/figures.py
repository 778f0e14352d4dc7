"""Which charts a report shows, and what it calls their files."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from gru_research.probes.measures import TITLES
from gru_research.reports import records
from gru_research.reports.charts import Chart
from gru_research.reports.labels import title_of
from gru_research.reports.study import Study

# What a report may have written, and so may delete once it no longer holds.
FILE_NAME = re.compile(
    r"report\.(scores|(curve|against)_[\w.]+|gradient(_in_training)?|carry_share|half_lives|saturation|lyapunov_exponents)"
    r"(-.+)?\.(pdf|png|svg)"
)


class PlacedChart(NamedTuple):
    """A chart, with its place in the page. Its file is `report.NAME.pdf`."""

    section: str
    name: str
    caption: str
    chart: Chart


def figures_of(study: Study) -> list[PlacedChart]:
    """Those for which there are data."""
    found = [*_of_training(study), *_of_probes(study, "Probes")]
    for suffix, title in probe_variants(study).items():
        found += [x._replace(name=x.name + suffix) for x in _of_probes(study.with_findings(suffix), f"Probes: {title}")]
    return [figure._replace(name=re.sub(r"[^\w.-]", "_", figure.name)) for figure in found if figure.chart]


def probe_variants(study: Study) -> dict[str, str]:
    """The ways other than the plain one in which runs were probed, in words, by the suffix of their files."""
    found = {suffix: x for run in study.runs for suffix, x in run.findings.items() if suffix and x}
    return {suffix: ", ".join([f"{x['parameters']} parameters", *x["changes"]]) for suffix, x in sorted(found.items())}


def _of_training(study: Study) -> Iterator[PlacedChart]:
    if len(study.runs) > 1:
        yield PlacedChart("Scores", "scores", "Each seed, and their mean", study.dots())
    for name in dict.fromkeys(("loss", "valid_loss", *(table.score.name for table in study.tables), "gradient_norm")):
        yield PlacedChart("Learning curves", f"curve_{name}", title_of(name), study.curve(name))
    for key in dict.fromkeys(key for table in study.tables for key in table.keys):
        if len(records.grouped(study.runs, [key])) > records.MOST_LEVELS:
            score = " or ".join(dict.fromkeys(title_of(table.score.name) for table in study.tables))
            yield PlacedChart("Scores", f"against_{key}", f"{score} against {key}", study.against(key))


def _of_probes(study: Study, section: str) -> Iterator[PlacedChart]:
    trained = any(run.probed and run.probed["parameters"] != "initial" for run in study.runs)
    gradient = study.gradient(step=0) + study.gradient() if trained else study.gradient()
    yield PlacedChart(section, "gradient", "The gradient against lag", gradient)
    yield PlacedChart(section, "gradient_in_training", "The gradient through training", study.gradient_in_training())
    yield PlacedChart(section, "carry_share", "The carry's share, where a cell has a carry", study.carry_share())
    yield PlacedChart(section, "half_lives", "Half-lives, less those of 0 and of infinity", study.half_lives())
    yield PlacedChart(section, "saturation", "Gates under 0.1 or over 0.9", study.dots("saturation"))
    yield PlacedChart(section, "lyapunov_exponents", "Lyapunov exponents", study.lyapunov_exponents())
    for name in TITLES if len(study.runs) > 1 else ():
        if name != "longest_half_life":
            yield PlacedChart(
                section, f"against_{name}", f"The score against the {title_of(name)}", study.against(name)
            )
