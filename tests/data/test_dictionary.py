import numpy as np
import pytest
from etils import epath

from gru_research.core.errors import UserError
from gru_research.core.symbols import PAD, UNK
from gru_research.data import aligner
from gru_research.data import dictionary as dictionary_module
from gru_research.data.corpus import load_corpus
from gru_research.data.dictionary import Dictionary, affordable_pairs, learn_dictionary, read_dictionary
from gru_research.data.shortlist import candidates, coverage


def plain_model_1(pairs, words):
    table, null = np.ones((words, words)), np.ones(words)
    for _ in range(aligner.ITERATIONS):
        counts, unaligned = np.zeros_like(table), np.zeros_like(null)
        for source, target in ((pairs.source[n], pairs.target[n]) for n in range(len(pairs))):
            for j, word in enumerate(target):
                distance = abs((np.arange(len(source)) + 0.5) / len(source) - (j + 0.5) / len(target))
                prior = np.exp(-aligner.TENSION * distance)
                linked = (1 - aligner.NULL_PRIOR) * prior / prior.sum() * table[word, source]
                total = linked.sum() + aligner.NULL_PRIOR * null[word]
                np.add.at(counts[word], source, linked / total)
                unaligned[word] += 1 - linked.sum() / total
        table, null = counts / np.maximum(counts.sum(0), 1e-30), unaligned / unaligned.sum()
    return table


@pytest.mark.parametrize(("links", "cells"), [(1 << 17, 1 << 23), (200, 1 << 23), (1 << 17, 100)])
def test_the_aligner_equals_a_plain_loop(links, cells, random_pairs, monkeypatch):
    monkeypatch.setattr(aligner, "_LINKS", links)
    monkeypatch.setattr(aligner, "_CELLS", cells)
    pairs = random_pairs(60, words=40, longest=8)
    np.testing.assert_allclose(aligner.translation_table(pairs, 40, 40).toarray(), plain_model_1(pairs, 40), atol=5e-4)


def test_a_shuffled_cipher_is_recovered_and_saved(files, tmp_path):
    rng = np.random.default_rng(0)
    sentences = [rng.integers(60, size=6) for _ in range(400)]
    source = [" ".join(f"s{word}" for word in words) for words in sentences]
    target = [" ".join(f"t{word}" for word in rng.permutation(words)) for words in sentences]
    corpus = load_corpus(files(source, target))
    dictionary = learn_dictionary(corpus)
    best = [corpus.target_vocabulary.tokens[i][1:] for i in dictionary.translations[4:, 0]]
    assert best == [token[1:] for token in corpus.source_vocabulary.tokens[4:]]
    assert (dictionary.translations[:4] == PAD).all()

    path = epath.Path(tmp_path) / "dictionary.npz"
    dictionary.save(path)
    np.testing.assert_array_equal(Dictionary.load(path).translations, dictionary.translations)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(UserError, match="damaged"):
        Dictionary.load(path)


@pytest.fixture
def vocabularies(files):
    return load_corpus(files(["a b Tom"], ["w w w w x x x y y z Tom"])).vocabularies


@pytest.mark.parametrize(
    "table",
    [
        "x a 0.2\nz a 0.7\nNULL a 0.1\nw NULL 1\n\nunseen b 0.5\ny b 1e-3\n",
        "a\tx\t-1.6\na\tz\t-0.3\n<eps>\tw\t0\nb\tunseen\t-0.7\nb\ty\t-7\n",
    ],
)
def test_reading_tables(table, vocabularies, tmp_path):
    source, target = vocabularies
    (tmp_path / "table").write_text(table)
    rows = read_dictionary(tmp_path / "table", source, target, "utf-8").translations
    found = {source.tokens[i]: [target.tokens[j] for j in row if j] for i, row in enumerate(rows) if row.any()}
    assert found == {"a": ["z", "x"], "b": ["y"]}


@pytest.mark.parametrize(
    ("table", "message"),
    [("x a 0.5\nx a\n", "line 2"), ("x a nan\n", "line 1"), ("x\ta\t0.5\n", "log-prob"), ("a x 1\n", "direction")],
)
def test_bad_tables(table, message, vocabularies, tmp_path):
    (tmp_path / "table").write_text(table)
    with pytest.raises(UserError, match=message):
        read_dictionary(tmp_path / "table", *vocabularies, "utf-8")


def test_candidates_and_coverage(vocabularies):
    source, target = vocabularies
    w, x, y, z, tom = target.ids(["w", "x", "y", "z", "Tom"])
    table = np.full((len(source), 3), PAD, np.int32)
    table[source.ids(["a", "b"])] = [[w, z, y], [x, PAD, PAD]]
    pieces = [["a", "a"], ["b", "▁Tom"], []]
    lists = candidates([source.ids(line) for line in pieces], pieces, Dictionary(table), target, y, 1)
    assert [extra.tolist() for extra in lists] == [[z], [tom], []]
    assert coverage(lists, y, [[w, z, y], [tom, z], [UNK]]) == 3 / 6


def test_the_sample_grows_with_training_and_is_remembered(files, random_pairs, tmp_path, monkeypatch):
    pairs = random_pairs(2000)
    assert affordable_pairs(pairs, 0, on_cpu=False) == 2000
    monkeypatch.setattr(dictionary_module, "_LEAST_LINKS", 1000)
    sizes = [affordable_pairs(pairs, epochs, on_cpu=False) for epochs in (0, 0.1, 0.5, 100)]
    assert 0 < sizes[0] < sizes[1] < sizes[2] < sizes[3] == 2000
    links = sizes[2] / 2000 * sum(len(pairs.source[i]) * len(pairs.target[i]) for i in range(2000))
    assert links == pytest.approx(8 * 0.5 * len(pairs.target.ids), rel=0.01)

    corpus = load_corpus(files([f"s{n}" for n in range(50)], [f"t{n}" for n in range(50)]))
    learn_dictionary(corpus, 20).save(path := epath.Path(tmp_path) / "dictionary.npz")
    stored = Dictionary.load(path)
    assert stored.sample == stored.translations.any(1).sum() == 20 and learn_dictionary(corpus, 50).sample == 0
