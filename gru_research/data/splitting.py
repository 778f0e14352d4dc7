"""Cuts a line into sentences, and joins their translations. No language needs to be named."""

import collections
from collections.abc import Collection, Iterable, Sequence

import regex

_UNSPACED_ENDS = "。！？｡"
END_MARKS = f".．!?…؟।॥።։۔។။{_UNSPACED_ENDS}"

# Marks that end a sentence, and what closes with them. Tokenised and French text put a space between the two.
_END = regex.compile(
    rf"""(?P<marks>[{END_MARKS}]+(?:\ [{END_MARKS}]+)*)
    (?P<closers>(?:[\p{{Pe}}\p{{Pf}}]|["'“‘«](?=[\ \p{{P}}]|$)|\ [»)](?=\ |$))*)""",
    regex.VERBOSE,
)
_WORD_BEFORE = regex.compile(r"(?r)[\w.'’-]*")
_CJK = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]")
_FIRST_LETTER = regex.compile(r"[^\p{L}\p{N},;:，、]*+([\p{L}\p{N}])")
# Initials, `e.g`, and ordinal numbers as in `3. März`.
_SHORT_FORM = regex.compile(r"[\p{Lu}\p{Ll}]|(\p{L}{1,2}\.)+\p{L}{1,2}|\d{1,2}")
# Such as `Mr` and `bzw`.
_WITHOUT_A_VOWEL = regex.compile(r"[b-df-hj-np-tv-xzB-DF-HJ-NP-TV-XZ][b-df-hj-np-tv-xz]+")
# These have a capital only where they start a sentence, so they show that a short form before them ended one.
_OPENERS = """I He She It We You They The This That There These My His Her Our But And Then What How Why Do Is
    Ich Er Sie Es Wir Der Die Das Ein Eine Aber Und Dann Je Il Elle Nous Vous Ils Mais Yo Él Ella Pero""".split()  # noqa: SIM905
_OPENER = rf"(?:{'|'.join(_OPENERS)})[ '’,]"
_OPENING = regex.compile(f" {_OPENER}")
# As in `Hi!How are you?`, but not in an address. After a full stop it takes an opener, for names such as `os.Path`.
_SPACE_LEFT_OUT = regex.compile(
    rf"(?<=(?:^|[ !?])\p{{L}}*\p{{Ll}})(?:[!?]+\p{{Lu}}[\p{{Ll}}'’]*+(?:[ ,.!?]|$)|\.{_OPENER})"
)
_ABBREVIATIONS = frozenset(
    """prof gen gov sen rev col capt hon pres messrs inc corp co bros dept univ fig vol approx est ca al ave
    jan feb apr aug sep sept oct okt nov dec dez abs usw evtl inkl mio sog mme mlle sra srta sig dott ing ул им см
    """.split()  # noqa: SIM905
)
_LEAST_COUNT, _LONGEST_ABBREVIATION = 3, 6


def split_sentences(line: str, abbreviations: Collection[str] = ()) -> list[str]:
    """The sentences of a cleaned line, which together hold all of it. `abbreviations` add to the usual ones."""
    sentences, start, has_capitals = [], 0, line != line.lower()
    for end in _END.finditer(line):
        if _ends_sentence(line, start, end, abbreviations, has_capitals):
            sentences.append(line[start : end.end()].strip())
            start = end.end()
    return [*sentences, line[start:].strip()]


def _ends_sentence(line: str, start: int, end: "regex.Match[str]", known: Collection[str], has_capitals: bool) -> bool:
    """Whether the sentence that began at `start` stops at the marks `end`."""
    following = _FIRST_LETTER.match(line, end.end())
    if following is None or not _FIRST_LETTER.search(line, start, end.start()) or _is_in_brackets(line, start, end):
        return False
    marks, closers, letter = end["marks"], end["closers"], following[1]
    if marks[-1] in _UNSPACED_ENDS:
        # In Japanese, a particle after a quotation carries the sentence on.
        return not (closers and regex.match(r"\p{Hiragana}", letter))
    word = _WORD_BEFORE.match(line, start, end.start())[0]  # type: ignore[index]
    if line[end.end()] != " ":
        # Chinese that is typed with Latin marks, or a space that was left out.
        is_chinese = bool(_CJK.match(letter) and _CJK.match(word[-1:])) and marks in ".．!?"
        return is_chinese or bool(_SPACE_LEFT_OUT.match(line, end.start()))
    if marks == "." and not closers:
        if _SHORT_FORM.fullmatch(word):
            # In `2. The rest`, the number is that of an item.
            return line[start : end.start()].strip() != word and bool(_OPENING.match(line, end.end()))
        is_numbered = word.lower() in ("no", "art") and letter.isdigit()
        if is_numbered or _WITHOUT_A_VOWEL.fullmatch(word) or word.lower() in _ABBREVIATIONS or word.lower() in known:
            return False
    if not letter.islower():
        return True
    # Before a small letter it takes more: no quotation or ellipsis, and no word that could be an abbreviation.
    is_plain = not closers and "…" not in marks and ".." not in marks
    return is_plain and (marks != "." or not has_capitals or not word or len(word) >= _LONGEST_ABBREVIATION - 1)


def _is_in_brackets(line: str, start: int, end: "regex.Match[str]") -> bool:
    """Whether round brackets are open there, and close later."""
    for opening, closing in ("()", "（）"):
        if line.rfind(opening, start, end.end()) > line.rfind(closing, start, end.end()):
            close = line.find(closing, end.end())
            if close >= 0 and opening not in line[end.end() : close]:
                return True
    return False


def learn_abbreviations(sentences: Iterable[str]) -> list[str]:
    """The short words that, in lines of one sentence, mostly have a full stop and hardly ever end the line."""
    bare, inner, final = (collections.Counter[str]() for _ in range(3))
    for sentence in sentences:
        *words, last = sentence.lower().split(" ")
        bare.update(words)
        inner.update(word[:-1] for word in words if word[-1:] == "." and len(word) <= _LONGEST_ABBREVIATION + 1)
        final[last.rstrip(".")] += 1
    return sorted(
        word for word, n in inner.items() if word.isalpha() and n >= max(_LEAST_COUNT, bare[word], 10 * final[word])
    )


def join_sentences(sentences: Sequence[str]) -> str:
    """One line. Chinese and Japanese take no space after a sentence, unless their words are spaced too."""
    line = ""
    for sentence in filter(None, sentences):
        is_unspaced = regex.search(rf"(?r)(?<! )[{_UNSPACED_ENDS}]\p{{P}}*$", line[-8:])
        line += sentence if is_unspaced or not line else f" {sentence}"
    return line
