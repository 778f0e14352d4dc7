"""Which way to train and decode with a very large vocabulary? Japanese to English on Kyoto (NICT, CC BY-SA 3.0).

    python -m experiments.large_vocabulary --workdir=runs/large_vocabulary

An accelerator trains on the whole corpus, and a CPU on its short sentences. Every English word is in the vocabulary.

Hardware: one CPU core
Time:     about an hour
Result:   `docs/results/large_vocabulary-DEVICE.md`, which this writes; docs/vocabulary.md reads it.
"""

import os
import re
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
from absl import app, flags, logging

from experiments.benchmarks import measure
from gru_research import Config, corpus_bleu, load, prepare_process, preset, train
from gru_research.core.text import read_lines, read_parallel
from gru_research.models.translator import Translator

_WORKDIR = flags.DEFINE_string("workdir", "runs/large_vocabulary", "Where the text and the runs are kept.")
_CREDIT = "Data: NICT's Japanese-English Bilingual Corpus of Wikipedia's Kyoto Articles (CC BY-SA 3.0)."
_SEEDS = (0, 1, 2)
_TIMED_SENTENCES = 256
_SETTINGS = {
    "data.source_tokenizer": "char",
    "data.target_tokenizer": "space",
    "data.vocab_size": 0,
    "data.max_length": 400,
    "decode.bleu_tokenize": "none",
    "decode.length_ratio": 1.0,
    "decode.dictionary": False,
    "train.valid_every": 0,
    "train.checkpoint_every": 5000,
}
Pair = tuple[str, str]


class Size(NamedTuple):
    """A slice of the corpus by its longest English sentence in words, the words of a partition, and the model."""

    longest: int
    tau: int
    settings: dict[str, Any]


def _model(hidden: int, embedding: int, steps: int) -> dict[str, Any]:
    schedule = {"optimizer.schedule": "cosine", "optimizer.decay_steps": steps, "train.steps": steps}
    return {"model.hidden_size": hidden, "model.embedding_size": embedding, **schedule}


_ON_A_CPU = {"model.attention": "after", "model.attention_score": "dot", "data.buckets": 2}
_BRIEFLY = {"optimizer.learning_rate": 1e-2, "data.batch_size": 64}
_LONGER = {"optimizer.learning_rate": 6e-3, "data.batch_size": 128, "model.dropout.output": 0.1}
WHOLE = Size(10**6, 15_000, _model(512, 256, 30_000) | {"data.batch_tokens": 8192, "data.buckets": 6})
SHORT = Size(15, 5_000, _model(64, 64, 2000) | _ON_A_CPU | _BRIEFLY)
SHORT_AND_STRONGER = Size(15, 5_000, _model(128, 128, 4000) | _ON_A_CPU | _LONGER)
TINY = Size(2, 1000, _model(16, 16, 4) | {"data.buckets": 1})


def read(split: str, longest: int) -> list[Pair]:
    """The pairs of "train", "dev" or "test" whose English, cut into words and marks, has at most `longest`."""
    folder = Path(os.environ["GRU_RESEARCH_DATA"], "kyoto")
    ending = ".xz" if split == "train" else ""
    japanese, english = read_parallel([folder / f"{split}.{language}{ending}" for language in ("ja", "en")])
    pairs = zip(japanese, (re.findall(r"\w+|\S", line) for line in english), strict=True)
    return [(line, " ".join(words)) for line, words in pairs if len(words) <= longest and len(line) <= 3 * longest]


def held_out(pairs: list[Pair]) -> dict[str, list[Pair]]:
    """Of every 64 stretches of 32 pairs, one is for testing and one for validation.

    Kyoto's own test set has too few short sentences to tell methods apart. Stretches keep neighbours together.
    """
    splits: dict[str, list[Pair]] = {"train": [], "valid": [], "test": []}
    for index, pair in enumerate(pairs):
        splits[{0: "test", 32: "valid"}.get(index // 32 % 64, "train")].append(pair)
    return splits


def config_for(name: str, size: Size, splits: dict[str, list[Pair]]) -> Config:
    """Writes the pairs of each split into the folder `name`, and returns a config that reads them."""
    folder, files = Path(_WORKDIR.value, name), {}
    folder.mkdir(parents=True, exist_ok=True)
    for split, pairs in splits.items():
        for side, lines in zip(("source", "target"), zip(*pairs, strict=True), strict=True):
            files[f"data.{split}_{side}"] = path = folder / f"{split}.{side}"
            path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return preset().override(files | _SETTINGS | size.settings)


def timed(translator: Translator, sources: list[str], shortlist: tuple[int, int] | None) -> tuple[list[str], float]:
    """Translations with a beam of 5, and sentences a second. The second pass is timed, so compiling is not."""
    for _ in range(2):
        start = time.perf_counter()
        translations = translator.translate(sources, shortlist=shortlist, split_sentences=False)
    return translations, len(sources) / (time.perf_counter() - start)


def compare_methods(size: Size) -> str:
    """Trains each method for the same number of steps, and the first two for several seeds."""
    splits = held_out(read("train", size.longest))
    base = config_for("methods", size, splits)
    partitioned = {"output.kind": "partitioned", "output.partition_size": size.tau}
    methods = {
        "full": {},
        "partitioned": partitioned,
        "partitioned, uncorrected": partitioned | {"output.correct_partitions": False},
        "partitioned, grouped": partitioned | {"output.group_by_vocabulary": True},
        "truncated to tau": {"data.target_vocab_size": size.tau},
        **{kind: {"output.kind": kind} for kind in ("adaptive", "nce", "hierarchical")},
    }

    def workdir(method: str, seed: int) -> Path:
        return Path(_WORKDIR.value, "methods", re.sub(r"\W+", "_", f"{method} {seed}"))

    def results(method: str, seed: int) -> dict[str, Any]:
        return train(base.override(methods[method] | {"seed": seed}), workdir(method, seed))

    def method_row(method: str) -> dict[str, Any]:
        found, translator = results(method, 0), load(workdir(method, 0))
        _, speed = timed(translator, read_lines(base.data.test_source)[:_TIMED_SENTENCES], None)
        return {
            "Method": method,
            "Words": f"{len(translator.target_vocabulary):,}",
            "BLEU": found["test_bleu"],
            "Exact perplexity": found["test_perplexity"],
            "Training, tokens/s": found["target_tokens_per_second"],
            "Step, MiB": found["step_memory_bytes"] / 2**20,
            "Partitions": found.get("partitions"),
            "Decoding, sentences/s": speed,
        }

    def seeds_row(method: str) -> dict[str, Any]:
        row, runs = {"Method": method}, [results(method, seed) for seed in _SEEDS]
        for title, key in (("BLEU", "test_bleu"), ("Exact perplexity", "test_perplexity")):
            scores = [run[key] for run in runs]
            row[title] = f"{statistics.mean(scores):.2f} ({', '.join(f'{score:.2f}' for score in scores)})"
        return row

    return (
        f"{_summary(size, base, splits)} The test pairs are held out of Kyoto's training set.\n\n"
        f"{measure.markdown_table([method_row(method) for method in methods])}\n\n"
        f"That is seed 0. The mean of {len(_SEEDS)} seeds, and each of them:\n\n"
        f"{measure.markdown_table([seeds_row(method) for method in ('full', 'partitioned')])}"
    )


def compare_lists(size: Size) -> str:
    """Trains one partitioned model, and decodes with the whole vocabulary and with candidate lists."""
    splits = {"train": read("train", size.longest), "test": read("dev", size.longest) + read("test", size.longest)}
    partitioned = {"output.kind": "partitioned", "output.partition_size": size.tau, "decode.dictionary": True}
    config, workdir = config_for("lists", size, splits).override(partitioned), Path(_WORKDIR.value, "lists", "run")
    train(config, workdir)
    translator, rows = load(workdir), []
    sources, references = read_parallel([config.data.test_source, config.data.test_target])
    for shortlist in (None, *((round(share * size.tau), 10) for share in (3, 1, 0.4))):
        translations, speed = timed(translator, sources, shortlist)
        row = {
            "List": "{},{}".format(*shortlist) if shortlist else f"All {len(translator.target_vocabulary):,} words",
            "BLEU": f"{corpus_bleu(translations, [references], 'none').score:.2f}",
            "Decoding, sentences/s": speed,
            "Coverage, %": shortlist and 100 * translator.coverage(sources, references, shortlist),
        }
        rows.append(row)
    about = f"{_summary(size, config, splits)} The test pairs are Kyoto's own, from `dev` and `test`."
    return f"{about}\n\n{measure.markdown_table(rows)}"


def _summary(size: Size, config: Config, splits: dict[str, list[Pair]]) -> str:
    short = "" if size is WHOLE else f" of up to {size.longest} English words"
    return (
        f"{len(splits['train']):,} training and {len(splits['test']):,} test pairs{short}; tau {size.tau:,}; width "
        f"{config.model.hidden_size}, attention `{config.model.attention}`; {config.train.steps:,} steps."
    )


def main(_: Sequence[str]) -> None:
    """Runs what suits this device."""
    prepare_process()
    logging.set_verbosity(logging.WARNING)
    sizes = (SHORT, SHORT_AND_STRONGER) if jax.default_backend() == "cpu" else (WHOLE, WHOLE)
    for_methods, for_lists = (TINY, TINY) if measure.SMALL else sizes
    parts = [
        "# Large vocabularies",
        f"{measure.provenance('python -m experiments.large_vocabulary')} {_CREDIT}",
        "## Every method",
        compare_methods(for_methods),
        "## Candidate lists",
        compare_lists(for_lists),
    ]
    measure.result_path("large_vocabulary", ".md").write_text("\n\n".join(parts) + "\n")


if __name__ == "__main__":
    app.run(main)
