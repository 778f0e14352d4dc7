"""Cells to try, and comparisons with the float32 reference."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np

from gru_research.cells.catalogue import BUILT_IN
from gru_research.cells.definition import Cell
from gru_research.cells.gates import sigmoid, tanh
from gru_research.recurrence.fused.backend import H100 as H100
from gru_research.recurrence.kernels import layer
from gru_research.tuning.loops import in_float32, sized, with_gradients

EVERY_CONTROL = ("mask", "resets", "scale", "hold")
NORMALISED = ("ln_gru", "ln_lstm")
ELIGIBLE = [name for name in BUILT_IN if name not in (*NORMALISED, "on_lstm", "mlstm", "deltanet")]


def as_cell(function):
    """A cell that stays out of the registry."""
    return Cell(function.__name__, function, ("h",)).sized(24, 24)


@as_cell
def every_primitive(g, h):
    (x, y), (u, v) = g.input("a", "b"), g.recur(h, "a", "b")
    a, b = x + u, y * v
    smooth = jnp.sin(a) + jnp.cos(b) + jax.lax.erf(a) + jnp.exp2(-jnp.square(b)) + jnp.sqrt(1 + a**2) + (2 + b**2) ** -2
    library = jax.nn.gelu(a) + jax.nn.silu(b) + jax.nn.softplus(a) + jax.nn.elu(b) + jax.nn.soft_sign(a)
    # Kinks only in the inputs, which are exact: rounding in a product could put a value on the other side of one.
    kinked = jax.nn.relu(y) + jax.nn.hard_sigmoid(y) + jax.nn.hard_tanh(y) + jax.lax.clamp(-0.3, y, 0.3) + jnp.sign(y)
    logical = ((y > 0) & ~(y >= 1) | (y <= -1)).astype(h.dtype) * y.astype(bool)
    return sigmoid(a) * h / h.shape[-1] ** 0.25 + tanh(0.1 * (smooth + library + kinked + logical))


def on_kernel(cell, kernel, reverse=(False,), remat=False):
    return lambda loops: layer.run(sized(cell, loops), loops, reverse, remat, kernel)


def assert_close(got, want, tolerance=0.01):
    """Every array is within 1% in norm. Rounding to bfloat16 accounts for about 0.4%."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), jax.tree_util.keystr(path)
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b), jax.tree_util.keystr(path)


def quickly(function, *arguments):
    """Runs `function` compiled with no optimisation, since compiling takes longer than running here."""
    options = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
    return jax.block_until_ready(jax.jit(function, compiler_options=options)(*arguments))


def assert_matches_reference(cell, loops, kernel, reverse=(False,), remat=False):
    got = quickly(with_gradients(on_kernel(cell, kernel, reverse, remat)), loops)
    assert_close(got, quickly(with_gradients(in_float32(cell, reverse)), loops))


def count_kernels(function, *arguments):
    """Lowering builds the whole Mosaic GPU module, and checks layouts, copies and the size of shared memory."""
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu")


@contextlib.contextmanager
def interpreting(monkeypatch):
    """Runs kernels in Pallas's interpreter, and yields the race detector of each."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    from gru_research.recurrence.kernels.mosaic import plgpu

    detectors, make_detector = [], gpu_callbacks.GPURaceDetectionState

    def noted_detector(*arguments, **options):
        detectors.append(make_detector(*arguments, **options))
        return detectors[-1]

    monkeypatch.setattr(gpu_callbacks, "GPURaceDetectionState", noted_detector)
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True, inline_mgpu="ignore")):
        yield detectors
