"""A loss, traced with each call of a recurrent layer left as one equation.

The probes run those calls themselves. All that lies between them, such as norms, residual paths and other modules, is
replayed from the trace, and left to autodiff.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Literal, Primitive
from jax.interpreters import ad, batching

from gru_research.cells.definition import Cell
from gru_research.core import jaxprs
from gru_research.core.errors import UserError
from gru_research.probes.transition import Transition, flatten
from gru_research.recurrence.step import Inputs, Loop, Unrolled

_MOST_CALLS = 128


class Operands(NamedTuple):
    """What a call is given, or a gradient by that.

    Time runs in the order of reading, the controls are at full size, there is a mask, and `initial` is `[B, N]`.
    """

    transition: Transition
    inputs: Inputs
    initial: Any


class Results(NamedTuple):
    """The outputs `[T, B, O]` and the final state `[B, N]` of a call, or a gradient by that."""

    outputs: Any
    final: Any


@dataclasses.dataclass(frozen=True)
class LayerCall:
    """One run of one direction of one layer, of the `Recurrent` at the path `module`."""

    module: str
    name: str
    reverse: bool
    structure: Any


_layer = Primitive("recurrent_layer")
_layer.multiple_results = True


@_layer.def_abstract_eval
def _result_shapes(*operands: Any, call: LayerCall) -> list[Any]:
    transition, (_, controls), initial = jax.tree.unflatten(call.structure, operands)
    return [initial.update(shape=(*controls.mask.shape[:2], transition.output_size)), initial]


def _inside(transformation: str) -> UserError:
    return UserError(f"The loss calls a Recurrent inside {transformation}, where it cannot be probed.")


def _refusing(transformation: str) -> Callable[..., Any]:
    def rule(*operands: Any, call: LayerCall) -> None:
        raise _inside(transformation)

    return rule


batching.primitive_batchers[_layer] = _refusing("vmap")
ad.primitive_jvps[_layer] = _refusing("a gradient")


def mark_layer(
    names: Sequence[str], cell: Cell, loops: Sequence[Loop], reverse: Sequence[bool], module: str = ""
) -> list[Unrolled]:
    """The `Runner` to trace a loss with."""
    return [_mark(module, name, cell, loop, back) for name, loop, back in zip(names, loops, reverse, strict=True)]


def _mark(module: str, name: str, cell: Cell, loop: Loop, reverse: bool) -> Unrolled:
    dtype, steps, rows = loop.initial[0].dtype, len(jax.tree.leaves(loop.projected)[0]), len(loop.initial[0])
    loop = jax.tree.map(lambda x: x if x.dtype == bool else x.astype(jnp.float32), loop)
    projected, controls = loop.inputs()
    if controls.mask is None:
        controls = controls._replace(mask=jnp.ones((steps, rows, 1), bool))
    controls = jax.tree.map(lambda x: jnp.broadcast_to(x, (steps, rows, *x.shape[2:])), controls)
    inputs = jax.tree.map(lambda x: x[::-1] if reverse else x, (projected, controls))

    transition = Transition(cell, tuple(x.shape[1:] for x in loop.initial), loop.invariants)
    operands, structure = jax.tree.flatten(Operands(transition, inputs, flatten(loop.initial)))
    outputs, final = (x.astype(dtype) for x in _layer.bind(*operands, call=LayerCall(module, name, reverse, structure)))
    return Unrolled(outputs[::-1] if reverse else outputs, transition.states(final))


def _hides_calls(equation: JaxprEqn) -> bool:
    return jaxprs.holds(equation, lambda each: each.primitive is _layer)


def _check_count(calls: int) -> None:
    if calls > _MOST_CALLS:
        raise UserError(
            f"The loss runs recurrent layers more than {_MOST_CALLS} times, which is too many to probe. "
            "Probe a shorter sequence, or give each call more steps."
        )


def _opening(equation: JaxprEqn, operands: list[Array]) -> Sequence[Array]:
    """The rule that brings each call out of any `jit`, `checkpoint` or `scan` around it."""
    name = equation.primitive.name
    if not _hides_calls(equation):
        return jaxprs.apply(equation, operands)
    if name == "cond" or name not in jaxprs.CONTAINERS:
        raise _inside(name.removesuffix("_call"))
    _check_count(equation.params.get("length", 1))
    return jaxprs.open_up(equation, operands, _opening)


class Graph:
    """The trace of a function. Its methods take `arguments`, and calls' results by number.

    The arguments are its constants, and then the arrays that the function was given.
    It is equal only to itself, so whatever is compiled for it as a static argument serves all who share the object.
    """

    def __init__(self, closed: Any, structure: Any) -> None:
        self.closed, self.jaxpr, self._structure = closed, closed.jaxpr, structure
        self._equations = [equation for equation in self.jaxpr.eqns if equation.primitive is _layer]
        self.calls: tuple[LayerCall, ...] = tuple(equation.params["call"] for equation in self._equations)
        _check_count(len(self.calls))

    def _needed(self, variables: Sequence[Any]) -> tuple[list[JaxprEqn], list[int]]:
        """The equations that give `variables`, back as far as the calls, and the numbers of those calls."""
        live, equations = {x for x in variables if not isinstance(x, Literal)}, []
        for equation in reversed(self.jaxpr.eqns):
            if equation.primitive is not _layer and live.intersection(equation.outvars):
                equations.append(equation)
                live.update(x for x in equation.invars if not isinstance(x, Literal))
        return equations[::-1], [k for k, each in enumerate(self._equations) if live.intersection(each.outvars)]

    def _values(self, variables: Sequence[Any], arguments: list[Array], results: Mapping[int, Results]) -> list[Array]:
        known = dict(zip((*self.jaxpr.constvars, *self.jaxpr.invars), arguments, strict=True))
        for k, given in results.items():
            known.update(zip(self._equations[k].outvars, given, strict=True))
        jaxprs.run(self._needed(variables)[0], known)
        return list(map(jnp.asarray, jaxprs.read(variables, known)))

    def sources(self, number: int) -> list[int]:
        """The earlier calls whose results reach this one other than through a call."""
        return self._needed(self._equations[number].invars)[1]

    def has_generated_weights(self, number: int) -> bool:
        """Whether the weights of this call depend on an earlier one, as under a hypernetwork."""
        variables = jax.tree.unflatten(self.calls[number].structure, self._equations[number].invars)
        return bool(self._needed(jax.tree.leaves(variables.transition))[1])

    def operands(self, number: int, arguments: list[Array], results: Mapping[int, Results]) -> Operands:
        """What a call is given."""
        values = self._values(self._equations[number].invars, arguments, results)
        return jax.tree.unflatten(self.calls[number].structure, values)

    def output(self, arguments: list[Array], results: Mapping[int, Results]) -> Any:
        """What the function returns."""
        return jax.tree.unflatten(self._structure, self._values(self.jaxpr.outvars, arguments, results))


def graph_of(function: Callable[..., Any], *given: Any) -> tuple[Graph, list[Array]]:
    """The graph of `function(*given)`, which uses `mark_layer`, and its constants."""
    with jax.default_matmul_precision("highest"):
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*given)
    leaves = jax.tree.leaves(given)
    if any(map(_hides_calls, closed.jaxpr.eqns)):
        nested = closed
        closed = jax.make_jaxpr(lambda *leaves: jaxprs.evaluate(nested, leaves, _opening))(*leaves)
    return Graph(closed, jax.tree.structure(shapes)), list(closed.consts)
