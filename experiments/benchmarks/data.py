"""How long does a large corpus take to prepare, and in how much memory?

    GRU_RESEARCH_DATA=FOLDER python experiments/benchmarks/data.py [--max_pairs=N]

Uses Kyoto (441,412 Japanese-English pairs) at word level with every word kept, and an empty cache. Each stage runs in a
new process, and is timed from its start, imports and loading included. Prints a Markdown table.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from absl import app, flags

from gru_research.data.batches import Batches
from gru_research.data.config import DataConfig
from gru_research.data.corpus import Corpus, load_corpus
from gru_research.data.dictionary import affordable_pairs, learn_dictionary
from gru_research.data.partitions import Partitions
from gru_research.data.shortlist import candidates, coverage

_MAX_PAIRS = flags.DEFINE_integer("max_pairs", 0, "Use a subset, for a quick look. 0: all.")
_STAGE = flags.DEFINE_string("stage", None, "Run one stage, in this process and with the usual cache.")


def first_batch(corpus: Corpus, batches: Batches) -> str:
    batches.at(0)
    return f"{len(corpus.train):,} pairs; {len(corpus.target_vocabulary):,} English words"


def epoch(corpus: Corpus, batches: Batches) -> str:
    filled = positions = 0
    for step in range(batches.steps_per_epoch):
        for side in batches.at(step).values():
            filled, positions = filled + (side > 0).sum(), positions + side.size
    return f"{batches.steps_per_epoch:,} batches in {len(batches.shapes)} shapes; {1 - filled / positions:.0%} padding"


def partitions(corpus: Corpus, batches: Batches) -> str:
    source_size, target_size = map(len, corpus.vocabularies)
    results = []
    for size in 15_000, 30_000:
        grouped = Partitions(batches, size, [source_size, target_size], group=True, keep_head=True)
        results.append(f"of {size:,} words: {grouped.count_ungrouped}, or {grouped.count} grouped")
    return "; ".join(results)


def dictionary(corpus: Corpus, batches: Batches) -> str:
    source, target = corpus.vocabularies
    assert corpus.valid
    pieces = [source.tokenize(sentence) for sentence in corpus.valid.source]
    learnt = learn_dictionary(corpus, affordable_pairs(corpus.train, epochs=10, on_cpu=True))
    lists = candidates([source.ids(line) for line in pieces], pieces, learnt, target, 15_000, 10)
    references = [target.ids(target.tokenize(sentence)) for sentence in corpus.valid.target]
    return f"lists of 15000,10 cover {coverage(lists, 15_000, references):.1%} of the dev references"


STAGES = {
    "Raw files to the first batch": first_batch,
    "The same, from the cache": first_batch,
    "Every batch of an epoch": epoch,
    "Partitions, grouped and not": partitions,
    "Dictionary": dictionary,
}


def run_stage(name: str, folder: Path) -> None:
    config = DataConfig(
        train_source=str(folder / "train.ja.xz"),
        train_target=str(folder / "train.en.xz"),
        valid_source=str(folder / "dev.ja"),
        valid_target=str(folder / "dev.en"),
        vocab_size=0,
        max_pairs=_MAX_PAIRS.value,
    )
    corpus = load_corpus(config)
    result = STAGES[name](corpus, Batches(corpus.train, config, seed=0))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    print(f"{time.process_time():.1f} s | {peak:.2f} GiB | {result}")


def main(_: list[str]) -> None:
    folder = Path(os.environ.get("GRU_RESEARCH_DATA", ""), "kyoto")
    if not folder.is_dir():
        sys.exit("Set GRU_RESEARCH_DATA to the folder that holds kyoto/.")
    if _STAGE.value:
        run_stage(_STAGE.value, folder)
        return
    print("| Stage | Time | CPU time | Peak memory | Result |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as cache:
        for name in STAGES:
            command = [sys.executable, __file__, f"--stage={name}", f"--max_pairs={_MAX_PAIRS.value}"]
            start = time.perf_counter()
            cells = subprocess.check_output(command, env=os.environ | {"GRU_RESEARCH_CACHE": cache}, text=True)
            print(f"| {name} | {time.perf_counter() - start:.1f} s | {cells.strip()} |", flush=True)


if __name__ == "__main__":
    app.run(main)
