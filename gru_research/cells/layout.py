"""Traces a cell function to learn what it asks for, and refuses what would make a gradient wrong."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Literal

from gru_research.cells.gates import Gates, Initializer
from gru_research.core.errors import UserError

State = tuple[Array, ...]
Step = Callable[[Gates, State], State]

_ROWS, _WIDTH = 3, 96
_USE_G = "Learned values must come from g.input, g.recur or g.vector"


@dataclasses.dataclass(frozen=True)
class Layout:
    """The weights and taps of a cell. Weights that cannot reach the state, as behind a clamp, are left out.

    Attributes:
        inputs: Names of the input projections, in the order in which they are joined.
        products: For each call of `g.recur`, the names of its matrices.
        vectors: The initialiser of each learned vector.
        taps: Names of all taps, in order.
        gates: Those taps whose activation can be replaced.
        affine: Whether the one state's new value is `a * h + b`, with `a` and `b` from the input alone.
        sums: The input projection to which a recurrent product is added, where neither has any other use.
    """

    inputs: tuple[str, ...]
    products: tuple[tuple[str, ...], ...]
    vectors: dict[str, float | Initializer]
    taps: tuple[str, ...]
    gates: tuple[str, ...]
    affine: bool
    sums: dict[str, str]

    @property
    def recurrent(self) -> tuple[str, ...]:
        """Names of all recurrent matrices."""
        return tuple(name for names in self.products for name in names)

    @property
    def gates_together(self) -> int:
        """All inputs, if the cell begins by adding one product to them, gate for gate, as an LSTM does. Else 1."""
        added = [tuple(map(self.sums.get, names)) for names in self.products]
        return len(self.inputs) if added == [self.inputs] else 1


class _Recorder:
    """Answers a cell's requests from `weights`, or with zeros, and notes each one."""

    def __init__(self, weights: dict[tuple[str, str], Array]) -> None:
        self.weights = weights
        self.shapes: dict[tuple[str, str], tuple[int, ...]] = {}
        self.products: list[tuple[str, ...]] = []
        self.vectors: dict[str, float | Initializer] = {}
        self.taps: dict[str, bool] = {}

    def _take(self, kind: str, name: str, shape: tuple[int, ...]) -> Array:
        if not isinstance(name, str) or not name.isidentifier():
            raise UserError(f"g.{kind} takes names made of letters, digits and underscores, not {name!r}")
        if (kind, name) in self.shapes:
            raise UserError(f"the name {name!r} is repeated in g.{kind}. Ask once and reuse the result")
        self.shapes[kind, name] = shape
        return self.weights.get((kind, name), jnp.zeros(shape, jnp.float32))

    def project(self, names: tuple[str, ...]) -> list[Array]:
        return [self._take("input", name, (_ROWS, _WIDTH)) for name in names]

    def multiply(self, operand: Array, names: tuple[str, ...]) -> list[Array]:
        if operand.shape != (_ROWS, _WIDTH):
            raise UserError("the operand of g.recur must have the shape of the state")
        self.products.append(names)
        return [operand @ self._take("recur", name, (_WIDTH, _WIDTH)) for name in names]

    def look_up(self, name: str, init: float | Initializer) -> Array:
        self.vectors[name] = init
        return self._take("vector", name, (1, _WIDTH))

    def observe(self, name: str, x: Array, is_gate: bool) -> Array:
        if name in self.taps:
            raise UserError(f"the tap {name!r} is repeated")
        self.taps[name] = is_gate
        return x


def trace(step: Step, states: int) -> Layout:
    """The layout of a cell with `states` state arrays."""
    state = (jax.ShapeDtypeStruct((_ROWS, _WIDTH), jnp.float32),) * states
    recorders: list[_Recorder] = []

    def run(state: State, weights: dict[tuple[str, str], Array]) -> State:
        recorders.append(seen := _Recorder(weights))
        new = step(Gates(seen.project, seen.multiply, seen.look_up, seen.observe), state)
        if [x.shape for x in new] != [x.shape for x in state]:
            raise UserError(f"it must return its {states} state(s) in order, each in the shape it was given")
        return new

    # The first pass finds the weights. The second takes them as arguments, to see which of them matter.
    try:
        jax.eval_shape(run, state, {})
    except (TypeError, ValueError) as error:
        if "__jax_array__" in str(error) or "Single" in str(error):
            raise UserError("g.input and g.recur return tuples: unpack one name as `(x,) = g.input(name)`") from error
        if "shape" in str(error) and not isinstance(error, UserError):
            raise UserError(f"it must work at any width, with no closed-over arrays. {_USE_G} ({error})") from error
        raise
    weights = {key: jax.ShapeDtypeStruct(shape, jnp.float32) for key, shape in sorted(recorders[0].shapes.items())}
    traced = jax.make_jaxpr(run)(state, weights)
    if any(_looks_trainable(constant) for constant in traced.consts):
        raise UserError(f"it uses a closed-over array, which would get no gradient. {_USE_G}")

    needed = _needed(traced)
    keys = dict(zip(traced.jaxpr.invars[states:], weights, strict=True))
    live = {key for variable, key in keys.items() if variable in needed}
    seen = recorders[-1]
    inputs = tuple(name for kind, name in seen.shapes if kind == "input" and (kind, name) in live)
    if not inputs:
        raise UserError("its new state does not depend on g.input")
    products = (tuple(name for name in names if ("recur", name) in live) for names in seen.products)
    return Layout(
        inputs=inputs,
        products=tuple(names for names in products if names),
        vectors={name: init for name, init in seen.vectors.items() if ("vector", name) in live},
        taps=tuple(seen.taps),
        gates=tuple(name for name, is_gate in seen.taps.items() if is_gate),
        affine=states == 1 and _is_affine(traced, needed),
        sums=_sums(traced, needed, keys),
    )


def _looks_trainable(constant: Any) -> bool:
    is_weights = isinstance(constant, Array) and constant.ndim > 0 and jnp.issubdtype(constant.dtype, jnp.floating)
    return is_weights or isinstance(constant, jax.core.Tracer)


def _needed(traced: ClosedJaxpr) -> set[Any]:
    needed = {variable for variable in traced.jaxpr.outvars if not isinstance(variable, Literal)}
    for equation in reversed(traced.jaxpr.eqns):
        if needed.intersection(equation.outvars):
            needed.update(variable for variable in equation.invars if not isinstance(variable, Literal))
    return needed


def _sums(traced: ClosedJaxpr, needed: set[Any], keys: dict[Any, tuple[str, str]]) -> dict[str, str]:
    sources, sums = {id(variable): key for variable, key in keys.items()}, {}
    equations = [equation for equation in traced.jaxpr.eqns if needed.intersection(equation.outvars)]
    uses = collections.Counter(map(id, [*traced.jaxpr.outvars, *(x for each in equations for x in each.invars)]))
    for equation in equations:
        operands = dict(sources[x] for x in map(id, equation.invars) if x in sources and uses[x] == 1)
        if equation.primitive.name == "dot_general" and "recur" in operands:
            sources[id(equation.outvars[0])] = ("product", operands["recur"])
        elif equation.primitive.name == "add" and operands.keys() == {"input", "product"}:
            sums[operands["product"]] = operands["input"]
    return sums


def _is_affine(traced: ClosedJaxpr, needed: set[Any]) -> bool:
    from_state = {traced.jaxpr.invars[0]}
    for equation in traced.jaxpr.eqns:
        uses = [not isinstance(variable, Literal) and variable in from_state for variable in equation.invars]
        if not any(uses) or not needed.intersection(equation.outvars):
            continue
        name = equation.primitive.name
        scaled = (name == "mul" and sum(uses) == 1) or (name == "div" and not uses[1])
        if not scaled and name not in ("add", "sub", "neg"):
            return False
        from_state.update(equation.outvars)
    return True
