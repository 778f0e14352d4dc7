"""Runs a traced function one equation at a time, so that a rule can change what each does."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import JaxprEqn, Literal

# Given an equation and its operands, returns its results.
Rule = Callable[[JaxprEqn, list[Array]], Sequence[Array]]


def apply(equation: JaxprEqn, operands: Sequence[Array]) -> Sequence[Array]:
    """The rule that changes nothing."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def read(variables: Iterable[Any], known: dict[Any, Array]) -> list[Array]:
    """The values of variables and literals."""
    return [variable.val if isinstance(variable, Literal) else known[variable] for variable in variables]


def run(equations: Iterable[JaxprEqn], known: dict[Any, Array], rule: Rule = apply) -> None:
    """Adds the results of `equations` to what is `known`."""
    for equation in equations:
        known.update(zip(equation.outvars, rule(equation, read(equation.invars, known)), strict=True))


def evaluate(closed: Any, arguments: Sequence[Array], rule: Rule) -> list[Array]:
    """The results of a jaxpr."""
    jaxpr = getattr(closed, "jaxpr", closed)
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*getattr(closed, "consts", ()), *arguments), strict=True))
    run(jaxpr.eqns, known, rule)
    return read(jaxpr.outvars, known)


def rewritten(function: Callable[..., Sequence[Array]], rule: Rule) -> Callable[..., list[Array]]:
    """`function`, with each primitive applied by `rule`, inside jitted helpers too."""

    def inlining(equation: JaxprEqn, operands: list[Array]) -> Sequence[Array]:
        if equation.primitive.name == "jit":
            return evaluate(equation.params["jaxpr"], operands, inlining)
        return rule(equation, operands)

    return lambda *arguments: evaluate(jax.make_jaxpr(function)(*arguments), jax.tree.leaves(arguments), inlining)
