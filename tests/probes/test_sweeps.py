"""Probing each run of a sweep, and what is stored."""

import json
import shutil

import numpy as np
import pytest

import gru_research as gr
from gru_research.cli.main import main
from gru_research.probes import stored
from gru_research.sweeps.plan import plan
from gru_research.training.directory import RunDirectory

SETTINGS = {"data.length": 5, "model.hidden_size": 8, "train.steps": 20, "train.log_every": 5, "train.valid_every": 10}
CONFIG, SEEDS = gr.preset("adding").override(SETTINGS | {"train.checkpoint_every": 10}), gr.grid({"seed": [0, 1]})


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("packed")
    gr.run_sweep(CONFIG, SEEDS, workdir, pack=2, probe=True)
    return workdir


@pytest.fixture
def sweep(packed, tmp_path):
    return shutil.copytree(packed, tmp_path / "sweep")


def statuses(workdir, **options):
    return [run.status for run in gr.probe_sweep(workdir, **{"plots": "none"} | options)]


def test_a_pack_records_each_members_gradient_and_trains_as_it_would_have(packed, tmp_path):
    for point in gr.run_sweep(CONFIG, SEEDS, tmp_path, pack=2):
        assert RunDirectory(point.workdir).metrics() == RunDirectory(packed / point.name).metrics()
        found = gr.probe(packed / point.name, parameters="last")
        assert list(found.history) == [0, 5, 10, 15, 20]
        np.testing.assert_allclose(found.history[20].gradient.log10, found.gradient.total.log10, atol=1e-6)


def test_each_run_is_probed_as_if_alone_and_only_once(sweep, capsys):
    plan(CONFIG, [{"seed": 9}], sweep)[0].record_failure("No luck.", "failed")
    printed = []
    for _ in range(2):
        assert main(["probe", f"--workdir={sweep}", "--json", "--plots=none"]) == 0
        printed.append(json.loads(capsys.readouterr().out))
    assert printed[0] == printed[1] and [x["status"] for x in printed[0]["not_probed"]] == ["skipped"]
    for run in printed[0]["runs"]:
        assert run == {"workdir": run["workdir"]} | gr.probe(run["workdir"]).to_json()
    assert statuses(sweep) == ["up to date", "up to date", "skipped"]
    assert statuses(sweep, exponents=0)[:2] == ["probed"] * 2
    assert main(["probe", f"--workdir={sweep}", "--clamp=forget=1"]) == 1
    assert capsys.readouterr().out.count("failed\t") == 2


def test_findings_and_plots_go_with_the_parameters_that_they_describe(sweep, monkeypatch):
    first, second = RunDirectory(sweep).runs()
    monkeypatch.setattr("gru_research.probes.sweep._LEAST_FOR_A_PROCESS", 1)
    assert statuses(first.path, plots="svg") == ["probed"]
    assert statuses(first.path, plots="svg") == ["up to date"]
    (first.path / "probe" / "gates.svg").unlink()
    assert statuses(sweep, plots="svg") == ["probed"] * 2
    kept = (first.path / "probe" / "findings.json").read_bytes()
    (first.path / "probe" / "mine.png").write_bytes(b"")

    gr.run_sweep(CONFIG.override({"train.steps": 30}), SEEDS, sweep, pack=2)
    assert sorted(path.name for path in (first.path / "probe").iterdir()) == ["mine.png", "steps"]
    # As when a probe ends after training has saved again, or the file was cut short.
    (first.path / "probe" / "findings.json").write_bytes(kept)
    (second.path / "probe" / "findings.json").write_bytes(kept[:100])
    assert stored.read(first) == stored.read(second) == {"": None}
    assert statuses(sweep) == ["probed"] * 2
