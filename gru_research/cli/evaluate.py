"""Scores a trained run of any task: on its test set, on a file, or under other data settings.

gru-research evaluate --workdir=runs/parity --config.data.length=500
gru-research evaluate --workdir=runs/lm --input=other.txt --json
"""

import json
import math

from absl import flags as absl_flags

from gru_research.cli import options

accepts = options.is_override


def define(flags: absl_flags.FlagValues) -> None:
    """Adds this verb's flags."""
    options.define_run_flags(flags)
    absl_flags.DEFINE_string("input", None, "A file to score, in the form of the test set.", flag_values=flags)
    absl_flags.DEFINE_enum("split", "test", ["test", "valid"], "The set to score.", flag_values=flags)
    absl_flags.DEFINE_string("encoding", None, "Short for --config.data.encoding.", flag_values=flags)
    absl_flags.DEFINE_bool("json", False, "Print JSON.", flag_values=flags)


def run(flags: absl_flags.FlagValues, arguments: list[str]) -> None:
    """Prints the loss and the task's metrics."""
    settings = options.overrides(arguments, flags.encoding)
    scores = options.load_run(flags, "evaluate").evaluate(flags.input, settings, flags.split)
    if flags.json:
        # JSON has no NaN.
        finite = {name: x if isinstance(x, str) or math.isfinite(x) else None for name, x in scores.items()}
        print(json.dumps(finite, indent=2, ensure_ascii=False))
    else:
        print("\n".join(f"{name} {x}" if isinstance(x, str) else f"{name} {x:.6g}" for name, x in scores.items()))
