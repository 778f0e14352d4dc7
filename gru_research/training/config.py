"""The whole tree of settings."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

from gru_research.blocks.definition import find_block
from gru_research.cells.catalogue import find_cell
from gru_research.cells.parameters import check_initial_values
from gru_research.core import options
from gru_research.core.errors import UserError, unknown
from gru_research.core.mesh import MeshConfig
from gru_research.core.registry import Registry
from gru_research.core.settings import Needs, Settings, setting
from gru_research.data.config import DataConfig
from gru_research.decoding.config import DecodeConfig
from gru_research.models.config import ModelConfig
from gru_research.outputs.config import OutputConfig
from gru_research.training.optimizer import OptimizerConfig

if TYPE_CHECKING:
    from gru_research.training.task import Task

TASKS: Registry[type["Task"]] = Registry("task", "tasks")

_IN_EPOCHS = {"steps": "epochs", "valid_every": "valid_epochs"}


@dataclasses.dataclass
class TrainConfig(Settings):
    """How long to train, and how often to look. Setting a count of steps clears its counterpart in epochs."""

    steps: int = setting(
        10_000,
        "Updates in all. A larger number extends a finished run.",
        least=0,
        role="free",
        needs=Needs("train.epochs=0", lambda config: not config.train.epochs),
    )
    epochs: float = setting(0.0, "If not 0, train for this many epochs instead.", least=0, role="free")
    accumulate: int = setting(1, "Batches whose gradients make one update.", least=1)
    log_every: int = setting(100, "Steps between rows of metrics.jsonl.", least=1, role="free")
    checkpoint_every: int = setting(1000, "Steps between checkpoints.", least=1, role="free")
    valid_every: int = setting(
        1000,
        "Steps between validations. 0: only at the end.",
        least=0,
        needs=Needs("train.valid_epochs=0", lambda config: not config.train.valid_epochs),
    )
    valid_epochs: float = setting(0.0, "If not 0, epochs between validations instead.", least=0)
    select: str = setting("", "The validation metric that chooses the best parameters. Empty: the task's own.")
    patience: int = setting(
        0,
        "Stop after this many validations without a new best. 0: never.",
        least=0,
        needs=Needs("validation during training", lambda config: config.train.validates),
    )
    average_decay: float = setting(
        0.999,
        "Decay of the moving average of the parameters, which validation uses. Early on it spans a tenth of the steps "
        "so far. 0: use the last parameters.",
        least=0,
        below=1,
        role="number",
    )
    init_from: str = setting("", "A run whose best parameters and vocabularies this one starts from.")

    @property
    def validates(self) -> bool:
        """Whether there is any validation before the end."""
        return bool(self.valid_every or self.valid_epochs)

    def in_steps(self, steps_per_epoch: float) -> Self:
        """A copy in which all that was given in epochs is in steps."""
        given = {steps: getattr(self, epochs) for steps, epochs in _IN_EPOCHS.items() if getattr(self, epochs)}
        if given and not steps_per_epoch:
            steps = next(iter(given))
            raise UserError(f"This task has no epochs. Set train.{steps} instead of train.{_IN_EPOCHS[steps]}.")
        return self.override({steps: max(round(epochs * steps_per_epoch), 1) for steps, epochs in given.items()})

    def _assign(self, name: str, value: Any, key: str) -> None:
        super()._assign(name, value, key)
        # So that a quick trial with a few steps works on a recipe in epochs too.
        if name in _IN_EPOCHS:
            vars(self)[_IN_EPOCHS[name]] = 0.0


@dataclasses.dataclass
class Config(Settings):
    """Everything that defines a run."""

    seed: int = setting(0, "Sets the initial parameters, batches and dropout.", least=0, below=2**31, role="number")
    data: DataConfig = setting(DataConfig(), "The task and its data.")
    model: ModelConfig = setting(ModelConfig(), "The network.")
    output: OutputConfig = setting(OutputConfig(), "The output layer.", topic="words")
    optimizer: OptimizerConfig = setting(OptimizerConfig(), "The optimiser.")
    train: TrainConfig = setting(TrainConfig(), "The training loop.")
    decode: DecodeConfig = setting(DecodeConfig(), "Search.", topic="translation")
    mesh: MeshConfig = setting(MeshConfig(), "Devices.")

    @property
    def topics(self) -> Sequence[str]:
        """The topics of the settings that the task reads."""
        return TASKS.find(self.data.task).setting_topics

    def check(self) -> Self:
        """Refuses settings that are each allowed but do not go together, and returns a copy with typed options."""
        # Entries put straight into a table, as in `gates.bias["z"] = ...`, have not been checked yet.
        checked = self.override({key: value for key, value in self.flat().items() if isinstance(value, dict)})
        task = TASKS.find(self.data.task)
        checked = checked.override({table: self.typed_options(table, x) for table, x in self.option_owners.items()})
        if implied := task.implied_settings(checked):
            checked = checked.with_defaults(implied)
        checked.optimizer.check()
        check_initial_values(checked.model.changed_cell())
        task.selection(checked)
        task.check_config(checked)
        return checked

    @property
    def option_owners(self) -> dict[str, Sequence[Callable[..., Any]]]:
        """For each table of options, the functions that take them."""
        return {
            "data.options": [TASKS.find(self.data.task).__init__],
            "model.cell_options": [find_cell(self.model.cell).function],
            "model.block_options": [find_block(self.model.block).function],
            "optimizer.options": self.optimizer.functions,
        }

    def typed_options(self, table: str, functions: Sequence[Callable[..., Any]]) -> dict[str, Any]:
        """The options in one `table` of the config, as the `functions` that take them would have them."""
        owners = {name: function for function in functions for name in options.defaults(function)}
        typed = {}
        for name, value in self.value_of(table).items():
            if name in owners:
                typed[name] = options.typed(owners[name], name, value, f"{table}.{name}")
            # An option in a preset goes when its function is replaced.
            elif f"{table}.{name}" in self.given():
                raise unknown("option", f"{table}.{name}", (f"{table}.{known}" for known in owners))
        return typed
