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

from gru_research.core.errors import UserError, unknown
from gru_research.core.numerics import platform
from gru_research.recurrence import associative, chunks, reference, scan
from gru_research.recurrence.fused import backend as fused
from gru_research.recurrence.no_gradient import refusing_gradient
from gru_research.recurrence.preparation import Source
from gru_research.recurrence.step import Loop, Step, Unrolled

Backend = Literal["auto", "reference", "scan", "associative", "fused"]
NAMED: tuple[Backend, ...] = typing.get_args(Backend)[1:]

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
    if backend == "fused":
        return fused.obstacle(step, loops)
    return associative.obstacle(step) if backend == "associative" else None


def choose(backend: str, step: Step, loops: Sequence[Loop]) -> Choice:
    """Resolves `auto`, and raises if a named backend cannot run."""
    if backend != "auto":
        if backend not in NAMED:
            raise unknown("backend", backend, ("auto", *NAMED))
        if reason := obstacle(backend, step, loops):
            raise UserError(f"The {backend} backend cannot run: {reason}.")
        return Choice(backend, "asked for by name")
    # A parallel scan holds every step's state several times over, which a matrix state cannot afford.
    has_matrix = any(x.ndim > 2 for x in jax.tree.leaves(loops[0].initial))
    if not associative.obstacle(step) and platform() != "cpu" and not has_matrix:
        return Choice("associative", f"the update of {step.name} is affine in its state")
    if reason := fused.obstacle(step, loops) or fused.unproven(step, loops):
        if fused.on_gpu():
            _warn_once(reason)
        return Choice("scan", f"not fused, because {reason}")
    return Choice("fused", "the tuning table lists this device and size")


def _warn_once(reason: fused.Obstacle) -> None:
    # Each shape of batch is traced anew, with its sizes in the reason, so the remedy tells what is a repeat.
    if reason.remedy and reason.remedy not in _remedies_given:
        _remedies_given.add(reason.remedy)
        _log.warning("This GPU runs the scan instead of the fused kernel, because %s. %s", reason, reason.remedy)


def run(
    step: Step,
    loops: Sequence[Loop],
    reverse: Sequence[bool],
    backend: str = "auto",
    remat: bool = False,
    sources: Sequence[Source | None] = (None, None),
) -> list[Unrolled]:
    """Unrolls one direction, or both directions of a layer, which have the same shapes.

    Given the `sources` of the loops, `remat` can also spare their projections.
    """
    chosen = "reference" if _by_definition.value else _record(choose(backend, step, loops)).backend
    with jax.named_scope(f"{step.name}_{chosen}"):
        if not len(loops[0].projected):
            return [Unrolled(jnp.zeros((0, *x.shape), x.projected.dtype), x.initial) for x in loops]
        if chosen == "fused":
            return fused.run(step, loops, reverse, remat)
        one_direction = functools.partial(_ONE_DIRECTION[chosen], step)
        if remat and chunks.pays(loops[0]):
            results = [
                chunks.run(functools.partial(one_direction, reverse=back, remat=False), loop, source, back)
                for loop, back, source in zip(loops, reverse, sources, strict=False)
            ]
        elif chosen == "scan" and len(loops) > 1 and platform() != "cpu":
            results = side_by_side(step, loops, reverse, remat)
        else:
            results = [one_direction(loop, back, remat) for loop, back in zip(loops, reverse, strict=True)]
        return refusing_gradient(step, results)


def side_by_side(step: Step, loops: Sequence[Loop], reverse: Sequence[bool], remat: bool) -> list[Unrolled]:
    """Both directions in one scan. A step on an accelerator is bound by launching it, so two cost as one."""

    def flip(tree: typing.Any, back: bool) -> typing.Any:
        return jax.tree.map(lambda x: x[::-1], tree) if back else tree

    forwards = [
        loop._replace(projected=flip(loop.projected, back), controls=flip(loop.controls, back))
        for loop, back in zip(loops, reverse, strict=True)
    ]
    both = jax.vmap(lambda loop: scan.run(step, loop, False, remat))(jax.tree.map(lambda *x: jnp.stack(x), *forwards))
    return [Unrolled(flip(both.outputs[k], back), tuple(x[k] for x in both.state)) for k, back in enumerate(reverse)]
