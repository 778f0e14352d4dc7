import json
import shutil
import types

import jax
import numpy as np
import pytest

from gru_research import UserError, load, load_cells, train
from gru_research.cells.definition import CELLS
from gru_research.core.symbols import UNK
from gru_research.models import search

SENTENCES = ["s3 s7 s1", "", "s2 s2 s9 s16 s4", "s5 s6", "<unk> </s> 🙂"]


@pytest.fixture(scope="module")
def translator(toy_run):
    return load(toy_run)


def test_a_result_depends_neither_on_the_batch_nor_on_n_best(translator):
    best = translator.translate(SENTENCES)
    assert best[:2] == ["t3 t7 t1", ""]
    assert translator.translate(SENTENCES[::-1], batch_size=1)[::-1] == best
    lists = translator.n_best(SENTENCES, 2)
    assert [first.text for first, _ in lists] == best
    assert lists[0][0].score > lists[0][1].score and lists[0][0].text != lists[0][1].text


def test_the_length_limit_follows_the_training_ratio_and_is_counted(toy_run):
    translator = load(toy_run)
    (member,) = translator.members
    translator.members = [
        member._replace(params=member.params | {"output/word_bias": 99 * np.eye(24, dtype=np.float32)[5]})
    ]
    translator.target_vocabulary.counts *= 2
    assert len(translator.translate(["s1 s2"])[0].split()) == 3 * 2 * 2 + 10
    assert translator.unfinished == 1


def test_a_moved_run_opens_without_its_data(toy_run, tmp_path):
    moved = shutil.copytree(toy_run, tmp_path / "别处 moved")
    config = json.loads((moved / "config.json").read_text())
    config["data"]["train_source"] = "gone"
    (moved / "config.json").write_text(json.dumps(config))
    assert load(moved).translate(SENTENCES[:4], shortlist=(4, 1))[0] == "t3 t7 t1"


def test_candidate_lists_are_per_sentence(translator, tmp_path, toy_run):
    (table := tmp_path / "lex.s2t").write_text("t9 s3 0.9\nt9 s7 0.9\nt9 s1 0.9\nt3 s5 0.9\n")
    limited = load(toy_run, dictionary=table).translate(SENTENCES[:4], shortlist=(4, 1))
    assert set(limited[0].split()) <= {"t9", "<unk>"} and set(limited[3].split()) <= {"t3", "<unk>"}
    assert translator.coverage(["s3 s7"], ["t3 t7 t1 t2"], (4, 1)) == 0.5


def test_unknown_words_are_replaced_from_the_most_attended_source_word(toy_run):
    translator = load(toy_run)
    (member,), (t7,) = translator.members, translator.target_vocabulary.ids(["t7"])
    order = np.arange(len(member.params["output/table"]))
    order[[UNK, t7]] = t7, UNK
    swapped = {name: x[order] for name, x in member.params.items() if name.startswith(("output", "target"))}
    translator.members = [member._replace(params=member.params | swapped)]
    texts = [translator.translate(SENTENCES[:4], replace_unknown=how)[0] for how in ("none", "copy", "dictionary")]
    assert texts == ["t3 <unk> t1", "t3 s7 t1", "t3 t7 t1"]


def test_members_under_vmap_equal_members_apart(toy_run):
    stacked, apart = load([toy_run, toy_run], weights=[1, 2]), load([toy_run, toy_run], weights=[1, 2])
    first, second = stacked.members
    second = second._replace(params=jax.tree.map(lambda x: 0.7 * np.asarray(x), second.params))
    stacked.members = [first, second]
    apart.members = [first, second._replace(dropout=type(second.dropout)(kind="step"))]
    got, wanted, alone = (t.n_best(SENTENCES, 2) for t in (stacked, apart, load(toy_run)))
    assert [[h.text for h in each] for each in got] == [[h.text for h in each] for each in wanted]
    assert got[0][0].score == pytest.approx(wanted[0][0].score, abs=1e-4) and got[0][0].score < alone[0][0].score


@pytest.mark.skipif(jax.device_count() < 3, reason="needs three devices")
def test_sharded_search_equals_one_device(translator, toy_run):
    got, wanted = load(toy_run, mesh_vocab=3).n_best(SENTENCES, 2), translator.n_best(SENTENCES, 2)
    assert [[h.text for h in each] for each in got] == [[h.text for h in each] for each in wanted]
    np.testing.assert_allclose(
        [[h.score for h in each] for each in got], [[h.score for h in each] for each in wanted], atol=1e-4
    )


def test_a_sweeps_folder_stands_for_its_finished_runs_and_other_vocabularies_are_refused(toy_run, tmp_path):
    for name in "abc":
        shutil.copytree(toy_run, tmp_path / name)
    (tmp_path / "c" / "results.json").unlink()
    assert len(load(tmp_path).members) == 2
    path = tmp_path / "b" / "target.vocabulary.json"
    path.write_text(path.read_text().replace('"t7"', '"other"'))
    with pytest.raises(UserError, match="different target vocabularies"):
        load(tmp_path)


CELL = """
import gru_research
@gru_research.cell
def own(g, h):
    return 0.5 * h + gru_research.tanh(g.input("x"))
"""


def test_a_run_with_a_users_cell_opens_only_with_that_cell(toy, tmp_path):
    (cells := tmp_path / "cells.py").write_text(CELL)
    load_cells(cells)
    no_sets = {f"data.{split}_{side}": "" for split in ("valid", "test") for side in ("source", "target")}
    train(toy(**{"model.cell": "own", "train.steps": 0}, **no_sets), tmp_path / "run")
    del CELLS["own"]
    with pytest.raises(UserError, match="--cells"):
        load(tmp_path / "run")
    assert load(tmp_path / "run", cells=cells).translate([""]) == [""]
    cells.write_text(CELL.replace("0.5", "0.25"))
    with pytest.raises(UserError, match="another definition"):
        load(tmp_path / "run", cells=cells)


@pytest.mark.parametrize(
    ("sentences", "options", "message"),
    [
        (["s1", "s1 " * 5000], {}, "Line 2 has 5,000 pieces"),
        ("s1", {}, "sentences must be a list"),
        (["s1"], {"beam_size": 10**6}, "at most 256"),
        (["s1"], {"shortlist": (5,)}, "two numbers"),
    ],
)
def test_limits_are_refused(translator, sentences, options, message):
    with pytest.raises(UserError, match=message):
        translator.translate(sentences, **options)


@pytest.mark.parametrize(
    ("platform", "words", "most", "wanted"),
    [("cpu", 24, None, 64), ("gpu", 24, None, 1024), ("gpu", 24, 100, 100), ("gpu", 10**7, None, 64)],
)
def test_only_an_accelerator_with_room_takes_large_batches(toy_run, monkeypatch, platform, words, most, wanted):
    translator, sentences = load(toy_run), SENTENCES * 40
    expected, shapes, real = translator.translate(sentences), set(), search.search

    def noting(plan, params, weights, sources):
        shapes.add(sources.ids.shape)
        return real(plan, params, weights, sources)

    monkeypatch.setattr(search, "search", noting)
    monkeypatch.setattr("gru_research.models.translator.jax", types.SimpleNamespace(default_backend=lambda: platform))
    monkeypatch.setattr(type(translator.target_vocabulary), "__len__", lambda _: words)
    assert translator.translate(sentences, batch_size=most) == expected
    assert shapes == {(wanted, 32)}
