"""`@checked` holds a public function's arguments to its annotations, as the command line holds flags to their types.

An argument arrives in the form that its annotation promises: a NumPy integer or 5.0 as an `int`, a generator as a
list, a `Sentence` as a file's line would be read. Arrays are left to the function, which knows their shapes.
"""

import collections.abc as abc
import functools
import inspect
import math
import numbers
import os
import reprlib
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

from gru_research.core.errors import UserError, unknown
from gru_research.core.text import clean

# (value, the name by which messages call it) -> the value to use. `Annotated[kind, refinement]` applies one.
Refinement = Callable[[Any, str], Any]

_ARRAY_LIBRARIES = ("jax", "jaxlib", "jaxtyping", "numpy")


def at_least(least: float) -> Refinement:
    """A lower bound, for `Annotated`."""

    def bounded(value: float, name: str) -> float:
        if value < least:
            raise UserError(f"{name} must be at least {least}, not {value}.")
        return value

    return bounded


def _as_read(sentence: str, name: str) -> str:
    try:
        sentence.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{name} holds bytes that were not decoded. Read its file in the right encoding.") from error
    cleaned = clean(sentence)
    # Keeping the caller's string spares a large corpus a second copy.
    return sentence if cleaned == sentence else cleaned


Count = Annotated[int, at_least(0)]
Size = Annotated[int, at_least(1)]
Sentence = Annotated[str, _as_read]


def checked[Function: Callable[..., Any]](function: Function) -> Function:
    """Makes `function` raise a `UserError` that names any argument which does not fit its annotation.

    >>> @checked
    ... def repeat(words: list[str], times: Count) -> list[str]:
    ...     return words * times
    >>> repeat(iter("ab"), 2.0)
    ['a', 'b', 'a', 'b']
    """
    signature = inspect.signature(function)
    parameters = signature.parameters
    takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    # Annotations are read at the first call, when the classes that they name all exist.
    @functools.cache
    def rules() -> dict[str, _Rule]:
        hints = typing.get_type_hints(function, include_extras=True)
        return {name: _rule(hints.get(name, Any)) for name in parameters}

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        for name in kwargs:
            if name not in parameters and not takes_any_keyword:
                raise unknown(f"argument of {function.__qualname__}:", name, parameters.keys() - {"self"})
        try:
            given = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise UserError(f"{function.__qualname__}: {error}.") from None
        for name, value in given.arguments.items():
            rule, kind = rules()[name], parameters[name].kind
            if kind is inspect.Parameter.VAR_POSITIONAL:
                given.arguments[name] = [rule.apply(item, f"{name}[{k}]") for k, item in enumerate(value)]
            elif kind is inspect.Parameter.VAR_KEYWORD:
                given.arguments[name] = {key: rule.apply(item, key) for key, item in value.items()}
            else:
                given.arguments[name] = rule.apply(value, name)
        return function(*given.args, **given.kwargs)

    return typing.cast(Function, call)


def conform(value: Any, annotation: Any, name: str) -> Any:
    """What `@checked` does to one argument."""
    return _rule(annotation).apply(value, name)


def describe(value: Any) -> str:
    """A value as a message shows it: on one short line, however large it is."""
    if getattr(value, "ndim", 0):
        return f"an array of shape {tuple(value.shape)}"
    if value is None or isinstance(value, str | bytes | numbers.Number | list | tuple | dict | set):
        return " ".join(reprlib.repr(value).split())
    return f"a value of type {type(value).__name__}"


class _Rule(NamedTuple):
    """What one annotation asks for.

    Attributes:
        noun: How a message says it.
        fits: Whether a value is of the right kind, whatever it holds.
        refine: Checks what a value that fits holds, and converts it.
    """

    noun: str
    fits: Callable[[Any], bool]
    refine: Refinement = lambda value, name: value

    def apply(self, value: Any, name: str) -> Any:
        if not self.fits(value):
            wants_list = isinstance(value, str) and self.fits([value])
            hint = " Put a single one in brackets." if wants_list else ""
            raise UserError(f"{name} must be {self.noun}, not {describe(value)}.{hint}")
        return self.refine(value, name)


def _scalar(value: Any) -> Any:
    """The Python number in a NumPy or JAX scalar. Anything else stays as it is."""
    try:
        return value.item() if getattr(value, "shape", None) == () else value
    except (TypeError, AttributeError):  # A traced value or a random key holds none.
        return value


def _is_number(value: Any) -> bool:
    value = _scalar(value)
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < math.inf


def _is_whole(value: Any) -> bool:
    return _is_number(value) and _scalar(value) % 1 == 0


def _is_flag(value: Any) -> bool:
    return isinstance(_scalar(value), int) and value in (0, 1)


def _has_items(value: Any) -> bool:
    # Python would iterate over a string's letters and a dict's keys, which is never what was meant.
    is_something_else = isinstance(value, str | bytes | bytearray | abc.Mapping) or getattr(value, "ndim", 1) == 0
    return isinstance(value, abc.Iterable) and not is_something_else


_ANYTHING = _Rule("anything", lambda value: True)
_PLAIN = {
    type(None): _Rule("None", lambda value: value is None),
    bool: _Rule("True or False", _is_flag, lambda value, name: bool(value)),
    int: _Rule("a whole number", _is_whole, lambda value, name: int(value)),
    float: _Rule("a finite number", _is_number, lambda value, name: _scalar(value)),
    str: _Rule("a string", lambda value: isinstance(value, str)),
    os.PathLike: _Rule("a path", lambda value: isinstance(value, os.PathLike)),
    abc.Callable: _Rule("a function", callable),
}


def _rule(annotation: Any) -> _Rule:
    kind, parts = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if kind is Annotated:
        return functools.reduce(_refined, parts[1:], _rule(parts[0]))
    if kind in (typing.Union, types.UnionType):
        return _either([_rule(part) for part in parts])
    if kind is Literal:
        return _choice(parts)
    if kind in _PLAIN:
        return _PLAIN[kind]
    if kind in (dict, abc.Mapping):
        return _mapping(*map(_rule, parts or (Any, Any)))
    if kind is tuple and parts and parts[-1] is not ...:
        return _fixed_tuple([_rule(part) for part in parts])
    if kind in (list, tuple, abc.Sequence, abc.Collection, abc.Iterable):
        return _items(kind, _rule(parts[0] if parts else Any))
    if kind is Any or not isinstance(kind, type) or kind.__module__.partition(".")[0] in _ARRAY_LIBRARIES:
        return _ANYTHING
    if typing.Protocol in kind.__bases__:  # `isinstance` cannot test one.
        return _ANYTHING
    return _Rule(f"a {kind.__name__} object", lambda value: isinstance(value, kind))


def _refined(rule: _Rule, refinement: Refinement) -> _Rule:
    return rule._replace(refine=lambda value, name: refinement(rule.refine(value, name), name))


def _either(options: list[_Rule]) -> _Rule:
    if _ANYTHING in options:
        return _ANYTHING

    def refine(value: Any, name: str) -> Any:
        return next(option for option in options if option.fits(value)).refine(value, name)

    noun = " or ".join(dict.fromkeys(option.noun for option in options))
    return _Rule(noun, lambda value: any(option.fits(value) for option in options), refine)


def _choice(choices: tuple[Any, ...]) -> _Rule:
    def refine(value: Any, name: str) -> Any:
        if value not in choices:
            raise unknown(f"value for {name}:", value, map(str, choices))
        return value

    kinds = tuple(map(type, choices))
    return _Rule(f"one of {', '.join(map(repr, choices))}", lambda value: isinstance(value, kinds), refine)


def _mapping(keys: _Rule, values: _Rule) -> _Rule:
    def refine(given: abc.Mapping, name: str) -> dict:
        return {keys.apply(key, f"A key of {name}"): values.apply(x, f"{name}[{key!r}]") for key, x in given.items()}

    return _Rule("a dict", lambda value: isinstance(value, abc.Mapping), refine)


def _items(kind: type, item: _Rule) -> _Rule:
    def refine(given: abc.Iterable, name: str) -> list | tuple:
        if isinstance(given, set | frozenset) and kind not in (abc.Collection, abc.Iterable):
            raise UserError(f"{name} must be a list, not a set, which has no order.")
        items = [item.apply(x, f"{name}[{k}]") for k, x in enumerate(given)]
        return tuple(items) if kind is tuple or (isinstance(given, tuple) and kind is not list) else items

    return _Rule("a list", _has_items, refine)


def _fixed_tuple(items: list[_Rule]) -> _Rule:
    def refine(given: abc.Iterable, name: str) -> tuple:
        given = tuple(given)
        if len(given) != len(items):
            raise UserError(f"{name} must have {len(items)} items, not {len(given)}.")
        return tuple(item.apply(x, f"{name}[{k}]") for k, (item, x) in enumerate(zip(items, given, strict=True)))

    return _Rule(f"a tuple of {len(items)} items", _has_items, refine)
