import collections
import itertools
import math

import numpy as np
import pytest

from gru_research.core.errors import UserError
from gru_research.core.symbols import EOS, PAD
from gru_research.data.batches import Batches, evaluation_batches
from gru_research.data.buckets import choose_shapes
from gru_research.data.config import DataConfig
from gru_research.data.corpus import load_corpus
from gru_research.data.pairs import TextPairs
from gru_research.data.partitions import Partitions


def contents(batches):
    """The pairs in `batches`, whose layout is checked on the way."""
    found = []
    for batch in batches:
        assert batch["source"].dtype == batch["target"].dtype == np.int32
        for rows in zip(batch["source"].tolist(), batch["target"].tolist(), strict=True):
            if any(map(any, rows)):
                assert all(set(row[row.index(EOS) + 1 :]) <= {PAD} for row in rows)
                found.append(tuple(row[: row.index(EOS)] for row in rows))
    return sorted(found)


def listed(pairs):
    return sorted((pairs.source[i].tolist(), pairs.target[i].tolist()) for i in range(len(pairs)))


def shape(batch):
    return (*batch["source"].shape, batch["target"].shape[1])


@pytest.mark.parametrize("count", [1, 5, 500])
@pytest.mark.parametrize("settings", [{"batch_size": 13}, {"buckets": 1}, {"batch_tokens": 400, "buckets": 5}])
def test_an_epoch_holds_every_pair_once_in_shapes_that_no_seed_changes(count, settings, random_pairs):
    pairs, config = random_pairs(count, longest=70), DataConfig(**settings)
    batches, other = Batches(pairs, config, 0), Batches(pairs, config, 1)
    steps = range(3 * batches.steps_per_epoch, 4 * batches.steps_per_epoch)
    epoch = [batches.at(step) for step in steps]
    assert contents(epoch) == listed(pairs)
    assert [shape(batch) for batch in epoch] == [shape(other.at(step)) for step in steps]
    assert set(map(shape, epoch)) == set(batches.shapes) and len(batches.shapes) <= config.buckets
    for b, s, t in batches.shapes:
        if config.batch_tokens:
            assert b * max(s, t) <= 400 and (b < 8 or b % 8 == 0)
        else:
            assert b == config.batch_size


def test_a_batch_depends_only_on_seed_and_step(random_pairs):
    pairs, config = random_pairs(300), DataConfig(batch_size=16)
    batches = Batches(pairs, config, 0)
    seen = [batches.at(step)["source"] for step in range(60)]
    for step in 59, 0, 31:
        np.testing.assert_array_equal(Batches(pairs, config, 0).at(step)["source"], seen[step])
    assert not np.array_equal(seen[0], seen[batches.steps_per_epoch])
    assert not np.array_equal(seen[0], Batches(pairs, config, 1).at(0)["source"])


@pytest.mark.parametrize("seed", range(3))
def test_shapes_are_as_good_as_exhaustive_search(seed):
    source, target = np.minimum(np.random.default_rng(seed).geometric(0.4, (2, 300)), 6)

    def cost(bounds):
        left, total = np.ones(300, bool), 0
        for s, t in bounds:
            fits = left & (source <= s) & (target <= t)
            left, total = left & ~fits, total + math.ceil(fits.sum() / 8) * 8 * (s + t)
        return math.inf if left.any() else total

    chains = [(*pair, 6) for pair in itertools.combinations_with_replacement(range(1, 7), 2)]
    best = min(cost(zip(s, t, strict=True)) for s in chains for t in chains)
    assert (
        cost([bounds[1:] for bounds in choose_shapes(source, target, lambda w: np.full_like(w, 8), 3)]) <= 1.03 * best
    )


def test_a_token_budget_below_a_sentence_is_refused(random_pairs):
    with pytest.raises(UserError, match="batch_tokens=5"):
        Batches(random_pairs(50), DataConfig(batch_tokens=5), 0)


def test_evaluation_cuts_nothing(files):
    vocabularies = load_corpus(files(["a"], ["b"])).vocabularies
    lengths = [0, 3000, *range(1, 100)]
    batches = evaluation_batches(TextPairs(["a " * n for n in lengths], ["b"] * 101), *vocabularies, 64)
    assert contents(batches) == sorted(([4] * n, [4]) for n in lengths)
    assert {(b, s > 100) for b, s, _ in map(shape, batches)} == {(64, False), (8, True)}


@pytest.mark.parametrize("group", [False, True])
@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize("size", [40, 120, 500])
def test_partitions_map_every_pair_once_and_resume(size, joint, group, random_pairs):
    pairs = random_pairs(200, longest=12)
    sizes = (200, 200) if joint else (200, 300)

    def make():
        return Partitions(
            Batches(pairs, DataConfig(batch_size=8), 0), size, sizes[joint:], group=group, keep_head=joint != group
        )

    partitions, rows, firsts = make(), {}, []
    for epoch in 0, 1, 10**6:
        restored = []
        for step in range(epoch * partitions.steps_per_epoch, (epoch + 1) * partitions.steps_per_epoch):
            partition, batch = partitions.at(step)
            both = partition.source_rows, partition.target_rows
            for ids, words in zip(both, sizes, strict=True):
                assert ids.dtype == np.int32 and len(ids) == min(size, words) and ids[-1] < words
                assert (np.diff(ids) > 0).all() and ids[:4].tolist() == [0, 1, 2, 3]
            assert not joint or np.array_equal(*both)
            assert step in partition.steps
            assert rows.setdefault(partition.steps, np.concatenate(both).tolist()) == np.concatenate(both).tolist()
            restored.append({"source": both[0][batch["source"]], "target": both[1][batch["target"]]})
        assert contents(restored) == listed(pairs)
        assert epoch or len(rows) == partitions.count
        firsts.append(contents(restored[:2]))
        resumed, again = make().at(step)
        assert resumed.steps == partition.steps
        np.testing.assert_array_equal(again["target"], batch["target"])
    assert firsts[0] != firsts[1] or firsts[0] != firsts[2]


@pytest.mark.parametrize("head", [4, 80])
def test_partitions_close_only_when_full_and_may_keep_the_frequent_words(random_pairs, head):
    batches = Batches(random_pairs(400), DataConfig(batch_size=2), 0)
    count, source, target = 1, set(range(4)), set(range(head))
    for batch in map(batches.at, range(batches.steps_per_epoch)):
        if max(len(source.union(batch["source"].flat)), len(target.union(batch["target"].flat))) > 100:
            count, source, target = count + 1, set(range(4)), set(range(head))
        source.update(batch["source"].flat)
        target.update(batch["target"].flat)
    partitions = Partitions(batches, 100, [200, 200], group=False, keep_head=head > 4)
    assert partitions.count == count
    assert all(partitions.at(step)[0].target_rows[head - 1] == head - 1 for step in range(batches.steps_per_epoch))
    with pytest.raises(UserError, match="one training pair alone"):
        Partitions(batches, 8, [200, 200], group=False, keep_head=True)


def test_grouping_finds_topics(files):
    rng = np.random.default_rng(0)
    lines = [" ".join(f"w{topic}x{word}" for word in rng.integers(20, size=5)) for topic in rng.integers(20, size=1000)]
    batches = Batches(load_corpus(files(lines, lines)).train, DataConfig(batch_size=8), 0)
    partitions = Partitions(batches, 100, [404, 404], group=True, keep_head=False)
    assert 2 * partitions.count < partitions.count_ungrouped


@pytest.mark.parametrize(("joint", "group"), [(False, False), (False, True), (True, False)])
def test_each_word_comes_with_its_share_of_the_epochs_steps(joint, group, random_pairs):
    batches = Batches(random_pairs(150, longest=8), DataConfig(batch_size=4), 0)
    partitions = Partitions(batches, 60, [200, 200][joint:], group=group, keep_head=not group)
    for epoch in 0, 3:
        steps = range(epoch * partitions.steps_per_epoch, (epoch + 1) * partitions.steps_per_epoch)
        seen = [partitions.at(step)[0] for step in steps]
        counts = collections.Counter(word for partition in seen for word in partition.target_rows.tolist())
        for partition in seen:
            shares = [counts[word] / len(steps) for word in partition.target_rows.tolist()]
            np.testing.assert_allclose(np.exp(partition.log_shares), shares, rtol=1e-5)
        assert min(counts.values()) < len(steps) / 4
