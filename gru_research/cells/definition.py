"""The `@cell` decorator, and the variants that can be derived from a cell."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, overload

import jax.numpy as jnp

from gru_research.cells.gates import Activation, Edits, Gates, Initializer
from gru_research.cells.layout import Layout
from gru_research.cells.state import State, States
from gru_research.cells.tracing import explaining, trace_cell
from gru_research.core import fingerprints, options
from gru_research.core.arguments import Count, Size, checked
from gru_research.core.errors import UserError, unknown
from gru_research.core.registry import Registry

_MODULES = ("classic", "ablations", "minimal", "searched", "stabilised", "long_memory", "lstms", "diagonal", "matrix")
CELLS: Registry["Cell"] = Registry("cell", *(f"cells.{name}" for name in _MODULES))

# The sizes at which a cell can be looked at before it is put in a layer.
_EXAMPLE_SIZES = (96, 96)


def _starting_point(**options: Any) -> Any:
    # Initial values do not change the computation, so cells that differ only in them share compiled code.
    return dataclasses.field(compare=False, repr=False, **options)


@dataclasses.dataclass(frozen=True)
class Cell:
    """A recurrent cell. Make one with `@cell`; its methods return changed copies.

    Attributes:
        state: The names of its states.
        declared: Their shapes and initial values, if those were given.
        sizes: The input size and the width of the layer that it is in.
        chosen: The options that were set, as hashable pairs.
        revision: What a user's function computed when the cell was `pinned`. Compiled programs are kept by it.
    """

    name: str
    function: Callable[..., Any] = dataclasses.field(repr=False)
    state: tuple[str, ...]
    declared: tuple[State, ...] = dataclasses.field(default=(), repr=False)
    sizes: tuple[int, int] = dataclasses.field(default=_EXAMPLE_SIZES, repr=False)
    chosen: options.Chosen = ()
    edits: Edits = dataclasses.field(default=Edits(), repr=False)
    revision: str = dataclasses.field(default="", repr=False)
    bias: Mapping[str, float] = _starting_point(default_factory=dict)
    chrono_signs: Mapping[str, float] = _starting_point(default_factory=dict)
    chrono_steps: int = _starting_point(default=0)
    recurrent_init: Mapping[str, Initializer] = _starting_point(default_factory=dict)
    input_init: Mapping[str, Initializer] = _starting_point(default_factory=dict)

    def __call__(self, g: Gates, state: States) -> States:
        """One bare step: the new states, of which the first is the output."""
        with fingerprints.revision(self.revision) if self.revision else contextlib.nullcontext():
            new = self.function(dataclasses.replace(g, edits=self.edits), *state, **dict(self.chosen))
        if new is None:
            raise UserError("it returns nothing")
        return tuple(map(jnp.asarray, new if isinstance(new, tuple | list) else (new,)))

    @functools.cached_property
    def layout(self) -> Layout:
        """The states, weights and taps that the function asks for at these `sizes`."""
        return _layout(self)

    @property
    def options(self) -> dict[str, Any]:
        """The value of each option."""
        return options.defaults(self.function) | dict(self.chosen)

    @checked
    def sized(self, input_size: Size, width: Size) -> Self:
        """The cell in a layer of these sizes. Whatever makes or runs a layer calls this."""
        return self if self.sizes == (input_size, width) else dataclasses.replace(self, sizes=(input_size, width))

    def with_options(self, **values: Any) -> Self:
        """Sets options: `slstm.with_options(heads=8)`."""
        return dataclasses.replace(self, chosen=options.with_values(self.function, self.chosen, values))

    @checked
    def named(self, name: str, doc: str = "") -> Self:
        """Registers this variant, so that `model.cell` can name it."""
        variant = dataclasses.replace(self, name=name, revision="")
        object.__setattr__(variant, "__doc__", doc or self.function.__doc__)
        CELLS.add(name, variant)
        return variant

    @checked
    def clamp(self, **values: float) -> Self:
        """Holds taps at constants: `gru.clamp(reset=1.0)` has no reset gate, nor weights for one."""
        return self._edited(clamps=tuple((dict(self.edits.clamps) | values).items()))

    @checked
    def cut(self, *taps: str) -> Self:
        """Stops the gradient at taps, and leaves their values alone."""
        return self._edited(cuts=self.edits.cuts + taps)

    @checked
    def activate(self, **activations: Activation) -> Self:
        """Replaces the activations of taps made by `g.gate`."""
        return self._edited(activations=tuple((dict(self.edits.activations) | activations).items()))

    @checked
    def initialised(
        self,
        *,
        bias: Mapping[str, float] | None = None,
        recurrent: Mapping[str, Initializer] | None = None,
        input: Mapping[str, Initializer] | None = None,
        chrono: Count = 0,
    ) -> Self:
        """Sets how projections start, by name.

        Args:
            bias: Initial biases.
            recurrent: Initialisers of recurrent matrices; the default is orthogonal.
            input: Initialisers of input matrices; the default is Glorot uniform.
            chrono: If not 0, the memory gates' biases spread time scales evenly up to this many steps
                (Tallec and Ollivier 2018).
        """
        return dataclasses.replace(
            self,
            bias={**self.bias, **(bias or {})},
            recurrent_init={**self.recurrent_init, **(recurrent or {})},
            input_init={**self.input_init, **(input or {})},
            chrono_steps=chrono or self.chrono_steps,
        )

    def _edited(self, **changes: Any) -> Self:
        return dataclasses.replace(self, edits=dataclasses.replace(self.edits, **changes))


def require(cell: Cell, kind: str, names: Iterable[str], known: Sequence[str]) -> None:
    """Refuses those of `names` that are not `known`."""
    for name in names:
        if name not in known:
            raise unknown(f"{kind} of cell {cell.name}:", name, known)


@functools.lru_cache(maxsize=1024)
def _layout(cell: Cell) -> Layout:
    input_size, width = cell.sizes
    named = cell.options | {"input_size": input_size}
    sizes = f"at width {width} with {input_size} inputs" + "".join(f", {k}={v}" for k, v in cell.options.items())
    with explaining(f"Cell {cell.name!r}", sizes, cell.function):
        declared = cell.declared or (State(),) * len(cell.state)
        resolved = [state.resolve(name, width, named) for name, state in zip(cell.state, declared, strict=True)]
        shapes, starts = zip(*resolved, strict=True)
        layout = trace_cell(cell, input_size, width, shapes, starts)
    require(cell, "tap", (*dict(cell.edits.clamps), *cell.edits.cuts), layout.taps + layout.nested_taps)
    require(cell, "gate", dict(cell.edits.activations), layout.gates)
    return layout


@overload
def cell(function: Callable[..., Any], /) -> Cell: ...
@overload
def cell(
    *,
    state: str | Sequence[str] | Mapping[str, State] = ...,
    bias: Mapping[str, float] | None = ...,
    chrono: Mapping[str, float] | None = ...,
) -> Callable[[Callable[..., Any]], Cell]: ...
@checked
def cell(
    function: Callable[..., Any] | None = None,
    /,
    *,
    state: str | Sequence[str] | Mapping[str, State] = ("h",),
    bias: Mapping[str, float] | None = None,
    chrono: Mapping[str, float] | None = None,
) -> Any:
    """Makes a cell from a function `(g, *states) -> new states`, and registers it under the function's name.

    Its keyword-only arguments with defaults are options, which `model.cell_options` sets.

    >>> @cell(state=("h",), bias={"z": 1.0})
    ... def leaky(g, h):
    ...     xz, xn = g.input("z", "n")
    ...     hz, hn = g.recur(h, "z", "n")
    ...     z = g.gate("update", xz + hz, sigmoid)
    ...     return z * h + (1 - z) * tanh(xn + hn)

    Args:
        function: The cell function, when the decorator is used without parentheses.
        state: Names of the states, or a `State` for each name. The first is the output.
        bias: Initial bias of input projections; the others start at 0.
        chrono: The sign with which chrono initialisation sets each bias; by default +1 for those in `bias`.
    """

    def make(function: Callable[..., Any]) -> Cell:
        names = (state,) if isinstance(state, str) else tuple(state)
        if not names:
            raise UserError(f"The cell {function.__name__} needs at least one state, which is its output.")
        declared = tuple(state.values()) if isinstance(state, Mapping) else ()
        signs = dict.fromkeys(bias or {}, 1.0) if chrono is None else dict(chrono)
        made = Cell("", function, names, declared, bias=dict(bias or {}), chrono_signs=signs)
        return made.named(function.__name__)

    return make if function is None else make(function)
