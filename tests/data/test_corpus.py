import gzip
import logging
import random
import subprocess
import sys
import tracemalloc
import unicodedata

import numpy as np
import pytest

from gru_research.core.errors import UserError
from gru_research.core.symbols import UNK
from gru_research.data import grammar, preparation, profile, spool
from gru_research.data.config import DataConfig
from gru_research.data.corpus import load_corpus

SOURCE, TARGET = ['"Café', "two words", "third"], ["咖啡", '两个"词', "第三"]


def text_of(corpus):
    return [
        [vocabulary.detokenize([vocabulary.tokens[i] for i in side[row]]) for row in range(len(side))]
        for side, vocabulary in zip((corpus.train.source, corpus.train.target), corpus.vocabularies, strict=True)
    ]


def test_messy_files_give_the_clean_result(files, tmp_path):
    config = files(SOURCE, TARGET)
    expected = load_corpus(config)
    assert text_of(expected) == [SOURCE, TARGET]
    assert expected.valid is None and expected.test is None

    messy = unicodedata.normalize("NFD", "\r\n".join(SOURCE)).replace(" ", "\u2028\t\r\u00a0")
    (tmp_path / "s.gz").write_bytes(gzip.compress(messy.encode("utf-16")))
    (tmp_path / "t").write_text("\n".join(TARGET) + "\n\n\n", "utf-16")
    corpus = load_corpus(DataConfig(train_source=tmp_path / "s.gz", train_target=tmp_path / "t", encoding="utf-16"))
    assert corpus.fingerprint == expected.fingerprint
    assert load_corpus(files(SOURCE, TARGET[::-1])).fingerprint != expected.fingerprint


@pytest.mark.parametrize(
    ("header", "settings"),
    [
        ("", {"source_column": 3, "target_column": 1}),
        ("zh-CN\tid\tEnglish\n", {"source_column": 3, "target_column": 1}),
        ("b\tid\ta\n", {"source_column": "a", "target_column": "b"}),
        ("b\tid\ta\n", {"source_column": 3, "target_column": 1, "header": "yes"}),
    ],
)
def test_tsv(header, settings, files, tmp_path):
    path = tmp_path / "pairs.tsv"
    path.write_text(header + "".join(f"{t}\t7\t{s}\n" for s, t in zip(SOURCE, TARGET, strict=True)) + "\n", "utf-8")
    corpus = load_corpus(DataConfig(train_tsv=path, **settings))
    assert corpus.fingerprint == load_corpus(files(SOURCE, TARGET)).fingerprint


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("a\tb\nc\td\te\n", {}, "line 2 has 3 columns"),
        ("a\tb\nc\n", {}, "line 2 has 1 columns"),
        ("a,b\n", {}, "line 1 .*one column"),
        ("a\tb\n", {"source_column": 0}, "no column 0"),
        ("a\tb\n", {"source_column": 2, "target_column": 2}, "both column 2"),
        ("english\tb\n", {"source_column": "englsh"}, "Did you mean 'english'"),
        ("", {}, "train set is empty"),
        ("a b\tc\n", {"max_length": 1}, "longer than data.max_length"),
        ("a\tb\n", {"valid_source": "x"}, "go together"),
        ("a\tb\n", {"train_source": "x"}, "not both"),
        ("a\tb\n", {"test_tsv": "missing.tsv"}, "Cannot read missing.tsv"),
        ("a\tb\n", {"vocab_size": 4}, "must be above 4"),
        ("a\tb\n", {"joint_vocabulary": True, "source_tokenizer": "char"}, "same tokenizer"),
        ("a\tb\n", {"holdout": 5}, "cannot be met"),
        ("a\tb\n", {"train_tsv": "", "corpus": "multi30"}, "Did you mean 'multi30k'"),
    ],
)
def test_mistakes_are_named(content, settings, message, tmp_path):
    (tmp_path / "pairs.tsv").write_text(content)
    with pytest.raises(UserError, match=message):
        load_corpus(DataConfig(**{"train_tsv": tmp_path / "pairs.tsv", **settings}))


def test_pairs_are_dropped_together_but_only_from_training(files):
    config = files(["a", "", "b", "c c c", "d"], ["A", "X", "", "C", "D"], max_length=2)
    config.test_source, config.test_target = config.train_source, config.train_target
    corpus = load_corpus(config)
    assert text_of(corpus) == [["a", "d"], ["A", "D"]]
    assert corpus.dropped == {"empty": 2, "too_long": 1}
    assert corpus.source_vocabulary.tokens[4:] == ["a", "d"]
    assert corpus.test.source == ["a", "", "b", "c c c", "d"]


def test_joint_and_per_side_vocabularies(files):
    corpus = load_corpus(files(["a b"], ["b c"], joint_vocabulary=True, min_count=2))
    assert corpus.source_vocabulary is corpus.target_vocabulary
    assert corpus.source_vocabulary.tokens[4:] == ["b"]
    source, target = load_corpus(files(["abc"], ["abc"], source_tokenizer="char", source_vocab_size=6)).vocabularies
    assert (source.tokens[4:], target.tokens[4:]) == (["a", "b"], ["abc"])


def test_a_split_that_we_make_shares_no_sentence(files):
    rng = random.Random(0)
    source, target = ([f"{side}{rng.randrange(4000)}" for _ in range(2400)] for side in "st")
    corpus = load_corpus(files(source, target))
    parts = [text_of(corpus), *([split.source, split.target] for split in (corpus.valid, corpus.test))]
    assert [len(part[0]) for part in parts] == [2160, 120, 120]
    sentences = [{*part[0], *part[1]} for part in parts]
    assert sum(map(len, sentences)) == len({*source, *target})
    assert load_corpus(files(source, target, holdout=0)).valid is None
    assert len(load_corpus(files(source[:50], target[:50], holdout=5)).test) == 5


def test_subsets_are_nested(files):
    lines = [f"w{i}" for i in range(100)]
    small, large = (text_of(load_corpus(files(lines, lines, max_pairs=n)))[0] for n in (10, 30))
    assert (len(small), len(large)) == (10, 30)
    assert set(small) < set(large) and small != lines[:10]


def test_the_cache_serves_and_mends(files, cache, caplog):
    caplog.set_level(logging.INFO)
    config = files(SOURCE, TARGET)
    first = load_corpus(config)
    caplog.clear()
    load_corpus(config.override({"batch_size": 3}), first.vocabularies)
    assert "Tokenising" not in caplog.text

    (notes,), (ids,) = cache.glob("corpora/*.npz"), cache.glob("corpora/*.bin")
    whole = notes.read_bytes()
    damage = [b"", whole[:200], whole.replace(b"third", b"thirt")]
    for path, damaged in (*((notes, content) for content in damage), (ids, ids.read_bytes()[::-1]), (ids, b"")):
        path.unlink()
        path.write_bytes(damaged)
        caplog.clear()
        assert text_of(load_corpus(config)) == [SOURCE, TARGET]
        assert "damaged" in caplog.text


def test_given_vocabularies_are_used_and_do_not_poison_the_cache(files):
    given = load_corpus(files(["a b b"], ["x"])).vocabularies
    config = files(["a a c"], ["x"])
    assert load_corpus(config, given).train.source.ids.tolist() == [5, 5, UNK]
    assert load_corpus(config).train.source.ids.tolist() == [4, 4, 5]
    assert load_corpus(config, given).train.source.ids.tolist() == [5, 5, UNK]


def test_generated_corpus():
    corpus = load_corpus(DataConfig())
    source, target = text_of(corpus)
    assert [len(corpus.train), len(corpus.valid), len(corpus.test)] == [20_000, 300, 500]
    # No repeats: the English is a function of the Chinese, and nothing evaluated on is trained on.
    assert len({*source, *corpus.valid.source, *corpus.test.source}) == 20_800
    assert len({*target, *corpus.valid.target, *corpus.test.target}) == 20_800
    assert np.quantile(corpus.train.target.lengths, 0.9) < 15
    assert [grammar.numeral(n) for n in (2, 12, 20, 42)] == [
        ("两", "two"),
        ("十二", "twelve"),
        ("二十", "twenty"),
        ("四十二", "forty two"),
    ]


def test_heavy_libraries_stay_out():
    modules = ", ".join(f"gru_research.data.{name}" for name in ("corpus", "partitions", "shortlist"))
    heavy = {"jax", "scipy", "sentencepiece", "tensorflow_datasets"}
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert not {heavy} & set(sys.modules)"], check=True)


def test_multi30k(shared_data):
    corpus = load_corpus(DataConfig(corpus="multi30k", source_language="de"))
    assert [len(corpus.train), len(corpus.valid), len(corpus.test)] == [29_000, 1014, 1000]
    assert corpus.test.target[0].startswith("A man")


def test_held_out_sets_and_fingerprints_are_those_of_the_first_release(files, monkeypatch):
    monkeypatch.setattr(spool, "_BYTES_READ_AT_ONCE", 100)
    rng = random.Random(0)
    source, target = ([f"w{rng.randrange(900)} é" * (rng.random() < 0.97) for _ in range(300)] for _ in "st")
    corpus = load_corpus(files(source, target, holdout=20, max_pairs=200, joint_vocabulary=True, vocab_size=100))
    assert (corpus.fingerprint[:16], corpus.target_vocabulary.fingerprint[:16]) == (
        "2c385d5ebd47ac11",
        "86e48bc178cde4a4",
    )
    assert corpus.dropped["empty"] == sum(not (s and t) for s, t in zip(source, target, strict=True))


def test_memory_does_not_grow_with_the_text(files, monkeypatch):
    monkeypatch.setattr(spool, "_BYTES_READ_AT_ONCE", 10_000)
    monkeypatch.setattr(spool, "_PAIRS_WRITTEN_AT_ONCE", 10)
    monkeypatch.setattr(profile, "_SAMPLE_LINES", 10)
    monkeypatch.setattr(preparation, "_IDS_AT_ONCE", 1000)
    lines = [" ".join([f"{'long' * 150}{n % 7}"] * 10) for n in range(3000)]
    config = files(lines, lines, tokenizer="space", holdout=0)
    tracemalloc.start()
    corpus = load_corpus(config)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(corpus.train) == 3000 and peak < sum(map(len, lines))
    assert not corpus.train.source.ids.flags.owndata and corpus.train.source.ids.itemsize == 1
