import jax
import numpy as np
import pytest

from gru_research import find_cell, preset
from gru_research.training import feed
from gru_research.training.directory import RunDirectory
from gru_research.training.feed import Feed, Stock
from gru_research.training.tasks import make_task


def task_of(config, folder):
    return make_task(config, find_cell("gru"), config.mesh.build(), RunDirectory(folder))


@pytest.mark.parametrize(
    "changes", [{}, {"mesh.data": 3}, {"output.kind": "partitioned", "output.partition_size": 16}], ids=str
)
@pytest.mark.parametrize("first", [0, 37])
def test_every_step_gets_its_own_batch_and_partition(toy, tmp_path, changes, first):
    config = toy(**{"data.buckets": 3}, **changes)
    task, plain = task_of(config, tmp_path), task_of(config, tmp_path)
    source, shapes, pick = Feed([task], task.blueprint.mesh, 150), set(), jax.jit(Stock.at)
    for step in range(first, 150):
        (partition, stock), (wanted_partition, wanted) = source.at(step), plain.batch(step)
        assert (partition and partition.index) == (wanted_partition and wanted_partition.index)
        for name, x in jax.device_get(pick(stock, step)).items():
            np.testing.assert_array_equal(x, np.pad(wanted[name], ((0, len(x) - len(wanted[name])), (0, 0))))
        shapes.add(stock.shape)
    assert len(shapes) == len(task.batches.shapes) > 1
    assert {stock.shape for stock in source.examples(first)} <= shapes


def test_each_run_of_a_pack_gets_the_batches_of_its_seed(toy, tmp_path):
    tasks = [task_of(toy(seed=seed, **{"data.buckets": 2}), tmp_path) for seed in (1, 2)]
    source, pick = Feed(tasks, tasks[0].blueprint.mesh, 80), jax.jit(jax.vmap(Stock.at, (0, None)))
    for step in range(80):
        wanted = [task.batch(step)[1]["target"] for task in tasks]
        np.testing.assert_array_equal(pick(source.at(step)[1], step)["target"], wanted)


@pytest.mark.parametrize(("most_bytes", "stocks"), [(2**23, 2), (200_000, 17), (1, 50)])
def test_steps_share_a_stock_as_far_as_its_size_allows(tmp_path, monkeypatch, most_bytes, stocks):
    monkeypatch.setattr(feed, "_MOST_BYTES", most_bytes)
    task = task_of(preset("adding"), tmp_path)
    assert sum(x.nbytes for x in task.batch(0)[1].values()) == 54_400
    source = Feed([task], task.blueprint.mesh, 50)
    sent = [source.at(step)[1] for step in range(50)]
    assert len(set(map(id, sent))) == stocks
    assert all(isinstance(x, jax.Array) for x in jax.tree.leaves(sent))
