"""Every built-in cell, in float32 and both directions, against its equations in float64 NumPy."""

import jax
import numpy as np
import pytest
from scipy.linalg import block_diag

from gru_research import check_cell, init_cell, unroll
from gru_research.cells.catalogue import BUILT_IN
from tests.recurrence.equations import EQUATIONS

LENGTHS, WIDTH = [4, 2, 0], 8
OPTIONS = {"heads": 2, "chunk": 2}
# These take an input as wide as the layer without projecting it.
CASES = [*((name, 3) for name in sorted(BUILT_IN)), *((name, WIDTH) for name in ("sru", "lru", "rg_lru"))]


def float64_loop(name, params, inputs, initial, reverse):
    def whole(kind):
        return {k: block_diag(*matrix) if matrix.ndim == 3 else matrix for k, matrix in params[kind].items()}

    W, U, v = whole("input"), whole("recurrent"), params["vector"] | params.get("param", {})
    outputs, finals = np.zeros((*inputs.shape[:2], initial[0].shape[1])), []
    for row, length in enumerate(LENGTHS):
        state = tuple(x[row] for x in initial)
        for t in reversed(range(length)) if reverse else range(length):
            x = {k: inputs[row, t] @ matrix + params["bias"].get(k, 0) for k, matrix in W.items()}
            state = EQUATIONS[name](x | {"raw": inputs[row, t]}, U, v, *state)
            state = state if isinstance(state, tuple) else (state,)
            outputs[row, t] = state[0]
        finals.append(state)
    return outputs, tuple(map(np.stack, zip(*finals, strict=True)))


@pytest.mark.parametrize(("name", "input_size"), CASES)
def test_values_and_gradients_match_a_float64_loop(name, input_size):
    rng, cell = np.random.default_rng(0), BUILT_IN[name]
    cell = cell.with_options(**{key: OPTIONS[key] for key in cell.options if key in OPTIONS}).sized(input_size, WIDTH)
    shapes = jax.eval_shape(lambda: init_cell(cell, jax.random.key(0), input_size, WIDTH))
    states = {key: rng.normal(size=(3, *shape)) for key, shape in zip(cell.state, cell.layout.shapes, strict=True)}
    if name == "slstm":
        states["n"] = 1 + abs(states["n"])
    params = jax.tree.map(lambda x: rng.normal(size=x.shape) * 0.5, shapes)
    point = params, rng.normal(size=(3, 4, input_size)), tuple(states.values())

    def theirs(*point):
        return [float64_loop(name, *point, reverse) for reverse in (False, True)]

    def ours(params, inputs, initial):
        options = {"lengths": LENGTHS, "initial_state": initial, "dtype": "float32"}
        return [tuple(unroll(cell, params, inputs, reverse=reverse, **options)) for reverse in (False, True)]

    wanted = theirs(*point)
    cotangent = jax.tree.map(lambda x: rng.normal(size=x.shape).astype(np.float32), wanted)
    with jax.default_matmul_precision("highest"):
        got, gradient = jax.jit(lambda *a: (lambda out, pull: (out, pull(cotangent)))(*jax.vjp(ours, *a)))(*point)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=3e-5), got, wanted)

    leaves, structure = jax.tree.flatten(point)
    for k, (leaf, slope) in enumerate(zip(leaves, jax.tree.leaves(gradient), strict=True)):
        direction = rng.normal(size=leaf.shape)

        def moved(distance, k=k, direction=direction):
            shifted = structure.unflatten([x + distance * direction if i == k else x for i, x in enumerate(leaves)])
            results = jax.tree.leaves(theirs(*shifted))
            return sum(np.vdot(a, b) for a, b in zip(results, jax.tree.leaves(cotangent), strict=True))

        difference = (moved(1e-6) - moved(-1e-6)) / 2e-6
        assert abs(np.vdot(slope, direction) - difference) <= 1e-4 * np.linalg.norm(slope) + 1e-7


@pytest.mark.parametrize(
    ("name", "affine"),
    [("lstm_no_input", False), ("min_lstm", True), ("lru", True), ("slstm", False), ("mlstm", False)],
)
def test_every_backend_keeps_the_contract(name, affine):
    # A smaller matrix memory would not take the deferred scan.
    errors = check_cell(name, 48 if name == "mlstm" else 8, exact_derivative=False)
    assert {"reference", "scan"} <= errors.keys()
    assert ("associative" in errors) == affine and ("associative" in errors.skipped) != affine
