"""Ways to cut cleaned text into pieces. For each, `join(split(text)) == text`.

Stored runs depend on these rules: change one by adding a tokenizer, not by editing it.
"""

import base64
import bisect
import collections
import functools
import io
import itertools
import re
import sys
import unicodedata
from collections.abc import Collection, Sequence
from typing import Any, Self

import numpy as np
import regex

from gru_research.core.errors import UserError
from gru_research.core.symbols import SPECIALS
from gru_research.core.text import clean

JOINER = "￭"  # No space on this side of the piece.
SPACE = "▁"  # A space.
# Where the text itself holds a mark, a character stands in for it that NFC, and so `clean`, never leaves in text.
_JOINER_STAND_IN, _SPACE_STAND_IN = "\u1fef", "\u1ffd"
# For SentencePiece. The coverage is its own default, which drops the rarest characters.
_ENOUGH_SUBWORDS, _LEAST_SHARE_OF_LETTERS, _COVERAGE = 2000, 0.1, 0.9995

_UNSPACED = (
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
    r"\u3001-\u303f\u30fb\u30fc\uff01-\uff9f]"
)
_LETTERS = rf"[[\p{{L}}\p{{N}}]--{_UNSPACED}][[\p{{L}}\p{{N}}\p{{M}}\u00ad\u200c\u200d]--{_UNSPACED}]*"
# Inner hyphens, decimals and escapes such as &apos;s stay whole, as Moses leaves them.
_WORD = rf"(?:&#?[a-z0-9]+;(?:{_LETTERS})?|{_LETTERS})(?:(?:-|(?<=\d)[.,](?=\d)){_LETTERS})*"
_ATOMS = regex.compile(rf"((?:{_UNSPACED}(?!\p{{M}}))+)|({_WORD})|(\.+|-+|@-@|\X)", regex.V1)
_UNSPACED_CHARACTER = regex.compile(_UNSPACED, regex.V1)
# For `words` a wider class only costs time, so this one is written for `re`, which is the faster.
_SPACE_BEFORE_UNSPACED = re.compile(" (?=[^\0-\u02e9\u02ec-\u0dff\u10a0-\u177f\u1e00-\u2bff\uac00-\ud7a3])")
# Thai consonants, Chinese and Japanese punctuation, kana, the usual Chinese characters, and full-width forms.
_COMMON_UNSPACED = (
    (0xE01, 0xE2E),
    (0x3001, 0x3002),
    (0x3041, 0x3096),
    (0x30A1, 0x30FC),
    (0x4E00, 0x9FFF),
    (0xFF01, 0xFF5E),
)


def bare(piece: str) -> str:
    """A piece without the marks that say how it is spaced."""
    return piece.strip(JOINER + SPACE)


def evenly_spaced(sentences: Sequence[str], most: int) -> Sequence[str]:
    """A sample of up to `most` sentences."""
    return sentences[:: len(sentences) // most + 1]


@functools.lru_cache(1 << 16)
def _is_unspaced(piece: str) -> bool:
    return bool(_UNSPACED_CHARACTER.match(bare(piece)))


@functools.cache
def _common_unspaced() -> np.ndarray:
    """By code point."""
    table = np.zeros(sys.maxunicode + 1, bool)
    for first, last in _COMMON_UNSPACED:
        table[first : last + 1] = True
    return table


class Tokenizer:
    """The `space` tokenizer, which cuts at spaces alone, and the base of the others."""

    name = "space"

    @classmethod
    def learn(cls, sentences: Sequence[str], size: int) -> Self:
        """A tokenizer fitted to `sentences`, for a vocabulary of about `size` pieces."""
        return cls()

    def state(self) -> dict[str, Any]:
        """The constructor's arguments, fit for JSON."""
        return {}

    def inventory(self) -> list[str]:
        """Pieces that it may produce even if the training text has none of them."""
        return []

    def split(self, text: str) -> list[str]:
        """The pieces of cleaned text."""
        return self._split(text.replace(JOINER, _JOINER_STAND_IN).replace(SPACE, _SPACE_STAND_IN))

    # A large text is tokenised in parts that recur, each of which `split` sees only once.

    def starts(self, characters: np.ndarray) -> np.ndarray | None:
        """If most characters are pieces: whether a part may start at each of these code points. Otherwise None."""
        return None

    def words(self, lines: str) -> list[str]:
        """Where `starts` is None, the parts of cleaned lines. Each line feed is one."""
        return lines.replace("\n", " \n ").split(" ")

    def join(self, pieces: Sequence[str]) -> str:
        """The text of `pieces`, which may come in any order, and some from another tokenizer."""
        return " ".join(self._unmarked(pieces).split())

    def normalise(self, line: str) -> str:
        """What a language model sees of a line."""
        return clean(line)

    def spell(self, pieces: Sequence[str]) -> str:
        """The inverse of `split`, for what `normalise` gives."""
        return self.join(pieces)

    def _unmarked(self, pieces: Sequence[str]) -> str:
        text = self._join(pieces).replace(JOINER, "").replace(SPACE, " ")
        return text.replace(_JOINER_STAND_IN, JOINER).replace(_SPACE_STAND_IN, SPACE)

    def _split(self, text: str) -> list[str]:
        return text.split()

    def _join(self, pieces: Sequence[str]) -> str:
        return " ".join(pieces)


class Characters(Tokenizer):
    """One piece for each code point. A language model keeps every space and tab."""

    name = "char"

    def normalise(self, line: str) -> str:
        return unicodedata.normalize("NFC", line)

    def spell(self, pieces: Sequence[str]) -> str:
        return self._unmarked(pieces)

    def starts(self, characters: np.ndarray) -> np.ndarray:
        return np.ones(len(characters), bool)

    def _split(self, text: str) -> list[str]:
        return list(text.replace(" ", SPACE))

    def _join(self, pieces: Sequence[str]) -> str:
        return "".join(pieces)


class Words(Tokenizer):
    """Words and punctuation; in scripts written without spaces, one piece for each character.

    Neighbours are taken to be spaced unless both are in such a script or, in a language that is `unspaced` as a whole,
    either is. Only exceptions are marked, and never on a word, so a word has one id wherever it stands.
    """

    name = "word"

    def __init__(self, unspaced: bool = False) -> None:
        self._unspaced = unspaced
        self._split_chunk = functools.lru_cache(1 << 15)(self._atoms)

    @classmethod
    def learn(cls, sentences: Sequence[str], size: int) -> Self:
        text = " ".join(evenly_spaced(sentences, 1000))
        return cls(unspaced=len(_UNSPACED_CHARACTER.findall(text)) > 2 * text.count(" "))

    def state(self) -> dict[str, Any]:
        return {"unspaced": self._unspaced}

    def starts(self, characters: np.ndarray) -> np.ndarray | None:
        if not self._unspaced:
            return None
        # Such a character touches the one before it. After anything unusual, the two may be one piece.
        is_common = _common_unspaced()[characters]
        is_usual = is_common | ((characters > ord(" ")) & (characters <= ord("~")))
        return is_common & np.roll(is_usual, 1)

    def words(self, lines: str) -> list[str]:
        # A space before an unspaced script may be a piece, so it stays inside its part, as a tab.
        return super().words(_SPACE_BEFORE_UNSPACED.sub("\t", lines))

    def _touch(self, left: str, right: str) -> bool:
        if self._unspaced:
            return _is_unspaced(left) or _is_unspaced(right)
        return _is_unspaced(left) and _is_unspaced(right)

    def _atoms(self, chunk: str) -> list[str]:
        pieces: list[str] = []
        for run, word, other in _ATOMS.findall(chunk):
            new = list(run) or [word or other]
            if pieces and not self._touch(pieces[-1], new[0]):
                if word:
                    pieces[-1] += JOINER
                else:
                    new[0] = JOINER + new[0]
            pieces += new
        return pieces

    def _split(self, text: str) -> list[str]:
        pieces: list[str] = []
        may_touch = not text.isascii()
        for chunk in text.split():
            # Most chunks are plain words, which need neither the pattern nor a place in its cache.
            new = [chunk] if chunk.isascii() and chunk.isalnum() else self._split_chunk(chunk)
            if may_touch and pieces and self._touch(pieces[-1], new[0]):
                pieces.append(SPACE)
            pieces += new
        return pieces

    def _join(self, pieces: Sequence[str]) -> str:
        return "".join(
            right if left.endswith(JOINER) or right.startswith(JOINER) or self._touch(left, right) else " " + right
            for left, right in zip(["", *pieces], pieces, strict=False)
        )


class SentencePiece(Tokenizer):
    """Byte-pair encoding (Sennrich et al. 2016) by the SentencePiece library, with no normalisation."""

    name = "sentencepiece"
    _MOST_SENTENCES = 200_000
    _MOST_CHARACTERS = 1000  # The trainer skips longer lines, and is slow on long unspaced ones.

    def __init__(self, model: str) -> None:
        self._model = model

    @functools.cached_property
    def _processor(self) -> Any:
        import sentencepiece

        return sentencepiece.SentencePieceProcessor(model_proto=base64.b64decode(self._model))

    @classmethod
    def learn(cls, sentences: Sequence[str], size: int) -> Self:
        import sentencepiece

        if size <= 0:
            raise UserError("The sentencepiece tokenizer needs a size: set data.vocab_size, for example to 8000.")
        sample = [sentence[: cls._MOST_CHARACTERS] for sentence in evenly_spaced(sentences, cls._MOST_SENTENCES)]
        coverage, alphabet = _fit_alphabet("".join(sample), size)
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sample),
            model_writer=model,
            model_type="bpe",
            # It counts an unknown piece of its own, and refuses a size below the alphabet's.
            vocab_size=max(size, alphabet + 1) + 1,
            hard_vocab_limit=False,
            character_coverage=coverage,
            normalization_rule_name="identity",
            unk_piece="\ufeff",  # Not in cleaned text, so a literal <unk> is learnt like any other.
            bos_id=-1,
            eos_id=-1,
            num_threads=1,
            minloglevel=2,
        )
        return cls(base64.b64encode(model.getvalue()).decode())

    def state(self) -> dict[str, Any]:
        return {"model": self._model}

    def inventory(self) -> list[str]:
        return self._processor.id_to_piece(list(range(1, len(self._processor))))

    def _split(self, text: str) -> list[str]:
        return self._processor.encode(text, out_type=str)

    def _join(self, pieces: Sequence[str]) -> str:
        return "".join(pieces)


def _fit_alphabet(text: str, size: int) -> tuple[float, int]:
    """The share of `text` whose characters SentencePiece is to keep, and how many those are at most.

    Each character takes one of the `size` pieces. Thousands of Chinese ones can leave no room for subwords, and a
    language that is written in letters then falls apart into them.
    """

    def is_wide(character: str) -> bool:
        return unicodedata.east_asian_width(character) in "WF"

    def needed(alphabet: Collection[str]) -> int:
        return len(alphabet) + min(sum(map(is_wide, alphabet)), _ENOUGH_SUBWORDS)

    alphabet = set(text)
    if needed(alphabet) <= size or not any(map(is_wide, alphabet)):
        return 1.0, len(alphabet)
    counts = collections.Counter(text)
    if sum(n for x, n in counts.items() if x.isalpha() and not is_wide(x)) < _LEAST_SHARE_OF_LETTERS * len(text):
        return 1.0, len(alphabet)
    characters, seen = zip(*counts.most_common(), strict=True)
    common = characters[: bisect.bisect_left(list(itertools.accumulate(seen)), _COVERAGE * len(text)) + 1]
    if needed(common) > size:
        raise UserError(
            f"The text has {len(common):,} common characters, which leave a sentencepiece vocabulary of "
            f"{size + len(SPECIALS):,} no room for subwords: words would be spelled letter by letter. Set "
            f"data.vocab_size={needed(common) + len(SPECIALS)} or more, or give each language a vocabulary of its own."
        )
    return _COVERAGE, len(common)


TOKENIZERS = {kind.name: kind for kind in (Words, Tokenizer, Characters, SentencePiece)}
