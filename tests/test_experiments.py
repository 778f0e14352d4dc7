import os
import subprocess
import sys
from pathlib import Path

import pytest

from gru_research.cli.main import main

ROOT = Path(__file__).parents[1]
TINY = {"model.hidden_size": 4, "train.epochs": 0, "train.steps": 2}


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return done.stdout


def test_every_experiment_and_benchmark_imports():
    """In a process of its own, since they define cells and flags."""
    paths = [path.relative_to(ROOT).with_suffix("") for path in sorted((ROOT / "experiments").rglob("*.py"))]
    names = [".".join(path.parts) for path in paths if not path.name.startswith("torch_")]
    script = f"import sys; sys.path.append('experiments'); import {', '.join(names)}"
    assert len(names) > 10
    python("-c", script)


@pytest.mark.parametrize(
    "path", [x for x in sorted(ROOT.glob("experiments/*.py")) if "from arms" in x.read_text()], ids=lambda x: x.stem
)
def test_a_study_runs_in_its_tiny_form(path, shared_data, tmp_path):
    python(path, f"--workdir={tmp_path}", "--trial")
    assert "| --- |" in (tmp_path / f"{path.stem}.md").read_text() and (tmp_path / f"{path.stem}.png").exists()


@pytest.mark.parametrize("name", ["ptb_small", "ptb_6m", "ptb_h100", "etth1", "backends"])
def test_a_recipe_trains_in_its_tiny_form(name, shared_data, tmp_path):
    tiny = TINY | ({"model.embedding_size": 4} if "ptb" in name else {})
    tiny |= {"decode.length_ratio": 0.1, "decode.dictionary": False} if name == "backends" else {}
    changes = [f"--config.{key}={value}" for key, value in tiny.items()]
    python("-m", "gru_research", "train", f"--config=experiments/{name}.py", f"--workdir={tmp_path}", *changes)
    assert '"finished"' in (tmp_path / "results.json").read_text()


@pytest.mark.parametrize("name", ["mnist", "trec"])
def test_a_script_runs_with_tiny_models(name, shared_data, tmp_path):
    script = f"""
import runpy, gru_research as gr
gr.train = lambda config, workdir, train=gr.train: train(config.override({TINY}), workdir)
runpy.run_path("experiments/{name}.py", run_name="__main__")
"""
    assert "%" in python("-c", script, f"--workdir={tmp_path}")


def test_the_comparison_of_output_layers_runs_in_its_tiny_form(shared_data, tmp_path):
    small = {"BENCHMARK_SMALL": "1", "BENCHMARK_RESULTS": str(tmp_path)}
    python("-m", "experiments.large_vocabulary", f"--workdir={tmp_path / 'runs'}", **small)
    assert "| hierarchical |" in next(tmp_path.glob("*.md")).read_text()


def test_the_transformer_example_is_matched_on_a_text_of_many_words(tmp_path):
    (book := tmp_path / "book.txt").write_text("".join(f"word{number} and more\n" for number in range(9000)))
    flags = [f"--workdir={tmp_path / 'runs'}", f"--config.data.train_file={book}", "--dry_run"]
    assert main(["sweep", str(ROOT / "examples" / "transformer.py"), *flags]) == 0
