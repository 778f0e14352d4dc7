import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_every_experiment_and_benchmark_imports():
    """In a process of its own, since they define cells and flags."""
    paths = [path.relative_to(ROOT).with_suffix("") for path in sorted((ROOT / "experiments").rglob("*.py"))]
    names = [".".join(path.parts) for path in paths if not path.name.startswith("torch_")]
    script = f"import sys; sys.path.append('experiments'); import {', '.join(names)}"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=False)
    assert len(names) > 10 and not done.returncode, done.stderr


@pytest.mark.parametrize(
    "path", [x for x in sorted(ROOT.glob("experiments/*.py")) if "from arms" in x.read_text()], ids=lambda x: x.stem
)
def test_a_study_runs_in_its_tiny_form(path, shared_data, tmp_path):
    done = subprocess.run([sys.executable, path, f"--workdir={tmp_path}", "--trial"], capture_output=True, text=True)
    assert not done.returncode, done.stderr
    assert "| --- |" in (tmp_path / f"{path.stem}.md").read_text() and (tmp_path / f"{path.stem}.png").exists()
