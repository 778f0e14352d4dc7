"""Traces a cell function to learn what it asks for, and refuses what would make a gradient wrong."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, get_opaque_trace_state, jaxpr_as_fun

from gru_research.cells import analysis
from gru_research.cells.gates import Gates, Init, Linear
from gru_research.cells.layout import Layout, Weight, WeightKey
from gru_research.cells.state import Misfit, Shape, States
from gru_research.core import jaxprs
from gru_research.core.errors import UserError

CellFunction = Callable[[Gates, States], States]

_ROWS = 3
_RAW: WeightKey = ("x", "")
_CALLS = {"input": "g.input", "recurrent": "g.recur", "vector": "g.vector", "param": "g.param"}
_USE_G = "Learned values must come from g.input, g.recur, g.vector or g.param"
# Primitives through which JAX may be unable to take a gradient.
_OPAQUE = {"while": "lax.while_loop, or lax.fori_loop with a traced bound", "pure_callback": "jax.pure_callback"}


def check_name(name: Any, call: str, is_taken: bool) -> None:
    """Refuses a name for a weight that is not an identifier, or `is_taken`."""
    if not isinstance(name, str) or not name.isidentifier():
        raise UserError(f"{call} takes names made of letters, digits and underscores, not {name!r}")
    if is_taken:
        raise UserError(f"the name {name!r} is repeated in {call}. Ask once and reuse the result")


def refuse_closed_over(traced: ClosedJaxpr, advice: str) -> None:
    """Refuses a function that holds what look like weights of its own."""
    for x in traced.consts:
        is_weights = isinstance(x, Array) and x.ndim > 0 and jnp.issubdtype(x.dtype, jnp.floating)
        if is_weights or isinstance(x, jax.core.Tracer):
            raise UserError(f"it uses a closed-over array, which would get no gradient. {advice}")


def lasting(weight: Weight, again: Callable[[], Weight]) -> Weight:
    """`weight`, fit for use after the trace that found it.

    An initial value such as `jnp.linspace(3, 6, 4)` is traced along with the step. It is found `again` when needed.
    """
    held = [weight.init, *(each.cell_contents for each in getattr(weight.init, "__closure__", None) or ())]
    if not any(isinstance(x, jax.core.Tracer) for x in held):
        return weight

    def initialiser(key: Array, shape: Shape, dtype: Any) -> Array:
        def value(key: Array) -> Array:
            init: Any = again().init
            return init(key, shape, dtype) if callable(init) else jnp.full(shape, init, dtype)

        return jax.jit(value)(key)

    return Weight(weight.shape, initialiser)


@contextlib.contextmanager
def explaining(subject: str, sizes: str, function: Callable[..., Any]) -> Iterator[None]:
    """Turns what goes wrong while `function` is traced into a sentence about `subject`."""
    try:
        yield
    except (UserError, TypeError, ValueError, AssertionError, IndexError, ZeroDivisionError) as error:
        if isinstance(error, UserError) and error.__cause__:  # From a cell inside a block, and explained already.
            raise
        if isinstance(error, UserError) and not isinstance(error, Misfit):
            raise UserError(f"{subject}: {str(error).rstrip('.')}.") from error
        if "__jax_array__" in str(error) or "Single" in str(error):
            advice = "g.input and g.recur return tuples: unpack one name as `(x,) = g.input(name)`"
            raise UserError(f"{subject}: {advice}.") from error
        file = getattr(getattr(function, "__code__", None), "co_filename", None)
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        where = f" ({file}, line {lines[-1]})" if lines else ""
        cause = str(error) if isinstance(error, Misfit) else f"{type(error).__name__}: {error}"
        raise Misfit(f"{subject} fails {sizes}{where}: {cause.rstrip('.')}.") from error


class _Recorder:
    """Answers a cell's requests from `given`, or with zeros, and notes each one."""

    def __init__(self, given: dict[WeightKey, Array], input_size: int) -> None:
        self.given, self.input_size = given, input_size
        self.answers: dict[WeightKey, jax.ShapeDtypeStruct] = {}
        self.weights: dict[WeightKey, Weight] = {}
        self.products: list[tuple[str, ...]] = []
        self.taps: dict[str, bool] = {}
        self.nested: set[WeightKey] = set()
        self._level = get_opaque_trace_state()

    def _note_nesting(self, *entries: WeightKey) -> None:
        if get_opaque_trace_state() != self._level:
            self.nested.update(entries)

    def _answer(self, entry: WeightKey, shape: Shape) -> Array:
        self.answers[entry] = jax.ShapeDtypeStruct(shape, jnp.float32)
        return self.given[entry] if entry in self.given else jnp.zeros(shape, jnp.float32)

    def _note(self, kind: str, name: str, shape: Shape, init: Init | None) -> WeightKey:
        # Vectors and other arrays travel together, so they share their names.
        rivals = ("vector", "param") if kind in ("vector", "param") else (kind,)
        check_name(name, _CALLS[kind], any(entry == (rival, name) for rival in rivals for entry in self.weights))
        self.weights[kind, name] = Weight(shape, init)
        return kind, name

    def read(self) -> Array:
        return self._answer(_RAW, (_ROWS, self.input_size))

    def project(self, names: tuple[str, ...], linear: Linear) -> list[Array]:
        entries = [self._note("input", name, linear.matrix_shape(self.input_size), linear.init) for name in names]
        if linear.bias is not None:
            self.weights |= {("bias", name): Weight((linear.width,), linear.bias) for name in names}
        return [self._answer(entry, (_ROWS, linear.width)) for entry in entries]

    def multiply(self, operand: Array, names: tuple[str, ...], linear: Linear) -> list[Array]:
        if operand.ndim != 2 or len(operand) != _ROWS or jnp.iscomplexobj(operand):
            raise UserError("the operand of g.recur must be real, with the shape [batch, any width]")
        self.products.append(names)
        inputs = operand.shape[1]
        entries = [self._note("recurrent", name, linear.matrix_shape(inputs), linear.init) for name in names]
        self._note_nesting(*entries)
        # Only what depends on what matters here, so a whole matrix stands in for its blocks.
        return [operand @ self._answer(entry, (inputs, linear.width)) for entry in entries]

    def look_up(self, kind: str, name: str, shape: Shape, init: Init) -> Array:
        return self._answer(self._note(kind, name, shape, init), (1, *shape) if kind == "vector" else shape)

    def observe(self, name: str, x: Array, is_gate: bool) -> Array:
        if name in self.taps:
            raise UserError(f"the tap {name!r} is repeated")
        self.taps[name] = is_gate
        self._note_nesting(("tap", name))
        return x


def trace_cell(
    function: CellFunction, input_size: int, width: int, shapes: Sequence[Shape], starts: Sequence[float | np.ndarray]
) -> Layout:
    """The layout of a cell whose states have these `shapes` and `starts`."""
    if len(shapes[0]) != 1:
        raise UserError(f"its first state is the output, and must have one axis after the batch, not {shapes[0]}")
    state = tuple(jax.ShapeDtypeStruct((_ROWS, *shape), jnp.float32) for shape in shapes)
    recorders: list[_Recorder] = []

    def run(state: States, given: dict[WeightKey, Array]) -> States:
        recorders.append(seen := _Recorder(given, input_size))
        new = function(Gates(width, seen.read, seen.project, seen.multiply, seen.look_up, seen.observe), state)
        _check_states(new, shapes)
        return new

    def again(entry: WeightKey) -> Weight:
        run(jax.tree.map(jnp.zeros_like, state), {})
        return recorders[-1].weights[entry]

    # The first pass finds the weights. The second takes them as arguments, to see which of them matter.
    jax.eval_shape(run, state, {})
    answers = dict(sorted(recorders[0].answers.items()))
    traced = jax.make_jaxpr(run)(state, answers)
    refuse_closed_over(traced, _USE_G)

    step, seen = traced.jaxpr, recorders[-1]
    entries = dict(zip(step.invars[len(state) :], answers, strict=True))
    needed = analysis.needed(step, step.outvars)
    live = {entry for variable, entry in entries.items() if variable in needed}
    live |= {("bias", name) for kind, name in live if kind == "input"}
    if not any(kind in ("input", "x") for kind, _ in live):
        raise UserError("its new state does not depend on g.input or g.x")
    calls = (tuple(name for name in names if ("recurrent", name) in live) for names in seen.products)
    products = tuple(names for names in calls if names)
    return Layout(
        input_size=input_size,
        width=width,
        shapes=tuple(shapes),
        starts=tuple(starts),
        weights={each: lasting(x, functools.partial(again, each)) for each, x in seen.weights.items() if each in live},
        unreachable=frozenset(seen.weights.keys() - live),
        reads_x=_RAW in live,
        products=products,
        nested=frozenset(k for k, names in enumerate(products) if ("recurrent", names[0]) in seen.nested),
        taps=tuple(name for name in seen.taps if ("tap", name) not in seen.nested),
        nested_taps=tuple(name for name in seen.taps if ("tap", name) in seen.nested),
        gates=tuple(name for name, is_gate in seen.taps.items() if is_gate),
        sums=analysis.sums(step, entries),
        affine_groups=analysis.affine_groups(step),
        no_gradient=_why_no_gradient(traced),
    )


def _check_states(new: States, shapes: Sequence[Shape]) -> None:
    demand = f"it must return its {len(shapes)} state(s) in order, each in the shape it was given"
    if len(new) != len(shapes):
        raise UserError(demand)
    if [x.shape for x in new] != [(_ROWS, *shape) for shape in shapes]:
        raise Misfit(f"{demand}. After the batch axis those are {list(shapes)}, not {[x.shape[1:] for x in new]}")
    if any(map(jnp.iscomplexobj, new)):
        raise UserError("its states are real: keep a complex one as two, its real and its imaginary part")


def _primitives(jaxpr: Jaxpr) -> set[str]:
    return {each.primitive.name for equation in jaxpr.eqns for each in (equation, *jaxprs.inside(equation))}


def _why_no_gradient(traced: ClosedJaxpr) -> str | None:
    """None too where the loop or callback has a derivative written by hand, or needs none."""
    if not (suspects := [_OPAQUE[name] for name in sorted(_primitives(traced.jaxpr) & _OPAQUE.keys())]):
        return None

    def pull_back(*arguments: Array) -> Any:
        results, pull = jax.vjp(jaxpr_as_fun(traced), *arguments)
        return pull(results)

    try:
        jax.eval_shape(pull_back, *traced.in_avals)
    except (ValueError, NotImplementedError):
        return f"it uses {' and '.join(suspects)}"
    return None
