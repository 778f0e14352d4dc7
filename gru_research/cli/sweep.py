"""Trains every point of an experiment file, which defines get_config() and get_sweep().

    gru-research sweep EXPERIMENT.py --workdir=runs/cells

The same command skips what is finished and resumes the rest. --config.KEY=VALUE sets a key in every point.
With --trials=N, Optuna searches what the file's get_space() returns.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from absl import flags as absl_flags

from gru_research.cli import options, placement
from gru_research.core import runtime
from gru_research.core.errors import UserError
from gru_research.core.user_code import blaming, run_python

# Each flag, and those that it would leave without effect.
_CLASHES = {
    "trials": ("slurm", "cluster", "workers", "pack"),
    "slurm": ("workers",),
    "cluster": ("workers", "dry_run", "probe"),
}


def accepts(argument: str) -> bool:
    """The experiment file, `--config.KEY=VALUE` and `--slurm.OPTION=VALUE`."""
    return placement.accepts(argument) or not argument.startswith("-")


def define(flags: absl_flags.FlagValues) -> None:
    """Adds this verb's flags."""
    absl_flags.DEFINE_string("workdir", None, "The sweep's folder.", flag_values=flags)
    absl_flags.DEFINE_bool("dry_run", False, "Check and list every point, and do not train.", flag_values=flags)
    absl_flags.DEFINE_integer(
        "pack", 0, "Most runs in one program. 1: never pack. 0: pack where that is faster.", 0, flag_values=flags
    )
    absl_flags.DEFINE_integer(
        "workers",
        None,
        "Child processes; by default one a GPU, or else one. 0: train in this one.",
        0,
        flag_values=flags,
    )
    absl_flags.DEFINE_integer("trials", None, "Search get_space() with Optuna, in this many.", 1, flag_values=flags)
    absl_flags.DEFINE_string(
        "metric", None, "With --trials: what to optimise, such as valid_accuracy.", flag_values=flags
    )
    absl_flags.DEFINE_bool("probe", False, "Save the gradient by lag with each row of metrics.", flag_values=flags)
    options.define_cells(flags)
    placement.define(flags)


def run(flags: absl_flags.FlagValues, arguments: list[str]) -> int:
    """Prints a line for each run. The status is 1 if one is left unfinished, failed or diverged."""
    paths = [argument for argument in arguments if not argument.startswith("-")]
    if len(paths) != 1 or not flags.workdir:
        raise UserError("sweep needs one EXPERIMENT.py and --workdir=DIR.")
    for flag, others in _CLASHES.items():
        if flags[flag].value and (clashing := [other for other in others if flags[other].present]):
            raise UserError(f"--{flag} and --{clashing[0]} do not go together.")
    if flags["metric"].present and not flags.trials:
        raise UserError("--metric needs --trials.")
    sbatch = placement.sbatch_options(flags, arguments)
    placement.join(flags)
    from gru_research.launchers.local import run_sweep
    from gru_research.sweeps.plan import pending, plan
    from gru_research.sweeps.points import forcing
    from gru_research.training.interrupts import exiting_on_sigterm
    from gru_research.training.presets import config_from

    path, forced = paths[0], options.overrides(arguments)
    workers, files = 0 if flags.cluster else flags.workers, [flags.cells, path] if flags.cells else [path]
    if workers != 0 and not flags.trials:
        runtime.leave_accelerators_to_workers()
    options.load_named_cells(flags)
    with forcing(forced):
        experiment = run_python(path)
        config = config_from(path, experiment).override(forced)
        sweep = _call(path, experiment, "get_space" if flags.trials else "get_sweep")
    if flags.trials:
        return _search(flags, config, sweep, forced)
    if not isinstance(sweep, list) or not sweep or not all(isinstance(point, Mapping) for point in sweep):
        raise UserError(f'get_sweep() in {path} must return a list of one or more {{"dotted.key": value}}.')
    sweep = [{key: forced.get(key, value) for key, value in point.items()} for point in sweep]
    if flags.dry_run or flags.slurm:
        points = plan(config, sweep, flags.workdir)
        todo, jobs = pending(points), {}
        if flags.slurm:
            from gru_research.launchers import slurm

            jobs = slurm.submit(
                todo, flags.workdir, sbatch, flags.slurm_logs, files, flags.pack, flags.dry_run, flags.probe
            )
        _show(points, jobs)
        return 0
    with exiting_on_sigterm():
        points = run_sweep(
            config, sweep, flags.workdir, pack=flags.pack, workers=workers, files=files, probe=flags.probe
        )
    _show(points, {})
    return int(any(point.status != "finished" for point in points))


def _call(path: str, experiment: dict[str, Any], name: str) -> Any:
    if not callable(experiment.get(name)):
        raise UserError(f"{path} does not define {name}().")
    with blaming(path):
        value = experiment[name]()
        return list(value) if isinstance(value, tuple | Iterator) else value


def _search(flags: absl_flags.FlagValues, config: Any, space: Any, forced: dict[str, str]) -> int:
    from gru_research.sweeps.adaptive import corners, run_search
    from gru_research.sweeps.plan import plan

    if isinstance(space, dict):
        space = {key: values for key, values in space.items() if key not in forced}
    if flags.dry_run:
        _show(plan(config, corners(space), flags.workdir), {})
        return 0
    points = run_search(config, space, flags.workdir, flags.trials, flags.metric, flags.probe)
    _show(points, {})
    statuses = {point.status for point in points}
    return int("failed" in statuses or "finished" not in statuses)


def _show(points: list[Any], jobs: dict[str, str]) -> None:
    from gru_research.sweeps.plan import as_assignments

    for point in {point.workdir: point for point in points}.values():
        numbers = {name: x for name, x in (point.results or {}).items() if isinstance(x, float)}
        scores = {name: f"{x:.4g}" for name, x in numbers.items() if name.startswith(("valid_", "test_"))}
        status, outcome = point.status, " ".join((point.error or as_assignments(scores)).split())
        if point.workdir in jobs:
            status, outcome = "queued", f"job={jobs[point.workdir]}"
        print(f"{status}\t{point.name}\t{as_assignments(point.overrides)}\t{outcome}".rstrip())
