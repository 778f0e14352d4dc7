"""Batches of sentence pairs: int32 `source` [B, S] and `target` [B, T], each row ids, then EOS, then PAD."""

import numpy as np

from gru_research.data.buckets import Schedule, evaluation_slots
from gru_research.data.config import DataConfig
from gru_research.data.pairs import Pairs, TextPairs, encode
from gru_research.data.vocabulary import Vocabulary

Batch = dict[str, np.ndarray]


class Batches:
    """Training batches. The contents depend on the seed and the step, and the shape on the step alone.

    Attributes:
        shapes: Every (B, S, T) that occurs.
        steps_per_epoch: The steps in which every pair is seen once.
    """

    def __init__(self, pairs: Pairs, config: DataConfig, seed: int) -> None:
        self.pairs = pairs
        self.schedule = Schedule(pairs.source.lengths + 1, pairs.target.lengths + 1, config, seed)
        self.shapes = self.schedule.buckets.shapes
        self.steps_per_epoch = self.schedule.steps_per_epoch

    def at(self, step: int) -> Batch:
        """The batch of `step`, counted from 0."""
        shape, indices = self.schedule.at(step)
        return self.pairs.batch(indices, shape)

    def examples(self, steps: range) -> list[Batch]:
        """A batch of each shape that occurs in the first epoch's worth of `steps`."""
        slots = dict(map(self.schedule.at, steps[: self.steps_per_epoch]))
        return [self.pairs.batch(indices, shape) for shape, indices in slots.items()]


def evaluation_batches(
    split: TextPairs, source_vocabulary: Vocabulary, target_vocabulary: Vocabulary, batch_size: int
) -> list[Batch]:
    """Every pair of `split` once and whole, in at most two shapes."""
    pairs = Pairs(encode(split.source, source_vocabulary), encode(split.target, target_vocabulary))
    slots = evaluation_slots(pairs.source.lengths + 1, pairs.target.lengths + 1, batch_size)
    return [pairs.batch(indices, shape) for shape, indices in slots]
