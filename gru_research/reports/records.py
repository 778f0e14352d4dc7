"""What the folders of a run or a sweep hold, and statistics over seeds and swept keys."""

import collections
import logging
import math
import statistics
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from gru_research.core.errors import UserError
from gru_research.core.text import PathLike
from gru_research.probes import stored
from gru_research.probes.curves import Snapshot
from gru_research.reports.comparable import UNUSED, make_comparable, settings_of
from gru_research.reports.record import Record, binned
from gru_research.training.directory import RunDirectory, find_runs
from gru_research.training.status import read_failure, read_status

MOST_LEVELS = 12

_log = logging.getLogger(__name__)


class Score(NamedTuple):
    """The result that ranks runs, and whether more of it is better."""

    name: str
    maximise: bool = False


class Spread(NamedTuple):
    """A mean, with the sample standard deviation if there are two numbers or more."""

    mean: float
    deviation: float | None


class Group(NamedTuple):
    """Runs that share some settings."""

    settings: dict[str, Any]
    records: list[Record]

    @property
    def finished(self) -> int:
        """How many of them count in its statistics."""
        return sum(record.status == "finished" for record in self.records)

    def values(self, name: str) -> list[float]:
        """A result of each finished run."""
        return [value for record in self.records if (value := record.result(name)) is not None]

    def infinite(self, name: str) -> dict[float, int]:
        """How many runs have a measure at either infinity, which `values` leaves out."""
        return collections.Counter(x for run in self.records if math.isinf(x := run.measures.get(name, 0)))

    def spread(self, name: str) -> Spread | None:
        """Of a result, over the finished runs."""
        if not (values := self.values(name)):
            return None
        return Spread(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None)


def read_records(workdir: PathLike) -> list[Record]:
    """The run in `workdir`, or those directly inside it. A damaged one is a failure, and hides no other."""
    records = list(map(_read, find_runs(workdir)))
    make_comparable([record for record in records if record.identity])
    return records


def _read(directory: RunDirectory) -> Record:
    status, why = read_status(directory)
    record = Record(directory, status, why or "")
    try:
        record.settings = (read_failure(directory) or {}).get("overrides", {})
        if not directory.exists():
            return record
        record.identity = identity = directory.identity()
        record.settings = settings_of(identity)
        record.results, record.metrics = directory.results() or {}, directory.metrics()
        record.findings, record.history = stored.read(directory), _history(directory)
        if status == "unfinished":
            step = record.metrics[-1]["step"] if record.metrics else 0
            record.error = f"At step {step:,} of {identity.steps(identity.config):,}."
    except UserError as error:
        record.status, record.error = "failed", str(error)
    return record


def _history(directory: RunDirectory) -> dict[int, Snapshot]:
    """Damage to this costs a run none of its scores."""
    try:
        return stored.read_history(directory)
    except UserError as error:
        _log.warning(str(error))
        return {}


def spans_decades(low: float, high: float) -> bool:
    """Whether an axis from `low` to `high` reads better in logarithms."""
    return 0 < 30 * low < high


def swept_keys(records: Sequence[Record]) -> list[str]:
    """The settings in which runs differ, where they have an effect. The seed is among them."""
    settings = [record.settings for record in records if record.compared]
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if len({each.get(key) for each in settings} - {UNUSED}) > 1]


def grouped(records: Iterable[Record], keys: Sequence[str]) -> list[Group]:
    """One group for each combination of values of `keys`, in the order of those values."""
    groups = binned((record for record in records if record.compared), lambda r: tuple(map(r.settings.get, keys)))
    order = sorted(groups, key=lambda values: [(value is not None, isinstance(value, str), value) for value in values])
    return [Group(dict(zip(keys, values, strict=True)), groups[values]) for values in order]


def effects(records: Sequence[Record], keys: Sequence[str]) -> list[list[Group]]:
    """The runs grouped by each key in turn. Keys that change in step cannot be told apart, and go together."""

    def split_by(key: str) -> Hashable:
        groups = grouped(records, [key])
        few = len(groups) <= MOST_LEVELS and any(len(group.records) > 1 for group in groups)
        return frozenset(tuple(record.name for record in group.records) for group in groups) if few else key

    return [grouped(records, together) for together in binned(keys, split_by).values()]


def main_score(records: Sequence[Record]) -> Score:
    """What ranks the runs: the validation metric that chose their parameters, or else a loss that they all have."""
    finished = [record for record in records if record.status == "finished"]
    metrics = collections.Counter(tuple(record.identity.metric) for record in finished or records if record.identity)
    scores = [Score(f"valid_{name}", direction == "max") for (name, direction), _ in metrics.most_common()]
    shared = (s for s in (*scores, Score("valid_loss")) if all(r.result(s.name) is not None for r in finished))
    return next(shared, Score("loss"))


def score_names(records: Sequence[Record], score: Score) -> list[str]:
    """Every number that some run has for its validation or test set, those of `score` and the loss first."""
    names = (name.partition("_") for record in records for name in record.results if record.result(name) is not None)
    metrics = [
        score.name.removeprefix("valid_"),
        "loss",
        *(name for split, _, name in names if split in ("valid", "test")),
    ]
    return [f"{split}_{metric}" for metric in dict.fromkeys(metrics) for split in ("valid", "test")]


def ranked(groups: Iterable[Group], score: Score) -> list[Group]:
    """Best first, and last those with no finished run."""

    def badness(group: Group) -> float:
        spread = group.spread(score.name)
        return math.inf if spread is None else -spread.mean if score.maximise else spread.mean

    return sorted(groups, key=badness)
