"""Running text as one array of ids on disk, and the way back from ids to text."""

import collections
import functools
import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from gru_research.core.errors import UserError
from gru_research.core.symbols import EOS
from gru_research.core.text import clean
from gru_research.data import cache
from gru_research.data.config import DataConfig
from gru_research.data.running_text import RunningText
from gru_research.data.tokenizers import Tokenizer, bare
from gru_research.data.vocabulary import SPECIALS, Vocabulary, learn_tokenizer

_log = logging.getLogger(__name__)
_SAMPLE_CHARACTERS, _SENTENCE_CHARACTERS = 10_000_000, 1000


class TokenStream(NamedTuple):
    """The `ids` of a text, with EOS for each end of line, and the number of `characters` that they stand for."""

    ids: np.ndarray
    characters: int


def learn_vocabulary(text: RunningText, config: DataConfig) -> Vocabulary:
    """The vocabulary of a training text."""

    def learn() -> cache.CachedArrays:
        _log.info(f"Counting the pieces of {text.path}.")
        tokenizer = learn_tokenizer(config.tokenizer, _sample(text), config.vocab_size)
        counts, lines = collections.Counter[str](), 0
        for part in text.lines():
            counts.update(tokenizer.split(_normalised(tokenizer, part)))
            lines += part.endswith("\n")
        vocabulary = Vocabulary.from_counts(tokenizer, counts, lines, config.vocab_size, config.min_count)
        return {"vocabulary": vocabulary.to_json()}, []

    key = ["vocabulary", text.identity, config.tokenizer, config.vocab_size, config.min_count]
    vocabulary = Vocabulary.from_json(cache.fetch(key, learn)[0]["vocabulary"])
    if len(vocabulary) == len(SPECIALS):
        raise UserError(f"No piece of {text.path} occurs data.min_count={config.min_count} times. Lower it.")
    return vocabulary


def _sample(text: RunningText) -> list[str]:
    """Sentences from all over `text`, for a tokenizer to learn from."""
    every, size = len(text) // _SAMPLE_CHARACTERS + 1, _SENTENCE_CHARACTERS
    sentences = (part[start : start + size] for part in text.lines() for start in range(0, len(part), size))
    if not (sample := [clean(each) for each in itertools.islice(filter(str.strip, sentences), 0, None, every)]):
        raise UserError(f"{text.path} has only blank lines before its held-out end. Set data.holdout=0.")
    return sample


def _normalised(tokenizer: Tokenizer, part: str) -> str:
    return tokenizer.normalise(part.removesuffix("\n"))


def _ids(vocabulary: Vocabulary, line: str, ended: bool) -> list[int]:
    return vocabulary.ids(vocabulary.tokenizer.split(line)) + [EOS] * ended


def load_stream(text: RunningText, vocabulary: Vocabulary) -> TokenStream:
    """The ids of `text`, mapped from the cache."""
    dtype = np.min_scalar_type(len(vocabulary))
    write = functools.partial(_write_ids, text, vocabulary, dtype)
    notes, (ids,) = cache.fetch_mapped(["ids", text.identity, vocabulary.fingerprint], dtype, write)
    return TokenStream(ids, notes["characters"])


def _write_ids(text: RunningText, vocabulary: Vocabulary, dtype: np.dtype, file: IO[bytes]) -> dict[str, Any]:
    characters, inside_line = 0, False
    for part in text.lines():
        line, ended = _normalised(vocabulary.tokenizer, part), part.endswith("\n")
        file.write(np.array(_ids(vocabulary, line, ended), dtype).tobytes())
        # Where a long line was cut, cleaning takes away the space between its parts.
        lost_space = inside_line and bool(line) and part[0] == " " and line[0] != " "
        characters += len(line) + ended + lost_space
        inside_line = not ended
    if not file.tell():
        raise UserError(f"The part held out of {text.path} is blank. Raise data.holdout, or set it to 0.")
    return {"characters": characters}


def prompt_ids(prompt: str, vocabulary: Vocabulary) -> list[int]:
    """The ids of text whose last line is still open."""
    lines = prompt.replace("\r\n", "\n").split("\n")
    ids = [i for line in lines for i in _ids(vocabulary, vocabulary.tokenizer.normalise(line), ended=True)]
    return ids[:-1]


def spell_out(ids: Iterable[int], vocabulary: Vocabulary, prompt: str) -> Iterator[str]:
    """The text that each of `ids` adds after `prompt`, with any space before it."""
    tokenizer = vocabulary.tokenizer
    last_line = prompt.rpartition("\n")[2]
    seen = tokenizer.normalise(last_line)
    # How a piece is spaced depends on the one before it. A space that ends the prompt is not written twice.
    before = [] if last_line[-1:].isspace() else tokenizer.split(seen)
    for number in ids:
        if number == EOS:
            before = []
            yield "\n"
        else:
            piece = vocabulary.tokens[number]
            yield tokenizer.spell([*before, piece])[len(tokenizer.spell(before)) :]
            before = [piece] if bare(piece) else [*before, piece]
