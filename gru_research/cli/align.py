"""Finds which sentence translates which, given a translation of the source or a trained model.

gru-research align --source=book.de --target=book.fr --translation=book.de.translated.fr
gru-research align --source=train.en --target=train.de --workdir=runs/gru --mode=clean --keep=suspect
"""

import math
import statistics
import sys
from collections.abc import Iterator, Sequence

from absl import flags as absl_flags

import gru_research
from gru_research.core.errors import UserError
from gru_research.core.output import text_output
from gru_research.core.text import BOUNDARY, STDIO
from gru_research.evaluation.inputs import MOST_CHARACTERS, MOST_LINES, check_lines, check_paths
from gru_research.evaluation.spreadsheet import as_literal
from gru_research.formats.headings import Side
from gru_research.formats.lines import file_of, line_up, read_text

WEAK_SCORE = 5.0  # Unrelated documents, aligned by their lengths alone, have a median near 3.


def define(flags: absl_flags.FlagValues) -> None:
    absl_flags.DEFINE_string("source", None, "One text, a sentence on each line.", flag_values=flags)
    absl_flags.DEFINE_string("target", None, "The other text.", flag_values=flags)
    absl_flags.DEFINE_string("translation", None, "The source, translated line by line.", flag_values=flags)
    absl_flags.DEFINE_list("workdir", None, "Or a trained run, or several, to translate it.", flag_values=flags)
    absl_flags.DEFINE_string("cells", None, "A Python file of your own cells, for --workdir.", flag_values=flags)
    absl_flags.DEFINE_enum(
        "mode",
        "ordered",
        list(MOST_LINES),
        "Align documents in order, match lists in any order, or check each pair of a parallel corpus.",
        flag_values=flags,
    )
    absl_flags.DEFINE_enum(
        "scorer", "likelihood", ["likelihood", "bleu"], "A likelihood ratio, or symmetric BLEU.", flag_values=flags
    )
    absl_flags.DEFINE_float(
        "threshold",
        None,
        "The score that a pair must exceed, for unordered and clean. By default it follows the data.",
        flag_values=flags,
    )
    absl_flags.DEFINE_enum("keep", "all", ["all", "good", "suspect"], "Which pairs clean lists.", flag_values=flags)
    absl_flags.DEFINE_enum(
        "format", "tsv", ["tsv", "beads"], "Pairs of texts, or line numbers from 0 as in [0, 1]:[0].", flag_values=flags
    )
    absl_flags.DEFINE_string("output", STDIO, "Where to write.", flag_values=flags)
    absl_flags.DEFINE_string("encoding", "utf-8", "The encoding of the files, such as gbk.", flag_values=flags)


def uses_jax(flags: absl_flags.FlagValues) -> bool:
    return bool(flags.workdir)


def run(flags: absl_flags.FlagValues, arguments: Sequence[str]) -> None:
    _check_flags(flags)
    paths = [flags.source, flags.target, *filter(None, [flags.translation])]
    check_paths(paths)
    source, target, *given = _read(flags)
    with text_output(flags.output, [*map(file_of, paths), *filter(None, [flags.cells])]) as output:
        if flags.workdir:
            translation = gru_research.load(flags.workdir, cells=flags.cells).translate(source, beam_size=1)
        else:
            (translation,) = given
        rows = (_verdicts if flags.mode == "clean" else _beads)(flags, source, translation, target)
        output.writelines(f"{row}\n" for row in rows)


def _read(flags: absl_flags.FlagValues) -> list[list[str]]:
    """The lines of the source, of the target, and of the translation if that is given."""
    source, target = (
        read_text(flags.source, "source", flags.encoding),
        read_text(flags.target, "target", flags.encoding),
    )
    side: Side = "source" if flags.translation == flags.source else "hypothesis"
    given = [read_text(flags.translation, side, flags.encoding)] if flags.translation else []
    if flags.mode == "clean":
        source, target, *given = line_up([source, target, *given])
    else:
        (source, *given), (target,) = line_up([source, *given]), line_up([target])
    for text in (source, target, *given):
        check_lines(text.name, text.lines, MOST_CHARACTERS)
        if len(text.lines) > (most := MOST_LINES[flags.mode]):
            raise UserError(f"{text.name} has {len(text.lines):,} lines; --mode={flags.mode} takes {most:,}.")
    return [text.lines for text in (source, target, *given)]


def _check_flags(flags: absl_flags.FlagValues) -> None:
    if not flags.source or not flags.target:
        raise UserError("align needs --source=FILE and --target=FILE.")
    if bool(flags.translation) == bool(flags.workdir):
        raise UserError("align needs either --translation=FILE or --workdir=DIR. Lacking both, give the source again.")
    if flags.cells and not flags.workdir:
        raise UserError("--cells has no effect without --workdir.")
    if flags.keep != "all" and flags.mode != "clean":
        raise UserError("--keep is for --mode=clean.")
    if flags.threshold is not None and flags.mode == "ordered":
        raise UserError("--threshold is for --mode=unordered and --mode=clean.")
    if not math.isfinite(flags.threshold or 0):
        raise UserError(f"--threshold must be a finite number, not {flags.threshold}.")


def _beads(flags: absl_flags.FlagValues, source: list[str], translation: list[str], target: list[str]) -> Iterator[str]:
    from gru_research.evaluation.alignment.aligner import align, match

    if flags.mode == "ordered":
        beads = align(source, translation, target, flags.scorer)
    else:
        beads = match(source, translation, target, flags.scorer, flags.threshold)
    scores = [bead.score for bead in beads if bead.score is not None]
    alone = (
        sum(source[bead.source[0]] != BOUNDARY for bead in beads if not bead.target),
        sum(target[bead.target[0]] != BOUNDARY for bead in beads if not bead.source),
    )
    print("{} pairs; {} source and {} target lines have no partner.".format(len(scores), *alone), file=sys.stderr)
    if flags.scorer == "likelihood" and len(scores) >= 20 and statistics.median(scores) < WEAK_SCORE:
        print("Most pairs have little to support them. Check the files, their order and --mode.", file=sys.stderr)
    for bead in beads:
        if flags.format == "beads":
            yield str(bead)
        elif bead.score is not None:
            ours, theirs = " ".join(source[i] for i in bead.source), " ".join(target[j] for j in bead.target)
            yield _row(ours, theirs, bead.score, bead)


def _verdicts(
    flags: absl_flags.FlagValues, source: list[str], translation: list[str], target: list[str]
) -> Iterator[str]:
    from gru_research.evaluation.alignment.aligner import check
    from gru_research.evaluation.alignment.beads import Bead

    verdicts = check(source, translation, target, flags.scorer, flags.threshold)
    print(f"{sum(verdict.suspect for verdict in verdicts)} of {len(verdicts)} pairs are suspect.", file=sys.stderr)
    for line, (score, suspect) in enumerate(verdicts):
        label, bead = "suspect" if suspect else "good", Bead((line,), (line,))
        if flags.keep not in ("all", label) or source[line] == target[line] == BOUNDARY:
            continue
        if flags.format == "tsv":
            yield _row(source[line], target[line], score, bead, label)
        else:
            yield from map(str, [Bead((line,), ()), Bead((), (line,))] if suspect else [bead])


def _row(source: str, target: str, score: float | None, *notes: object) -> str:
    # A space guards the text without changing it for `train`, which strips it.
    cells = as_literal(source, " "), as_literal(target, " "), "" if score is None else f"{score:.2f}", *notes
    return "\t".join(map(str, cells))
