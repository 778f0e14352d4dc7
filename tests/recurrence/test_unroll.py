import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import pytest

from gru_research import Dropout, UserError, find_cell, init_cell, record_backends, unroll
from gru_research.cells.parameters import sized_for
from gru_research.recurrence import backends
from gru_research.recurrence.preparation import prepare_loop

RNG = np.random.default_rng(0)
X = RNG.normal(size=(4, 7, 3)).astype(np.float32)


def params_of(name):
    shapes = jax.eval_shape(lambda: init_cell(name, jax.random.key(0), 3, 8))
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda x: 0.4 * rng.normal(size=x.shape).astype(np.float32), shapes)


def gradients(name, **options):
    def loss(params, x):
        outputs, state = unroll(name, params, x, lengths=[7, 3, 0, 5], **options)
        return jnp.sin(outputs.astype(jnp.float32)).sum() + state[-1].sum()

    return jax.flatten_util.ravel_pytree(jax.jit(jax.grad(loss, (0, 1)))(params_of(name), X))[0]


@pytest.mark.parametrize(
    ("name", "backend", "kind", "remat"),
    [
        ("lstm", "scan", "zoneout", True),
        ("gru_2014", "scan", "step", False),
        ("gru", "scan", "sequence", True),
        ("min_gru", "associative", "zoneout", True),
    ],
)
def test_dropout_and_remat_give_the_gradients_of_the_reference(name, backend, kind, remat):
    options = {"dropout": Dropout(3, horizontal=0.3, kind=kind), "dtype": "float32"}
    wanted = gradients(name, backend="reference", **options)
    np.testing.assert_allclose(gradients(name, backend=backend, remat=remat, **options), wanted, atol=1e-4)


def test_bfloat16_keeps_float32_states_and_gradients_close():
    wanted, got = gradients("gru", dtype="float32"), gradients("gru", dtype="bfloat16")
    assert got.dtype == jnp.float32
    assert 1e-5 < np.linalg.norm(got - wanted) / np.linalg.norm(wanted) < 0.01


def test_one_mask_a_sequence_equals_dropping_rows_of_the_recurrent_matrix():
    params, dropout = params_of("rnn"), Dropout(jax.random.key(1), horizontal=0.5)
    scale = np.asarray(dropout.scale("horizontal", (1, 4, 8), 0.5))[0, 0]
    assert set(scale) == {0, 2}
    thinned = params | {"recurrent": {"h": scale[:, None] * params["recurrent"]["h"]}}
    np.testing.assert_allclose(
        unroll("rnn", params, X, dropout=dropout)[0][0], unroll("rnn", thinned, X)[0][0], atol=1e-5
    )


def test_zoneout_keeps_units_at_its_rate_and_is_evaluated_at_its_expectation():
    params, x = params_of("rnn"), RNG.normal(size=(64, 7, 3))
    outputs = np.asarray(unroll("rnn", params, x, dropout=Dropout(0, horizontal=0.25, kind="zoneout")).outputs)
    assert (outputs[:, 1:] == outputs[:, :-1]).mean() == pytest.approx(0.25, abs=0.03)
    expected = unroll("rnn", params, x, dropout=Dropout(horizontal=0.25, kind="zoneout")).outputs
    np.testing.assert_allclose(expected[:, 0], 0.75 * unroll("rnn", params, x).outputs[:, 0], atol=1e-6)


def test_the_reference_has_forward_mode_and_second_derivatives():
    params = params_of("gru")

    def f(scale):
        return unroll("gru", params, scale * X, backend="reference", dtype="float32").outputs.sum()

    slope = jax.jit(jax.grad(f))
    np.testing.assert_allclose(jax.jit(jax.jacfwd(jax.grad(f)))(1.0), (slope(1.01) - slope(0.99)) / 0.02, rtol=0.01)


def test_both_directions_in_one_scan_equal_two_scans():
    cell, mask = sized_for(find_cell("gru"), params_of("gru")), RNG.random((7, 4)) < 0.7

    def run(both, params):
        loops = [
            prepare_loop(cell, params, k * X.swapaxes(0, 1), mask, None, None, Dropout(), "float32") for k in (1, 2)
        ]
        return sum((k + 1) * jnp.sin(x).sum() for k, x in enumerate(jax.tree.leaves(both(loops))))

    together, apart = (
        jax.jit(jax.value_and_grad(lambda p, both=both: run(both, p)))(params_of("gru"))
        for both in (
            lambda loops: backends.in_one_scan(cell, loops, [False, True], False),
            lambda loops: backends.run(cell, loops, [False, True], "reference"),
        )
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-4), together, apart)


def test_a_named_backend_runs_or_raises_and_auto_says_why():
    with pytest.raises(UserError, match="associative backend cannot run: the update of gru"):
        unroll("gru", params_of("gru"), X, backend="associative")
    with pytest.raises(UserError, match="fused backend cannot run"):
        unroll("gru", params_of("gru"), X, backend="fused", dtype="float32")
    with pytest.raises(UserError, match="Did you mean 'scan'"):
        unroll("gru", params_of("gru"), X, backend="scann")
    with record_backends() as choices:
        unroll("gru", params_of("gru"), X, dtype="float32")
    assert [(choice.backend, choice.reason.startswith("not fused, because")) for choice in choices] == [("scan", True)]


def test_a_sequence_of_no_steps_returns_its_initial_state():
    outputs, (state,) = unroll("gru", params_of("gru"), X[:, :0], initial_state=np.ones((4, 8)))
    assert outputs.shape == (4, 0, 8)
    np.testing.assert_array_equal(state, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": X[0]}, "inputs must be"),
        ({"inputs": X[..., :2]}, "2 wide"),
        ({"inputs": X, "lengths": [1, 2]}, "lengths must have the shape"),
        ({"inputs": X, "mask": np.ones((7, 4))}, "mask must have the shape"),
        ({"inputs": X, "initial_state": (np.ones((4, 8)),) * 2}, "1 array"),
    ],
)
def test_wrong_shapes_are_named(options, message):
    with pytest.raises(UserError, match=message):
        unroll("gru", params_of("gru"), **options)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("manual", [False, True])
def test_the_scan_works_on_explicit_axes_and_inside_shard_map(manual):
    def outputs(params, x):
        return unroll("gru", params, x, backend="scan", dtype="float32").outputs

    def gradient(run, x):
        return jax.jit(jax.grad(lambda params, x: jnp.sin(run(params, x)).sum()))(params_of("gru"), x)

    wanted, rows = gradient(outputs, X), jax.P("rows")
    with jax.set_mesh(jax.make_mesh((2,), ("rows",))):
        run = jax.shard_map(outputs, in_specs=(jax.P(), rows), out_specs=rows) if manual else outputs
        got = gradient(run, jax.device_put(X, rows))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), got, wanted)
