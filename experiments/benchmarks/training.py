"""Whole training steps of the `benchmark` preset through `train`, against the same model in PyTorch.

    python -m experiments.benchmarks.training

Reads Multi30k from GRU_RESEARCH_DATA, and writes `docs/results/training-DEVICE.md` and a plot beside it.
Two CPU cores take about three minutes.
"""

import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from experiments.benchmarks import measure
from experiments.benchmarks.ours import SPEED, prepare_row
from gru_research import Config, preset
from gru_research.core import runtime
from gru_research.core.workers import Failure
from gru_research.data.batches import Batches
from gru_research.data.corpus import load_corpus
from gru_research.tuning import processes

Row = dict[str, Any]
# Steps on a CPU and on a GPU, where they are four epochs. PyTorch without a graph takes the first few of them.
STEPS, EAGER_STEPS = {False: 48, True: 912}, 48


class Peer(NamedTuple):
    """One way to run the PyTorch twin."""

    precision: str
    random: bool = False
    graphed: bool = False


def _config() -> Config:
    stem = Path(os.environ["GRU_RESEARCH_DATA"], "multi30k/tok/train.lc.norm.tok")
    files = {"data.train_source": f"{stem}.en.gz", "data.train_target": f"{stem}.de.gz", "data.holdout": 0}
    steps = {"train.steps": STEPS[jax.default_backend() == "gpu"]}
    return preset("benchmark").override(files | steps | (measure.SMALL_TRANSLATOR if measure.SMALL else {}))


def _peer(config: Config, peer: Peer) -> Callable[[], Row]:
    from experiments.benchmarks import torch_twin  # PyTorch is an optional extra.

    corpus, steps = (
        load_corpus(config.data),
        range(config.train.steps if peer.graphed or measure.SMALL else EAGER_STEPS),
    )
    pairs, rows, rng = corpus.train, config.data.batch_size, np.random.default_rng(0)
    if peer.random:
        chosen = [rng.choice(len(pairs), rows, replace=False) for _ in steps[: len(steps) // 2]]
        longest = [(pairs.source.lengths[i].max() + 1, pairs.target.lengths[i].max() + 1) for i in chosen]
        batches = [pairs.batch(i, (rows, *lengths)) for i, lengths in zip(chosen, longest, strict=True)]
    else:
        batches = list(map(Batches(pairs, config.data, config.seed).at, steps))
    sizes = (*map(len, corpus.vocabularies), config.model.embedding_size, config.model.hidden_size)
    return torch_twin.prepare(sizes, batches, peer.precision, peer.graphed)


def prepare(system: Peer | dict[str, Any]) -> Callable[[], Row]:
    """All systems get the same allocator settings, and compile afresh."""
    runtime.prepare_process()
    jax.config.update("jax_enable_compilation_cache", False)
    if isinstance(system, Peer):
        return _peer(_config(), system)
    config = _config().override(system)
    return prepare_row(config, min(config.train.steps, STEPS[True] // 4))


def _systems(on_gpu: bool) -> list[tuple[str, Peer | dict[str, Any]]]:
    ours = {"Ours, attention inside the loop": {}, "Ours, attention after the stack": {"model.attention": "after"}}
    if on_gpu:
        ours["Ours, attention inside the loop, on the scan"] = {"model.backend": "scan"}
    ways = {"random batches": {"random": True}, "our batches": {}}
    ways |= {"our batches, in a CUDA graph": {"graphed": True}} if on_gpu else {}
    precisions = ("float32", "float16", "bfloat16") if on_gpu else ("float32",)
    peers = [(f"PyTorch, {name}", Peer(each, **way)) for name, way in ways.items() for each in precisions]
    return [*ours.items(), *(peers if importlib.util.find_spec("torch") else ())]


def main() -> None:
    """Compiles and times every system alone, and keeps each at its best precision."""
    processes.share_the_gpu()
    on_gpu, best = jax.default_backend() == "gpu", dict[str, Row]()
    names, systems = zip(*_systems(on_gpu), strict=True)
    for name, row in zip(names, measure.apart(prepare, systems, 1, timeout=1200), strict=True):
        print(name, row, file=sys.stderr)
        if isinstance(row, Failure):
            sys.exit(f"{name}: {row.reason}")
        best[name] = max(row, best.get(name, row), key=lambda row: row[SPEED])
    rows = [
        {"System": name, **row, "First row's speed-up": best[names[0]][SPEED] / row[SPEED]}
        for name, row in best.items()
    ]
    plot = measure.result_path("training", ".png")
    measure.plot_bars(
        plot, {name: {"training": row[SPEED]} for name, row in best.items()}, "target tokens/s", log=False
    )
    packages = ["jax", "flax", *(["torch"] if isinstance(systems[-1], Peer) else [])]
    note = measure.provenance("python -m experiments.benchmarks.training", packages)
    text = (
        f"# Training speed\n\n{note} {STEPS[on_gpu]} steps on Multi30k (Elliott et al. 2016); PyTorch without a graph "
        f"takes {EAGER_STEPS}, or half as many random batches. Each system had the machine to itself."
        f"\n\n{measure.markdown_table(rows)}\n\n![Training speed]({plot.name})\n"
    )
    measure.result_path("training", ".md").write_text(text)
    print(text)


if __name__ == "__main__":
    main()
