"""Chooses a backend and runs it. One asked for by name runs or raises; `auto` records its choice and why."""

import contextlib
import contextvars
import functools
import logging
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from gru_research.cells.definition import Cell
from gru_research.core.errors import UserError, unknown
from gru_research.core.numerics import platform
from gru_research.recurrence import associative, chunks, inference, reference, scan
from gru_research.recurrence.fused import backend as fused
from gru_research.recurrence.kernels.requirements import Obstacle, on_gpu
from gru_research.recurrence.local import backend as local
from gru_research.recurrence.no_gradient import refusing_gradient
from gru_research.recurrence.preparation import RawInputs
from gru_research.recurrence.step import Loop, Step, Unrolled

Backend = Literal["auto", "reference", "scan", "associative", "fused", "local"]
NAMED: tuple[Backend, ...] = typing.get_args(Backend)[1:]
# The backends that are GPU kernels, each a module with the same functions.
KERNELS: dict[str, typing.Any] = {"fused": fused, "local": local}

_log = logging.getLogger(__name__)
_remedies_given: set[str] = set()

_ONE_DIRECTION: dict[str, Callable[..., Unrolled]] = {
    "reference": reference.run,
    "scan": scan.run,
    "associative": associative.run,
}


class Choice(NamedTuple):
    """The backend that ran, and why."""

    backend: str
    reason: str


_recorders: contextvars.ContextVar[tuple[list[Choice], ...]] = contextvars.ContextVar("recorders", default=())
_loop_recorder: contextvars.ContextVar[list[typing.Any] | None] = contextvars.ContextVar("loops", default=None)
# JAX's caches heed this, so a jitted function that was traced under it is traced again without.
_by_definition = jax.make_user_context(False)


@contextlib.contextmanager
def record_backends() -> Iterator[list[Choice]]:
    """Collects the distinct choices made inside the block. They are made while tracing, not on each call."""
    choices: list[Choice] = []
    token = _recorders.set((*_recorders.get(), choices))
    try:
        yield choices
    finally:
        _recorders.reset(token)


@contextlib.contextmanager
def record_loops() -> Iterator[list[tuple[Step, Sequence[Loop], Sequence[bool]]]]:
    """Collects the step, loops and directions of each call of `run` that is traced inside the block."""
    calls: list[typing.Any] = []
    token = _loop_recorder.set(calls)
    try:
        yield calls
    finally:
        _loop_recorder.reset(token)


@contextlib.contextmanager
def by_definition() -> Iterator[None]:
    """Inside, every loop takes the reference backend. It is the quickest to trace, and the same on every device."""
    with _by_definition(True):
        yield


def _record(choice: Choice) -> Choice:
    """Tells `record_backends` of a choice."""
    for choices in _recorders.get():
        if choice not in choices:
            choices.append(choice)
    return choice


def obstacle(backend: str, step: Step, loops: Sequence[Loop]) -> str | None:
    """Why `backend` cannot run these loops here, or None."""
    if backend in KERNELS:
        return KERNELS[backend].obstacle(step, loops) or _found_wrong(backend, step, loops)
    return associative.obstacle(step) if backend == "associative" else None


def _found_wrong(backend: str, step: Step, loops: Sequence[Loop]) -> str | None:
    entry = KERNELS[backend].tuned(step, loops)
    if entry and entry.evidence.get("wrong"):
        return f"when `tune` tried it at this size, {entry.fault}; `gru-research tune --again` tries once more"
    return None


def untried(backend: str) -> str | None:
    """Why nothing but a user's own choice should run `backend` on this device, or None."""
    return local.untried() if backend == "local" else None


def without_kernels(step: Step, loop: Loop) -> str:
    """What `auto` takes where it has no kernel."""
    # A parallel scan holds every step's state several times over, which a matrix state cannot afford.
    has_matrix = any(x.ndim > 2 for x in jax.tree.leaves(loop.initial))
    return "scan" if associative.obstacle(step) or platform() == "cpu" or has_matrix else "associative"


def choose(backend: str, step: Step, loops: Sequence[Loop]) -> Choice:
    """Resolves `auto`, and raises if a named backend cannot run."""
    if backend != "auto":
        if backend not in NAMED:
            raise unknown("backend", backend, ("auto", *NAMED))
        if reason := obstacle(backend, step, loops):
            raise UserError(f"The {backend} backend cannot run: {reason}.")
        return Choice(backend, "asked for by name")
    obstacles = {name: kernel.obstacle(step, loops) for name, kernel in KERNELS.items()}
    tuned = {name: KERNELS[name].tuned(step, loops) for name, reason in obstacles.items() if not reason}
    if times := {name: entry.evidence["long_ms"] for name, entry in tuned.items() if entry and not entry.fault}:
        return Choice(min(times, key=times.__getitem__), "`tune` found it right and fastest on this device")
    if without_kernels(step, loops[0]) == "associative":
        return Choice("associative", f"the update of {step.name} is affine in its state")
    not_fused = obstacles["fused"] or fused.unproven(step, loops)
    if not not_fused:
        return Choice("fused", "the tuning table lists this size for a Hopper GPU")
    # Where the local kernel could run, tuning it is the remedy at hand.
    not_local: typing.Any = obstacles["local"] or local.unproven(step, loops)
    if on_gpu():
        _warn_once(not_fused if obstacles["local"] else not_local)
    return Choice("scan", f"not fused, because {not_fused}" + (f"; not local, because {not_local}" if on_gpu() else ""))


def _warn_once(reason: Obstacle) -> None:
    # Each shape of batch is traced anew, with its sizes in the reason, so the remedy tells what is a repeat.
    if reason.remedy and reason.remedy not in _remedies_given:
        _remedies_given.add(reason.remedy)
        _log.warning("This GPU runs the scan instead of a kernel, because %s. %s", reason, reason.remedy)


def run(
    step: Step,
    loops: Sequence[Loop],
    reverse: Sequence[bool],
    backend: str = "auto",
    remat: bool = False,
    sources: Sequence[RawInputs | None] = (None, None),
) -> list[Unrolled]:
    """Unrolls one direction, or both directions of a layer, which have the same shapes.

    Given the `sources` of the loops, `remat` can also spare their projections.
    """
    if (calls := _loop_recorder.get()) is not None:
        calls.append((step, loops, reverse))
    chosen = "reference" if _by_definition.value else _record(choose(backend, step, loops)).backend
    with jax.named_scope(f"{step.name}_{chosen}"):
        if not len(loops[0].projected):
            return [Unrolled(jnp.zeros((0, *x.shape), x.projected.dtype), x.initial) for x in loops]
        if chosen in KERNELS:
            return KERNELS[chosen].run(step, loops, reverse, remat)
        one_direction = functools.partial(_ONE_DIRECTION[chosen], step)
        if remat and chunks.pays(loops[0]):
            results = [
                chunks.run(functools.partial(one_direction, reverse=back, remat=False), loop, source, back)
                for loop, back, source in zip(loops, reverse, sources, strict=False)
            ]
        elif chosen == "scan" and platform() == "cpu" and isinstance(step, Cell):
            directions = zip(loops, sources, reverse, strict=False)
            results = [inference.run(step, loop, source, back, remat) for loop, source, back in directions]
        elif chosen == "scan" and len(loops) > 1 and platform() != "cpu":
            results = in_one_scan(step, loops, reverse, remat)
        else:
            results = [one_direction(loop, back, remat) for loop, back in zip(loops, reverse, strict=True)]
        return refusing_gradient(step, results)


def in_one_scan(step: Step, loops: Sequence[Loop], reverse: Sequence[bool], remat: bool) -> list[Unrolled]:
    """Both directions in one scan. A step on an accelerator is bound by launching it, so two cost as one."""

    def flip(tree: typing.Any, back: bool) -> typing.Any:
        return jax.tree.map(lambda x: x[::-1], tree) if back else tree

    forwards = [
        loop._replace(projected=flip(loop.projected, back), controls=flip(loop.controls, back))
        for loop, back in zip(loops, reverse, strict=True)
    ]
    both = jax.vmap(lambda loop: scan.run(step, loop, False, remat))(jax.tree.map(lambda *x: jnp.stack(x), *forwards))
    return [Unrolled(flip(both.outputs[k], back), tuple(x[k] for x in both.state)) for k, back in enumerate(reverse)]
