"""How much does an ensemble gain on Multi30k, by its size and by the way its members are combined?

    gru-research sweep experiments/ensemble.py --workdir=runs/ensemble
    python -m experiments.ensemble --workdir=runs/ensemble

The second command takes the runs that have finished, so it can follow a sweep that was stopped.

Hardware: one GPU, where the eight seeds train as one pack, or a CPU
Result:   `docs/results/ensemble-DEVICE.md`, which this writes; docs/translation.md reads it.
"""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import app, flags, logging

from gru_research import Config, corpus_bleu, grid, load, prepare_process, preset
from gru_research.core.text import read_parallel
from gru_research.data import multi30k
from gru_research.training.directory import find_runs
from gru_research.training.status import read_status

COMBINATIONS = ("probability", "log_probability", "vote")
SIZES = (1, 2, 4, 8)


def get_config() -> Config:
    """One member."""
    return preset("multi30k")


def get_sweep() -> list[dict[str, Any]]:
    """Its seeds."""
    return grid({"seed": range(max(SIZES))})


def bleu_by_size(runs: list[Path], sources: list[str], references: list[str]) -> list[dict[str, Any]]:
    """For each size, the mean over as many ensembles as `runs` make with no member in common."""

    def bleu(members: list[Path], combination: str) -> float:
        translations = load(members, combination=combination).translate(sources, split_sentences=False)
        return corpus_bleu(translations, [references], "none").score

    rows = []
    for size in (size for size in SIZES if size <= len(runs)):
        ensembles = [runs[start : start + size] for start in range(0, len(runs) - size + 1, size)]
        row: dict[str, Any] = {"Members": size, "Ensembles": len(ensembles)}
        for combination in COMBINATIONS if size > 1 else COMBINATIONS[:1]:
            row[f"`{combination}`"] = statistics.mean(bleu(members, combination) for members in ensembles)
        print(row, flush=True)
        rows.append(row)
    return rows


def main(_: Sequence[str]) -> None:
    """Scores the ensembles on the test set of 2016."""
    from experiments.benchmarks import measure  # Not on the path when `sweep` reads this file.

    prepare_process()
    logging.set_verbosity(logging.WARNING)
    runs = [run.path for run in find_runs(flags.FLAGS.workdir) if read_status(run).name == "finished"]
    sources, references = read_parallel(multi30k.pair_of_files("tok", "test"))
    configs = [load(run).config for run in runs]
    steps = " or ".join(f"{count:,}" for count in sorted({config.train.steps for config in configs}))
    parts = [
        "# Ensembles",
        measure.provenance("python -m experiments.ensemble"),
        f"BLEU on Multi30k's test set of 2016, English to German, with a beam of {configs[0].decode.beam_size}. "
        f"The {len(runs)} members differ in their seed, and were trained for {steps} steps.",
        measure.markdown_table(bleu_by_size(runs, sources, references)),
    ]
    measure.result_path("ensemble", ".md").write_text("\n\n".join(parts) + "\n")


if __name__ == "__main__":
    flags.DEFINE_string("workdir", "runs/ensemble", "The sweep's folder.")
    app.run(main)
