"""`probe` on stored runs, and the record kept in training."""

import dataclasses
import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

import gru_research as gr
from gru_research.cli.main import main
from gru_research.probes.output import save_plots, summary

QUICK = ["--exponents=0", "--jacobian_steps="]
ADDING = ["--config=adding", "--config.data.length=12", "--config.model.hidden_size=8", "--config.train.log_every=5"]
ADDING += ["--config.model.dropout.kind=zoneout", "--config.model.dropout.horizontal=0.05"]


@pytest.fixture
def run(toy_run, tmp_path):
    return shutil.copytree(toy_run, tmp_path / "run")


@pytest.fixture(scope="module")
def findings(toy_run):
    return gr.probe(toy_run)


@pytest.fixture(scope="module")
def adding_run(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("adding")
    for steps in (5, 10):
        assert main(["train", f"--workdir={workdir}", *ADDING, f"--config.train.steps={steps}", "--probe"]) == 0
    return workdir


def probed(capsys, workdir, *flags):
    capsys.readouterr()
    assert main(["probe", f"--workdir={workdir}", "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)


def test_the_command_prints_json_and_writes_plots(run, findings, capsys):
    data = probed(capsys, run)
    assert data["lag"] == list(range(len(data["gradient_norm"])))
    np.testing.assert_allclose(data["gradient_norm"], findings.gradient.total.norm)
    np.testing.assert_allclose(np.log10(data["gradient_norm"]), data["log10_gradient_norm"])
    assert list(data["layers"]) == ["layer0_forward", "layer0_backward", "decoder/layer0_forward"]
    assert data["layers"]["layer0_forward"]["with_attention"]["gradient_norm"] != data["gradient_norm"]
    for name in ("gradient", "training", "jacobian", "gates", "heat_map"):
        assert (run / "probe" / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_an_encoder_with_its_update_gate_clamped_to_one_has_a_flat_gradient(run, capsys):
    data = probed(capsys, run, "--clamp=update=1", "--plots=none", *QUICK)
    assert data["gradient_norm"][0] > 0
    np.testing.assert_allclose(data["gradient_norm"], data["gradient_norm"][0], rtol=1e-6)
    assert [path.name for path in (run / "probe").iterdir()] == ["findings-update_clamped_to_1.json"]


def test_words_stay_text_in_plots(findings, tmp_path, recwarn):
    words = ["$x^$", "你好", "<&>", *findings.words[3:]]
    only_top = {findings.top: findings.layers[findings.top]}
    changed = dataclasses.replace(findings, layer_words={findings.top: words}, layers=only_top, changes=["$a_$ / b"])
    names = save_plots(changed, tmp_path, "pdf")
    assert (tmp_path / "gradient-_a__b.pdf").read_bytes().startswith(b"%PDF")
    texts = {element.text for element in ElementTree.parse(tmp_path / names[-1]).iter()}
    assert set(words) <= texts
    assert not [warning for warning in recwarn if "Glyph" in str(warning.message)]


def test_a_run_without_its_data_or_a_place_for_plots_still_gives_its_result(run, capsys):
    config = json.loads((run / "config.json").read_text())
    config["data"]["train_source"] = str(run / "gone")
    (run / "config.json").write_text(json.dumps(config))
    (run / "probe").write_text("in the way")
    assert main(["probe", f"--workdir={run}", *QUICK]) == 0
    printed = capsys.readouterr()
    assert "Gradient norm in layer0_forward" in printed.out
    assert "samples in results.json" in printed.err
    assert "No plots were written" in printed.err


def test_given_sentences_are_probed(toy_run):
    found = gr.probe(toy_run, pairs=[("s1 new s2", "t1 t2"), ("", "t4")], exponents=0, jacobian_steps=())
    assert found.words == ["s1", "new", "s2", "</s>"]
    assert len(found.gradient.total.norm) == len(found.layers[found.top].first_sequence["update"]) == 4


def test_the_record_of_a_resumed_run_ends_at_its_last_parameters(adding_run):
    found = gr.probe(adding_run, parameters="last")
    assert list(found.history) == [0, 5, 10]
    np.testing.assert_allclose(found.history[10].gradient.log10, found.gradient.total.log10, atol=1e-6)
    assert not np.allclose(found.history[5].gradient.log10, found.gradient.total.log10, atol=1e-6)


def test_step_0_is_where_training_starts_and_recording_changes_nothing(adding_run, tmp_path):
    assert main(["train", f"--workdir={tmp_path}", *ADDING, "--config.train.steps=0"]) == 0
    untrained, trained = gr.probe(tmp_path, parameters="last"), gr.probe(adding_run)
    np.testing.assert_allclose(trained.history[0].gradient.log10, untrained.gradient.total.log10, atol=1e-5)
    assert main(["train", f"--workdir={tmp_path}", *ADDING, "--config.train.steps=10"]) == 0
    last_rows = [(run / "metrics.jsonl").read_text().splitlines()[-1] for run in (tmp_path, adding_run)]
    assert last_rows[0] == last_rows[1]


def test_a_long_sequence_is_readable_in_the_table(adding_run):
    found = gr.probe(adding_run, length=10_000, sequences=2, exponents=0, jacobian_steps=())
    assert list(found.history) == [0]
    lag, total, *_ = next(line.split() for line in summary(found).splitlines() if "9999" in line)
    mantissa, exponent = map(float, total.split("e"))
    assert exponent < -400
    assert np.log10(mantissa) + exponent == pytest.approx(found.gradient.total.log10[int(lag)], abs=0.003)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--clamp=updat=1", "Did you mean 'update'"),
        ("--clamp=update", "TAP=NUMBER"),
        ("--clamp=update=nan", "finite"),
        ("--stop_gradient=forget", "Choose from"),
        ("--length=50", "no data.length"),
        ("--source=a.txt", "go together"),
        ("--jacobian_steps=two", "whole numbers"),
        ("--parameters=first", "initial"),
    ],
)
def test_mistakes_get_a_short_message(toy_run, capsys, flag, message):
    assert main(["probe", f"--workdir={toy_run}", flag]) == 1
    assert message in capsys.readouterr().err
