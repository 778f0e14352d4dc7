"""Runs a traced function one equation at a time, so that a rule can change what each does."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

CONTAINERS = ("jit", "remat2", "scan", "cond")

# Given an equation and its operands, returns its results.
EquationRule = Callable[[JaxprEqn, list[Array]], Sequence[Array]]


def apply(equation: JaxprEqn, operands: Sequence[Array]) -> Sequence[Array]:
    """The rule that changes nothing."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def read(variables: Iterable[Any], known: dict[Any, Array]) -> list[Array]:
    """The values of variables and literals."""
    return [variable.val if isinstance(variable, Literal) else known[variable] for variable in variables]


def run(equations: Iterable[JaxprEqn], known: dict[Any, Array], rule: EquationRule = apply) -> None:
    """Adds the results of `equations` to what is `known`."""
    for equation in equations:
        known.update(zip(equation.outvars, rule(equation, read(equation.invars, known)), strict=True))


def evaluate(closed: Any, arguments: Sequence[Array], rule: EquationRule) -> list[Array]:
    """The results of a jaxpr."""
    jaxpr = getattr(closed, "jaxpr", closed)
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*getattr(closed, "consts", ()), *arguments), strict=True))
    run(jaxpr.eqns, known, rule)
    return read(jaxpr.outvars, known)


def inside(equation: JaxprEqn) -> Iterator[JaxprEqn]:
    """The equations inside this one, at any depth."""
    for jaxpr in jaxprs_in_params(equation.params):
        for each in jaxpr.eqns:
            yield each
            yield from inside(each)


def holds(equation: JaxprEqn, wanted: Callable[[JaxprEqn], bool]) -> bool:
    """Whether there is such an equation `inside` this one."""
    return any(map(wanted, inside(equation)))


def open_up(equation: JaxprEqn, operands: list[Array], rule: EquationRule) -> Sequence[Array]:
    """Runs what is inside one of the `CONTAINERS` by `rule`: a scan step by step, and every branch of a cond."""
    if equation.primitive.name == "scan":
        return _unrolled_scan(equation, operands, rule)
    if equation.primitive.name == "cond":
        branches = (evaluate(branch, operands[1:], rule) for branch in equation.params["branches"])
        return [lax.select_n(operands[0], *cases) for cases in zip(*branches, strict=True)]
    return evaluate(equation.params["jaxpr"], operands, rule)


def _unrolled_scan(equation: JaxprEqn, operands: list[Array], rule: EquationRule) -> list[Array]:
    body, length, reverse = (equation.params[name] for name in ("jaxpr", "length", "reverse"))

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        # Releases of JAX differ in how they store these counts, and agree in the shapes.
        return sum(variable.aval.ndim == aval.ndim for variable, aval in zip(outer, inner, strict=True))

    whole, carried = unstacked(equation.invars, body.in_avals), unstacked(equation.outvars, body.out_avals)
    constants, carry, stacked = operands[: whole - carried], operands[whole - carried : whole], operands[whole:]
    outputs = {}
    for k in sorted(range(length), reverse=reverse):
        results = evaluate(body, [*constants, *carry, *(x[k] for x in stacked)], rule)
        carry, outputs[k] = results[:carried], results[carried:]
    return [*carry, *map(jnp.stack, zip(*(outputs[k] for k in range(length)), strict=True))]


def _opening(rule: EquationRule) -> EquationRule:
    def opening(equation: JaxprEqn, operands: list[Array]) -> Sequence[Array]:
        is_container = equation.primitive.name in CONTAINERS
        return open_up(equation, operands, opening) if is_container else rule(equation, operands)

    return opening


def _has_control_flow(equation: JaxprEqn) -> bool:
    return any(each.primitive.name in ("scan", "cond") for each in (equation, *inside(equation)))


def rewritten(function: Callable[..., Sequence[Array]], rule: EquationRule) -> Callable[..., list[Array]]:
    """`function`, with each primitive applied by `rule`, inside its `CONTAINERS` too."""

    def applied(*arguments: Any) -> list[Array]:
        closed, leaves = jax.make_jaxpr(function)(*arguments), jax.tree.leaves(arguments)
        if any(map(_has_control_flow, closed.jaxpr.eqns)):
            # Traced again, so that the rule also sees the slicing and selecting that opening them adds.
            nested = closed
            closed = jax.make_jaxpr(lambda *leaves: evaluate(nested, leaves, _opening(apply)))(*leaves)
        return evaluate(closed, leaves, _opening(rule))

    return applied
