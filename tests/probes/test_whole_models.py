"""The gradient by lag in models of several parts, against float64 autodiff of the whole model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import gru_research as gr
from gru_research.probes.findings import examine
from gru_research.probes.gradient import gradient_by_lag
from gru_research.probes.recording import record
from gru_research.recurrence.ops import direct_ops
from gru_research.recurrence.step import Unrolled, take_step

STEPS, UNITS = 8, 4
INPUTS = np.random.default_rng(0).normal(size=(2, STEPS, UNITS)).astype(np.float32)


def stack_of(cell, seed, **options):
    """Random weights, without compiling an initialiser."""
    graph, shapes = nnx.split(nnx.eval_shape(lambda: gr.Recurrent(cell, UNITS, UNITS, rngs=nnx.Rngs(0), **options)))
    rng = np.random.default_rng(seed)
    return nnx.merge(graph, jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype(np.float32), shapes))


def by_autodiff(model, stacks):
    """The loss, and for each call the mean norm by lag: that of the gradient by a zero added to each new state."""

    def loss(nudges):
        left = iter(nudges or ())

        def run(cell, loop, reverse):
            zeros = jax.tree.map(lambda x: jnp.zeros((len(loop.projected), *x.shape), x.dtype), loop.initial)
            shapes.append(zeros)

            def step(state, now):
                ops, _ = direct_ops(loop.invariants, loop.shape[1], jnp.float64)
                state = jax.tree.map(jnp.add, take_step(cell, ops, state, *now[0])[0], now[1])
                return state, state[0]

            final, outputs = jax.lax.scan(step, loop.initial, (loop.inputs(), next(left, zeros)), reverse=reverse)
            return Unrolled(outputs, final)

        def runner(names, cell, loops, reverse):
            return [run(cell, *each) for each in zip(loops, reverse, strict=True)]

        wide = [nnx.merge(nnx.graphdef(x), jax.tree.map(jnp.float64, nnx.state(x))) for x in stacks]
        return model(runner, jnp.float64(INPUTS), *wide)

    with jax.enable_x64():
        shapes = []
        jax.eval_shape(loss, None)
        value, gradients = jax.jit(jax.value_and_grad(loss))([jax.tree.map(zeros_of, x) for x in shapes[:]])
    flat = (np.concatenate([np.reshape(x, (*x.shape[:2], -1)) for x in call], -1) for call in gradients)
    return float(value), [np.linalg.norm(x, axis=-1).mean(1)[::-1] for x in flat]


def zeros_of(x):
    return np.zeros(x.shape, x.dtype)


def probed(model, stacks):
    value, recording = record(lambda runner: model(runner, INPUTS, *stacks))
    return float(value), gradient_by_lag(recording)


def norm(x):
    return jax.nn.standardize(x, epsilon=1e-2)


def pre_norm(runner, x, first, second):
    """Two residual blocks, with a convolution in time, a path through a final state, and a stack called twice."""
    outputs, ((final,),) = first(norm(x), runner=runner)
    x = x + outputs + 0.5 * jnp.pad(outputs, [(0, 0), (1, 0), (0, 0)])[:, :-1]
    x = x + jax.nn.gelu(second(norm(x), initial_state=[(jnp.tanh(final),)], runner=runner).outputs)
    return jnp.sin((x + first(norm(x), runner=runner).outputs)[:, -1]).sum()


def hypernetwork(runner, x, first, second):
    scale, second = first(x, runner=runner).outputs[:, -1].mean(0, keepdims=True), nnx.clone(second)
    params = second.params("layer0_forward")
    params["recurrent"] = {name: matrix * (1 + scale) for name, matrix in params["recurrent"].items()}
    second.set_params("layer0_forward", params)
    return second(x, runner=runner).outputs[:, -1].sum()


@pytest.mark.parametrize("model", [pre_norm, hypernetwork])
def test_each_call_has_its_own_gradient_whatever_lies_between(model):
    stacks = stack_of("gru", 0), stack_of("gru", 1)
    (value, flows), (wanted, norms) = probed(model, stacks), by_autodiff(model, stacks)
    assert value == pytest.approx(wanted, rel=1e-5)
    assert list(flows) == ["layer0_forward", "layer0_forward#2", "layer0_forward#3"][: len(norms)]
    np.testing.assert_allclose([flow.total.norm for flow in flows.values()], norms, rtol=1e-4)


@pytest.mark.parametrize(("cell", "block"), [("mlstm", "residual"), ("lru", "gated")])
def test_blocks_and_states_of_any_shape_match_too(cell, block):
    stack = stack_of(
        gr.find_cell(cell).with_options(**{"heads": 2} if cell == "mlstm" else {}), 0, layers=2, block=block
    )
    (value, flows), (wanted, norms) = probed(whole, [stack]), by_autodiff(whole, [stack])
    assert value == pytest.approx(wanted, rel=1e-5)
    np.testing.assert_allclose([flow.total.norm for flow in flows.values()], norms, rtol=1e-4)
    # Neither has a recurrent matrix. That of the LRU only makes its output.
    np.testing.assert_allclose([flow.carry.norm for flow in flows.values()], norms, rtol=1e-4)


def whole(runner, x, stack):
    return (stack(x, runner=runner).outputs[:, -1] ** 2).sum()


def in_chunks(runner, x, stack, between=lambda state: state):
    state = between(stack(x[:, :4], runner=runner).state)
    return (stack(x[:, 4:], initial_state=state, runner=runner).outputs[:, -1] ** 2).sum()


def in_a_scan(runner, x, stack):
    @jax.checkpoint
    def chunk(state, x):
        outputs, state = stack(x, initial_state=state, runner=runner)
        return state, outputs[:, -1]

    start = [(jnp.zeros((2, UNITS)),)] * 2
    return (jax.jit(lambda x: jax.lax.scan(chunk, start, x)[1])(jnp.stack(jnp.split(x, 2, 1)))[-1] ** 2).sum()


def test_a_sequence_in_chunks_gives_every_figure_of_the_whole_one():
    stack = stack_of("gru", 0, layers=2)
    wanted, *others = (
        examine(record(lambda r, f=f: f(r, INPUTS, stack))[1], [5], 2) for f in (whole, in_chunks, in_a_scan)
    )
    np.testing.assert_allclose(
        [x.gradient.total.norm for x in wanted.values()], by_autodiff(whole, [stack])[1], rtol=1e-4
    )
    for found in others:
        assert list(found) == list(stack.names)
        for name in stack.names:
            a, b = found[name], wanted[name]
            np.testing.assert_allclose([x.norm for x in a.gradient], [x.norm for x in b.gradient], rtol=1e-4)
            np.testing.assert_allclose(a.half_life, b.half_life, rtol=1e-4)
            np.testing.assert_allclose(a.lyapunov_exponents, b.lyapunov_exponents, rtol=1e-4)

    _, truncated = probed(lambda *given: in_chunks(*given, jax.lax.stop_gradient), [stack])
    assert list(truncated["layer1_forward"].total.status) == ["ok"] * 4 + ["zero"] * 4


@pytest.mark.parametrize(
    ("around", "message"),
    [
        (lambda f: lambda x: jax.vmap(f)(x[None]).sum(), "inside vmap"),
        (lambda f: lambda x: jax.lax.cond(x.sum() > 0, f, jnp.sum, x), "inside cond"),
        (lambda f: lambda x: jax.grad(f)(x).sum(), "inside a gradient"),
        (lambda f: lambda x: jax.lax.map(f, jnp.repeat(x[None], 1000, 0)).sum(), "more than 128 times"),
    ],
)
def test_what_cannot_be_probed_is_refused(around, message):
    stack = stack_of("gru", 0)
    with pytest.raises(gr.UserError, match=message):
        record(lambda runner: around(lambda x: whole(runner, x, stack))(jnp.asarray(INPUTS)))
