"""The likeliest translations of each source word, learnt from a corpus or read from an aligner's table."""

import array
import io
import math
import zipfile
import zlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from gru_research.core.errors import UserError
from gru_research.core.files import write_whole
from gru_research.core.symbols import PAD, UNK
from gru_research.core.text import PathLike, clean, display_name, raw_lines
from gru_research.data.pairs import Pairs
from gru_research.data.splits import subset
from gru_research.data.vocabulary import SPECIALS, Vocabulary

if TYPE_CHECKING:
    from etils import epath

    from gru_research.data.corpus import Corpus

TRANSLATIONS = 100

# A link is a source and a target token of one pair, and the aligner takes some 10 million a second. For each target
# token that was trained on it gets as many as take no longer than the fastest training that we have measured.
_LINKS_A_TOKEN_ON_CPU, _LINKS_A_TOKEN_ELSEWHERE = 100, 8
# The least take less time than compiling does, and the most bound the memory.
_LEAST_LINKS, _MOST_LINKS = 1 << 24, 1 << 28


@dataclass(eq=False)
class Dictionary:
    """`translations` is int32 `[source words, n]`: target ids, best first, then PAD. Specials have and are none.

    If it was learnt from only some of the training pairs, `sample` is their number.
    """

    translations: np.ndarray
    sample: int = 0

    @classmethod
    def from_scores(cls, source: np.ndarray, target: np.ndarray, scores: np.ndarray, source_size: int) -> Self:
        """Keeps the highest of the scores of distinct (source, target) pairs."""
        order = np.flatnonzero((source >= len(SPECIALS)) & (target >= len(SPECIALS)))
        order = order[np.lexsort((-scores[order], source[order]))]
        source, target = source[order], target[order]
        rank = np.arange(len(source)) - np.searchsorted(source, np.arange(source_size))[source]
        best = rank < TRANSLATIONS
        translations = np.full((source_size, TRANSLATIONS), PAD, np.int32)
        translations[source[best], rank[best]] = target[best]
        return cls(translations)

    def save(self, path: "epath.Path") -> None:
        """Writes an npz file, whole or not at all."""
        content = io.BytesIO()
        np.savez_compressed(content, translations=self.translations, sample=self.sample)
        write_whole(path, content.getvalue())

    @classmethod
    def load(cls, path: "epath.Path") -> Self:
        """Reads what `save` wrote."""
        try:
            with np.load(io.BytesIO(path.read_bytes()), allow_pickle=False) as archive:
                return cls(archive["translations"], int(archive.get("sample", 0)))
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise UserError(f"Cannot read the dictionary {path}: it is missing or damaged.") from error


def affordable_pairs(pairs: Pairs, epochs: float, on_cpu: bool) -> int:
    """How many of the `pairs` can be aligned in less time than so many `epochs` of training took.

    It follows counts and no clock, so that a run gives the same dictionary every time.
    """
    source, target = pairs.source.lengths, pairs.target.lengths
    earned = epochs * target.sum() * (_LINKS_A_TOKEN_ON_CPU if on_cpu else _LINKS_A_TOKEN_ELSEWHERE)
    share = np.clip(earned, _LEAST_LINKS, _MOST_LINKS) / (source @ target)
    return min(math.ceil(share * len(pairs)), len(pairs))


def learn_dictionary(corpus: "Corpus", sample: int | None = None) -> Dictionary:
    """Aligns the words of the training pairs, or of a `sample` of so many."""
    from gru_research.data.aligner import translation_table  # Keeps SciPy out of translation's start-up.

    source_size, target_size = map(len, corpus.vocabularies)
    chosen = subset(np.arange(len(corpus.train)), sample or len(corpus.train))
    table = translation_table(corpus.train.take(chosen), source_size, target_size).tocoo()
    translations = Dictionary.from_scores(table.col, table.row, table.data, source_size).translations
    return Dictionary(translations, len(chosen) if len(chosen) < len(corpus.train) else 0)


def read_dictionary(
    path: PathLike, source_vocabulary: Vocabulary, target_vocabulary: Vocabulary, encoding: str = "utf-8"
) -> Dictionary:
    """Reads Marian's `target source probability` or fast_align's `source TAB target TAB log-probability`.

    The first entry tells them apart, by its tabs. Entries with a word outside the vocabularies are skipped.
    """
    name, tabs = display_name(path), None
    sources, targets, scores = array.array("q"), array.array("q"), array.array("d")
    for number, line in enumerate(raw_lines(path, encoding), 1):
        if not (fields := clean(line).split()):
            continue
        tabs = "\t" in line if tabs is None else tabs
        score = _number(fields[2]) if len(fields) == 3 else math.nan
        if not (score <= 0 if tabs else 0 <= score <= 1):
            form = "source TAB target TAB log-probability" if tabs else "target source probability"
            raise UserError(f"{name}, line {number} is not of the form `{form}`: {line[:80]!r}.")
        source, target = fields[:2] if tabs else fields[1::-1]
        (source_id,), (target_id,) = source_vocabulary.ids([source]), target_vocabulary.ids([target])
        if UNK not in (source_id, target_id) and ("<eps>" if tabs else "NULL") not in (source, target):
            sources.append(source_id)
            targets.append(target_id)
            scores.append(score)
    if not scores:
        raise UserError(
            f"No entry of {name} has both words in the model's vocabularies. Is it for the other direction?"
        )
    source_ids, target_ids = np.array(sources), np.array(targets)
    _, distinct = np.unique(source_ids * len(target_vocabulary) + target_ids, return_index=True)
    return Dictionary.from_scores(
        source_ids[distinct], target_ids[distinct], np.array(scores)[distinct], len(source_vocabulary)
    )


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
