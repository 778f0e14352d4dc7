import jax
import numpy as np
import pytest

from gru_research import preset
from gru_research.training import feed
from gru_research.training.feed import Buffer, Feed
from gru_research.training.programs import shape_of


@pytest.mark.parametrize(
    "changes", [{}, {"mesh.data": 3}, {"output.kind": "partitioned", "output.partition_size": 16}], ids=str
)
@pytest.mark.parametrize("first", [0, 37])
def test_every_step_gets_its_own_batch_and_partition(toy, task_of, changes, first):
    config = toy(**{"data.buckets": 3}, **changes)
    task, plain = task_of(config), task_of(config.override({"mesh.data": 1}))
    source, shapes, pick = Feed([task], 150), set(), jax.jit(Buffer.at)
    for step in range(first, 150):
        (partition, buffer), wanted_partition, wanted = source.at(step), plain.partition_of(step), plain.batch(step)
        assert (partition and partition.steps) == (wanted_partition and wanted_partition.steps)
        for name, x in jax.device_get(pick(buffer, step)).items():
            np.testing.assert_array_equal(x, np.pad(wanted[name], ((0, len(x) - len(wanted[name])), (0, 0))))
        shapes.add(shape_of(buffer))
    assert len(shapes) == len(task._batches.shapes) > 1
    assert set(map(shape_of, source.of_each_shape(first))) <= shapes


def test_each_run_of_a_pack_gets_the_batches_of_its_seed(toy, task_of):
    tasks = [task_of(toy(seed=seed, **{"data.buckets": 2})) for seed in (1, 2)]
    source, pick = Feed(tasks, 80), jax.jit(jax.vmap(Buffer.at, (0, None)))
    for step in range(80):
        wanted = [task.batch(step)["target"] for task in tasks]
        np.testing.assert_array_equal(pick(source.at(step)[1], step)["target"], wanted)


@pytest.mark.parametrize(("most_bytes", "buffers"), [(2**23, 2), (200_000, 17), (1, 50)])
def test_steps_share_a_buffer_as_far_as_its_size_allows(task_of, monkeypatch, most_bytes, buffers):
    monkeypatch.setattr(feed, "_MOST_BYTES", most_bytes)
    task = task_of(preset("adding"))
    assert sum(x.nbytes for x in task.batch(0).values()) == 54_400
    source = Feed([task], 50)
    sent = [source.at(step)[1] for step in range(50)]
    assert len(set(map(id, sent))) == buffers
    assert all(isinstance(x, jax.Array) for x in jax.tree.leaves(sent))


def test_a_task_may_fill_one_array_again_for_each_batch(task_of):
    task, reused = task_of(preset("adding")), np.zeros(2)
    task.batch = lambda step: np.add(step, [0, 1], out=reused)
    source = Feed([task], 3)
    assert [source.at(step)[1].at(step).tolist() for step in range(3)] == [[0, 1], [1, 2], [2, 3]]
