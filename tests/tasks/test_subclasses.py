"""A user's file changes a built-in task by subclassing it."""

from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from scipy.special import rel_entr

import gru_research as gr
from gru_research.training.config import TASKS

R_DROP = Path(__file__).parents[2] / "experiments" / "r_drop.py"


@pytest.fixture
def r_drop(toy, bare):
    gr.load_cells(R_DROP)
    return toy(**bare, **{"data.task": "r_drop", "train.steps": 2, "decode.dictionary": False})


@pytest.mark.parametrize("name", sorted(TASKS.built_in))
def test_a_subclass_has_the_preset_and_options_of_its_task(name, monkeypatch):
    monkeypatch.setitem(TASKS, "mine", None)
    gr.task(type("mine", (gr.find_task(name),), {}))
    assert gr.preset("mine").override({"data.task": name}).flat() == gr.preset(name).flat()


def test_an_unknown_task_is_named():
    with pytest.raises(gr.UserError, match="Did you mean 'translation'"):
        gr.find_task("translate")


def test_r_drop_is_the_mean_loss_of_two_passes_and_their_divergence(r_drop, task_of):
    task, dropout = task_of(r_drop), gr.Dropout(1, output=0.3)
    task.hyperparameters, batch = {"output.label_smoothing": 0.1}, task.batch(0)

    @jax.jit
    def run():
        model, passes = task.model(nnx.Rngs(0)), [dropout.fold(np.int32(copy)) for copy in range(2)]
        blockwise = [model.loss(batch, each, 0.1) for each in passes]
        return task.loss(model, batch, None, dropout), blockwise, [model.log_probs(batch, each) for each in passes]

    loss, blockwise, log_probs = run()
    p, q = np.exp(log_probs)[:, batch["target"] != 0]
    assert loss.total == pytest.approx(np.mean(blockwise), rel=1e-5)
    assert loss.penalty == pytest.approx(1.5 * (rel_entr(p, q) + rel_entr(q, p)).sum(-1).mean() / 2, rel=1e-3)
    assert loss.penalty > 0


def test_it_trains_and_translates(r_drop, tmp_path):
    results = gr.train(r_drop, tmp_path)
    sources, wanted = ([sample[key] for sample in results["samples"]] for key in ("source", "translation"))
    assert gr.load(tmp_path, cells=R_DROP).translate(sources) == wanted


@pytest.mark.parametrize("changes", [{"mesh.vocab": 2}, {"output.kind": "partitioned", "output.partition_size": 16}])
def test_part_of_the_vocabulary_is_not_passed_off_as_all_of_it(changes, r_drop, tmp_path):
    with pytest.raises(gr.UserError, match="log_probs needs"):
        gr.train(r_drop.override(changes), tmp_path)
