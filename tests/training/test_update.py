import jax
import numpy as np
import pytest

from gru_research import find_cell, train
from gru_research.models.blueprint import layer_of
from gru_research.training import trainer
from gru_research.training.directory import RunDirectory
from gru_research.training.tasks import make_task
from gru_research.training.update import Update


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_each_layer_gets_its_own_norm_and_keeps_a_nan_to_itself(toy, tmp_path, monkeypatch, platform):
    config, random = toy(), np.random.default_rng(0)
    blueprint = make_task(config, find_cell("gru"), config.mesh.build(), RunDirectory(tmp_path)).blueprint
    update = Update([config], blueprint)
    gradients = {name: random.standard_normal(x.shape, np.float32) for name, x in blueprint.shapes.items()}
    gradients["decoder/bridge/bias"][0] = np.nan
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    wanted = [sum((g**2).sum() for name, g in gradients.items() if layer_of(name) == x) for x in update.layers]
    assert np.isnan(wanted).sum() == 1
    np.testing.assert_allclose(jax.jit(update._squared_norms)(gradients), wanted, rtol=1e-5)


def test_compiling_ahead_has_every_shape_ready_at_the_first_step(toy, tmp_path, monkeypatch):
    config, compiled = toy(**{"data.buckets": 2, "model.hidden_size": 10, "train.log_every": 1}), []
    monkeypatch.setattr(trainer, "compiles_ahead", lambda: True)

    def watcher(run, row, state):
        compiled.extend([len(Update([run.config], run.task.blueprint).programs.steps), len(run.task.batches.shapes)])
        raise InterruptedError

    with pytest.raises(InterruptedError):
        train(config, tmp_path, watcher)
    assert compiled == [2, 2]
