"""Stretches of training that each use few distinct words (Jean et al. 2015)."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gru_research.core.errors import UserError
from gru_research.data.batches import Batch, Batches
from gru_research.data.buckets import Slot
from gru_research.data.grouping import similar_order
from gru_research.data.vocabulary import SPECIALS
from gru_research.data.windows import Windows


@dataclass(frozen=True, eq=False)
class Partition:
    """The words of one stretch, as sorted ids. `index` is (epoch, number within it).

    `log_shares` has, for each of the `target_rows`, the log of the share of that epoch's steps whose partition has it.
    """

    index: tuple[int, int]
    source_rows: np.ndarray
    target_rows: np.ndarray
    log_shares: np.ndarray


class _Walk(NamedTuple):
    """An epoch in partitions: the `numbers` of each batch's, and how many batches have each target word in theirs."""

    numbers: np.ndarray
    batches_with: np.ndarray

    @property
    def partitions(self) -> int:
        return int(self.numbers[-1]) + 1

    def log_shares(self, rows: np.ndarray) -> np.ndarray:
        return np.log(self.batches_with[rows] / len(self.numbers)).astype(np.float32)


class Partitions:
    """Training batches, each with the partition into whose rows its ids are mapped.

    Args:
        batches: The pairs, their shapes and the seed.
        size: The most words on a side of a partition, the special ones included.
        source_size: The size of the source vocabulary.
        target_size: The size of the target vocabulary.
        joint: Whether the sides share a vocabulary, and so share their rows.
        group: Whether to bring sentences with similar words together, for fewer partitions.

    Attributes:
        count: The number of partitions in the first epoch.
        steps_per_epoch: That of `batches`, plus the steps added by splitting batches that overflow alone.
    """

    def __init__(
        self, batches: Batches, size: int, source_size: int, target_size: int, joint: bool, group: bool
    ) -> None:
        self._pairs, self._schedule, self._size, self._group = batches.pairs, batches.schedule, size, group
        # One entry for each table of rows, here and in what `_words` returns.
        self._vocabulary_sizes = [target_size] if joint else [source_size, target_size]
        self._first = self._deal(0, group)
        self.steps_per_epoch = len(self._first)
        self._epoch, self._slots, self._walked = 0, self._first, self._walk(self._first)
        self.count = self._walked.partitions
        self._partition, self._places = self._open(0)

    @functools.cached_property
    def count_ungrouped(self) -> int:
        """What `count` would be without grouping."""
        return self._walk(self._deal(0, group=False)).partitions if self._group else self.count

    def at(self, step: int) -> tuple[Partition, Batch]:
        """The partition and the batch of `step`, counted from 0."""
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._slots = self._slots_of(epoch)
            self._epoch, self._walked = epoch, self._walk(self._slots)
        number = int(self._walked.numbers[position])
        if (epoch, number) != self._partition.index:
            self._partition, self._places = self._open(number)
        shape, indices = self._slots[position]
        batch = self._pairs.batch(indices, shape)
        return self._partition, {
            "source": self._places[0][batch["source"]],
            "target": self._places[-1][batch["target"]],
        }

    def _words(self, indices: np.ndarray) -> list[np.ndarray]:
        sides = [self._pairs.source.take(indices).ids, self._pairs.target.take(indices).ids]
        return sides if len(self._vocabulary_sizes) == 2 else [np.concatenate(sides)]

    def _rng(self, epoch: int) -> np.random.Generator:
        return np.random.default_rng([self._schedule.seed, epoch, 1])

    def _deal(self, epoch: int, group: bool) -> list[Slot]:
        if group:
            slots = self._schedule.buckets.deal(similar_order(self._pairs.target, self._rng(epoch)))
        else:
            slots = self._schedule.epoch(epoch)
        return [part for slot in slots for part in self._fitting(slot)]

    def _slots_of(self, epoch: int) -> list[Slot]:
        slots = self._deal(epoch, self._group)
        if len(slots) == self.steps_per_epoch:
            return slots
        # Epochs of unequal length would make a resumed run replay them all to find its place. So an epoch whose batches
        # split differently takes those of the first, reordered; grouped ones are rotated, to keep neighbours together.
        rng, count = self._rng(epoch), self.steps_per_epoch
        order = np.roll(np.arange(count), rng.integers(count)) if self._group else rng.permutation(count)
        return [self._first[i] for i in order]

    def _fitting(self, slot: Slot) -> Iterator[Slot]:
        """`slot`, halved until each part fits a partition."""
        (_, source_width, target_width), indices = slot
        needed = len(SPECIALS) + len(indices) * (source_width + target_width)
        if needed > self._size:
            needed = len(SPECIALS) + max(len(np.unique(ids[ids >= len(SPECIALS)])) for ids in self._words(indices))
        if needed <= self._size:
            yield slot
        elif len(indices) == 1:
            raise UserError(
                f"output.partition_size={self._size} is too small: one training pair alone needs {needed} words. "
                "Raise it, or lower data.max_length."
            )
        else:
            for half in np.array_split(indices, 2):
                yield from self._fitting((slot[0], half))

    def _walk(self, slots: list[Slot]) -> _Walk:
        return _into_partitions((self._words(indices) for _, indices in slots), self._vocabulary_sizes, self._size)

    def _open(self, number: int) -> tuple[Partition, list[np.ndarray]]:
        """A partition of the current epoch, and for each table the row of every id."""
        indices = np.concatenate([self._slots[i][1] for i in np.flatnonzero(self._walked.numbers == number)])
        tables = zip(self._vocabulary_sizes, self._words(indices), strict=True)
        rows, places = zip(*(_rows_for([ids], words, self._size) for words, ids in tables), strict=True)
        return Partition((self._epoch, number), rows[0], rows[-1], self._walked.log_shares(rows[-1])), list(places)


class WindowPartitions:
    """The same for the `windows` of running text, with a vocabulary of so many `words`. Every epoch is alike.

    Attributes:
        count: The number of partitions in an epoch.
    """

    def __init__(self, windows: Windows, size: int, words: int) -> None:
        self._windows, self._size, self._vocabulary_size = windows, size, words
        self._walked = _into_partitions(([self._words(step)] for step in range(len(windows))), [words], size)
        self.count = self._walked.partitions
        self._open = functools.lru_cache(1)(self._rows_and_places)

    def at(self, step: int) -> tuple[int, np.ndarray, Batch]:
        """The number of the partition of `step`, its words as sorted ids, and the batch."""
        number = int(self._walked.numbers[step % len(self._windows)])
        (rows, places), batch = self._open(number), self._windows.at(step)
        return number, rows, batch | {name: places[batch[name]] for name in ("inputs", "targets")}

    def log_shares(self, rows: np.ndarray) -> np.ndarray:
        """For each word of a partition, the log of the share of steps whose partition has it."""
        return self._walked.log_shares(rows)

    def _words(self, step: int) -> np.ndarray:
        batch = self._windows.at(step)
        ids = np.union1d(batch["inputs"], batch["targets"])
        if (needed := len(SPECIALS) + np.count_nonzero(ids >= len(SPECIALS))) > self._size:
            raise UserError(
                f"output.partition_size={self._size} is too small: one batch alone needs {needed} words. "
                "Raise it, or lower data.batch_size or data.length."
            )
        return ids

    def _rows_and_places(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        steps = np.flatnonzero(self._walked.numbers == number).tolist()
        return _rows_for(map(self._words, steps), self._vocabulary_size, self._size)


def _none_seen(words: int) -> np.ndarray:
    return np.arange(words) < len(SPECIALS)


def _into_partitions(batches: Iterable[list[np.ndarray]], vocabulary_sizes: list[int], size: int) -> _Walk:
    """Walks the ids that each batch has for each table. One that would overflow a partition starts the next."""
    lengths, batches_with = [0], np.zeros(vocabulary_sizes[-1], np.int64)
    seen, used = list(map(_none_seen, vocabulary_sizes)), np.full(len(vocabulary_sizes), len(SPECIALS))
    for words in batches:
        new = _mark(seen, words)
        used += list(map(len, new))
        if used.max() > size:
            seen[-1][new[-1]] = False
            batches_with[_filled(seen[-1], size)] += lengths[-1]
            lengths.append(0)
            seen = list(map(_none_seen, vocabulary_sizes))
            used = len(SPECIALS) + np.array(list(map(len, _mark(seen, words))))
        lengths[-1] += 1
    batches_with[_filled(seen[-1], size)] += lengths[-1]
    return _Walk(np.repeat(np.arange(len(lengths), dtype=np.int32), lengths), batches_with)


def _filled(seen: np.ndarray, size: int) -> np.ndarray:
    """`seen`, whose spare rows have gone to the most frequent other words: the likeliest rivals in the softmax."""
    seen[np.flatnonzero(~seen[:size])[: size - seen.sum()]] = True
    return seen


def _rows_for(batches: Iterable[np.ndarray], words: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The `size` sorted ids of a partition that holds those in `batches`, and the row of every id."""
    seen = _none_seen(words)
    for ids in batches:
        seen[ids] = True
    seen = _filled(seen, size)
    return np.flatnonzero(seen).astype(np.int32), np.cumsum(seen, dtype=np.int32) - 1


def _mark(seen: list[np.ndarray], words: list[np.ndarray]) -> list[np.ndarray]:
    """Adds `words` to `seen`, and returns those that were new to each table."""
    added = [np.unique(ids[~table[ids]]) for table, ids in zip(seen, words, strict=True)]
    for table, new in zip(seen, added, strict=True):
        table[new] = True
    return added
