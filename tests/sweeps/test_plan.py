import shutil

import pytest

from gru_research import Config, UserError, grid, load_cells
from gru_research.cli.main import main
from gru_research.launchers import pool
from gru_research.sweeps import jobs
from gru_research.sweeps.plan import plan
from gru_research.training.directory import RunDirectory


@pytest.fixture
def names(tiny, tmp_path):
    return lambda sweep, **changes: [point.name for point in plan(tiny(**changes), sweep, tmp_path / "sweep")]


def test_a_folder_follows_from_the_resolved_config(names):
    (name,) = names([{"seed": 1, "model.gates.bias.z": 2, "model.gates.bias.r": 0}])
    assert names([{"model.gates.bias": {"r": 0.0, "z": 2.0}}, {"seed": 2}], seed="1")[0] == name
    assert len(set(names([{}, {"seed": 0}, {"model.hidden_size": 8.0}]))) == 1
    assert len(set(names(grid({"optimizer.clip_norm": [0, 1, 2], "model.gates.clamp.reset": [0, 1]})))) == 6


@pytest.mark.parametrize(
    ("key", "values"), [("train.steps", [5, 9]), ("model.backend", ["scan", "auto"]), ("mesh.data", [1, 2])]
)
def test_a_free_setting_names_a_folder_only_where_it_tells_points_apart(names, key, values):
    assert names([{key: values[0]}]) == names([{key: values[1]}])
    assert len(set(names(grid({key: values})))) == 2


def test_other_files_are_another_run(tmp_path):
    for name in "ab":
        (tmp_path / name).touch()
    first, second = (plan(Config(), [{"data.train_tsv": tmp_path / name}], tmp_path / "w")[0] for name in "ab")
    assert first.name != second.name


def test_editing_a_cell_changes_its_folder_but_a_comment_does_not(names, tmp_path):
    def name(number, ending):
        path = tmp_path / f"cells{number}.py"
        path.write_text(
            "from gru_research import cell\n@cell(state=('h',))\n"
            f"def edited(g, h):\n    (x,) = g.input('x')\n    return {ending}\n"
        )
        load_cells(path)
        return names([{"model.cell": "edited"}])

    assert name(0, "x + h") == name(1, "x + h  # Why.") != name(2, "x - h")


@pytest.mark.parametrize(
    ("point", "message"),
    [
        ({"model.hiden_size": 3}, "Did you mean 'model.hidden_size'"),
        ({"model.cell": "grew"}, "Unknown cell"),
        ({"model.gates.bias.q": 1}, "'q'"),
        ({"seed": [1, 2]}, "whole number"),
        ({"data.task": "translation", "data.train_source": "absent.txt"}, "no file absent.txt"),
    ],
)
def test_a_bad_point_stops_the_sweep_before_any_work(names, tmp_path, point, message):
    with pytest.raises(UserError, match=f"Point 2 of 2 .*{message}"):
        names([{}, point])
    assert not (tmp_path / "sweep").exists()


def test_changed_data_is_noticed_even_under_a_finished_run(toy_run, tmp_path):
    run = RunDirectory(shutil.copytree(toy_run, tmp_path / "run"))
    identity = run.identity()
    config = identity.config
    config.data.test_target = shutil.copy(config.data.test_target, tmp_path)
    run.save_identity(identity)
    assert plan(config, [{}], tmp_path)[0].status == "finished"
    (tmp_path / "test.target").write_text("t1\n" * 8)
    with pytest.raises(UserError, match="files have changed"):
        plan(config, [{}], tmp_path)


def test_a_dry_run_lists_points_and_the_command_line_wins(experiment, tmp_path, capsys):
    path = experiment("grid({'model.cell': ['gru', 'lstm'], 'seed': range(3)})")
    assert main(["sweep", str(path), f"--workdir={tmp_path}/w", "--dry_run", "--config.seed=7"]) == 0
    rows = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    assert [(row[0], row[2]) for row in rows] == [("new", "model.cell=gru seed=7"), ("new", "model.cell=lstm seed=7")]
    assert not (tmp_path / "w").exists()


@pytest.mark.parametrize(
    ("sweep", "flags", "message"),
    [
        ("{'seed': [0, 1]}", [], "must return a list"),
        ("1 / 0", [], "line 3: ZeroDivisionError"),
        ("[{}]", ["--trials=2"], "does not define get_space"),
        ("[{}]", ["--trials=2", "--slurm"], "do not go together"),
        ("[{}]", ["--slurm.time=5"], "needs --slurm"),
        ("[{}]", ["--hosts=2"], "need --cluster"),
        ("[{}]", ["--cluster=127.0.0.1:1", "--hosts=2", "--host=2"], "from 0 to N-1"),
    ],
)
def test_mistakes_on_the_command_line(experiment, tmp_path, capsys, sweep, flags, message):
    assert main(["sweep", str(experiment(sweep)), f"--workdir={tmp_path}/w", *flags]) == 1
    assert message in capsys.readouterr().err


def test_jobs_hold_only_points_that_can_share_a_program(tiny, tmp_path):
    points = plan(tiny(), grid({"model.cell": ["gru", "lstm"], "seed": range(6)}), tmp_path)
    assert [len(job) for job in jobs.make_jobs(points)] == [6, 6]
    assert [len(job) for job in jobs.make_jobs(points, workers=4)] == [3] * 4
    assert [len(job) for job in jobs.make_jobs(points, pack=5)] == [3] * 4
    assert jobs.job_from_json(jobs.job_to_json(points)) == points


@pytest.mark.parametrize(
    ("visible", "each", "workers", "shares"),
    [
        ("3,5,6", 1, None, ["3", "5", "6"]),
        ("0,1,2,3,4", 2, None, ["0,1", "2,3"]),
        ("GPU-a,GPU-b", 1, 3, ["GPU-a", "GPU-b", "GPU-a"]),
        ("2,-1,3", 1, None, ["2"]),
        ("", 1, None, [None]),
    ],
)
def test_workers_get_only_visible_gpus(monkeypatch, visible, each, workers, shares):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    environments = pool.worker_environments(pool.visible_gpus(), each, workers)
    assert [environment.get("CUDA_VISIBLE_DEVICES") for environment in environments] == shares
