"""Sentence pairs, as text and as ids."""

import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from gru_research.core.symbols import EOS, PAD
from gru_research.data.vocabulary import Vocabulary

Pair = tuple[str, str]


@dataclass
class TextPairs:
    """Cleaned sentences and their translations."""

    source: list[str]
    target: list[str]

    @classmethod
    def of(cls, pairs: Iterable[Pair]) -> Self:
        """Collects a stream of pairs."""
        listed = list(pairs)
        return cls([source for source, _ in listed], [target for _, target in listed])

    def __iter__(self) -> Iterator[Pair]:
        return zip(self.source, self.target, strict=True)

    def __len__(self) -> int:
        return len(self.source)

    def take(self, indices: np.ndarray) -> "TextPairs":
        """The pairs at `indices`."""
        chosen = indices.tolist()
        return TextPairs([self.source[i] for i in chosen], [self.target[i] for i in chosen])

    def filled(self) -> np.ndarray:
        """The indices of the pairs with text on both sides."""
        return np.flatnonzero([bool(s and t) for s, t in zip(self.source, self.target, strict=True)])


@dataclass(eq=False)
class Ragged:
    """Sentences of ids, end to end and without EOS: sentence i is `ids[offsets[i]:offsets[i + 1]]`.

    Those of a corpus are mapped from the cache, in the narrowest type that holds them.
    """

    ids: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, sentences: Iterable[Iterable[int]]) -> Self:
        """Packs a stream of sentences, at four bytes an id."""
        ids, offsets = array.array("i"), [0]
        for sentence in sentences:
            ids.extend(sentence)
            offsets.append(len(ids))
        return cls(np.array(ids, np.int32), np.array(offsets, np.int64))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.ids[self.offsets[index] : self.offsets[index + 1]]

    @property
    def lengths(self) -> np.ndarray:
        """The number of ids in each sentence."""
        return np.diff(self.offsets)

    def positions(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where in `ids` the sentences at `indices` are, and the offsets that divide that answer into sentences."""
        starts = self.offsets[indices]
        lengths = self.offsets[indices + 1] - starts
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        positions = np.repeat(starts - offsets[:-1], lengths)
        positions += np.arange(len(positions))
        return positions, offsets

    def take(self, indices: np.ndarray) -> "Ragged":
        """The sentences at `indices`, in memory as int32."""
        positions, offsets = self.positions(indices)
        return Ragged(self.ids[positions].astype(np.int32, copy=False), offsets)

    def padded(self, indices: np.ndarray, rows: int, width: int) -> np.ndarray:
        """The sentences at `indices` as `[rows, width]`: ids, EOS, then PAD. Spare rows are all PAD."""
        chosen = self.take(indices)
        lengths = chosen.lengths
        block = np.full((rows, width), PAD, np.int32)
        block[: len(indices)][np.arange(width) < lengths[:, None]] = chosen.ids
        block[np.arange(len(indices)), lengths] = EOS
        return block


@dataclass(eq=False)
class Pairs:
    """Tokenised sentences and their translations."""

    source: Ragged
    target: Ragged

    def __len__(self) -> int:
        return len(self.source)

    def take(self, indices: np.ndarray) -> "Pairs":
        """The pairs at `indices`."""
        return Pairs(self.source.take(indices), self.target.take(indices))

    def batch(self, indices: np.ndarray, shape: tuple[int, int, int]) -> dict[str, np.ndarray]:
        """The pairs at `indices`, padded to `shape`, which is (B, S, T)."""
        rows, source_width, target_width = shape
        return {
            "source": self.source.padded(indices, rows, source_width),
            "target": self.target.padded(indices, rows, target_width),
        }


def encode(sentences: Iterable[str], vocabulary: Vocabulary) -> Ragged:
    """The ids of `sentences`."""
    return Ragged.of(vocabulary.ids(vocabulary.tokenize(sentence)) for sentence in sentences)
