"""What real runs found out about the kernels: the table that comes with the package, and the user's from `tune`."""

import functools
import hashlib
import json
import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from gru_research.core.files import cache_directory, replacing
from gru_research.recurrence.kernels.cache import version
from gru_research.recurrence.kernels.requirements import Obstacle
from gru_research.recurrence.kernels.work import PaddedSize
from gru_research.recurrence.step import Loop, Step

_log = logging.getLogger(__name__)
_PACKAGED = Path(__file__).with_name("tuning.json")
# On shorter sequences a kernel's fixed costs weigh most, and `tune` tries them only if a config has no others.
SHORTEST_TUNED = 8
SLOWER = "it was no faster than the scan"


class Scope(NamedTuple):
    """What one measurement stands for.

    Attributes:
        backend: The kernel.
        signature: What that kernel takes to be the same step.
        rows: The least and the greatest number of padded rows, summed over directions. The greatest was measured.
        width: Likewise for the width.
        least_steps: The length that was measured.
    """

    backend: str
    signature: str
    rows: tuple[int, int]
    width: tuple[int, int]
    least_steps: int


class Entry(NamedTuple):
    """One tuned size.

    Attributes:
        scope: What it stands for.
        tilings: For the fused kernel, the fastest going forward and going back.
        evidence: What was measured: the cell, the device, times and errors.
        fault: Why the kernel must not be used there. Empty if it was right, repeatable and faster.
    """

    scope: Scope
    tilings: tuple[tuple[int, ...], ...]
    evidence: dict[str, Any]
    fault: str = ""

    def covers(self, size: PaddedSize) -> bool:
        """A kernel that was wrong or failed is barred at every length. A slow one says nothing of other sizes."""
        _, _, (fewest, most), (narrowest, widest), least_steps = self.scope
        rows = size.instances * size.rows
        if self.fault == SLOWER:
            return (rows, size.width) == (most, widest) and (
                least_steps >= SHORTEST_TUNED or size.steps < SHORTEST_TUNED
            )
        inside = fewest <= rows <= most and narrowest <= size.width <= widest
        return inside and (size.steps >= least_steps or bool(self.fault))

    def as_json(self) -> dict[str, Any]:
        """Its form in a file."""
        return self.scope._asdict() | {"tilings": self.tilings, "evidence": self.evidence, "fault": self.fault}


def _parse(row: dict[str, Any]) -> Entry:
    scope = Scope(row["backend"], row["signature"], tuple(row["rows"]), tuple(row["width"]), row["least_steps"])
    return Entry(scope, tuple(map(tuple, row["tilings"])), row["evidence"], row["fault"])


def as_text(entries: Iterable[Entry]) -> str:
    """A table with one entry a line, in a fixed order, so that a new run makes a readable difference."""
    lines = [f"\n{json.dumps(entry.as_json())}" for entry in sorted(entries, key=lambda entry: entry.scope)]
    return f"[{','.join(lines)}\n]\n"


@functools.cache
def packaged() -> tuple[Entry, ...]:
    """The fused kernel's sizes on an H100."""
    return tuple(map(_parse, json.loads(_PACKAGED.read_text())))


def folder(device: Any) -> Path:
    """Holds what `tune` found for this kind of device. It proves nothing of another JAX or of an edited kernel."""
    kind = re.sub(r"\W+", "-", f"{device.device_kind} {device.core_count}")
    return cache_directory() / "tuning" / kind / version()


def save(where: Path, entry: Entry) -> None:
    """Each entry is a file of its own, so commands that tune at the same time lose none."""
    where.mkdir(parents=True, exist_ok=True)
    with replacing(where / f"{hashlib.sha256(repr(entry.scope).encode()).hexdigest()[:16]}.json") as temporary:
        temporary.write_text(json.dumps(entry.as_json()))


def saved(where: Path) -> list[Entry]:
    """The entries in a `folder`."""
    entries = []
    for file in sorted(where.glob("[0-9a-f]*.json")):
        try:
            entries.append(_parse(json.loads(file.read_text())))
        except (OSError, ValueError, KeyError, TypeError):
            _log.warning(f"{file} cannot be read, and is left out. Delete it, or run gru-research tune again.")
    return entries


def find(entries: Iterable[Entry], backend: str, signature: str, size: PaddedSize) -> Entry | None:
    """Of the entries that cover this size, the one that was measured nearest to it."""
    alike = (entry for entry in entries if entry.scope[:2] == (backend, signature) and entry.covers(size))

    def distance(entry: Entry) -> tuple[int, ...]:
        return entry.scope.width[1], entry.scope.rows[1], abs(size.steps - entry.scope.least_steps)

    return min(alike, key=distance, default=None)


def untuned(backend: str, step: Step, loop: Loop, device: Any, entry: Entry | None) -> Obstacle:
    """Why `auto` leaves a kernel that could run: `entry` has a fault, or there is none."""
    steps, (rows, width) = loop.projected.shape[0], loop.shape
    where = f"{step.name} on {device.device_kind} at {steps} steps, {rows} rows and width {width}"
    if entry:
        return Obstacle(f"`tune` turned down the {backend} kernel for {where}: {entry.fault}")
    remedy = "Run `gru-research tune` once, with the --config and --cells that you train with."
    return Obstacle(f"the {backend} kernel is not tuned for {where}", remedy if steps >= SHORTEST_TUNED else "")
