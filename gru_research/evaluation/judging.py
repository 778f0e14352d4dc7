"""Translation judged by people: a blind A/B sheet for two systems, and the win rate that it gives."""

import csv
import dataclasses
import hashlib
import random
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, NamedTuple

from scipy import stats

from gru_research.core.errors import UserError
from gru_research.core.text import PathLike, display_name
from gru_research.evaluation.spreadsheet import as_literal, read_columns
from gru_research.evaluation.terms import fold

_TIES = {"tie", "same", "equal", "="}


class Item(NamedTuple):
    """One row of a sheet: a line of the files, from 0, and whether column A shows the second system."""

    line: int
    swapped: bool


@dataclasses.dataclass(frozen=True)
class Preference:
    """The first system against the second. The rate, its 95% Wilson interval and the sign test leave out ties."""

    wins: int
    losses: int
    ties: int
    unfilled: int
    win_rate: float | None
    interval: tuple[float, float] | None
    p_value: float | None


def blind_items(first: Sequence[str], second: Sequence[str]) -> dict[str, Item]:
    """The lines on which two systems differ, shuffled, each under an id that gives nothing away.

    Ids and sides come from a hash of both systems' whole output. So no key file can be lost or handed to a judge, the
    systems may be named in either order, and a sheet read against other files is recognised.
    """
    low, high = sorted(hashlib.sha256("\n".join(lines).encode()).digest() for lines in (first, second))
    flipped = list(first) > list(second)
    items = {}
    for line, (ours, theirs) in enumerate(zip(first, second, strict=True)):
        if ours != theirs:
            digest = hashlib.sha256(low + high + str(line).encode()).digest()
            # The letter keeps a spreadsheet from reading the id as a number.
            items[f"s{digest[:6].hex()}"] = Item(line, bool(digest[-1] % 2) != flipped)
    return dict(sorted(items.items()))


def write_sheet(
    stream: IO[str],
    first: Sequence[str],
    second: Sequence[str],
    context: Mapping[str, Sequence[str]],
    size: int | None = None,
    seed: int = 0,
) -> int:
    """Writes `size` random rows, or all, with a column for each text in `context`. Returns how many."""
    items = list(blind_items(first, second).items())
    if not items:
        raise UserError("The two systems agree on every line, so there is nothing to judge.")
    random.Random(seed).shuffle(items)
    # Excel reads UTF-8 only after a byte-order mark.
    stream.write("\ufeff")
    writer = csv.writer(stream)
    writer.writerow(["id", *context, "A", "B", "better"])
    for name, (line, swapped) in items[:size]:
        texts = [*context.values(), *((second, first) if swapped else (first, second))]
        writer.writerow([name, *(as_literal(text[line]) for text in texts), ""])
    return len(items[:size])


def read_sheets(
    paths: Iterable[PathLike], first: Sequence[str], second: Sequence[str], encoding: str = "utf-8"
) -> Preference:
    """Counts filled sheets. A sentence that several judges saw counts once, for the system that most of them chose."""
    items = blind_items(first, second)
    votes: dict[str, list[int]] = {}
    for path in paths:
        seen: dict[str, int] = {}
        for number, (typed, answer) in read_columns(path, ("id", "better"), encoding):
            where, name = f"{display_name(path)}, line {number}", typed.lower()
            if not answer and name not in items:
                continue
            if name not in items:
                raise UserError(f"{where}: the id {typed!r} is not from a sheet made for these --hypotheses.")
            if seen.setdefault(name, number) != number:
                raise UserError(f"{where} repeats the id {typed} of line {seen[name]}.")
            votes.setdefault(name, []).extend([_vote(answer, items[name], where)] if answer else [])
    margins = [sum(cast) for cast in votes.values() if cast]
    if not margins:
        raise UserError("No row is filled in. Write A, B or tie in the column 'better'.")
    wins, losses = sum(margin > 0 for margin in margins), sum(margin < 0 for margin in margins)
    counts = wins, losses, margins.count(0), len(votes) - len(margins)
    if not wins + losses:
        return Preference(*counts, None, None, None)
    test = stats.binomtest(wins, wins + losses)
    low, high = test.proportion_ci(method="wilson")
    return Preference(*counts, wins / (wins + losses), (float(low), float(high)), float(test.pvalue))


def _vote(answer: str, item: Item, where: str) -> int:
    """One for the first system, minus one for the second."""
    choice = fold(answer).strip("'. ")
    if choice in _TIES:
        return 0
    if choice not in ("a", "b"):
        raise UserError(f"{where}: 'better' is {answer!r}. Write A, B or tie, or leave it empty.")
    return 1 if (choice == "b") == item.swapped else -1
