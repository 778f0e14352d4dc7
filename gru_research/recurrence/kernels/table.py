"""The devices and sizes at which a real run found the kernel right, and faster than the scan."""

import functools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from gru_research.recurrence.fused.plan import Tiling
from gru_research.recurrence.kernels.program import ATTEND
from gru_research.recurrence.kernels.work import PaddedSize

PATH = Path(__file__).with_name("tuning.json")


class Entry(NamedTuple):
    """One tuned size. It serves every step with the same products, so a user's cell needs no entry.

    Attributes:
        device: The device's kind.
        signature: The step's `Passes.signature`.
        rows: The least and the greatest number of padded rows, summed over directions. The greatest was measured.
        width: Likewise for the width.
        least_steps: The shortest measured sequence on which the kernel won.
        forward: The fastest tiling going forward.
        backward: The fastest tiling going back.
        evidence: What was measured: the cell, versions, times and errors.
    """

    device: str
    signature: str
    rows: tuple[int, int]
    width: tuple[int, int]
    least_steps: int
    forward: Tiling
    backward: Tiling
    evidence: dict[str, object]


@functools.cache
def read(path: Path) -> tuple[Entry, ...]:
    """The entries of a table."""
    return tuple(
        Entry(
            **row
            | {key: tuple(row[key]) for key in ("rows", "width")}
            | {key: Tiling(*row[key]) for key in ("forward", "backward")}
        )
        for row in json.loads(path.read_text())
    )


def write(path: Path, entries: Iterable[Entry]) -> None:
    """Writes one entry a line, in a fixed order, so that a new run makes a readable difference."""
    lines = [f"\n{json.dumps(entry._asdict())}" for entry in sorted(entries, key=lambda entry: entry[:4])]
    path.write_text(f"[{','.join(lines)}\n]\n")
    read.cache_clear()


def _covers(entry: Entry, size: PaddedSize) -> bool:
    inside = (
        entry.rows[0] <= size.instances * size.rows <= entry.rows[1] and entry.width[0] <= size.width <= entry.width[1]
    )
    return inside and size.steps >= entry.least_steps


def find(device: str, signature: str, size: PaddedSize) -> Entry | None:
    """The entry of the checked-in table that was tuned for these products at this size."""
    return next((entry for entry in read(PATH) if entry[:2] == (device, signature) and _covers(entry, size)), None)


def is_tuned(device: str, signature: str, size: PaddedSize) -> bool:
    """Whether these products were never tuned, and others were at this size, likewise with or without attention."""
    entries = [entry for entry in read(PATH) if entry.device == device]
    alike = (entry for entry in entries if (ATTEND in entry.signature) == (ATTEND in signature))
    return all(entry.signature != signature for entry in entries) and any(_covers(entry, size) for entry in alike)
