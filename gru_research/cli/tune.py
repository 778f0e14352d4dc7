"""Checks each kernel against float32 on this GPU, and times it against the scan. `auto` then takes the winners.

    gru-research tune --config=my_config.py --cells=my_cells.py    the layers of that config
    gru-research tune --cells=my_cells.py                          those cells, at the standard sizes
    gru-research tune                                              gru, lstm and the gru decoders, likewise

The results are kept in the cache. The same command goes on where it stopped.
"""

import functools
import sys
from typing import TYPE_CHECKING, Any

from absl import flags as absl_flags

from gru_research.cli import options
from gru_research.core.errors import UserError

if TYPE_CHECKING:
    from gru_research.recurrence.kernels.table import Entry
    from gru_research.tuning.layers import Request

accepts = options.is_override


def define(flags: absl_flags.FlagValues) -> None:
    """Adds this verb's flags."""
    into: dict[str, Any] = {"flag_values": flags}
    absl_flags.DEFINE_string("config", None, "A preset, or a .py file with get_config(), to tune for.", **into)
    options.define_cells(flags)
    absl_flags.DEFINE_list("cell", None, "Without --config: the names of the cells to tune.", **into)
    absl_flags.DEFINE_list("rows", None, "Without --config: batch sizes times directions; 64,128,256.", **into)
    absl_flags.DEFINE_list("widths", None, "Without --config: the fused kernel's widths; 256,512,1024.", **into)
    absl_flags.DEFINE_integer("candidates", 3, "Tilings of the fused kernel to try.", lower_bound=1, **into)
    absl_flags.DEFINE_integer("workers", None, "Processes that compile at a time.", lower_bound=1, **into)
    absl_flags.DEFINE_float("timeout", 180, "Seconds for one size to compile, and to run.", lower_bound=1, **into)
    absl_flags.DEFINE_bool("again", False, "Measure sizes that were tuned before, too.", **into)
    absl_flags.DEFINE_bool("dry_run", False, "List the sizes, and measure none.", **into)
    absl_flags.DEFINE_bool("json", False, "Print the entries as JSON, in the form of the packaged table.", **into)


def _sizes(name: str, given: list[str]) -> tuple[int, ...]:
    if not all(text.strip().isdecimal() and int(text) and int(text) % 64 == 0 for text in given):
        raise UserError(f"--{name} takes multiples of 64, to which the fused kernel pads, not {','.join(given)}.")
    return tuple(sorted({int(text) for text in given}))


def _request(flags: absl_flags.FlagValues, arguments: list[str]) -> "Request":
    from gru_research.tuning.layers import Request

    overrides = tuple(options.overrides(arguments).items())
    config = flags.config or ("default" if overrides else "")
    if config and (extra := next((name for name in ("cell", "rows", "widths") if flags[name].value), None)):
        raise UserError(f"A config says what to tune, so --{extra} cannot be given with one.")
    given = {"rows": flags.rows, "widths": flags.widths}
    sizes: dict[str, Any] = {name: _sizes(name, texts) for name, texts in given.items() if texts}
    return Request(flags.cells or "", config, overrides, tuple(flags.cell or ()))._replace(**sizes)


def _verdict(entry: "Entry") -> str:
    if entry.fault:
        return f"left out, because {entry.fault}"
    speed_up = entry.evidence["scan_ms"] / entry.evidence["kernel_ms"]
    return f"{speed_up:.1f} times the scan at {entry.scope.least_steps} steps; error {entry.evidence['error']:.2%}"


def run(flags: absl_flags.FlagValues, arguments: list[str]) -> None:
    """Tunes what is not tuned yet, and prints a line for each size."""
    request = _request(flags, arguments)
    from gru_research.recurrence.kernels import table
    from gru_research.tuning import tuner

    say = functools.partial(print, file=sys.stderr if flags.json else sys.stdout, flush=True)
    found = tuner.survey(request)
    if not found.folder and not flags.dry_run:
        reasons = " ".join(found.obstacles) or "The loss runs no recurrent layer."
        raise UserError(f"There is nothing to tune. {reasons}")
    for reason in found.obstacles:
        say(reason)
    earlier = {entry.scope: entry for entry in table.saved(found.folder)} if found.folder and not flags.again else {}
    entries = {case: earlier[case.scope] for case in found.cases if case.scope in earlier}
    left = [case for case in found.cases if case not in entries]
    for case, entry in entries.items():
        say(f"{case}: {_verdict(entry)} (tuned before)")
    if flags.dry_run:
        say("\n".join([*(f"{case}: to tune" for case in left), f"{len(left)} size(s) to tune on {found.device}."]))
        return
    for case, entry in tuner.tune(
        request, found, left, flags.candidates, flags.workers or found.workers, flags.timeout
    ):
        entries[case] = entry
        say(f"{case}: {_verdict(entry)}")
    won = sum(not entry.fault for entry in entries.values())
    say(f"Admitted {won} of {len(entries)} size(s) on {found.device}. The results are in {found.folder}.")
    if flags.json:
        print(table.as_text(entries.values()), end="")
