"""Prints a label or values for each line or row of the input, with a trained run of any task that can predict.

gru-research predict --workdir=runs/topics --input=questions.txt
"""

from typing import Any

from absl import flags as absl_flags

from gru_research.cli import options
from gru_research.core.output import text_output
from gru_research.core.text import STDIO


def define(flags: absl_flags.FlagValues) -> None:
    """Adds this verb's flags."""
    options.define_run_flags(flags)
    absl_flags.DEFINE_string("input", STDIO, "The examples: lines of text, a table or an .npz.", flag_values=flags)
    absl_flags.DEFINE_string("output", STDIO, "Where the predictions go.", flag_values=flags)
    absl_flags.DEFINE_string("encoding", "utf-8", "The encoding of the input.", flag_values=flags)


def run(flags: absl_flags.FlagValues, arguments: list[str]) -> None:
    """Writes one line for each example, with tabs between its values."""
    with text_output(flags.output, filter(None, (flags.input, flags.cells))) as output:
        for prediction in options.load_run(flags, "predict").predict(flags.input, flags.encoding):
            print(_line(prediction), file=output)


def _line(prediction: Any) -> str:
    import numpy as np

    return prediction if isinstance(prediction, str) else "\t".join(map(str, np.ravel(prediction)))
