"""Whole runs, from the launch of the command to its last score, with a cold and a warm cache, beside PyTorch's.

    python -m experiments.benchmarks.runs

Reads Multi30k from GRU_RESEARCH_DATA, and writes `docs/results/runs-DEVICE.md`.
"""

import importlib.util
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from experiments.benchmarks import measure
from gru_research import preset
from gru_research.core.workers import Failure
from gru_research.data.batches import Batches
from gru_research.data.corpus import load_corpus
from gru_research.data.pairs import encode
from gru_research.tuning import processes

Row = dict[str, Any]
_TWIN = "PyTorch"


class Case(NamedTuple):
    """A preset with some changes, run once for each of `caches`. Under the twin's `name` it is run in PyTorch."""

    name: str
    preset: str
    settings: dict[str, Any]
    caches: tuple[str, ...] = ("cold", "warm")
    xla_flags: str = ""
    first_step_only: bool = False


def _cases(on_gpu: bool) -> list[Case]:
    small = measure.SMALL_TRANSLATOR if measure.SMALL else {}
    # What the twin does: no validation on the way, and greedy search at the end.
    plain = {"train.valid_every": 0, "decode.beam_size": 1, "decode.valid_beam_size": 1, "decode.dictionary": False}
    plain |= {"train.steps": 8000, "train.checkpoint_every": 8000} if on_gpu else {"train.steps": 16}
    ours = Case("Ours", "benchmark", plain | small)
    first = ours._replace(name="Ours, to the first step", first_step_only=True)
    cases = [first, ours, ours._replace(name=_TWIN, caches=("-",))]
    if on_gpu or measure.SMALL:
        cases += [
            ours._replace(name="Ours, with no autotuning", caches=("cold",), xla_flags="--xla_gpu_autotune_level=0"),
            first._replace(
                name="Ours on the scan, to the first step", settings=first.settings | {"model.backend": "scan"}
            ),
            Case("Ours", "multi30k", small),
        ]
    return [case for case in cases if case.name != _TWIN or importlib.util.find_spec("torch")]


def _timed(command: list[str], environment: dict[str, str], to_first_step: bool) -> tuple[float | None, float, str]:
    """The seconds until the first step is reported and until the end, and what the command printed."""
    start, first, said = time.perf_counter(), None, []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | environment, text=True, **pipes) as process:
        for line in process.stderr:
            said.append(line)
            if line.startswith("step 1/"):
                first = time.perf_counter() - start
                if to_first_step:
                    process.kill()
        printed = process.stdout.read()
    if process.returncode and not (to_first_step and first):
        raise RuntimeError("".join(said[-20:]))
    return first, time.perf_counter() - start, printed


def _ours(case: Case, folder: Path, cache: str) -> Row:
    # A row of metrics makes the host wait for the device, so only a run that ends at its first step asks for that one.
    settings = case.settings | ({"train.log_every": 1} if case.first_step_only else {})
    command = [sys.executable, "-m", "gru_research", "train", f"--workdir={folder / cache}", f"--config={case.preset}"]
    command += [f"--config.{key}={value}" for key, value in settings.items()]
    environment = {"GRU_RESEARCH_CACHE": str(folder / "cache"), "XLA_FLAGS": case.xla_flags}
    first, whole, _ = _timed(command, environment, case.first_step_only)
    if case.first_step_only:
        return {"First step, s": first}
    results = json.loads((folder / cache / "results.json").read_text())
    row = {"Steps": results["steps"], "Whole, s": whole, "Training, s": results["train_seconds"]}
    return row | {"Compiling steps, s": results["compile_seconds"], "Test BLEU": results["test_bleu"]}


def _twin(case: Case, folder: Path, _: str) -> Row:
    config = preset(case.preset).override(case.settings)
    corpus, file = load_corpus(config.data), folder / "run.pickle"
    sources = encode(corpus.test.source, corpus.source_vocabulary)
    parts = np.array_split(np.argsort(sources.lengths), 4)
    run = {
        "sizes": (*map(len, corpus.vocabularies), config.model.embedding_size, config.model.hidden_size),
        "train": list(map(Batches(corpus.train, config.data, config.seed).at, range(config.train.steps))),
        "test": [{"source": sources.padded(part, len(part), sources.lengths[part].max() + 1)} for part in parts],
        "references": [corpus.test.target[k] for k in np.concatenate(parts)],
        "words": [corpus.target_vocabulary.detokenize([token]) for token in corpus.target_vocabulary.tokens],
    }
    file.write_bytes(pickle.dumps(run))
    first, whole, printed = _timed([sys.executable, "-m", "experiments.benchmarks.torch_twin", str(file)], {}, False)
    return {"First step, s": first, "Steps": config.train.steps, "Whole, s": whole, "Test BLEU": float(printed)}


def prepare(case: Case) -> Callable[[], list[Row]]:
    """The runs of one case share a cache, which starts empty."""

    def rows() -> list[Row]:
        run, about = _twin if case.name == _TWIN else _ours, {"System": case.name, "Preset": f"`{case.preset}`"}
        with tempfile.TemporaryDirectory() as folder:
            return [about | {"Cache": cache} | run(case, Path(folder), cache) for cache in case.caches]

    return rows


def main() -> None:
    """Runs one command at a time."""
    processes.share_the_gpu()
    cases, rows = _cases(jax.default_backend() == "gpu"), []
    for case, found in zip(cases, measure.apart(prepare, cases, 1, timeout=1200), strict=True):
        if isinstance(found, Failure):
            sys.exit(f"{case.name}: {found.reason}")
        print(*found, sep="\n", file=sys.stderr)
        rows += found
    packages = ["jax", "flax", *(["torch"] if any(case.name == _TWIN for case in cases) else [])]
    text = (
        f"# Whole runs\n\n{measure.provenance('python -m experiments.benchmarks.runs', packages)} Multi30k (Elliott et "
        "al. 2016); each command once. The twin is handed our batches ready-made, runs in CUDA graphs on a GPU, and "
        "scores only the test set. Ours also prepares the text, saves a checkpoint and scores the validation set. "
        f"Both decode the `benchmark` model greedily.\n\n{measure.markdown_table(rows)}\n"
    )
    measure.result_path("runs", ".md").write_text(text)
    print(text)


if __name__ == "__main__":
    main()
