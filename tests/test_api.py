"""The Python API gives what the command line would, or a `UserError` that names the mistake."""

import re
import unicodedata

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import gru_research as gr
from gru_research.cells.definition import Cell
from gru_research.evaluation.alignment.aligner import align, check, match
from gru_research.evaluation.bleu import corpus_bleu
from gru_research.evaluation.comparison import Comparison
from gru_research.evaluation.retrieval import retrieval
from gru_research.probes.findings import examine
from gru_research.probes.plots import gates_figure, gradient_figure
from gru_research.probes.recording import record

X = np.random.default_rng(0).normal(size=(2, 6, 4)).astype(np.float32)
FRENCH = ["Où est le café près de l'école ?", "Élise a été très déçue à Noël ."]


def weights(cell, inputs=4, units=5):
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: gr.init_cell(cell, jax.random.key(0), inputs, units))
    return jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype(np.float32), shapes)


def stack(cell="gru", units=5, **options):
    return nnx.eval_shape(lambda: gr.Recurrent(cell, 4, units, rngs=nnx.Rngs(0), **options))


def changed(params, kind, name, value):
    return params | {kind: params[kind] | {name: value}}


def without(mapping, key):
    return {name: value for name, value in mapping.items() if name != key}


def traced(function):
    return Cell("careless", function, ("h",)).layout


def recorded(loss):
    layers = stack()
    layers.set_params("layer0_forward", GRU)
    return jax.eval_shape(lambda: record(lambda runner: loss(layers, runner), layers.params))


GRU = weights("gru")

TAKERS_OF_WEIGHTS = {
    "unroll": lambda cell, params: gr.unroll(cell, params, X),
    "step": lambda cell, params: gr.step(cell, params, None, X[:, 0]),
    "probe_cell": lambda cell, params: gr.probe_cell(cell, params, X),
    "set_params": lambda cell, params: stack(cell).set_params("layer0_forward", params),
    "to_torch": gr.to_torch,
    "to_flax": gr.to_flax,
}


@pytest.mark.parametrize("taker", TAKERS_OF_WEIGHTS)
def test_wrong_weights_are_refused_wherever_weights_go(taker):
    for cell, params, message in [
        ("lstm", weights("peephole_lstm"), "has no ['vector']['peep_f']"),
        ("gru", weights("gru_2014"), "lack ['vector']['recurrent_bias']"),
        ("gru", changed(GRU, "bias", "z", np.ones(1, np.float32)), "['bias']['z'] has the shape (1,)"),
        ("gru", changed(GRU, "recurrent", "n", np.ones((5, 7))), "need (5, 5)"),
        ("gru", changed(GRU, "input", "r", np.ones(5)), "must be a [D, H] matrix"),
        ("gru", changed(GRU, "bias", "z", None), "['bias']['z'] must be a rectangular array"),
        ("gru", {"params": GRU}, "they lack"),
        ("gru", None, "params must be a dict"),
    ]:
        with pytest.raises(gr.UserError, match=re.escape(message)):
            TAKERS_OF_WEIGHTS[taker](cell, params)


MISTAKES = {
    "4 inputs and 7 units": lambda: stack(units=7).set_params("layer0_forward", GRU),
    "5 inputs and 5 units": lambda: stack(layers=2).set_params("layer1_forward", GRU),
    "gru_2014, which has no": lambda: stack("gru_2014").set_params("layer0_forward", GRU),
    "Did you mean 'layer0_forward'": lambda: stack().set_params("layer0_foward", GRU),
    "Unknown layer 'cell'": lambda: stack().params("cell"),
    "layers must be at least 1": lambda: stack(layers=0),
    "hidden_size must be a whole number": lambda: stack(units=2.5),
    "bidirectional must be True or False": lambda: stack(bidirectional="no"),
    "Did you mean 'scan'": lambda: stack(backend="scann"),
    "rngs must be": lambda: gr.Recurrent("gru", 4, 5, rngs=0),
    "key must be one random key": lambda: gr.init_cell("gru", 0, 4, 5),
    "hidden_size must be at least 1": lambda: gr.check_cell("gru", 0),
    "cell must be": lambda: gr.unroll(None, GRU, X),
    "lengths[0] must be a whole number from 0 to the 6 steps": lambda: gr.unroll("gru", GRU, X, lengths=[7, 1]),
    "steps, not -1": lambda: gr.unroll("gru", GRU, X, lengths=jnp.array([6, -1])),
    "steps, not 2.5": lambda: gr.unroll("gru", GRU, X, lengths=[6, 2.5]),
    "steps, not nan": lambda: gr.unroll("gru", GRU, X, lengths=[6, np.nan]),
    "steps, not 9": lambda: jax.jit(lambda x: gr.unroll("gru", GRU, x, lengths=[9, 1]))(X),
    "not booleans": lambda: gr.unroll("gru", GRU, X, lengths=[True, False]),
    "inputs must be a rectangular array": lambda: gr.unroll("gru", GRU, [[[1.0]], [[1.0], [2.0]]]),
    "inputs must hold real numbers": lambda: gr.unroll("gru", GRU, 1j * X),
    "inputs must be [B, D]": lambda: gr.step("gru", GRU, None, X),
    "mask must be a rectangular array": lambda: gr.unroll("gru", GRU, X, mask="all"),
    "The state must be": lambda: gr.unroll("gru", GRU, X, initial_state="zeros"),
    "not 'int32'": lambda: gr.unroll("gru", GRU, X, dtype="int32"),
    "not 'fp16'": lambda: stack(dtype="fp16"),
    "dropout must be a Dropout": lambda: gr.unroll("gru", GRU, X, dropout=0.1),
    "Did you mean 'zoneout'": lambda: gr.Dropout(kind="zonout"),
    "vertical dropout rate": lambda: gr.Dropout(1, vertical=1.5),
    "horizontal dropout rate": lambda: gr.Dropout(1, horizontal=jnp.float32(-0.1)),
    "embedding dropout rate": lambda: gr.Dropout(1, embedding=np.nan),
    "output dropout rate": lambda: gr.Dropout(1, output="0.1"),
    "Rates go by name": lambda: gr.Dropout(0.1),
    "2**32 - 1, not -1": lambda: gr.Dropout(-1),
    "no weight_ih_l0": lambda: gr.from_torch("gru", without(gr.to_torch("gru", GRU), "weight_ih_l0")),
    "no bias_hh_l0": lambda: gr.from_torch("gru", without(gr.to_torch("gru", GRU), "bias_hh_l0")),
    "bias_ih_l0 is (3,)": lambda: gr.from_torch("gru", gr.to_torch("gru", GRU) | {"bias_ih_l0": np.ones(3)}),
    "plain lstm": lambda: gr.from_torch("lstm", gr.to_torch("gru", GRU)),
    "layer must be at least 0": lambda: gr.to_torch("gru", GRU, -1),
    "changed 'gru'": lambda: gr.to_torch(gr.find_cell("gru").clamp(reset=1.0), GRU),
    "They have: params": lambda: gr.from_flax("gru", {"params": gr.to_flax("gru", GRU)}),
    "hn/bias is (1,)": lambda: gr.from_flax("gru", changed(gr.to_flax("gru", GRU), "hn", "bias", np.ones(1))),
    "params['hn'] must be": lambda: gr.from_flax("gru", changed(gr.to_flax("gru", GRU), "hn", "scale", np.ones(5))),
    "first argument of g.recur": lambda: traced(lambda g, h: g.recur("z", "n")),
    "second argument of g.tap": lambda: traced(lambda g, h: g.tap(h, "state")),
    "activation of 'n'": lambda: traced(lambda g, h: g.gate("n", h, "relu")),
    "g.vector('v')": lambda: traced(lambda g, h: g.vector("v", "zeros")),
    "jacobian_steps must be a list": lambda: gr.probe_cell("gru", GRU, X, jacobian_steps=5),
    "exponents must be at least 0": lambda: gr.probe_cell("gru", GRU, X, exponents=-1),
    "never used its argument": lambda: recorded(lambda layers, runner: jnp.zeros(())),
    "loss must return one": lambda: recorded(lambda layers, runner: layers(X, runner=runner).outputs),
    "recording must be": lambda: examine((jnp.zeros(()), [])),
    "layers must be a dict": lambda: gradient_figure([]),
    "no layers to draw": lambda: gates_figure({}),
    "hypotheses must be a list": lambda: corpus_bleu("ab", [["a", "b"]]),
    "hypotheses[1] must be a string": lambda: corpus_bleu(["a", np.nan], [["a", "b"]]),
    "references[0] has no text": lambda: corpus_bleu(["a"], [[" "]]),
    "source must be a list": lambda: align("ab", ["a", "b"], ["a"]),
    "target[0] must be a string": lambda: align(["a"], ["a"], [b"a"]),
    "Unknown scorer": lambda: align([], [], [], "blue"),
    "threshold must be a finite number": lambda: match(["a"], ["a"], ["a"], threshold=np.nan),
    "target has 100,001 lines": lambda: match(["a"], ["a"], [""] * 100_001),
    "source, line 1 has 20,001 characters": lambda: check(["a" * 20_001], ["a"], ["a"]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(gr.UserError, match=re.escape(message)):
        MISTAKES[message]()


def test_text_is_scored_and_aligned_as_a_file_of_it_would_be():
    odd = ["\ufeff" + unicodedata.normalize("NFD", line).replace(" ", "\u00a0 ") + "\n" for line in FRENCH]
    assert corpus_bleu(iter(odd), np.array([FRENCH])).score == pytest.approx(100)
    assert Comparison([FRENCH], [odd]).by_sentence("chrf", 0) == pytest.approx([100, 100])
    assert retrieval(odd, [FRENCH]).recall_at_1 == 1
    for mode in (align, match, check):
        assert mode(odd, odd, iter(FRENCH), "bleu") == mode(FRENCH, FRENCH, FRENCH, "bleu")


def test_a_clamped_variant_takes_its_parents_weights_and_keeps_those_it_uses():
    layers = stack("gru_no_reset")
    layers.set_params("layer0_forward", GRU)
    assert list(layers.params("layer0_forward")["input"]) == ["n", "z"]
    held_open = changed(GRU, "bias", "r", np.full(5, 50, np.float32))
    got, wanted = (
        jax.jit(lambda params, cell=cell: gr.step(cell, params, [np.ones((2, 5))], X[:, 0], "float32"))(params)
        for cell, params in (("gru_no_reset", GRU), ("gru", held_open))
    )
    np.testing.assert_allclose(got, wanted, atol=1e-6)


def test_traced_lengths_rates_and_seeds_pass():
    def run(lengths, rate, seed):
        return gr.unroll("gru", GRU, X, lengths=list(lengths), dropout=gr.Dropout(seed, horizontal=rate)).outputs

    outputs = jax.jit(jax.vmap(run))(np.array([[6, 2], [0, 3]]), np.array([0.1, 0.2]), np.arange(2))
    np.testing.assert_array_equal(np.any(outputs, axis=-1).sum(-1), [[6, 2], [0, 3]])


def test_both_kinds_of_key_give_one_mask():
    keys = jax.random.key(3), jax.random.PRNGKey(3), np.asarray(jax.random.PRNGKey(3))
    assert {int(gr.Dropout(key).bits()) for key in keys} == {int(jax.random.bits(keys[0]))}


def test_whole_numbers_are_activated_as_floats():
    np.testing.assert_allclose([gr.sigmoid(0), gr.tanh(1)], [0.5, np.tanh(1)], rtol=1e-6)
