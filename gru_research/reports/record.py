"""All that a report knows about one run."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from gru_research.probes.curves import Curve, Snapshot
from gru_research.probes.measures import measures
from gru_research.training.directory import Identity, RunDirectory


@dataclasses.dataclass
class Record:
    """One run. One that failed before it had an `identity` has only the `settings` that its sweep gave it.

    Attributes:
        findings: What `probe` has stored, as in its JSON, by the suffix of the file. None: they are stale.
        history: What `--probe` recorded in training, by step.
    """

    directory: RunDirectory
    status: str = "failed"
    error: str = ""
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    identity: Identity | None = None
    results: dict[str, Any] = dataclasses.field(default_factory=dict)
    metrics: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    findings: dict[str, dict[str, Any] | None] = dataclasses.field(default_factory=dict, repr=False)
    history: dict[int, Snapshot] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def name(self) -> str:
        """The name of its folder."""
        return self.directory.path.name

    @property
    def compared(self) -> bool:
        """Whether it belongs in a row of the results."""
        return self.identity is not None and self.status != "repeated"

    @property
    def problem(self) -> tuple[str, str]:
        """Its task, and the fingerprint of its data. Scores compare between runs that agree in these."""
        return (self.identity.config.data.task, self.identity.data) if self.identity else ("", "")

    @property
    def probed(self) -> dict[str, Any] | None:
        """The plain findings of a finished run."""
        return self.findings.get("") if self.status == "finished" else None

    @functools.cached_property
    def measures(self) -> dict[str, float]:
        """The single numbers that follow from `probed`."""
        return measures(self.probed) if self.probed else {}

    @functools.cached_property
    def gradients(self) -> dict[int, Curve]:
        """The top layer's gradient by lag, at each step at which it is known."""
        first = {x["step"]: Curve.from_json(x) for x in (self.probed or {}).get("history", ()) if x["step"] == 0}
        return first | {step: snapshot.gradient for step, snapshot in self.history.items()}

    def has(self, settings: Mapping[str, Any]) -> bool:
        """Whether these are among its settings."""
        return all(self.settings.get(key) == value for key, value in settings.items())

    def result(self, name: str) -> float | None:
        """A finished run's finite result, measure or setting, or its last training `loss`."""
        sources = self.metrics[-1:] if name == "loss" else (self.results, self.measures, self.settings)
        value = next((source[name] for source in sources if name in source), None)
        return value if self.status == "finished" and isinstance(value, int | float) and math.isfinite(value) else None


def binned(items: Iterable[Any], key: Callable[[Any], Any]) -> dict[Any, list[Any]]:
    """The items that have each key, in their order."""
    bins = collections.defaultdict(list)
    for item in items:
        bins[key(item)].append(item)
    return bins
