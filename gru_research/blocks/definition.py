"""The `@block` decorator."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self, overload

from jax import Array

from gru_research.blocks.layer import Layer
from gru_research.core import options
from gru_research.core.arguments import checked
from gru_research.core.errors import UserError
from gru_research.core.registry import Registry

BLOCKS: Registry["Block"] = Registry("block", "blocks.catalogue")


@dataclasses.dataclass(frozen=True)
class Block:
    """What each layer of a stack does. Make one with `@block`."""

    name: str
    function: Callable[..., Array] = dataclasses.field(repr=False)
    stream: bool
    chosen: options.Chosen = ()

    def __call__(self, b: Layer, x: Array) -> Array:
        if self.stream and b.number == 0 and x.shape[-1] != b.width:
            x = b.dense("stream", x)
        y = self.function(b, x, **dict(self.chosen))
        if getattr(y, "ndim", None) != 3 or y.shape[:2] != x.shape[:2]:
            raise UserError("it must return one array of the shape [time, batch, features]")
        return b.norm("stream", y) if self.stream and b.number == b.layers - 1 else y

    @property
    def options(self) -> dict[str, Any]:
        """The value of each option."""
        return options.defaults(self.function) | dict(self.chosen)

    def with_options(self, **values: Any) -> Self:
        """Sets options: `gated.with_options(kernel=2)`."""
        return dataclasses.replace(self, chosen=options.with_values(self.function, self.chosen, values))


@overload
def block(function: Callable[..., Array], /) -> Block: ...
@overload
def block(*, stream: bool = ...) -> Callable[[Callable[..., Array]], Block]: ...
@checked
def block(function: Callable[..., Array] | None = None, /, *, stream: bool = True) -> Any:
    """Makes a block from a function `(b, x) -> y` on `[T, B, D]` arrays, and registers it under the function's name.

    Its keyword-only arguments with defaults are options, which `model.block_options` sets.

    >>> @block
    ... def wide(b, x, *, expansion=2):
    ...     return x + b.dense("out", b.cell(b.norm("in", x), width=expansion * b.width))

    Args:
        function: The block function, when the decorator is used without parentheses.
        stream: Whether the layers add to a residual stream. The stack then first maps its input to the layers' width,
            if that differs, and normalises its output.
    """

    def make(function: Callable[..., Array]) -> Block:
        made = Block(function.__name__, function, stream)
        object.__setattr__(made, "__doc__", function.__doc__)
        return BLOCKS.add(made.name, made)

    return make if function is None else make(function)


@checked
def find_block(block: Block | str) -> Block:
    """The block of that name. A user's block hides a built-in one."""
    return block if isinstance(block, Block) else BLOCKS.find(block)
