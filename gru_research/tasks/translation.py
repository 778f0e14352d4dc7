"""Translation of parallel text."""

import functools
import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from flax import nnx

from gru_research.core.errors import UserError
from gru_research.core.mesh import VOCAB, Shards, Whole, pad_rows
from gru_research.core.noise import Dropout
from gru_research.core.numerics import compute_dtype, platform
from gru_research.core.symbols import EOS, PAD
from gru_research.core.text import PathLike
from gru_research.data.batches import Batch, Batches, evaluation_batches
from gru_research.data.buckets import longest
from gru_research.data.corpus import Corpus, load_corpus
from gru_research.data.dictionary import Dictionary, affordable_pairs, learn_dictionary
from gru_research.data.pair_tables import Direction
from gru_research.data.pairs import Pairs, TextPairs, encode
from gru_research.data.partitions import Partitions
from gru_research.data.profile import Profile
from gru_research.data.sources import own_files
from gru_research.data.vocabulary import SPECIALS, Vocabulary
from gru_research.decoding.config import MODEST_BATCH
from gru_research.evaluation.bleu import bleu_metric, run_bleu
from gru_research.formats.tables import is_table
from gru_research.models.model_def import Params, arrays_of
from gru_research.models.search import Member
from gru_research.models.seq2seq import Seq2Seq
from gru_research.models.translator import Translator, tokenized
from gru_research.tasks.trained_translator import TrainedTranslator
from gru_research.training.config import Config
from gru_research.training.directory import RunDirectory
from gru_research.training.objective import evaluation_dropout
from gru_research.training.task import ActiveRows, Loss, ProbeBatch, Task, task

_log = logging.getLogger(__name__)
_SIDES = ("source", "target")
_DICTIONARY, _PROFILE, _TRANSLATIONS = "dictionary.npz", "source.profile.json", "test.translations.txt"
_SAMPLES = 5


@task
class TranslationTask(Task):
    """An encoder and a decoder with attention, on parallel text. The corpus is read only when it is needed."""

    name = "translation"
    metric = ("bleu", "max")
    setting_topics = (
        *("translation", "files", "text", "table", "holdout"),
        *("buckets", "batch_tokens", "embeddings", "directions", "words"),
    )
    file_names = (*(f"{side}.vocabulary.json" for side in _SIDES), _DICTIONARY, _PROFILE, _TRANSLATIONS)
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
    def profile(self) -> Profile:
        """The form of the text on which the stored run was trained."""
        assert self.stored is not None
        if not (self.stored.path / _PROFILE).exists():
            return Profile.estimate(self.vocabularies[0])
        try:
            return Profile.from_json((self.stored.path / _PROFILE).read_bytes())
        except (ValueError, TypeError) as error:
            raise UserError(f"{self.stored.path / _PROFILE} is damaged: {error}.") from error

    @functools.cached_property
    def _batches(self) -> Batches:
        return Batches(self.corpus.train, self.config.data, self.config.seed)

    @functools.cached_property
    def _partitions(self) -> Partitions | None:
        output = self.config.output
        if output.kind != "partitioned":
            return None
        source, target = map(len, self.vocabularies)
        words = [target] if self.config.data.joint_vocabulary else [source, target]
        group, keep_head = output.group_by_vocabulary, output.correct_partitions
        partitions = Partitions(self._batches, output.partition_size, words, group=group, keep_head=keep_head)
        saved = f" ({partitions.count_ungrouped:,} without grouping)" if group else ""
        _log.info(f"An epoch has {partitions.count:,} partitions{saved}.")
        return partitions

    def _text(self, split: str) -> TextPairs | None:
        # A trained run is scored on a new file even if its training corpus is gone.
        if split == "test" and self.stored and "corpus" not in vars(self):
            source, target = self.profile.languages
            if files := own_files(self.config.data, split, lambda: Direction((source, target))):
                pairs = TextPairs.of(files.read()[split])
                files.check_filled(split, len(pairs.filled()))
                return pairs
        return getattr(self.corpus, split)

    def data_fingerprint(self) -> str:
        return self.corpus.fingerprint

    def store_files(self, directory: RunDirectory) -> None:
        for side, vocabulary in zip(_SIDES, self.vocabularies, strict=True):
            directory.write(f"{side}.vocabulary.json", vocabulary.to_json())
        directory.write(_PROFILE, self.corpus.profile.to_json())

    @classmethod
    def testing_on(cls, path: PathLike) -> dict[str, Any]:
        unset = {f"data.test_{kind}": "" for kind in ("file", "tsv", "source", "target")}
        return unset | {"data.test_file" if is_table(path) else "data.test_tsv": path}

    def batch(self, step: int) -> dict[str, Any]:
        if not self._partitions:
            return pad_rows(self._batches.at(step), self.mesh)
        partition, batch = self._partitions.at(step)
        correction = {"log_shares": Whole(partition.log_shares)} if self.config.output.correct_partitions else {}
        return pad_rows(batch, self.mesh) | correction

    def partition_of(self, step: int) -> ActiveRows | None:
        if not self._partitions:
            return None
        found, _ = self._partitions.at(step)
        return ActiveRows(found.steps, {"source": found.source_rows, "target": found.target_rows})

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
        return Member(self.model_def, evaluation_dropout(dropout.kind, dropout.horizontal), arrays)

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
        literal = self.config.data.literal
        bleu = run_bleu(self._translations, pairs.target, decode.bleu_tokenize, literal=literal, warn=split == "test")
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
        if self.config.decode.dictionary and directory.writes:
            self._store_dictionary(directory)
        return results

    def _pairs_to_align(self, directory: RunDirectory) -> int:
        """How many pairs a dictionary may learn from, given how long the run has trained."""
        steps = max((row["step"] for row in directory.metrics()), default=0)
        epochs = steps * self.config.train.accumulate / self._batches.steps_per_epoch
        return affordable_pairs(self.corpus.train, epochs, on_cpu=platform() == "cpu")

    def _store_dictionary(self, directory: RunDirectory) -> None:
        path, pairs = directory.path / _DICTIONARY, self._pairs_to_align(directory)
        # A run that was extended can afford a larger sample.
        if not path.exists() or 0 < Dictionary.load(path).sample < pairs:
            _log.info(f"Learning the dictionary from {pairs:,} pairs (decode.dictionary).")
            learn_dictionary(self.corpus, pairs).save(path)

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
        if isinstance(chosen, TextPairs):
            text = chosen.take(chosen.filled())
            pairs = Pairs(encode(text.source, source), encode(text.target, target))
        else:
            text, pairs = None, chosen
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
        return learn_dictionary(self.corpus, self._pairs_to_align(self.stored))

    @classmethod
    def as_loaded(cls, runs: Sequence[Any], **choices: Any) -> TrainedTranslator:
        return TrainedTranslator(runs, **choices)
