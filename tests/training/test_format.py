"""Runs stored by a release open in every later one. Never regenerate a fixture: add one for each new format."""

import hashlib
import json
import shutil
import tarfile
from pathlib import Path

import pytest

from gru_research import UserError, grid, load, load_cells, preset, probe, product, run_sweep, train, write_report
from gru_research.data.corpus import load_corpus
from gru_research.reports import records
from gru_research.sweeps.folders import assign_folders
from gru_research.training.definition import Definition, inheriting
from gru_research.training.directory import RunDirectory
from gru_research.training.loading import StoredRun
from gru_research.training.presets import find_config


def unpack(name, folder, monkeypatch):
    with tarfile.open(Path(__file__).with_name(name)) as archive:
        archive.extractall(folder, filter="data")
    monkeypatch.chdir(folder)
    return json.loads(Path("expected.json").read_text())


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Format 1: a run, its corpus, and `expected.json` with what it translated and how it went on training."""
    return unpack("format_1.tar.xz", tmp_path, monkeypatch)


def test_format_1_translates_as_it_did(stored):
    for parameters, wanted in stored["translations"].items():
        found = load("run", parameters=parameters).n_best(stored["sentences"], 1, shortlist=(8, 3))
        assert [[text, score] for ((text, score),) in found] == [[t, pytest.approx(s, abs=0.02)] for t, s in wanted]


def test_format_1_resumes_as_it_did(stored):
    run = StoredRun("run")
    train(run.config.override({"train.steps": stored["next_row"]["step"]}), "run")
    assert run.directory.metrics()[-1]["loss"] == pytest.approx(stored["next_row"]["loss"], rel=0.01)


def test_a_later_format_is_refused(stored):
    config = Path(shutil.copytree("run", "later"), "config.json")
    config.write_text(config.read_text().replace('"format_version": 1', '"format_version": 999'))
    with pytest.raises(UserError, match="format version 999"):
        load("later")


@pytest.fixture
def more(tmp_path, monkeypatch):
    """Format 1: other optimisers and tasks, partitions, a user's cell and a sweep, with what each of them gave."""
    expected = unpack("format_1_more.tar.xz", tmp_path, monkeypatch)
    load_cells("cells.py")
    return expected


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and "report." not in path.name}


@pytest.mark.parametrize("name", ["sgd", "sgd_default_rate", "adadelta", "own_cell", "partitions"])
def test_the_command_that_started_a_run_of_format_1_resumes_it_twice_as_it_would_have(more, name):
    wanted = more["runs"][name]
    for steps in (25, 30):
        train(preset(wanted["preset"]).override(wanted["settings"] | {"train.steps": steps}), name)
    row = RunDirectory(name).metrics()[-1]
    assert {key: row[key] for key in wanted["row_30"]} == pytest.approx(wanted["row_30"], rel=2e-3, abs=1e-6)
    assert RunDirectory(name).read_json("config.json")["format_version"] == 2


@pytest.mark.parametrize("name", ["adadelta", "own_cell", "partitions"])
def test_a_run_of_format_1_scores_probes_and_reports_without_being_written_to(more, name):
    wanted, before = more["runs"][name], contents()
    assert load(name).evaluate(split="valid")["loss"] == pytest.approx(wanted["valid_loss"], rel=1e-3)
    found = probe(name, exponents=0, jacobian_steps=())
    assert found.loss == pytest.approx(wanted["probe_loss"], rel=1e-3)
    assert list(found.gradient.total.log10) == pytest.approx(wanted["log10_gradient"], abs=0.01)
    assert f"{wanted['valid_loss']:.4g}" in Path(write_report(name, attention=False)).read_text()
    assert contents() == before


def test_a_users_cell_of_format_1_is_still_told_from_its_edited_form(more):
    Path("cells.py").write_text(Path("cells.py").read_text().replace("0.9", "0.8"))
    with pytest.raises(UserError, match="another definition"):
        load("own_cell", cells="cells.py")


def test_a_sweep_of_format_1_knows_its_points_and_takes_more_seeds(more):
    wanted, before = more["sweep"], contents()
    config = preset("adding").override(wanted["settings"])
    points = run_sweep(config, wanted["points"], "sweep")
    assert [(point.name, point.status) for point in points] == [(name, "finished") for name in wanted["names"]]
    assert points[2].overrides["optimizer.options.dampening"] == 0.9 and contents() == before

    run_sweep(config, product(wanted["points"][1:], grid({"seed": [0, 1]})), "sweep")
    runs = records.read_records("sweep")
    groups = records.grouped(runs, [key for key in records.swept_keys(runs) if key != "seed"])
    # The new seed of sgd takes today's steps, so it is another row.
    assert sorted(group.finished for group in groups) == [1, 1, 1, 2]


def test_format_2_knows_a_users_cell_task_optimiser_and_schedule_under_other_libraries(tmp_path, monkeypatch):
    wanted = unpack("format_2.tar.xz", tmp_path, monkeypatch)
    # As after a release that traces all of them into other operations.
    stored = json.loads(Path("run/config.json").read_text())
    for fingerprint in stored["fingerprints"]["code"].values():
        fingerprint |= {"program": "other operations", "libraries": "other libraries"}
    Path("run/config.json").write_text(json.dumps(stored))

    config = find_config("own.py")
    assert load("run").evaluate()["loss"] == pytest.approx(wanted["test_loss"], rel=1e-3)
    train(config.override({"train.steps": 15}), "run")
    assert RunDirectory("run").metrics()[-1] == pytest.approx(wanted["row_15"], rel=2e-3, abs=1e-6)


def test_a_table_of_format_1_is_still_read_as_it_stood(stored):
    rows = ["", "target\tsource", '"say ""a"""\tb', "<p>\t<p>", "target\tsource", "c\td"]
    Path("pairs.tsv").write_text("\n".join(rows))
    old = json.loads(Path("run/config.json").read_text())
    old["data"] |= {key: "" for key in old["data"] if key.startswith(("train_", "valid_", "test_"))}
    old["data"] |= {"train_tsv": "pairs.tsv", "source_column": "1", "target_column": "2"}
    Path("run/config.json").write_text(json.dumps(old))
    config = inheriting(preset().override({"data.train_tsv": "pairs.tsv"}), RunDirectory("run").identity())
    text = "".join(f"{row}\n" for row in ["train", "\t", *rows[2:]])
    assert load_corpus(config.data).fingerprint == hashlib.sha256(text.encode()).hexdigest()


@pytest.mark.parametrize("typed", [{}, {"source_column": "1"}, {"source_column": "2", "target_column": "1"}])
def test_a_sweep_knows_its_runs_on_a_table_of_format_1(stored, typed):
    file = Path(shutil.move("run", Path("sweep", "run")), "config.json")
    old = json.loads(file.read_text())
    old["data"] |= {key: "" for key in old["data"] if key.startswith(("train_", "valid_", "test_"))}
    old["data"] |= {"train_tsv": "pairs.tsv", "source_column": "1", "target_column": "2"} | typed
    file.write_text(json.dumps(old))
    as_typed = {"literal": False, "source_column": "", "target_column": ""} | typed
    config = RunDirectory(file.parent).identity().config.override({f"data.{key}": x for key, x in as_typed.items()})
    (folder,) = assign_folders(RunDirectory("sweep"), [Definition(config)])
    assert folder.directory.path.name == "run"
