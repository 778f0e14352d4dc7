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

# Under the correction, this share of the target rows is kept for the most frequent words. They are the likeliest rivals
# in the softmax, and are learnt worse if they come and go.
_HEAD_SHARE = 0.8


@dataclass(frozen=True, eq=False)
class Partition:
    """The words of one stretch of `steps`, as sorted ids.

    `log_shares` has, for each of the `target_rows`, the log of the share of that epoch's steps whose partition has it.
    """

    steps: range
    source_rows: np.ndarray
    target_rows: np.ndarray
    log_shares: np.ndarray


class _Walk(NamedTuple):
    """An epoch in partitions: the `ends` of their batches, and how many batches have each target word in theirs."""

    ends: np.ndarray
    batches_with: np.ndarray

    def steps_around(self, step: int) -> range:
        """The steps of the partition that holds `step`, in whichever epoch that is."""
        position = step % self.ends[-1]
        number = np.searchsorted(self.ends, position, side="right")
        start = self.ends[number - 1] if number else 0
        return range(step - position + start, step - position + self.ends[number])

    def log_shares(self, rows: np.ndarray) -> np.ndarray:
        return np.log(self.batches_with[rows] / self.ends[-1]).astype(np.float32)


class Partitions:
    """Training batches, each with the partition into whose rows its ids are mapped.

    Args:
        batches: The pairs, their shapes and the seed.
        size: The most words on a side of a partition, the special ones included.
        vocabulary_sizes: Of the source and the target, or just one if they share a vocabulary, and so their rows.
        group: Whether to bring sentences with similar words together, for fewer partitions.
        keep_head: Whether the most frequent target words have rows in every partition.

    Attributes:
        count: The number of partitions in the first epoch.
        steps_per_epoch: That of `batches`, plus the steps added by splitting batches that overflow alone.
    """

    def __init__(
        self, batches: Batches, size: int, vocabulary_sizes: list[int], *, group: bool, keep_head: bool
    ) -> None:
        self._pairs, self._schedule, self._size = batches.pairs, batches.schedule, size
        self._vocabulary_sizes, self._group, self._keep_head = vocabulary_sizes, group, keep_head
        self._first = self._deal(0, group)
        self.steps_per_epoch = len(self._first)
        self._epoch, self._slots, self._walked = 0, self._first, self._walk(self._first)
        self.count = len(self._walked.ends)
        self._partition, self._places = self._open(0)

    @functools.cached_property
    def count_ungrouped(self) -> int:
        """What `count` would be without grouping."""
        return len(self._walk(self._deal(0, group=False)).ends) if self._group else self.count

    def at(self, step: int) -> tuple[Partition, Batch]:
        """The partition and the batch of `step`, counted from 0."""
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._slots = self._slots_of(epoch)
            self._epoch, self._walked = epoch, self._walk(self._slots)
        if step not in self._partition.steps:
            self._partition, self._places = self._open(step)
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
        words = (self._words(indices) for _, indices in slots)
        return _into_partitions(words, self._vocabulary_sizes, self._size, self._keep_head)

    def _open(self, step: int) -> tuple[Partition, list[np.ndarray]]:
        """The partition of a step of the current epoch, and for each table the row of every id."""
        steps = self._walked.steps_around(step)
        indices = np.concatenate([self._slots[each % self.steps_per_epoch][1] for each in steps])
        tables = zip(self._vocabulary_sizes, self._words(indices), strict=True)
        rows, places = zip(*(_rows_for([ids], words, self._size) for words, ids in tables), strict=True)
        return Partition(steps, rows[0], rows[-1], self._walked.log_shares(rows[-1])), list(places)


class WindowPartitions:
    """The same for the `windows` of running text, with a vocabulary of so many `words`. Every epoch is alike.

    Attributes:
        count: The number of partitions in an epoch.
    """

    def __init__(self, windows: Windows, size: int, words: int, *, keep_head: bool) -> None:
        self._windows, self._size, self._vocabulary_size = windows, size, words
        self._walked = _into_partitions(([self._words(step)] for step in range(len(windows))), [words], size, keep_head)
        self.count = len(self._walked.ends)
        self._open = functools.lru_cache(1)(self._partition_and_places)

    def at(self, step: int) -> tuple[Partition, Batch]:
        """The partition and the batch of `step`. Both sides of the partition have the same rows."""
        (partition, places), batch = self._open(self._walked.steps_around(step)), self._windows.at(step)
        return partition, batch | {name: places[batch[name]] for name in ("inputs", "targets")}

    def _words(self, step: int) -> np.ndarray:
        batch = self._windows.at(step)
        ids = np.union1d(batch["inputs"], batch["targets"])
        if (needed := len(SPECIALS) + np.count_nonzero(ids >= len(SPECIALS))) > self._size:
            raise UserError(
                f"output.partition_size={self._size} is too small: one batch alone needs {needed} words. "
                "Raise it, or lower data.batch_size or data.length."
            )
        return ids

    def _partition_and_places(self, steps: range) -> tuple[Partition, np.ndarray]:
        rows, places = _rows_for(map(self._words, steps), self._vocabulary_size, self._size)
        return Partition(steps, rows, rows, self._walked.log_shares(rows)), places


def _none_seen(words: int) -> np.ndarray:
    return np.arange(words) < len(SPECIALS)


def _into_partitions(
    batches: Iterable[list[np.ndarray]], vocabulary_sizes: list[int], size: int, keep_head: bool
) -> _Walk:
    """Walks the ids that each batch has for each table. One that would overflow a partition starts the next."""
    # The words of each table that count as present from the start. A first batch that needs their rows takes them.
    heads = [len(SPECIALS)] * len(vocabulary_sizes)
    if keep_head:
        heads[-1] = max(int(_HEAD_SHARE * size), len(SPECIALS))

    def beyond_heads(new: list[np.ndarray]) -> np.ndarray:
        return np.array([np.count_nonzero(ids >= head) for ids, head in zip(new, heads, strict=True)])

    lengths, batches_with = [0], np.zeros(vocabulary_sizes[-1], np.int64)
    seen, used = list(map(_none_seen, vocabulary_sizes)), np.array(heads)
    for words in batches:
        new = _mark(seen, words)
        used += beyond_heads(new)
        if used.max() > size and lengths[-1]:
            seen[-1][new[-1]] = False
            batches_with[_filled(seen[-1], size)] += lengths[-1]
            lengths.append(0)
            seen = list(map(_none_seen, vocabulary_sizes))
            used = heads + beyond_heads(_mark(seen, words))
        lengths[-1] += 1
    batches_with[_filled(seen[-1], size)] += lengths[-1]
    return _Walk(np.cumsum(lengths), batches_with)


def _filled(seen: np.ndarray, size: int) -> np.ndarray:
    """`seen`, whose spare rows have gone to the most frequent other words."""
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
