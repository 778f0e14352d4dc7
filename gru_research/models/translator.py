"""From sentences to sentences: tokenising, batching, search and UNK replacement."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np

from gru_research.core import fingerprints
from gru_research.core.arguments import Sentence, checked, conform
from gru_research.core.errors import UserError, unknown
from gru_research.core.mesh import pad_rows, place_batch
from gru_research.core.runtime import explaining_memory
from gru_research.core.symbols import EOS, PAD, UNK
from gru_research.core.text import BOUNDARY
from gru_research.data import shortlist as shortlists
from gru_research.data.dictionary import Dictionary
from gru_research.data.vocabulary import SPECIALS, Vocabulary
from gru_research.decoding.beam import NOTHING, Hypotheses
from gru_research.decoding.config import MAX_SOURCE_PIECES, MODEST_BATCH, DecodeConfig
from gru_research.decoding.ensemble import Combination
from gru_research.models import search
from gru_research.models.typed import ScoredText, TypedInput, join_translations, warn_of_unknown

Replacement = Literal["none", "copy", "dictionary"]

# Source positions times hypotheses in one batch: it keeps long sentences from exhausting memory.
_BATCH_BUDGET = 2**18
# What the words' scores and the attention's terms of one step may hold together, in a batch that is more than modest.
_STEP_BUDGET = 2**28


class AttentionMap(NamedTuple):
    """How much each target piece (row) attends to each source piece (column). Both end with `</s>`."""

    source: list[str]
    target: list[str]
    weights: np.ndarray


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def _padded(rows: Iterable[Sequence[int] | np.ndarray], shape: tuple[int, int]) -> np.ndarray:
    array = np.full(shape, PAD, np.int32)
    for index, row in enumerate(rows):
        array[index, : len(row)] = row
    return array


def _attends(member: search.Member) -> bool:
    return member.model_def.bind(member.params).decoder.place != "none"


def tokenized(vocabulary: Vocabulary, sentences: Iterable[str], first_line: int = 1) -> list[list[str]]:
    """The pieces of each sentence. One that is too long to search is refused."""
    found = []
    for number, sentence in enumerate(sentences, first_line):
        found.append(pieces := vocabulary.tokenize(sentence))
        if len(pieces) > MAX_SOURCE_PIECES:
            raise UserError(
                f"Line {number} has {len(pieces):,} pieces, over the limit of {MAX_SOURCE_PIECES:,}. "
                "Put one sentence on each line."
            )
    return found


@dataclasses.dataclass
class Translator:
    """One trained model, or an ensemble of them.

    Attributes:
        members: The models, which share both vocabularies.
        decode: The defaults of a search.
        find_dictionary: Gives the dictionary, when a search first needs one.
        weights: The weight of each member; equal if empty.
        combination: How members are combined at each step.
        typed: Prepares lines that people typed. None: each line is one segment, as in a test set.
        revision: Tells the members' own blocks from their earlier forms, for which searches may have been compiled.
        unfinished: How many best translations so far were ended by the length limit, and not by the model.
    """

    members: Sequence[search.Member]
    source_vocabulary: Vocabulary
    target_vocabulary: Vocabulary
    decode: DecodeConfig
    find_dictionary: Callable[[], Dictionary]
    weights: Sequence[float] = ()
    combination: Combination = "probability"
    typed: TypedInput | None = None
    revision: Hashable = dataclasses.field(default_factory=lambda: fingerprints.revision.value)
    unfinished: int = dataclasses.field(default=0, init=False)

    def __post_init__(self) -> None:
        if self.combination not in get_args(Combination):
            raise unknown("way to combine models", self.combination, get_args(Combination))
        self.weights = list(conform(self.weights, Sequence[float], "weights")) or [1.0] * len(self.members)
        if len(self.weights) != len(self.members) or not all(0 < weight < np.inf for weight in self.weights):
            raise UserError(f"Give one positive weight for each of the {len(self.members)} models, not {self.weights}.")

    @functools.cached_property
    def dictionary(self) -> Dictionary:
        """The likeliest translations of each source word."""
        return self.find_dictionary()

    @functools.cached_property
    def _growth(self) -> float:
        """Target pieces for each source piece in training, if above 1, as when words become characters."""
        return max(1.0, float(self.target_vocabulary.counts.sum() / self.source_vocabulary.counts.sum()))

    @functools.cached_property
    def _units(self) -> list[int]:
        return [member.model_def.bind(member.model_def.shapes).encoder.hidden_size for member in self.members]

    def translate(self, sentences: Iterable[str], **options: Any) -> list[str]:
        """The best translation of each line; blank stays blank. The options are those of `n_best`."""
        return [best.text for (best,) in self.n_best(sentences, 1, **options)]

    @checked
    def n_best(
        self,
        sentences: Iterable[Sentence],
        n: int,
        *,
        beam_size: int | None = None,
        batch_size: int | None = None,
        length_penalty: float | None = None,
        shortlist: Sequence[int] | None = None,
        replace_unknown: Replacement = "none",
        split_sentences: bool | None = None,
        first_line: int = 1,
    ) -> list[list[ScoredText]]:
        """The `n` best translations of each line, best first.

        Args:
            sentences: The lines to translate.
            n: At most the beam size.
            beam_size: Overrides `decode.beam_size`.
            batch_size: Overrides `decode.batch_size`.
            length_penalty: Overrides `decode.length_penalty`.
            shortlist: (K, K'): choose among the K most frequent words and K' translations of each source word.
            replace_unknown: Put the most attended source word ("copy"), or its translation, in place of `<unk>`.
            split_sentences: Whether to translate a line's sentences apart. None: unless it was trained on paragraphs.
            first_line: The number by which messages call the first line.
        """
        given = {"beam_size": beam_size, "batch_size": batch_size, "length_penalty": length_penalty}
        config = self.decode.override({key: value for key, value in given.items() if value is not None})
        if not 1 <= n <= config.beam_size:
            raise UserError(f"n_best must be from 1 to the beam size, {config.beam_size}. Raise beam_size for more.")
        if replace_unknown != "none" and not any(map(_attends, self.members)):
            raise UserError("Replacing unknown words needs a model with attention.")
        lines = list(sentences)
        segments = self.segments(lines, first_line, split_sentences)
        if self.typed:
            warn_of_unknown(self._unknown(segments, first_line))
        every_segment = [pieces for line in segments for pieces in line]
        found = iter(self._n_best(every_segment, n, config, shortlist, replace_unknown))

        def translations(line: str, own: list[list[str]]) -> list[ScoredText]:
            if not own:
                return [ScoredText(line if line == BOUNDARY else "", 0.0)] * n
            return join_translations([next(found) for _ in own], n)

        return list(map(translations, lines, segments))

    def segments(self, lines: Iterable[str], first_line: int, split: bool | None) -> list[list[list[str]]]:
        """For each cleaned line, the pieces of each segment that is searched alone. One that is too long is refused."""
        texts = (self.typed.sentences(line, split) if self.typed else [line] for line in lines)
        return [
            [tokenized(self.source_vocabulary, [text], number)[0] for text in own]
            for number, own in enumerate(texts, first_line)
        ]

    def _unknown(self, segments: list[list[list[str]]], first_line: int) -> dict[int, list[str]]:
        """The pieces outside the vocabulary, by the number of their line."""
        lines = ([piece for pieces in line for piece in pieces] for line in segments)
        found = ([x for x, i in zip(line, self.source_vocabulary.ids(line), strict=True) if i == UNK] for line in lines)
        return {number: pieces for number, pieces in enumerate(found, first_line) if pieces}

    def _n_best(
        self,
        pieces: list[list[str]],
        n: int,
        config: DecodeConfig,
        shortlist: Sequence[int] | None,
        replace_unknown: Replacement,
    ) -> list[list[ScoredText]]:
        """The `n` best translations of each segment."""
        ids = [self.source_vocabulary.ids(sentence) for sentence in pieces]
        frequent, extra = (0, None) if shortlist is None else self._candidates(ids, pieces, shortlist)

        results = [[ScoredText("", 0.0)] * n for _ in pieces]
        with explaining_memory("Lower --batch_size or --beam_size, or use --shortlist."):
            # Every batch is started before the first is read, so the device does not wait for the host.
            started = []
            for rows, shape in self._batches([len(sentence) for sentence in ids], config):
                own_ids, own_extra = [ids[i] for i in rows], extra and [extra[i] for i in rows]
                started.append((rows, self._search(config, shape, own_ids, frequent, own_extra)))
            for rows, found in started:
                scores, words, sources = (np.asarray(x)[:, :n] for x in found)
                self.unfinished += int((words[: len(rows), 0] != EOS).all(-1).sum())
                for row, index in enumerate(rows):
                    results[index] = [
                        ScoredText(self._text(chosen, attended, pieces[index], replace_unknown), float(score))
                        if score > NOTHING
                        else ScoredText("", -np.inf)
                        for score, chosen, attended in zip(scores[row], words[row], sources[row], strict=True)
                    ]
        return results

    @checked
    def tokenize(self, sentences: Iterable[Sentence], first_line: int = 1) -> list[list[str]]:
        """The pieces of each sentence. One that is too long is refused, not cut."""
        return tokenized(self.source_vocabulary, sentences, first_line)

    @checked
    def coverage(
        self, sentences: Sequence[Sentence], references: Sequence[Sentence], shortlist: Sequence[int]
    ) -> float:
        """The share of the references' tokens that the candidate lists hold."""
        if len(sentences) != len(references):
            raise UserError(f"There are {len(sentences)} sentences but {len(references)} references.")
        pieces, target = self.tokenize(sentences), self.target_vocabulary
        frequent, extra = self._candidates([self.source_vocabulary.ids(p) for p in pieces], pieces, shortlist)
        return shortlists.coverage(extra, frequent, [target.ids(target.tokenize(line)) for line in references])

    @checked
    def attention(self, sources: Sequence[Sentence], targets: Sequence[Sentence]) -> list[AttentionMap]:
        """The first member's attention while it is made to write each of `targets`."""
        if len(sources) != len(targets):
            raise UserError(f"There are {len(sources)} sources but {len(targets)} targets.")
        if not _attends(self.members[0]):
            raise UserError("This model has no attention.")
        if not sources:
            return []
        sides = []
        for vocabulary, sentences in ((self.source_vocabulary, sources), (self.target_vocabulary, targets)):
            pieces = tokenized(vocabulary, sentences)
            shape = (len(pieces), _power_of_two(max(16, 1 + max(map(len, pieces)))))
            sides.append((pieces, _padded(([*vocabulary.ids(p), EOS] for p in pieces), shape)))
        (source_pieces, source_ids), (target_pieces, target_ids) = sides
        with fingerprints.revision(self.revision):
            weights = np.asarray(search.attention(*self.members[0], source_ids, target_ids))
        return [
            AttentionMap([*source, SPECIALS[EOS]], [*target, SPECIALS[EOS]], w[: len(target) + 1, : len(source) + 1])
            for source, target, w in zip(source_pieces, target_pieces, weights, strict=True)
        ]

    def _candidates(
        self, ids: list[list[int]], pieces: list[list[str]], shortlist: Sequence[int]
    ) -> tuple[int, list[np.ndarray]]:
        if len(shortlist) != 2 or min(shortlist) < 0:
            raise UserError(f"A shortlist is two numbers K,K', neither below 0, not {shortlist}.")
        frequent = min(max(shortlist[0], len(SPECIALS)), len(self.target_vocabulary))
        return frequent, shortlists.candidates(
            ids, pieces, self.dictionary, self.target_vocabulary, frequent, shortlist[1]
        )

    def _batches(self, lengths: list[int], config: DecodeConfig) -> Iterator[tuple[list[int], tuple[int, int]]]:
        """The indices and shape of each batch, longest sentences first. Shapes are few, since each must be compiled."""
        order = sorted((index for index, length in enumerate(lengths) if length), key=lambda index: -lengths[index])
        rows = next((size for size in (1, 8, MODEST_BATCH, 1024) if size >= len(order)), _power_of_two(len(order)))
        start = 0
        while start < len(order):
            width = _power_of_two(max(32, lengths[order[start]] + 1))
            size = min(rows, config.batch_size, self._most_rows(width, config.beam_size))
            yield order[start : start + size], (size, width)
            start += size

    def _most_rows(self, width: int, beam_size: int) -> int:
        """An accelerator waits for the host at every word, so it takes as many sentences as are sure to fit."""
        rows = MODEST_BATCH
        if jax.default_backend() != "cpu":
            each = sum(len(self.target_vocabulary) + width * units for units in self._units)
            rows = max(rows, _STEP_BUDGET // (beam_size * each))
        return min(rows, max(1, _BATCH_BUDGET // (width * beam_size)))

    def _search(
        self,
        config: DecodeConfig,
        shape: tuple[int, int],
        ids: list[list[int]],
        frequent: int,
        extra: list[np.ndarray] | None,
    ) -> Hypotheses:
        def limit(length: int) -> int:
            return int(config.length_ratio * self._growth * length) + 10

        limits = np.zeros(shape[0], np.int32)
        limits[: len(ids)] = [limit(len(sentence)) for sentence in ids]
        candidates = _padded(extra, (shape[0], _power_of_two(max(256, *map(len, extra))))) if extra else None
        sources = search.Sources(_padded(([*sentence, EOS] for sentence in ids), shape), limits, candidates)
        groups = search.group(self.members)
        settings = search.SearchSettings(
            tuple(groups), self.combination, config.beam_size, limit(shape[1]), frequent, config.length_penalty
        )
        weights = np.array([self.weights[i] for indices in groups.values() for i in indices], np.float32)
        params = [[self.members[i].params for i in indices] for indices in groups.values()]
        mesh = self.members[0].model_def.mesh
        with fingerprints.revision(self.revision):
            return search.search(settings, params, weights / weights.sum(), place_batch(pad_rows(sources, mesh), mesh))

    def _text(self, words: np.ndarray, sources: np.ndarray, source: list[str], how: Replacement) -> str:
        tokens, pieces = self.target_vocabulary.tokens, []
        for word, position in zip(words.tolist(), sources.tolist(), strict=True):
            if word in (EOS, PAD):
                break
            pieces.append(self._replacement(source[position], how) if word == UNK and how != "none" else tokens[word])
        return self.target_vocabulary.detokenize(pieces)

    def _replacement(self, piece: str, how: Replacement) -> str:
        (source,) = self.source_vocabulary.ids([piece])
        if how == "dictionary" and source != UNK and (best := self.dictionary.translations[source, 0]) >= len(SPECIALS):
            return self.target_vocabulary.tokens[best]
        return piece
