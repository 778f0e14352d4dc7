"""The manual's examples run, its links lead somewhere, and its generated page is current."""

import doctest
import importlib
import re
import runpy
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import gru_research
from gru_research.cells.definition import CELLS

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


@pytest.fixture(autouse=True)
def own_registry():
    before = dict(CELLS)
    yield
    CELLS.update(before)


@pytest.mark.parametrize(
    "page",
    ["README.md", "docs/cells.md", "docs/blocks.md", "docs/translation.md", "docs/tasks.md", "docs/optimizers.md"],
)
def test_python_examples_run(page, toy_run, tmp_path, monkeypatch):
    for name in "ab":
        shutil.copytree(toy_run, tmp_path / "runs" / name)
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    (tmp_path / "examples.py").write_text("\n".join(blocks))
    runpy.run_path("examples.py")


@pytest.mark.parametrize("module", ["cells.definition", "recurrence.unroll", "models.recurrent"])
def test_docstring_examples_run(module):
    names = {"jax": jax, "jnp": jnp, "nnx": nnx, "init_cell": gru_research.init_cell}
    failed, tried = doctest.testmod(importlib.import_module(f"gru_research.{module}"), extraglobs=names)
    assert tried and not failed


def test_the_generated_references_are_current():
    assert (ROOT / "docs/api.md").read_text() == runpy.run_path(str(ROOT / "docs/api_reference.py"))["api_reference"]()
    assert (ROOT / "docs/config.md").read_text() == runpy.run_path(str(ROOT / "docs/generate.py"))["reference"]()


def test_links_and_config_keys_in_the_manual_exist():
    keys = set(gru_research.Config().flat())
    for page in PAGES:
        text = page.read_text()
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
        for key in re.findall(r"--config\.([a-z_.]*[a-z])=", text):
            assert key in keys or key.rpartition(".")[0] in keys, f"{page.name}: {key}"
