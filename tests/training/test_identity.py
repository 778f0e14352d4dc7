"""A user's code is known by what it computes."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import gru_research as gr
from gru_research.core import fingerprints
from gru_research.recurrence.identity import cell_computation

HELPERS = "SHIFT = 0.125\ndef shifted(x): return x + SHIFT\n"
CELL = """
import functools, types
import jax, jax.numpy as jnp, numpy as np
import gru_research as gr
import helpers

SLOPE, GAIN, OPTIONS, TABLE = 1.5, 0.75, types.SimpleNamespace(leak=0.875), np.array([1.0, 0.0625])

def scaled(factor, x, power=1):
    return factor * x**power

halved = functools.partial(scaled, 0.5)

@jax.jit
def jitted(x):
    return GAIN * x

@jax.custom_jvp
def spike(x):
    return jnp.tanh(x)

spike.defjvp(lambda primals, tangents: (spike(primals[0]), 0.3 * tangents[0]))

@jax.custom_vjp
def passed(x):
    return x

passed.defvjp(lambda x: (x, None), lambda _, g: (0.7 * g,))

@gr.cell(bias={"z": 2.0})
def edited(g, h):
    xz, xn = g.input("z", "n")
    hz, hn = g.recur(h, "z", "n")
    z = g.gate("update", xz + hz, lambda a: gr.sigmoid(SLOPE * a))
    offset = g.vector("offset", jax.nn.initializers.normal(0.25))
    n = spike(jitted(halved(xn)) + helpers.shifted(hn) + offset * TABLE.sum())
    return jnp.clip(OPTIONS.leak * z * passed(h) + (1 - z) * n, -20, 20)
"""
EDITS = {
    "a global inside a lambda": ("1.5,", "1.25,"),
    "a partial": ("scaled, 0.5", "scaled, 0.4"),
    "a jitted helper": ("0.75", "0.5"),
    "a custom_jvp rule": ("0.3 *", "0.2 *"),
    "a custom_vjp rule": ("0.7 * g", "0.6 * g"),
    "an attribute": ("0.875", "0.75"),
    "a default argument": ("power=1", "power=3"),
    "an array": ("0.0625", "0.5"),
    "an imported module": ("0.125", "0.25"),
    "a clip that rarely acts": ("-20, 20", "-30, 30"),
    "a bias": ("2.0", "1.0"),
    "an initialiser": ("normal(0.25)", "normal(1.0)"),
}
HARMLESS = [
    ("def edited(g, h):", 'def edited(g, h):  # Why.\n    """A docstring."""'),
    ("hz", "renamed"),
    ("xz + hz", "hz + xz"),
    ("@jax.jit\n", ""),
    ("SLOPE * a", "1.5 * a"),
]
TINY = {"data.length": 5, "model.hidden_size": 8, "train.steps": 4, "train.valid_every": 0, "model.cell": "edited"}


def load(folder, edit=("", "")):
    (folder / "helpers.py").write_text(HELPERS.replace(*edit))
    (folder / "cells.py").write_text(CELL.replace(*edit))
    gr.load_cells(folder / "cells.py")
    return cell_computation(gr.find_cell("edited"))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return load(tmp_path_factory.mktemp("original")).fingerprint


def from_another_release(fingerprint):
    return dataclasses.replace(fingerprint, program="other operations", libraries="other libraries")


@pytest.mark.parametrize("name", EDITS)
def test_every_kind_of_edit_is_seen(original, tmp_path, name):
    assert not load(tmp_path, EDITS[name]).matches(original)


@pytest.mark.parametrize("name", ["a custom_jvp rule", "a clip that rarely acts", "an initialiser"])
def test_an_edit_is_seen_across_releases_of_jax(original, tmp_path, name):
    assert not load(tmp_path, EDITS[name]).matches(from_another_release(original))


@pytest.mark.parametrize("edit", HARMLESS, ids=lambda edit: edit[0].strip())
def test_comments_names_and_rearrangements_change_nothing(original, tmp_path, edit):
    assert load(tmp_path, edit).program == original.program


def test_a_run_opens_and_its_sweep_knows_it_after_an_upgrade_but_not_after_an_edit(tmp_path):
    load(tmp_path)
    config = gr.preset("adding").override(TINY)
    (first,) = gr.run_sweep(config, [{}], tmp_path / "sweep")
    path = tmp_path / "sweep" / first.name / "config.json"
    stored = json.loads(path.read_text())
    stored["fingerprints"]["code"]["cell"] |= {"program": "other operations", "libraries": "other libraries"}
    path.write_text(json.dumps(stored))

    assert gr.load(first.workdir).evaluate()["loss"] == pytest.approx(first.results["test_loss"])
    assert gr.run_sweep(config, [{}, {"seed": 1}], tmp_path / "sweep")[0] == first
    assert "cell version" not in Path(gr.write_report(tmp_path / "sweep")).read_text()

    load(tmp_path, EDITS["an imported module"])
    with pytest.raises(gr.UserError, match="another definition of the cell edited"):
        gr.train(config, first.workdir)
    (second,) = gr.run_sweep(config, [{}], tmp_path / "sweep")
    assert second.workdir != first.workdir and second.results["test_loss"] != first.results["test_loss"]
    assert "cell version" in Path(gr.write_report(tmp_path / "sweep")).read_text()


def test_an_edit_that_was_not_loaded_does_not_count(original, tmp_path):
    load(tmp_path)
    (tmp_path / "cells.py").write_text(CELL.replace(*EDITS["a bias"]))
    assert cell_computation(gr.find_cell("edited")).matches(original)


def test_a_fingerprint_is_the_same_in_another_process(original, tmp_path):
    load(tmp_path)
    script = (
        "import gru_research as gr; from gru_research.recurrence.identity import cell_computation as c;"
        "gr.load_cells('cells.py'); print(c(gr.find_cell('edited')).program)"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.strip() == original.program


def test_a_changed_global_reuses_no_compiled_program(tmp_path):
    now = {"gain": 1.0}
    helper = jax.jit(lambda x: now["gain"] * x)

    @gr.cell
    def with_global(g, h):
        return 0.5 * h + helper(gr.tanh(*g.input("n")))

    config, found = gr.preset("adding").override(TINY | {"model.cell": with_global}), []
    for now["gain"] in (1.0, 0.0):
        outputs = gr.Recurrent(with_global, 2, 8, rngs=nnx.Rngs(0))(jnp.ones((32, 5, 2))).outputs
        found.append((gr.train(config, tmp_path / str(now["gain"]))["test_loss"], bool(outputs.any())))
    assert found[0][0] != found[1][0] and [alive for _, alive in found] == [True, False]
    # Without the cell's output the readout has only its bias, which four steps barely move from 0.
    assert found[1][0] == pytest.approx(7 / 6, abs=0.08)


def test_an_unseeded_initialiser_is_the_same_code_each_time():
    def start():
        return fingerprints.initial_values(lambda key: jnp.asarray(np.random.default_rng().normal(size=50)) + 0).program

    assert start() == start()


def test_a_users_cell_runs_on_a_mesh_and_in_float64():
    cell = gr.cell(lambda g, h: 0.5 * h + gr.tanh(*g.input("n")))
    params, x = gr.init_cell(cell, jax.random.key(0), 2, 4), np.ones((4, 3, 2), np.float32)
    wanted = gr.unroll(cell, params, x).outputs
    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        sharded = jax.jit(lambda p, x: gr.unroll(cell, p, x).outputs)(
            jax.device_put(params, jax.P()), jax.device_put(x, jax.P("data"))
        )
    with jax.enable_x64(True):
        double = gr.unroll(cell, jax.tree.map(lambda p: np.asarray(p, np.float64), params), x).outputs
    np.testing.assert_allclose(sharded, wanted, rtol=1e-5)
    np.testing.assert_allclose(double, wanted, rtol=1e-5)


def test_a_loaded_run_reuses_no_program_of_its_blocks_earlier_form(toy, toy_settings, tmp_path):
    now = {"gain": 1.0}

    @gr.block(stream=False)
    def gained(b, x):
        return now["gain"] * b.dense("out", x)

    settings = {"model.block": gained, "train.steps": 0}
    text = {"data.train_file": toy_settings["data.train_source"], "data.tokenizer": "space", "data.batch_size": 2}
    small = {"model.hidden_size": 8, "model.embedding_size": 8, "data.holdout": 0, "model.uniform_init": 1.0}
    no_sets = {f"data.{split}_{side}": "" for split in ("valid", "test") for side in ("source", "target")}
    translator = toy(**settings, **no_sets, **small, **{"model.attention": "none", "decode.dictionary": False})
    scores, texts = set(), set()
    for now["gain"] in (1.0, -3.0):
        gr.train(translator, workdir := tmp_path / f"translator{now['gain']}")
        scores.add(gr.load(workdir).n_best(["s1 s2"], 1)[0][0].score)
        gr.train(gr.preset("language_model").override(settings | text | small), workdir := tmp_path / str(now["gain"]))
        texts.add(gr.load(workdir).generate("s1", 12, temperature=0))
    assert len(scores) == len(texts) == 2
