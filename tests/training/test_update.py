import jax
import numpy as np
import pytest

from gru_research import train
from gru_research.models.model_def import layer_of
from gru_research.training import trainer
from gru_research.training.programs import Programs
from gru_research.training.update import Update


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_each_layer_gets_its_own_norm_and_keeps_a_nan_to_itself(toy, task_of, monkeypatch, platform):
    task, random = task_of(toy()), np.random.default_rng(0)
    update, model_def = Update(task, ["loss", "weight"], Programs()), task.model_def
    gradients = {name: random.standard_normal(x.shape, np.float32) for name, x in model_def.shapes.items()}
    gradients["decoder/bridge/bias"][0] = np.nan
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    wanted = [sum((g**2).sum() for name, g in gradients.items() if layer_of(name) == x) for x in update.layers]
    assert np.isnan(wanted).sum() == 1
    np.testing.assert_allclose(jax.jit(update._squared_norms)(gradients), wanted, rtol=1e-5)


def test_compiling_ahead_has_every_shape_ready_at_the_first_step(toy, bare, tmp_path, monkeypatch):
    config, compiled = toy(**bare, **{"data.buckets": 2, "model.hidden_size": 10, "train.log_every": 1}), []
    monkeypatch.setattr(trainer, "compiles_ahead", lambda: True)

    def watcher(run, row, state):
        steps = [key for key in run.update().programs.compiled if key[0] == "step"]
        compiled.extend([len(steps), len(run.task._batches.shapes)])
        raise InterruptedError

    with pytest.raises(InterruptedError):
        train(config, tmp_path, watcher)
    assert compiled == [2, 2]
