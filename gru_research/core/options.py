"""Options: each keyword-only argument with a default, of a cell, block, task, optimiser or schedule."""

import functools
import inspect
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal

from gru_research.core.errors import UserError, unknown
from gru_research.core.settings import convert

# Options that were set, as hashable pairs.
Chosen = tuple[tuple[str, Any], ...]

_PLAIN = (bool, int, float, str)


@functools.lru_cache(maxsize=256)
def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def defaults(function: Callable[..., Any]) -> dict[str, Any]:
    """The options of `function`, with their defaults."""
    parameters = _parameters(function).values()
    return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY and p.default is not p.empty}


def asks_for(function: Callable[..., Any]) -> list[str]:
    """The other arguments of `function`, which its caller supplies by name."""
    parameters, options = _parameters(function).values(), defaults(function)
    return [p.name for p in parameters if p.name not in options and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def call(function: Callable[..., Any], supplied: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
    """Calls `function` with those of `supplied` that it asks for, and those of `options` that it has."""
    arguments = {name: supplied[name] for name in asks_for(function)}
    return function(**arguments, **{name: options[name] for name in defaults(function) if name in options})


def check_arguments(function: Callable[..., Any], kind: str, supplied: tuple[str, ...]) -> None:
    """Refuses a function with an argument that is neither an option nor one of `supplied`."""
    for name in asks_for(function):
        if name not in supplied:
            raise UserError(
                f"The {kind} {function.__qualname__} takes {name!r}, and is given only {', '.join(supplied)}. "
                f"To make it an option, put it after a * and give it a default: (..., *, {name}=VALUE)."
            )


def typed(function: Callable[..., Any], name: str, value: Any, key: str) -> Any:
    """`value` as the type of the option `name`: that of its annotation, or else that of its default."""
    parameter = _parameters(function)[name]
    if parameter.default is None and value in (None, "None", "none"):
        return None
    kind = type(parameter.default)
    if parameter.annotation is not parameter.empty:
        kind = _without_none(typing.get_type_hints(function)[name])
    if kind not in _PLAIN and typing.get_origin(kind) is not Literal:
        raise UserError(f"{key} cannot be set: an option is a bool, int, float, str or Literal. Annotate it as one.")
    return convert(value, kind, key)


def with_values(function: Callable[..., Any], chosen: Chosen, values: Mapping[str, Any]) -> Chosen:
    """`chosen` with more `values`. Options at their default are left out, so that equal choices compare equal."""
    known, merged = defaults(function), dict(chosen)
    for name, value in values.items():
        if name not in known:
            raise unknown(f"option of {function.__name__}:", name, known)
        merged[name] = typed(function, name, value, f"The option {name}")
    return tuple(sorted((name, value) for name, value in merged.items() if value != known[name]))


def _without_none(kind: Any) -> Any:
    if typing.get_origin(kind) not in (typing.Union, types.UnionType):
        return kind
    others = [each for each in typing.get_args(kind) if each is not type(None)]
    return others[0] if len(others) == 1 else kind
