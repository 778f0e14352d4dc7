"""What the name of a column says about its sentences: their side, their language, and who wrote them."""

import functools
import re
from typing import Literal, NamedTuple

Side = Literal["source", "target", "hypothesis"]

_SIDES: dict[str, Side] = {
    **dict.fromkeys(("source", "sources", "src", "input", "inputs", "original", "quelle", "原文"), "source"),
    **dict.fromkeys(("target", "targets", "tgt", "trg", "output", "outputs", "ziel", "译文", "訳文"), "target"),
    **dict.fromkeys(("reference", "references", "ref", "translation", "translated", "übersetzung"), "target"),
    **dict.fromkeys(("hypothesis", "hypotheses", "hyp", "prediction", "predictions"), "hypothesis"),
}
_TEXT = frozenset({"text", "texts", "sentence", "sentences", "segment", "string", "utterance", "word", "words"})
# The last word in the name of a column that describes the sentences, such as `source_lang`.
_NOTES = frozenset(
    {"id", "idx", "index", "key", "number", "score", "lang", "language", "locale", "url", "domain", "length", "label"}
    | {"attribution", "license", "licence", "author", "date", "file", "split", "note", "notes", "comment"}
)
# Languages' names are known in these, besides their codes.
_NAMED_IN = ("en", "de", "fr", "es", "pt", "it", "ru", "zh", "ja", "ko")
_USUAL = {
    "cn": "zh",
    "jp": "ja",
    "mandarin": "zh",
    "汉语": "zh",
    "英文": "en",
    "日文": "ja",
    "德文": "de",
    "法文": "fr",
}
_MOST_WORDS = 4


class Heading(NamedTuple):
    """The parts of a name such as `reference de-CH by A`. Each is empty unless the name has it.

    Attributes:
        language: The shortest ISO 639 code.
        variety: The words after the language, such as a region or a script.
        is_note: Whether the column is about the sentences, like their ids.
        is_usual: Whether the whole name is one that a column of sentences would have, and so no sentence.
    """

    side: Side | None = None
    language: str = ""
    variety: tuple[str, ...] = ()
    author: str = ""
    is_note: bool = False
    is_usual: bool = False

    @property
    def tag(self) -> str:
        """The language and its variety, as in `pt-br`."""
        return "-".join([self.language, *self.variety])

    def is_in(self, wanted: "Heading") -> bool:
        """Whether it has the language of `wanted`, and no other variety."""
        same_variety = not self.variety or set(wanted.variety) <= set(self.variety)
        return bool(wanted.language) and self.language == wanted.language and same_variety


def parse_heading(name: str) -> Heading:
    """Reads names such as `en`, `German`, `src_text`, `Source (pt-BR)` and `translation.deu_Latn`."""
    name, _, author = name.partition(" by ")
    # Hugging Face nests both languages under this key.
    nested = re.sub(r"^translations?\.", "", name, flags=re.IGNORECASE)
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", nested).casefold())
    if not 0 < len(words) <= _MOST_WORDS or re.search(r"[,!?。，！？]|\.$", name):
        return Heading()
    if words[-1] in _NOTES and words != ["id"]:
        return Heading(is_note=True)
    side = next((_SIDES[word] for word in words if word in _SIDES), None)
    rest = [word for word in words if word not in _SIDES and word not in _TEXT]
    language = _language(rest[0]) if rest else ""
    if rest and nested != name and len(rest[0]) <= 3:
        language = language or rest[0]
    # A variety is joined to a code, as in `zh-CN`, or stands in brackets. "It is" names no Italian.
    is_usual = not rest or (bool(language) and (len(rest) == 1 or " " not in name or name.endswith(")") or bool(side)))
    # An `original_target` is neither the usual source nor the usual target.
    has_two_sides = {"source", "target"} <= {_SIDES.get(word) for word in words}
    if has_two_sides or not is_usual:
        return Heading(side, author=author)
    return Heading(side, language, tuple(rest[1:]), author, is_usual=True)


def _language(word: str) -> str:
    """The code of the language that `word` names, by the Unicode CLDR."""
    if word in _USUAL:
        return _USUAL[word]
    if word.isascii() and len(word) <= 3 and word in _codes():
        return _codes()[word]
    return next((names[word] for names in map(_names, _NAMED_IN) if word in names), "")


@functools.cache
def _codes() -> dict[str, str]:
    import babel.core

    aliases = {old: new.partition("_")[0] for old, new in babel.core.get_global("language_aliases").items()}
    return {code: code for code in _names("en").values()} | aliases


@functools.cache
def _names(locale: str) -> dict[str, str]:
    import babel

    return {name.casefold(): code for code, name in babel.Locale(locale).languages.items() if "_" not in code}
