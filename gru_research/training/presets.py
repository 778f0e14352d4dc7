"""Named configs, and users' config files."""

from typing import Any

from gru_research.core.arguments import checked
from gru_research.core.errors import UserError, unknown
from gru_research.core.text import PathLike
from gru_research.core.user_code import blaming, run_python
from gru_research.training.config import TASKS, Config

_MULTI30K = {"data.corpus": "multi30k/tok", "decode.bleu_tokenize": "none"}

PRESETS: dict[str, dict[str, Any]] = {
    # The generated Chinese-to-English corpus: it needs no download, and trains in a minute on a laptop.
    "default": {
        "model.hidden_size": 128,
        "model.embedding_size": 64,
        "data.buckets": 2,
        "optimizer.learning_rate": 5e-3,
        "train.steps": 750,
        "train.valid_every": 250,
    },
    # A start for a corpus of your own, of some ten thousand to a few hundred thousand pairs.
    "text": {
        "data.tokenizer": "sentencepiece",
        "data.vocab_size": 4000,
        "model.attention": "conditional",
        "model.layer_norm": True,
        "model.tie_embeddings": True,
        "model.dropout.embedding": 0.2,
        "model.dropout.vertical": 0.3,
        "model.dropout.output": 0.2,
        "output.label_smoothing": 0.1,
        "optimizer.learning_rate": 3e-3,
        "optimizer.weight_decay": 0.05,
        "train.steps": 50_000,
        "train.patience": 5,
    },
    "multi30k": {
        **_MULTI30K,
        "data.tokenizer": "sentencepiece",
        "data.vocab_size": 6000,
        "data.joint_vocabulary": True,
        "data.batch_size": 128,
        "data.buckets": 6,
        "model.attention": "conditional",
        "model.embedding_size": 256,
        "model.layer_norm": True,
        "model.tie_embeddings": True,
        "model.dropout.embedding": 0.3,
        "model.dropout.vertical": 0.3,
        "model.dropout.horizontal": 0.1,
        "model.dropout.output": 0.3,
        "output.label_smoothing": 0.2,
        "optimizer.name": "muon",
        "optimizer.momentum": 0.95,
        "optimizer.learning_rate": 5e-3,
        "optimizer.weight_decay": 0.2,
        "optimizer.warmup_steps": 100,
        "optimizer.schedule": "cosine",
        "optimizer.decay_steps": 8000,
        "decode.length_penalty": 1.4,
        "train.steps": 8000,
        "train.valid_every": 1000,
        "train.checkpoint_every": 500,
    },
    # The 16M-parameter model on which training speed is compared.
    "benchmark": {
        **_MULTI30K,
        "data.tokenizer": "space",
        "data.vocab_size": 10_000,
        "data.buckets": 5,
        "data.batch_size": 128,
        "model.hidden_size": 512,
        "model.embedding_size": 256,
        "optimizer.learning_rate": 1e-3,
        "train.steps": 2000,
        "train.average_decay": 0,
    },
}


def preset_settings() -> dict[str, dict[str, Any]]:
    """What each preset changes: those above, and one for each task."""
    of_tasks = {name: {"data.task": name, **kind.preset} for name, kind in (TASKS.built_in | TASKS).items()}
    return PRESETS | {name: settings for name, settings in of_tasks.items() if name not in PRESETS}


@checked
def preset(name: str = "default") -> Config:
    """A fresh copy of a named config. Each task has one of its own name."""
    if name not in (known := preset_settings()):
        raise unknown("preset", name, known)
    return Config().with_tree(known[name])


def config_from(path: PathLike, namespace: dict[str, Any]) -> Config:
    """What `get_config()` returns, in the user's file that defined `namespace`."""
    if not callable(namespace.get("get_config")):
        raise UserError(f"{path} does not define get_config().")
    with blaming(path):
        config = namespace["get_config"]()
    if not isinstance(config, Config):
        raise UserError(f"get_config() in {path} must return a config, such as gru_research.preset('default').")
    return config


def find_config(name: str) -> Config:
    """A preset, or the config of a `.py` file."""
    return config_from(name, run_python(name)) if name.endswith(".py") else preset(name)
