"""Does the `classify` preset, untouched, sort TREC's questions into their six classes?

Command:  GRU_RESEARCH_DATA=DATA python experiments/trec.py --workdir=DIR
Hardware: one CPU core (AMD EPYC)
Time:     1 CPU-minute
Result:   88.4% on the test set, the mean of three seeds (88.4, 87.8, 89.0).

The data is that of Li and Roth 2002. The preset was chosen on validation scores alone.
"""

import argparse
import os
import statistics
import time
from pathlib import Path

from gru_research import preset, train
from gru_research.core import runtime
from gru_research.core.text import read_lines

SEEDS = (0, 1, 2)


def write_table(split: str, path: Path) -> None:
    """Turns lines such as `HUM:desc Who was Galileo ?` into a question and its coarse class."""
    lines = read_lines(Path(os.environ["GRU_RESEARCH_DATA"]) / "trec" / f"TREC.{split}", "latin-1")
    rows = (f"{line.partition(' ')[2]}\t{line.partition(':')[0]}\n" for line in lines)
    path.write_text("".join(rows), encoding="utf-8")


def main() -> None:
    """Trains each seed, or resumes it, and prints the scores."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workdir", required=True, type=Path, help="The folder for the tables and the runs.")
    workdir = parser.parse_args().workdir
    runtime.prepare_process()

    workdir.mkdir(parents=True, exist_ok=True)
    files = {}
    for split in ("train", "test"):
        files[f"data.{split}_file"] = workdir / f"{split}.tsv"
        write_table(split, workdir / f"{split}.tsv")

    runs = [train(preset("classify").override(files | {"seed": seed}), workdir / f"seed={seed}") for seed in SEEDS]
    for split in ("valid", "test"):
        scores = [100 * results[f"{split}_accuracy"] for results in runs]
        print(f"{split}: {statistics.mean(scores):.1f}% ({', '.join(f'{score:.1f}' for score in scores)})")
    print(f"This took {time.process_time() / 60:.1f} CPU-minutes.")


if __name__ == "__main__":
    main()
