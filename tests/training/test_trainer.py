import json
import os
import shutil
import signal

import jax
import numpy as np
import pytest
from tensorboardX.proto import event_pb2

from gru_research import UserError, cell, load, preset, train
from gru_research.training.directory import RunDirectory
from gru_research.training.run import Diverged
from gru_research.training.trainer import train_pack

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU is exact to the bit")


def rows(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def losses(workdir):
    return [row["loss"] for row in rows(workdir)]


def contents(workdir):
    return {path: path.read_bytes() for path in workdir.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def unbroken(toy, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    train(toy(), workdir)
    return workdir


@pytest.fixture
def halfway(toy, tmp_path):
    train(toy(**{"train.steps": 10}), tmp_path / "run")
    return tmp_path / "run"


def test_the_toy_task_is_learnt_and_recorded(toy_run):
    results = json.loads((toy_run / "results.json").read_text())
    assert results["test_bleu"] > 90 and results["target_tokens_per_second"] > 0
    assert results["backend"] == "scan" and "not fused, because" in results["backend_reason"]
    assert results["valid_bleu"] == max(row.get("valid_bleu", 0) for row in rows(toy_run))
    assert rows(toy_run)[0]["gradient_norm/encoder/layer0_backward"] > 0

    events, logged = next((toy_run / "tensorboard").iterdir()).read_bytes(), []
    while events:
        size = int.from_bytes(events[:8], "little")
        logged += [
            v.simple_value for v in event_pb2.Event.FromString(events[12 : 12 + size]).summary.value if v.tag == "loss"
        ]
        events = events[16 + size :]
    assert logged == pytest.approx(losses(toy_run))


@on_cpu
def test_an_extended_run_equals_an_unbroken_one(toy, unbroken, tmp_path):
    train(toy(**{"train.steps": 7}), tmp_path)
    train(toy(), tmp_path)
    assert rows(tmp_path) == rows(unbroken)


@on_cpu
def test_sigterm_saves_and_the_same_call_resumes(toy, unbroken, tmp_path):
    with pytest.raises(SystemExit) as stop:
        train(toy(), tmp_path, lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    assert stop.value.code == 143 and os.listdir(tmp_path / "checkpoints") == ["6"]
    train(toy(), tmp_path)
    assert rows(tmp_path) == rows(unbroken)


@on_cpu
def test_early_stopping_survives_a_crash_and_a_torn_row(toy, tmp_path):
    config = toy(**{"train.steps": 500, "train.patience": 2, "train.valid_every": 5, "optimizer.learning_rate": 0.5})
    whole = train(config, tmp_path / "whole")
    assert whole["status"] == "stopped_early" and whole["steps"] == whole["best_step"] + 10

    def crash(run, row, state):
        if row["step"] == whole["steps"]:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        train(config.override({"train.checkpoint_every": 5}), tmp_path / "broken", crash)
    with (tmp_path / "broken" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9')
    assert train(config, tmp_path / "broken")["best_step"] == whole["best_step"]
    assert rows(tmp_path / "broken") == rows(tmp_path / "whole")


@on_cpu
@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data[:999] + b"x" * 99 + data[1098:]]
)
def test_a_damaged_last_checkpoint_is_set_aside(toy, unbroken, tmp_path, caplog, damage):
    workdir = shutil.copytree(unbroken, tmp_path / "run")
    (workdir / "results.json").unlink()
    largest = max((p for p in (workdir / "checkpoints/20").rglob("d/*")), key=lambda path: path.stat().st_size)
    largest.write_bytes(damage(largest.read_bytes()))
    train(toy(), workdir)
    assert "checkpoints/20 is damaged" in caplog.text and list(workdir.glob("damaged-20-*"))
    assert rows(workdir) == rows(unbroken)


def test_a_workdir_with_another_config_other_data_or_a_live_process_is_left_whole(toy, halfway, tmp_path):
    before, config = contents(halfway), toy()
    with open(config.data.train_source) as original:
        (edited := tmp_path / "edited").write_text(original.read().replace("s1 ", "s2 ", 1))
    with pytest.raises(UserError, match="seed is 0 there and 1 here"):
        train(toy(seed=1), halfway)
    with pytest.raises(UserError, match="other data"):
        train(toy(**{"data.train_source": edited}), halfway)
    with RunDirectory(halfway).locked(), pytest.raises(UserError, match="in use by another process"):
        train(config, halfway)
    assert contents(halfway) == before


def test_someone_elses_files_are_not_overwritten(toy, tmp_path):
    for name in ("results.json", "config.json"):
        (tmp_path / name).write_text("{}")
        with pytest.raises(UserError, match="another workdir"):
            train(toy(), tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["config.json", "results.json"]


def adding(**changes):
    small = {"data.length": 5, "model.hidden_size": 8, "train.steps": 12, "train.log_every": 4, "train.valid_every": 0}
    return preset("adding").override(small | {"optimizer.warmup_steps": 0} | changes)


def test_a_non_finite_loss_names_its_step_and_place_and_keeps_the_last_checkpoint(tmp_path):
    changes = {
        "optimizer.name": "sgd",
        "optimizer.learning_rate": 1e4,
        "optimizer.clip_norm": 0,
        "train.checkpoint_every": 2,
    }
    with pytest.raises(Diverged, match=r"step \d+: .* first in the (loss|gradient).* checkpoint of step \d+ is kept"):
        train(adding(**changes), tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["status"] == "diverged" and np.isfinite(losses(tmp_path)).all()
    assert 0 < results["steps"] - max(map(int, os.listdir(tmp_path / "checkpoints"))) <= 2


def test_a_nan_inside_a_cell_is_traced_to_its_layer(tmp_path):
    @cell
    def root(g, h):
        return h + g.input("x") ** 0.5

    with pytest.raises(Diverged, match=r"step 1: .* output of the layer encoder/layer0_forward"):
        train(adding(**{"model.cell": root}), tmp_path)


def test_members_of_a_pack_match_their_solo_runs_and_fail_alone(tmp_path):
    points = [
        {"seed": 1, "model.dropout.output": 0.2, "model.gates.bias.z": 3.0},
        {"optimizer.learning_rate": 1e30},
        {"seed": 2, "model.dropout.output": 0.1, "optimizer.clip_norm": 0.1},
    ]
    outcomes = train_pack([adding(**point) for point in points], [tmp_path / f"pack{k}" for k in range(3)])
    assert isinstance(outcomes[1], Diverged)
    for k in (0, 2):
        assert train(adding(**points[k]), tmp_path / f"solo{k}")["test_loss"] == pytest.approx(
            outcomes[k]["test_loss"], rel=1e-4
        )
        np.testing.assert_allclose(losses(tmp_path / f"pack{k}"), losses(tmp_path / f"solo{k}"), rtol=1e-4)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_a_run_moves_between_meshes_and_equals_one_device(toy, unbroken, tmp_path):
    train(toy(**{"train.steps": 10, "mesh.data": 2, "mesh.vocab": 2}), tmp_path)
    train(toy(), tmp_path)
    for name in ("loss", "gradient_norm", "valid_loss", "valid_bleu"):
        got, wanted = ([row.get(name, 0) for row in rows(workdir)] for workdir in (tmp_path, unbroken))
        np.testing.assert_allclose(got, wanted, rtol=1e-3)


# Early on it is the polynomial-decay average of Shamir and Zhang 2013, in which step t weighs (t + 9) choose 9.
@pytest.mark.parametrize(("decay", "weights"), [(0.999, [1, 10, 55]), (0.05, [1, 19, 380]), (0.0, [0, 0, 1])])
def test_best_last_and_averaged_parameters_are_kept(toy, tmp_path, decay, weights):
    seen = []
    config = toy(**{"train.log_every": 1, "train.valid_every": 1, "train.average_decay": decay})
    for steps in (2, 3):
        config.train.steps = steps
        results = train(config, tmp_path, lambda run, row, state: seen.append(jax.tree.map(np.array, state.entries())))
    name = "decoder/readout/matrix"
    wanted = {
        "last": seen[-1]["last"][name],
        "averaged": np.average([copies["last"][name] for copies in seen], axis=0, weights=weights),
        "best": seen[results["best_step"] - 1]["averaged"][name],
    }
    for which, array in wanted.items():
        np.testing.assert_allclose(load(tmp_path, parameters=which).members[0].params[name], array, atol=1e-6)


def test_running_out_of_memory_is_explained(tmp_path):
    with pytest.raises(UserError, match=r"Out of memory.*data\.batch_size"):
        train(adding(**{"data.batch_size": 10**15}), tmp_path)
