"""Flags that several verbs share."""

from typing import Any

from absl import flags as absl_flags

from gru_research.cli.repeats import one_value_each
from gru_research.core.errors import UserError

_PREFIX = "--config."


def define_cells(flags: absl_flags.FlagValues) -> None:
    """Adds `--cells`."""
    absl_flags.DEFINE_string(
        "cells",
        None,
        "A Python file that defines your cells, blocks, tasks, optimisers or schedules.",
        flag_values=flags,
    )


def load_named_cells(flags: absl_flags.FlagValues) -> None:
    """Runs the file that `--cells` names, if any."""
    if flags.cells:
        from gru_research.cells import catalogue

        catalogue.load_cells(flags.cells)


def define_run_flags(flags: absl_flags.FlagValues) -> None:
    """Adds the flags that name a trained run."""
    absl_flags.DEFINE_string("workdir", None, "The run's directory.", flag_values=flags)
    absl_flags.DEFINE_enum("parameters", "best", ["best", "last", "averaged"], "Which to use.", flag_values=flags)
    define_cells(flags)


def load_run(flags: absl_flags.FlagValues, verb: str) -> Any:
    """The run that those flags name."""
    if not flags.workdir:
        raise UserError(f"{verb} needs --workdir=DIR.")
    from gru_research.training.loading import load

    return load(flags.workdir, cells=flags.cells, parameters=flags.parameters)


def is_override(argument: str) -> bool:
    """Whether an argument is `--config.KEY=VALUE`."""
    if argument.startswith(_PREFIX) and "=" not in argument:
        raise UserError(f"Write {argument}=VALUE, with an equals sign and no spaces.")
    return argument.startswith(_PREFIX)


def overrides(arguments: list[str], encoding: str | None = None) -> dict[str, str]:
    """`{KEY: VALUE}` for each `--config.KEY=VALUE`, and for `--encoding`, which is short for one."""
    parts = (argument.removeprefix(_PREFIX).partition("=") for argument in arguments if is_override(argument))
    pairs = [(key, value) for key, _, value in parts] + ([("data.encoding", encoding)] if encoding else [])
    one_value_each(pairs)
    return dict(pairs)
