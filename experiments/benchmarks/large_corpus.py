"""How long is it from the raw files of a WMT-sized corpus to the first training step, and in how much memory?

    GRU_RESEARCH_DATA=FOLDER python experiments/benchmarks/large_corpus.py [--copies=10]

Trains the default preset on copies of Kyoto's compressed files (441,412 Japanese-English pairs each), with empty
caches. The vocabularies are learnt and the other sets held out. Copies bring no new words, as more real text would.
"""

import os
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from absl import app, flags, logging

_COPIES = flags.DEFINE_integer("copies", 10, "How many times Kyoto is repeated.")


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    kyoto = Path(os.environ.get("GRU_RESEARCH_DATA", ""), "kyoto")
    if not kyoto.is_dir():
        sys.exit("Set GRU_RESEARCH_DATA to the folder that holds kyoto/.")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GRU_RESEARCH_CACHE"] = folder
        files = {"data.train_source": Path(folder, "train.ja.xz"), "data.train_target": Path(folder, "train.en.xz")}
        for path in files.values():
            path.write_bytes((kyoto / path.name).read_bytes() * _COPIES.value)
        start = time.perf_counter()

        def report(stage: str) -> None:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
            print(f"| {stage} | {time.perf_counter() - start:.0f} s | {time.process_time():.0f} s | {peak:.2f} GiB |")

        def at_first_step(run: Any, row: Any, state: Any) -> None:
            report(f"The first step, with {run.progress.compile_seconds:.0f} s of compiling it")
            sys.exit()

        # Start-up is timed too.
        from gru_research import preset, train
        from gru_research.data.corpus import load_corpus

        config = preset().override(files | {"train.log_every": 1})
        print("| From the start to | Time | CPU time | Peak memory |\n|---|---|---|---|")
        report(f"{len(load_corpus(config.data).train):,} pairs in the cache")
        train(config, Path(folder, "run"), at_first_step)


if __name__ == "__main__":
    app.run(main)
