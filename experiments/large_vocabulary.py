"""Which way to train and decode with a very large vocabulary? Japanese to English on Kyoto (NICT, CC BY-SA 3.0).

    python -m experiments.large_vocabulary --workdir=runs/large_vocabulary

On an accelerator every method trains on the whole corpus. On a CPU the methods train briefly on a slice of short
sentences, and one partitioned model with the whole vocabulary serves to test candidate lists.

Hardware: one CPU core
Time:     about 30 minutes
Result:   `docs/results/large_vocabulary-DEVICE.md`, which this writes; docs/vocabulary.md reads it.
"""

import itertools
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
from absl import app, flags, logging

from experiments.benchmarks import measure
from gru_research import Config, load, preset, train
from gru_research.core.runtime import prepare_process
from gru_research.core.symbols import UNK
from gru_research.core.text import read_lines, read_parallel
from gru_research.data.vocabulary import SPECIALS
from gru_research.evaluation.bleu import corpus_bleu

_WORKDIR = flags.DEFINE_string("workdir", "runs/large_vocabulary", "Where the text and the runs are kept.")
_PARTITIONS = flags.DEFINE_bool("partitions", False, "Only compare ways to train on partitions, on the short slice.")


class Size(NamedTuple):
    """A slice of the corpus, by its longest English sentence in words, and what is trained on it."""

    name: str
    longest: int
    tau: int
    settings: dict[str, Any]
    test_sentences: int = 10**6


def _model(hidden: int, embedding: int, steps: int) -> dict[str, Any]:
    schedule = {"optimizer.schedule": "cosine", "optimizer.decay_steps": steps, "train.steps": steps}
    return {"model.hidden_size": hidden, "model.embedding_size": embedding, **schedule}


_FAST = {"optimizer.learning_rate": 1e-2, "model.attention": "after", "model.attention_score": "dot"}
WHOLE = Size("whole", 10**6, 15_000, _model(512, 256, 30_000) | {"data.batch_tokens": 8192, "data.buckets": 6})
SHORT = Size("short", 15, 5_000, _model(64, 64, 2000) | _FAST | {"data.batch_size": 64, "data.buckets": 2})
WIDER = SHORT._replace(name="wider", tau=15_000)
BRIEF = Size(
    "brief", 10**6, 15_000, _model(128, 128, 1500) | _FAST | {"data.batch_tokens": 3072, "data.buckets": 5}, 320
)


def base_config(size: Size) -> Config:
    """Writes the slice with its English cut into words and marks, and returns a config that reads it."""
    kyoto, folder, files = Path(os.environ["GRU_RESEARCH_DATA"], "kyoto"), Path(_WORKDIR.value, size.name), {}
    folder.mkdir(parents=True, exist_ok=True)
    for split, name in (("train", "train.{}.xz"), ("test", "test.{}")):
        paths = {f"data.{split}_{side}": folder / f"{split}.{side}" for side in ("source", "target")}
        files |= paths
        if not all(path.exists() for path in paths.values()):
            japanese, english = read_parallel([kyoto / name.format(language) for language in ("ja", "en")])
            pairs = zip(japanese, (re.findall(r"\w+|\S", line) for line in english), strict=True)
            kept = [(a, " ".join(b)) for a, b in pairs if len(b) <= size.longest and len(a) <= 3 * size.longest]
            for path, lines in zip(
                paths.values(), zip(*kept[: size.test_sentences if split == "test" else None], strict=True), strict=True
            ):
                path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    text = {
        "data.source_tokenizer": "char",
        "data.target_tokenizer": "space",
        "data.vocab_size": 0,
        "data.max_length": 400,
    }
    run = {
        "decode.bleu_tokenize": "none",
        "decode.length_ratio": 1.0,
        "train.valid_every": 0,
        "train.checkpoint_every": 5000,
    }
    return preset().override(files | text | run | {"output.partition_size": size.tau} | size.settings)


def decode(workdir: Path, config: Config, shortlist: tuple[int, int] | None = None) -> dict[str, Any]:
    """Quality and speed on the test set with a beam of 5. The second pass is timed, so compiling is not."""
    translator = load(workdir)
    sources, references = read_parallel([config.data.test_source, config.data.test_target])
    for _ in range(2):
        start = time.perf_counter()
        translations = translator.translate(sources, shortlist=shortlist, split_sentences=False)
    seconds, words = time.perf_counter() - start, " ".join(translations).split()
    row = {
        "Words": f"{len(translator.target_vocabulary):,}",
        "BLEU": corpus_bleu(translations, [references], "none").score,
        "UNK in output, %": 100 * words.count(SPECIALS[UNK]) / len(words),
        "Decoding, sentences/s": len(sources) / seconds,
    }
    if shortlist:
        row["Coverage, %"] = 100 * translator.coverage(sources, references, shortlist)
    return row


def compare(size: Size, only: Sequence[str] = ()) -> str:
    """Trains each method for the same number of steps, and returns their table."""
    partitioned = {"output.kind": "partitioned", "decode.dictionary": True}
    methods = {
        "partitioned": partitioned,
        "partitioned, grouped": partitioned | {"output.group_by_vocabulary": True},
        "truncated to tau": {"data.target_vocab_size": size.tau},
        **{kind: {"output.kind": kind} for kind in ("adaptive", "nce", "hierarchical", "full")},
    }
    base, rows = base_config(size).override({"decode.dictionary": False}), []
    for name in only or methods:
        config, workdir = base.override(methods[name]), Path(_WORKDIR.value, size.name, re.sub(r"\W+", "_", name))
        results = train(config, workdir)
        trained = {
            "Exact perplexity": results["test_perplexity"],
            "Training, tokens/s": results["target_tokens_per_second"],
            "Step, MiB": results["step_memory_bytes"] / 2**20,
            "Partitions": results.get("partitions"),
        }
        rows.append({"Method": name, **decode(workdir, config), **trained})
        if name == "partitioned":
            rows.append({"Method": f"partitioned, list {size.tau},10", **decode(workdir, config, (size.tau, 10))})
        print(rows[-1], flush=True)
    model, tests = base.model, len(read_lines(base.data.test_source))
    return (
        f"{results['training_pairs']:,} training pairs and {tests:,} test pairs; tau {size.tau:,}; width "
        f"{model.hidden_size}, attention `{model.attention}`; {base.train.steps:,} steps; one seed.\n\n"
        f"{measure.markdown_table(rows)}"
    )


def compare_partitions(size: Size) -> str:
    """The table of the correction's effect, alone and beside other settings."""
    base, rows = base_config(size).override({"output.kind": "partitioned", "decode.dictionary": False}), []
    others = {
        "none": {},
        "grouped": {"output.group_by_vocabulary": True},
        "tied and smoothed": {"model.tie_embeddings": True, "output.label_smoothing": 0.1},
    }
    for (name, settings), corrected in itertools.product(others.items(), (True, False)):
        workdir = Path(_WORKDIR.value, size.name, f"partitions_{name.split()[0]}_{corrected}")
        results = train(base.override(settings | {"output.correct_partitions": corrected}), workdir)
        scores = {"Exact perplexity": results["test_perplexity"], "BLEU": results["test_bleu"]}
        rows.append({"Other settings": name, "Corrected": "yes" if corrected else "no", **scores})
    return measure.markdown_table(rows)


def main(_: Sequence[str]) -> None:
    """Runs what suits this device."""
    prepare_process()
    logging.set_verbosity(logging.WARNING)
    tiny = Size("tiny", 2, 1000, _model(16, 16, 4) | {"data.buckets": 1}, 8)
    if _PARTITIONS.value:
        print(compare_partitions(tiny if measure.SMALL else SHORT))
        return
    if measure.SMALL:
        parts = {"A tiny slice": compare(tiny)}
    elif jax.default_backend() == "cpu":
        parts = {
            f"Every method, on English sentences of up to {SHORT.longest} words": compare(SHORT),
            "The same slice, with larger partitions": compare(WIDER, ["partitioned"]),
            "Candidate lists, with the whole vocabulary": compare(BRIEF, ["partitioned"]),
        }
    else:
        parts = {"Every method": compare(WHOLE)}
    note = measure.provenance("python -m experiments.large_vocabulary")
    credit = "Data: NICT's Japanese-English Bilingual Corpus of Wikipedia's Kyoto Articles (CC BY-SA 3.0)."
    body = "\n\n".join(f"## {title}\n\n{table}" for title, table in parts.items())
    measure.result_path("large_vocabulary", ".md").write_text(f"# Large vocabularies\n\n{note} {credit}\n\n{body}\n")


if __name__ == "__main__":
    app.run(main)
