"""What the experiments on cells share: their command line, and their tables in Markdown."""

import argparse
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.measure import RESULTS, markdown_table, provenance

from gru_research import Chart, Config, Study, read_study, run_sweep
from gru_research.core import runtime
from gru_research.reports.records import Group

Rows = Sequence[Mapping[str, object]]

_TRIAL = {"train.steps": 2, "train.epochs": 0, "model.hidden_size": 8}


def arguments() -> argparse.Namespace:
    """The running experiment's."""
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("--workdir", required=True, help="The sweep's folder. What is finished there is kept.")
    parser.add_argument("--trial", action="store_true", help="Two tiny runs, with the results in the workdir.")
    return parser.parse_args()


def train_arms(config: Config, sweep: Sequence[Mapping[str, Any]], probe: Callable[[str], Any] | None = None) -> Study:
    """Trains `sweep` in the folder that the command line names, and calls `probe` on that."""
    runtime.prepare_process()
    workdir = arguments().workdir
    sweep = [{**point, **_TRIAL} for point in (sweep[0], sweep[-1])] if arguments().trial else sweep
    # Divergence is a result, and any other failure is not.
    if failed := [point for point in run_sweep(config, sweep, workdir) if point.pending]:
        sys.exit(f"{failed[0].name} did not finish: {failed[0].error}")
    if probe:
        probe(workdir)
    return read_study(workdir)


def spread(name: str, digits: int) -> Callable[[Group], str]:
    """The column of a result's mean and standard deviation over seeds, which says how many diverged."""

    def text(arm: Group) -> str:
        found, diverged = arm.spread(name), len(arm.records) - arm.finished
        parts = [f"{found.mean:.{digits}f}"] if found else []
        parts += [f"± {found.deviation:.{digits}f}"] if found and found.deviation is not None else []
        return " ".join(parts + [f"({diverged} diverged)"] * bool(diverged)) or "-"

    return text


def steps_to_reach(loss: float) -> Callable[[Group], str]:
    """The column of each seed's first step with a validation loss under `loss`."""

    def text(arm: Group) -> str:
        steps = ([row["step"] for row in run.metrics if row.get("valid_loss", loss) < loss] for run in arm.records)
        return ", ".join(str(each[0]) if each else "never" for each in steps)

    return text


def size(arm: Group) -> str:
    """The column of an arm's width, with its number of parameters."""
    return f"{arm.records[0].settings['model.hidden_size']} ({arm.records[0].results['parameters']:,})"


def table(study: Study, heading: str, columns: Mapping[str, Callable[[Group], object]]) -> Rows:
    """A row for each arm, with these `columns` for each table of the study."""
    rows = {label: dict[str, object]({heading: label}) for label in study.labels}
    for each in study.tables:
        for label, arm in each.rows.items():
            rows[label] |= {": ".join(filter(None, (each.title, name))): cell(arm) for name, cell in columns.items()}
    return list(rows.values())


def publish(chart: Chart, *tables: Rows) -> None:
    """Writes the running experiment's tables and figure to `docs/results`, under its name."""
    name, folder = Path(sys.argv[0]).stem, Path(arguments().workdir) if arguments().trial else RESULTS
    text = "\n\n".join([*map(markdown_table, tables), provenance(f"python experiments/{name}.py --workdir=DIR")])
    (folder / f"{name}.md").write_text(f"{text}\n\n![]({name}.png)\n", encoding="utf-8")
    chart.save(folder / f"{name}.png")
    print(f"{text}\n\nThis took {time.process_time() / 60:.1f} CPU-minutes.")
