"""Which examples go in which batch, given only their lengths."""

from collections.abc import Callable

import numpy as np

from gru_research.core.errors import UserError
from gru_research.data.config import DataConfig

BatchShape = tuple[int, int, int]  # B, S, T
Slot = tuple[BatchShape, np.ndarray]  # A batch before padding: its shape, and the indices of its examples.
Rows = Callable[[np.ndarray], np.ndarray]  # B, from the greater of S and T.

_GRID = 32  # Most bounds tried on a side: the search is quartic in it.
_WORTH_COMPILING = 1.03  # More shapes must save this factor in positions.
_ORDINARY_WIDTH = 256


def _within(tokens: int, width: np.ndarray) -> np.ndarray:
    rows = np.maximum(tokens // width, 1)
    return np.where(rows >= 8, rows // 8 * 8, rows)


def _bounds(lengths: np.ndarray) -> np.ndarray:
    """The widths worth trying: dense where examples are, and spread over the long tail."""
    distinct = np.unique(lengths)
    if len(distinct) <= _GRID:
        return distinct
    points = np.linspace(0, 1, _GRID // 2 + 1)[1:]
    return np.union1d(*(np.quantile(values, points, method="higher") for values in (lengths, distinct)))


def choose_shapes(source: np.ndarray, target: np.ndarray, rows: Rows, most: int) -> list[BatchShape]:
    """Up to `most` nested shapes that hold every example in the fewest positions, spare rows included.

    An example goes in the first shape that fits it, so a bucket holds what fits its own bounds less what fits the
    previous one's. The cost therefore adds up along a chain, and dynamic programming finds the best chain.
    """
    s, t = _bounds(source), _bounds(target)
    cells = np.searchsorted(s, source) * len(t) + np.searchsorted(t, target)
    fit = np.bincount(cells, minlength=len(s) * len(t)).reshape(len(s), len(t)).cumsum(0).cumsum(1).ravel()
    s, t = np.repeat(s, len(t)), np.tile(t, len(s))
    b = rows(np.maximum(s, t))

    added = fit - fit[:, None]  # [previous, next]
    nested = (s[:, None] <= s) & (t[:, None] <= t) & (added > 0)
    step = np.where(nested, np.ceil(added / b) * b * (s + t), np.inf)
    costs, parents = [np.where(fit > 0, np.ceil(fit / b) * b * (s + t), np.inf)], []
    for _ in range(min(most, _GRID) - 1):
        total = costs[-1][:, None] + step
        parents.append(total.argmin(0))
        costs.append(total.min(0))

    whole = np.array([cost[-1] for cost in costs])
    chain = [len(fit) - 1]
    for parent in reversed(parents[: np.argmax(whole <= whole.min() * _WORTH_COMPILING)]):
        chain.append(parent[chain[-1]])
    return [(int(b[i]), int(s[i]), int(t[i])) for i in reversed(chain)]


class Buckets:
    """Examples sorted into a few shapes, and dealt into batches."""

    def __init__(self, source: np.ndarray, target: np.ndarray, rows: Rows, most: int) -> None:
        self.shapes = choose_shapes(source, target, rows, most)
        self._bucket = np.argmax([(source <= s) & (target <= t) for _, s, t in self.shapes], axis=0)
        sizes = np.bincount(self._bucket)
        self._batches = [-(-int(size) // shape[0]) for size, shape in zip(sizes, self.shapes, strict=True)]
        # Each shape is spread evenly through the epoch, in an order that no seed affects.
        self._order = np.argsort(np.concatenate([(np.arange(n) + 0.5) / n for n in self._batches]), kind="stable")

    def deal(self, order: np.ndarray) -> list[Slot]:
        """Every example once, taken in `order`. A bucket's batches are equally full, so none is a noisy remnant."""
        bucket = self._bucket[order]
        slots = [
            (shape, indices)
            for number, (shape, batches) in enumerate(zip(self.shapes, self._batches, strict=True))
            for indices in np.array_split(order[bucket == number], batches)
        ]
        return [slots[i] for i in self._order]


class Schedule:
    """The training batches of every step: each example once an epoch, in a new order each time."""

    def __init__(self, source: np.ndarray, target: np.ndarray, config: DataConfig, seed: int) -> None:
        longest = max(source.max(), target.max())
        if 0 < config.batch_tokens < longest:
            raise UserError(f"data.batch_tokens={config.batch_tokens} cannot hold the longest sequence, of {longest}.")
        self.seed, self._examples = seed, len(source)
        self.buckets = Buckets(source, target, lambda width: training_rows(config, width), config.buckets)
        self._epoch, self._slots = 0, self.epoch(0)
        self.steps_per_epoch = len(self._slots)

    def epoch(self, epoch: int) -> list[Slot]:
        """The batches of one epoch."""
        return self.buckets.deal(np.random.default_rng([self.seed, epoch]).permutation(self._examples))

    def at(self, step: int) -> Slot:
        """The batch of one step."""
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._slots = epoch, self.epoch(epoch)
        return self._slots[position]


def training_rows(config: DataConfig, width: np.ndarray) -> np.ndarray:
    """B for training batches of each `width`."""
    return _within(config.batch_tokens, width) if config.batch_tokens else np.full_like(width, config.batch_size)


def evaluation_slots(source: np.ndarray, target: np.ndarray, batch_size: int) -> list[Slot]:
    """Every example once, in at most two shapes. Very long examples get fewer rows, to bound the memory."""

    def rows(width: np.ndarray) -> np.ndarray:
        return np.minimum(batch_size, np.maximum(_within(batch_size * _ORDINARY_WIDTH, width), 8))

    return Buckets(source, target, rows, 2).deal(np.arange(len(source)))


def longest(lengths: np.ndarray, count: int) -> np.ndarray:
    """The indices of up to `count` examples to probe. Lags end with the shortest, so none is from the shorter half."""
    return np.argsort(-lengths, kind="stable")[: min(count, (len(lengths) + 1) // 2)]
