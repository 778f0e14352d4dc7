"""What the trainer needs to know about a task: its batches, its model, and how to judge that model."""

import abc
import functools
import logging
import math
from collections.abc import Iterable
from typing import Any, Literal

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from gru_research.cells.definition import Cell
from gru_research.core.errors import UserError
from gru_research.core.mesh import DATA, on_each_device, place_batch
from gru_research.core.noise import Dropout
from gru_research.data.batches import Batch, Batches, evaluation_batches
from gru_research.data.corpus import load_corpus
from gru_research.data.dictionary import learn_dictionary
from gru_research.data.partitions import Partition, Partitions
from gru_research.data.sequences import load_sequences
from gru_research.decoding.config import MODEST_BATCH
from gru_research.evaluation.bleu import corpus_bleu
from gru_research.models.blueprint import Blueprint, Params
from gru_research.models.search import Member
from gru_research.models.translator import Translator
from gru_research.training.architecture import evaluation_dropout, sequence_model, translation_model
from gru_research.training.config import Config
from gru_research.training.directory import RunDirectory

Split = Literal["valid", "test"]

_log = logging.getLogger(__name__)
_SAMPLES = 5


@functools.partial(jax.jit, static_argnums=(0, 1))
def _loss_and_weight(blueprint: Blueprint, dropout: Dropout, params: Params, batch: Batch) -> tuple[Array, Array]:
    def on_one_device(params: Params, batch: Batch) -> tuple[Array, Array]:
        model = blueprint.bind(params)
        sums = model.loss(batch, dropout), model.weights(batch).sum()
        return jax.lax.psum(sums, DATA) if blueprint.mesh.size > 1 else sums

    specs = (blueprint.specs, PartitionSpec(DATA))
    return on_each_device(on_one_device, blueprint.mesh, specs, PartitionSpec())(params, batch)


class Task(abc.ABC):
    """One run's data and model.

    Attributes:
        fingerprint: Identifies the content of the data.
    """

    config: Config
    blueprint: Blueprint
    fingerprint: str

    @abc.abstractmethod
    def batch(self, step: int) -> tuple[Partition | None, Batch]:
        """The batch of `step`, counted from 0, and the partition to whose rows its ids refer."""

    @abc.abstractmethod
    def evaluate(self, params: Params, split: Split) -> dict[str, float]:
        """Scores on a split, each named after it; empty if there is no such split."""

    @abc.abstractmethod
    def conclude(self, params: Params, directory: RunDirectory) -> dict[str, Any]:
        """The entries of `results.json` for the best parameters."""

    def examples(self, steps: range) -> list[Batch]:
        """A batch of each shape that these steps are known to need."""
        return []

    def store(self, directory: RunDirectory) -> None:  # noqa: B027
        """Writes what a new run needs in order to be opened without its data."""

    def _mean_loss(self, params: Params, batches: Iterable[Batch]) -> float:
        dropout, mesh = evaluation_dropout(self.config), self.blueprint.mesh
        sums = [_loss_and_weight(self.blueprint, dropout, params, place_batch(batch, mesh)) for batch in batches]
        loss, weight = np.array(jax.device_get(sums), np.float64).sum(0)
        return float(loss / weight)


class Translation(Task):
    """Parallel text."""

    def __init__(self, config: Config, cell: Cell, mesh: Mesh, directory: RunDirectory) -> None:
        self.config = config
        self.corpus = corpus = load_corpus(config.data, directory.vocabularies() if directory.exists() else None)
        self.fingerprint = corpus.fingerprint
        self.blueprint = translation_model(config, cell, corpus.vocabularies, mesh)
        self.batches = Batches(corpus.train, config.data, config.seed)
        for split, pairs in (("validation", corpus.valid), ("test", corpus.test)):
            try:
                self._translator({}).tokenize(pairs.source if pairs else [])
            except UserError as error:
                raise UserError(f"In the {split} set: {error}") from error
        self.partitions = None
        if config.output.kind == "partitioned":
            sizes = (config.output.partition_size, len(corpus.source_vocabulary), len(corpus.target_vocabulary))
            grouped = config.output.group_by_vocabulary
            self.partitions = Partitions(self.batches, *sizes, config.data.joint_vocabulary, grouped)
            saved = f" ({self.partitions.count_ungrouped:,} without grouping)" if grouped else ""
            _log.info(f"An epoch has {self.partitions.count:,} partitions{saved}.")

    def batch(self, step: int) -> tuple[Partition | None, Batch]:
        return self.partitions.at(step) if self.partitions else (None, self.batches.at(step))

    def examples(self, steps: range) -> list[Batch]:
        return [] if self.partitions else self.batches.examples(steps)

    def store(self, directory: RunDirectory) -> None:
        directory.save_vocabularies(self.corpus.vocabularies)

    def _translator(self, params: Params) -> Translator:
        member = Member(self.blueprint, evaluation_dropout(self.config), params)
        return Translator(
            [member], *self.corpus.vocabularies, self.config.decode, lambda: learn_dictionary(self.corpus)
        )

    def _judge(self, params: Params, split: Split) -> tuple[dict[str, Any], list[str]]:
        pairs, decode = getattr(self.corpus, split), self.config.decode
        if pairs is None:
            return {}, []
        batches = evaluation_batches(pairs, *self.corpus.vocabularies, min(decode.batch_size, MODEST_BATCH))
        loss = self._mean_loss(params, batches)
        beam_size = decode.valid_beam_size if split == "valid" else decode.beam_size
        translations = self._translator(params).translate(pairs.source, beam_size=beam_size)
        bleu = corpus_bleu(translations, [pairs.target], decode.bleu_tokenize or None)
        scores = {"loss": loss, "perplexity": math.exp(min(loss, 700)), "bleu": bleu.score, "signature": bleu.signature}
        return {f"{split}_{name}": value for name, value in scores.items()}, translations

    def evaluate(self, params: Params, split: Split) -> dict[str, float]:
        return {name: value for name, value in self._judge(params, split)[0].items() if isinstance(value, float)}

    def conclude(self, params: Params, directory: RunDirectory) -> dict[str, Any]:
        corpus, translator = self.corpus, self._translator(params)
        results, translations = self._judge(params, "test")
        results |= {"training_pairs": len(corpus.train), "dropped_pairs": corpus.dropped}
        if self.partitions:
            results |= {"partitions": self.partitions.count, "partitions_ungrouped": self.partitions.count_ungrouped}
        if corpus.test is not None:
            directory.write("test.translations.txt", "".join(f"{line}\n" for line in translations))
        if shown := corpus.test or corpus.valid:
            sources = shown.source[:_SAMPLES]
            translations = translations[:_SAMPLES] or translator.translate(sources)
            results["samples"] = [
                {"source": source, "reference": reference, "translation": translation}
                for source, reference, translation in zip(sources, shown.target, translations, strict=False)
            ]
        if self.config.decode.dictionary and directory.writes and not directory.dictionary_path.exists():
            _log.info("Learning the dictionary (decode.dictionary).")
            translator.dictionary.save(directory.dictionary_path)
        return results


class Sequence(Task):
    """Adding, copy or the chorales."""

    def __init__(self, config: Config, cell: Cell, mesh: Mesh, directory: RunDirectory) -> None:
        self.config, self.data = config, load_sequences(config.data, config.seed)
        self.fingerprint = self.data.fingerprint
        self.blueprint = sequence_model(config, cell, self.data, mesh)

    def batch(self, step: int) -> tuple[Partition | None, Batch]:
        return None, self.data.at(step)

    def evaluate(self, params: Params, split: Split) -> dict[str, float]:
        return {f"{split}_loss": self._mean_loss(params, self.data.evaluation(split))}

    def conclude(self, params: Params, directory: RunDirectory) -> dict[str, Any]:
        baseline = {} if self.data.baseline is None else {"memoryless_loss": self.data.baseline}
        return self.evaluate(params, "test") | baseline


def make_task(config: Config, cell: Cell, mesh: Mesh, directory: RunDirectory) -> Task:
    """The task that `data.task` names. An existing run keeps its vocabularies."""
    return (Translation if config.data.task == "translation" else Sequence)(config, cell, mesh, directory)
