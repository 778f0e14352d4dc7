"""Traces a function of arrays into a flat list of instructions on single gates."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal, Primitive

from gru_research.recurrence.kernels.primitives import (
    CALLS,
    REARRANGEMENTS,
    RESHAPES,
    REWRITES,
    TRANSPARENT,
    called,
    objection,
    without_leading_ones,
)
from gru_research.recurrence.kernels.program import Instruction, TileName, ancestors

_exchange_p = Primitive("exchange")
_exchange_p.def_abstract_eval(lambda x, kind, array, width: x.update(shape=(x.shape[0], width), weak_type=False))

_SUM = "a reduction over units `reduce_sum`"


class Unsupported(Exception):
    """The function does something that a warpgroup cannot do on its own tile."""


class FlatTrace(NamedTuple):
    """Every instruction that an output or an exchange needs."""

    inputs: dict[TileName, int]
    instructions: list[Instruction]
    outputs: dict[TileName, int]


def exchange(kind: str, array: str, operand: Array, width: int) -> Array:
    """Stands, while tracing, for a product or for attention. Warpgroups publish the operand in `array`."""
    return _exchange_p.bind(operand.astype(jnp.float32), kind=kind, array=array, width=width)


# The numbers of the gates that lie side by side in an array.
Value = tuple[int, ...]


class _Terms(Value):
    """Gates that stand for their own sum over rows or units, as in the gradient of a learned array.

    A warpgroup cannot take that sum. It can do what is linear to each term, and leave the sum until after the loop.
    """


class _Flattener:
    """Inlines calls and rewrites. What it cannot express matters only if an output turns out to need it."""

    def __init__(self, rows: int, units: int) -> None:
        self.rows, self.units, self.numbers = rows, units, itertools.count()
        self.instructions: list[Instruction] = []
        self.constants: dict[int, Any] = {}

    def gates(self, shape: tuple[int, ...]) -> int:
        return max(1, shape[-1] // self.units) if shape else 1

    def fills_tiles(self, shape: tuple[int, ...]) -> bool:
        return math.prod(shape) == self.rows * self.gates(shape) * self.units

    def refuse(self, operands: Sequence[Value], what: str) -> Value:
        return self.emit("unsupported", [*itertools.chain(*operands)], 1, what)

    def is_summed(self, value: Value) -> bool:
        """Whether a value may be added to `_Terms`."""
        return isinstance(value, _Terms) or all(self.constants.get(number) == 0 for number in value)

    def emit(self, name: str, operands: Sequence[int], results: int, detail: Any = None) -> Value:
        numbers = tuple(next(self.numbers) for _ in range(results))
        self.instructions.append(Instruction(name, tuple(operands), numbers, detail))
        return numbers

    def constant(self, value: Any) -> Value:
        if len(distinct := np.unique(value)) != 1:
            return self.emit("unsupported", (), 1, "a constant array")
        scalar = distinct.item()
        (number,) = self.emit("constant", (), 1, scalar if isinstance(scalar, bool) else float(scalar))
        self.constants[number] = scalar
        return (number,)

    def call(self, traced: Any, arguments: Sequence[Value]) -> list[Value]:
        jaxpr, constants = getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        values.update(zip(jaxpr.constvars, map(self.constant, constants), strict=True))

        def read(variable: Any) -> Value:
            value = self.constant(variable.val) if isinstance(variable, Literal) else values[variable]
            return type(value)(value * (self.gates(variable.aval.shape) // len(value)))

        for equation in jaxpr.eqns:
            values.update(zip(equation.outvars, self.equation(equation, [*map(read, equation.invars)]), strict=True))
        return [*map(read, jaxpr.outvars)]

    def equation(self, equation: Any, operands: list[Value]) -> list[Value]:
        name = equation.primitive.name
        if name in CALLS:
            return self.call(called(equation), operands)
        if name == "reduce_sum":
            return [self.sum(equation, *operands)]
        if not any(isinstance(value, _Terms) for value in operands):
            return self.on_tiles(equation, operands)
        if not self.is_linear(equation, operands) or objection(equation, self.units):
            return [self.refuse(operands, _SUM) for _ in equation.outvars]
        return [*map(_Terms, self.on_tiles(equation, operands))]

    def sum(self, equation: Any, value: Value) -> Value:
        shape, kept = equation.invars[0].aval.shape, equation.outvars[0].aval.shape
        if without_leading_ones(shape) == without_leading_ones(kept):
            return value
        # Any smaller value is repeated across its tile, and would be counted many times.
        if not self.fills_tiles(shape) and not self.is_summed(value):
            return self.refuse([value], _SUM)
        if len(shape) - 1 not in equation.params["axes"]:
            return _Terms(value)
        return _Terms([functools.reduce(lambda x, y: self.emit("add", (x, y), 1)[0], value)])

    def is_linear(self, equation: Any, operands: list[Value]) -> bool:
        """Whether the result is the sum of the results for each of the `_Terms` among the operands."""
        name, terms = equation.primitive.name, [isinstance(value, _Terms) for value in operands]
        if name in REARRANGEMENTS:
            return all(map(self.is_summed, operands))
        size = equation.outvars[0].aval.size
        if any(is_terms and x.aval.size != size for is_terms, x in zip(terms, equation.invars, strict=True)):
            return False
        if name == "mul":
            return sum(terms) == 1
        if name == "div":
            return not terms[1]
        if name == "select_n":
            return not terms[0] and all(map(self.is_summed, operands[1:]))
        if name == "convert_element_type":
            return equation.params["new_dtype"] == jnp.float32
        return name in ("add", "add_any", "neg", "sub", *TRANSPARENT, *RESHAPES) and all(map(self.is_summed, operands))

    def on_tiles(self, equation: Any, operands: list[Value]) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        if reason := objection(equation, self.units):
            return [self.refuse(operands, reason) for _ in equation.outvars]
        if name in (*TRANSPARENT, *RESHAPES):
            return operands[:1]
        if name in REARRANGEMENTS:
            return self.rearranged(equation, operands)
        if name == "convert_element_type" and operands[0][0] in self.constants and len(set(operands[0])) == 1:
            return [self.constant(np.asarray(self.constants[operands[0][0]]).astype(params["new_dtype"]))]
        types = (variable.aval.dtype for variable in (*equation.invars, *equation.outvars))
        if other := next((dtype for dtype in types if dtype not in (jnp.float32, jnp.bool_)), None):
            return [self.refuse(operands, f"{other} values")]
        gates = self.gates(equation.outvars[0].aval.shape)
        if name == "exchange":
            return [self.emit(params["kind"], operands[0], gates, params["array"])]
        by_gate = zip(*(value * (gates // len(value)) for value in operands), strict=True)
        if name not in REWRITES:
            return [tuple(self.emit(name, numbers, 1)[0] for numbers in by_gate)]
        scalars = [jax.ShapeDtypeStruct((), variable.aval.dtype) for variable in equation.invars]
        rewritten = jax.make_jaxpr(functools.partial(REWRITES[name], **params))(*scalars)
        return [tuple(self.call(rewritten, [(x,) for x in numbers])[0][0] for numbers in by_gate)]

    def rearranged(self, equation: Any, operands: list[Value]) -> list[Value]:
        """The results of an operation that only moves whole gates."""
        gates = tuple(itertools.chain(*operands))
        if equation.primitive.name == "slice":
            gates = gates[equation.params["start_indices"][-1] // self.units :]
        if equation.primitive.name == "pad":
            before, after, _ = equation.params["padding_config"][-1]
            gates = operands[1] * (before // self.units) + operands[0] + operands[1] * (after // self.units)
        remaining = iter(gates)
        return [tuple(itertools.islice(remaining, self.gates(x.aval.shape))) for x in equation.outvars]


def trace_flat(
    function: Callable[[dict[str, Array]], dict[str, Array]],
    arguments: Mapping[str, Any],
    shape: tuple[int, int],
    sums: Collection[str] = (),
) -> FlatTrace:
    """Traces a function of float32 arrays, whose gates have this `shape`. Raises `Unsupported`.

    The arguments and results named in `sums` are sums over rows and units, of which a kernel holds the terms.
    """
    traced, returned = jax.make_jaxpr(function, return_shape=True)(dict(arguments))
    flattener = _Flattener(*shape)
    given = {}
    for name in sorted(arguments):
        numbers = tuple(itertools.islice(flattener.numbers, flattener.gates(arguments[name].shape)))
        given[name] = _Terms(numbers) if name in sums and not flattener.fills_tiles(arguments[name].shape) else numbers
    results = dict(zip(sorted(returned), flattener.call(traced, [*given.values()]), strict=True))
    for name, value in results.items():
        if isinstance(value, _Terms) and name not in sums:
            results[name] = flattener.refuse([value], _SUM)

    def by_tile(values: Mapping[str, Value]) -> dict[TileName, int]:
        return {TileName(name, gate): x for name, value in values.items() for gate, x in enumerate(value)}

    outputs = by_tile(results)
    # An exchange stays even if its results are unused: the weights' gradient is made from its operands.
    exchanged = [instruction.results[0] for instruction in flattener.instructions if instruction.is_exchange]
    instructions = ancestors(flattener.instructions, [*outputs.values(), *exchanged])
    for instruction in instructions:
        if instruction.name == "unsupported":
            raise Unsupported(instruction.detail)
    return FlatTrace(by_tile(given), instructions, outputs)
