"""`classify` and `regress`, from a user's files to predictions."""

import json
import shutil

import jax
import numpy as np
import pytest
from flax import nnx

import gru_research as gr
from gru_research.cli.main import main
from gru_research.core.noise import NO_DROPOUT
from gru_research.core.symbols import EOS, PAD, UNK
from gru_research.data.codes import hide_rare
from gru_research.data.tokenizers import Tokenizer
from gru_research.data.vocabulary import Vocabulary
from gru_research.training.directory import RunDirectory
from gru_research.training.trainer import train_pack

SMALL = {
    "data.buckets": 1,
    "data.batch_size": 15,
    "model.hidden_size": 8,
    "optimizer.learning_rate": 0.03,
    "optimizer.warmup_steps": 0,
    "train.steps": 60,
    "train.valid_every": 60,
}
CUES = {"007": "spy", "Très bien": "good", "no": "bad"}


def config_of(task, path, **changes):
    return gr.preset(task).override(SMALL | {"data.train_file": path} | changes)


def text_config(path, **changes):
    return config_of("classify", path, **{"model.embedding_size": 8, "model.bidirectional": False} | changes)


def write_table(path, cues=CUES):
    """Sorted by label, with each text twice."""
    rows = [f"{label},w{n % 5} {cue} w{n // 5}\n" for label, cue in cues.items() for n in range(20)]
    path.write_text("".join(["label,text\n", *(row * 2 for row in rows)]), encoding="utf-8")
    return path


def series(count=150, padding=np.nan):
    """Ragged inputs far from unit scale. Each step's target is in thousands, and follows from its input."""
    rng = np.random.default_rng(0)
    x, lengths = rng.normal(size=(count, 5, 2)), rng.integers(1, 6, count)
    x[np.arange(5) >= lengths[:, None]] = padding
    return {"inputs": 1e9 + x, "targets": 5e4 + 1e3 * x[..., 0], "lengths": lengths}


def save(path, **arrays):
    np.savez(path, **arrays)
    return path


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """A run whose training file is gone."""
    folder = tmp_path_factory.mktemp("classifier")
    gr.train(text_config(write_table(folder / "train.csv")), folder / "run")
    (folder / "train.csv").unlink()
    return folder / "run"


@pytest.fixture(scope="module")
def regressor(tmp_path_factory):
    folder = tmp_path_factory.mktemp("regressor")
    gr.train(
        config_of("regress", save(folder / "a.npz", **series()), **{"data.options.targets": "step"}), folder / "run"
    )
    return folder / "run"


def test_labels_come_back_as_spelled_and_each_line_gets_one(classifier, tmp_path, capsys):
    (tmp_path / "new.txt").write_text("w1 spy w2\n\nw0 good unheard\nw3 bad w0\n")
    assert main(["predict", f"--workdir={classifier}", f"--input={tmp_path / 'new.txt'}"]) == 0
    assert capsys.readouterr().out == "007\n\nTrès bien\nno\n"
    assert json.loads((classifier / "labels.json").read_bytes()) == list(CUES)


def test_an_unseen_label_counts_as_wrong(classifier, tmp_path):
    (tmp_path / "new.tsv").write_text("w1 spy w2\tother\nw1 spy w2\t007\nw1 bad w2\tno\nw1 bad w2\t007\n")
    scores = gr.load(classifier).evaluate(tmp_path / "new.tsv")
    assert scores["accuracy"] == 0.5 and np.isfinite(scores["loss"])


def test_validation_is_shuffled_shares_no_text_and_leaves_each_label_to_training(task_of, tmp_path):
    path = write_table(tmp_path / "a.csv")
    path.write_text(path.read_text("utf-8") + "".join(f"rare {n},once {n}\n" for n in range(30)), "utf-8")
    first, second = (task_of(text_config(path, seed=seed)).data for seed in (0, 1))
    train, valid = first.raw("train"), first.raw("valid")
    assert (len(train), len(valid), first.raw("test")) == (136, 14, None)
    assert not set(train.inputs) & set(valid.inputs) and valid.inputs == second.raw("valid").inputs
    assert len(first.target_code) == 33 and len(np.unique(valid.targets)) > 1


def test_the_loss_is_the_squared_error_of_the_predictions_in_the_users_units(regressor, tmp_path):
    data, run = series(20), gr.load(regressor)
    predictions = run.predict(save(tmp_path / "x.npz", inputs=data["inputs"], lengths=data["lengths"]))
    assert list(map(len, predictions)) == list(data["lengths"])
    error = np.mean((np.concatenate(predictions) - data["targets"][np.isfinite(data["targets"])]) ** 2)
    scores = run.evaluate(save(tmp_path / "xy.npz", **data))
    assert scores == pytest.approx({"loss": error, "rmse": error**0.5}, rel=1e-3)
    assert scores["rmse"] < 200
    assert scores == run.evaluate(save(tmp_path / "other_padding.npz", **series(20, padding=7.0)))


def test_steps_see_no_future_unless_asked(regressor):
    run, x = gr.load(regressor), series(padding=0.0)["inputs"][0]
    whole, start = run.predict([x, x[:2]])
    np.testing.assert_allclose(whole[:2], start, rtol=1e-6)
    assert json.loads((regressor / "config.json").read_bytes())["model"]["bidirectional"] is False
    steps = gr.Config().override({"data.task": "regress", "data.options.targets": "step"})
    asked = steps.override({"model.bidirectional": True})
    # A sweep's workers and stored runs rebuild a config from its values.
    rebuilt = gr.Config().with_tree(asked.check().flat())
    assert [each.check().model.bidirectional for each in (steps, asked, rebuilt)] == [False, True, True]


def test_a_forecast_has_the_shape_and_the_scale_of_its_targets(task_of, tmp_path):
    data = series(30, padding=0.0)
    data["targets"] = np.stack([data["targets"], np.full((30, 5), 3.0)], axis=-1)
    changes = {"data.options.targets": "sequence", "data.holdout": 0}
    task = task_of(config_of("regress", save(tmp_path / "a.npz", **data), **changes))
    standardised = np.concatenate(task.data.encoded("train").targets)
    np.testing.assert_allclose(task.data.target_code.decode(standardised), data["targets"], rtol=1e-6)
    assert task.model_def.shapes["output/bias"].shape == (10,) and task.config.model.bidirectional


def test_pooling_equals_that_of_each_sequence_alone(task_of, tmp_path):
    data = series(8) | {"targets": np.arange(8.0)}
    task = task_of(config_of("regress", save(tmp_path / "a.npz", **data), **{"model.backend": "reference"}))
    batch = task.batch(0)

    @jax.jit
    def run(inputs, mask):
        model = task.model(nnx.Rngs(0))
        states = model.encoder(inputs.swapaxes(0, 1), mask=mask.T).outputs
        return model(inputs, mask, NO_DROPOUT), states, model.output["matrix"][...]

    outputs, states, matrix = map(np.asarray, run(batch["inputs"], batch["mask"]))
    assert np.isfinite(outputs).all() and len(set(batch["mask"].sum(1))) > 2
    for row in np.flatnonzero(batch["mask"].any(1)):
        own = states[batch["mask"][row], row]
        pooled = np.concatenate([own[-1, :8], own[0, 8:], own.mean(0), own.max(0)])
        np.testing.assert_allclose(outputs[row, 0], pooled @ matrix, atol=1e-5)


def test_ids_of_any_size_get_a_label_a_step_on_a_mesh(tmp_path):
    ids = np.random.default_rng(0).choice([-5, 3, 10**12], (60, 4))
    changes = {"data.options.targets": "step", "model.embedding_size": 4, "mesh.data": min(jax.device_count(), 2)}
    path = save(tmp_path / "a.npz", inputs=ids, targets=np.where(ids == 3, 10, 20))
    assert gr.train(config_of("classify", path, **changes), tmp_path / "run")["valid_accuracy"] == 1
    known, unknown = gr.load(tmp_path / "run").predict([[3, 10**12, -5], [3, 99]])
    assert known == [10, 20, 20] and unknown[0] == 10 and len(unknown) == 2


def test_a_member_of_a_pack_equals_the_run_alone(regressor, tmp_path):
    config = gr.load(regressor).config
    packed, other = train_pack([config, config.override({"seed": 1})], [tmp_path / "a", tmp_path / "b"])
    assert packed["valid_loss"] == pytest.approx(RunDirectory(regressor).results()["valid_loss"], rel=1e-2)
    assert packed["packed"] and other["valid_loss"] != packed["valid_loss"]


def test_probes_take_texts_with_their_labels(classifier):
    found = gr.probe(classifier, pairs=[("w1 spy w2", "007")], jacobian_steps=[1], exponents=0)
    assert found.words == ["w1", "spy", "w2", "</s>"] and np.isfinite(found.gradient.total.log10).all()


@pytest.mark.parametrize(
    ("cues", "keeps"), [({"no": "bad", "007": "spy"}, True), ({"a": "x", "b": "y", "c": "z"}, False)]
)
def test_fine_tuning_takes_the_readout_only_with_its_labels(cues, keeps, classifier, tmp_path):
    changes = {"train.init_from": classifier, "train.steps": 0}
    gr.train(text_config(write_table(tmp_path / "a.csv", cues), **changes), tmp_path / "run")
    old, new = gr.load(classifier), gr.load(tmp_path / "run")
    same = {name for name, x in old.arrays.items() if np.array_equal(x, new.arrays[name])}
    assert old.arrays.keys() - same == (set() if keeps else {"output/matrix", "output/bias"})
    assert new.task.data.target_code.names == list(CUES if keeps else cues)


@pytest.mark.parametrize(("factor", "keeps"), [(1.01, True), (1e4, False)])
def test_fine_tuning_keeps_a_scale_of_targets_only_if_it_suits_them(factor, keeps, regressor, tmp_path):
    data = series(40)
    path = save(tmp_path / "a.npz", **data | {"targets": data["targets"] * factor})
    changes = {"data.train_file": path, "train.init_from": regressor}
    task, origin = gr.load(regressor).run.task(changes), RunDirectory(regressor)
    kept = [(regressor / name).read_text() == content for name, content in task.data.files()]
    assert kept == [True, keeps] and task.takes_from(origin, "output/matrix") == keeps


def test_a_classifier_starts_from_a_language_model(tmp_path):
    (tmp_path / "text.txt").write_text("w1 spy w2 is good or bad\n" * 40)
    shared = {"model.hidden_size": 8, "model.embedding_size": 8, "train.steps": 0}
    language = {"data.train_file": tmp_path / "text.txt", "data.holdout": 0}
    gr.train(gr.preset("language_model").override(shared | language), tmp_path / "lm")
    changes = {"train.init_from": tmp_path / "lm", "seed": 1}
    gr.train(text_config(write_table(tmp_path / "a.csv"), **shared | changes), tmp_path / "run")
    old, new = gr.load(tmp_path / "lm"), gr.load(tmp_path / "run")
    fresh = {name for name, x in new.arrays.items() if not np.array_equal(x, old.arrays.get(name))}
    assert fresh == {"output/matrix", "output/bias"} and "or" in new.task.data.input_code.tokens


def test_rare_pieces_are_hidden_at_the_stated_rate():
    vocabulary = Vocabulary.from_counts(Tokenizer(), {"often": 9, "once": 1}, sentences=1)
    ids = np.tile([PAD, EOS, *vocabulary.ids(["often", "once"])], (4000, 1))
    hidden = hide_rare(ids, vocabulary, 1.0, np.random.default_rng(0)) == UNK
    np.testing.assert_allclose(hidden.mean(0), [0, 0, 0.1, 0.5], atol=0.02)


def test_a_run_without_its_labels_is_called_damaged(classifier, tmp_path):
    shutil.copytree(classifier, tmp_path / "run", ignore=shutil.ignore_patterns("labels.json"))
    with pytest.raises(gr.UserError, match=r"damaged.*labels\.json"):
        gr.load(tmp_path / "run")


@pytest.mark.parametrize(
    ("task", "changes", "message"),
    [
        ("regress", {"targets": np.ones((4, 3))}, "data.options.targets=step.*data.options.targets=sequence"),
        ("regress", {"targets": np.ones(5)}, "Each sequence needs its targets"),
        ("regress", {"targets": np.array([1, np.nan, 2, 3])}, r"targets\[1\] holds NaN"),
        ("regress", {"targets": np.array(list("abab"))}, "must be numbers"),
        ("regress", {"inputs": np.array([[1], [1, 2], [], [3]], object)}, "never unpickled"),
        ("regress", {"lengths": np.array([1, 2, 4, 3])}, r"lengths\[2\] is 4"),
        ("regress", {"seq_len": np.array([1, 2, 3, 3])}, "no 'lengths'"),
        ("classify", {"targets": np.eye(4)}, "one-hot"),
        ("classify", {"targets": np.arange(4) / 3}, "use regress"),
        ("classify", {"targets": np.ones(4, int)}, "Every example .* has the label 1"),
    ],
)
def test_mistakes_in_an_npz_are_named_before_anything_is_written(task, changes, message, tmp_path):
    arrays = {"inputs": np.arange(24.0).reshape(4, 3, 2), "targets": np.arange(4) % 2} | changes
    with pytest.raises(gr.UserError, match=message):
        gr.train(config_of(task, save(tmp_path / "a.npz", **arrays)), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_inputs_of_another_kind_are_refused(classifier, regressor):
    with pytest.raises(gr.UserError, match="reads steps of 2 numbers, but the input has steps of 3"):
        gr.load(regressor).predict(np.ones((1, 4, 3)))
    with pytest.raises(gr.UserError, match="reads text"):
        gr.load(classifier).predict(np.ones((1, 4, 3)))
