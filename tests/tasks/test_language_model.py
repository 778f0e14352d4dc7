import collections
import json
import math
import random
import shutil

import jax
import numpy as np
import pytest
from flax import nnx
from scipy.special import expit, log_softmax

import gru_research as gr
from gru_research.core.symbols import BOS, EOS, PAD, UNK
from gru_research.data import windows
from gru_research.training import evaluation
from gru_research.training.directory import RunDirectory
from gru_research.training.objective import hyperparameters_of, objective, training_dropout
from gru_research.training.programs import Programs

LINES = ["a  b\tc\n", " def g\n", "hi j \n"]
REGULARISED = {f"model.dropout.{name}": 0.1 for name in ("word", "weight", "embedding", "output")} | {
    "model.dropout.locked": True,
    "model.activation_penalty": 0.1,
    "model.temporal_penalty": 0.1,
}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "train.txt"
    path.write_text("".join(random.Random(0).choices(LINES, k=200)))
    settings = {"data.train_file": path, "data.tokenizer": "char", "data.batch_size": 4, "data.length": 8}
    settings |= {
        "model.cell": "lstm",
        "model.hidden_size": 24,
        "model.embedding_size": 16,
        "optimizer.learning_rate": 0.02,
        "train.steps": 200,
    }
    return lambda **changes: gr.preset("language_model").override(settings | REGULARISED | changes)


@pytest.fixture(scope="module")
def run(config, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("runs") / "lm"
    gr.train(config(), workdir)
    return workdir


@pytest.fixture(scope="module")
def trained(run):
    return gr.load(run)


def reference(trained, ids):
    """The LSTM's outputs and the log-probabilities of each next token, by a float64 loop."""
    p = {name: np.asarray(x, np.float64) for name, x in trained.arrays.items()}
    words, layer = len(trained.task.vocabulary), "encoder/layer0_forward"
    h, c, outputs = np.zeros(24), np.zeros(24), []
    for token in ids:
        x = p["embedding"][token] * 4
        i, f, n, o = (
            x @ p[f"{layer}/input/{k}"] + h @ p[f"{layer}/recurrent/{k}"] + p[f"{layer}/bias/{k}"] for k in "ifno"
        )
        c = expit(f) * c + expit(i) * np.tanh(n)
        outputs.append(h := expit(o) * np.tanh(c))
    logits = np.array(outputs) @ p["readout"] @ p["embedding"].T + p["output/word_bias"]
    return np.array(outputs), log_softmax(logits[:, :words], axis=-1)


def nats(trained, ids, before=EOS):
    return -reference(trained, [before, *ids[:-1]])[1][np.arange(len(ids)), ids].sum()


def ids_of(trained, text):
    tokens = {token: number for number, token in enumerate(trained.task.vocabulary.tokens)} | {"\n": EOS}
    return [tokens.get(character, UNK) for character in text.replace(" ", "▁")]


def test_it_learns_and_counts_every_token(run, config):
    results = json.loads((run / "results.json").read_text())
    # Only the choice of each line is left to guess.
    assert math.log2(3) / 7 * 0.8 < results["test_bits_per_character"] < 0.4
    with open(config().data.train_file) as file:
        assert sum(results["tokens"].values()) == len(file.read())


def test_a_score_is_that_of_one_loop_whatever_the_window_and_without_the_training_file(trained, tmp_path):
    text = "".join(LINES * 3) + "a ?\n"
    (tmp_path / "new.txt").write_text(text)
    loss = nats(trained, ids_of(trained, text)) / len(text)
    wanted = {"loss": loss, "perplexity": math.exp(loss), "bits_per_character": loss / math.log(2)}
    for settings in ({}, {"data.length": 3, "data.batch_size": 1, "data.train_file": tmp_path / "gone"}):
        scores = trained.evaluate(tmp_path / "new.txt", settings)
        assert scores == pytest.approx(wanted | {"unknown_share": 1 / len(text)}, rel=1e-4)


def test_a_long_text_is_scored_in_the_same_parts_at_any_batch_size(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "LONGEST_ROW", 20)
    (tmp_path / "new.txt").write_text(text := "".join(LINES * 3))
    ids = [EOS, *ids_of(trained, text)]
    loss = sum(nats(trained, ids[start + 1 : start + 21], ids[start]) for start in (0, 20, 40)) / 60
    for rows in (2, 8):
        assert trained.evaluate(tmp_path / "new.txt", {"data.batch_size": rows})["loss"] == pytest.approx(loss, 1e-4)


def test_bits_per_character_divide_by_characters_and_not_by_words(config, task_of, tmp_path):
    (tmp_path / "new.txt").write_text(" def  g\nhi unseen")
    task = task_of(config(**{"data.tokenizer": "space", "data.test_file": tmp_path / "new.txt"}))
    zeros = {name: np.zeros(x.shape, x.dtype) for name, x in task.model_def.shapes.items()}
    scores = evaluation.scores(task, Programs(), zeros, "test")
    assert scores["perplexity"] == pytest.approx(7 + 4)
    assert scores["bits_per_character"] == pytest.approx(6 * math.log2(11) / len("def g\nhi unseen\n"))


def test_penalties_join_the_objective_alone_and_each_dropout_acts(trained):
    task, batch = trained.task, trained.task.batch(0)
    off = {key: np.float32(0) for key in REGULARISED if key != "model.dropout.locked"}

    @jax.jit
    def losses(rates):
        rates = hyperparameters_of(task.config) | rates
        model = task.model_def.bind(trained.arrays)
        dropout = training_dropout("sequence", rates, np.int32(0))
        value, outcome = objective(task, model, batch, task.initial_carry(model), dropout, rates)
        return value, outcome.sums["loss"]

    outputs, plain = np.array([reference(trained, row)[0] for row in batch["inputs"]]), losses(off)[1]
    penalty = 2 * np.square(outputs).mean(-1).sum() + 3 * np.square(np.diff(outputs, axis=1)).mean(-1).sum()
    value, loss = losses(off | {"model.activation_penalty": np.float32(2), "model.temporal_penalty": np.float32(3)})
    assert loss == plain and value - loss == pytest.approx(penalty, 1e-4)
    for name in ("word", "weight", "embedding", "output"):
        assert losses(off | {f"model.dropout.{name}": np.float32(0.6)})[1] > plain


def test_generation_keeps_white_space_and_follows_the_model(trained):
    assert trained.generate("hi j \na", length=6, temperature=0) == "  b\tc\n"
    assert trained.generate(length=40, seed=1) == trained.generate(length=40, seed=1) != trained.generate(length=40)
    # At this temperature the special ids would be drawn, if they could be.
    wanted = np.exp(reference(trained, [EOS])[1][0] / 4)
    wanted[[PAD, UNK, BOS]] = 0
    drawn = collections.Counter(ids_of(trained, trained.generate("", 1, 4.0, seed))[0] for seed in range(400))
    assert not drawn.keys() & {PAD, UNK, BOS}
    np.testing.assert_allclose([drawn[i] / 400 for i in range(len(wanted))], wanted / wanted.sum(), atol=0.06)


def test_a_resumed_run_equals_an_unbroken_one(config, trained, tmp_path):
    gr.train(config(**{"train.steps": 13}), tmp_path)
    gr.train(config(), tmp_path)
    np.testing.assert_equal(jax.device_get(gr.load(tmp_path).arrays), jax.device_get(trained.arrays))


def test_fine_tuning_keeps_the_vocabulary(config, run, trained, tmp_path):
    (tmp_path / "other.txt").write_text("xyz\n" * 50)
    changes = {"train.init_from": run, "data.train_file": tmp_path / "other.txt", "train.steps": 0}
    gr.train(config(**changes, **{"data.test_file": tmp_path / "other.txt"}), tmp_path / "tuned")
    assert (tmp_path / "tuned/text.vocabulary.json").read_bytes() == (run / "text.vocabulary.json").read_bytes()
    assert gr.load(tmp_path / "tuned").evaluate() == trained.evaluate(tmp_path / "other.txt")
    shutil.copytree(run, tmp_path / "copy", ignore=shutil.ignore_patterns("text.*"))
    taken = [name for name in trained.arrays if trained.task.takes_from(RunDirectory(tmp_path / "copy"), name)]
    assert taken and all(name.startswith("encoder/") for name in taken)
    with pytest.raises(gr.UserError, match="Cannot read the vocabulary"):
        gr.load(tmp_path / "copy")


def test_partitions_on_a_mesh_train_and_generate_as_on_one_device(config, tmp_path):
    changes = {"output.kind": "partitioned", "output.partition_size": 14, "data.length": 2, "train.steps": 12}
    alone = gr.train(config(**changes), tmp_path / "one")
    split = gr.train(config(**changes, **{"mesh.data": 2, "mesh.vocab": 2}), tmp_path / "four")
    assert alone["partitions"] > 1 and split["test_loss"] == pytest.approx(alone["test_loss"], 1e-4)
    assert gr.load(tmp_path / "four").generate("a", 20) == gr.load(tmp_path / "one").generate("a", 20)


@pytest.mark.parametrize("kind", ["hierarchical", "adaptive", "nce"])
def test_single_steps_give_the_loss_of_a_window(config, task_of, kind):
    task = task_of(config(**{"output.kind": kind, "model.tie_embeddings": False, "output.head_size": 6}))
    batch = task.batch(0)
    rng = np.random.default_rng(0)
    model = task.model_def.bind(
        {name: rng.normal(0, 0.3, x.shape).astype(x.dtype) for name, x in task.model_def.shapes.items()}
    )
    step, states, total = nnx.jit(lambda model, *rest: model.step(*rest, gr.Dropout())), model.initial_states(4), 0
    for inputs, targets in zip(batch["inputs"].T, batch["targets"].T, strict=True):
        log_probs, states = step(model, inputs, states)
        total -= np.asarray(log_probs)[np.arange(4), targets].sum()
    rates = hyperparameters_of(task.config)
    whole = nnx.jit(lambda model, batch: objective(task, model, batch, model.initial_states(4), gr.Dropout(), rates)[0])
    assert whole(model, batch) == pytest.approx(total, 1e-5)


def test_probes_take_the_loss_of_each_windows_last_token(run, trained):
    findings = gr.probe(run, sequences=2, exponents=0, jacobian_steps=[1])
    ids = [EOS, *trained.task.stream("valid").ids]
    starts = (0, (len(ids) - 1) // 2)
    loss = -np.mean([reference(trained, ids[start : start + 8])[1][-1, ids[start + 8]] for start in starts])
    assert findings.loss == pytest.approx(loss, 1e-3) and len(findings.gradient.total.log10) == 8


@pytest.mark.parametrize("key", ["model.dropout.word", "model.dropout.weight", "model.temporal_penalty"])
def test_other_tasks_refuse_its_settings(key, tmp_path):
    with pytest.raises(gr.UserError, match=f"never reads {key}"):
        gr.train(gr.preset("adding").override({key: 0.1}), tmp_path)
