"""The rows of the layer benchmark, and the same layers in Flax, PyTorch and FlashRNN."""

import functools
import importlib.util
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import linen
from jax import Array

from experiments.benchmarks.measure import Contender

FLAX, EAGER, GRAPHED, FLASH = "Flax", "PyTorch", "PyTorch, graphed", "FlashRNN"
_SLSTM_HEADS = 4


class Case(NamedTuple):
    """One row of the tables. The input is as wide as the state."""

    group: str
    cell: str
    steps: int
    rows: int
    width: int
    ragged: bool = False

    def __str__(self) -> str:
        notes = (", ragged" if self.ragged else "") + ("" if self.backward else ", forward")
        return f"{self.cell} {self.steps}, {self.rows}, {self.width}{notes}"

    @property
    def backward(self) -> bool:
        """Whether the gradient is taken too."""
        return self.group != "forward"

    def data(self) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Time-major inputs, the outputs' cotangent, and lengths from the longest down."""
        random = np.random.default_rng(0)
        inputs, cotangent = random.standard_normal((2, self.steps, self.rows, self.width), np.float32)
        lengths = np.linspace(self.steps, max(self.steps // 4, 1), self.rows).astype(np.int32)
        return inputs, cotangent, lengths if self.ragged else None


class LinenPeephole(linen.RNNCellBase):
    """`peephole_lstm` as a Flax user would write it, with joined products."""

    features: int
    dtype: Any

    @linen.compact
    def __call__(self, carry: tuple[Array, Array], x: Array) -> tuple[tuple[Array, Array], Array]:
        (h, c), dense = carry, functools.partial(linen.Dense, 4 * self.features, dtype=self.dtype)
        i, f, n, o = jnp.split(dense()(x) + dense(use_bias=False)(h), 4, axis=-1)
        peep = self.param("peep", linen.initializers.zeros, (3, 1, self.features))
        c = linen.sigmoid(f + peep[1] * c) * c + linen.sigmoid(i + peep[0] * c) * jnp.tanh(n)
        h = linen.sigmoid(o + peep[2] * c) * jnp.tanh(c)
        return (h, c), h

    @linen.nowrap
    def initialize_carry(self, rng: Array, input_shape: tuple[int, ...]) -> tuple[Array, Array]:
        zeros = jnp.zeros((*input_shape[:-1], self.features))
        return zeros, zeros

    @property
    def num_feature_axes(self) -> int:
        return 1


class LinenSLSTM(LinenPeephole):
    """`slstm`, likewise."""

    @linen.compact
    def __call__(self, carry: tuple[Array, ...], x: Array) -> tuple[tuple[Array, ...], Array]:
        (h, c, n, m), size = carry, self.features // _SLSTM_HEADS
        blocks = self.param("blocks", linen.initializers.zeros, (_SLSTM_HEADS, size, 4, size)).astype(self.dtype)
        recurrent = jnp.einsum("bhi,higo->bgho", h.astype(self.dtype).reshape(len(h), _SLSTM_HEADS, size), blocks)
        joined = linen.Dense(4 * self.features, dtype=self.dtype)(x) + recurrent.reshape(len(h), -1)
        log_i, f, z, o = jnp.split(joined, 4, axis=-1)
        log_kept = linen.log_sigmoid(f) + m
        m = jnp.maximum(log_kept, log_i)
        i, f = jnp.exp(log_i - m), jnp.exp(log_kept - m)
        c, n = f * c + i * jnp.tanh(z), f * n + i
        h = linen.sigmoid(o) * c / n
        return (h, c, n, m), h

    @linen.nowrap
    def initialize_carry(self, rng: Array, input_shape: tuple[int, ...]) -> tuple[Array, ...]:
        zeros = jnp.zeros((*input_shape[:-1], self.features))
        return zeros, zeros, zeros, zeros - jnp.inf


LINEN_CELLS: dict[str, Any] = {
    "gru": linen.GRUCell,
    "lstm": linen.OptimizedLSTMCell,
    "peephole_lstm": LinenPeephole,
    "slstm": LinenSLSTM,
}


def torch_contenders(case: Case, on_gpu: bool) -> Iterator[tuple[str, Contender]]:
    """`torch.nn.GRU` or `LSTM`, which on a GPU are cuDNN, and FlashRNN, named `system/precision`."""
    import torch  # An optional extra.

    if on_gpu and not torch.cuda.is_available():
        return
    device = "cuda" if on_gpu else "cpu"
    # On a CPU the narrow types are slower, and on a GPU cuDNN runs float32 as TF32.
    precisions = ("float32", "float16", "bfloat16") if on_gpu else ("float32",)
    for precision in precisions if case.cell in ("gru", "lstm") else ():
        held = torch.cuda.memory_allocated() if on_gpu else 0
        place = {"device": device, "dtype": getattr(torch, precision)}
        step = _step(torch, case, place, *_builtin_layer(torch, case, place))
        yield f"{EAGER}/{precision}", (eager := _eager(torch, step, on_gpu, held))
        if on_gpu:
            start, graph = time.perf_counter(), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                step()
            graphed = eager._replace(call=graph.replay, compile_seconds=time.perf_counter() - start)
            yield f"{GRAPHED}/{precision}", graphed
    if case.cell in ("lstm", "slstm") and importlib.util.find_spec("flashrnn"):
        try:
            held, start = torch.cuda.memory_allocated() if on_gpu else 0, time.perf_counter()
            place = {"device": device, "dtype": getattr(torch, precisions[-1])}
            flash = _eager(torch, _step(torch, case, place, *_flash_layer(torch, case, place)), on_gpu, held)
            yield f"{FLASH}/{precisions[-1]}", flash._replace(compile_seconds=time.perf_counter() - start)
        except Exception as error:  # It builds a kernel for each size, and some sizes and toolkits fail.
            print(f"FlashRNN cannot run {case}: {str(error)[-300:]}", file=sys.stderr)


def _eager(torch: Any, step: Callable[[], Any], on_gpu: bool, held: int) -> Contender:
    """`held` is the memory that was in use before the step's tensors were made."""
    if not on_gpu:
        step()
        return Contender(step, lambda _: None)
    torch.cuda.reset_peak_memory_stats()
    step()
    torch.cuda.synchronize()
    return Contender(step, lambda _: torch.cuda.synchronize(), None, torch.cuda.max_memory_allocated() - held)


def _builtin_layer(torch: Any, case: Case, place: dict[str, Any]) -> tuple[Callable[[Any], Any], list[Any]]:
    layer = getattr(torch.nn, case.cell.upper())(case.width, case.width, **place)
    return lambda inputs: layer(inputs)[0], [*layer.parameters()]


def _flash_layer(torch: Any, case: Case, place: dict[str, Any]) -> tuple[Callable[[Any], Any], list[Any]]:
    from flashrnn import flashrnn

    heads = _SLSTM_HEADS if case.cell == "slstm" else 1
    size, project = case.width // heads, torch.nn.Linear(case.width, 4 * case.width, bias=False, **place)
    recurrent = (torch.randn(4, heads, size, size, **place) * size**-0.5).requires_grad_()
    bias = torch.zeros(4, heads, size, **place, requires_grad=True)
    options = {"backend": "cuda_fused"} if place["device"] == "cuda" else {"backend": "vanilla", "dtype": "float32"}

    def layer(inputs: Any) -> Any:
        projected = project(inputs).reshape(case.steps, case.rows, 4, heads, size).transpose(0, 1)
        states, _ = flashrnn(projected, recurrent, bias, function=case.cell, **options)
        return states[0].transpose(0, 1).flatten(2)

    return layer, [project.weight, recurrent, bias]


def _step(torch: Any, case: Case, place: dict[str, Any], layer: Any, parameters: list[Any]) -> Callable[[], Any]:
    # Like Flax, it runs over the padding of ragged rows, which cannot change the earlier outputs of one direction.
    inputs, cotangent = (torch.tensor(x, **place) for x in case.data()[:2])
    if not case.backward:
        return torch.no_grad()(lambda: layer(inputs))
    inputs.requires_grad_()
    return lambda: torch.autograd.grad(layer(inputs), [inputs, *parameters], cotangent)
