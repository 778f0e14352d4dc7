"""What does a sweep save over launching each run, and where is a pack faster than its runs in turn?

    python -m experiments.benchmarks.sweeps

Writes docs/results/sweeps-DEVICE.md, in under 3 minutes on 2 CPU cores. On an accelerator the runs are 64 models of
width 128, and the packs include 8 seeds of the `benchmark` preset, which reads Multi30k. --config.KEY=VALUE changes
that preset, for example to name local files.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax

from experiments.benchmarks import measure
from gru_research import Config, find_cell, preset
from gru_research.cli.options import overrides
from gru_research.core.runtime import prepare_process
from gru_research.training.config import TASKS
from gru_research.training.contract import trace_loss
from gru_research.training.feed import buffer_of, packed
from gru_research.training.programs import Programs
from gru_research.training.task import make_task
from gru_research.training.update import Update, step_hyperparameters

TINY = {"data.length": 10, "model.hidden_size": 16, "train.steps": 100}
SMALL = {"model.hidden_size": 128, "train.steps": 1000}
LAUNCHES_TIMED = 2 if measure.SMALL else 4
SEEDS = 8


def wall_seconds(cache: Path, *arguments: object) -> float:
    """Of one command."""
    start, command = time.perf_counter(), [sys.executable, "-m", "gru_research", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | {"GRU_RESEARCH_CACHE": str(cache)}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start


def commands(folder: Path, settings: dict[str, Any], runs: int) -> list[dict[str, object]]:
    """A sweep against separate launches. Each side starts with an empty cache of compiled programs, and keeps it."""

    def experiment(seeds: int) -> Path:
        path = folder / f"seeds{seeds}.py"
        path.write_text(
            "from gru_research import grid, preset\n"
            f"def get_config(): return preset('adding').override({settings!r})\n"
            f"def get_sweep(): return grid({{'seed': range({seeds})}})\n"
        )
        return path

    train = ("train", f"--config={experiment(runs)}")
    first, *later = (
        wall_seconds(folder / "a", *train, f"--config.seed={seed}", f"--workdir={folder}/run{seed}")
        for seed in range(LAUNCHES_TIMED)
    )
    launches = first + (runs - 1) * statistics.fmean(later)
    sweep, again = (wall_seconds(folder / "b", "sweep", experiment(runs), f"--workdir={folder}/all") for _ in range(2))
    dry = wall_seconds(folder / "b", "sweep", experiment(1000), f"--workdir={folder}/dry", "--dry_run")
    return [
        {
            "what": f"{runs} launches of `train` (the first {LAUNCHES_TIMED} timed, the rest as the last {len(later)})",
            "s": launches,
        },
        {"what": f"one `sweep` of the {runs}", "s": sweep, "times faster": launches / sweep},
        {"what": "that `sweep` again", "s": again},
        {"what": "`--dry_run` of 1,000 points", "s": dry},
    ]


def stepping(config: Config, members: int) -> measure.Contender:
    """The training step of `members` seeds in one program, on their first batches."""
    configs = [config.override({"seed": seed}) for seed in range(members)]
    kind, cell, mesh = TASKS.find(config.data.task), find_cell(config.model.cell), config.mesh.build()
    tasks, programs = [make_task(kind, each, cell, mesh) for each in configs], Programs()
    sums, buffer = trace_loss(tasks[0]).sums, buffer_of({0: tasks[0].batch(0)})
    update = Update(tasks[0], sums, programs, configs)
    starts = [update.enter(Update(task, sums, programs).start({})) for task in tasks]
    trees = [(start, buffer, step_hyperparameters(each)) for start, each in zip(starts, configs, strict=True)]
    state, buffer, hyperparameters = jax.device_put(packed(trees))
    program, seconds = update.compile(state, [buffer], hyperparameters)

    def call() -> Any:
        nonlocal state
        state = program(state, buffer, hyperparameters)
        return state.step

    return measure.Contender(call, compile_seconds=seconds)


def packs(configs: dict[str, Config]) -> list[dict[str, object]]:
    """One step of every seed: in turn on the scan, and packed."""
    rows: list[dict[str, object]] = []
    for name, config in configs.items():
        contenders = {
            "alone": stepping(config.override({"model.backend": "scan"}), 1),
            "packed": stepping(config, SEEDS),
        }
        ms = measure.median_ms(contenders, repeats=5)
        turn, together = SEEDS * ms["alone"], ms["packed"]
        rows.append({"model": name, "in turn, ms": turn, "packed, ms": together, "times faster": turn / together})
    return rows


def main() -> None:
    """Measures, and writes the tables."""
    # This process holds the device while the commands run.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    prepare_process()
    configs = {
        "adding, length 10, width 16": preset("adding").override(TINY),
        "adding, length 100, width 128": preset("adding").override(SMALL),
    }
    if measure.SMALL:
        settings, runs = TINY, 2
        configs = {"the `benchmark` translator": preset("benchmark").override(measure.SMALL_TRANSLATOR)}
    elif jax.default_backend() == "cpu":
        settings, runs = TINY, 16
        configs["the `default` translator"] = preset("default")
    else:
        settings, runs = SMALL, 64
        configs["the `benchmark` translator"] = preset("benchmark").override(overrides(sys.argv[1:]))
    with tempfile.TemporaryDirectory() as name:
        walls, steps = commands(Path(name), settings, runs), packs(configs)
    described = ", ".join(f"`{key}={value}`" for key, value in settings.items())
    text = "\n\n".join(
        (
            "# Sweeps and packs",
            measure.provenance("python -m experiments.benchmarks.sweeps"),
            f"Wall time for seeds of the `adding` preset with {described}:",
            measure.markdown_table(walls),
            f"One training step of each of {SEEDS} seeds, without loading batches:",
            measure.markdown_table(steps),
        )
    )
    measure.result_path("sweeps", ".md").write_text(f"{text}\n")
    print(text)


if __name__ == "__main__":
    main()
