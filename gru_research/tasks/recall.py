"""Associative recall."""

from typing import ClassVar

import numpy as np

from gru_research.core.errors import UserError
from gru_research.data.batches import Batch
from gru_research.tasks.sequences import SMALL, Symbolic, batch_of, require_at_least
from gru_research.training.task import task


@task
class Recall(Symbolic):
    """Give the value that followed each key.

    After multi-query associative recall (Arora et al. 2023). A sequence opens with so many `pairs` of a key and a
    value, and ends with those keys in a new order. Blanks fill the gap, so every answer crosses all of it. Keys are
    distinct, out of so many `keys`; the `values` may repeat.
    """

    name = "recall"
    # Under Adam a GRU stays for thousands of steps at the commonest value that it has seen.
    preset: ClassVar = {
        **SMALL,
        "data.length": 16,
        "data.batch_size": 64,
        "optimizer.name": "muon",
        "train.steps": 5000,
    }

    def __init__(self, *, pairs: int = 4, keys: int = 8, values: int = 8, shortest: int | None = None) -> None:
        require_at_least(1, pairs=pairs)
        require_at_least(2, values=values)
        if keys < pairs:
            raise UserError(f"Each of the {pairs} pairs needs a key of its own, and data.options.keys is {keys}.")
        self.pairs, self.keys, self.values, self.shortest, self.least = pairs, keys, values, shortest, 3 * pairs
        # The ids are the values, then the keys, then the blank.
        self.blank = values + keys
        self.input_size, self.output_size = self.blank + 1, values

    def draw(self, rng: np.random.Generator, rows: int, training: bool) -> Batch:
        asked = rng.choice(self.lengths(training), (rows, 1)) - self.pairs + np.arange(self.pairs)
        keys = self.values + rng.random((rows, self.keys)).argsort(1)[:, : self.pairs]
        values = rng.integers(self.values, size=(rows, self.pairs))
        asked = rng.permuted(asked, axis=1)

        row, inputs = np.arange(rows)[:, None], np.full((rows, self.steps), self.blank)
        targets, weights = np.zeros_like(inputs), np.zeros_like(inputs)
        inputs[:, 0 : 2 * self.pairs : 2] = keys
        inputs[:, 1 : 2 * self.pairs : 2] = values
        inputs[row, asked], targets[row, asked], weights[row, asked] = keys, values, 1
        return batch_of(inputs, targets, weights)

    def chance(self) -> float:
        return 1 / self.values
