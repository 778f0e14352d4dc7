"""`check_cell`: holds a cell to its own definition, on every backend at hand."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gru_research.cells.catalogue import find_cell
from gru_research.cells.definition import Cell
from gru_research.cells.gates import Gates, Linear
from gru_research.cells.parameters import CellParams, init_cell
from gru_research.cells.state import Shape, States
from gru_research.core.arguments import Size, checked
from gru_research.core.errors import UserError
from gru_research.core.noise import NO_DROPOUT
from gru_research.recurrence import backends, no_gradient
from gru_research.recurrence.derivative import derivative_errors
from gru_research.recurrence.identity import pinned
from gru_research.recurrence.ops import plain_product
from gru_research.recurrence.preparation import prepare_loop, start_states
from gru_research.recurrence.unroll import step, unroll

_STEPS, _WARM_UP = 6, 3
_LENGTHS = np.array([6, 3, 0, 1, 5])
_MASK = np.arange(_STEPS)[:, None] < _LENGTHS[None]
_RESETS = np.arange(_STEPS)[:, None] == np.array([2, -1, -1, -1, 3])[None]
_TOLERANCE = {"float32": 1e-3, "bfloat16": 2e-2}


class CellFault(UserError):
    """A cell failed one of the checks."""


class CellReport(dict[str, float]):
    """The largest relative error of each backend that was checked. `skipped` has all that was not, and why."""

    def __init__(self) -> None:
        self.skipped: dict[str, str] = {}

    def __repr__(self) -> str:
        errors = ", ".join(f"{name!r}: {error:.2g}" for name, error in self.items())
        return "\n".join([f"{{{errors}}}", *(f"skipped {what}: {why}" for what, why in self.skipped.items())])


class _Case(NamedTuple):
    """What gradients are taken by."""

    params: CellParams
    inputs: Array
    initial: States

    def by_name(self) -> dict[str, Any]:
        named = {f"{kind} {name!r}": x for kind, arrays in self.params.items() for name, x in arrays.items()}
        return named | {"the inputs": self.inputs} | {f"state {k}": x for k, x in enumerate(self.initial)}

    def with_arrays(self, named: dict[str, Any]) -> "_Case":
        params = {kind: {name: named[f"{kind} {name!r}"] for name in each} for kind, each in self.params.items()}
        return _Case(params, named["the inputs"], tuple(named[f"state {k}"] for k in range(len(self.initial))))


def _bare_step(cell: Cell, params: CellParams, state: States, inputs: Array) -> States:
    """The cell function itself, one gate at a time."""

    def weight(kind: str, name: str, shape: Shape) -> Array:
        if (kind, name) in cell.layout.unreachable:
            return jnp.zeros(shape, inputs.dtype)
        if name not in params.get(kind, {}):
            raise CellFault(f"Cell {cell.name!r} asks for {name!r} at some batch sizes, and not at others.")
        return params[kind][name]

    def products(kind: str, operand: Array, names: tuple[str, ...], linear: Linear) -> list[Array]:
        return [plain_product(operand, weight(kind, name, linear.matrix_shape(operand.shape[1]))) for name in names]

    def project(names: tuple[str, ...], linear: Linear) -> list[Array]:
        biases = [0 if linear.bias is None else weight("bias", name, (linear.width,))[None] for name in names]
        return [x + bias for x, bias in zip(products("input", inputs, names, linear), biases, strict=True)]

    def look_up(kind: str, name: str, shape: Shape, _: Any) -> Array:
        return weight(kind, name, shape)[None] if kind == "vector" else weight(kind, name, shape)

    g = Gates(cell.layout.width, lambda: inputs, project, functools.partial(products, "recurrent"), look_up)
    return tuple(x.astype(inputs.dtype) for x in cell(g, state))


def _by_definition(cell: Cell, case: _Case, reverse: bool) -> Any:
    """The bare step, on one sequence at a time."""

    def one_step(state: States, x: tuple[Array, Array, Array]) -> tuple[States, Array]:
        inputs, real, reset = x
        old = jax.tree.map(functools.partial(jnp.where, reset), start_states(cell.layout, 1), state)
        new = _bare_step(cell, case.params, old, inputs[None])
        return jax.tree.map(functools.partial(jnp.where, real), new, state), new[0][0] * real

    def one_sequence(initial: States, xs: Any) -> Any:
        final, outputs = lax.scan(one_step, tuple(x[None] for x in initial), xs, reverse=reverse)
        return outputs, tuple(x[0] for x in final)

    return jax.vmap(one_sequence, (0, 1), (1, 0))(case.initial, (case.inputs, _MASK, _RESETS))


def _on_backend(cell: Cell, backend: Any, dtype: str, case: _Case, reverse: bool) -> Any:
    # Whatever the padding holds must not matter.
    inputs = jnp.where(_MASK[..., None], case.inputs, jnp.nan)
    options = {"initial_state": case.initial, "backend": backend, "dtype": dtype, "time_major": True}
    outputs, state = unroll(cell, case.params, inputs, lengths=_LENGTHS, resets=_RESETS, reverse=reverse, **options)
    return outputs.astype(jnp.float32), state


def _objective(run: Callable[[_Case, bool], Any], case: _Case) -> tuple[Array, dict[str, Array]]:
    results = {}
    for direction, reverse in (("forward", False), ("backward", True)):
        results[f"output going {direction}"], final = run(case, reverse)
        results |= {f"final state {k} going {direction}": x for k, x in enumerate(final)}
    rng = np.random.default_rng(1)
    terms = [jnp.vdot(x, rng.normal(size=x.shape).astype(x.dtype)) for x in results.values()]
    return jnp.stack(terms).sum(), results


def _measure(run: Callable[[_Case, bool], Any], case: _Case) -> dict[str, np.ndarray]:
    gradients, results = jax.device_get(jax.jit(jax.grad(functools.partial(_objective, run), has_aux=True))(case))
    results |= {f"gradient of {name}": x for name, x in gradients.by_name().items()}
    return {name: np.asarray(x, np.float64) for name, x in results.items()}


def _compare(cell: Cell, where: str, got: Any, wanted: Any, tolerance: float) -> float:
    error = float(np.linalg.norm(got - wanted) / max(float(np.linalg.norm(wanted)), 0.1))
    if not error <= tolerance:
        raise CellFault(f"Cell {cell.name!r}: {where} (relative error {error:.2g}).")
    return error


def _make_case(cell: Cell) -> _Case:
    """Weights near their initial values, and states that the cell has reached by itself: at others it need not work."""
    rng, rows = np.random.default_rng(0), len(_LENGTHS)

    def moved(x: np.ndarray) -> np.ndarray:
        # Zeros and ones hide mistakes. Shrinking the other values keeps a rate or a decay within its range.
        return np.where(x == 0, 0.3 * rng.normal(size=x.shape), x * rng.uniform(0.8, 1, x.shape)).astype(np.float32)

    @jax.jit
    def reached(params: CellParams, inputs: Array) -> States:
        start = start_states(cell.layout, rows)
        return lax.scan(lambda state, x: (_bare_step(cell, params, state, x), None), start, inputs)[0]

    params = jax.jit(lambda: init_cell(cell, jax.random.key(0), *cell.sizes))()
    params = jax.tree.map(moved, jax.device_get(params))
    inputs = rng.normal(size=(_WARM_UP + _STEPS, rows, cell.layout.input_size)).astype(np.float32)
    return _Case(params, jnp.asarray(inputs[_WARM_UP:]), reached(params, inputs[:_WARM_UP]))


def _check_derivative(cell: Cell, case: _Case) -> None:
    def one_step(named: Any) -> States:
        params, inputs, initial = case.with_arrays(named)
        # Each state meets the input of every step.
        state = tuple(jnp.concatenate([x] * _STEPS) for x in initial)
        return _bare_step(cell, params, state, inputs.reshape(-1, inputs.shape[-1]))

    errors = derivative_errors(one_step, case.by_name())
    name = max(errors, key=errors.__getitem__)
    if errors[name] > _TOLERANCE["float32"]:
        raise CellFault(
            f"Cell {cell.name!r}: its gradient by {name} is not the derivative of its values "
            f"(relative error {errors[name]:.2g}). If that is meant, pass exact_derivative=False."
        )


@checked
def check_cell(
    cell: Cell | str, hidden_size: Size = 48, *, input_size: Size | None = None, exact_derivative: bool = True
) -> CellReport:
    """Checks values, gradients, masks, resets, both directions and the single step, and raises `CellFault` on a fault.

    Args:
        cell: A cell, or its name.
        hidden_size: The width to check at.
        input_size: That of the input. By default, the same.
        exact_derivative: False for a cell with a surrogate gradient. One that uses `stop_gradient` needs no excuse.

    Returns:
        The largest relative error of each backend that can run the cell here, and as `.skipped` what was not checked.
    """
    cell, report = pinned(find_cell(cell).sized(input_size or hidden_size, hidden_size)), CellReport()
    if cell.layout.no_gradient:
        raise CellFault(no_gradient.message(cell))

    with jax.default_matmul_precision("highest"):
        case = _make_case(cell)
        wanted = _measure(functools.partial(_by_definition, cell), case)
        for name, x in wanted.items():
            if not np.isfinite(x).all():
                raise CellFault(f"Cell {cell.name!r}: the {name} is not finite on ordinary inputs.")

        for backend in backends.NAMED:
            dtype = "bfloat16" if backend in backends.KERNELS else "float32"
            arguments = case.params, case.inputs, None, None, None, NO_DROPOUT, dtype
            loop = jax.eval_shape(lambda arguments=arguments: prepare_loop(cell, *arguments))
            if obstacle := backends.obstacle(backend, cell, [loop]) or backends.untried(backend):
                report.skipped[backend] = str(obstacle)
                continue
            got = _measure(functools.partial(_on_backend, cell, backend, dtype), case)
            where = f"on the {backend} backend, the {{}} is not what each sequence gives alone"
            report[backend] = max(_compare(cell, where.format(n), got[n], wanted[n], _TOLERANCE[dtype]) for n in wanted)

        first = jax.jit(lambda case: step(cell, case.params, case.initial, case.inputs[0], "float32")[0])(case)
        real, expected = _MASK[0], wanted["output going forward"][0]
        _compare(cell, "a single step is not the first of a sequence", np.asarray(first)[real], expected[real], 1e-3)

        if exact_derivative:
            _check_derivative(cell, case)
        else:
            report.skipped["derivative"] = "exact_derivative is False"
    return report
