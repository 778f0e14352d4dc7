"""Holds every function of the package to its jaxtyping shapes, in all tests that run in pytest's own process.

jaxtyping's import hook would check all other annotations too, ahead of `@checked`, whose messages are what users see.
"""

import functools
import importlib
import inspect
import sys
import typing
from pathlib import Path

import jaxtyping


def _shape_in(annotation):
    """The jaxtyping type in `X` or `X | None`, for arrays of any library."""
    options = typing.get_args(annotation)
    for option in options if type(None) in options else [annotation]:
        if inspect.isclass(option) and issubclass(option, jaxtyping.AbstractArray):
            return option.dtype[typing.Any, option.dim_str]
    return None


def with_shapes_checked(function):
    """`function` itself, if it states no shape."""
    shapes = {name: shape for name, x in function.__annotations__.items() if (shape := _shape_in(x))}
    if not shapes:
        return function
    signature = inspect.signature(function)

    def check(name, value):
        if name in shapes and value is not None and not isinstance(value, shapes[name]):
            raise AssertionError(f"{function.__qualname__}: {name} is {value!r}, and not {shapes[name].__name__}")

    @functools.wraps(function)
    def call(*args, **kwargs):
        # Within one call, an axis has one size.
        with jaxtyping.jaxtyped("context"):
            for name, value in signature.bind(*args, **kwargs).arguments.items():
                check(name, value)
            check("return", result := function(*args, **kwargs))
        return result

    return call


def enforce():
    """Replaces each function that states a shape, in its own module or class and wherever it has been imported."""
    root = Path(importlib.import_module("gru_research").__file__).parent
    for path in root.rglob("*.py"):
        if "from jaxtyping import" in path.read_text(encoding="utf-8"):
            importlib.import_module(".".join(path.relative_to(root.parent).with_suffix("").parts))
    modules = [module for name, module in sys.modules.items() if name.startswith("gru_research.")]
    classes = [x for module in modules for x in vars(module).values() if inspect.isclass(x)]
    checked = functools.cache(with_shapes_checked)
    for owner in {*modules, *(x for x in classes if x.__module__.startswith("gru_research."))}:
        for name, x in list(vars(owner).items()):
            # The fields of a tuple or a dataclass also hold specs and markers, as any pytree's do.
            is_ours = inspect.isfunction(x) and x.__code__.co_filename.startswith(str(root))
            if is_ours and checked(x) is not x:
                setattr(owner, name, checked(x))
