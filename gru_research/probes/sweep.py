"""Probes runs and keeps what is found: one run, or each of a sweep."""

import collections
import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from gru_research.cells.catalogue import load_cells
from gru_research.core.arguments import checked
from gru_research.core.cloud import as_path
from gru_research.core.errors import UserError
from gru_research.core.text import PathLike
from gru_research.core.workers import Worker
from gru_research.probes import stored
from gru_research.probes.options import NothingToProbe, ProbeOptions, file_suffix
from gru_research.training.directory import PROBES, RunDirectory, find_runs

if TYPE_CHECKING:
    from gru_research.probes.runs import RunFindings

PlotFormat = Literal["png", "pdf", "svg", "none"]

_log = logging.getLogger(__name__)
_MOST_WAITING = 12
# With fewer runs, starting a process takes longer than it saves.
_LEAST_FOR_A_PROCESS = 12


class ProbedRun(NamedTuple):
    """What became of one run of a sweep.

    Attributes:
        status: "probed", "up to date", "skipped" if it has nothing to probe, or "failed".
        findings: As `RunFindings.to_json` gives them.
        error: Why there are none.
    """

    workdir: str
    status: str
    findings: dict[str, Any] | None = None
    error: str | None = None


def find(directory: RunDirectory, options: ProbeOptions) -> tuple["RunFindings", dict[str, Any]]:
    """A run's findings, and what they came from."""
    from gru_research.probes.runs import probe_run

    # Taken first: if training saves meanwhile, the findings count as stale, and never pass for the newer parameters'.
    source = {"parameters_id": stored.parameters_id(directory, options.parameters), "request_id": options.request_id()}
    return probe_run(directory, options), source


def store(
    workdir: PathLike,
    findings: "RunFindings",
    source: dict[str, Any],
    plots: PlotFormat,
    plot_dir: PathLike | None,
) -> tuple[int, str]:
    """Writes what `find` gave into the run's folder, and its plots there or in `plot_dir`. Returns what to log."""
    from gru_research.probes.output import save_plots

    directory = RunDirectory(workdir)
    folder, suffix = plot_dir or directory.path / PROBES, file_suffix(findings.parameters, findings.changes)
    names = save_plots(findings, folder, plots) if plot_dir and plots != "none" else []
    try:
        stored.remove_if_stale(directory, suffix)
        names = names or (save_plots(findings, folder, plots) if plots != "none" else [])
        stored.save(directory, suffix, findings.to_json(), source | {"plots": names})
    except OSError as error:
        # The run may be someone else's, and the findings are the result.
        lost = "No findings were stored" if plot_dir or plots == "none" else "No plots were written, nor findings"
        advice = "" if plot_dir else " Choose another folder for plots with --plot_dir."
        return logging.WARNING, f"{lost}: {error}.{advice}"
    return logging.INFO, f"Wrote {', '.join(names)} in {folder}." if names else f"Stored the findings of {directory}."


def _up_to_date(directory: RunDirectory, options: ProbeOptions, plots: PlotFormat, folder: PathLike) -> Any:
    """The stored findings, if probing again would give the same and their plots are there."""
    findings = stored.read(directory).get(options.suffix)
    if not findings or (source := findings.pop("source"))["request_id"] != options.request_id():
        return None
    drawn = f"gradient{options.suffix}.{plots}" in source["plots"]
    there = all((as_path(folder) / name).exists() for name in source["plots"])
    return findings if plots == "none" or (drawn and there) else None


def _outcome(
    directory: RunDirectory, options: ProbeOptions, plots: PlotFormat, folder: PathLike
) -> tuple[ProbedRun, Any]:
    """What becomes of one run, and what `find` gave if that is still to be stored."""
    workdir = str(directory)
    try:
        if not directory.exists():
            raise NothingToProbe("It never started.")
        if findings := _up_to_date(directory, options, plots, folder):
            return ProbedRun(workdir, "up to date", findings), None
        found = find(directory, options)
        return ProbedRun(workdir, "probed", found[0].to_json()), found
    except (UserError, OSError) as error:
        return ProbedRun(workdir, "skipped" if isinstance(error, NothingToProbe) else "failed", error=str(error)), None


@contextlib.contextmanager
def _storing(in_a_process: bool) -> Iterator[Callable[..., Future[tuple[int, str]]]]:
    """Gives `store`, run in the background.

    Drawing and tracing both hold Python's lock, so a thread alone gains only while XLA compiles.
    """
    with contextlib.ExitStack() as stack:
        worker = stack.enter_context(contextlib.closing(Worker({"JAX_PLATFORMS": "cpu"}))) if in_a_process else None
        thread = stack.enter_context(ThreadPoolExecutor(1))
        storing: Callable[..., tuple[int, str]] = functools.partial(worker.call, store) if worker else store
        yield lambda *arguments: thread.submit(storing, *arguments)


@checked
def probe_sweep(
    workdir: PathLike,
    *,
    cells: PathLike | None = None,
    plots: PlotFormat = "png",
    plot_dir: PathLike | None = None,
    **options: Any,
) -> list[ProbedRun]:
    """Probes each run in a folder, and stores its findings for reports. One that fails stops no other.

    Args:
        workdir: A sweep's folder, or a run.
        cells: The file that defines the runs' own cells and tasks, unless they are defined already.
        plots: The format of each run's own plots.
        plot_dir: A folder for those, which gets one for each run. By default they go into the runs.
        **options: Those of `probe`. A run is skipped if its findings under them describe its present parameters.
    """
    chosen, runs = ProbeOptions.of(options), find_runs(workdir)
    if cells:
        load_cells(cells)
    # One run is drawn while the next is probed. Runs are listed by cell, so those that share programs come together.
    with _storing(plots != "none" and len(runs) >= _LEAST_FOR_A_PROCESS) as store_later:
        outcomes, writes = [], collections.deque[Future[tuple[int, str]]]()
        for directory in runs:
            folder = plot_dir and os.path.join(plot_dir, directory.path.name)
            outcome, found = _outcome(directory, chosen, plots, folder or directory.path / PROBES)
            outcomes.append(outcome)
            if found:
                writes.append(store_later(str(directory), found[0], found[1], plots, folder))
            if len(writes) > _MOST_WAITING:
                _log.log(*writes.popleft().result())
        for write in writes:
            _log.log(*write.result())
    return outcomes
