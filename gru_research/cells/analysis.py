"""Reads a traced step: which values matter, which are only added to each other, and which states are affine."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jax.extend.core import Jaxpr, Literal

from gru_research.cells.layout import WeightKey

_LINEAR = ("add", "sub", "neg", "convert_element_type", "copy")


def _variables(atoms: Iterable[Any]) -> set[Any]:
    return {atom for atom in atoms if not isinstance(atom, Literal)}


def needed(step: Jaxpr, results: Sequence[Any]) -> set[Any]:
    """The variables from which `results` are computed."""
    found = _variables(results)
    for equation in reversed(step.eqns):
        if found.intersection(equation.outvars):
            found |= _variables(equation.invars)
    return found


def sums(step: Any, entries: Mapping[Any, WeightKey]) -> dict[str, str]:
    """`Layout.sums`, given the weight for which each argument stands."""
    live = needed(step, step.outvars)
    equations = [equation for equation in step.eqns if live.intersection(equation.outvars)]
    uses = collections.Counter(map(id, [*step.outvars, *(x for each in equations for x in each.invars)]))
    sources, found = {id(variable): entry for variable, entry in entries.items()}, {}
    for equation in equations:
        operands = dict(sources[x] for x in map(id, equation.invars) if x in sources and uses[x] == 1)
        alike = len({x.aval.shape for x in equation.invars}) == 1
        if equation.primitive.name == "dot_general" and "recurrent" in operands:
            sources[id(equation.outvars[0])] = ("product", operands["recurrent"])
        elif equation.primitive.name == "add" and alike and operands.keys() == {"input", "product"}:
            found[operands["product"]] = operands["input"]
    return found


def affine_groups(step: Any) -> tuple[tuple[int, ...], ...] | None:
    """`Layout.affine_groups`, for a step whose first arguments are the old states."""
    old = step.invars[: len(step.outvars)]
    sources = [needed(step, [new]) for new in step.outvars]
    # For each state, itself and those that it reads, directly or through others.
    reads = [{k} | {j for j, x in enumerate(old) if x in sources[k]} for k in range(len(old))]
    for _ in old:
        reads = [set.union(*(reads[j] for j in each)) for each in reads]

    # States that read each other read the same ones, and more than any earlier group does.
    in_order = sorted(range(len(old)), key=lambda k: len(reads[k]))
    groups = dict.fromkeys(tuple(j for j in range(len(old)) if reads[j] == reads[k]) for k in in_order)
    for group in groups:
        states, results = [old[k] for k in group], [step.outvars[k] for k in group]
        if len({x.aval.shape for x in states}) > 1 or not _is_affine(step, states, results):
            return None
    return tuple(groups)


def _is_affine(function: Jaxpr, states: Sequence[Any], results: Sequence[Any]) -> bool:
    """Whether `results` are affine in `states`, unit by unit."""
    live, from_states = needed(function, results), set(states)
    for equation in function.eqns:
        uses = [not isinstance(x, Literal) and x in from_states for x in equation.invars]
        if not any(uses) or not live.intersection(equation.outvars):
            continue
        if not _keeps_affine(equation, uses):
            return False
        from_states.update(equation.outvars)
    return True


def _keeps_affine(equation: Any, uses: list[bool]) -> bool:
    name, result = equation.primitive.name, equation.outvars[0].aval
    shapes = {x.aval.shape for x, used in zip(equation.invars, uses, strict=True) if used}
    if shapes != {result.shape} or result.dtype.kind != "f":
        return False
    if name == "jit":
        inner = equation.params["jaxpr"].jaxpr
        return _is_affine(inner, [x for x, used in zip(inner.invars, uses, strict=True) if used], inner.outvars)
    scaled = (name == "mul" and sum(uses) == 1) or (name == "div" and not uses[1])
    return scaled or name in _LINEAR or (name == "select_n" and not uses[0])
