"""Alignment of plain lists of sentences. Blank lines and hunalign's `<p>` keep their numbers, and are never paired."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gru_research.core.arguments import Sentence, checked
from gru_research.core.errors import UserError, unknown
from gru_research.core.text import BOUNDARY
from gru_research.evaluation.alignment.bags import Bags
from gru_research.evaluation.alignment.beads import Bead, Scorer
from gru_research.evaluation.alignment.cleaning import check_pairs
from gru_research.evaluation.alignment.documents import align_documents
from gru_research.evaluation.alignment.likelihood import Likelihood
from gru_research.evaluation.alignment.lists import match_lists
from gru_research.evaluation.alignment.symmetric_bleu import SymmetricBleu
from gru_research.evaluation.inputs import MOST_CHARACTERS, MOST_LINES, check_lengths

SCORERS = ("likelihood", "bleu")
CHECKED_AT_ONCE = 50_000  # Enough pairs to learn from; more would only take memory.


class Verdict(NamedTuple):
    """On one pair of a parallel corpus. A pair with a blank side has no score, and is suspect unless both are."""

    score: float | None
    suspect: bool


@checked
def align(
    source: Sequence[Sentence], translation: Sequence[Sentence], target: Sequence[Sentence], scorer: str = "likelihood"
) -> list[Bead]:
    """Beads that cover two documents in order. `translation` renders `source`, line by line, in the target language.

    >>> beads = align(["Es regnet.", "Wir bleiben.", "Anna liest."], ["It rains.", "We stay.", "Anna reads."],
    ...               ["It rains, so we stay.", "Anna is reading."])
    >>> [str(bead) for bead in beads]
    ['[0, 1]:[0]', '[2]:[1]']
    """
    _check_texts("ordered", scorer, source, translation, target)
    rows, columns = _filled(source), _filled(target)
    found = []
    if rows and columns:
        paragraphs = _paragraphs(source, rows), _paragraphs(target, columns)
        links, scores = align_documents(*_prepare(source, translation, target, rows, columns, scorer), paragraphs)
        found = _beads(links, scores, rows, columns)
    beads, i, j = [], 0, 0
    for bead in found:
        (first, *_), (start, *_) = bead.source, bead.target
        beads += [*_alone(range(i, first), range(j, start)), bead]
        i, j = bead.source[-1] + 1, bead.target[-1] + 1
        beads += _alone(sorted({*range(first, i)} - {*bead.source}), sorted({*range(start, j)} - {*bead.target}))
    return beads + _alone(range(i, len(source)), range(j, len(target)))


@checked
def match(
    source: Sequence[Sentence],
    translation: Sequence[Sentence],
    target: Sequence[Sentence],
    scorer: str = "likelihood",
    threshold: float | None = None,
) -> list[Bead]:
    """One-to-one beads for two lists in any order: one for each source line, then the targets left over."""
    _check_texts("unordered", scorer, source, translation, target)
    rows, columns = _filled(source), _filled(target)
    found = []
    if rows and columns:
        links, scores = match_lists(*_prepare(source, translation, target, rows, columns, scorer), threshold)
        found = _beads(links, scores, rows, columns)
    spare_rows = set(range(len(source))).difference(bead.source[0] for bead in found)
    spare_columns = set(range(len(target))).difference(bead.target[0] for bead in found)
    return sorted(found + _alone(sorted(spare_rows), [])) + _alone([], sorted(spare_columns))


@checked
def check(
    source: Sequence[Sentence],
    translation: Sequence[Sentence],
    target: Sequence[Sentence],
    scorer: str = "likelihood",
    threshold: float | None = None,
) -> list[Verdict]:
    """A verdict on each pair of a line-aligned corpus."""
    _check_texts("clean", scorer, source, translation, target)
    if len(source) != len(target):
        raise UserError(f"There are {len(source)} source sentences but {len(target)} target sentences.")
    ours, theirs = set(_filled(source)), set(_filled(target))
    verdicts = [Verdict(None, line in ours or line in theirs) for line in range(len(source))]
    pairs = sorted(ours & theirs)
    parts = -(-len(pairs) // CHECKED_AT_ONCE)
    for part in range(parts):
        lines = pairs[len(pairs) * part // parts : len(pairs) * (part + 1) // parts]
        _, judge = _prepare(source, translation, target, lines, lines, scorer)
        for line, score, suspect in zip(lines, *check_pairs(judge, len(lines), threshold), strict=True):
            verdicts[line] = Verdict(float(score), bool(suspect))
    return verdicts


def _check_texts(
    mode: str, scorer: str, source: Sequence[str], translation: Sequence[str], target: Sequence[str]
) -> None:
    if scorer not in SCORERS:
        raise unknown("scorer", scorer, SCORERS)
    if len(source) != len(translation):
        raise UserError(f"There are {len(source)} source sentences but {len(translation)} translations of them.")
    for name, lines in (("source", source), ("translation", translation), ("target", target)):
        if len(lines) > MOST_LINES[mode]:
            raise UserError(f"{name} has {len(lines):,} lines, over the limit of {MOST_LINES[mode]:,}.")
        check_lengths(name, lines, MOST_CHARACTERS)


def _filled(lines: Sequence[str]) -> list[int]:
    return [number for number, line in enumerate(lines) if line not in ("", BOUNDARY)]


def _paragraphs(lines: Sequence[str], filled: list[int]) -> np.ndarray:
    """The number of the paragraph of each filled line."""
    return np.cumsum([line == BOUNDARY for line in lines])[filled]


def _prepare(
    source: Sequence[str],
    translation: Sequence[str],
    target: Sequence[str],
    rows: list[int],
    columns: list[int],
    scorer: str,
) -> tuple[Bags, Scorer]:
    source, translation, target = (
        [source[i] for i in rows],
        [translation[i] for i in rows],
        [target[j] for j in columns],
    )
    bags = Bags(source, translation, target)
    return bags, Likelihood(bags, source, target) if scorer == "likelihood" else SymmetricBleu(translation, target)


def _beads(links: np.ndarray, scores: np.ndarray, rows: list[int], columns: list[int]) -> list[Bead]:
    spans = zip(links.tolist(), scores.tolist(), strict=True)
    return [Bead(tuple(rows[a:b]), tuple(columns[c:d]), score) for (a, b, c, d), score in spans]


def _alone(rows: Sequence[int], columns: Sequence[int]) -> list[Bead]:
    return [Bead((row,), ()) for row in rows] + [Bead((), (column,)) for column in columns]
