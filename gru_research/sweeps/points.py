"""Ways to write a sweep. Each returns a list of `{"dotted.key": value}`, so sweeps join with `+`."""

import bisect
import contextlib
import contextvars
import dataclasses
import functools
import itertools
import math
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from gru_research.core.arguments import Size, checked, conform
from gru_research.core.errors import UserError

if TYPE_CHECKING:
    from gru_research.training.config import Config

Sweep = list[dict[str, Any]]

_WIDEST = 2**16
_forced: contextvars.ContextVar[Mapping[str, Any] | None] = contextvars.ContextVar("forced", default=None)


@dataclasses.dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`, uniform in their logarithm if `log`, and whole if `whole`."""

    low: float
    high: float
    log: bool = False
    whole: bool = False

    def __post_init__(self) -> None:
        conform((self.low, self.high), tuple[float, float], "The ends of a range")
        if not (0 if self.log else -math.inf) < self.low <= self.high < math.inf:
            raise UserError(f"A range needs {'0 < ' if self.log else ''}low <= high, not {self.low} and {self.high}.")
        if self.whole and (self.low % 1 or self.high % 1):
            raise UserError(f"A range of whole numbers needs whole ends, not {self.low} and {self.high}.")

    def examples(self) -> list[float]:
        """Both ends, and a number between them that is whole only if all must be."""
        return [self.low, self.high, self.low if self.whole else self.low + (self.high - self.low) / math.pi]

    def draw(self, rng: random.Random) -> float:
        """One number, rounded to four figures so that it reads well and is the same on every machine."""
        low, high = self.low, self.high + self.whole
        x = math.exp(rng.uniform(math.log(low), math.log(high))) if self.log else rng.uniform(low, high)
        return min(max(math.floor(x) if self.whole else float(f"{x:.4g}"), self.low), self.high)


Space = Mapping[str, Range | Iterable[Any]]


def choices(key: str, values: Iterable[Any]) -> list[Any]:
    """The values given for `key`, as a list that is not empty."""
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise UserError(f"Give a list of values for {key}, not {values!r}.")
    # A set's order changes between processes, and with it what a seed draws.
    if not (listed := sorted(values, key=repr) if isinstance(values, set | frozenset) else list(values)):
        raise UserError(f"The list of values for {key} is empty.")
    return listed


@checked
def grid(values: Mapping[str, Any]) -> Sweep:
    """Every combination. The last key changes fastest.

    >>> grid({"model.cell": ["gru", "lstm"], "seed": [0]})
    [{'model.cell': 'gru', 'seed': 0}, {'model.cell': 'lstm', 'seed': 0}]
    """
    return product(*([{key: value} for value in choices(key, each)] for key, each in values.items()))


@checked
def zipped(values: Mapping[str, Any]) -> Sweep:
    """The first value of every key, then the second of every key, and so on."""
    lists = {key: choices(key, each) for key, each in values.items()}
    if len(set(map(len, lists.values()))) > 1:
        counts = ", ".join(f"{key} has {len(each)}" for key, each in lists.items())
        raise UserError(f"zipped needs lists of one length: {counts}.")
    return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]


def product(*sweeps: Iterable[Mapping[str, Any]]) -> Sweep:
    """Every way to take one point from each sweep."""
    points = []
    for parts in itertools.product(*(sweep if isinstance(sweep, Iterable) else [sweep] for sweep in sweeps)):
        if not all(isinstance(part, Mapping) for part in parts):
            raise UserError('product takes sweeps, which are lists such as grid({"seed": [0, 1]}).')
        keys = [key for part in parts for key in part]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise UserError(f"Two sweeps in a product both set {repeated[0]}.")
        points.append({key: value for part in parts for key, value in part.items()})
    return points


@checked
def random_search(space: Mapping[str, Any], count: Size, seed: int = 0) -> Sweep:
    """`count` points, with each key drawn from its `Range` or its list.

    Each key has a stream of its own, so a larger `count` keeps the earlier points, and a new key changes no other.
    """

    def column(key: str, values: Range | Iterable[Any]) -> list[Any]:
        rng = random.Random(f"{seed} {key}")
        if isinstance(values, Range):
            return [values.draw(rng) for _ in range(count)]
        return rng.choices(choices(key, values), k=count)

    return zipped({key: column(key, values) for key, values in space.items()})


@contextlib.contextmanager
def forcing(settings: Mapping[str, Any]) -> Iterator[None]:
    """Inside, `matched` allows for `settings` that every point will get, as from the command line."""
    token = _forced.set(settings)
    try:
        yield
    finally:
        _forced.reset(token)


def matched(config: "Config", sweep: Iterable[Mapping[str, Any]], parameters: int) -> Sweep:
    """`sweep`, with the `model.hidden_size` that brings each point's whole model nearest to `parameters`.

    Only widths at which the cell and the block work are taken, such as the multiples of their heads.
    """
    from gru_research.sweeps.sizes import ParameterCounter
    from gru_research.training.config import Config

    config, parameters = conform(config, Config, "config"), conform(parameters, Size, "parameters")
    counter, points = ParameterCounter(), []
    for point in conform(sweep, Iterable[Mapping[str, Any]], "sweep"):
        if "model.hidden_size" in point:
            raise UserError("matched chooses model.hidden_size, so the sweep must not set it.")
        if "model.hidden_size" in (forced := _forced.get() or {}):
            points.append({**point, "model.hidden_size": forced["model.hidden_size"]})
            continue
        fit = functools.partial(counter.next_fit, config.override({**point, **forced}))
        # Doubling first keeps the models that are traced near the size that was asked for.
        top = next((width for width in (4**k for k in range(9)) if fit(width).parameters >= parameters), None)
        if top is None or fit(1).parameters > parameters:
            least, most = fit(1), fit(_WIDEST)
            raise UserError(
                f"No model.hidden_size gives {dict(point)} {parameters:,} parameters: "
                f"the widths {least.width} to {most.width:,} give {least.parameters:,} to {most.parameters:,}."
            )
        above = bisect.bisect_left(range(top + 1), parameters, max(top // 4, 1), key=lambda x: fit(x).parameters)
        nearest = min(fit(max(above - 1, 1)), fit(above), key=lambda each: abs(each.parameters - parameters))
        points.append({**point, "model.hidden_size": nearest.width})
    return points
