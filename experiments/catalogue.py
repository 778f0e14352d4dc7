"""What does each published cell learn, at the same size as the others and as a Transformer?

Command:  GRU_RESEARCH_DATA=DATA python experiments/catalogue.py --workdir=DIR
Hardware: one CPU core (AMD EPYC)
Time:     about 35 CPU-minutes
Result:   No cell that is linear in its state with positive gates learns parity, and matrix memories win at recall.
          docs/catalogue.md explains the exceptions.
"""

import argparse
import os
from pathlib import Path
from typing import Any, NamedTuple

import gru_research as gr
from gru_research.core import runtime
from gru_research.sweeps.plan import Point
from gru_research.training.presets import preset_settings

gr.load_cells(Path(__file__).parents[1] / "examples" / "transformer.py")

CELLS = (
    *("gru", "lstm", "indrnn", "janet", "cornn", "lem", "multiplicative_lstm", "mogrifier_lstm", "projected_lstm"),
    *("on_lstm", "slstm", "sru", "min_gru", "rg_lru", "lru", "mlstm", "deltanet"),
)
# One layer of attention cannot look up what followed a key.
TRANSFORMER = {"model.block": "transformer", "model.layers": 2, "model.block_options.context": 64}
MODELS: dict[str, dict[str, Any]] = {
    **{cell: {"model.cell": cell} for cell in CELLS},
    "deltanet, most_beta=2": {"model.cell": "deltanet", "model.cell_options.most_beta": 2},
    "transformer": TRANSFORMER,
    "transformer, heads=1": TRANSFORMER | {"model.block_options.heads": 1},
}
# Alone on two inputs, a cell without recurrent matrices would need hundreds of units to reach its parameters.
WIDEST = 80
GATED = {"model.block": "gated"}
LONGER = {"data.length": 500, "data.options.shortest": 41}


class Column(NamedTuple):
    """One task, on which each model has about so many `parameters`."""

    settings: dict[str, Any]
    parameters: int
    seeds: tuple[int, ...] = (0,)


def columns() -> dict[str, Column]:
    """By heading."""
    parity, recall = (
        {key: value for key, value in preset_settings()[task].items() if key != "model.hidden_size"}
        for task in ("parity", "recall")
    )
    recall |= {"data.options.pairs": 12, "data.options.keys": 24, "data.options.values": 24, "data.length": 36}
    recall |= {"data.batch_size": 32, "train.steps": 800, "train.valid_every": 400}
    shakespeare = {
        "data.task": "language_model",
        "data.train_file": str(Path(os.environ.get("GRU_RESEARCH_DATA", ""), "shakespeare", "input.txt.xz")),
        "data.tokenizer": "char",
        "data.batch_size": 16,
        "data.length": 64,
        "model.embedding_size": 32,
        "optimizer.name": "muon",
        "optimizer.learning_rate": 1e-2,
        "optimizer.warmup_steps": 20,
        "optimizer.schedule": "cosine",
        "optimizer.decay_steps": 800,
        "train.steps": 800,
        "train.valid_every": 0,
    }
    return {
        "Parity, cell alone": Column(parity, 4_000, (0, 1)),
        "Parity, in a block": Column(parity | GATED | {"train.steps": 600, "train.valid_every": 200}, 20_000, (0, 1)),
        "Recall": Column(recall | GATED, 40_000),
        "Shakespeare": Column(shakespeare | GATED, 80_000),
    }


def get_config() -> gr.Config:
    """Each point names its own task."""
    return gr.Config()


def get_sweep() -> list[dict[str, Any]]:
    """Every model in every column."""
    sweep = []
    for settings, parameters, seeds in columns().values():
        models = gr.matched(get_config(), [settings | model for model in MODELS.values()], parameters)
        models = [model | {"model.hidden_size": min(model["model.hidden_size"], WIDEST)} for model in models]
        sweep += gr.product(models, gr.grid({"seed": seeds}))
    return sweep


def _score(run: Point) -> str:
    if not run.results:
        return "diverged"
    if run.config.data.task == "parity":
        return f"{gr.load(run.workdir).evaluate(settings=LONGER)['accuracy']:.0%}"
    if run.config.data.task == "recall":
        return f"{run.results['test_accuracy']:.0%}"
    return f"{run.results['test_bits_per_character']:.2f}"


def main() -> None:
    """Trains, and writes the table."""
    from benchmarks.measure import RESULTS, markdown_table, provenance

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workdir", required=True, help="The sweep's folder. What is finished there is kept.")
    runtime.prepare_process()
    points = iter(gr.run_sweep(get_config(), get_sweep(), parser.parse_args().workdir))
    rows, notes = [{"Model": name} for name in MODELS], []
    for heading, column in columns().items():
        sizes = []
        for row in rows:
            runs = [next(points) for _ in column.seeds]
            row[heading] = f"{', '.join(map(_score, runs))} ({runs[0].config.model.hidden_size})"
            sizes += [run.results["parameters"] for run in runs if run.results]
        notes.append(f"- {heading}: {min(sizes):,} to {max(sizes):,} parameters.")
    parts = [
        "Test scores by seed, with the width in brackets: accuracy on parity at lengths 41 to 500, accuracy on recall, "
        "and bits a character on Shakespeare.",
        markdown_table(rows),
        "\n".join(notes),
        provenance("python experiments/catalogue.py --workdir=DIR"),
    ]
    print(text := "\n\n".join(parts))
    (RESULTS / "catalogue.md").write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
