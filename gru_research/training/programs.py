"""Compiled programs, which the runs in one process share wherever they compute the same thing."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from gru_research.core.runtime import UNTUNED
from gru_research.recurrence.backends import Choice


def shape_of(tree: Any) -> Hashable:
    """Trees with equal shapes can be given to one program."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((np.shape(x), x.dtype) for x in leaves)


@dataclasses.dataclass
class Programs:
    """What has been compiled for one task and model. It holds no reference to the task, and so none to its data.

    Attributes:
        compiled: The programs, each by what it does and what it takes.
        backends: What runs the recurrence in the training steps, and why.
        peak_bytes: The most that one of those needs on a device, by the compiler's account.
    """

    compiled: dict[Hashable, Any] = dataclasses.field(default_factory=dict)
    backends: list[Choice] = dataclasses.field(default_factory=list)
    peak_bytes: int = 0

    def call(self, name: Hashable, function: Callable[..., Any], *arguments: Any, out_shardings: Any) -> Any:
        """`function(*arguments)`, compiled unless a function of that `name` has been for such arguments."""
        key = name, shape_of(arguments)
        if key not in self.compiled:
            self.compiled[key] = jax.jit(function, out_shardings=out_shardings).lower(*arguments).compile(UNTUNED)
        return self.compiled[key](*arguments)


@functools.lru_cache(maxsize=8)
def shared_programs(key: Hashable) -> Programs:
    """The programs of all runs that have this `key`."""
    return Programs()
