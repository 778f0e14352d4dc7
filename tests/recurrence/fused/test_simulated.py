"""The kernel's own body, on the simulator, against the reference scan in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from gru_research.cells.catalogue import BUILT_IN
from gru_research.cells.classic import gru, gru_2014, lstm
from gru_research.cells.gates import sigmoid, tanh
from gru_research.core.mesh import MeshConfig, Shards
from gru_research.core.noise import Dropout
from gru_research.models.config import ModelConfig
from gru_research.models.model_def import ModelDef
from gru_research.models.seq2seq import Seq2Seq
from gru_research.outputs.config import OutputConfig
from gru_research.recurrence.fused import backend
from gru_research.recurrence.fused.kernel import FusedKernel
from gru_research.recurrence.fused.plan import Limits, Tiling
from gru_research.recurrence.step import Unrolled
from gru_research.tuning.loops import in_float32, make_decoder, make_loop, with_gradients, worst_error
from tests.recurrence.kernels import cases
from tests.recurrence.kernels.cases import H100, as_cell, assert_matches_reference, quickly
from tests.recurrence.kernels.simulator import Block, Fault, Simulator

BOTH = (False, True)


def simulated(limits=H100, forward=Tiling(32), backward=Tiling(32), block=Block):  # noqa: B008
    return FusedKernel(Simulator(limits, block), limits, forward, backward)


@pytest.mark.parametrize(("steps", "rows", "width"), [(1, 1, 1), (2, 64, 64), (9, 65, 70)])
def test_any_size_in_reverse_with_the_default_tiling(steps, rows, width):
    loop = make_loop(gru, steps, rows, width, ("scale_once", "hold_once"))
    assert_matches_reference(gru, [loop], simulated(forward=None, backward=None), reverse=(True,))


def test_two_directions_and_a_large_batch_take_turns_in_one_launch():
    loops = [make_loop(gru_2014, rows=130, controls=("mask",), seed=seed) for seed in range(2)]
    target = simulated(Limits(9, H100.shared_bytes))
    assert_matches_reference(gru_2014, loops, target, BOTH)
    assert [(grid.groups, grid.counters) for grid in target.launcher.grids] == [(4, 6), (4, 6)]


@pytest.mark.parametrize(("cell", "cluster"), [(lstm, 4), (gru_2014, 2)])
def test_clusters_split_the_products(cell, cluster):
    target = simulated(Limits(40, H100.shared_bytes), Tiling(16, cluster), Tiling(16, cluster))
    assert_matches_reference(cell, [make_loop(cell, rows=70, width=64 * cluster)], target)
    assert [grid.cluster for grid in target.launcher.grids] == [cluster, cluster]


@pytest.mark.parametrize(
    ("cell", "place", "score", "options"),
    [
        (gru, "inside", "additive", {}),
        (lstm, "inside", "dot", {"layers": 2, "length": 1}),
        (gru_2014, "conditional", "additive", {"rows": 70, "width": 64, "length": 17}),
        (BUILT_IN["min_gru"], "conditional", "dot", {"layers": 2, "dropout": 0}),
    ],
)
def test_a_decoder_with_attention_in_its_loop(cell, place, score, options):
    step, loop = make_decoder(cell, place, score, **options)
    assert_matches_reference(step, [loop], simulated())


def test_a_decoder_in_clusters_whose_blocks_do_not_divide_the_rows():
    step, loop = make_decoder(gru, "inside", "additive", steps=2, width=384)
    target = simulated(H100, Tiling(16, 2), Tiling(16, 2))
    assert_matches_reference(step, [loop], target)
    assert [(grid.peers, grid.cluster) for grid in target.launcher.grids] == [(24, 2)] * 2


def test_a_pack_of_whole_models_has_the_loss_and_gradients_of_the_reference(monkeypatch):
    target, random = simulated(), np.random.default_rng(0)
    monkeypatch.setattr(backend, "obstacle", lambda *_: None)
    monkeypatch.setattr(backend, "tuned", lambda *_: None)
    monkeypatch.setattr(backend, "kernel", lambda *_: target)
    batch = {
        side: random.integers(4, 16, (6, 5)) * (np.arange(5) < np.c_[[5, 5, 4, 3, 1, 0]])
        for side in ("source", "target")
    }

    def model(name, dtype):
        config = ModelConfig(hidden_size=24, embedding_size=16, attention="conditional", backend=name)
        layer = OutputConfig().build(np.ones(16), Shards(), dtype)
        return ModelDef(lambda rngs: Seq2Seq(config, gru, 16, layer, rngs), MeshConfig().build())

    def measured(model_def):
        noise = Dropout(1, vertical=0.2, horizontal=0.2, output=0.2)
        return quickly(jax.vmap(jax.value_and_grad(lambda p: model_def.bind(p).loss(batch, noise))), params)

    shapes = model("fused", "bfloat16").shapes
    params = {name: 0.25 * random.standard_normal((2, *x.shape), np.float32) for name, x in shapes.items()}
    # All of the model rounds to bfloat16 here, and not only its loops.
    assert worst_error(measured(model("fused", "bfloat16")), measured(model("reference", "float32"))) < 0.03
    assert len(target.launcher.grids) == 4


def tight(block=Block):
    """At width 320 the ring holds neither operand whole."""
    return simulated(Limits(132, 88 * 1024), Tiling(16), Tiling(16), block)


def test_the_ring_wraps():
    target = tight()
    assert_matches_reference(lstm, [make_loop(lstm, width=320)], target)
    assert [grid.units for grid in target.launcher.grids] == [16, 16]


def test_padding_that_computes_nan_stays_out():
    @as_cell
    def singular(g, h):
        (x,), (u,), gain = g.input("h"), g.recur(h, "h"), g.vector("gain")
        return tanh(x + u) * (gain / jnp.sqrt(gain**2)) + 0.1 * gain * jnp.log(x**2)

    assert_matches_reference(singular, [make_loop(singular, controls=("mask",))], simulated())


@as_cell
def input_cut_off(g, h):
    (xz, xn), (hz, hn) = g.input("z", "n"), g.recur(h, "z", "n")
    return sigmoid(jax.lax.stop_gradient(xz) + hz) * h + tanh(xn + hn) * xn


@pytest.mark.parametrize("cell", [input_cut_off, gru_2014.cut("candidate"), gru_2014.cut("reset", "update")])
def test_cut_gradients(cell):
    assert_matches_reference(cell, [make_loop(cell)], simulated())


@pytest.mark.parametrize("seed", range(5))
def test_random_cells(seed):
    """Values are reused at random, which decides what can be saved as a sum, hoisted or put in one barrier."""

    @as_cell
    def drawn(g, h):
        random, values = np.random.default_rng(seed), [h, *g.input("a", "b", "c"), g.vector("v")]

        def pick():
            return values[-1 - min(random.geometric(0.3) - 1, len(values) - 1)]

        for names in (["a", "b"], ["c"], ["d"])[: random.integers(1, 4)]:
            values.extend(g.recur(tanh(pick() + h), *names))
            for kind in random.integers(0, 5, 4):
                x, y = pick(), pick()
                values.append([x + y, x + y, x * sigmoid(y), jnp.sin(x) - y, x + jax.lax.stop_gradient(y)][kind])
        return 0.5 * h + 0.5 * tanh(0.3 * (values[-1] + values[1] + pick()))

    assert_matches_reference(drawn, [make_loop(drawn, controls=("mask",), seed=seed)], simulated())


def test_remat_runs_the_forward_pass_again():
    target = simulated()
    assert_matches_reference(gru, [make_loop(gru)], target, remat=True)
    assert len(target.launcher.grids) == 3


def test_inference_keeps_masked_states_exactly():
    loop = make_loop(lstm, controls=("mask",))
    loop.controls.mask[:, 0] = False
    (got,) = quickly(cases.on_kernel(lstm, simulated()), [loop])
    cases.assert_close([got], quickly(in_float32(lstm), [loop]))
    assert not np.asarray(got.outputs)[~loop.controls.mask[..., 0]].any()
    np.testing.assert_array_equal(np.asarray(got.state)[:, 0], np.asarray(loop.initial)[:, 0])


def test_nested_vmap_adds_jobs_and_no_blocks():
    loops = [make_loop(gru, controls=("mask",), seed=seed) for seed in range(2)]
    projected = np.stack([make_loop(gru, seed=seed).projected for seed in range(6)]).reshape(2, 3, 3, 5, -1)
    target = simulated(Limits(8, H100.shared_bytes))

    def mapped(run):
        one = lambda x: with_gradients(run)([loop._replace(projected=x) for loop in loops])  # noqa: E731
        return quickly(jax.vmap(jax.vmap(one)), projected)

    cases.assert_close(mapped(cases.on_kernel(gru, target, BOTH)), mapped(in_float32(gru, BOTH)))
    assert [(grid.groups, grid.counters) for grid in target.launcher.grids] == [(4, 12), (4, 12)]


def test_gradient_through_shard_map():
    loop, rows = make_loop(gru, rows=6), PartitionSpec(None, "data")
    specs = loop._replace(
        projected=rows,
        recurrent=PartitionSpec(),
        vectors=PartitionSpec(),
        initial=PartitionSpec("data"),
        bias=PartitionSpec(),
    )
    out_specs = [Unrolled(rows, PartitionSpec("data"))]
    mesh = Mesh(np.array(jax.devices()[:2]), ("data",))
    run = jax.shard_map(
        cases.on_kernel(gru, simulated()), mesh=mesh, in_specs=([specs],), out_specs=out_specs, check_vma=False
    )
    got, want = (quickly(with_gradients(f), [loop]) for f in (run, in_float32(gru)))
    cases.assert_close(got, want)


@pytest.fixture(scope="module")
def faulty_run():
    """Runs the ring's forward pass with one operation left out. It compiles once, as only the block changes."""
    loops, target = [make_loop(lstm, width=320)], tight()
    run, want = jax.jit(cases.on_kernel(lstm, target)), quickly(in_float32(lstm), loops)

    def attempt(**changes):
        target.launcher.block = type("Faulty", (Block,), changes)
        cases.assert_close(jax.block_until_ready(run(loops)), want)

    attempt()
    return attempt


@pytest.mark.parametrize(
    "operation", ["fence", "commit", "arrive", "signal", "await_count", "await_barrier", "await_sends"]
)
def test_the_simulator_notices_a_missing_operation(faulty_run, operation):
    with pytest.raises((AssertionError, jax.errors.JaxRuntimeError, ValueError), match=f"outputs|{Fault.__name__}"):
        faulty_run(**{operation: lambda *_, **__: None})


def test_the_simulator_notices_a_slot_refilled_too_soon(faulty_run):
    with pytest.raises(AssertionError, match="outputs"):
        faulty_run(await_products=lambda self, unfinished: unfinished or Block.await_products(self, 0))
