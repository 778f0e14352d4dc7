"""Is translation as fast as at another commit? Whole commands, in turn, in one run.

    python -m experiments.benchmarks.revision COMMIT

Reads Multi30k from GRU_RESEARCH_DATA, and writes `docs/results/revision-DEVICE.md`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from experiments.benchmarks import measure

ROOT = Path(__file__).parents[2]
REPEATS = 2


def _cases() -> dict[str, list[str]]:
    stem = Path(os.environ["GRU_RESEARCH_DATA"], "multi30k/tok/train.lc.norm.tok")
    only_training = {"data.train_source": f"{stem}.en.gz", "data.train_target": f"{stem}.de.gz", "data.holdout": 0}
    only_training |= {"data.buckets": 1, "data.max_length": 16, "train.steps": 24, "decode.dictionary": False}
    if measure.SMALL:
        return {
            "small": [
                "--config=benchmark",
                *(f"--config.{k}={v}" for k, v in (only_training | measure.SMALL_TRANSLATOR).items()),
            ]
        }
    return {
        "`default`, to its BLEU": [],
        "`benchmark`, 24 steps": ["--config=benchmark", *(f"--config.{k}={v}" for k, v in only_training.items())],
    }


def _train(code: Path, cache: Path, flags: list[str]) -> tuple[float, float]:
    """The seconds of the whole command, and its targets a second."""
    environment = os.environ | {"PYTHONPATH": str(code), "GRU_RESEARCH_CACHE": str(cache)}
    with tempfile.TemporaryDirectory() as folder:
        command, start = [sys.executable, "-m", "gru_research", "train", "--workdir=run", *flags], time.perf_counter()
        subprocess.run(command, env=environment, cwd=folder, capture_output=True, check=True)
        results = json.loads(Path(folder, "run", "results.json").read_text())
        return time.perf_counter() - start, results["target_tokens_per_second"]


def main() -> None:
    """Runs each case with an empty cache and then with a full one, and writes the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    commit, rows = parser.parse_args().commit, []
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", commit, "gru_research"], cwd=ROOT, capture_output=True, check=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        trees = {commit: Path(folder), "this checkout": ROOT}
        for case, flags in _cases().items():
            timed: dict[str, list[tuple[float, float]]] = {name: [] for name in trees}
            for name in [*trees] * REPEATS:
                timed[name].append(_train(trees[name], Path(folder, f"cache {name}"), flags))
            for name, ((cold, first), (warm, second)) in timed.items():
                speed = max(first, second)
                rows.append({"Preset": case, "Code": name, "Cold, s": cold, "Warm, s": warm, "Targets/s": speed})
    source = measure.provenance(f"python -m experiments.benchmarks.revision {commit}")
    text = f"# Against another commit\n\n{source} The speed is the better of the two runs.\n\n"
    text += measure.markdown_table(rows) + "\n"
    measure.result_path("revision", ".md").write_text(text)
    print(text)


if __name__ == "__main__":
    main()
