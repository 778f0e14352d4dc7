"""Compares the runs in a sweep's folder, or shows one run, with all that `probe` has found.

    gru-research report --workdir=runs/cells

It writes report.html, which needs no other file, report.csv, report.tex, and report.NAME.pdf for each figure.
"""

from absl import flags as absl_flags

from gru_research.cli import options
from gru_research.core.errors import UserError


def define(flags: absl_flags.FlagValues) -> None:
    """Adds this verb's flags."""
    absl_flags.DEFINE_string("workdir", None, "A run's directory, or a sweep's folder.", flag_values=flags)
    absl_flags.DEFINE_bool("attention", True, "Load the best model, to draw attention maps.", flag_values=flags)
    absl_flags.DEFINE_enum("figures", "pdf", ["pdf", "png", "svg", "none"], "The figures' format.", flag_values=flags)
    absl_flags.DEFINE_list("by", None, "Settings whose values get a table and a panel each.", flag_values=flags)
    options.define_cells(flags)


def run(flags: absl_flags.FlagValues, arguments: list[str]) -> None:
    """Prints the page's path."""
    if not flags.workdir:
        raise UserError("report needs --workdir=DIR.")
    from gru_research.reports.files import write_report

    options.load_named_cells(flags)
    print(write_report(flags.workdir, flags.attention, figures=flags.figures, by=flags.by))
