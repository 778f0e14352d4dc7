"""What a run remembers of its source text, so that new input can be brought into the same form."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Self

import regex

from gru_research.data.splitting import END_MARKS, learn_abbreviations, split_sentences
from gru_research.data.tokenizers import evenly_spaced
from gru_research.data.vocabulary import Vocabulary

_SAMPLE_LINES, _LINES_TO_SPLIT = 20_000, 2000
# A model for which this share of lines had several sentences has learnt to translate them together.
_SHARE_OF_PARAGRAPHS = 1 / 3


@dataclasses.dataclass(frozen=True)
class Profile:
    """The form of a training set.

    Attributes:
        has_paragraphs: Whether its source lines often hold several sentences.
        abbreviations: Its words after which a full stop ends no sentence.
        languages: Those of the source and the target, where its file named them.
    """

    has_paragraphs: bool = False
    abbreviations: Sequence[str] = ()
    languages: Sequence[str] = ("", "")

    @classmethod
    def of(cls, lines: Sequence[str], languages: Sequence[str]) -> Self:
        """From the source `lines` of a training set."""
        sample = evenly_spaced(lines, _SAMPLE_LINES)
        several = [len(split_sentences(line)) > 1 for line in evenly_spaced(sample, _LINES_TO_SPLIT)]
        has_paragraphs = sum(several) >= _SHARE_OF_PARAGRAPHS * len(several)
        return cls(has_paragraphs, () if has_paragraphs else learn_abbreviations(sample), languages)

    @classmethod
    def estimate(cls, source: Vocabulary) -> Self:
        """For a run that stores none, from how many of the pieces that it counted end a sentence."""
        is_end = regex.compile(rf"[{END_MARKS}]\p{{P}}*￭?$").search
        ends = sum(count for piece, count in zip(source.tokens, source.counts, strict=True) if is_end(piece))
        return cls(has_paragraphs=bool(ends >= 1.5 * source.sentences))

    def to_json(self) -> str:
        """Everything that defines it."""
        return json.dumps(dataclasses.asdict(self), ensure_ascii=False)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """The inverse of `to_json`."""
        return cls(**json.loads(text))
