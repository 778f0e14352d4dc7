"""Measures gradient flow, Jacobians and gates in a run's recurrent layers: for translation, the encoder's.

    gru-research probe --workdir=runs/a --clamp=update=1

Plots go to DIR/probe, where `report` finds them.
"""

import json
import logging
import os
from typing import Any

from absl import flags as absl_flags

from gru_research.cli import options, repeats
from gru_research.core.errors import UserError
from gru_research.core.text import read_parallel

_log = logging.getLogger(__name__)


def define(flags: absl_flags.FlagValues) -> None:
    """Adds this verb's flags."""
    to: dict[str, Any] = {"flag_values": flags}
    absl_flags.DEFINE_string("workdir", None, "The run's directory.", **to)
    absl_flags.DEFINE_string("parameters", "best", "Which to probe: best, last, averaged or initial.", **to)
    absl_flags.DEFINE_multi_string("clamp", [], "TAP=VALUE: hold a tap at a constant.", **to)
    absl_flags.DEFINE_multi_string("stop_gradient", [], "TAP: stop the gradient there.", **to)
    absl_flags.DEFINE_string("source", None, "Sentences to probe, instead of the validation set.", **to)
    absl_flags.DEFINE_string("target", None, "Their translations, line by line.", **to)
    absl_flags.DEFINE_string("encoding", "utf-8", "The encoding of those two files.", **to)
    absl_flags.DEFINE_integer("sequences", None, "Use this many of the longest (default 16).", lower_bound=1, **to)
    absl_flags.DEFINE_integer("length", None, "A data.length other than that of training.", lower_bound=2, **to)
    absl_flags.DEFINE_list("jacobian_steps", None, "Take singular values over these steps (default 1,10,50).", **to)
    absl_flags.DEFINE_integer("exponents", None, "Lyapunov exponents to find (default 16).", lower_bound=0, **to)
    absl_flags.DEFINE_enum("plots", "png", ["png", "pdf", "svg", "none"], "The plots' format.", **to)
    absl_flags.DEFINE_string("plot_dir", None, "Where plots go, instead of DIR/probe.", **to)
    absl_flags.DEFINE_bool("json", False, "Print every figure as JSON.", **to)
    options.define_cells(flags)


def _items(values: list[str]) -> list[str]:
    return [item.strip() for value in values for item in value.split(",")]


def _clamps(items: list[str]) -> dict[str, float]:
    try:
        clamps = [(tap, float(value)) for tap, _, value in (item.partition("=") for item in items)]
    except ValueError:
        raise UserError(f"Write --clamp=TAP=NUMBER, as in --clamp=update=1, not {','.join(items)!r}.") from None
    repeats.one_value_each((f"--clamp={tap}", value) for tap, value in clamps)
    return dict(clamps)


def _choices(flags: absl_flags.FlagValues) -> dict[str, Any]:
    """The arguments of `probe` that the flags set."""
    if bool(flags.source) != bool(flags.target):
        raise UserError("--source and --target go together: the gradient is that of a translation's loss.")
    chosen = {name: flags[name].value for name in ("cells", "parameters", "sequences", "length", "exponents")}
    chosen |= {"clamp": _clamps(_items(flags.clamp)), "stop_gradient": _items(flags.stop_gradient)}
    if flags.jacobian_steps is not None:
        if not all(k.isdecimal() for k in flags.jacobian_steps):
            raise UserError(f"--jacobian_steps takes whole numbers, not {','.join(flags.jacobian_steps)!r}.")
        chosen["jacobian_steps"] = list(map(int, flags.jacobian_steps))
    if flags.source:
        chosen["pairs"] = list(zip(*read_parallel([flags.source, flags.target], flags.encoding), strict=True))
    return {name: value for name, value in chosen.items() if value is not None}


def run(flags: absl_flags.FlagValues, arguments: list[str]) -> None:
    """Prints the findings, then writes their plots."""
    if not flags.workdir:
        raise UserError("probe needs --workdir=DIR.")
    choices = _choices(flags)
    from gru_research.probes.output import save_plots, summary
    from gru_research.probes.runs import probe

    findings = probe(flags.workdir, **choices)
    print(json.dumps(findings.to_json(), allow_nan=False) if flags.json else summary(findings), flush=True)
    if flags.plots == "none":
        return
    folder = flags.plot_dir or os.path.join(flags.workdir, "probe")
    try:
        _log.info(f"Wrote {', '.join(save_plots(findings, folder, flags.plots))} in {folder}.")
    except OSError as error:
        if flags.plot_dir:
            raise
        # The run may be someone else's, and the figures above are the result.
        _log.warning(f"No plots were written: {error}. Choose another folder with --plot_dir.")
