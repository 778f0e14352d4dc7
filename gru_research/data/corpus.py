"""From settings to a tokenised corpus, by way of the cache."""

import functools
import logging
from dataclasses import dataclass
from typing import Self

import numpy as np

from gru_research.data import cache
from gru_research.data.config import DataConfig
from gru_research.data.pairs import Pairs, Ragged, TextPairs
from gru_research.data.preparation import prepare_corpus
from gru_research.data.profile import Profile
from gru_research.data.sources import find_sources
from gru_research.data.vocabulary import Vocabulary

_log = logging.getLogger(__name__)
_BATCHING = ("batch_size", "batch_tokens", "buckets", "length", "task", "options")
_BYTES = np.dtype(np.uint8)


@dataclass(eq=False)
class Corpus:
    """Tokenised training pairs, and the text to evaluate on.

    Attributes:
        dropped: How many training pairs were "empty" on a side, or "too_long".
        fingerprint: A hash of every split's text, whatever its files' names, encoding and line endings.
    """

    source_vocabulary: Vocabulary
    target_vocabulary: Vocabulary
    train: Pairs
    valid: TextPairs | None
    test: TextPairs | None
    dropped: dict[str, int]
    fingerprint: str
    profile: Profile

    @property
    def vocabularies(self) -> tuple[Vocabulary, Vocabulary]:
        """Of the source and of the target."""
        return self.source_vocabulary, self.target_vocabulary

    @classmethod
    def unpack(cls, entry: cache.CachedArrays) -> Self:
        """From what `prepare_corpus` cached."""
        notes, (content,) = entry
        arrays = [np.asarray(content[start:stop]).view(dtype) for start, stop, dtype in notes["arrays"]]
        vocabularies = [Vocabulary.from_json(text) for text in notes["vocabularies"]]
        valid, test = (split and TextPairs(**split) for split in notes["text"])
        train, profile = Pairs(Ragged(*arrays[:2]), Ragged(*arrays[2:])), Profile.from_json(notes["profile"])
        return cls(
            vocabularies[0], vocabularies[-1], train, valid, test, notes["dropped"], notes["fingerprint"], profile
        )


def load_corpus(config: DataConfig, vocabularies: tuple[Vocabulary, Vocabulary] | None = None) -> Corpus:
    """The corpus that `config` describes, tokenised with `vocabularies` or else with new ones learnt from it."""
    sources = find_sources(config)
    settings = {key: value for key, value in config.flat("result").items() if key not in _BATCHING}
    key = [settings, config.encoding, config.literal, [source.identity for source in sources]]
    make = functools.partial(prepare_corpus, config, sources, vocabularies)

    if vocabularies is None:
        corpus = Corpus.unpack(cache.fetch_mapped(key, _BYTES, make))
    else:
        wanted = [vocabulary.fingerprint for vocabulary in vocabularies]
        entry = cache.read_mapped(key, _BYTES)
        if entry is None or [known.fingerprint for known in Corpus.unpack(entry).vocabularies] != wanted:
            entry = cache.fetch_mapped([key, wanted], _BYTES, make)
        corpus = Corpus.unpack(entry)
        corpus.source_vocabulary = vocabularies[0]
        corpus.target_vocabulary = vocabularies[0 if config.joint_vocabulary else 1]
    _log.info(_describe(corpus, sources[0].name, config))
    return corpus


def _describe(corpus: Corpus, name: str, config: DataConfig) -> str:
    text = (
        f"Data: {len(corpus.train):,} training pairs from {name}; {len(corpus.valid or ()):,} for validation and "
        f"{len(corpus.test or ()):,} for testing; vocabularies of {len(corpus.source_vocabulary):,} and "
        f"{len(corpus.target_vocabulary):,}."
    )
    if any(corpus.dropped.values()):
        text += (
            f" Dropped {corpus.dropped['empty']:,} pairs with an empty side and {corpus.dropped['too_long']:,} "
            f"longer than data.max_length={config.max_length}."
        )
    return text
