"""Lowered kernels are kept on disk, and only the same kernel finds them."""

import dataclasses
import re

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from gru_research import init_cell, unroll
from gru_research.cells.catalogue import BUILT_IN
from gru_research.core.files import cache_directory
from gru_research.core.noise import Dropout
from gru_research.recurrence.kernels import cache
from gru_research.recurrence.local.kernel import LocalKernel
from gru_research.tuning.loops import make_loop, with_gradients
from tests.recurrence.kernels import cases


@dataclasses.dataclass(eq=False)
class Counting:
    """A new one is unknown to JAX's caches, as in a new process."""

    traced: int = 0

    def __call__(self, *arguments):
        from gru_research.recurrence.local import mosaic

        self.traced += 1
        return mosaic.launch(*arguments)


def lowered(cell=BUILT_IN["rnn"], reverse=False, steps=3):
    """The number of kernels that had to be traced, and the hashes of those in the program."""
    launcher = Counting()
    run = cases.on_kernel(cell, LocalKernel(cache.CachedLauncher(launcher)), (reverse,))
    text = jax.jit(run).trace([make_loop(cell, steps)]).lower(lowering_platforms=("cuda",)).as_text()
    return launcher.traced, re.findall(r'kernel_hash = "(?:\\.|[^"\\])*"', text)


def scaled(factor):
    return cases.as_cell(lambda g, h: factor * (g.input("h")[0] + g.recur(h, "h")[0]))


def test_a_second_start_traces_no_kernel_and_any_change_does(gpu, monkeypatch):
    traced, hashes = lowered()
    assert (traced, len(hashes)) == (1, 1)
    assert lowered() == (0, hashes)
    assert [lowered(reverse=True)[0], lowered(steps=4)[0], lowered(scaled(0.5))[0], lowered(scaled(0.25))[0]] == [1] * 4
    gpu.compute_capability = "8.9"
    assert lowered()[0] == 1
    monkeypatch.setattr(cache, "version", lambda: "another")
    assert lowered()[0] == 1


@pytest.mark.parametrize("kept", [0, 1000])
def test_a_damaged_file_is_replaced(gpu, kept):
    lowered()
    (file,) = (cache_directory() / "kernels").iterdir()
    file.write_bytes(file.read_bytes()[:kept])
    assert [lowered()[0], lowered()[0]] == [1, 0]


def test_nothing_is_written_without_jaxs_cache_and_an_unwritable_one_is_no_error(gpu):
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        lowered()
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
    assert not cache_directory().exists()
    cache_directory().touch()
    assert lowered()[0] == 1


def test_a_gradient_traces_no_kernel_for_inference(gpu):
    launcher, cell = Counting(), BUILT_IN["rnn"]
    run = with_gradients(cases.on_kernel(cell, LocalKernel(cache.CachedLauncher(launcher))))
    assert cases.count_kernels(run, [make_loop(cell)]) == launcher.traced == 2


@pytest.mark.parametrize("backend", ["fused", "local"])
def test_the_public_function_lowers_with_remat_under_vmap_under_shard_map(gpu, backend):
    def loss(params, inputs):
        options = {"dropout": Dropout(seed=1, horizontal=0.1), "backend": backend, "dtype": "bfloat16", "remat": True}
        return unroll("rnn", params, inputs, lengths=[4, 2], **options).outputs.astype("float32").sum()

    params = jax.eval_shape(lambda: init_cell("rnn", jax.random.key(0), 3, 10))
    mesh, spec = Mesh(np.array(jax.devices()[:2]), ("data",)), PartitionSpec("data")
    step = jax.vmap(jax.value_and_grad(loss), (None, 0))
    step = jax.shard_map(step, mesh=mesh, in_specs=(PartitionSpec(), spec), out_specs=spec, check_vma=False)
    # The forward kernel is lowered once, and called twice.
    assert cases.count_kernels(step, params, np.ones((4, 2, 4, 3), np.float32)) == 2
