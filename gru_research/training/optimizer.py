"""`@optimizer` and `@schedule`, and the settings that put them together."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, overload

import jax
import jax.numpy as jnp
import optax

from gru_research.core import options
from gru_research.core.errors import UserError
from gru_research.core.noise import Rate
from gru_research.core.registry import Registry
from gru_research.core.settings import Needs, Settings, setting

OPTIMIZERS: Registry[Callable[..., Any]] = Registry("optimiser", "training.optimizers")
SCHEDULES: Registry[Callable[..., Any]] = Registry("schedule", "training.optimizers")

_DEFAULT_RATE = 2e-3


@overload
def optimizer[Function: Callable[..., Any]](function: Function, /) -> Function: ...
@overload
def optimizer[Function: Callable[..., Any]](*, default_rate: float) -> Callable[[Function], Function]: ...
def optimizer(function: Any = None, /, *, default_rate: float = _DEFAULT_RATE) -> Any:
    """Registers a function that returns an optax transformation, so that `optimizer.name` can name it.

    >>> @optimizer
    ... def lion(learning_rate, weight_decay, *, b1=0.9):
    ...     return optax.lion(learning_rate, b1=b1, weight_decay=weight_decay)

    It is given `learning_rate`, an optax schedule, and those of the settings `weight_decay`, `momentum` and `beta2`
    that it names. `weight_decay` is a traced number unless it is 0. Keyword-only arguments are its options.

    Args:
        function: That function, when the decorator is used without parentheses.
        default_rate: The peak rate when `optimizer.learning_rate` is 0.
    """
    if function is None:
        return functools.partial(optimizer, default_rate=default_rate)
    options.check_arguments(function, "optimiser", ("learning_rate", "weight_decay", "momentum", "beta2"))
    if "learning_rate" not in options.asks_for(function):
        raise UserError(f"The optimiser {function.__name__} must take learning_rate, an optax schedule.")
    function.default_rate = default_rate
    return OPTIMIZERS.add(function.__name__, function)


def schedule[Function: Callable[..., Any]](function: Function) -> Function:
    """Registers a function that returns an optax schedule, so that `optimizer.schedule` can name it.

    >>> @schedule
    ... def halving(*, every=1000):
    ...     return lambda count: 0.5 ** (count // every)

    The schedule counts from 0, and scales the peak rate. The function is given those of `warmup_steps`, `decay_steps`,
    `floor` and `steps_per_epoch` that it names. Keyword-only arguments are its options.
    """
    options.check_arguments(function, "schedule", ("warmup_steps", "decay_steps", "floor", "steps_per_epoch"))
    return SCHEDULES.add(function.__name__, function)  # type: ignore[return-value]


def _taken(name: str) -> Needs:
    return Needs(f"an optimiser or schedule that takes {name}", lambda config: config.optimizer.takes(name))


_IN_STEPS = Needs(
    "a schedule that takes decay_steps, and no decay_epochs",
    lambda config: config.optimizer.takes("decay_steps") and not config.optimizer.options.get("decay_epochs"),
)
_VALIDATION = Needs("validation during training", lambda config: config.train.validates)
_PLATEAU = Needs(
    "optimizer.plateau_factor below 1", lambda config: config.optimizer.plateau_factor < 1 and config.train.validates
)


@dataclasses.dataclass
class OptimizerConfig(Settings):
    """The schedule does not depend on `train.steps`, so an extended run equals one that was longer from the start."""

    name: str = setting("adam", "The update rule: a built-in optimiser, or one from --cells.")
    options: dict[str, Any] = setting({}, "An option of the optimiser or of the schedule.")
    learning_rate: float = setting(0.0, "The peak learning rate. 0: the optimiser's default.", least=0, role="number")
    clip_norm: float = setting(1.0, "Clip the gradient's global norm to this. 0: never.", least=0, role="number")
    weight_decay: float = setting(0.0, "Decoupled weight decay on matrices.", least=0, role="number")
    momentum: float = setting(0.9, "Adam's first beta, or the momentum.", least=0, below=1, needs=_taken("momentum"))
    beta2: float = setting(0.99, "Adam's second beta.", least=0, below=1, needs=_taken("beta2"))
    warmup_steps: int = setting(100, "Steps over which the rate rises linearly, under any schedule.", least=0)
    schedule: str = setting("constant", "What scales the rate: a built-in schedule, or one from --cells.")
    decay_steps: int = setting(
        10_000, "The step at which cosine ends, or the period of stepwise.", least=1, needs=_IN_STEPS
    )
    floor: float = setting(0.05, "The last rate, as a share of the peak.", least=0, most=1, needs=_taken("floor"))
    plateau_factor: float = setting(
        1.0, "Multiplies the rate when validation stops improving.", least=0, most=1, role="number", needs=_VALIDATION
    )
    plateau_patience: int = setting(1, "Validations without a new best before each such cut.", least=1, needs=_PLATEAU)

    @property
    def functions(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """The optimiser and the schedule."""
        return OPTIMIZERS.find(self.name), SCHEDULES.find(self.schedule)

    def takes(self, name: str) -> bool:
        """Whether the optimiser or the schedule asks for the setting `name`."""
        return any(name in options.asks_for(function) for function in self.functions)

    def check(self) -> None:
        """Refuses a weight decay that would be lost, and an option that could belong to either function."""
        if self.weight_decay and not self.takes("weight_decay"):
            raise UserError(f"The optimiser {self.name} takes no weight_decay. Set optimizer.weight_decay=0.")
        first, second = map(options.defaults, self.functions)
        if shared := sorted(first.keys() & second.keys() & self.options.keys()):
            raise UserError(f"Both {self.name} and {self.schedule} have the option {shared[0]}. Rename one of them.")

    @property
    def default_rate(self) -> float:
        """The peak rate when `learning_rate` is 0."""
        return self.functions[0].default_rate  # type: ignore[attr-defined]

    def scaling(self, steps_per_epoch: float) -> optax.Schedule:
        """The schedule alone."""
        supplied = {name: getattr(self, name) for name in ("warmup_steps", "decay_steps", "floor") if self.takes(name)}
        scaling = options.call(self.functions[1], supplied | {"steps_per_epoch": steps_per_epoch}, self.options)
        if not callable(scaling):
            raise UserError(f"The schedule {self.schedule} must return a function of the step, not {scaling!r}.")
        return scaling

    def rate(self, peak: Rate, steps_per_epoch: float) -> optax.Schedule:
        """The learning rate of the update that follows `count` others."""
        scaling, warmup = self.scaling(steps_per_epoch), max(self.warmup_steps, 1)
        return lambda count: peak * jnp.minimum((count + 1) / warmup, 1) * scaling(count)

    def rule(self, rate: optax.Schedule, weight_decay: Rate) -> optax.GradientTransformationExtraArgs:
        """The optimiser, at this rate and weight decay."""
        supplied: Mapping[str, Any] = {name: getattr(self, name) for name in ("momentum", "beta2") if self.takes(name)}
        try:
            rule = options.call(
                self.functions[0], {**supplied, "learning_rate": rate, "weight_decay": weight_decay}, self.options
            )
        except jax.errors.ConcretizationTypeError as error:
            raise UserError(
                f"The optimiser {self.name} tests its weight_decay, which is traced so that runs can share a program. "
                "Use it in arithmetic only."
            ) from error
        if not (hasattr(rule, "init") and hasattr(rule, "update")):
            raise UserError(
                f"The optimiser {self.name} must return an optax transformation, not {type(rule).__name__}."
            )
        return optax.with_extra_args_support(rule)
