"""Translation of parallel text, and trained translators."""

import functools
import logging
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from flax import nnx

from gru_research.core.errors import UserError
from gru_research.core.mesh import VOCAB, Shards, pad_rows
from gru_research.core.noise import Dropout
from gru_research.core.numerics import compute_dtype
from gru_research.core.symbols import EOS, PAD
from gru_research.core.text import PathLike, read_lines
from gru_research.data.batches import Batch, Batches, evaluation_batches
from gru_research.data.buckets import longest
from gru_research.data.corpus import Corpus, load_corpus
from gru_research.data.dictionary import Dictionary, learn_dictionary, read_dictionary
from gru_research.data.pairs import Pairs, TextPairs, encode
from gru_research.data.partitions import Partitions
from gru_research.data.tsv import read_tsv
from gru_research.data.vocabulary import SPECIALS, Vocabulary
from gru_research.decoding.config import MODEST_BATCH
from gru_research.evaluation.bleu import bleu_metric, corpus_bleu
from gru_research.models.blueprint import Params, arrays_of
from gru_research.models.search import Member
from gru_research.models.seq2seq import Seq2Seq
from gru_research.models.translator import Translator, tokenized
from gru_research.training.config import Config
from gru_research.training.directory import RunDirectory
from gru_research.training.objective import evaluation_dropout
from gru_research.training.task import Loss, Partition, ProbeBatch, Task, task

_log = logging.getLogger(__name__)
_SIDES = ("source", "target")
_DICTIONARY, _TRANSLATIONS = "dictionary.npz", "test.translations.txt"
_SAMPLES = 5


@task
class TranslationTask(Task):
    """An encoder and a decoder with attention, on parallel text. The corpus is read only when it is needed."""

    name = "translation"
    metric = ("bleu", "max")
    setting_topics = (
        *("translation", "text", "table", "holdout", "buckets", "batch_tokens", "embeddings", "directions", "words"),
    )
    file_names = (*(f"{side}.vocabulary.json" for side in _SIDES), _DICTIONARY, _TRANSLATIONS)
    per_device = True

    @classmethod
    def check_config(cls, config: Config) -> None:
        config.output.check(config.model.tie_embeddings, config.mesh.vocab)
        if config.decode.bleu_tokenize:
            bleu_metric(config.decode.bleu_tokenize)

    # The data.

    @functools.cached_property
    def _stored_vocabularies(self) -> tuple[Vocabulary, Vocabulary] | None:
        if self.stored is None:
            return None
        source, target = (Vocabulary.load(self.stored.path, side) for side in _SIDES)
        if self.config.data.joint_vocabulary and source.fingerprint != target.fingerprint:
            raise UserError(f"{self.stored} has a vocabulary for each side. Set data.joint_vocabulary=false.")
        return source, target

    @functools.cached_property
    def corpus(self) -> Corpus:
        """The tokenised training pairs, and the text of the other sets."""
        corpus = load_corpus(self.config.data, self._stored_vocabularies)
        for split, pairs in (("validation", corpus.valid), ("test", corpus.test)):
            try:
                tokenized(corpus.source_vocabulary, pairs.source if pairs else [])
            except UserError as error:
                raise UserError(f"In the {split} set: {error}") from error
        return corpus

    @functools.cached_property
    def vocabularies(self) -> tuple[Vocabulary, Vocabulary]:
        """Of the source and of the target."""
        return self._stored_vocabularies or self.corpus.vocabularies

    @functools.cached_property
    def _batches(self) -> Batches:
        return Batches(self.corpus.train, self.config.data, self.config.seed)

    @functools.cached_property
    def _partitions(self) -> Partitions | None:
        output = self.config.output
        if output.kind != "partitioned":
            return None
        sizes = (output.partition_size, len(self.vocabularies[0]), len(self.vocabularies[1]))
        partitions = Partitions(self._batches, *sizes, self.config.data.joint_vocabulary, output.group_by_vocabulary)
        saved = f" ({partitions.count_ungrouped:,} without grouping)" if output.group_by_vocabulary else ""
        _log.info(f"An epoch has {partitions.count:,} partitions{saved}.")
        return partitions

    def _text(self, split: str) -> TextPairs | None:
        data = self.config.data
        # A trained run is scored on a new file even if its training corpus is gone.
        if split == "test" and self.stored and data.test_tsv and "corpus" not in vars(self):
            return read_tsv(data.test_tsv, data)
        return getattr(self.corpus, split)

    def data_fingerprint(self) -> str:
        return self.corpus.fingerprint

    def store_files(self, directory: RunDirectory) -> None:
        for side, vocabulary in zip(_SIDES, self.vocabularies, strict=True):
            directory.write(f"{side}.vocabulary.json", vocabulary.to_json())

    @classmethod
    def testing_on(cls, path: PathLike) -> dict[str, Any]:
        return {"data.test_tsv": path, "data.test_source": "", "data.test_target": ""}

    def batch(self, step: int) -> Batch:
        return pad_rows(self._partitions.at(step)[1] if self._partitions else self._batches.at(step), self.mesh)

    def partition_of(self, step: int) -> Partition | None:
        if not self._partitions:
            return None
        found, _ = self._partitions.at(step)
        return Partition(found.index, {"source": found.source_rows, "target": found.target_rows})

    def batches_per_epoch(self) -> int:
        return (self._partitions or self._batches).steps_per_epoch

    def batch_of_each_shape(self, steps: range) -> list[Batch]:
        return [] if self._partitions else pad_rows(self._batches.examples(steps), self.mesh)

    def batches(self, split: str) -> list[Batch]:
        if (pairs := self._text(split)) is None:
            return []
        size = min(self.config.decode.batch_size, MODEST_BATCH)
        return pad_rows(evaluation_batches(pairs, *self.vocabularies, size), self.mesh)

    # The model.

    def model(self, rngs: nnx.Rngs) -> Seq2Seq:
        config, (source, target) = self.config, self.vocabularies
        layer = config.output.build(
            target.counts, Shards(self.mesh.shape[VOCAB]), compute_dtype(config.model.precision)
        )
        return Seq2Seq(config.model, self.cell, None if config.data.joint_vocabulary else len(source), layer, rngs)

    def loss(self, model: Seq2Seq, batch: Batch, carry: None, dropout: Dropout) -> Loss:
        total = model.loss(batch, dropout, self.hyperparameters["output.label_smoothing"])
        return Loss(total, count=model.weights(batch).sum())

    def member(self, arrays: Params) -> Member:
        """The model with these arrays, as a search takes it."""
        dropout = self.config.model.dropout
        return Member(self.blueprint, evaluation_dropout(dropout.kind, dropout.horizontal), arrays)

    def _translator(self, model: Seq2Seq) -> Translator:
        members = [self.member(arrays_of(model))]
        return Translator(members, *self.vocabularies, self.config.decode, lambda: learn_dictionary(self.corpus))

    # The results.

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        return {"perplexity": math.exp(min(means["loss"], 700))}

    def further_scores(self, model: Seq2Seq, split: str) -> dict[str, Any]:
        pairs, decode = self._text(split), self.config.decode
        assert pairs is not None
        beam_size = decode.valid_beam_size if split == "valid" else decode.beam_size
        # Kept for `further_results`, which follows the scores of the test set.
        self._translations = self._translator(model).translate(pairs.source, beam_size=beam_size)
        bleu = corpus_bleu(self._translations, [pairs.target], decode.bleu_tokenize or None)
        return {"bleu": bleu.score, "signature": bleu.signature}

    def further_results(self, model: Seq2Seq, directory: RunDirectory) -> dict[str, Any]:
        corpus, translator = self.corpus, self._translator(model)
        results: dict[str, Any] = {"training_pairs": len(corpus.train), "dropped_pairs": corpus.dropped}
        if self._partitions:
            results |= {"partitions": self._partitions.count, "partitions_ungrouped": self._partitions.count_ungrouped}
        if self.config.data.corpus == "generated" and not any(
            key.startswith("train") for key in self.config.data.files
        ):
            results["note"] = "on generated text"
        if corpus.test:
            directory.write(_TRANSLATIONS, "".join(f"{line}\n" for line in self._translations))
        if shown := corpus.test or corpus.valid:
            sources = shown.source[:_SAMPLES]
            translations = self._translations if corpus.test else translator.translate(sources)
            results["samples"] = [
                {"source": source, "reference": reference, "translation": translation}
                for source, reference, translation in zip(sources, shown.target, translations, strict=False)
            ]
        if self.config.decode.dictionary and directory.writes and not (directory.path / _DICTIONARY).exists():
            _log.info("Learning the dictionary (decode.dictionary).")
            translator.dictionary.save(directory.path / _DICTIONARY)
        return results

    # Trained runs.

    def _pairs_to_probe(self) -> TextPairs | Pairs:
        """The validation pairs, or the next best."""
        try:
            if self.stored and self.stored.identity().config.data == self.config.data:
                self._check_corpus(self.stored)
            return self.corpus.valid or self.corpus.test or self.corpus.train
        except UserError as error:
            # A run may have been moved away from its data.
            samples = ((self.stored and self.stored.results()) or {}).get("samples")
            if not samples:
                raise UserError(f"{error} Name sentences to probe with --source and --target.") from error
            _log.warning(f"{error} Probing the samples in results.json instead; --source and --target name others.")
            return TextPairs([sample["source"] for sample in samples], [sample["reference"] for sample in samples])

    def _check_corpus(self, directory: RunDirectory) -> None:
        if self.corpus.fingerprint != directory.identity().data:
            raise UserError(f"The data files of {directory} have changed since it was trained.")

    def probe_batch(self, sequences: int, given: Sequence[tuple[str, str]] | None) -> ProbeBatch:
        """The encoder, with the loss of each whole translation as a mean over its tokens; and then the decoder."""
        source, target = self.vocabularies
        chosen = self._pairs_to_probe() if given is None else TextPairs([s for s, _ in given], [t for _, t in given])
        text = chosen.take(chosen.filled()) if isinstance(chosen, TextPairs) else None
        pairs = chosen if text is None else Pairs(encode(text.source, source), encode(text.target, target))
        assert isinstance(pairs, Pairs)
        if not len(pairs):
            raise UserError("There is nothing to probe: no pair has text on both sides.")
        rows = longest(pairs.source.lengths, sequences)
        widths = [1 + int(side.lengths[rows].max()) for side in (pairs.source, pairs.target)]
        batch = pairs.batch(rows, (len(rows), widths[0], widths[1]))
        real = (batch["target"] != PAD).astype(np.float32)
        batch["weights"] = real / real.sum(1, keepdims=True)
        words = source.tokenize(text.source[rows[0]]) if text else [source.tokens[i] for i in pairs.source[rows[0]]]
        without, attending = (batch | {"through_attention": np.full(len(rows), flag)} for flag in (False, True))
        attends, parts = self.config.model.attention != "none", {"decoder": self._decoder_probe(batch)}
        return ProbeBatch(without, [*words, SPECIALS[EOS]], attending if attends else None, ["encoder"], parts)

    def _decoder_probe(self, batch: Batch) -> ProbeBatch:
        """The translations cut to the words that all of them have, with the loss of the last of those."""
        steps = max(int((batch["target"] != PAD).sum(1).min()) - 1, 1)
        target, tokens = batch["target"][:, :steps], self.vocabularies[1].tokens
        weights = np.tile(np.arange(steps) == steps - 1, (len(target), 1)).astype(np.float32)
        predicted = [tokens[i] for i in target[0]]
        return ProbeBatch(batch | {"target": target, "weights": weights}, predicted, modules=["decoder/stack"])

    def stored_dictionary(self) -> Dictionary:
        """The dictionary of the stored run, or for a run without one, one learnt now from its data."""
        assert self.stored is not None
        if (self.stored.path / _DICTIONARY).exists():
            return Dictionary.load(self.stored.path / _DICTIONARY)
        _log.info(f"{self.stored} stores no dictionary, so one is learnt from its training data.")
        self._check_corpus(self.stored)
        return learn_dictionary(self.corpus)

    @classmethod
    def as_loaded(cls, runs: Sequence[Any], **choices: Any) -> "TrainedTranslator":
        return TrainedTranslator(runs, **choices)


class TrainedTranslator(Translator):
    """A `Translator` of stored runs. Its `config`, `model` and `evaluate` are those of the first."""

    def __init__(
        self, runs: Sequence[Any], dictionary: PathLike | None = None, encoding: str = "utf-8", **ensemble: Any
    ) -> None:
        _check_vocabularies(runs)
        self._runs, first = runs, runs[0].task
        source, target = first.vocabularies
        given = read_dictionary(dictionary, source, target, encoding) if dictionary else None
        find_dictionary = first.stored_dictionary if given is None else lambda: given
        members = [run.task.member(run.arrays) for run in runs]
        super().__init__(members, source, target, first.config.decode, find_dictionary, **ensemble)
        self.config: Config = runs[0].config

    @property
    def model(self) -> Seq2Seq:
        """The NNX module."""
        return self._runs[0].model

    def evaluate(self, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        """As `Trained.evaluate`. A file to score is a TSV of pairs."""
        if len(self._runs) > 1:
            raise UserError("evaluate takes one run. To score an ensemble, use translate and then score.")
        return self._runs[0].evaluate(*arguments, **keywords)

    def predict(self, inputs: Any, encoding: str = "utf-8") -> list[str]:
        """The translation of each sentence in a list, or in a file of that name."""
        is_file = isinstance(inputs, str | os.PathLike)
        return self.translate(read_lines(inputs, encoding) if is_file else inputs)

    def stream(self, *arguments: Any, **keywords: Any) -> Any:
        """Raises: a translator needs a source."""
        raise UserError("A translation run generates only from a source. Use translate.")

    generate = stream


def _check_vocabularies(runs: Sequence[Any]) -> None:
    for run in runs[1:]:
        for side, ours, theirs in zip(_SIDES, runs[0].task.vocabularies, run.task.vocabularies, strict=True):
            cuts = [(vocabulary.tokenizer.name, vocabulary.tokenizer.state()) for vocabulary in (ours, theirs)]
            if cuts[0] != cuts[1] or ours.tokens != theirs.tokens:
                raise UserError(
                    f"{runs[0].directory} and {run.directory} have different {side} vocabularies ({len(ours):,} "
                    f"{cuts[0][0]} and {len(theirs):,} {cuts[1][0]} pieces). An ensemble combines probabilities "
                    "word by word, so its members must be trained on the same data with the same tokenizer settings."
                )
