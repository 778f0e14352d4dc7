"""What the tasks with one output a step share: `Tagging`, for `Generated` examples, with `Symbolic` answers.

A batch holds `inputs` [B, T, D], `targets` [B, T, O], `mask` [B, T] for the real steps, and `weights` [B, T] for the
steps that count. Symbols are ids, without the last axis. The loss is the weighted mean over steps.
"""

import abc
from typing import ClassVar

import numpy as np
import optax
from flax import nnx
from jax import Array
from jaxtyping import Float

from gru_research.core.errors import UserError
from gru_research.core.mesh import pad_rows
from gru_research.core.noise import Dropout
from gru_research.data.batches import Batch
from gru_research.data.buckets import longest, training_rows
from gru_research.models.tagger import Tagger
from gru_research.training.task import Loss, ProbeBatch, Task

# What the presets of the generated tasks start from.
SMALL = {"model.hidden_size": 64, "data.batch_size": 32, "optimizer.learning_rate": 1e-2, "train.valid_every": 500}

_STREAMS = {"train": 1, "valid": 2, "test": 3}
_MOST_EXAMPLES, _FEWEST_EXAMPLES, _MOST_STEPS = 1024, 64, 1 << 20


class Tagging(Task):
    """A stack of layers that reads forward, and a linear readout at every step."""

    per_device = True
    input_size: int
    output_size: int

    @abc.abstractmethod
    def step_losses(self, outputs: Float[Array, "B T O"], targets: Array) -> Float[Array, "B T"]:
        """The loss of each step."""

    def step_metrics(self, outputs: Float[Array, "B T O"], targets: Array) -> dict[str, Array]:
        """Other measures of each step, by name."""
        return {}

    def model(self, rngs: nnx.Rngs) -> Tagger:
        return Tagger(self.config.model, self.cell, self.input_size, self.output_size, rngs)

    def loss(self, model: Tagger, batch: dict[str, Array], carry: None, dropout: Dropout) -> Loss:
        outputs, targets, weights = model(batch, dropout), batch["targets"], batch["weights"]
        metrics = {name: (weights * x).sum() for name, x in self.step_metrics(outputs, targets).items()}
        return Loss((weights * self.step_losses(outputs, targets)).sum(), weights.sum(), metrics)

    def probe_batch(self, sequences: int, given: object) -> ProbeBatch:
        """The longest validation sequences, with the loss of the last step of each."""
        if given is not None:
            raise UserError(f"The {self.name} task reads no sentences.")
        examples = [
            {name: array[row][batch["mask"][row]] for name, array in batch.items()}
            for batch in self.batches("valid")
            for row in np.flatnonzero(batch["mask"].any(1))
        ]
        lengths = np.array([len(example["mask"]) for example in examples])
        rows, steps = longest(lengths, sequences), int(lengths.max())
        batch = {name: np.stack([_padded(examples[row][name], steps) for row in rows]) for name in examples[0]}
        return ProbeBatch(batch | {"weights": (np.arange(steps) == lengths[rows, None] - 1).astype(np.float32)})


class Generated(Tagging):
    """Fresh examples at every step. Validation and test are fixed sets, whatever the seed and the batch size."""

    setting_topics = ("length", "batch_tokens")

    @property
    def steps(self) -> int:
        """T, the same in every batch."""
        return self.config.data.length

    @abc.abstractmethod
    def draw(self, rng: np.random.Generator, rows: int, training: bool) -> Batch:
        """So many examples."""

    @property
    def _rows(self) -> int:
        return int(training_rows(self.config.data, np.array(self.steps)))

    def batch(self, step: int) -> Batch:
        rng = np.random.default_rng([_STREAMS["train"], self.config.seed, step])
        return pad_rows(self.draw(rng, self._rows, training=True), self.mesh)

    def batches(self, split: str) -> list[Batch]:
        count = int(np.clip(_MOST_STEPS // self.steps, _FEWEST_EXAMPLES, _MOST_EXAMPLES))
        examples, rows = self.draw(np.random.default_rng([_STREAMS[split]]), count, training=False), self._rows
        batches = [
            {name: _padded(array[start : start + rows], rows) for name, array in examples.items()}
            for start in range(0, count, rows)
        ]
        return pad_rows(batches, self.mesh)

    def data_fingerprint(self) -> str:
        return f"{self.name}-{self.config.data.length}"


class Symbolic(Generated):
    """Sequences of symbols, of many lengths, with a class as the answer at some of their steps.

    Attributes:
        shortest: The option of that name. Lengths run from it to `data.length`. Without it, training takes every
            length that the task allows, and evaluation only `data.length`, so no short sequence flatters a score.
        least: The least length that the task allows.
    """

    metric: ClassVar = ("accuracy", "max")
    shortest: int | None
    least = 1

    @abc.abstractmethod
    def chance(self) -> float:
        """The accuracy that the best guess can expect in evaluation, if it does not see the symbols."""

    def lengths(self, training: bool) -> np.ndarray:
        """The lengths to draw from, in rising order."""
        length = self.config.data.length
        if length < self.least:
            raise UserError(f"With these options {self.name} needs data.length of at least {self.least}, not {length}.")
        if self.shortest is None:
            return np.arange(self.least if training else length, length + 1)
        if not self.least <= self.shortest <= length:
            raise UserError(
                f"data.options.shortest must be from {self.least} to data.length={length}, not {self.shortest}."
            )
        return np.arange(self.shortest, length + 1)

    def step_losses(self, outputs: Array, targets: Array) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(outputs, targets)

    def step_metrics(self, outputs: Array, targets: Array) -> dict[str, Array]:
        return {"accuracy": outputs.argmax(-1) == targets}

    def baselines(self) -> dict[str, float]:
        return {"chance_accuracy": self.chance()}


def batch_of(inputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Batch:
    """A batch in which each sequence ends with the last of its steps that counts."""
    counts_later = np.logical_or.accumulate(weights[:, ::-1] > 0, axis=1)[:, ::-1]
    return {"inputs": inputs, "targets": targets, "mask": counts_later, "weights": weights.astype(np.float32)}


def require_at_least(least: int, **options: int) -> None:
    """Refuses any of these options that is under `least`."""
    for name, value in options.items():
        if value < least:
            raise UserError(f"data.options.{name} must be at least {least}, not {value}.")


def _padded(x: np.ndarray, size: int) -> np.ndarray:
    """`x` with zeros up to that `size` of its first axis."""
    return np.pad(x, [(0, size - len(x))] + [(0, 0)] * (x.ndim - 1))
