"""GRU or LSTM on Multi30k, by amount of data and by sentence length?

Command:  GRU_RESEARCH_DATA=DATA python experiments/gru_or_lstm.py --workdir=DIR
Hardware: one CPU core (AMD EPYC)
Time:     13 CPU-minutes
Result:   no difference in BLEU beyond the seeds' spread (26.5 and 26.2 with all the data). The LSTM has the lower
          perplexity at every size.
"""

from typing import Any

import numpy as np

from gru_research import Config, Study, grid, matched, product

SEEDS, CELLS, PAIRS, PARAMETERS = (0, 1, 2), ("gru", "lstm"), (3000, 10_000, 29_000), 325_000


def get_config() -> Config:
    """A model small enough to train in under a minute on one core."""
    return Config().override(
        {
            "data.corpus": "multi30k/tok",
            "data.tokenizer": "sentencepiece",
            "data.vocab_size": 2000,
            "data.joint_vocabulary": True,
            "data.max_length": 48,
            "data.buckets": 2,
            "model.embedding_size": 64,
            "model.attention": "after",
            "model.attention_score": "dot",
            "model.layer_norm": True,
            "model.tie_embeddings": True,
            "model.dropout.embedding": 0.1,
            "model.dropout.vertical": 0.1,
            "model.dropout.output": 0.1,
            "output.label_smoothing": 0.1,
            "optimizer.learning_rate": 1e-2,
            "optimizer.weight_decay": 0.1,
            "optimizer.warmup_steps": 50,
            "optimizer.schedule": "cosine",
            "optimizer.decay_steps": 1000,
            "optimizer.floor": 0.2,
            "train.steps": 1000,
            "train.valid_every": 500,
            "decode.beam_size": 1,
            "decode.bleu_tokenize": "none",
            "decode.dictionary": False,
        }
    )


def get_sweep() -> list[dict[str, Any]]:
    """Both cells on each amount of data."""
    cells = matched(get_config(), grid({"model.cell": CELLS}), PARAMETERS)
    return product(grid({"data.max_pairs": PAIRS}), cells, grid({"seed": SEEDS}))


def by_length(study: Study) -> list[dict[str, object]]:
    """BLEU by the length of the source, over the seeds of each cell."""
    from gru_research.core.text import read_lines
    from gru_research.data.corpus import load_corpus
    from gru_research.evaluation.comparison import Comparison

    rows: dict[str, dict[str, object]] = {}
    for arm in study.tables[0].rows.values():
        first = arm.records[0]
        test = load_corpus(first.identity.config.data).test
        systems = [read_lines(run.directory.path / "test.translations.txt") for run in arm.records]
        comparison = Comparison(systems, [test.target], "none")
        for seeds in zip(*(comparison.by_length(k, test.source) for k in range(len(systems))), strict=True):
            words, bleu = f"{max(seeds[0].shortest, 1)} to {seeds[0].longest}", [bucket.bleu for bucket in seeds]
            row = rows.setdefault(words, {"Source words": words, "Sentences": seeds[0].sentences})
            row[f"{first.settings['name']}: BLEU"] = f"{np.mean(bleu):.1f} ± {np.std(bleu, ddof=1):.1f}"
    return list(rows.values())


def main() -> None:
    """Trains and publishes."""
    from arms import publish, size, spread, table, train_arms

    study = train_arms(get_config(), get_sweep()).named({cell.upper(): {"model.cell": cell} for cell in CELLS})
    columns = {"BLEU": spread("test_bleu", 1), "perplexity": spread("test_perplexity", 1)}
    whole = study.where({"data.max_pairs": PAIRS[-1]})
    tables = table(study.by("data.max_pairs"), "Cell", columns), by_length(whole)
    chart = study.by().against("data.max_pairs", "test_bleu")
    publish(chart, *tables, table(whole, "Cell", {"Width (parameters)": size}))


if __name__ == "__main__":
    main()
