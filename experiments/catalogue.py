"""What does each published cell learn, at the same size as the others and as a Transformer?

Command:  GRU_RESEARCH_DATA=FOLDER python experiments/catalogue.py --workdir=DIR
Hardware: one CPU core (AMD EPYC)
"""

import os
from pathlib import Path
from typing import Any

import gru_research as gr
from gru_research.training.presets import preset_settings

gr.load_cells(Path(__file__).parents[1] / "examples" / "transformer.py")

CELLS = (
    *("gru", "lstm", "indrnn", "janet", "cornn", "lem", "multiplicative_lstm", "mogrifier_lstm", "projected_lstm"),
    *("on_lstm", "slstm", "sru", "min_gru", "rg_lru", "lru", "mlstm", "deltanet"),
)
GATED = {"model.block": "gated", "model.layers": 1}
MODELS: dict[str, dict[str, Any]] = {
    **{cell: GATED | {"model.cell": cell} for cell in CELLS},
    "deltanet, most_beta=2": GATED | {"model.cell": "deltanet", "model.cell_options.most_beta": 2},
    # One layer of attention cannot look up what followed a key.
    "transformer": {"model.block": "transformer", "model.layers": 2, "model.block_options.context": 64},
}
LONGER = {"data.length": 500, "data.options.shortest": 41}


def tasks() -> dict[str, tuple[dict[str, Any], int, tuple[int, ...]]]:
    """For each task its settings, the parameters of a model, and the seeds."""
    presets, text = preset_settings(), Path(os.environ.get("GRU_RESEARCH_DATA", ""), "shakespeare", "input.txt.xz")
    recall = {"data.options.pairs": 12, "data.options.keys": 24, "data.options.values": 24, "data.length": 36}
    recall |= {"data.batch_size": 32, "train.steps": 800, "train.valid_every": 400}
    shakespeare = {
        "data.task": "language_model",
        "data.train_file": str(text),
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
        "parity": (presets["parity"] | {"train.steps": 600, "train.valid_every": 200}, 20_000, (0, 1)),
        "recall": (presets["recall"] | recall, 40_000, (0,)),
        "shakespeare": (shakespeare, 80_000, (0,)),
    }


def get_config() -> gr.Config:
    """Each point names its own task."""
    return gr.Config()


def points(task: str, model: str) -> list[dict[str, Any]]:
    """The seeds of one model on one task."""
    settings, parameters, seeds = tasks()[task]
    settings.pop("model.hidden_size", None)
    return gr.product(gr.matched(get_config(), [settings | MODELS[model]], parameters), gr.grid({"seed": seeds}))


def get_sweep() -> list[dict[str, Any]]:
    """Every model on every task."""
    return [point for task in tasks() for model in MODELS for point in points(task, model)]
