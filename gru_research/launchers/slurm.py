"""Runs jobs on a Slurm cluster, through submitit: a job array for each size of mesh."""

import dataclasses
import hashlib
import logging
import math
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any

from gru_research.core import cluster, runtime
from gru_research.core.errors import UserError
from gru_research.core.text import PathLike
from gru_research.launchers import worker
from gru_research.sweeps.jobs import by_devices, job_from_json, job_to_json, make_jobs, run_job
from gru_research.sweeps.plan import Point, as_assignments, code_of
from gru_research.training.admission import define_run
from gru_research.training.config import Config
from gru_research.training.directory import RunDirectory
from gru_research.training.interrupts import exiting_on_sigterm

_log = logging.getLogger(__name__)
_LONGEST_ARRAY = 1000  # Slurm's default MaxArraySize is 1,001.
_MOST_TIMEOUTS = 100
_PACK_ON_A_GPU = 8  # Larger packs would leave the cluster's other GPUs idle.
_OURS = {
    "job_name": "is how a second launch finds the jobs of the first",
    **dict.fromkeys(("array", "ntasks", "ntasks_per_node"), "follows from the sweep and the mesh"),
    **dict.fromkeys(("gres", "gpus", "gpus_per_task"), "is set through --slurm.gpus_per_node"),
    **dict.fromkeys(("output", "error"), "is set through --slurm_logs"),
}


@dataclasses.dataclass
class _SlurmProcess:
    """What each process of a Slurm job runs."""

    job: str
    files: list[str]
    pack: int
    probe: bool
    processes: int

    def __call__(self) -> None:
        # Near the time limit, submitit's handler would requeue at once. We save first, and only then call it.
        requeue: Any = signal.getsignal(signal.SIGUSR2)
        warned = []

        def stop(number: int, _: Any) -> None:
            warned.append(number)
            signal.raise_signal(signal.SIGTERM)

        signal.signal(signal.SIGUSR2, stop)
        try:
            with exiting_on_sigterm():
                runtime.prepare_process()
                if self.processes > 1:
                    cluster.join("slurm")
                worker.start(tuple(self.files))
                run_job(job := job_from_json(self.job), self.pack, self.probe)
        except SystemExit:
            if warned:
                requeue(signal.SIGUSR2, None)
            raise
        if any(point.read().status != "finished" for point in job):
            raise SystemExit(1)

    def checkpoint(self) -> Any:
        """Tells submitit to requeue this same task: the run directories hold its progress."""
        import submitit

        return submitit.helpers.DelayedSubmission(self)


def resources(devices: int, options: Mapping[str, str | bool]) -> dict[str, Any]:
    """The parameters of submitit for a run on `devices` devices, with one process for each, as JAX expects."""
    rest = {name.replace("-", "_"): value for name, value in options.items()}
    for name, value in rest.items():
        if name in _OURS:
            raise UserError(f"Leave out --slurm.{name}: it {_OURS[name]}.")
        # Each becomes one line of a shell script.
        if not re.fullmatch(r"\w+", name) or not str(value).isprintable():
            raise UserError(f"{name!r}={value!r} is not an option of sbatch.")

    def number(name: str, default: int, least: int = 1) -> int:
        if not (text := str(rest.pop(name, default))).isdecimal() or int(text) < least:
            unit = " of minutes" if name == "time" else ""
            raise UserError(f"--slurm.{name} must be a whole number{unit}, at least {least}, not {text!r}.")
        return int(text)

    gpus = number("gpus_per_node", 8, least=0)
    nodes = number("nodes", math.ceil(devices / gpus) if gpus else 1)
    if devices % nodes or 0 < gpus < devices // nodes:
        raise UserError(
            f"A mesh of {devices} device(s) does not divide evenly over {nodes} node(s) with up to {gpus} GPUs each. "
            "Set --slurm.nodes and --slurm.gpus_per_node."
        )
    cpus = number("cpus_per_task", 4)
    return {
        "nodes": nodes,
        "ntasks_per_node": devices // nodes,
        "gpus_per_node": devices // nodes if gpus else None,
        "time": number("time", 240, least=3),
        "cpus_per_task": cpus,
        # In Slurm 22.05 to 23.02, srun does not inherit this from sbatch, and would give each task one core.
        "srun_args": [f"--cpus-per-task={cpus}"],
        "array_parallelism": number("array_parallelism", 256),
        "stderr_to_stdout": True,
        "additional_parameters": {"requeue": True} | rest,
    }


def submit(
    points: Sequence[Point],
    workdir: PathLike,
    options: Mapping[str, str | bool],
    logs: PathLike = "slurm-logs",
    files: Sequence[PathLike] = (),
    pack: int = 0,
    dry_run: bool = False,
    probe: bool = False,
) -> dict[str, str]:
    """Queues `points`, and returns the job id for each one's run directory.

    Args:
        points: What to train.
        workdir: The folder that holds them, which may have only one launch in the queue.
        options: Options of sbatch, without their dashes.
        logs: A folder that every node sees, for logs and for submitit's pickles, which no run directory may hold.
        files: Python files that define the cells.
        pack: As for `run_sweep`.
        dry_run: Check the options and say what each array would ask for, but queue nothing.
        probe: As for `run_sweep`.
    """
    groups = [(size, group, resources(size, options)) for size, group in by_devices(points).items()]
    if probe and any(size > 1 for size, _, _ in groups):
        raise UserError("--probe needs one process a run, and under Slurm a mesh has one a device. Probe afterwards.")
    for _, group, parameters in groups:
        asked = {key: value for key, value in parameters.items() if type(value) is int}
        _log.info(f"{len(group):,} run(s) with {as_assignments(asked | parameters['additional_parameters'])}")
    if dry_run or not points:
        return {}
    if not shutil.which("sbatch"):
        raise UserError("--slurm needs sbatch, which this machine does not have.")
    try:
        import submitit
    except ImportError:
        raise UserError("--slurm needs submitit: pip install submitit, or use launch/slurm.sh.") from None
    name = f"gru-{hashlib.sha256(str(RunDirectory(workdir)).encode()).hexdigest()[:8]}"
    _refuse_second_launch(name, workdir)
    ids, files = dict[str, str](), [os.path.abspath(file) for file in files]
    for size, group, parameters in groups:
        executor = submitit.SlurmExecutor(os.fspath(logs), max_num_timeout=_MOST_TIMEOUTS)
        executor.update_parameters(job_name=name, **parameters)
        jobs = make_jobs(group, pack=pack or (_PACK_ON_A_GPU if parameters["gpus_per_node"] else 1))
        for start in range(0, len(jobs), _LONGEST_ARRAY):
            array = jobs[start : start + _LONGEST_ARRAY]
            try:
                queued = executor.submit_array(
                    [_SlurmProcess(job_to_json(job), list(files), pack, probe, size) for job in array]
                )
            except submitit.core.utils.FailedJobError as error:
                raise UserError(f"Slurm refused the job: {' '.join(str(error).split())}") from error
            ids |= {point.workdir: each.job_id for job, each in zip(array, queued, strict=True) for point in job}
    _log.info(f"Queued {len(set(ids.values()))} job(s), with logs in {logs}. To stop them: scancel --name={name}")
    return ids


def submit_run(
    config: Config,
    workdir: PathLike,
    options: Mapping[str, str | bool],
    logs: PathLike,
    files: Sequence[PathLike],
    probe: bool,
) -> str:
    """Queues one run, and returns its job id."""
    directory = RunDirectory(workdir)
    definition, _ = define_run(config, directory)
    point = Point({}, definition.config, str(directory), code_of(definition))
    return submit([point], workdir, options, logs, files, probe=probe)[str(directory)]


def _refuse_second_launch(name: str, workdir: PathLike) -> None:
    listing = subprocess.run(["squeue", "--noheader", "--format=%i", f"--name={name}"], capture_output=True, text=True)
    if listing.returncode:
        raise UserError(f"squeue failed: {listing.stderr.strip()}")
    if listing.stdout.strip():
        raise UserError(f"Slurm still has jobs for {workdir}. Wait for them, or stop them with scancel --name={name}")
