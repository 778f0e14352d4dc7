"""Choosing examples to hold out or to train on. No choice here depends on the run's seed."""

import collections
import itertools
import math
from collections.abc import Collection, Sequence

import numpy as np

from gru_research.core.errors import UserError
from gru_research.data.examples import Examples, digest
from gru_research.data.spool import Spool

_FEWEST_TO_SPLIT, _SHARE, _MOST = 2000, 20, 1000
_MOST_EXAMPLES = 2000


def _shuffled(count: int) -> np.ndarray:
    # RandomState's stream is frozen, so a split is the same under every version of NumPy.
    return np.random.RandomState(0).permutation(count)


def subset(indices: np.ndarray, count: int) -> np.ndarray:
    """`count` of the `indices`, in their order. A smaller subset lies within a larger one."""
    return indices[np.sort(_shuffled(len(indices))[:count])]


def place_pairs(spool: Spool, sets: int, holdout: int) -> np.ndarray:
    """For each pair, which of the missing `sets` it goes to as `data.holdout` says, or -1 for training."""
    places, filled, size = np.full(len(spool), -1, np.int8), int(spool.filled.sum()), holdout
    if holdout < 0:
        size = min(filled // _SHARE, _MOST) if sets == 2 and filled >= _FEWEST_TO_SPLIT else 0
    if not size or not sets:
        return places
    groups = _groups(spool.sentence_hashes())
    if (found := place_groups(groups, size, sets)) is not None:
        places[spool.filled] = found
    elif holdout > 0:
        raise UserError(
            f"data.holdout={holdout} cannot be met: the {filled:,} pairs form {groups.max() + 1:,} groups that "
            "share no sentence, and training needs some. Lower it, or give validation and test files."
        )
    return places


def place_groups(groups: np.ndarray, size: int, sets: int, kept: Collection[int] = ()) -> np.ndarray | None:
    """For each example, the held-out set that it goes to, or -1 for training. None if one of them would be empty.

    Args:
        groups: A number from 0 for each example. Those with the same number stay together.
        size: The most examples in a held-out set.
        sets: How many such sets to make.
        kept: Groups that must stay in training.
    """
    sizes = np.bincount(groups)
    place = np.full(len(sizes), -1)
    room = [size] * sets
    for group in _shuffled(len(sizes)):
        emptiest = room.index(max(room))
        if not room[emptiest]:
            break
        if sizes[group] <= room[emptiest] and group not in kept:
            place[group] = emptiest
            room[emptiest] -= int(sizes[group])
    return None if size in room or (place >= 0).all() else place[groups]


def hold_out(examples: Examples, missing: Sequence[str], holdout: int, labelled: bool) -> dict[str, Examples]:
    """The set "train", and the `missing` sets of `holdout` examples each. Equal inputs stay in one set.

    A negative `holdout` takes a tenth, within limits. If the targets are `labelled`, training keeps each label.
    """
    if not missing:
        return {"train": examples}
    numbers: dict[bytes, int] = collections.defaultdict(itertools.count().__next__)
    groups = np.array([numbers[digest(sequence)] for sequence in examples.inputs])
    group_with = {}
    if labelled:
        group_with = {label: int(g) for g, each in zip(groups, examples.targets, strict=True) for label in each.flat}
    size = holdout if holdout > 0 else min(math.ceil(len(examples) / 10), _MOST_EXAMPLES)
    places = place_groups(groups, size, len(missing), set(group_with.values()))
    if holdout > 0 and (places is None or holdout * len(missing) >= len(examples)):
        raise UserError(
            f"data.holdout={holdout} cannot be met: there are {len(numbers):,} distinct inputs, and training needs "
            "some. Lower it, or give validation and test files."
        )
    if places is None:
        return {"train": examples}
    return {name: examples.take(np.flatnonzero(places == i)) for i, name in enumerate(["train", *missing], -1)}


def _groups(hashes: np.ndarray) -> np.ndarray:
    """A label for each pair, equal where a chain of shared sentences connects them. New labels come in order."""
    from scipy.sparse import coo_array, csgraph

    order = np.argsort(hashes, axis=None)
    in_order = hashes.ravel()[order]
    repeats = np.flatnonzero(in_order[1:] == in_order[:-1])
    pairs = (order // 2).astype(np.int32)
    del order, in_order
    graph = coo_array((np.ones(len(repeats), bool), (pairs[repeats], pairs[repeats + 1])), shape=(len(hashes),) * 2)
    return csgraph.connected_components(graph, directed=False)[1]
