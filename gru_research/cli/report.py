"""Writes report.html, which needs no other file, and report.csv into the folder of a run or a sweep.

gru-research report --workdir=runs/cells
"""

from absl import flags as absl_flags

from gru_research.cli import options
from gru_research.core.errors import UserError


def define(flags: absl_flags.FlagValues) -> None:
    """Adds this verb's flags."""
    absl_flags.DEFINE_string("workdir", None, "A run's directory, or a sweep's folder.", flag_values=flags)
    absl_flags.DEFINE_bool("attention", True, "Load the best model, to draw attention maps.", flag_values=flags)
    options.define_cells(flags)


def run(flags: absl_flags.FlagValues, arguments: list[str]) -> None:
    """Prints the page's path."""
    if not flags.workdir:
        raise UserError("report needs --workdir=DIR.")
    from gru_research.reports.page import write_report

    options.load_cells(flags)
    print(write_report(flags.workdir, flags.attention))
