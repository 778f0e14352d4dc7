import random

import pytest

from gru_research.core.text import clean
from gru_research.data.corpus import load_corpus
from gru_research.data.profile import Profile
from gru_research.data.splitting import join_sentences, split_sentences


@pytest.mark.parametrize(
    "marked",
    [
        "It rains.| We stay!| Do you?| Yes.",
        "i came home.| then i left",
        "He came yesterday.| then he left.",
        "a man runs .| two dogs play !| why ?",
        'She said, "Go home."| He went.| "Why?" he asked.',
        "Mr. Smith and Dr. J. R. Jones paid $3.50, e.g. for tea etc. and cake.| See Fig. 2 and No. 5.",
        "Am 3. März kam z. B. Prof. Meier.| „Wirklich?“| Ja.",
        "I am 25.| She took plan B.| We met at 5 p.m.| The U.S. Army and Dr. He came.| Er ist 30.| Sie kam.",
        "1. The lid opens.| 2. The tea is by J. A. Smith.",
        "Hi!|How are you?|Fine.| See a.org/page?Query and os.Path now.",
        "I came home.|She was out.| Er kam.|Sie ging.| See www.The.org and Mr.Smith now.",
        "これは本だ．|値は３．５だ．",
        "It costs 250.| That is a lot.",
        "« Viens ! »| Il est venu.| ¿Qué?| ¡Nada!",
        "Well... maybe (it is late. Very late) we go.| See example.org/a.b?c=D now.",
        "他来了。|你呢？|“走吧！”|好。",
        "他来了.|你呢?|价格是3.5元",
        "「行こう。」と言った。|雨（小雨。霧）だ。",
        "वह आया।| वह गया।",
        "هل جاء؟| نعم.| حسنا",
        "1. Open the lid.| 2. Pour.",
        "... and so on",
        "",
    ],
)
def test_sentences_are_found(marked):
    assert split_sentences(marked.replace("|", "")) == [part.strip() for part in marked.split("|")]


def test_nothing_is_lost_and_no_sentence_is_empty():
    rng, fragments = random.Random(0), [*'..!?…。？"“”()（）「」»,3Aa我と  ', "Word", "Dr", "longer"]
    for line in filter(None, (clean("".join(rng.choices(fragments, k=rng.randrange(15)))) for _ in range(5000))):
        sentences = split_sentences(line)
        assert all(sentences) and "".join(sentences).replace(" ", "") == line.replace(" ", "")


def test_translations_are_joined_as_their_language_is_written():
    assert join_sentences(["It rains.", "", "We stay."]) == "It rains. We stay."
    assert join_sentences(["下雨了。", "“走吧！”", "Tom来了。"]) == "下雨了。“走吧！”Tom来了。"
    assert join_sentences(["下雨 了 。", "走 吧 。"]) == "下雨 了 。 走 吧 。"


@pytest.mark.parametrize("tokenizer", ["word", "space", "char"])
def test_a_corpus_shows_whether_it_has_paragraphs_and_so_does_its_vocabulary(tokenizer, files):
    sentences = [f"The dog ran {n}00 miles home." for n in range(1, 31)]
    paragraphs = [" ".join(sentences[n : n + 3]) for n in range(28)]
    for lines in (sentences, paragraphs):
        corpus = load_corpus(files(lines, lines, tokenizer=tokenizer))
        assert corpus.profile.has_paragraphs is (lines is paragraphs)
        assert Profile.estimate(corpus.source_vocabulary).has_paragraphs is (lines is paragraphs)


def test_abbreviations_are_learnt_from_the_corpus():
    profile = Profile.of(
        ["Ask Avv. Rossi now.", "Go now.", "Come home.", "Go home. Now.", "Stay."] * 3 + ["Hm"] * 9, ()
    )
    assert profile.abbreviations == ["avv"]
    assert split_sentences("Call Avv. Bianchi. Go.", profile.abbreviations) == ["Call Avv. Bianchi.", "Go."]
