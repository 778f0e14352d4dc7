"""The map between pieces of text and ids."""

import functools
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from gru_research.core.errors import UserError
from gru_research.core.symbols import EOS, SPECIALS, UNK
from gru_research.core.text import clean
from gru_research.data.tokenizers import TOKENIZERS, Tokenizer

if TYPE_CHECKING:
    from etils import epath

FORMAT = 1


def learn_tokenizer(name: str, sentences: Sequence[str], size: int) -> Tokenizer:
    """The tokenizer of that `name`, for a vocabulary of at most `size` ids unless that is 0."""
    if 0 < size <= len(SPECIALS):
        raise UserError(f"data.vocab_size must be above {len(SPECIALS)}, the number of special ids.")
    return TOKENIZERS[name].learn(sentences, size - len(SPECIALS))


class Vocabulary:
    """A tokenizer and its pieces: the four special ids, then the rest by falling count in the training data."""

    def __init__(self, tokenizer: Tokenizer, tokens: Sequence[str], counts: Sequence[int]) -> None:
        self.tokenizer = tokenizer
        self.tokens = list(tokens)
        self.counts = np.array(counts, np.int64)

    @classmethod
    def from_counts(
        cls, tokenizer: Tokenizer, counts: Mapping[str, int], sentences: int, size: int = 0, min_count: int = 0
    ) -> Self:
        """The most frequent pieces, up to `size` ids in all unless that is 0. The rest are counted as UNK."""
        # A tokenizer that has learnt its pieces keeps them all, however rare.
        if inventory := tokenizer.inventory():
            counts, min_count = dict.fromkeys(inventory, 0) | dict(counts), 0
        ranked = sorted(piece for piece, count in counts.items() if count >= min_count)
        ranked.sort(key=counts.__getitem__, reverse=True)
        kept = ranked[: size - len(SPECIALS)] if size else ranked
        known = [counts[piece] for piece in kept]
        return cls(tokenizer, [*SPECIALS, *kept], [0, sum(counts.values()) - sum(known), 0, sentences, *known])

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def sentences(self) -> int:
        """How many sentences were counted."""
        return int(self.counts[EOS])

    @functools.cached_property
    def _index(self) -> dict[str, int]:
        # The specials are left out, so that no text can spell one.
        return dict(zip(self.tokens[len(SPECIALS) :], range(len(SPECIALS), len(self)), strict=True))

    def tokenize(self, text: str) -> list[str]:
        """The pieces of `text`, known or not."""
        return self.tokenizer.split(clean(text))

    def ids(self, pieces: Iterable[str]) -> list[int]:
        """The id of each piece, or UNK. No EOS is added."""
        index = self._index
        return [index.get(piece, UNK) for piece in pieces]

    def detokenize(self, pieces: Sequence[str]) -> str:
        """The text of `pieces`, among which may be `<unk>` or pieces of another vocabulary."""
        return self.tokenizer.join(pieces)

    def to_json(self) -> str:
        """Everything that defines it."""
        content = {
            "format": FORMAT,
            "tokenizer": self.tokenizer.name,
            "state": self.tokenizer.state(),
            "tokens": self.tokens,
            "counts": self.counts.tolist(),
        }
        return json.dumps(content, ensure_ascii=False)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """The inverse of `to_json`."""
        content = json.loads(text)
        if content["format"] > FORMAT:
            raise ValueError(f"it has format {content['format']}, from a newer version of gru_research")
        return cls(TOKENIZERS[content["tokenizer"]](**content["state"]), content["tokens"], content["counts"])

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for equal vocabularies."""
        return hashlib.sha256(self.to_json().encode()).hexdigest()

    @classmethod
    def load(cls, directory: "epath.Path", name: str) -> Self:
        """Reads `NAME.vocabulary.json`, which holds what `to_json` gave."""
        path = directory / f"{name}.vocabulary.json"
        try:
            return cls.from_json(path.read_bytes())
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"Cannot read the vocabulary {path}: {error}.") from error
