"""Every result belongs to the settings beside it."""

import csv
import json
import os
import shutil
import signal

import pytest

import gru_research as gr
from gru_research.cli.main import main
from gru_research.reports import records
from gru_research.sweeps.plan import as_assignments, plan
from gru_research.training.directory import RunDirectory

TINY = {"data.length": 5, "model.hidden_size": 8, "train.steps": 20, "train.log_every": 5, "train.valid_every": 10}
# Its validation loss goes up and down.
ERRATIC = {"optimizer.learning_rate": 0.5, "optimizer.warmup_steps": 0, "train.average_decay": 0}


def tiny(**changes):
    return gr.preset("adding").override(TINY | changes)


def scores(results):
    return {name: results[name] for name in ("steps", "best_step", "valid_loss", "test_loss")}


def groups(workdir):
    runs = records.read_records(workdir)
    found = records.grouped(runs, [key for key in records.swept_keys(runs) if key != "seed"])
    return {as_assignments(group.settings) or "all runs": group.finished for group in found}


def test_another_beam_size_scores_the_run_again(toy, tmp_path):
    first = gr.train(toy(), tmp_path / "a")
    again, fresh = (gr.train(toy(**{"decode.beam_size": 1}), tmp_path / name) for name in "ab")
    assert again["samples"] == fresh["samples"] != first["samples"] and again["test_bleu"] == fresh["test_bleu"]
    assert again["train_seconds"] == first["train_seconds"] and gr.load(tmp_path / "a").config.decode.beam_size == 1


def test_fewer_steps_are_refused_by_train_and_are_a_new_run_in_a_sweep(tmp_path):
    (long,) = gr.run_sweep(tiny(), [{}], tmp_path)
    with pytest.raises(gr.UserError, match=r"20 steps, which cannot go back to train\.steps=10"):
        gr.train(tiny(**{"train.steps": 10}), long.workdir)
    (short,) = gr.run_sweep(tiny(**{"train.steps": 10}), [{}], tmp_path)
    assert short.results["steps"] == 10 and long.read() == long


def test_a_run_in_pieces_ends_with_the_best_model_of_an_unbroken_one(tmp_path):
    whole, pieces = gr.train(tiny(**ERRATIC), tmp_path / "whole"), []
    for steps in range(1, 21):
        pieces.append(gr.train(tiny(**ERRATIC, **{"train.steps": steps}), tmp_path / "pieces"))
        if steps in (13, 17):
            assert gr.load(tmp_path / "pieces").evaluate()["loss"] == pieces[-1]["test_loss"]
    assert min(each["valid_loss"] for each in pieces) < whole["valid_loss"]
    assert scores(pieces[-1]) == scores(whole)
    assert RunDirectory(tmp_path / "pieces").metrics() == RunDirectory(tmp_path / "whole").metrics()


@pytest.mark.parametrize("log_every", [1, 5])
def test_a_run_stopped_at_a_step_and_finished_there_has_its_last_validation(tmp_path, log_every):
    def stop_soon(run, row, state):
        if row["step"] == 15:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(SystemExit):
        gr.train(tiny(**{"train.log_every": log_every}), tmp_path / "stopped", stop_soon)
    config = tiny(**{"train.log_every": log_every, "train.steps": 16})
    stopped, whole = (gr.train(config, tmp_path / name) for name in ("stopped", "whole"))
    assert scores(stopped) == scores(whole) and whole["best_step"] == 16
    assert RunDirectory(tmp_path / "stopped").metrics() == RunDirectory(tmp_path / "whole").metrics()
    assert gr.load(tmp_path / "stopped").evaluate()["loss"] == whole["test_loss"]


def test_matched_allows_for_the_command_line(tmp_path, capsys):
    (path := tmp_path / "cells.py").write_text(
        "from gru_research import *\ndef get_config(): return preset('adding')\n"
        "def get_sweep(): return matched(get_config(), grid({'model.cell': ['gru', 'min_gru']}), 1000)\n"
    )
    assert main(["sweep", str(path), f"--workdir={tmp_path}/w", "--dry_run", "--config.model.layers=2"]) == 0
    gru, minimal = (int(line.rpartition("=")[2]) for line in capsys.readouterr().out.splitlines())
    # Two layers and a readout, counted by hand.
    assert gru == min(range(1, 99), key=lambda h: abs(9 * h * h + 15 * h + 1 - 1000))
    assert minimal == min(range(1, 99), key=lambda h: abs(2 * h * h + 9 * h + 1 - 1000))


def test_a_grid_of_steps_grows_and_shrinks_without_training_a_point_twice(tmp_path):
    (first,) = gr.run_sweep(tiny(), gr.grid({"train.steps": [20]}), tmp_path)
    old, new = gr.run_sweep(tiny(), gr.grid({"train.steps": [20, 40]}), tmp_path)
    assert old == first and groups(tmp_path) == {"train.steps=20": 1, "train.steps=40": 1}
    assert plan(tiny(), [{"train.steps": 40}], tmp_path) == [new]


def test_seeds_stay_one_row_through_early_stops_extensions_and_other_logging(tmp_path):
    config = tiny(**ERRATIC, **{"train.patience": 1, "train.valid_every": 5, "train.steps": 10})
    first = gr.run_sweep(config, gr.grid({"seed": range(4)}), tmp_path)
    assert {point.results["status"] for point in first} == {"finished", "stopped_early"}
    gr.run_sweep(config.override({"train.steps": 30, "train.log_every": 7}), gr.grid({"seed": range(5)}), tmp_path)
    assert groups(tmp_path) == {"all runs": 5}


def test_the_report_keeps_apart_other_contents_of_a_file_and_counts_a_copy_once(toy_run, tmp_path):
    for name, seed, data in (("a", 0, "old"), ("b", 1, "old"), ("c", 2, "new"), ("copy", 0, "old")):
        path = shutil.copytree(toy_run, tmp_path / name) / "config.json"
        stored = json.loads(path.read_text())
        stored["seed"], stored["fingerprints"]["data"] = seed, data
        path.write_text(json.dumps(stored))
    assert groups(tmp_path) == {"data version=new": 1, "data version=old": 2}
    gr.write_report(tmp_path, attention=False)
    with (tmp_path / "report.csv").open(encoding="utf-8-sig") as file:
        assert [row["status"] for row in csv.DictReader(file)] == ["finished"] * 3 + ["repeated"]


@pytest.mark.parametrize(
    ("key", "value"),
    [("model.bidirectional", True), ("data.train_tsv", "absent"), ("decode.beam_size", 2), ("output.kind", "nce")],
)
def test_a_setting_that_the_task_never_reads_is_refused_even_at_its_default(tmp_path, key, value):
    with pytest.raises(gr.UserError, match=f"data.task=adding never reads {key}"):
        gr.train(tiny(**{key: value}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_presets_and_sweeps_over_tasks_may_hold_settings_for_another_task(tmp_path):
    assert plan(gr.preset("multi30k").override({"data.task": "adding"}), [{}], tmp_path)
    assert plan(gr.Config().override({"data.length": 7}), gr.grid({"data.task": ["adding", "translation"]}), tmp_path)
    with pytest.raises(gr.UserError, match=r"adding or copy never reads model\.bidirectional"):
        plan(tiny(**{"model.bidirectional": False}), gr.grid({"data.task": ["adding", "copy"]}), tmp_path)


@pytest.mark.parametrize(
    ("key", "values", "idle", "active"),
    [
        ("optimizer.beta2", [0.9, 0.8], {"optimizer.name": "sgd"}, {}),
        ("optimizer.momentum", [0.9, 0.8], {"optimizer.name": "adadelta"}, {}),
        ("optimizer.floor", [0.1, 0.2], {}, {"optimizer.schedule": "cosine"}),
        ("model.dropout.horizontal", [0.1, 0.2], {"model.cell": "min_gru"}, {}),
        ("model.dropout.horizontal", [0.1, 0.2], {"model.cell": "min_gru"}, {"model.dropout.kind": "zoneout"}),
        ("model.dropout.kind", ["step", "zoneout"], {}, {"model.dropout.horizontal": 0.1}),
        ("model.dropout.vertical", [0.1, 0.2], {}, {"model.layers": 2}),
        ("model.gates.bias.z", [0, 3], {"model.gates.chrono": 9}, {}),
        ("data.batch_size", [4, 8], {"data.batch_tokens": 40}, {}),
        ("train.patience", [1, 2], {"train.valid_every": 0}, {}),
    ],
)
def test_points_that_differ_only_in_an_idle_setting_share_a_run(tmp_path, caplog, key, values, idle, active):
    def runs(changes):
        return len({point.workdir for point in plan(tiny(**changes), gr.grid({key: values}), tmp_path)})

    assert runs(active) == 2 and not caplog.text
    assert runs(idle) == 1 and f"{key} has no effect" in caplog.text


def test_two_names_of_one_optimiser_are_one_run(tmp_path):
    assert len({point.workdir for point in plan(tiny(), gr.grid({"optimizer.name": ["adam", "adamw"]}), tmp_path)}) == 1


def test_an_idle_setting_makes_no_row_of_its_own(tmp_path):
    gr.run_sweep(tiny(), gr.grid({"optimizer.name": ["adam", "sgd"], "optimizer.beta2": [0.9, 0.8]}), tmp_path)
    assert len(groups(tmp_path)) == 3 and groups(tmp_path)["optimizer.name=sgd optimizer.beta2=not used"] == 1


def test_train_takes_neither_a_sweeps_folder_nor_a_users_files(toy, toy_run, tmp_path):
    shutil.copytree(toy_run, tmp_path / "sweep" / "run")
    with pytest.raises(gr.UserError, match="holds a sweep"):
        gr.train(tiny(), tmp_path / "sweep")
    (tmp_path / "own").mkdir()
    for name in ("source.vocabulary.json", ".partial-download"):
        (tmp_path / "own" / name).write_text("mine")
    with pytest.raises(gr.UserError, match=r"holds source\.vocabulary\.json"):
        gr.train(toy(), tmp_path / "own")
    gr.train(tiny(), tmp_path / "own")
    assert {(tmp_path / "own" / name).read_text() for name in ("source.vocabulary.json", ".partial-download")} == {
        "mine"
    }
