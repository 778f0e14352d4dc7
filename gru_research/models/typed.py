"""Lines as people type them: with several sentences, with invisible characters, and with words that a model lacks."""

import functools
import heapq
import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import regex

from gru_research.core.text import BOUNDARY, clean
from gru_research.data.profile import Profile
from gru_research.data.splitting import join_sentences, split_sentences
from gru_research.data.tokenizers import bare
from gru_research.data.vocabulary import Vocabulary

_log = logging.getLogger(__name__)
_INVISIBLE = regex.compile(r"[\p{Default_Ignorable_Code_Point}\p{Cc}\u2800]")
_LINES_SHOWN, _PIECES_SHOWN, _LINES_NUMBERED = 20, 5, 4096


class ScoredText(NamedTuple):
    """One hypothesis. Its score is its log-probability over its length to the power `decode.length_penalty`."""

    text: str
    score: float


class TypedInput:
    """Brings lines into the form of a training set with this source `vocabulary` and `profile`."""

    def __init__(self, vocabulary: Vocabulary, profile: Profile) -> None:
        self._vocabulary, self._profile = vocabulary, profile
        self._abbreviations = frozenset(profile.abbreviations)

    @functools.cached_property
    def _known_invisible(self) -> set[str]:
        """Some languages are spelled with them, as Persian is with the zero-width non-joiner."""
        return set(_INVISIBLE.findall("".join(self._vocabulary.tokens)))

    def sentences(self, line: str, split: bool | None) -> list[str]:
        """What to translate of a cleaned line. Unless told whether to `split` it, it follows the training set."""
        if line == BOUNDARY or not _INVISIBLE.sub("", line).strip():
            return []
        line = clean(_INVISIBLE.sub(lambda found: found[0] * (found[0] in self._known_invisible), line))
        splits = not self._profile.has_paragraphs if split is None else split
        return split_sentences(line, self._abbreviations) if splits else [line]


def join_translations(sentences: Sequence[Sequence[ScoredText]], n: int) -> list[ScoredText]:
    """The `n` best for a line, from the `n` best for each of its sentences. A line's score is the mean of theirs."""
    best: list[tuple[float, tuple[str, ...]]] = [(0.0, ())]
    for options in sentences:
        extended = ((total + score, (*texts, text)) for total, texts in best for text, score in options)
        best = heapq.nlargest(n, extended, key=lambda candidate: candidate[0])
    return [
        ScoredText(join_sentences(texts) if total > -float("inf") else "", total / len(sentences))
        for total, texts in best
    ]


def warn_of_unknown(unknown: Mapping[int, Sequence[str]]) -> None:
    """Counts the pieces that the model lacks, given by the number of their line."""
    if not unknown:
        return
    count = sum(map(len, unknown.values()))
    shown = [
        f"  line {number}: {len(pieces)} ({', '.join(repr(bare(piece) or ' ') for piece in pieces[:_PIECES_SHOWN])}"
        f"{', ...' if pieces[_PIECES_SHOWN:] else ''})"
        for number, pieces in list(unknown.items())[:_LINES_SHOWN]
    ]
    if others := list(unknown)[_LINES_SHOWN:]:
        shown.append(
            f"  and lines {', '.join(map(str, others[:_LINES_NUMBERED]))}{', ...' * (len(others) > _LINES_NUMBERED)}"
        )
    summary = f"Unknown source pieces: {count:,}, in {len(unknown):,} line(s), whose translations may be made up."
    _log.warning("\n".join([summary, *shown]))
