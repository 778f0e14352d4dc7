"""`classify` and `regress`: labels or numbers for the sequences in a user's files."""

import abc
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array, lax

from gru_research.core.errors import UserError
from gru_research.core.mesh import pad_rows
from gru_research.core.noise import Dropout
from gru_research.data.batches import Batch
from gru_research.data.buckets import Schedule, Slot, evaluation_slots, longest
from gru_research.data.codes import UNSEEN, Scale, hide_rare
from gru_research.data.dataset import INPUT_FILES, TARGET_FILES, Dataset
from gru_research.data.examples import Examples
from gru_research.data.npz import TargetKind
from gru_research.data.vocabulary import Vocabulary
from gru_research.models.model_def import ModelDef, Params, arrays_of
from gru_research.models.predictor import Pooling, Predictor
from gru_research.training.config import Config
from gru_research.training.directory import RunDirectory
from gru_research.training.objective import evaluation_dropout
from gru_research.training.task import Loss, ProbeBatch, Task, task

# Validation decides when the rate falls and when training ends, so that one recipe suits few examples and many.
_PRESET = {
    "data.max_length": 1000,
    "data.batch_size": 32,
    "model.hidden_size": 128,
    "optimizer.learning_rate": 3e-3,
    "optimizer.plateau_factor": 0.5,
    "optimizer.plateau_patience": 3,
    "train.steps": 10_000,
    "train.valid_every": 100,
    "train.patience": 10,
}


class _Supervised(Task):
    """What the two tasks share: all but the loss, and the way from outputs to predictions.

    Args:
        targets: Whether there is one for each `sequence` or each `step`. `auto`: each sequence, unless in doubt.
        pooling: What the readout sees of a sequence: its `last` state, their `mean`, their `max`, or all three.
        unknown: How strongly training hides rare pieces of text, as in `hide_rare`.
    """

    setting_topics = ("files", "text", "table", "holdout", "buckets", "batch_tokens", "embeddings", "directions")
    file_names = (*INPUT_FILES.values(), *TARGET_FILES.values())
    per_device = True
    labelled: ClassVar[bool]

    def __init__(self, *, targets: TargetKind = "auto", pooling: Pooling = "concat", unknown: float = 1.0) -> None:
        self.per_step, self.pooling, self.unknown = targets == "step", pooling, unknown
        stored, origin = self.stored and self.stored.path, self.config.train.init_from
        fine_tunes = bool(origin) and RunDirectory(origin).path == stored
        self.data = Dataset(self.config.data, self.labelled, targets, stored, fine_tunes)

    @classmethod
    def implied_settings(cls, config: Config) -> Mapping[str, Any]:
        implied: dict[str, Any] = {}
        if config.data.options.get("targets") == "step":
            # A backward pass would show each step its future, which in a series is often the very target.
            implied["model.bidirectional"] = False
        return implied

    @classmethod
    def check_config(cls, config: Config) -> None:
        if config.data.options.get("targets") == "step" and config.data.options.get("pooling", "concat") != "concat":
            raise UserError("With data.options.targets=step nothing is pooled. Leave data.options.pooling out.")
        if (unknown := config.data.options.get("unknown", 0)) < 0:
            raise UserError(f"data.options.unknown must be at least 0, not {unknown}.")

    # The data.

    @functools.cached_property
    def _train(self) -> Examples:
        examples = self.data.encoded("train")
        assert examples is not None
        # A mistake in another set should show before training, and not after it.
        for split in ("valid", "test"):
            self.data.encoded(split)
        return examples

    @functools.cached_property
    def _schedule(self) -> Schedule:
        lengths = self._train.lengths
        return Schedule(lengths, np.zeros_like(lengths), self.config.data, self.config.seed)

    def _evaluation_slots(self, examples: Examples) -> list[Slot]:
        return evaluation_slots(examples.lengths, np.zeros_like(examples.lengths), self.config.data.batch_size)

    def _batch(self, examples: Examples, slot: Slot) -> Batch:
        (rows, steps, _), indices = slot
        return pad_rows(examples.batch(indices, rows, steps, self.per_step), self.mesh)

    def batch(self, step: int) -> Batch:
        batch, code = self._batch(self._train, self._schedule.at(step)), self.data.input_code
        if isinstance(code, Vocabulary):
            rng = np.random.default_rng([self.config.seed, step, 1])
            batch["inputs"] = hide_rare(batch["inputs"], code, self.unknown, rng)
        return batch

    def batches(self, split: str) -> list[Batch]:
        examples = self.data.encoded(split)
        return [self._batch(examples, slot) for slot in self._evaluation_slots(examples)] if examples else []

    def batches_per_epoch(self) -> int:
        return self._schedule.steps_per_epoch

    def data_fingerprint(self) -> str:
        return self.data.fingerprint()

    def store_files(self, directory: RunDirectory) -> None:
        for name, content in self.data.files():
            directory.write(name, content)

    # The model.

    def model(self, rngs: nnx.Rngs) -> Predictor:
        code, targets = self.data.input_code, self.data.target_code
        inputs = code.shape[0] if isinstance(code, Scale) else len(code)
        outputs = len(targets) if self.labelled else math.prod(targets.shape)
        embeds, pooling = not isinstance(code, Scale), None if self.per_step else self.pooling
        return Predictor(self.config.model, self.cell, inputs, outputs, embeds=embeds, pooling=pooling, rngs=rngs)

    def takes_from(self, origin: RunDirectory, name: str) -> bool:
        """The embeddings and the readout mean something only under the code that they were trained with."""
        inputs, targets = self.data.files()
        if not name.startswith(("embedding", "output/")):
            return True
        file, content = inputs if name == "embedding" else targets
        return (origin.path / file).exists() and (origin.path / file).read_bytes() == content.encode()

    # Trained runs.

    @abc.abstractmethod
    def _decode(self, outputs: np.ndarray) -> Any:
        """The predictions for `[T, O]` outputs, as the user would write them."""

    def predict(self, model: Predictor, inputs: Any) -> list[Any]:
        given = self.data.to_predict(inputs, self.config.data.encoding)
        # A blank line stays blank.
        predictions: list[Any] = [""] * len(given)
        filled = np.flatnonzero(given.lengths)
        if not len(filled):
            return predictions
        examples, arrays = self.data.encode(given.take(filled), "the input"), arrays_of(model)
        noise = evaluation_dropout(self.config.model.dropout.kind, self.config.model.dropout.horizontal)
        for slot in self._evaluation_slots(examples):
            outputs = np.asarray(_outputs(self.model_def, noise, arrays, self._batch(examples, slot)))
            for index, row in zip(slot[1], outputs, strict=False):
                decoded = self._decode(row[: examples.lengths[index]])
                predictions[filled[index]] = decoded if self.per_step else decoded[0]
        return predictions

    def probe_batch(self, sequences: int, given: Sequence[tuple[str, str]] | None) -> ProbeBatch:
        """The longest validation sequences, or the next best, with the loss of the last target of each."""
        if given is None:
            examples = self.data.encoded("valid") or self.data.encoded("test") or self._train
        else:
            examples = self.data.encode(self.data.from_pairs(given), "the input")
        rows = longest(examples.lengths, sequences)
        lengths = examples.lengths[rows]
        batch = examples.batch(rows, len(rows), lengths.max(), self.per_step)
        if self.per_step:
            batch["weights"] = (np.arange(lengths.max()) == lengths[:, None] - 1).astype(np.float32)
        code = self.data.input_code
        words = [code.tokens[i] for i in examples.inputs[rows[0]]] if isinstance(code, Vocabulary) else []
        return ProbeBatch(batch, words)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _outputs(model_def: ModelDef, dropout: Dropout, arrays: Params, batch: Batch) -> Array:
    return model_def.bind(arrays)(batch["inputs"], batch["mask"], dropout)


@task
class ClassifyTask(_Supervised):
    """Give a label to each text or sequence, or to each step."""

    name, labelled = "classify", True
    metric = ("accuracy", "max")
    preset: ClassVar = {**_PRESET, "model.dropout.embedding": 0.5, "model.dropout.output": 0.3}

    def loss(self, model: Predictor, batch: Any, carry: None, dropout: Dropout) -> Loss:
        logits, labels, weights = model(batch["inputs"], batch["mask"], dropout), batch["targets"], batch["weights"]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))
        # A label that training never saw has no probability. It costs what a uniform guess does.
        losses = jnp.where(labels == UNSEEN, math.log(logits.shape[-1]), losses)
        right = logits.argmax(-1) == labels
        return Loss((weights * losses).sum(), weights.sum(), {"accuracy": (weights * right).sum()})

    def _decode(self, outputs: np.ndarray) -> list[Any]:
        return [self.data.target_code.names[number] for number in outputs.argmax(-1)]


@task
class RegressTask(_Supervised):
    """Give numbers for each text or sequence, or for each step."""

    name, labelled = "regress", False
    metric_directions: ClassVar = {"rmse": "min"}
    preset: ClassVar = {**_PRESET, "model.hidden_size": 64, "model.dropout.embedding": 0.3}

    def loss(self, model: Predictor, batch: Any, carry: None, dropout: Dropout) -> Loss:
        outputs, weights = model(batch["inputs"], batch["mask"], dropout), batch["weights"]
        errors = optax.squared_error(outputs, batch["targets"].reshape(outputs.shape))
        by_column = (weights[..., None] * errors).sum((0, 1))
        standardised = by_column.sum()
        in_own_units = by_column @ np.float32(self.data.target_code.deviation.ravel() ** 2)
        # The value is in the user's units and the gradient in standard ones, so that one rate suits every scale.
        total = lax.stop_gradient(in_own_units) + (standardised - lax.stop_gradient(standardised))
        return Loss(total, weights.sum() * len(by_column))

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        return {"rmse": math.sqrt(means["loss"])}

    def _decode(self, outputs: np.ndarray) -> np.ndarray:
        scale = self.data.target_code
        return scale.decode(outputs.reshape(len(outputs), *scale.shape))
