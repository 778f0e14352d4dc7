import csv
import json
import re
import shutil
import statistics

import pytest
from matplotlib.figure import Figure

from gru_research import Range, UserError, grid, product, random_search, zipped
from gru_research.cli.main import main
from gru_research.reports import records
from gru_research.reports.files import write_report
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
    write_report(workdir)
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
    assert written(tmp_path)[0].count("validation loss against") == 2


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
