"""A generated Chinese-to-English corpus, so that the default run needs no download.

The English is a function of the Chinese, but not word for word: times, places and relative clauses move behind what
they modify, questions invert, measure words vanish, and number, case and tense appear as inflection.

    昨天那位老师在市场买了两只黑猫吗？  Did that teacher buy two black cats at the market yesterday?
"""

import functools
import itertools
import random
from collections.abc import Sequence
from typing import NamedTuple

from gru_research.data import lexicon
from gru_research.data.pairs import TextPairs

SIZES = {"test": 500, "valid": 300, "train": 20_000}


class _Phrase(NamedTuple):
    chinese: str
    english: str
    third_singular: bool = True


def numeral(value: int) -> tuple[str, str]:
    """A number from 1 to 99, as it stands before a measure word and in English."""
    tens, units = divmod(value, 10)
    digits = lexicon.CHINESE_DIGITS
    chinese = "两" if value == 2 else (digits[tens] if tens > 1 else "") + ("十" if tens else "") + digits[units]
    if value < 20:
        return chinese, lexicon.ENGLISH_UNITS[value]
    return chinese, lexicon.ENGLISH_TENS[tens] + (f" {lexicon.ENGLISH_UNITS[units]}" if units else "")


@functools.cache
def _zipf(count: int) -> list[float]:
    return list(itertools.accumulate(1 / (rank + 2) for rank in range(count)))


class _Grammar:
    def __init__(self) -> None:
        self._random = random.Random(0)

    def _chance(self, probability: float) -> bool:
        return self._random.random() < probability

    def _pick[T](self, options: Sequence[T]) -> T:
        return self._random.choices(options, cum_weights=_zipf(len(options)))[0]

    def _noun_phrase(self, kind: str, simple: bool = False) -> _Phrase:
        noun, measure, one, *irregular = self._pick(lexicon.NOUNS[kind])
        many = irregular[0] if irregular else one + "s"
        if not simple and self._chance(0.3):
            chinese, english = self._pick(lexicon.ADJECTIVES[kind])
            noun, one, many = chinese + noun, f"{english} {one}", f"{english} {many}"
        match self._pick(["number", "this", "a", "owned", "these"]):
            case "number":
                chinese, english = numeral(self._pick(range(2, 100 if self._chance(0.4) else 11)))
                return _Phrase(chinese + measure + noun, f"{english} {many}", False)
            case "this":
                chinese, english = self._pick([("这", "this"), ("那", "that")])
                return _Phrase(chinese + measure + noun, f"{english} {one}")
            case "a":
                article = "an" if one.startswith((*"aeiou", "honest")) else "a"
                return _Phrase(f"一{measure}{noun}", f"{article} {one}")
            case "owned":
                chinese, *_, english = self._pick(lexicon.PRONOUNS)
                return _Phrase(f"{chinese}的{noun}", f"{english} {one}")
            case _:
                chinese, english = self._pick([("这些", "these"), ("那些", "those")])
                return _Phrase(chinese + noun, f"{english} {many}", False)

    def _subject(self) -> _Phrase:
        match self._pick(["noun", "pronoun", "name", "relative"]):
            case "noun":
                return self._noun_phrase("person")
            case "pronoun":
                chinese, english, *_ = self._pick(lexicon.PRONOUNS)
                return _Phrase(chinese, english, english in ("he", "she"))
            case "name":
                chinese, english = self._pick(lexicon.NAMES)
                return _Phrase(chinese, english)
            case _:
                verb, kinds, *_, past = self._pick(lexicon.VERBS)
                thing = self._noun_phrase(self._pick(kinds.split(",")), simple=True)
                noun, _, one, *_ = self._pick(lexicon.NOUNS["person"])
                return _Phrase(f"{verb}了{thing.chinese}的{noun}", f"the {one} who {past} {thing.english}")

    def _object(self, kind: str, subject: _Phrase) -> _Phrase:
        if kind == "person" and self._chance(0.4):
            chinese, _, english, _ = self._pick(lexicon.PRONOUNS)
            if chinese[0] != subject.chinese[0]:  # "I help me" would need a reflexive.
                return _Phrase(chinese, english)
        return self._noun_phrase(kind)

    def sentence(self) -> tuple[str, str]:
        subject = self._subject()
        verb, kinds, base, third, past = self._pick(lexicon.VERBS)
        thing = self._object(self._pick(kinds.split(",")), subject)
        tense = self._pick(["past", "present", "future"])
        mood = "statement" if self._chance(0.6) else self._pick(["question", "negation"])
        time = self._pick(lexicon.TIMES[tense]) if self._chance(0.35) else ["", ""]
        place = self._pick(lexicon.PLACES) if self._chance(0.3) else ["", ""]

        negation = ("没" if tense == "past" else "不") if mood == "negation" else ""
        chinese = [
            *([time[0], subject.chinese] if self._chance(0.5) else [subject.chinese, time[0]]),
            negation,
            "会" if tense == "future" else "",
            place[0] and "在" + place[0],
            verb,
            "了" if tense == "past" and not negation else "",
            thing.chinese,
            "吗？" if mood == "question" else "。",
        ]

        auxiliary, finite = {
            "past": ("did", past),
            "present": ("does", third) if subject.third_singular else ("do", base),
            "future": ("will", f"will {base}"),
        }[tense]
        opening = {
            "statement": [subject.english, finite],
            "question": [auxiliary, subject.english, base],
            "negation": [subject.english, auxiliary, "not", base],
        }[mood]
        english = " ".join(filter(None, [*opening, thing.english, place[1], time[1]]))
        return "".join(chinese), english[0].upper() + english[1:] + ("?" if mood == "question" else ".")


def generate() -> dict[str, TextPairs]:
    """The same corpus every time. No sentence of either language occurs twice."""
    grammar, by_english = _Grammar(), dict[str, str]()
    while len(by_english) < sum(SIZES.values()):
        chinese, english = grammar.sentence()
        by_english.setdefault(english, chinese)
    source, target = iter(by_english.values()), iter(by_english)
    return {
        split: TextPairs(list(itertools.islice(source, size)), list(itertools.islice(target, size)))
        for split, size in SIZES.items()
    }
