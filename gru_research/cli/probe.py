"""Measures gradient flow, Jacobians and gates in the recurrent layers of a run, or of each run in a sweep.

    gru-research probe --workdir=runs/a --clamp=update=1

Findings and plots go to each run's folder probe/, where `report` finds them. In a sweep, what is up to date is skipped.
"""

import json
import logging
import os
import sys
from typing import Any

from absl import flags as absl_flags

from gru_research.cli import options, repeats
from gru_research.core.errors import UserError
from gru_research.formats.lines import line_up, read_text


def define(flags: absl_flags.FlagValues) -> None:
    """Adds this verb's flags."""
    to: dict[str, Any] = {"flag_values": flags}
    absl_flags.DEFINE_string("workdir", None, "A run's directory, or a sweep's folder.", **to)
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
    chosen = {name: flags[name].value for name in ("parameters", "sequences", "length", "exponents")}
    chosen |= {"clamp": _clamps(_items(flags.clamp)), "stop_gradient": _items(flags.stop_gradient)}
    if flags.jacobian_steps is not None:
        if not all(k.isdecimal() for k in flags.jacobian_steps):
            raise UserError(f"--jacobian_steps takes whole numbers, not {','.join(flags.jacobian_steps)!r}.")
        chosen["jacobian_steps"] = list(map(int, flags.jacobian_steps))
    if flags.source:
        sides = read_text(flags.source, "source", flags.encoding), read_text(flags.target, "target", flags.encoding)
        chosen["pairs"] = list(zip(*(text.lines for text in line_up(sides)), strict=True))
    return {name: value for name, value in chosen.items() if value is not None}


def run(flags: absl_flags.FlagValues, arguments: list[str]) -> int:
    """Prints the findings of a run, or a line for each run of a sweep."""
    if not flags.workdir:
        raise UserError("probe needs --workdir=DIR.")
    choices = _choices(flags)
    from gru_research.probes.options import ProbeOptions
    from gru_research.probes.sweep import find, probe_sweep, store
    from gru_research.training.directory import RunDirectory

    options.load_named_cells(flags)
    directory = RunDirectory(flags.workdir)
    if not directory.exists():
        runs = probe_sweep(flags.workdir, plots=flags.plots, plot_dir=flags.plot_dir, **choices)
        return _show_sweep(runs, flags.json)
    from gru_research.probes.output import summary

    findings, source = find(directory, ProbeOptions.of(choices))
    print(json.dumps(findings.to_json(), allow_nan=False) if flags.json else summary(findings), flush=True)
    logging.getLogger(__name__).log(*store(flags.workdir, findings, source, flags.plots, flags.plot_dir))
    return 0


def _show_sweep(runs: list[Any], as_json: bool) -> int:
    """The status is 1 if a run failed, or if none has findings."""
    from gru_research.probes.measures import measures

    if as_json:
        found = [{"workdir": each.workdir} | each.findings for each in runs if each.findings]
        others = [{"workdir": x.workdir, "status": x.status, "error": x.error} for x in runs if not x.findings]
        print(json.dumps({"runs": found, "not_probed": others}, allow_nan=False))
    for each in runs:
        numbers = " ".join(f"{name}={x:.4g}" for name, x in measures(each.findings).items()) if each.findings else ""
        line = f"{each.status}\t{os.path.basename(each.workdir)}\t{numbers or ' '.join((each.error or '').split())}"
        if not as_json or each.error:
            print(line, file=sys.stderr if as_json else sys.stdout)
    return int(any(each.status == "failed" for each in runs) or not any(each.findings for each in runs))
