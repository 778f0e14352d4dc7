"""What does probing a sweep save over probing each run, and how long does the report of 200 probed runs take?

    python -m experiments.benchmarks.probes [FOLDER]

Writes docs/results/probes-DEVICE.md, in about 3 minutes on 2 CPU cores. The 24 runs are trained in FOLDER, if they are
not there already.
"""

import dataclasses
import shutil
import sys
import tempfile
from pathlib import Path

from experiments.benchmarks import measure
from experiments.benchmarks.sweeps import wall_seconds
from gru_research import grid, preset, run_sweep
from gru_research.training.directory import RunDirectory

SETTINGS = {
    "data.length": 30,
    "model.hidden_size": 16,
    "train.steps": 300,
    "train.valid_every": 50,
    "train.log_every": 50,
}
SWEEP = grid(
    {"model.cell": ["rnn", "gru", "lstm", "min_gru"], "optimizer.learning_rate": [3e-3, 1e-2], "seed": range(3)}
)
REPORTED = 200

NOTE = (
    "The runs are of four cells, 16 wide, on adding at length 30. Each command is timed once, start-up included. "
    "Each way to probe starts with an empty cache of compiled programs, and keeps it. "
    "The 200 runs are copies of the 24 under other seeds."
)


def copy_of(trained: Path, folder: Path) -> Path:
    """The runs, less their findings."""
    return shutil.copytree(trained, folder, ignore=shutil.ignore_patterns("findings*", "*.png", "report.*"))


def multiplied(probed: Path, folder: Path) -> Path:
    """`REPORTED` runs that a report takes for different ones."""
    runs = RunDirectory(probed).runs()
    for seed in range(REPORTED):
        copy = RunDirectory(shutil.copytree(runs[seed % len(runs)].path, folder / str(seed)))
        identity = copy.identity()
        copy.save_identity(dataclasses.replace(identity, config=identity.config.override({"seed": seed})))
    return folder


def main() -> None:
    """Times each command."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        trained = Path(sys.argv[1]) if sys.argv[1:] else folder / "trained"
        run_sweep(preset("adding").override(SETTINGS), SWEEP, trained, probe=True)
        together, bare, apart = (copy_of(trained, folder / each) for each in ("together", "bare", "apart"))

        def probe(cache: str, workdir: object, *flags: str) -> float:
            return wall_seconds(folder / cache, "probe", f"--workdir={workdir}", *flags)

        seconds = {
            "`probe` on each of 24 runs": sum(probe("a", run) for run in RunDirectory(apart).runs()),
            "`probe` on the sweep": probe("b", together),
            "The same again, when all are up to date": probe("b", together),
            "`probe --plots=none` on the sweep": probe("c", bare, "--plots=none"),
        }
        many = multiplied(together, folder / "many")
        reporting = wall_seconds(folder / "b", "report", f"--workdir={many}")
        megabytes = (many / "report.html").stat().st_size / 1e6
        seconds[f"`report` of {REPORTED} probed runs, with its PDFs; the page has {megabytes:.1f} MB"] = reporting
    table = measure.markdown_table([{"What": what, "Seconds": each} for what, each in seconds.items()])
    text = f"# Probing a sweep\n\n{measure.provenance('python -m experiments.benchmarks.probes')} {NOTE}\n\n{table}\n"
    measure.result_path("probes", ".md").write_text(text)
    print(text)


if __name__ == "__main__":
    main()
