"""Tokenises a large text before there is a vocabulary. Each distinct word is cut into pieces only once."""

import array
import collections
import itertools
import sys
from collections.abc import Sequence

import numpy as np

from gru_research.data.pairs import Ragged
from gru_research.data.tokenizers import Tokenizer

# What is remembered is dropped beyond this many parts or pieces. The frequent parts are soon back.
_MOST_PARTS, _MOST_PIECES = 1 << 19, 1 << 22


class _Parts(dict[str, int]):
    """Numbers the parts of a text, and keeps the numbers of the pieces of each. The line feed is part 0."""

    def __init__(self, tokenizer: Tokenizer, pieces: dict[str, int]) -> None:
        super().__init__({"\n": 0})
        self._tokenizer, self._number = tokenizer, pieces.__getitem__
        self._of_character = np.full(sys.maxunicode + 1, -1, np.int32)
        self.ids, self.offsets = array.array("i"), array.array("q", [0, 0])

    def __missing__(self, part: str) -> int:
        self.ids.extend(map(self._number, self._tokenizer.split(part)))
        self.offsets.append(len(self.ids))
        number = self[part] = len(self)
        return number

    def of(self, lines: str) -> np.ndarray:
        """The number of each part of cleaned lines. Parts of one character never become strings."""
        characters = np.frombuffer(lines.encode("utf-32-le"), np.int32)
        is_start = self._tokenizer.starts(characters)
        if is_start is None:
            return self._look_up(self._tokenizer.words(lines))
        is_end = characters == ord("\n")
        starts = np.flatnonzero(is_start | is_end | np.roll(is_end, 1))
        first, stops = characters[starts], np.append(starts[1:], len(lines))
        new = np.unique(first[self._of_character[first] < 0])
        self._of_character[new] = self._look_up(list(map(chr, new)))
        numbers, longer = self._of_character[first], np.flatnonzero(stops - starts > 1)
        spans = zip(starts[longer].tolist(), stops[longer].tolist(), strict=True)
        numbers[longer] = self._look_up([lines[start:stop] for start, stop in spans])
        return numbers

    def _look_up(self, parts: Sequence[str]) -> np.ndarray:
        return np.fromiter(map(self.__getitem__, parts), np.int32, len(parts))


class Numbering:
    """Numbers pieces in the order in which they are first seen, and counts them."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._numbers: dict[str, int] = collections.defaultdict(itertools.count().__next__)
        self._parts = _Parts(tokenizer, self._numbers)
        self._counts = np.zeros(0, np.int64)

    def number(self, sentences: Sequence[str]) -> Ragged:
        """The numbers of the pieces of cleaned sentences."""
        if len(self._parts) > _MOST_PARTS or len(self._parts.ids) > _MOST_PIECES:
            self._parts = _Parts(self._tokenizer, self._numbers)
        parts = self._parts.of("\n".join([*sentences, ""]))
        known = Ragged(np.frombuffer(self._parts.ids, np.int32), np.frombuffer(self._parts.offsets, np.int64))
        pieces = known.take(parts)
        return Ragged(pieces.ids, np.concatenate([[0], pieces.offsets[:-1][parts == 0]]))

    def count(self, sentences: Ragged) -> None:
        """Adds sentences that `number` gave to the counts."""
        if len(self._counts) < len(self._numbers):
            self._counts = np.pad(self._counts, (0, 2 * len(self._numbers) - len(self._counts)))
        np.add.at(self._counts, sentences.ids, 1)

    def finish(self) -> tuple[list[str], np.ndarray]:
        """Each piece by its number, and its count. It frees all else."""
        pieces = list(self._numbers)
        self._parts.clear()
        self._numbers.clear()
        return pieces, self._counts[: len(pieces)]
