"""Training pairs on disk, so that they can be read several times without being parsed again or held in memory."""

import array
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np

from gru_research.data.pairs import Pair, TextPairs

_PAIRS_WRITTEN_AT_ONCE = 4096
_BYTES_READ_AT_ONCE = 1 << 20


class Spool:
    """Cleaned `pairs` in a `file`, each as the line `source TAB target`. Cleaned text has no tab of its own.

    Attributes:
        filled: Whether each pair has text on both sides.
    """

    def __init__(self, pairs: Iterable[Pair], file: IO[bytes]) -> None:
        self._file, sizes, filled, rest = file, array.array("q", [0]), bytearray(), iter(pairs)
        while block := list(itertools.islice(rest, _PAIRS_WRITTEN_AT_ONCE)):
            lines = as_lines(block)
            file.write(b"".join(lines))
            sizes.extend(map(len, lines))
            filled.extend(map(all, block))
        self._offsets, self.filled = np.cumsum(sizes), np.frombuffer(filled, bool)

    def __len__(self) -> int:
        return len(self.filled)

    def _read(self, start: int, stop: int) -> bytes:
        first, end = int(self._offsets[start]), int(self._offsets[stop])
        self._file.seek(first)
        return self._file.read(end - first)

    def take(self, indices: np.ndarray) -> TextPairs:
        """The pairs at a few `indices`."""
        return as_pairs(b"".join(self._read(index, index + 1) for index in indices.tolist()))

    def blocks(self, wanted: np.ndarray) -> Iterator[bytes]:
        """The lines of the pairs at which `wanted` is true, many at a time."""
        starts = np.searchsorted(self._offsets, np.arange(0, self._offsets[-1], _BYTES_READ_AT_ONCE))
        for start, stop in itertools.pairwise(np.union1d(starts, [len(self)]).tolist()):
            if wanted[start:stop].all():
                yield self._read(start, stop)
            elif wanted[start:stop].any():
                lines = self._read(start, stop).splitlines(keepends=True)
                yield b"".join(itertools.compress(lines, wanted[start:stop].tolist()))

    def sentence_hashes(self) -> np.ndarray:
        """64 bits for each side of each filled pair, as `[pairs, 2]`."""
        hashes = bytearray()
        for block in self.blocks(self.filled):
            sentences = block.replace(b"\t", b"\n").splitlines()
            hashes += b"".join([hashlib.sha1(x, usedforsecurity=False).digest()[:8] for x in sentences])
        return np.frombuffer(hashes, np.uint64).reshape(-1, 2)


class Sentences(Sequence[str]):
    """Some `sides` of the pairs at `indices`, one side after the other. Only those that are asked for are read."""

    def __init__(self, spool: Spool, indices: np.ndarray, sides: Sequence[int]) -> None:
        self._spool, self._indices, self._sides = spool, indices, sides

    def __len__(self) -> int:
        return len(self._indices) * len(self._sides)

    def __getitem__(self, which: Any) -> Any:
        if not isinstance(which, slice):
            position = range(len(self))[which]
            return self[position : position + 1][0]
        sides, positions = np.divmod(np.arange(*which.indices(len(self))), len(self._indices))
        pairs = self._spool.take(self._indices[positions])
        return [pair[self._sides[side]] for side, pair in zip(sides.tolist(), pairs, strict=True)]


def as_lines(pairs: Iterable[Pair]) -> list[bytes]:
    """How pairs are spooled, and also how they are fingerprinted."""
    return [f"{source}\t{target}\n".encode() for source, target in pairs]


def as_pairs(lines: bytes) -> TextPairs:
    """The pairs of some joined lines."""
    sentences = lines.decode().replace("\t", "\n").split("\n")
    return TextPairs(sentences[0:-1:2], sentences[1::2])
