"""The layers to tune: those of a config, or cells at the standard sizes. They hold shapes, and no values."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gru_research.cells.catalogue import find_cell, load_cells
from gru_research.cells.definition import Cell
from gru_research.core.registry import DEFINITIONS
from gru_research.recurrence import backends
from gru_research.recurrence.identity import pinned
from gru_research.recurrence.kernels.table import SHORTEST_TUNED
from gru_research.recurrence.step import Loop, Step
from gru_research.training.config import TASKS
from gru_research.training.feed import host_batch, training_batch
from gru_research.training.objective import (
    evaluation_dropout,
    fresh_carry,
    hyperparameters_of,
    objective,
    on_mesh,
    training_dropout,
)
from gru_research.training.presets import find_config
from gru_research.training.task import make_task
from gru_research.tuning.loops import make_decoder, make_loop

_SOURCE_LENGTH, _BATCHES_SEEN = 24, 24
# The local kernel is another program for each number of warpgroups, and the same for any number of rows.
_HEAD_WIDTHS = (32, 64, 96, 128)


class Request(NamedTuple):
    """What the user asked for. Each process makes the same layers from it.

    Attributes:
        file: A file of the user's definitions, or "".
        config: A preset or a file whose layers to tune. With "", the remaining fields say what to tune.
        overrides: Changes to that config.
        cells: By default those of `file`, or else `gru` and `lstm`, and then the `gru` decoders too.
        rows: Batch sizes times directions.
        widths: Hidden sizes.
    """

    file: str = ""
    config: str = ""
    overrides: tuple[tuple[str, str], ...] = ()
    cells: tuple[str, ...] = ()
    rows: tuple[int, ...] = (64, 128, 256)
    widths: tuple[int, ...] = (256, 512, 1024)


class LayerCase(NamedTuple):
    """The loops of one launch, and the kernels to try on them.

    A measurement also stands for smaller layers, with more than `above` rows and units. With None, it stands for
    fewer rows of the same padded width.
    """

    step: Step
    loops: list[Loop]
    reverse: tuple[bool, ...]
    kernels: tuple[str, ...] = tuple(backends.KERNELS)
    above: tuple[int, int] | None = None

    @property
    def steps(self) -> int:
        return self.loops[0].projected.shape[0]

    def with_steps(self, steps: int) -> "LayerCase":
        """The same at another length."""

        def resized(x: Any) -> Any:
            return jax.ShapeDtypeStruct((steps, *x.shape[1:]), x.dtype)

        def control(x: Any) -> Any:
            return x if x.shape[0] == 1 else resized(x)

        loops = [
            x._replace(projected=resized(x.projected), controls=jax.tree.map(control, x.controls)) for x in self.loops
        ]
        return self._replace(loops=loops)


def _shapes(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def layers_of(request: Request) -> list[Callable[[], LayerCase]]:
    """A function that makes each layer, since a worker needs only one. This runs the user's files."""
    before = len(DEFINITIONS)
    if request.file:
        load_cells(request.file)
    if request.config:
        return [functools.partial(lambda layer: layer, layer) for layer in _of_config(request)]
    own = [definition for _, definition in DEFINITIONS[before:] if isinstance(definition, Cell)]
    chosen = [find_cell(name) for name in request.cells] or own
    makers: list[Callable[[], LayerCase]] = []
    for cell in chosen or [find_cell("gru"), find_cell("lstm")]:
        sizes = itertools.product(request.rows, request.widths)
        makers += [functools.partial(_fused_layer, request, cell, "", rows, width) for rows, width in sizes]
        makers += [functools.partial(_local_layer, cell, max(request.rows), width) for width in _local_widths(cell)]
    # The weights of a wider decoder fit on no GPU.
    decoders = itertools.product(("inside", "conditional"), request.rows, [x for x in request.widths if x <= 512])
    return makers + [
        functools.partial(_fused_layer, request, find_cell("gru"), *each) for each in decoders if not chosen
    ]


def _cell_layer(cell: Cell, rows: int, width: int) -> LayerCase:
    # Two directions where there are rows for them, since that is where the scan does best.
    reverse = (False, True) if rows % 128 == 0 else (False,)
    cell = pinned(cell.sized(width, width))
    loop = _shapes(make_loop(cell, 2, rows // len(reverse), width, ["mask"]))
    return LayerCase(cell, [loop] * len(reverse), reverse).with_steps(SHORTEST_TUNED)


def _local_widths(cell: Cell) -> list[int]:
    layout = cell.layout
    shapes = [layout.weights["recurrent", name].shape for name in layout.recurrent]
    heads = math.gcd(*(shape[0] if len(shape) == 3 else 1 for shape in shapes)) or 1
    return [heads * width for width in _HEAD_WIDTHS]


def _local_layer(cell: Cell, rows: int, width: int) -> LayerCase:
    return _cell_layer(cell, rows, width)._replace(kernels=("local",))


def _fused_layer(request: Request, cell: Cell, attention: Any, rows: int, width: int) -> LayerCase:
    """A layer, or a decoder with `attention` in that place. It stands for sizes down to the next measured one."""
    if attention:
        step, loop = make_decoder(cell, attention, "additive", 2, rows, width, _SOURCE_LENGTH, dropout=0)
        layer = LayerCase(step, [_shapes(loop)], (False,)).with_steps(SHORTEST_TUNED)
    else:
        layer = _cell_layer(cell, rows, width)
    return layer._replace(
        kernels=("fused",), above=(_next_below(rows, request.rows), _next_below(width, request.widths))
    )


def _next_below(size: int, sizes: Sequence[int]) -> int:
    return max((other for other in sizes if other < size), default=0)


def _of_config(request: Request) -> list[LayerCase]:
    """Every loop that the loss runs, on one device, in training and in validation."""
    config = find_config(request.config).override(dict(request.overrides)).check()
    task = make_task(TASKS.find(config.data.task), config, find_cell(config.model.cell), config.mesh.build())
    kind, values = config.model.dropout.kind, hyperparameters_of(config)
    # As in a step of training, what is zero is left out of the program.
    off = {key: 0.0 for key, value in values.items() if key != "seed" and not value}

    def loss(training: bool, share: Any, arrays: Any, batch: Any, carry: Any, values: Any) -> Any:
        values = {**values, **off} if training else values
        dropout = (
            training_dropout(kind, values, np.int32(0), share.first_row)
            if training
            else evaluation_dropout(kind, values["model.dropout.horizontal"])
        )
        return objective(task, task.model_def.bind(arrays), batch, carry, dropout, values)[1], None

    def on_batch(training: bool, arrays: Any, batch: Any, values: Any) -> Any:
        return on_mesh(task, functools.partial(loss, training))(arrays, batch, fresh_carry(task, arrays), values)

    steps = config.train.in_steps(task.steps_per_epoch()).steps
    known = [host_batch(task, batch) for batch in task.batch_of_each_shape(range(steps))]
    train = known + [training_batch(task, number) for number in range(min(steps, _BATCHES_SEEN))]
    valid = [host_batch(task, batch) for batch in task.batches("valid") or ()]
    with backends.by_definition(), backends.record_loops() as found:
        for training, batches in ((True, train), (False, valid)):
            trace = jax.jit(functools.partial(on_batch, training))
            for batch in batches:
                trace.eval_shape(task.model_def.shapes, batch, values)
    return [LayerCase(step, _shapes(list(loops)), tuple(map(bool, reverse))) for step, loops, reverse in found]
