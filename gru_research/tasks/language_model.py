"""Predicts the next word, character or subword of running text."""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from gru_research.core.errors import UserError
from gru_research.core.mesh import VOCAB, Shards, Whole
from gru_research.core.noise import Dropout, is_off
from gru_research.core.numerics import compute_dtype
from gru_research.core.symbols import PAD, UNK
from gru_research.data.batches import Batch
from gru_research.data.partitions import WindowPartitions
from gru_research.data.running_text import RunningText, find_text
from gru_research.data.sources import SPLITS
from gru_research.data.token_stream import TokenStream, learn_vocabulary, load_stream, prompt_ids, spell_out
from gru_research.data.vocabulary import Vocabulary
from gru_research.data.windows import Windows, evaluation_windows
from gru_research.models.language_model import (
    VOCABULARY,
    LanguageModel,
    Reading,
    StackState,
    activation_penalty,
    temporal_penalty,
)
from gru_research.models.model_def import arrays_of
from gru_research.models.sampling import sample
from gru_research.models.search import Member
from gru_research.recurrence.step import by_row
from gru_research.training.config import Config
from gru_research.training.directory import RunDirectory
from gru_research.training.objective import evaluation_dropout
from gru_research.training.task import ActiveRows, Loss, ProbeBatch, Task, task

_log = logging.getLogger(__name__)
_VOCABULARY_FILE = f"{VOCABULARY}.vocabulary.json"
_PENALTIES = {"model.activation_penalty": activation_penalty, "model.temporal_penalty": temporal_penalty}


@task
class LanguageModelTask(Task):
    """A text is one stream of tokens, and the state is carried from window to window. Files are read when needed."""

    name = "language_model"
    metric = ("perplexity", "min")
    metric_directions: ClassVar = {"bits_per_character": "min"}
    setting_topics = ("language_model", "files", "text", "holdout", "length", "embeddings", "words")
    file_names = (_VOCABULARY_FILE,)
    per_device = True
    # It halves the rate whenever validation stalls, and then stops, so one recipe serves small and large texts.
    preset: ClassVar = {
        # Pieces seen once are unknown, so that the model learns how often to expect a new one.
        "data.min_count": 2,
        "data.batch_size": 32,
        "data.length": 35,
        "model.embedding_size": 256,
        "model.tie_embeddings": True,
        "model.dropout.embedding": 0.3,
        "model.dropout.weight": 0.2,
        "model.dropout.output": 0.3,
        "optimizer.learning_rate": 4e-3,
        "optimizer.weight_decay": 0.1,
        "optimizer.warmup_steps": 20,
        "optimizer.plateau_factor": 0.5,
        "optimizer.plateau_patience": 2,
        "train.steps": 50_000,
        "train.valid_every": 200,
        "train.patience": 5,
    }

    def __init__(self) -> None:
        self._texts: dict[str, RunningText | None] = {}
        self._streams: dict[str, TokenStream] = {}

    @classmethod
    def check_config(cls, config: Config) -> None:
        config.output.check(config.model.tie_embeddings, config.mesh.vocab)

    # The data.

    def _text(self, split: str) -> RunningText | None:
        if split not in self._texts:
            self._texts[split] = find_text(self.config.data, split)
        return self._texts[split]

    @functools.cached_property
    def _stored_vocabulary(self) -> Vocabulary | None:
        stored = self.stored
        # A language model that has lost its file is an error, where a run of another task may never have had one.
        if stored and ((stored.path / _VOCABULARY_FILE).exists() or stored.identity().config.data.task == self.name):
            return Vocabulary.load(stored.path, VOCABULARY)
        return None

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        """That of the stored run if it has one, or else that of the training text."""
        if self._stored_vocabulary:
            return self._stored_vocabulary
        text = self._text("train")
        assert text is not None
        return learn_vocabulary(text, self.config.data)

    def stream(self, split: str) -> TokenStream:
        """The ids of a split that exists."""
        if split not in self._streams:
            text = self._text(split)
            assert text is not None
            self._streams[split] = load_stream(text, self.vocabulary)
        return self._streams[split]

    @functools.cached_property
    def _windows(self) -> Windows:
        data = self.config.data
        self._log_data()
        return Windows(self.stream("train"), data.batch_size, data.batch_size, data.length)

    def _token_counts(self) -> dict[str, int]:
        return {split: len(self.stream(split).ids) for split in SPLITS if self._text(split)}

    def _log_data(self) -> None:
        data, counts, tokenizer = self.config.data, self._token_counts(), self.vocabulary.tokenizer.name
        sizes = ", ".join(f"{count:,} {split}" for split, count in counts.items())
        _log.info(f"Tokens: {sizes}; a {tokenizer} vocabulary of {len(self.vocabulary):,}.")
        if held_out := [split for split in counts if not getattr(data, f"{split}_file")]:
            _log.info(f"Held out the end of {data.train_file} as {' and '.join(held_out)} (data.holdout).")
        if self.config.train.init_from and self._stored_vocabulary:
            _log.info(f"The vocabulary is that of {self.config.train.init_from}, whatever data.tokenizer says.")

    @functools.cached_property
    def _partitions(self) -> WindowPartitions | None:
        output = self.config.output
        if output.kind != "partitioned":
            return None
        size, words = output.partition_size, len(self.vocabulary)
        partitions = WindowPartitions(self._windows, size, words, keep_head=output.correct_partitions)
        _log.info(f"An epoch has {partitions.count:,} partitions.")
        return partitions

    def batch(self, step: int) -> dict[str, Any]:
        if not self._partitions:
            return self._windows.at(step)
        partition, batch = self._partitions.at(step)
        return batch | ({"log_shares": Whole(partition.log_shares)} if self.config.output.correct_partitions else {})

    def partition_of(self, step: int) -> ActiveRows | None:
        if not self._partitions:
            return None
        partition, _ = self._partitions.at(step)
        return ActiveRows(partition.steps, {VOCABULARY: partition.target_rows})

    def batches_per_epoch(self) -> int:
        return len(self._windows)

    def batches(self, split: str) -> Windows | list[Batch]:
        if self._text(split) is None:
            return []
        return evaluation_windows(self.stream(split), self.config.data.batch_size, self.config.data.length)

    def data_fingerprint(self) -> str:
        return " ".join(f"{split}:{text.identity}" for split in SPLITS if (text := self._text(split)))

    def store_files(self, directory: RunDirectory) -> None:
        directory.write(_VOCABULARY_FILE, self.vocabulary.to_json())

    # The model.

    def model(self, rngs: nnx.Rngs) -> LanguageModel:
        config, shards = self.config, Shards(self.mesh.shape[VOCAB])
        layer = config.output.build(self.vocabulary.counts, shards, compute_dtype(config.model.precision))
        return LanguageModel(config.model, self.cell, layer, rngs)

    def takes_from(self, origin: RunDirectory, name: str) -> bool:
        """Rows of words mean something only under the vocabulary that they were trained with."""
        return name.startswith("encoder/") or (origin.path / _VOCABULARY_FILE).exists()

    def initial_carry(self, model: LanguageModel) -> StackState:
        return model.initial_states(self.config.data.batch_size)

    def loss(self, model: LanguageModel, batch: dict[str, Any], carry: StackState, dropout: Dropout) -> Loss:
        dropout = dataclasses.replace(dropout, locked=self.config.model.dropout.locked)
        targets, rows = batch["targets"].T, len(batch["targets"])
        weights = jnp.asarray(batch.get("weights", batch["targets"] != PAD), jnp.float32).T
        # Evaluation may read fewer rows than the carry has.
        states = jax.tree.map(
            lambda fresh, kept: jnp.where(by_row(batch["starts"][:, None], fresh), fresh, kept[:rows]),
            model.initial_states(rows),
            carry,
        )
        reading = model.read(batch["inputs"].T, states, dropout)
        log_shares = batch["log_shares"].value if "log_shares" in batch else None
        total = model.loss(
            reading, targets, weights, dropout, self.hyperparameters["output.label_smoothing"], log_shares
        )
        metrics = {
            "bits_per_character": total / math.log(2) * batch["tokens_per_character"][0],
            "unknown_share": (weights * (targets == UNK)).sum(),
        }
        penalty = self._penalty(reading, weights) if dropout.training else None
        # Not `.at[:rows].set`: on all the rows, inside `shard_map`, that crashes the compiler of jax 0.11.2.
        carry = jax.tree.map(lambda kept, new: lax.dynamic_update_slice_in_dim(kept, new, 0, 0), carry, reading.states)
        return Loss(total, weights.sum(), metrics, penalty, carry)

    def _penalty(self, reading: Reading, weights: Array) -> Array:
        rates = self.hyperparameters
        total = sum(rates[key] * of(reading, weights) for key, of in _PENALTIES.items() if not is_off(rates[key]))
        return total / jnp.maximum(weights.sum(), 1)

    # The results.

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        return {"perplexity": math.exp(min(means["loss"], 700))}

    def further_results(self, model: LanguageModel, directory: RunDirectory) -> dict[str, Any]:
        results = {"tokens": self._token_counts(), "vocabulary_size": len(self.vocabulary)}
        return results | ({"partitions": self._partitions.count} if self._partitions else {})

    # Trained runs.

    def generate(self, model: LanguageModel, prompt: str, length: int, temperature: float, seed: int) -> Iterator[str]:
        rates, context = self.config.model.dropout, prompt_ids(prompt, self.vocabulary)
        if UNK in context:
            _log.warning(f"{context.count(UNK)} of the prompt's {len(context)} pieces are unknown to the model.")
        member = Member(self.model_def, evaluation_dropout(rates.kind, rates.horizontal), arrays_of(model))
        ids = itertools.islice(sample(member, context, temperature, seed), length)
        return spell_out(ids, self.vocabulary, prompt)

    def probe_batch(self, sequences: int, given: Any) -> ProbeBatch:
        """Windows from all over the validation text, each from a fresh state, with the loss of its last token."""
        if given is not None:
            raise UserError("A language model is probed on its validation text, and takes no --source or --target.")
        data = self.config.data
        stream = self.stream("valid" if self._text("valid") else "test" if self._text("test") else "train")
        length = min(data.length, len(stream.ids))
        rows = min(sequences, data.batch_size, len(stream.ids) // length)
        batch = Windows(stream, rows, rows, length).at(0)
        batch["weights"] = np.tile(np.arange(length) == length - 1, (rows, 1))
        return ProbeBatch(batch, [self.vocabulary.tokens[i] for i in batch["inputs"][0]])
