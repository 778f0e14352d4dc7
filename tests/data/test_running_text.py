import gzip
import random

import numpy as np
import pytest

from gru_research import UserError
from gru_research.core import text
from gru_research.core.symbols import EOS, PAD, UNK
from gru_research.data import windows
from gru_research.data.config import DataConfig
from gru_research.data.partitions import WindowPartitions
from gru_research.data.running_text import find_text
from gru_research.data.token_stream import TokenStream, learn_vocabulary, load_stream, prompt_ids, spell_out

TOKENIZERS = ("word", "space", "char", "sentencepiece")
PROSE = "It's late, (very) late.\n\n  Two  spaces\tand a tab ▁ \n你好 world <unk> </s>\n"
CLEANED = "It's late, (very) late.\n\nTwo spaces and a tab ▁\n你好 world <unk> </s>\n"


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("GRU_RESEARCH_CACHE", str(tmp_path / "cache"))

    def make(content, name="train.txt", **settings):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return DataConfig().override({"train_file": tmp_path / name, "holdout": 0, "tokenizer": "space"} | settings)

    return make


def load(config, split="train"):
    vocabulary = learn_vocabulary(find_text(config, "train"), config)
    return vocabulary, load_stream(find_text(config, split), vocabulary)


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
def test_ids_spell_the_text_and_stand_for_its_characters(data, tokenizer):
    vocabulary, stream = load(data(PROSE, tokenizer=tokenizer, vocab_size=60))
    seen = PROSE if tokenizer == "char" else CLEANED
    assert "".join(spell_out(stream.ids, vocabulary, "")) == seen
    assert stream.characters == len(seen) and (stream.ids == EOS).sum() == 4 and UNK not in stream.ids
    for prompt in ("It's", "It's late, (very) late.\n"):
        known = prompt_ids(prompt, vocabulary)
        assert known == stream.ids[: len(known)].tolist()
        assert prompt + "".join(spell_out(stream.ids[len(known) :], vocabulary, prompt)) == seen


def test_how_a_file_was_saved_does_not_matter(data):
    windows_style = PROSE.replace("\n", "\r\n")
    saved = [
        data(PROSE, "plain"),
        data(PROSE[:-1], "unended"),
        data(windows_style.encode("utf-8-sig"), "notepad"),
        data(gzip.compress(windows_style.encode("utf-16")), "wide.gz", encoding="utf-16"),
    ]
    assert len({find_text(config, "train").identity for config in saved}) == 1


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
@pytest.mark.parametrize("ending", ["", "\r\n"])
def test_a_line_may_be_over_the_limit(data, monkeypatch, tokenizer, ending):
    monkeypatch.setattr(text, "MAX_LINE_CHARACTERS", 20)
    for count in range(30, 36):
        line = " ".join(random.Random(count).choices(["a", "bb", "cdefg"], k=count))
        vocabulary, stream = load(data(line + ending, tokenizer=tokenizer, vocab_size=30))
        assert "".join(spell_out(stream.ids, vocabulary, "")) == line + "\n"
        assert stream.characters == len(line) + 1


@pytest.mark.parametrize("separator", ["\n", " "])
def test_the_end_is_held_out_and_its_words_are_not_learnt(data, separator):
    content = separator.join(f"w{number}" for number in range(400)) + "\n"
    config = data(content, holdout=-1)
    train, valid, test = ("".join(find_text(config, split).parts()) for split in ("train", "valid", "test"))
    assert train + valid + test == content
    assert (train.split() + valid.split() + test.split()) == content.split()
    assert all(0.04 < len(part) / len(content) < 0.051 for part in (valid, test))
    assert set(load(config, "valid")[1].ids) <= {UNK, EOS}
    given = config.override({"valid_file": config.train_file})
    assert "".join(find_text(given, "train").parts()) == train + valid


def test_a_damaged_or_unwritable_cache_gives_the_same_ids(data, tmp_path, monkeypatch):
    config = data(PROSE)
    ids = np.array(load(config)[1].ids)
    (file,) = (tmp_path / "cache").rglob("*.bin")
    file.write_bytes(bytes(len(ids)))
    np.testing.assert_array_equal(load(config)[1].ids, ids)
    monkeypatch.setenv("GRU_RESEARCH_CACHE", config.train_file)
    np.testing.assert_array_equal(load(config)[1].ids, ids)


@pytest.mark.parametrize(
    ("content", "settings", "cause"),
    [
        (" \n\n", {}, "has no text"),
        ("a\ncafé\n".encode("latin-1"), {}, "line 2 is not utf-8"),
        ("a b\n", {"holdout": 2}, "too few to hold out"),
        ("a b\n", {"min_count": 2}, "data.min_count"),
        ("a b\n", {"vocab_size": 4}, "data.vocab_size"),
        ("a b\n", {"train_file": ""}, "data.train_file"),
    ],
)
def test_mistakes_are_named(data, content, settings, cause):
    with pytest.raises(UserError, match=cause):
        load(data(content, **settings))


@pytest.mark.parametrize(("tokens", "rows", "batch_size", "length"), [(97, 4, 4, 5), (97, 5, 2, 7), (3, 4, 4, 5)])
def test_every_token_is_a_target_once_and_follows_its_input(tokens, rows, batch_size, length):
    ids = np.arange(4, 4 + tokens)
    batches = list(windows.Windows(TokenStream(ids, tokens), rows, batch_size, length))
    inputs, targets = (np.stack([batch[name] for batch in batches]) for name in ("inputs", "targets"))
    real = targets != PAD
    assert sorted(targets[real]) == ids.tolist()
    np.testing.assert_array_equal(inputs[real], targets[real] - 1)  # EOS is 3, and so precedes the first.
    carried = ~np.stack([batch["starts"] for batch in batches])[1:]
    np.testing.assert_array_equal(inputs[1:, :, 0][carried], targets[:-1, :, -1][carried])


def test_partitions_hold_the_words_of_their_batches():
    batches = windows.Windows(TokenStream(np.random.default_rng(0).integers(3, 90, 300), 300), 2, 2, 5)
    partitions = WindowPartitions(batches, 50, 90, keep_head=True)
    assert 1 < partitions.count < len(batches)
    for step in range(len(batches) + 3):
        partition, batch = partitions.at(step)
        rows = partition.target_rows
        assert step in partition.steps and len(rows) == 50 and rows[:4].tolist() == [0, 1, 2, 3]
        for name in ("inputs", "targets"):
            np.testing.assert_array_equal(rows[batch[name]], batches.at(step)[name])
    with pytest.raises(UserError, match="one batch alone needs"):
        WindowPartitions(batches, 8, 90, keep_head=True)


def test_the_penn_treebank_has_its_published_counts(shared_data):
    files = {f"{split}_file": shared_data / f"ptb/ptb.{split}.txt.xz" for split in ("train", "valid", "test")}
    config = DataConfig().override(files | {"tokenizer": "space"})
    streams = [load(config, split)[1] for split in ("train", "valid", "test")]
    assert [len(stream.ids) for stream in streams] == [929_589, 73_760, 82_430]
    assert not any(UNK in stream.ids for stream in streams)
