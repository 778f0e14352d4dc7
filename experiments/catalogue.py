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


def get_sweep() -> list[dict[str, Any]]:
    """Every model on every task."""
    sweep = []
    for settings, parameters, seeds in tasks().values():
        settings.pop("model.hidden_size", None)
        models = gr.matched(get_config(), [settings | model for model in MODELS.values()], parameters)
        sweep += gr.product(models, gr.grid({"seed": seeds}))
    return sweep


def _row(name: str, runs: dict[str, list[Point]]) -> dict[str, str]:
    def scores(results: Iterable[Mapping[str, float] | None], key: str, style: str) -> str:
        return ", ".join(format(each[key], style) if each else "diverged" for each in results)

    parity, recall, text = ([run.results for run in runs[task]] for task in ("parity", "recall", "language_model"))
    longer = [run.results and gr.load(run.workdir).evaluate(settings=LONGER) for run in runs["parity"]]
    return {
        "Model": name,
        "Parity at 40": scores(parity, "test_accuracy", ".0%"),
        "Parity at 41 to 500": scores(longer, "accuracy", ".0%"),
        "Recall": scores(recall, "test_accuracy", ".0%"),
        "Shakespeare, bits a character": scores(text, "test_bits_per_character", ".3f"),
        "Widths": ", ".join(str(each[0].config.model.hidden_size) for each in runs.values()),
        "Thousands of parameters": ", ".join(_thousands(each[0]) for each in runs.values()),
    }


def _thousands(run: Point) -> str:
    return f"{run.results['parameters'] / 1000:.0f}" if run.results else "-"


def main() -> None:
    """Trains, and writes the table."""
    from benchmarks.measure import RESULTS, markdown_table, provenance

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workdir", required=True, help="The sweep's folder. What is finished there is kept.")
    runtime.prepare()
    points = iter(gr.run_sweep(get_config(), get_sweep(), parser.parse_args().workdir))
    runs: dict[str, dict[str, list[Point]]] = {name: {} for name in MODELS}
    for settings, _, seeds in tasks().values():
        for name in MODELS:
            runs[name][settings["data.task"]] = [next(points) for _ in seeds]
    table = markdown_table([_row(name, each) for name, each in runs.items()])
    print(text := f"{table}\n\n{provenance('python experiments/catalogue.py --workdir=DIR')}")
    (RESULTS / "catalogue.md").write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
