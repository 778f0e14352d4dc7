"""Each published cell, forward and backward, against its own equations in a plain `lax.scan`; and `remat`'s memory.

The plain scan takes its input products before the loop, and joins the matrices of each `g.recur`. It is timed with its
projections as one array and as one a gate, and the faster counts.
"""

import argparse
import functools
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from experiments.benchmarks import measure
from gru_research import Cell, Gates, find_cell, init_cell, unroll
from gru_research.core import runtime

CELLS = (
    *("indrnn", "janet", "cornn", "lem", "multiplicative_lstm", "mogrifier_lstm", "projected_lstm", "on_lstm"),
    *("sru", "slstm", "mlstm", "deltanet", "lru", "rg_lru"),
)
# Steps, rows and width.
SIZES = {"small": (50, 16, 64), "large": (100, 32, 256)}
LONG = (4096, 4, 128)

Layer = Callable[[Any, Array], Array]


def _products(operand: Array, matrices: list[Array]) -> list[Array]:
    if matrices[0].ndim == 2:
        ends = np.cumsum([matrix.shape[1] for matrix in matrices[:-1]], dtype=int)
        return jnp.split(operand @ jnp.concatenate(matrices, axis=-1), ends, axis=-1)
    by_head = operand.reshape(*operand.shape[:-1], len(matrices[0]), -1)
    joined = jnp.einsum("...hi,hio->...ho", by_head, jnp.concatenate(matrices, axis=-1))
    return [x.reshape(*operand.shape[:-1], -1) for x in jnp.split(joined, len(matrices), axis=-1)]


def plain_scan(cell: Cell, joined: bool, params: Any, inputs: Array) -> Array:
    """The cell's function under plain autodiff."""
    layout, matrices = cell.layout, [params["input"][name] for name in cell.layout.inputs]
    together = joined and {matrix.ndim for matrix in matrices} == {2}
    products = _products(inputs, matrices) if together else [_products(inputs, [matrix])[0] for matrix in matrices]
    projected = [x + params["bias"].get(name, 0) for name, x in zip(layout.inputs, products, strict=True)]
    ends = np.cumsum([x.shape[-1] for x in projected[:-1]], dtype=int)

    def step(state: Any, x: Any) -> Any:
        gates = dict(zip(layout.inputs, jnp.split(x[1], ends, axis=-1) if together else x[1], strict=True))
        g = Gates(
            layout.width,
            lambda: x[0],
            lambda names, _: [gates[name] for name in names],
            lambda operand, names, _: _products(operand, [params["recurrent"][name] for name in names]),
            lambda kind, name, *_: params[kind][name],
        )
        state = cell(g, state)
        return state, state[0]

    pairs = zip(layout.shapes, layout.starts, strict=True)
    start = tuple(jnp.full((inputs.shape[1], *shape), value, jnp.float32) for shape, value in pairs)
    return lax.scan(step, start, (inputs, jnp.concatenate(projected, axis=-1) if together else projected))[1]


def _ours(cell: Cell, remat: bool, params: Any, inputs: Array) -> Array:
    return unroll(cell, params, inputs, time_major=True, dtype="float32", remat=remat).outputs


def _both_ways(layer: Layer, params: Any, inputs: Array, cotangent: Array) -> Any:
    outputs, pull_back = jax.vjp(layer, params, inputs)
    return outputs, pull_back(cotangent)


def _compiled(layer: Layer, cell: Cell, steps: int, rows: int) -> measure.Contender:
    rng, layout = np.random.default_rng(0), cell.layout
    params = init_cell(cell, jax.random.key(0), *cell.sizes)
    arrays = [rng.standard_normal((steps, rows, n), np.float32) for n in (layout.input_size, layout.output_size)]
    return measure.compiled(functools.partial(_both_ways, layer), params, *jax.device_put(arrays))


def contenders(name: str, steps: int, rows: int, width: int) -> dict[str, measure.Contender]:
    """Ours and the two plain scans."""
    cell = find_cell(name).sized(width, width)
    layers: dict[str, Layer] = {"ours": functools.partial(_ours, cell, False)}
    layers |= {f"plain {joined}": functools.partial(plain_scan, cell, joined) for joined in (False, True)}
    return {label: _compiled(layer, cell, steps, rows) for label, layer in layers.items()}


def speed_row(name: str) -> dict[str, Any]:
    """Milliseconds at each size."""
    row: dict[str, Any] = {"Cell": name}
    for label, size in SIZES.items():
        times = measure.median_ms(contenders(name, *size), repeats=11)
        ours, plain = times.pop("ours"), min(times.values())
        row |= {f"{label}: ours": ours, f"{label}: plain": plain, f"{label}: speed-up": plain / ours}
    return row


def memory_row(name: str) -> dict[str, Any]:
    """The compiler's account of one forward and backward pass, in states a step."""
    steps, rows, width = LONG
    cell = find_cell(name).sized(width, width)
    every_state = 4 * steps * rows * sum(map(np.prod, cell.layout.shapes))
    layers: dict[str, Layer] = {"Plain scan": functools.partial(plain_scan, cell, False)}
    layers |= {"Ours": functools.partial(_ours, cell, False), "With `remat`": functools.partial(_ours, cell, True)}
    peaks = {label: _compiled(layer, cell, steps, rows).peak_bytes for label, layer in layers.items()}
    return {"Cell": name} | {label: float(peak / every_state) for label, peak in peaks.items()}


def main() -> None:
    """Writes the tables."""
    argparse.ArgumentParser(description=__doc__).parse_args()
    runtime.prepare_process()
    speeds = [speed_row(name) for name in CELLS]
    means = (
        f"{statistics.geometric_mean(row[f'{label}: speed-up'] for row in speeds):.2f} ({label})" for label in SIZES
    )
    parts = [
        f"Milliseconds, forward and back, in float32. Steps, rows and width: {SIZES['small']} and {SIZES['large']}.",
        measure.markdown_table(speeds),
        f"The geometric means of the speed-ups are {' and '.join(means)}.",
        f"Peak memory at {LONG}, arguments and results included, in units of one state a step:",
        measure.markdown_table([memory_row(name) for name in ("mlstm", "deltanet")]),
        measure.provenance("python -m experiments.benchmarks.catalogue"),
    ]
    print(text := "\n\n".join(parts))
    measure.result_path("catalogue", ".md").write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
