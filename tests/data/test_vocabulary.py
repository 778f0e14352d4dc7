import random
import re
import sys

import pytest
from etils import epath

from gru_research.core.errors import UserError
from gru_research.core.symbols import EOS, UNK
from gru_research.core.text import clean
from gru_research.data import numbering, tokenizers
from gru_research.data.config import DataConfig
from gru_research.data.corpus import load_corpus
from gru_research.data.tokenizers import TOKENIZERS, Words
from gru_research.data.vocabulary import SPECIALS, Vocabulary

FRAGMENTS = [
    *"ab Zé1２.,-'\"(&;#@<>￭▁我猫。「のー“กัिक\u200d\u0301\ufe0f\u1fef\u1ffd\u0600한",
    *["  ", " ", "<unk>", "</s>", "&amp;", "👨‍👩‍👧", "🇯🇵", "葛\U000e0100", "@-@"],
]


def noise(count, seed):
    rng = random.Random(seed)
    return [clean("".join(rng.choices(FRAGMENTS, k=rng.randrange(12)))) for _ in range(count)]


@pytest.mark.parametrize("name", [*TOKENIZERS, "unspaced"])
def test_every_tokenizer_is_reversible(name):
    tokenizer = Words(unspaced=True) if name == "unspaced" else TOKENIZERS[name].learn(noise(200, 0), 80)
    for text in noise(3000, 1):
        pieces = tokenizer.split(text)
        assert tokenizer.join(pieces) == text
        assert " ".join(pieces).split() == pieces


@pytest.mark.parametrize(
    ("unspaced", "text", "pieces"),
    [
        (False, 'He said, "no."', 'He said ￭, "￭ no ￭. ￭"'),
        (False, "a man &apos;s t-shirt costs 3.50 , or ...", "a man &apos;s t-shirt costs 3.50 , or ..."),
        (False, "हिन्दी भाषा। 한국어 👍🏽👨‍👩‍👧", "हिन्दी भाषा ￭। 한국어 👍🏽 ￭👨‍👩‍👧"),
        (True, "Tom有3只猫。", "Tom 有 3 只 猫 。"),
        (True, "コーヒーを 飲む", "コ ー ヒ ー を ▁ 飲 む"),
    ],
)
def test_words(unspaced, text, pieces):
    assert Words(unspaced).split(text) == pieces.split()


def test_replaced_words_are_spaced_as_the_target_language_is(files):
    chinese, english = load_corpus(files(["我有一只猫。"], ["I have a cat."])).vocabularies
    assert english.detokenize(["a", "猫", "and", "<unk>", "▁Haus", "￭."]) == "a 猫 and <unk> Haus."
    assert chinese.detokenize(["我", "<unk>", "和", "Tom", "。"]) == "我<unk>和Tom。"


@pytest.mark.parametrize("name", TOKENIZERS)
def test_ids_follow_real_counts_and_survive_saving(name, files, tmp_path, capfd):
    text, size = [line for line in noise(300, 2) if line], 80 if name == "sentencepiece" else 30
    vocabulary = load_corpus(files(text, text, tokenizer=name, vocab_size=size)).target_vocabulary
    assert capfd.readouterr() == ("", "")
    ids = [i for line in text for i in [*vocabulary.ids(vocabulary.tokenize(line)), EOS]]
    assert len(vocabulary) == size
    assert vocabulary.counts.tolist() == [ids.count(i) for i in range(size)]
    assert vocabulary.counts[4:].tolist() == sorted(vocabulary.counts[4:], reverse=True)

    (tmp_path / "target.vocabulary.json").write_text(vocabulary.to_json(), "utf-8")
    loaded = Vocabulary.load(epath.Path(tmp_path), "target")
    assert loaded.fingerprint == vocabulary.fingerprint
    assert [loaded.tokenize(line) for line in text] == [vocabulary.tokenize(line) for line in text]


@pytest.mark.parametrize("name", TOKENIZERS)
def test_text_cannot_spell_a_special_id(name, files):
    line = " ".join(SPECIALS)
    corpus = load_corpus(files([line], ["plain"], tokenizer=name))
    assert corpus.train.source.ids.min() >= len(SPECIALS)
    assert set(corpus.target_vocabulary.ids(SPECIALS)) == {UNK}


def test_sentencepiece_is_deterministic():
    first, second = (TOKENIZERS["sentencepiece"].learn(noise(300, 0), 200) for _ in range(2))
    assert first.state() == second.state()


def test_format_1_opens_and_damage_is_named(tmp_path):
    path = tmp_path / "source.vocabulary.json"
    path.write_text(
        '{"format": 1, "tokenizer": "word", "state": {"unspaced": false},'
        ' "tokens": ["<pad>", "<unk>", "<s>", "</s>", "hi", "\\uffed!"], "counts": [0, 0, 0, 1, 1, 1]}'
    )
    vocabulary = Vocabulary.load(epath.Path(tmp_path), "source")
    assert vocabulary.ids(vocabulary.tokenize("hi you!")) == [4, UNK, 5]
    path.write_text(path.read_text()[:50])
    with pytest.raises(UserError, match=r"source\.vocabulary\.json"):
        Vocabulary.load(epath.Path(tmp_path), "source")


@pytest.mark.parametrize("name", [*TOKENIZERS, "unspaced"])
def test_a_text_in_parts_has_the_pieces_of_its_sentences(name, monkeypatch):
    monkeypatch.setattr(numbering, "_MOST_PARTS", 500)
    tokenizer = Words(unspaced=True) if name == "unspaced" else TOKENIZERS[name].learn(noise(200, 0), 80)
    numberer, blocks = numbering.Numbering(tokenizer), [noise(500, seed) for seed in range(6)]
    numbered = [numberer.number(block) for block in blocks]
    pieces, _ = numberer.finish()
    for block, found in zip(blocks, numbered, strict=True):
        assert [[pieces[i] for i in found[row]] for row in range(len(found))] == list(map(tokenizer.split, block))


def test_the_quick_classes_of_characters_agree_with_the_exact_one():
    everything = "".join(map(chr, range(sys.maxunicode + 1)))
    unspaced = tokenizers._UNSPACED_CHARACTER.findall(everything)
    assert len(tokenizers._SPACE_BEFORE_UNSPACED.findall(" " + " ".join(unspaced))) == len(unspaced)
    assert set(map(chr, tokenizers._common_unspaced().nonzero()[0])) <= set(unspaced)


def test_an_alphabet_that_fills_the_vocabulary_is_refused_with_a_size_that_works(cases):
    config = DataConfig(train_file=cases / "large_alphabet.tsv", tokenizer="sentencepiece", joint_vocabulary=True)
    with pytest.raises(UserError, match="letter by letter") as refusal:
        load_corpus(config.override({"vocab_size": 250}))
    size = re.search(r"data.vocab_size=(\d+)", str(refusal.value))[1]
    english = load_corpus(config.override({"vocab_size": size})).target_vocabulary
    assert len(english.tokenize("The café on the corner opens at seven.")) < 12
    # Alone, Chinese loses nothing by being spelled out.
    assert len(load_corpus(config.override({"vocab_size": 250, "joint_vocabulary": False})).source_vocabulary) == 250


def test_the_rarest_characters_make_room_for_subwords(files):
    rare = ["".join(chr(0x4E00 + 10 * row + i) for i in range(10)) for row in range(8)]
    english = ["the quick brown fox jumps over the lazy dog"] * 5000 + rare
    vocabulary = load_corpus(
        files(english, english, tokenizer="sentencepiece", vocab_size=100, holdout=0)
    ).vocabularies[0]
    assert len(vocabulary) <= 100 and len(vocabulary.tokenize(english[0])) == 9
