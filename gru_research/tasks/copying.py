"""Copying symbols across a delay: from fixed steps, or from wherever they stand."""

import math
from typing import ClassVar

import numpy as np
import optax
from jax import Array

from gru_research.data.batches import Batch
from gru_research.tasks.sequences import SMALL, Generated, Symbolic, batch_of, require_at_least
from gru_research.training.task import task


@task
class Copy(Generated):
    """Repeat ten symbols after a delay.

    There are eight kinds of symbol, and the cue comes `data.length` steps after the last (as in Arjovsky et al. 2016).
    """

    name = "copy"
    preset: ClassVar = {**SMALL, "data.length": 20, "train.steps": 5000}
    symbols, items = 8, 10
    blank, cue = 0, symbols + 1
    input_size, output_size = symbols + 2, symbols + 1

    @property
    def steps(self) -> int:
        return self.config.data.length + 2 * self.items

    def draw(self, rng: np.random.Generator, rows: int, training: bool) -> Batch:
        inputs, targets = np.full((2, rows, self.steps), self.blank)
        inputs[:, : self.items] = targets[:, -self.items :] = 1 + rng.integers(self.symbols, size=(rows, self.items))
        inputs[:, -self.items - 1] = self.cue
        return batch_of(
            np.eye(self.input_size, dtype=np.float32)[inputs],
            np.eye(self.output_size, dtype=np.float32)[targets],
            np.ones(inputs.shape),
        )

    def step_losses(self, outputs: Array, targets: Array) -> Array:
        return optax.softmax_cross_entropy(outputs, targets)

    def baselines(self) -> dict[str, float]:
        return {"memoryless_loss": self.items * math.log(self.symbols) / self.steps}


@task
class SelectiveCopy(Symbolic):
    """Repeat, in order, the few symbols that are scattered among blanks.

    A sequence ends in one cue for each of its `items`, which are of so many kinds of `symbols` (Gu and Dao 2023).
    """

    name = "selective_copy"
    preset: ClassVar = {**SMALL, "data.length": 40, "train.steps": 2000}

    def __init__(self, *, items: int = 4, symbols: int = 8, shortest: int | None = None) -> None:
        require_at_least(1, items=items)
        require_at_least(2, symbols=symbols)
        self.items, self.symbols, self.shortest, self.least = items, symbols, shortest, 2 * items
        self.blank, self.cue = symbols, symbols + 1
        self.input_size, self.output_size = symbols + 2, symbols

    def draw(self, rng: np.random.Generator, rows: int, training: bool) -> Batch:
        first_cue = rng.choice(self.lengths(training), (rows, 1)) - self.items
        items = rng.integers(self.symbols, size=(rows, self.items))
        # The steps with the lowest of some random numbers are a uniform choice of steps.
        lots = np.where(np.arange(self.steps) < first_cue, rng.random((rows, self.steps)), np.inf)
        shown = np.sort(lots.argsort(1)[:, : self.items])
        asked = first_cue + np.arange(self.items)

        row, inputs = np.arange(rows)[:, None], np.full((rows, self.steps), self.blank)
        targets, weights = np.zeros_like(inputs), np.zeros_like(inputs)
        inputs[row, shown] = items
        inputs[row, asked], targets[row, asked], weights[row, asked] = self.cue, items, 1
        return batch_of(inputs, targets, weights)

    def chance(self) -> float:
        return 1 / self.symbols
