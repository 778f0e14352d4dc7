"""Trains a model. The same command resumes it, and a larger --config.train.steps extends it.

    gru-research train --workdir=runs/a --config=multi30k --config.model.cell=lstm

--config.KEY=VALUE changes any setting; --show_config lists them all.
"""

from typing import Any

from absl import flags as absl_flags

from gru_research.cli import options, placement
from gru_research.core.errors import UserError
from gru_research.core.text import metric_title

accepts = placement.accepts
_LEVELS = ("memoryless_", "chance_")


def define(flags: absl_flags.FlagValues) -> None:
    """Adds this verb's flags."""
    absl_flags.DEFINE_string("workdir", None, "The run's directory.", flag_values=flags)
    absl_flags.DEFINE_string("config", "default", "A preset, or a .py file with get_config().", flag_values=flags)
    absl_flags.DEFINE_string("encoding", None, "Short for --config.data.encoding.", flag_values=flags)
    absl_flags.DEFINE_bool("show_config", False, "Print every setting, and do not train.", flag_values=flags)
    absl_flags.DEFINE_bool("probe", False, "Save the gradient by lag with each row of metrics.", flag_values=flags)
    options.define_cells(flags)
    placement.define(flags)


def run(flags: absl_flags.FlagValues, arguments: list[str]) -> None:
    """Trains, then prints samples and scores."""
    if not flags.workdir and not flags.show_config:
        raise UserError("train needs --workdir=DIR.")
    sbatch = placement.sbatch_options(flags, arguments)
    placement.join(flags)
    from gru_research.training.presets import find_config

    options.load_named_cells(flags)
    config = find_config(flags.config).override(options.overrides(arguments, flags.encoding)).check()
    if flags.show_config:
        for leaf in config.leaves():
            print(f"{leaf.key}={leaf.value}\n    {leaf.field.metadata['doc']}")
        return
    if flags.slurm:
        from gru_research.launchers.slurm import submit_run

        files = [file for file in (flags.cells, flags.config) if file and (file == flags.cells or file.endswith(".py"))]
        print(submit_run(config, flags.workdir, sbatch, flags.slurm_logs, files, flags.probe))
        return
    from gru_research.probes.history import record_gradients
    from gru_research.training.trainer import train

    _show(train(config, flags.workdir, record_gradients if flags.probe else None))


def _number(x: float) -> str:
    return f"{x:.4g}" if 0 < abs(x) < 10 else f"{x:.2f}"


def _show(results: dict[str, Any]) -> None:
    for sample in results.get("samples", ()):
        print("".join(f"{name + ':':13}{text}\n" for name, text in sample.items()))
    # What a task says in order to put its scores in context, such as the loss of a model without memory.
    levels = [f"{name.replace('_', ' ')}: {x:.4g}" for name, x in results.items() if name.startswith(_LEVELS)]
    notes = [f"({note})" for note in (*levels, results.get("note")) if note]
    for split in ("valid", "test"):
        scores = {name.partition("_")[2]: x for name, x in results.items() if name.startswith(f"{split}_")}
        numbers = [f"{metric_title(name)} {_number(x)}" for name, x in scores.items() if not isinstance(x, str)]
        if numbers:
            print(split, "  ".join([*numbers[::-1], *notes, *(x for x in scores.values() if isinstance(x, str))]))
    speed = results["target_tokens_per_second"] or 0
    print(f"{results['steps']:,} steps at {speed:,.0f} targets/s on {results['device']}; backend: {results['backend']}")
