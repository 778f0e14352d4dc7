"""Tunes each size in processes of its own, and saves each verdict as it comes. This process never opens the GPU."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from gru_research.core import runtime
from gru_research.core.errors import UserError
from gru_research.core.workers import Failure
from gru_research.recurrence import backends
from gru_research.recurrence.kernels import table
from gru_research.recurrence.kernels.requirements import current_device
from gru_research.recurrence.kernels.table import Entry, Scope
from gru_research.tuning import processes, trial
from gru_research.tuning.layers import LayerCase, Request, layers_of


class Case(NamedTuple):
    """One kernel on the layer of that `number` in a request, whose step has that `name`."""

    scope: Scope
    name: str
    number: int

    def __str__(self) -> str:
        return f"{self.scope.backend}, {self.name}, {self.scope.rows[1]} rows, width {self.scope.width[1]}"


class Survey(NamedTuple):
    """What there is to tune here.

    Attributes:
        device: The device's kind.
        folder: Where its entries are kept.
        workers: The processes that it has room for.
        cases: Those that a kernel can run.
        obstacles: Why a kernel cannot run the others.
    """

    device: str
    folder: Path | None
    workers: int
    cases: list[Case]
    obstacles: list[str]


def _scope(backend: str, layer: LayerCase) -> Scope:
    kernel = backends.KERNELS[backend]
    size = kernel.padded_size(layer.loops)
    rows, width = layer.above or (0, size.width - 1)
    sizes = (rows + 1, size.instances * size.rows), (min(width + 1, size.width), size.width)
    return Scope(backend, kernel.signature(layer.step, layer.loops), *sizes, min(layer.steps, trial.LONG))


def _preference(case: Case) -> tuple[bool, int]:
    """Of layers that differ only in length the shortest stands for all, unless it is too short for a kernel."""
    return case.scope.least_steps < table.SHORTEST_TUNED, case.scope.least_steps


def _survey(request: Request) -> Callable[[], Survey]:
    runtime.prepare_process()
    device, cases, obstacles = current_device(), dict[Any, Case](), dict[str, None]()
    for number, make in enumerate(layers_of(request)):
        layer = make()
        for backend in layer.kernels:
            if reason := backends.KERNELS[backend].obstacle(layer.step, layer.loops):
                obstacles[f"Not {backend}, because {reason}."] = None
                continue
            case = Case(_scope(backend, layer), layer.step.name, number)
            size = case.scope[:4]
            cases[size] = min(cases.get(size, case), case, key=_preference)
    folder = table.folder(device) if cases else None
    return lambda: Survey(device.device_kind, folder, processes.default_workers(), [*cases.values()], [*obstacles])


def survey(request: Request) -> Survey:
    """Looks at the device, and traces the layers. There is no time limit, since a config may have data to prepare."""
    processes.share_the_gpu()
    (found,) = processes.measure_apart(_survey, [request], 1, 10**6)
    if isinstance(found, Failure):
        raise UserError(found.reason if found.by_user else f"The layers to tune could not be made: {found.reason}")
    return found


def _prepare(request: Request, candidates: int, job: tuple[Case, Sequence[Any] | None]) -> Callable[[], Any]:
    """With tilings, their trial. Without, the timing of the candidates."""
    runtime.prepare_process()
    case, tilings = job
    layer = layers_of(request)[case.number]().with_steps(case.scope.least_steps)
    kernel = backends.KERNELS[case.scope.backend].kernel(layer.step, layer.loops)
    if tilings:
        return trial.trial(layer, trial.tiled(kernel, tilings))
    return trial.time_tilings(layer, kernel, candidates)


def _entry(case: Case, device: str, times: Any, evidence: Any) -> Entry:
    about = {"step": case.name, "device": device, "jax": jax.__version__}
    if isinstance(evidence, Failure):
        last_line = evidence.reason.splitlines()[-1]
        return Entry(case.scope, (), about | {"log": evidence.reason}, f"it failed ({last_line})")
    fault = trial.fault_of(evidence)
    tilings = () if fault else tuple(tiling for tiling in _fastest(times) if tiling)
    long_ms = round(sum(min(way.values()) for way in times), 4)
    about |= evidence | {"long_ms": long_ms, "wrong": bool(trial.wrong(evidence))}
    return Entry(case.scope, tilings, about, fault)


def _fastest(times: Sequence[dict[Any, float]]) -> list[Any]:
    return [min(way, key=way.__getitem__) for way in times]


def tune(
    request: Request, found: Survey, cases: Sequence[Case], candidates: int, workers: int, timeout: float
) -> Iterator[tuple[Case, Entry]]:
    """Yields each case with its entry, once that is saved. A crash or a hang costs one case."""
    assert found.folder
    prepare = functools.partial(_prepare, request, candidates)

    def measured(jobs: dict[Case, Any]) -> dict[Case, Any]:
        return dict(zip(jobs, processes.measure_apart(prepare, [*jobs.items()], workers, timeout), strict=True))

    for first in range(0, len(cases), workers):
        times = measured(dict.fromkeys(cases[first : first + workers]))
        trials = measured({case: _fastest(ways) for case, ways in times.items() if not isinstance(ways, Failure)})
        for case, evidence in (times | trials).items():
            entry = _entry(case, found.device, times[case], evidence)
            table.save(found.folder, entry)
            yield case, entry
