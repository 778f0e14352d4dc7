"""Cells, blocks, tasks, optimisers and schedules by name. A user's definition hides a built-in one."""

import functools
import importlib
import pkgutil
from typing import Any

from gru_research.core.errors import UserError, unknown

# Every definition so far, of any kind, with its name.
DEFINITIONS: list[tuple[str, Any]] = []


class Registry[T](dict[str, T]):
    """The definitions of one `kind`. The built-in ones are in `modules` or packages, which load on first use."""

    def __init__(self, kind: str, *modules: str) -> None:
        self.kind, self._modules = kind, modules
        self._added: list[tuple[str, T]] = []

    def add(self, name: str, definition: T) -> T:
        """Registers `definition`, and returns it."""
        self[name] = definition
        self._added.append((name, definition))
        DEFINITIONS.append((name, definition))
        return definition

    @functools.cached_property
    def built_in(self) -> dict[str, T]:
        """The definitions that come with the package, hidden or not."""
        earlier = dict(self)
        modules = [importlib.import_module(f"gru_research.{name}") for name in self._modules]
        for package in [module for module in modules if hasattr(module, "__path__")]:
            inside = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
            modules += [importlib.import_module(each.name) for each in inside]
        self.update(earlier)
        ours = {id(value) for module in modules for value in vars(module).values()}
        return {name: definition for name, definition in self._added if id(definition) in ours}

    def find(self, name: str) -> T:
        """The definition of that name."""
        known = self.built_in | self
        if name not in known:
            raise UserError(f"{unknown(self.kind, name, known)} For one of your own, pass --cells=FILE.py.")
        return known[name]

    def is_built_in(self, definition: T) -> bool:
        """Whether `definition` comes with the package."""
        return any(definition is ours for ours in self.built_in.values())


def name_of(definition: Any) -> str | None:
    """The name under which `definition` was last registered, if it was."""
    return next((name for name, each in reversed(DEFINITIONS) if each is definition), None)
