"""Turns the text of a corpus into vocabularies and arrays of ids. Memory grows with the pairs and not with their text.

The training text is read once into a spool. From there it is fingerprinted and tokenised into files of provisional
numbers, which become ids once the counts have fixed the vocabularies.
"""

import contextlib
import dataclasses
import functools
import hashlib
import logging
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from gru_research.core.errors import UserError
from gru_research.data import cache, splits
from gru_research.data.config import DataConfig
from gru_research.data.numbering import Numbering
from gru_research.data.pairs import TextPairs
from gru_research.data.profile import Profile
from gru_research.data.sources import Source
from gru_research.data.spool import Sentences, Spool, as_lines, as_pairs
from gru_research.data.tokenizers import Tokenizer
from gru_research.data.vocabulary import Vocabulary, learn_tokenizer

_log = logging.getLogger(__name__)
_IDS_AT_ONCE = 1 << 20


@dataclasses.dataclass
class _Side:
    """One side while it is tokenised: its provisional numbers in a `file`, and the lengths of its sentences."""

    numbering: Numbering
    file: IO[bytes]
    lengths: list[np.ndarray] = dataclasses.field(default_factory=list)


def prepare_corpus(
    config: DataConfig, sources: list[Source], given: tuple[Vocabulary, Vocabulary] | None, file: IO[bytes]
) -> dict[str, Any]:
    """Writes the ids and the offsets of each side to `file`, and returns the notes that `Corpus.unpack` reads."""
    names, sizes = zip(*_tokenizers_and_sizes(config), strict=True)
    _log.info("Tokenising %s.", sources[0].name)
    with contextlib.ExitStack() as stack:

        def scratch() -> IO[bytes]:
            return stack.enter_context(cache.scratch_beside(file))

        spool, texts = _read(sources, scratch())
        in_training = _hold_out(spool, texts, config.holdout)
        indices = np.flatnonzero(in_training & spool.filled)
        empty = int(in_training.sum()) - len(indices)
        if config.max_pairs:
            indices = splits.subset(indices, config.max_pairs)

        # The sides that share each vocabulary.
        groups = [[0, 1]] if config.joint_vocabulary else [[0], [1]]
        to_learn = [] if given else groups
        tokenizers = [vocabulary.tokenizer for vocabulary in given or ()]
        for group in to_learn:
            tokenizer = learn_tokenizer(names[group[0]], Sentences(spool, indices, group), sizes[group[0]])
            tokenizers += [tokenizer] * len(group)
        sides = [_Side(Numbering(tokenizer), scratch()) for tokenizer in tokenizers]
        kept = _tokenise(_blocks(spool, indices), sides, config.max_length, sources[0].name)

        counted = [side.numbering.finish() for side in sides]
        vocabularies = list(given or ())
        for group in to_learn:
            own = [counted[side] for side in group]
            vocabulary = _count(own, kept * len(group), tokenizers[group[0]], sizes[group[0]], config.min_count)
            vocabularies += [vocabulary] * len(group)
        arrays = []
        for side, (pieces, _), vocabulary in zip(sides, counted, vocabularies, strict=True):
            ids = np.array(vocabulary.ids(pieces), np.min_scalar_type(len(vocabulary) - 1))
            arrays += _write(side, ids, file)
        return {
            "arrays": arrays,
            "vocabularies": [vocabulary.to_json() for vocabulary in vocabularies[: len(groups)]],
            "text": [vars(texts[split]) if split in texts else None for split in ("valid", "test")],
            "dropped": {"empty": empty, "too_long": len(indices) - kept},
            "fingerprint": _fingerprint(spool.blocks(in_training), texts),
            "profile": Profile.of(Sentences(spool, indices, [0]), sources[0].direction().languages).to_json(),
        }


def _tokenizers_and_sizes(config: DataConfig) -> list[tuple[str, int]]:
    """The tokenizer's name and the vocabulary's size for each side."""
    source = (config.source_tokenizer or config.tokenizer, config.source_vocab_size or config.vocab_size)
    target = (config.target_tokenizer or config.tokenizer, config.target_vocab_size or config.vocab_size)
    if config.joint_vocabulary and source != target:
        raise UserError("data.joint_vocabulary needs the same tokenizer and vocabulary size on both sides.")
    return [source, target]


def _read(sources: list[Source], file: IO[bytes]) -> tuple[Spool, dict[str, TextPairs]]:
    """The training set, spooled to `file`, and the other sets."""
    streams = {split: (source, pairs) for source in sources for split, pairs in source.read().items()}
    texts = {split: TextPairs.of(pairs) for split, (_, pairs) in streams.items() if split != "train"}
    for split, pairs in texts.items():
        streams[split][0].check_filled(split, len(pairs.filled()))
    source, training = streams["train"]
    spool = Spool(training, file)
    source.check_filled("train", int(spool.filled.sum()))
    return spool, texts


def _hold_out(spool: Spool, texts: dict[str, TextPairs], holdout: int) -> np.ndarray:
    """Adds the missing sets to `texts` as `data.holdout` says. Returns whether each pair stays in training."""
    missing = [split for split in ("valid", "test") if split not in texts]
    places = splits.place_pairs(spool, len(missing), holdout)
    for place, split in enumerate(missing if (places >= 0).any() else ()):
        texts[split] = spool.take(np.flatnonzero(places == place))
        _log.info("Held out %d training pairs as the %s set (data.holdout).", len(texts[split]), split)
    return places < 0


def _fingerprint(training: Iterator[bytes], texts: dict[str, TextPairs]) -> str:
    digest = hashlib.sha256()
    for split in sorted(["train", *texts]):
        digest.update(f"{split}\n".encode())
        for lines in training if split == "train" else as_lines(texts[split]):
            digest.update(lines)
    return digest.hexdigest()


def _blocks(spool: Spool, indices: np.ndarray) -> Iterator[TextPairs]:
    wanted = np.zeros(len(spool), bool)
    wanted[indices] = True
    return map(as_pairs, spool.blocks(wanted))


def _tokenise(blocks: Iterator[TextPairs], sides: list[_Side], max_length: int, name: str) -> int:
    """Writes and counts the pairs that are short enough, and returns how many those are."""
    count, shortest = 0, np.inf
    for pairs in blocks:
        numbered = [sides[0].numbering.number(pairs.source), sides[1].numbering.number(pairs.target)]
        longer = np.maximum(*(sentences.lengths for sentences in numbered))
        kept = np.flatnonzero(longer <= max_length)
        count, shortest = count + len(kept), min(shortest, longer.min())
        for side, sentences in zip(sides, numbered, strict=True):
            sentences = sentences if len(kept) == len(pairs) else sentences.take(kept)
            side.numbering.count(sentences)
            side.file.write(sentences.ids.data)
            side.lengths.append(sentences.lengths.astype(np.int32))
    if not count:
        raise UserError(
            f"Every pair in {name} is longer than data.max_length={max_length}. The shortest has {shortest} pieces."
        )
    return count


def _count(
    sides: list[tuple[list[str], np.ndarray]], sentences: int, tokenizer: Tokenizer, size: int, min_count: int
) -> Vocabulary:
    counts: dict[str, int] = {}
    for pieces, seen in sides:
        for piece, count in zip(pieces, seen.tolist(), strict=True):
            if count:
                counts[piece] = counts.get(piece, 0) + count
    return Vocabulary.from_counts(tokenizer, counts, sentences, size, min_count)


def _write(side: _Side, ids: np.ndarray, file: IO[bytes]) -> list[cache.Stretch]:
    """Appends a side to `file`, given the id of each provisional number."""
    side.file.seek(0)
    read = functools.partial(side.file.read, 4 * _IDS_AT_ONCE)
    offsets = np.concatenate([[0], *side.lengths]).cumsum(dtype=np.int64)
    blocks = (ids[np.frombuffer(numbers, np.int32)] for numbers in iter(read, b""))
    return [cache.append(file, blocks), cache.append(file, [offsets])]
