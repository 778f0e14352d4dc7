"""Japanese to English on slices of NICT's Kyoto corpus (CC BY-SA 3.0), with every English word in the vocabulary."""

import os
import re
from pathlib import Path
from typing import Any

from gru_research import Config, preset
from gru_research.core.text import read_parallel

CREDIT = "Data: NICT's Japanese-English Bilingual Corpus of Wikipedia's Kyoto Articles (CC BY-SA 3.0)."
Pair = tuple[str, str]

_SETTINGS = {
    "data.source_tokenizer": "char",
    "data.target_tokenizer": "space",
    "data.vocab_size": 0,
    "data.max_length": 400,
    "decode.bleu_tokenize": "none",
    "decode.length_ratio": 1.0,
    "train.valid_every": 0,
    "train.checkpoint_every": 5000,
}
# A small model that trains quickly on a CPU.
QUICK = {"optimizer.learning_rate": 1e-2, "model.attention": "after", "model.attention_score": "dot"}


def read(split: str, longest: int) -> list[Pair]:
    """The pairs of "train", "dev" or "test" whose English, cut into words and marks, has at most `longest`."""
    folder = Path(os.environ["GRU_RESEARCH_DATA"], "kyoto")
    ending = ".xz" if split == "train" else ""
    japanese, english = read_parallel([folder / f"{split}.{language}{ending}" for language in ("ja", "en")])
    pairs = zip(japanese, (re.findall(r"\w+|\S", line) for line in english), strict=True)
    return [(line, " ".join(words)) for line, words in pairs if len(words) <= longest and len(line) <= 3 * longest]


def config_for(folder: Path, **splits: list[Pair]) -> Config:
    """Writes the pairs of each split into `folder`, and returns a config that reads them."""
    folder.mkdir(parents=True, exist_ok=True)
    files = {}
    for split, pairs in splits.items():
        for side, lines in zip(("source", "target"), zip(*pairs, strict=True), strict=True):
            files[f"data.{split}_{side}"] = path = folder / f"{split}.{side}"
            path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return preset().override(files | _SETTINGS)


def sized(hidden: int, embedding: int, steps: int) -> dict[str, Any]:
    """The settings of a model of these widths, whose rate falls over so many steps."""
    schedule = {"optimizer.schedule": "cosine", "optimizer.decay_steps": steps, "train.steps": steps}
    return {"model.hidden_size": hidden, "model.embedding_size": embedding, **schedule}
