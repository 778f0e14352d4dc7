"""Training Zaremba's small language model against a PyTorch twin, and the way to the first step on a large corpus.

    python -m experiments.benchmarks.language_model

Reads the Penn Treebank from GRU_RESEARCH_DATA, and writes `docs/results/language_model-DEVICE.md`.
"""

import argparse
import contextlib
import functools
import importlib.util
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from experiments import ptb_small
from experiments.benchmarks import measure
from experiments.benchmarks.ours import SPEED, prepare_row
from gru_research import Config, preset, train
from gru_research.core import runtime
from gru_research.core.workers import Failure
from gru_research.data.running_text import find_text
from gru_research.data.token_stream import learn_vocabulary, load_stream
from gru_research.data.windows import Windows
from gru_research.tuning import processes

Row = dict[str, Any]
WORD_TYPES, WORDS_IN_LINE, WORDS_AT_ONCE = 300_000, 20, 100_000


class System(NamedTuple):
    """One way to train. Ours chooses its own `precision`."""

    name: str
    precision: str = ""
    graphed: bool = False


def _peer(config: Config, system: System) -> Callable[[], Row]:
    from experiments.benchmarks import torch_language_model  # PyTorch is an optional extra.

    data, text = config.data, find_text(config.data, "train")
    vocabulary = learn_vocabulary(text, data)
    windows = Windows(load_stream(text, vocabulary), data.batch_size, data.batch_size, data.length)
    batches = [
        {"source": batch["inputs"].T.copy(), "target": batch["targets"].T.copy()}
        for batch in map(windows.at, range(config.train.steps))
    ]
    return torch_language_model.prepare(config, len(vocabulary), batches, system.precision, system.graphed)


def prepare_training(steps: int, system: System) -> Callable[[], Row]:
    """All systems get the same allocator settings and the same batches, and compile afresh."""
    runtime.prepare_process()
    jax.config.update("jax_enable_compilation_cache", False)
    only_training = {"data.valid_file": "", "data.test_file": "", "data.holdout": 0}
    config = ptb_small.get_config().override(only_training | {"train.steps": steps, "train.checkpoint_every": steps})
    return _peer(config, system) if system.precision else prepare_row(config, steps // 8 + 1)


def _rows(found: Iterable[Any]) -> Iterable[Row]:
    for row in found:
        if isinstance(row, Failure):
            sys.exit(row.reason)
        yield row


def training_table(steps: int) -> list[Row]:
    """Times every system, one after the other, and keeps each at its best precision."""
    on_gpu, systems, best = jax.default_backend() == "gpu", [System("Ours")], dict[str, Row]()
    if importlib.util.find_spec("torch"):
        for precision in ("float32", "float16", "bfloat16") if on_gpu else ("float32",):
            systems += [System("PyTorch", precision)]
            systems += [System("PyTorch, in a CUDA graph", precision, graphed=True)] if on_gpu else []
    prepare = functools.partial(prepare_training, steps)
    found = measure.apart(prepare, systems, processes.default_workers(), timeout=1200)
    for system, row in zip(systems, _rows(found), strict=True):
        best[system.name] = max(row, best.get(system.name, row), key=lambda row: row[SPEED])
    return [{"System": name, **row, "Our speed-up": best["Ours"][SPEED] / row[SPEED]} for name, row in best.items()]


def write_corpus(path: Path, words: int, one_line: bool) -> None:
    """Made-up words whose frequencies follow Zipf's law."""
    rng = np.random.default_rng(0)
    types = np.array([np.base_repr(number, 36).lower() for number in range(1296, 1296 + WORD_TYPES)], object)
    with path.open("w") as file:
        for _ in range(max(words // WORDS_AT_ONCE, 1)):
            ranks = (WORD_TYPES ** rng.random(WORDS_AT_ONCE)).astype(int) - 1
            lines = types[ranks].reshape(-1, WORDS_IN_LINE).tolist()
            file.writelines(" ".join(line) + (" " if one_line else "\n") for line in lines)


class _FirstStep(Exception):
    """Ends a run before it validates."""


def prepare_start(case: tuple[int, bool]) -> Callable[[], Row]:
    """The preset on a corpus of so many words, perhaps in one line, with nothing in the cache."""
    folder = tempfile.TemporaryDirectory()
    os.environ["GRU_RESEARCH_CACHE"] = f"{folder.name}/cache"
    runtime.prepare_process()
    write_corpus(corpus := Path(folder.name, "corpus.txt"), *case)
    config = preset("language_model").override({"data.train_file": corpus, "train.log_every": 1})

    def stop(*_: Any) -> None:
        raise _FirstStep

    def start() -> Row:
        wall, cpu = time.perf_counter(), time.process_time()
        with folder, contextlib.suppress(_FirstStep):
            train(config, f"{folder.name}/run", stop)
        # Linux counts in KiB, and macOS in bytes.
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        return {
            "Words": f"{case[0]:,}",
            "Lines": "one" if case[1] else f"of {WORDS_IN_LINE} words",
            "Seconds": time.perf_counter() - wall,
            "CPU seconds": time.process_time() - cpu,
            "Peak MiB": peak,
        }

    return start


def main() -> None:
    """Writes both tables."""
    processes.share_the_gpu()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, help="Training steps to time. 0: none.")
    parser.add_argument("--words", type=int, nargs="*", default=[10**7, 10**8], help="The sizes of the corpora.")
    parser.add_argument("--one_line", action="store_true", help="Make each corpus one line, as text8 is.")
    parser.add_argument("--output", type=Path, default=measure.RESULTS, help="The folder to write to.")
    arguments = parser.parse_args()
    if measure.SMALL:
        arguments.steps, arguments.words = 8, arguments.words and [10**5]
    steps = (2000 if jax.default_backend() == "gpu" else 150) if arguments.steps is None else arguments.steps

    packages = ["jax", "flax", *(["torch"] if importlib.util.find_spec("torch") else [])]
    command = " ".join(["python -m experiments.benchmarks.language_model", *sys.argv[1:]])
    parts = ["# Language models", measure.provenance(command, packages)]
    if steps:
        parts += [f"{steps} steps of Zaremba's small LSTM on the Penn Treebank (Marcus et al. 1993)."]
        parts += [measure.markdown_table(training_table(steps))]
    if arguments.words:
        cases = [(words, arguments.one_line) for words in arguments.words]
        parts += ["From made-up text to the end of the preset's first step, with an empty cache, compiling included."]
        parts += [measure.markdown_table(list(_rows(measure.apart(prepare_start, cases, 1, timeout=1200))))]
    text = "\n\n".join(parts) + "\n"
    measure.result_path("language_model", ".md", arguments.output).write_text(text)
    print(text)


if __name__ == "__main__":
    main()
