"""Makes a shuffled, blind A/B sheet for two systems, or reads filled sheets back.

Judges write A, B or tie in the column "better". Read the sheets with the same --hypotheses that made them.

    gru-research judge --hypotheses=gru.de,lstm.de --source=test.en --size=200 --output=sheet.csv
    gru-research judge --hypotheses=gru.de,lstm.de --sheets=sheet.csv
"""

import dataclasses
import json
import os
import sys
from collections.abc import Sequence

from absl import flags as absl_flags

from gru_research.core.errors import UserError
from gru_research.core.output import is_stream, text_output
from gru_research.core.text import STDIO
from gru_research.evaluation.inputs import check_lines, check_paths
from gru_research.evaluation.spreadsheet import MOST_CELL_CHARACTERS
from gru_research.formats.lines import file_of, line_up, read_text


def define(flags: absl_flags.FlagValues) -> None:
    absl_flags.DEFINE_list("hypotheses", None, "The two systems' files of translations.", flag_values=flags)
    absl_flags.DEFINE_string("source", None, "The source sentences, to show to judges.", flag_values=flags)
    absl_flags.DEFINE_string("reference", None, "A reference translation, to show to judges.", flag_values=flags)
    absl_flags.DEFINE_integer("size", None, "How many rows; by default all.", lower_bound=1, flag_values=flags)
    absl_flags.DEFINE_integer("seed", 0, "Chooses the rows and their order.", flag_values=flags)
    absl_flags.DEFINE_list("sheets", None, "Filled sheets to read back, one for each judge.", flag_values=flags)
    absl_flags.DEFINE_bool("json", False, "Print the result of --sheets as JSON.", flag_values=flags)
    absl_flags.DEFINE_string("output", STDIO, "Where to write.", flag_values=flags)
    absl_flags.DEFINE_string("encoding", "utf-8", "The encoding of the files, such as gbk.", flag_values=flags)
    absl_flags.DEFINE_string("sheet_encoding", None, "The encoding of --sheets, if it differs.", flag_values=flags)


def uses_jax(flags: absl_flags.FlagValues) -> bool:
    return False


def run(flags: absl_flags.FlagValues, arguments: Sequence[str]) -> None:
    if len(flags.hypotheses or []) != 2:
        raise UserError("judge needs two systems: --hypotheses=FIRST,SECOND.")
    others = ("source", "reference", "size", "seed") if flags.sheets else ("json", "sheet_encoding")
    if stray := [name for name in others if flags[name].present]:
        raise UserError(f"--{stray[0]} has no effect {'with' if flags.sheets else 'without'} --sheets.")
    shown = {name: path for name, path in (("source", flags.source), ("reference", flags.reference)) if path}
    paths = [*flags.hypotheses, *shown.values()]
    inputs = [*paths, *(flags.sheets or [])]
    check_paths(inputs)
    systems = [read_text(path, "hypothesis", flags.encoding) for path in flags.hypotheses]
    beside = [
        read_text(path, "source" if name == "source" else "target", flags.encoding) for name, path in shown.items()
    ]
    # The ids of a sheet come from all the systems' lines, so none is left out for the lack of a reference.
    texts = line_up([*systems, *beside])
    for text in texts:
        check_lines(text.name, text.lines, MOST_CELL_CHARACTERS)
    first, second, *context = (text.lines for text in texts)

    from gru_research.evaluation.judging import read_sheets, write_sheet

    with text_output(flags.output, map(file_of, inputs)) as output:
        if flags.sheets:
            result = read_sheets(flags.sheets, first, second, flags.sheet_encoding or flags.encoding)
            summary = {"systems": flags.hypotheses, **dataclasses.asdict(result)}
            summary["identical"] = sum(ours == theirs for ours, theirs in zip(first, second, strict=True))
            print(json.dumps(summary, indent=2, ensure_ascii=False) if flags.json else _report(summary), file=output)
        elif not is_stream(flags.output) and os.path.isfile(os.path.expanduser(flags.output)):
            raise UserError(f"{flags.output} exists, and may hold someone's answers. Choose another --output.")
        else:
            rows = write_sheet(output, first, second, dict(zip(shown, context, strict=True)), flags.size, flags.seed)
            print(f"{rows} rows to judge. Write A, B or tie in the column 'better'.", file=sys.stderr)


def _report(summary: dict) -> str:
    lines = [
        "{systems[0]} against {systems[1]}: {wins} wins, {losses} losses, {ties} ties",
        "Not counted: {unfilled} unfilled rows, and {identical} lines on which the systems agree",
    ]
    if summary["win_rate"] is not None:
        lines.insert(
            1, "Win rate {win_rate:.1%}, 95% interval {interval[0]:.1%} to {interval[1]:.1%}, p = {p_value:.3g}"
        )
    return "\n".join(lines).format(**summary)
