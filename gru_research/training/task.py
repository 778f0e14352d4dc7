"""`Task`: all that the trainer, sweeps, probes and reports know about what is being learnt."""

import abc
import copy
import dataclasses
import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax
from flax import nnx
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from gru_research.cells.definition import Cell
from gru_research.core import options
from gru_research.core.arguments import checked
from gru_research.core.errors import UserError
from gru_research.core.noise import Dropout, Rate
from gru_research.core.text import PathLike
from gru_research.data.sources import file_digest
from gru_research.models.model_def import ModelDef, Params, arrays_of
from gru_research.training.config import TASKS, Config

if TYPE_CHECKING:
    from gru_research.training.directory import RunDirectory
    from gru_research.training.loading import Trained


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Loss:
    """What one batch gives.

    Attributes:
        total: The summed loss.
        count: What it is summed over, such as tokens or sequences.
        metrics: More sums, by name. The trainer divides each by `count`.
        penalty: Added to the mean loss in the objective, and never reported as the loss.
        carry: The state for the next batch, for a task that has an `initial_carry`.
    """

    total: ArrayLike
    count: ArrayLike
    metrics: Mapping[str, ArrayLike] = dataclasses.field(default_factory=dict)
    penalty: ArrayLike | None = None
    carry: Any = None


class ActiveRows(NamedTuple):
    """A stretch of training `steps` that sees only some `rows` of each vocabulary."""

    steps: range
    rows: Mapping[str, Any]


class ProbeBatch(NamedTuple):
    """What the probes run `loss` on.

    Attributes:
        batch: The batch.
        words: The pieces of its first sequence, to label a heat map with.
        with_attention: For a model that attends, the same batch with the gradient also coming through attention.
        modules: The paths of the `Recurrent` modules to probe. Empty: each one that `loss` calls.
        parts: Other parts of the model, each with a batch of its own. Their layers' names start with the key.
    """

    batch: Any
    words: Sequence[str] = ()
    with_attention: Any = None
    modules: Sequence[str] = ()
    parts: Mapping[str, "ProbeBatch"] = {}


class Task(abc.ABC):
    """A model, its batches and its loss. Subclass it, and register the subclass with `@task`.

    Only `model`, `batch`, `batches` and `loss` are needed. `__init__` may take options, and need not call ours.

    Attributes:
        name: What `data.task` calls it, and the name of its preset.
        metric: The validation metric that chooses the best parameters, and whether "min" or "max" is best.
        metric_directions: The same for other metrics that `train.select` may name.
        preset: The settings of `--config=NAME`.
        setting_topics: The topics of the settings that it reads. One of another topic is refused.
        file_names: The files that it writes into a run's directory.
        per_device: Whether `loss` is given one device's share of the rows and of the word tables, inside `shard_map`.
            The fused kernel and `mesh.vocab` need that. Otherwise it sees the whole batch, and XLA splits the work.
        config: The run's settings.
        mesh: The run's devices.
        stored: The run whose files to use, such as its vocabularies. None: make them from the data.
        hyperparameters: Inside `loss`, the settings that may differ between runs that share a program, by key.
    """

    name: ClassVar[str]
    metric: ClassVar[tuple[str, str]] = ("loss", "min")
    metric_directions: ClassVar[Mapping[str, str]] = {"loss": "min", "perplexity": "min", "accuracy": "max"}
    preset: ClassVar[Mapping[str, Any]] = {}
    setting_topics: ClassVar[Sequence[str]] = (
        *("files", "text", "table", "holdout", "buckets", "batch_tokens", "length", "embeddings", "directions"),
    )
    file_names: ClassVar[Sequence[str]] = ()
    per_device: ClassVar[bool] = False

    config: Config
    mesh: Mesh
    stored: "RunDirectory | None"
    hyperparameters: Mapping[str, Rate]
    _plain_cell: Cell

    def __init__(self) -> None:  # noqa: B027
        """Reads or makes the data. Keyword-only arguments with defaults are set by `data.options`."""

    @abc.abstractmethod
    def model(self, rngs: nnx.Rngs) -> nnx.Module:
        """A fresh model. Its `nnx.Param`s are trained; other variables are kept as `loss` leaves them."""

    @abc.abstractmethod
    def batch(self, step: int) -> Any:
        """The training batch number `step`, from 0: any tree of arrays, made from the seed and `step` alone."""

    @abc.abstractmethod
    def batches(self, split: str) -> Iterable[Any]:
        """The batches of "valid" or "test"; none if there is no such split."""

    @abc.abstractmethod
    def loss(self, model: Any, batch: Any, carry: Any, dropout: Dropout) -> Loss:
        """The loss of one batch. In evaluation `dropout` has no seed, and the model is in its `eval()` mode."""

    # What the trainer supplies.

    @functools.cached_property
    def cell(self) -> Cell:
        """The cell that `model.cell` names, with its options and the changes in `model.gates`."""
        _ = self.config.model.cell  # So that the setting counts as read.
        return self.config.model.changed_cell(self._plain_cell)

    @functools.cached_property
    def model_def(self) -> ModelDef:
        """The structure of the model."""
        return ModelDef(self.model, self.mesh)

    def with_config(self, config: Config, cell: Cell) -> "Task":
        """A copy that shares its data, for settings which differ only in the model."""
        twin = copy.copy(self)
        twin.config, twin._plain_cell = config, cell
        for derived in ("cell", "model_def"):
            vars(twin).pop(derived, None)
        return twin

    def steps_per_epoch(self) -> float:
        """The updates in one epoch. 0: the task has no epochs."""
        return self.batches_per_epoch() / self.config.train.accumulate

    # Optional hooks: training.

    def initial_carry(self, model: Any) -> Any:
        """The state that `loss` is first given, in training and in each evaluation."""
        return None

    def batches_per_epoch(self) -> int:
        """How many batches pass over the data once. 0: the task has no epochs."""
        return 0

    def partition_of(self, step: int) -> ActiveRows | None:
        """The rows of the word tables to which the ids of batch `step` refer. None: all of them."""
        return None

    def batch_of_each_shape(self, steps: range) -> list[Any]:
        """Batches whose shapes these steps are known to need, so that an accelerator can compile them at once."""
        return []

    def data_fingerprint(self) -> str:
        """Identifies the content of the data, whatever the seed. By default, that of the files which `data` names."""
        return " ".join(map(file_digest, self.config.data.files.values()))

    def takes_from(self, origin: "RunDirectory", name: str) -> bool:
        """Whether the array `name` of the run `origin`, which has the right shape, means the same here."""
        return True

    @classmethod
    def implied_settings(cls, config: Config) -> Mapping[str, Any]:
        """Defaults that follow from other settings. They yield to the user's and a preset's, and a run stores them."""
        return {}

    @classmethod  # noqa: B027
    def check_config(cls, config: Config) -> None:
        """Raises `UserError` for settings that do not go together, before any data is read."""

    # Optional hooks: results.

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        """Metrics that follow from a split's mean loss and metrics, such as perplexity."""
        return {}

    def further_scores(self, model: Any, split: str) -> dict[str, Any]:
        """Scores of a split that are no sums over batches, such as BLEU."""
        return {}

    def baselines(self) -> dict[str, float]:
        """What trivial models score, as `chance_METRIC` or `memoryless_METRIC`. They are shown beside the scores."""
        return {}

    def further_results(self, model: Any, directory: "RunDirectory") -> dict[str, Any]:
        """More entries of `results.json`, from the best model. It may also `directory.write` its `file_names`."""
        return {}

    def store_files(self, directory: "RunDirectory") -> None:  # noqa: B027
        """Writes what a new run needs in order to open without its data. That run is then `stored`."""

    # Optional hooks: trained runs.

    def predict(self, model: Any, inputs: Any) -> Iterable[Any]:
        """A prediction for each of `inputs`: the examples themselves, or the name of a file in `data.encoding`."""
        raise UserError(f"The task {self.name} defines no predict().")

    def generate(self, model: Any, prompt: str, length: int, temperature: float, seed: int) -> Iterator[str]:
        """Text that continues `prompt`, a piece at a time."""
        raise UserError(f"The task {self.name} defines no generate().")

    @classmethod
    def testing_on(cls, path: PathLike) -> dict[str, Any]:
        """The settings that make the file `path` the test set."""
        return {"data.test_file": path}

    def probe_batch(self, sequences: int, given: Any) -> ProbeBatch:
        """A batch to probe, of about so many `sequences`, or of the examples that the user has `given`."""
        if given is not None:
            raise UserError(f"The {self.name} task reads no sentences.")
        first = next(iter(self.batches("valid") or ()), None)
        return ProbeBatch(self.batch(0) if first is None else first)

    @classmethod
    def as_loaded(cls, runs: Sequence["Trained"], **choices: Any) -> Any:
        """What `load` returns for these runs, given those of its other arguments that the user chose."""
        if len(runs) > 1:
            raise UserError(f"Runs of the {cls.name} task make no ensemble. Name one run, such as {runs[0].directory}.")
        if choices:
            raise UserError(f"{runs[0].directory} was trained on the {cls.name} task, which takes no {min(choices)}.")
        return runs[0]

    @classmethod
    def selection(cls, config: Config) -> tuple[str, str]:
        """The metric that chooses the best parameters under `config`, and its direction."""
        name = config.train.select.removeprefix("valid_") or cls.metric[0]
        directions = {**Task.metric_directions, **cls.metric_directions, cls.metric[0]: cls.metric[1]}
        if name not in directions:
            raise UserError(
                f"train.select={name}: the task {cls.name} does not say whether more of it is better. Choose from "
                f'{", ".join(directions)}, or give the task metric_directions = {{"{name}": "min" or "max"}}.'
            )
        return name, directions[name]


def task[TaskType: type[Task]](cls: TaskType) -> TaskType:
    """Registers a subclass of `Task` under its `name`, or else under the name of the class."""
    if not (isinstance(cls, type) and issubclass(cls, Task)):
        raise UserError(f"@task takes a subclass of Task, not {cls!r}.")
    if inspect.isabstract(cls):
        raise UserError(f"The task {cls.__name__} must define {', '.join(sorted(cls.__abstractmethods__))}.")
    if not (isinstance(cls.metric, tuple | list) and len(cls.metric) == 2 and cls.metric[1] in ("min", "max")):
        raise UserError(f'The metric of {cls.__name__} must be (NAME, "min") or (NAME, "max"), not {cls.metric!r}.')
    options.check_arguments(cls.__init__, "task's", ("self",))
    cls.name = vars(cls).get("name", cls.__name__)
    TASKS.add(cls.name, cls)
    return cls


@checked
def find_task(name: str) -> type[Task]:
    """The class of the task of that name, to subclass. A user's task hides a built-in one."""
    return TASKS.find(name)


def make_task(kind: type[Task], config: Config, cell: Cell, mesh: Mesh, stored: "RunDirectory | None" = None) -> Task:
    """A task of that `kind`, whose `__init__` already has its config and cell at hand."""
    made = kind.__new__(kind)
    made.config, made._plain_cell, made.mesh, made.stored = config, cell, mesh, stored
    options.call(kind.__init__, {"self": made}, config.data.options)
    return made


def initial_arrays(task: Task, seed: Array | int) -> Params:
    """The arrays of a fresh model. It can be compiled."""
    key = jax.random.key(seed)
    arrays, model_def = arrays_of(task.model(nnx.Rngs(key))), task.model_def
    if bound := task.config.model.uniform_init:
        for number, name in enumerate(model_def.trained):
            x = arrays[name]
            # A table's spare rows stay zero, and its words start alike on every mesh.
            drawn = x[: model_def.tables[name].words] if name in model_def.tables else x
            uniform = jax.random.uniform(jax.random.fold_in(key, number), drawn.shape, x.dtype, -bound, bound)
            arrays[name] = x.at[: len(uniform)].set(uniform) if x.ndim else uniform
    return arrays
