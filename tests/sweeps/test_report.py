import csv
import json
import re
import shutil
import statistics

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.stats import ttest_ind

from gru_research import Range, UserError, grid, product, random_search, read_study, zipped
from gru_research.cli.main import main
from gru_research.probes import stored
from gru_research.reports import records
from gru_research.reports.files import write_report
from gru_research.reports.tables import difference, escaped
from gru_research.sweeps.plan import plan
from gru_research.training.directory import Identity, RunDirectory


def invent(config, sweep, workdir, loss):
    """Finished runs that were never trained."""
    points = plan(config, sweep, workdir)
    for point in points:
        directory = RunDirectory(point.workdir)
        directory.path.mkdir(parents=True)
        directory.save_identity(Identity(point.config, idle=None))
        directory.save_results({"status": "finished", "steps": 20, "valid_loss": loss(point.config)})
        directory.write("metrics.jsonl", "".join(json.dumps({"step": k, "loss": 1 / k}) + "\n" for k in range(1, 500)))
    return points


def written(workdir):
    write_report(workdir, figures="none")
    with (workdir / "report.csv").open(encoding="utf-8-sig", newline="") as file:
        return (workdir / "report.html").read_text(encoding="utf-8"), list(csv.DictReader(file))


def test_statistics_over_seeds_and_keys(tiny, tmp_path):
    cells = zipped({"model.cell": ["gru", "lstm"], "model.hidden_size": [9, 8]})
    sweep = product(cells, grid({"model.layers": [1, 2], "seed": [0, 1, 5]}))
    invent(tiny(), sweep, tmp_path, lambda c: c.seed + c.model.hidden_size / c.model.layers)
    runs = records.read_records(tmp_path)
    keys = records.swept_keys(runs)
    assert keys == ["seed", "model.cell", "model.hidden_size", "model.layers"]
    best = records.ranked(records.grouped(runs, keys[1:]), records.Score("valid_loss"))[0]
    assert best.settings == {"model.cell": "lstm", "model.hidden_size": 8, "model.layers": 2}
    assert best.spread("valid_loss") == (6, statistics.stdev([0, 1, 5]))
    by_cell, by_layers = records.effects(runs, keys[1:])
    assert list(by_cell[0].settings) == ["model.cell", "model.hidden_size"]
    assert [level.spread("valid_loss").mean for level in by_layers] == [10.5, 6.25]
    page, rows = written(tmp_path)
    assert "± 2.6" in page and len(rows) == 12 and page.count('class="effect"') == 2


def test_a_random_search_gets_a_chart_for_each_key(tiny, tmp_path):
    space = {"optimizer.learning_rate": Range(1e-4, 1, log=True), "model.gates.bias.z": Range(-2, 2)}
    invent(tiny(), random_search(space, 15), tmp_path, lambda config: config.optimizer.learning_rate)
    assert written(tmp_path)[0].count("<figcaption>validation loss against") == 2


def test_failed_and_damaged_runs_are_listed_and_their_text_stays_text(tiny, tmp_path):
    _, damaged = invent(tiny(), [{"seed": 0}, {"model.gates.bias.z": -1}], tmp_path, lambda _: 1.0)
    RunDirectory(damaged.workdir).write("results.json", "{")
    plan(tiny(), [{"seed": 9}], tmp_path)[0].record_failure("=SUM(A1) <script>坏了</script>", "failed")
    page, rows = written(tmp_path)
    assert "<script" not in page and "&lt;script&gt;坏了" in page and "results.json is damaged" in page
    assert sorted(row["status"] for row in rows) == ["failed", "failed", "finished"]
    assert rows[-1]["error"].startswith("'=SUM") and "-1.0" in {row["model.gates.bias.z"] for row in rows}


def test_a_sweep_in_which_nothing_started(tiny, tmp_path):
    with pytest.raises(UserError, match="holds no run"):
        write_report(tmp_path)
    plan(tiny(), [{"seed": 9}], tmp_path)[0].record_failure("No luck.", "failed")
    assert "No luck." in written(tmp_path)[0]


def test_a_runs_page_has_its_samples_maps_and_probes_and_needs_nothing_else(toy_run, tmp_path, capsys):
    workdir = shutil.copytree(toy_run, tmp_path / "运行 1")
    (workdir / "probe").mkdir()
    Figure(figsize=(1, 1)).savefig(workdir / "probe" / "gates.png")
    for name in ("heat_map.png", "heat_map.svg"):
        Figure(figsize=(1, 1)).savefig(workdir / "probe" / name)
    assert main(["report", f"--workdir={workdir}"]) == 0
    assert capsys.readouterr().out == f"{workdir}/report.html\n"
    page = (workdir / "report.html").read_text(encoding="utf-8")
    assert page.count('class="map"') == 5 and page.count("<svg") == 4 and "<h1>运行 1</h1>" in page
    assert re.findall(r"data:image/([a-z+]*)", page) == ["png", "svg+xml"]
    assert {link[0] for link in re.findall(r'(?:src|href)="([^"]*)', page)} == {"#", "d"}
    shutil.rmtree(workdir / "checkpoints")
    assert "No attention maps" in written(workdir)[0]


def findings(decay):
    """Of a layer whose gradient falls by `decay` decades a step, from a norm that differs between runs."""
    curve = {"log10_gradient_norm": [decay * (3 - lag) for lag in range(4)], "status": ["ok"] * 4}
    gate = {"saturated": [0.1, 0.2], "thresholds": [0.1, 0.9]}
    layer = curve | {"carry": curve, "gates": curve, "has_carry": True, "half_life": [1, 2, None], "taps": {"z": gate}}
    head = {"parameters": "initial", "changes": [], "top": "top", "history": [{"step": 0} | curve]}
    return head | {"layers": {"top": layer | {"lyapunov_exponents": [-decay]}}}


@pytest.fixture(scope="module")
def probed(tiny, tmp_path_factory):
    workdir, sweep = tmp_path_factory.mktemp("probed"), grid({"model.cell": ["gru", "min_gru"], "seed": [0, 1, 3]})
    for point in invent(tiny(), sweep, workdir, lambda c: (1 + c.seed) * len(c.model.cell)):
        directory = RunDirectory(point.workdir)
        source = {"parameters_id": stored.parameters_id(directory, "initial")}
        stored.save(directory, "", findings(point.config.seed + len(point.config.model.cell)), source)
    return workdir


def test_charts_hold_each_seeds_gradient_relative_to_lag_0(probed):
    study = read_study(probed)
    (panel,) = study.gradient().panels
    assert list(panel.series) == ["gru", "min_gru"]
    np.testing.assert_allclose(panel.series["gru"].y, -np.outer([3, 4, 6], range(4)))
    np.testing.assert_allclose(panel.series["gru"].band, -np.outer([6, 3], range(4)))
    np.testing.assert_allclose(study.carry_share().panels[0].series["gru"].mean, 0.5)
    points = study.against("gradient_left").panels[0].series["min_gru"]
    assert (list(points.x), list(points.y)) == ([-21, -24, -30], [7, 14, 28])

    assert study.best_of("model.cell").runs == study.where({"model.cell": "gru"}).runs
    assert [table.title for table in study.by("model.cell").tables] == ["gru", "min_gru"]
    named = study.named({"_$x^$": {"model.cell": "min_gru"}, "the rest": {}})
    assert [text.get_text() for text in named.half_lives().figure().legends[0].get_texts()] == ["_$x^$", "the rest"]
    for mistake, message in (
        (lambda: study.where({"model.cel": 1}), "model.cell"),
        (study.dots("x").figure, "No finished"),
    ):
        with pytest.raises(UserError, match=message):
            mistake()


def test_the_report_writes_the_probes_into_each_of_its_files_until_they_are_stale(probed, tmp_path):
    workdir = shutil.copytree(probed, tmp_path / "sweep")
    (workdir / "report.final.pdf").write_bytes(b"mine")
    write_report(workdir)
    assert (workdir / "report.gradient.pdf").read_bytes().startswith(b"%PDF")
    assert r"min\_gru & 3 & $16.33 \pm 11$ & $+9.3$ $[" in (workdir / "report.tex").read_text()
    row = next(csv.DictReader((workdir / "report.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert [float(row[x]) for x in ("gradient_left", "half_life", "longest_half_life", "saturation")] == pytest.approx(
        [-9, 2, np.inf, 0.3]
    )
    for run in RunDirectory(workdir).runs():
        (run.checkpoints / "20").mkdir(parents=True)
    page, rows = written(workdir)
    assert "against lag" not in page and "gradient_left" not in rows[0]
    assert [path.name for path in workdir.glob("*.pdf")] == ["report.final.pdf"]


def test_the_interval_of_a_difference_is_welchs():
    rng = np.random.default_rng(0)
    for _ in range(10):
        a, b = (list(rng.normal(0, rng.uniform(0.1, 3), rng.integers(2, 7))) for _ in range(2))
        assert difference(a, b).interval == pytest.approx(ttest_ind(a, b, equal_var=False).confidence_interval())
    assert difference([3], [1, 2]) == (1.5, None) and difference([3, 3], [1, 1]) == (2, (2, 2))


def test_latex_prints_a_users_text_and_runs_none_of_it():
    assert escaped("[a]\\input{x}\n5%_&") == r"{[}a{]}\textbackslash{}input\{x\} 5\%\_\&"
