"""What a cell may ask for: the raw input, heads, options, arrays and states of any shape."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gru_research as gr

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X = RNG.normal(size=(2, 20, 3)).astype(np.float32)


def unregistered(function, **states):
    return gr.Cell(function.__name__, function, tuple(states) or ("h",), tuple(states.values()))


def shapes(params):
    return {f"{kind} {name}": x.shape for kind, arrays in params.items() for name, x in arrays.items()}


def drawn(cell, input_size, width):
    like = jax.eval_shape(lambda: gr.init_cell(cell, KEY, input_size, width))
    return jax.tree.map(lambda x: 0.5 * RNG.normal(size=x.shape).astype(np.float32), like)


def test_weights_are_found_at_the_real_width():
    def headed(g, h):
        parts = [g.recur(part, f"head{k}", width=32)[0] for k, part in enumerate(jnp.split(h, g.width // 32, axis=1))]
        return gr.tanh(g.input("x")[0] + jnp.concatenate(parts, axis=1))

    assert set(drawn(unregistered(headed), 4, 256)["recurrent"]) == {f"head{k}" for k in range(8)}


def test_only_blocks_are_stored_and_each_starts_as_a_matrix_of_its_own():
    def blocks(g, h):
        (x,), (u,) = g.input("a", heads=2, bias=False), g.recur(h, "a", heads=2)
        return x + u + g.param("scale", (), 2.0) * g.input("b", width=1, bias=jnp.log(3.0))[0]

    params = jax.jit(lambda: gr.init_cell(unregistered(blocks), KEY, 4, 6))()
    wanted = {"input a": (2, 2, 3), "input b": (4, 1), "bias b": (1,), "recurrent a": (2, 3, 3), "param scale": ()}
    assert shapes(params) == wanted and params["bias"]["b"] == pytest.approx(np.log(3))
    for block in np.asarray(params["recurrent"]["a"]):
        np.testing.assert_allclose(block.T @ block, np.eye(3), atol=1e-5)


@pytest.mark.parametrize("heads", [2, 16])
def test_a_block_diagonal_product_takes_its_gradient_after_the_loop(heads):
    def blocks(g, h):
        return gr.tanh(g.input("h")[0] + g.recur(h, "h", heads=heads)[0])

    cell = unregistered(blocks)
    params = drawn(cell, 3, 48)

    def gradient(backend):
        return jax.grad(lambda params: jnp.sin(gr.unroll(cell, params, X, backend=backend).outputs).sum())

    def loops(jaxpr):
        inner = [each for equation in jaxpr.eqns for each in jax.extend.core.jaxprs_in_params(equation.params)]
        return [x for x in jaxpr.eqns if x.primitive.name == "scan"] + [x for each in inner for x in loops(each)]

    results = [x.aval.shape for loop in loops(jax.make_jaxpr(gradient("scan"))(params).jaxpr) for x in loop.outvars]
    assert results and not [shape for shape in results if shape[-2:] == (48 // heads,) * 2]
    got, wanted = (jax.jit(gradient(backend))(params) for backend in ("scan", "reference"))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4), got, wanted)


def counting(g, y, last, count, *, size=2):
    return g.x[:, :1] - last[:, :1] + count.sum((1, 2))[:, None] + jnp.zeros_like(y), g.x, count + 1


COUNTING = unregistered(
    counting,
    y=gr.State(),
    last=gr.State(shape=lambda input_size: input_size, init=5.0),
    count=gr.State(shape=lambda width, size: (size, size), init=lambda size: jnp.eye(size)),
)


def test_states_start_and_reset_to_their_values_and_a_width_that_no_weight_shows_is_kept():
    cell, resets = COUNTING.with_options(size="3"), np.arange(20)[None].repeat(2, 0) == 4
    params = jax.tree.map(lambda x: x, gr.init_cell(cell, KEY, 3, 7))
    outputs, states = gr.unroll(cell, params, X, resets=resets)
    last, steps = np.roll(X[..., 0], 1, axis=1), np.r_[0:4, 0:16]
    last[:, steps == 0] = 5
    np.testing.assert_allclose(outputs, np.repeat((X[..., 0] - last + 3 + 9 * steps)[..., None], 7, -1), atol=1e-4)
    assert [x.shape for x in states] == [(2, 7), (2, 3), (2, 3, 3)]


def test_options_are_typed_named_and_part_of_what_a_cell_is():
    assert COUNTING.with_options(size=2) == COUNTING != COUNTING.with_options(size=3)
    config = gr.preset("adding").override({"model.cell": "slstm", "model.cell_options.heads": "8"})
    assert config.check().model.cell_options == {"heads": 8}
    for change, message in [
        ({"heads": "many"}, "whole number"),
        ({"head": 2}, "Did you mean"),
        ({"heads": 5}, "5 heads"),
    ]:
        with pytest.raises(gr.UserError, match=message):
            config.override({f"model.cell_options.{name}": value for name, value in change.items()}).check()


@pytest.mark.parametrize(
    ("function", "states", "message"),
    [
        (lambda g, h: g.input("a", width=g.width / 5)[0], {}, "width of g.input must be a whole number"),
        (lambda g, h: g.input("a", heads=2)[0], {}, "2 heads do not divide a map from 3 to 4"),
        (lambda g, h: h + g.x, {}, r"fails at width 4 with 3 inputs \(.*test_interface.py, line"),
        (lambda g, h: g.input("a")[0] * 1j, {}, "states are real"),
        (lambda g, h: g.input("a")[0] + g.vector("v") + g.param("v", (1, 4)), {}, "'v' is repeated"),
        (lambda g, h: g.x, {"h": gr.State(shape=(2, 2))}, "first state is the output"),
        (lambda g, h: g.x, {"h": gr.State(shape=lambda width, heads: heads)}, "asks for 'heads'"),
        (lambda g, h: g.x, {"h": gr.State(init=float("nan"))}, "must start from real numbers"),
    ],
)
def test_mistakes_are_named(function, states, message):
    with pytest.raises(gr.UserError, match=message):
        gr.init_cell(unregistered(function, **states), KEY, 3, 4)


def test_weights_that_depend_on_the_batch_are_refused_and_never_zero():
    cell = unregistered(lambda g, h: h + g.input(f"x{len(h)}")[0])
    with pytest.raises(gr.UserError, match="asks for 'x2' only at times"):
        gr.unroll(cell, drawn(cell, 3, 4), X)


def test_padding_gives_no_nan_where_a_zero_input_would():
    def normalised(g, h):
        (k,) = g.input("k", bias=False)
        return h + k / jnp.linalg.norm(k, axis=1, keepdims=True)

    cell = unregistered(normalised)
    gradient = jax.jit(jax.grad(lambda p: gr.unroll(cell, p, X, lengths=[20, 1]).outputs.sum()))(drawn(cell, 3, 4))
    assert np.isfinite(gradient["input"]["k"]).all()


@pytest.mark.parametrize("kind", ["step", "zoneout"])
def test_dropout_reaches_operands_and_states_of_any_shape(kind):
    cell = gr.find_cell("mogrifier_lstm" if kind == "step" else "slstm")
    params = drawn(cell, 3, 4)

    @jax.jit
    def outputs(rate):
        dropouts = [gr.Dropout(seed, horizontal=rate, kind=kind) for seed in (1, None)]
        return [gr.unroll(cell, params, X, dropout=dropout).outputs for dropout in dropouts]

    np.testing.assert_allclose(*outputs(0.0), atol=1e-6)
    assert np.isfinite(outputs(0.5)).all() and not np.allclose(*outputs(0.5), atol=1e-3)


@pytest.mark.parametrize(("steps", "reverse"), [(20, False), (19, True)])
def test_remat_in_chunks_changes_no_value_or_gradient(steps, reverse):
    cell = gr.find_cell("deltanet").with_options(heads=2)
    params, dropout = drawn(cell, 3, 4), gr.Dropout(1, horizontal=0.2, kind="zoneout")
    options = {"lengths": [steps, 7], "resets": RNG.random((2, steps)) < 0.1, "reverse": reverse, "dropout": dropout}

    def loss(params, x, remat):
        return sum(jnp.sin(y).sum() for y in jax.tree.leaves(gr.unroll(cell, params, x, remat=remat, **options)))

    both = [jax.jit(jax.value_and_grad(loss, (0, 1)), static_argnums=2)(params, X[:, :steps], x) for x in (True, False)]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-3), *both)


def test_remat_keeps_far_less_than_one_matrix_state_a_step():
    cell = gr.find_cell("deltanet").with_options(heads=2)
    gradient = jax.jit(jax.grad(lambda params, x: gr.unroll(cell, params, x, remat=True).outputs.sum()))
    memory = gradient.lower(drawn(cell, 3, 64), np.zeros((2, 4096, 3), np.float32)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.15 * 4096 * 2 * (2 * 32 * 32) * 4


def test_states_that_are_affine_together_or_in_turn_are_grouped():
    def groups(function):
        return unregistered(function, a=gr.State(), b=gr.State()).layout.affine_groups

    assert gr.find_cell("lru").layout.affine_groups == ((1, 2), (0,))
    assert groups(lambda g, a, b: (a * gr.tanh(b), jnp.where(g.x > 0, b, g.x))) == ((1,), (0,))
    assert groups(lambda g, a, b: (a * b, a + g.x)) is None
    assert groups(lambda g, a, b: (a, b[:, ::-1] + g.x)) is None


@pytest.mark.parametrize("backend", ["scan", "reference"])
def test_a_while_loop_runs_forward_and_its_gradient_is_refused_by_name(backend):
    def settling(g, h):
        return lax.while_loop(lambda h: abs(h).max() > 1, lambda h: gr.tanh(*g.recur(h, "h")), h + g.input("x")[0])

    cell = unregistered(settling)
    params = drawn(cell, 3, 4)
    assert abs(gr.unroll(cell, params, X, backend=backend).outputs).max() <= 1
    with pytest.raises(gr.UserError, match=r"no gradient, because it uses lax\.while_loop"):
        jax.grad(lambda params: gr.unroll(cell, params, X, backend=backend).outputs.sum())(params)
    with pytest.raises(gr.CellFault, match="while_loop"):
        gr.check_cell(cell)


def test_a_product_and_a_gate_may_stand_inside_a_loop_of_the_cells_own():
    def deep(g, h):
        (x,) = g.input("x")
        return lax.fori_loop(0, 3, lambda _, h: g.gate("inner", x + g.recur(h, "h")[0], gr.tanh), h)

    def shared(g, h):
        (x,), matrix = g.input("x"), g.param("h", (4, 4))
        for _ in range(3):
            h = gr.tanh(x + h @ matrix)
        return h

    def loss(function, kind, matrix):
        params = {"input": {"x": X[0, :4].T}, "bias": {"x": np.zeros(4, np.float32)}, kind: {"h": matrix}}
        return gr.unroll(unregistered(function), params, X[:, :3], backend="scan").outputs.sum()

    gradient, matrix = jax.jit(jax.grad(loss, 2), static_argnums=(0, 1)), RNG.normal(size=(4, 4)).astype(np.float32)
    np.testing.assert_allclose(gradient(deep, "recurrent", matrix), gradient(shared, "param", matrix), rtol=1e-3)


def test_matched_takes_only_widths_that_fit():
    config = gr.preset("adding").override({"model.cell": "mlstm"})
    points = gr.matched(config, gr.grid({"model.cell_options.heads": [3, 7]}), parameters=300)
    # 4 (2 + 1) H + 2 (2 + 1) heads in the cell, and H + 1 in the readout.
    assert [point["model.hidden_size"] for point in points] == [21, 21]
