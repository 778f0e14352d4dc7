"""Traces a function of arrays into a flat list of instructions on single gates."""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal, Primitive

from gru_research.recurrence.kernels.program import NATIVE, Instruction, TileName, ancestors

_exchange_p = Primitive("exchange")
_exchange_p.def_abstract_eval(lambda x, kind, array, width: x.update(shape=(x.shape[0], width), weak_type=False))

_TRANSPARENT = ("broadcast_in_dim", "copy", "name", "stop_gradient")
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")


def _power(x: Array, y: int) -> Array:
    product = functools.reduce(operator.mul, [x] * abs(y)) if y else jnp.ones_like(x)
    return 1 / product if y < 0 else product


def _convert(x: Array, new_dtype: Any, **_: Any) -> Array:
    if x.dtype == new_dtype:
        return x
    if new_dtype == jnp.bool_:
        return x != 0
    return lax.select(x, jnp.ones(x.shape, new_dtype), jnp.zeros(x.shape, new_dtype))


_REWRITES: dict[str, Callable[..., Array]] = {
    "add_any": lambda x, y: x + y,
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "convert_element_type": _convert,
    "expm1": lambda x, **_: lax.exp(x) - 1,
    "integer_pow": _power,
    "log1p": lambda x, **_: lax.log(1 + x),
    # No division, which is slow. The usual form in tanh is off by 2e-4 on a GPU, too much for a gate at 0.999.
    "logistic": lambda x, **_: lax.rsqrt(1 + lax.exp(-x)) ** 2,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "square": lambda x: x * x,
}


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


class _Flattener:
    """Inlines calls and rewrites. What it cannot express matters only if an output turns out to need it."""

    def __init__(self, units: int) -> None:
        self.units, self.numbers = units, itertools.count()
        self.instructions: list[Instruction] = []
        self.constants: dict[int, Any] = {}

    def gates(self, variable: Any) -> int:
        return max(1, variable.aval.shape[-1] // self.units) if variable.aval.shape else 1

    def emit(self, name: str, operands: Sequence[int], results: int, detail: Any = None) -> Value:
        numbers = tuple(next(self.numbers) for _ in range(results))
        self.instructions.append(Instruction(name, tuple(operands), numbers, detail))
        return numbers

    def constant(self, value: Any) -> Value:
        if np.size(value) != 1:
            return self.emit("unsupported", (), 1, "a constant array")
        scalar = np.asarray(value).item()
        (number,) = self.emit("constant", (), 1, scalar if isinstance(scalar, bool) else float(scalar))
        self.constants[number] = scalar
        return (number,)

    def call(self, traced: Any, arguments: Sequence[Value]) -> list[Value]:
        jaxpr, constants = getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        values.update(zip(jaxpr.constvars, map(self.constant, constants), strict=True))

        def read(variable: Any) -> Value:
            value = self.constant(variable.val) if isinstance(variable, Literal) else values[variable]
            return value * (self.gates(variable) // len(value))

        for equation in jaxpr.eqns:
            values.update(zip(equation.outvars, self.equation(equation, [*map(read, equation.invars)]), strict=True))
        return [*map(read, jaxpr.outvars)]

    def equation(self, equation: Any, operands: list[Value]) -> list[Value]:
        name, params, variables = equation.primitive.name, equation.params, (*equation.invars, *equation.outvars)
        joined = tuple(itertools.chain(*operands))

        def refuse(what: str) -> list[Value]:
            return [self.emit("unsupported", joined, 1, what) for _ in equation.outvars]

        if params.get("broadcast_dimensions") and params["broadcast_dimensions"][-1] != len(params["shape"]) - 1:
            return refuse("an axis after that of the units")
        if name in _TRANSPARENT:
            return operands[:1]
        if name in _CALLS:
            return self.call(params.get("jaxpr") or params["call_jaxpr"], operands)
        if name == "convert_element_type" and operands[0][0] in self.constants and len(set(operands[0])) == 1:
            return [self.constant(np.asarray(self.constants[operands[0][0]]).astype(params["new_dtype"]))]
        if name in ("concatenate", "split"):
            axis, ends = params.get("axis", params.get("dimension")), [x.aval.shape[-1] for x in variables]
            if axis != variables[0].aval.ndim - 1 or any(end % self.units or not end for end in ends):
                return refuse(f"`{name}` on parts of a gate")
            remaining = iter(joined)
            return [tuple(itertools.islice(remaining, self.gates(x))) for x in equation.outvars]
        if name != "exchange" and name not in NATIVE and name not in _REWRITES:
            what = "a reduction over units" if name.startswith(("reduce", "cum", "arg")) else "the primitive"
            return refuse(f"{what} `{name}`")
        if other := next((x.aval.dtype for x in variables if x.aval.dtype not in (jnp.float32, jnp.bool_)), None):
            return refuse(f"{other} values")
        gates = self.gates(equation.outvars[0])
        if name == "exchange":
            return [self.emit(params["kind"], joined, gates, params["array"])]
        by_gate = zip(*(value * (gates // len(value)) for value in operands), strict=True)
        if name not in _REWRITES:
            return [tuple(self.emit(name, numbers, 1)[0] for numbers in by_gate)]
        scalars = [jax.ShapeDtypeStruct((), variable.aval.dtype) for variable in equation.invars]
        rewritten = jax.make_jaxpr(functools.partial(_REWRITES[name], **params))(*scalars)
        return [tuple(self.call(rewritten, [(x,) for x in numbers])[0][0] for numbers in by_gate)]


def trace(
    function: Callable[[dict[str, Array]], dict[str, Array]], gates: Mapping[str, int], shape: tuple[int, int]
) -> FlatTrace:
    """Traces a function of float32 arrays, each of so many `gates` of `shape`. Raises `Unsupported`."""
    arguments = {name: jax.ShapeDtypeStruct((shape[0], gates[name] * shape[1]), jnp.float32) for name in sorted(gates)}
    traced, returned = jax.make_jaxpr(function, return_shape=True)(arguments)
    flattener = _Flattener(shape[1])
    given = [tuple(next(flattener.numbers) for _ in range(gates[name])) for name in arguments]

    def by_name(names: Sequence[str], values: Sequence[Value]) -> dict[TileName, int]:
        return {TileName(name, k): x for name, value in zip(names, values, strict=True) for k, x in enumerate(value)}

    outputs = by_name(sorted(returned), flattener.call(traced, given))
    # An exchange stays even if its results are unused: the weights' gradient is made from its operands.
    exchanged = [instruction.results[0] for instruction in flattener.instructions if instruction.is_exchange]
    instructions = ancestors(flattener.instructions, [*outputs.values(), *exchanged])
    for instruction in instructions:
        if instruction.name == "unsupported":
            raise Unsupported(instruction.detail)
    return FlatTrace(by_name(list(arguments), given), instructions, outputs)
