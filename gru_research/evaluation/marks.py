"""Marks that are no part of a translation, and would count as its words: those of subwords, tags and padding."""

import logging
import re
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from gru_research.core.errors import UserError

Marks = Literal["refuse", "remove", "keep"]
REMOVED = "|marks:removed"  # Ends the signature of such a score.

_log = logging.getLogger(__name__)
# In a smaller share of the lines, a mark is a system's slip or part of the text.
_LEAST_SHARE = 0.05
_SHOWN = 30


class MarkKind(NamedTuple):
    """A `sign` shows that a line has such marks. To remove them, each of the `changes` is made in turn."""

    name: str
    sign: re.Pattern[str]
    changes: tuple[tuple[str, str], ...]


_TAG = r"</?(?!unk>)[A-Za-z][\w:.-]*(?:\s+[\w:.-]+=[^<>]*)?\s*/?>"
SUBWORDS = (
    MarkKind("the subword mark @@", re.compile(r"[^\s@]@@(?: |$)"), ((r"@@(?: |$)", ""),)),
    MarkKind("the subword mark ▁", re.compile(r"(?:^| )▁"), ((" ", ""), ("▁", " "))),
    MarkKind("the subword mark ##", re.compile(r"\w ##\w"), ((r" ##(?=\S)", ""),)),
    MarkKind("the joiner ￭", re.compile(r"￭ | ￭"), ((r" ?￭ ?", ""),)),
)
# A lone `<unk>` or `<name>` is a word.
MARKUP = MarkKind("markup", re.compile(rf"(?=</|<[^<>]*[=/]|<br>){_TAG}"), ((r"<br ?/?>", " "), (_TAG, "")))
_SYMBOL = r"<(?:s|sos|bos|eos|pad|start|end|SOS|BOS|EOS|PAD)>|\[(?:CLS|SEP|PAD|BOS|EOS)\]"
SYMBOLS = MarkKind("a model's start, end or padding symbol", re.compile(_SYMBOL), ((_SYMBOL, " "),))
# As multilingual models start a line: `__de__`, `<2de>`, `>>deu<<`, `deu_Latn`, `de_DE`.
_LANGUAGE = r"^(?:__[a-z]{2,3}__|<2[a-z]{2,3}>|>>[a-z]{2,3}(?:_\w+)?<<|[a-z]{2,3}_(?:[A-Z]{2}|[A-Z][a-z]{3})\b)"
LANGUAGE_TAG = MarkKind("a model's language tag", re.compile(_LANGUAGE), ((_LANGUAGE, ""),))
_ALL = (*SUBWORDS, MARKUP, SYMBOLS, LANGUAGE_TAG)


def kinds_in(lines: Sequence[str], among: Collection[MarkKind] = _ALL) -> dict[MarkKind, list[int]]:
    """The kinds of mark that `lines` have, each with the indices of those lines."""
    found = {kind: [index for index, line in enumerate(lines) if kind.sign.search(line)] for kind in among}
    return {kind: indices for kind, indices in found.items() if indices}


def is_common(indices: Sequence[int], lines: Sequence[str]) -> bool:
    """Whether so many of the `lines` show that the text as a whole has been marked."""
    return len(indices) >= _LEAST_SHARE * len(lines)


def remove(kinds: Collection[MarkKind], lines: Sequence[str]) -> list[str]:
    """`lines` as they were before those marks were put in."""

    def restored(line: str) -> str:
        for pattern, replacement in (change for kind in kinds if kind.sign.search(line) for change in kind.changes):
            line = re.sub(pattern, replacement, line)
        return " ".join(line.split())

    return list(map(restored, lines))


def to_score(lines: Sequence[str], name: str, marks: Marks) -> Sequence[str]:
    """The `lines` of the text `name`, with their marks refused, removed or kept."""
    kinds = {} if marks == "keep" else kinds_in(lines)
    if marks == "remove":
        return remove(kinds, lines)
    for kind, indices in kinds.items():
        line = lines[indices[0]]
        start = max(kind.sign.search(line).start() - _SHOWN // 3, 0)  # type: ignore[union-attr]
        found = f"{name} has {kind.name} in {len(indices):,} of {len(lines):,} lines"
        found += f", as in line {indices[0] + 1}: {line[start : start + _SHOWN]!r}."
        if is_common(indices, lines):
            raise UserError(
                f"{found} Its score would not be that of the text. Give --marks=remove to score the text without "
                'them, or --marks=keep to score it as it stands; in Python, marks="remove" or marks="keep".'
            )
        _log.warning(f"{found} They are scored as text, unless you give --marks=remove.")
    return lines
