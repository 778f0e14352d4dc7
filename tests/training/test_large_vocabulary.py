import itertools
import json
import math
import re

import jax
import numpy as np
import pytest

from gru_research import Dropout, load, train
from gru_research.core.mesh import place_batch
from gru_research.data.tokenizers import TOKENIZERS
from gru_research.data.vocabulary import Vocabulary
from gru_research.models import search
from gru_research.training import working_set
from gru_research.training.programs import Programs
from gru_research.training.update import Update, step_hyperparameters

needs_devices = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
PARTITIONED = {"output.kind": "partitioned", "output.partition_size": 19, "data.batch_size": 2, "train.valid_every": 0}


def losses(workdir):
    return [json.loads(line)["loss"] for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def test_partitions_leave_other_rows_alone_and_resume_on_any_mesh(toy, bare, tmp_path):
    moved, tables = [], []

    def watch(run, row, state):
        moved.append((run.task.partition_of(row["step"] - 1).rows["target"], np.array(state.params["output/table"])))
        tables.append(np.array(state.params["output/table"]))
        if run.task.partition_of(row["step"] - 1).steps.stop == row["step"]:
            # Absent rows are averaged too, as under the exact softmax. See the test of averaging for the weights.
            wanted = np.average(tables, axis=0, weights=[math.comb(step + 9, 9) for step in range(len(tables))])
            np.testing.assert_allclose(state.averaged["output/table"], wanted, atol=1e-5)

    config = toy(**PARTITIONED, **bare, **{"train.log_every": 1})
    results = train(config, tmp_path / "whole", watch)
    assert results["partitions"] > 20 and len({tuple(rows) for rows, _ in moved}) > 1
    for (_, before), (rows, after) in itertools.pairwise(moved):
        assert np.flatnonzero((before != after).any(1)).tolist() == rows.tolist()

    train(config.override({"train.steps": 7}), tmp_path / "parts")
    train(config.override({"train.steps": 13}), tmp_path / "parts")
    if jax.default_backend() == "cpu":
        assert losses(tmp_path / "parts") == losses(tmp_path / "whole")[:13]
    resumed = train(config.override({"mesh.vocab": min(3, jax.device_count())}), tmp_path / "parts")
    assert resumed["valid_loss"] == pytest.approx(results["valid_loss"], rel=1e-3)
    np.testing.assert_allclose(losses(tmp_path / "parts"), losses(tmp_path / "whole"), rtol=1e-3)


@pytest.mark.parametrize("kind", ["hierarchical", "nce", "adaptive"])
def test_each_baseline_trains_decodes_and_joins_an_ensemble(toy, toy_run, tmp_path, kind):
    changes = {"output.head_size": 8, "output.noise_samples": 16, "model.attention": "after", "model.cell": "min_gru"}
    every = {"train.log_every": 100, "train.valid_every": 0, "train.checkpoint_every": 1000}
    results = train(toy(**changes, **every, **{"output.kind": kind, "train.steps": 300}), tmp_path)
    assert results["valid_perplexity"] < 4 and results["test_bleu"] > 10
    if kind == "adaptive":
        both = load([tmp_path, toy_run], weights=[1, 3])
        assert both.translate(["s3 s7 s1"], shortlist=(4, 2)) == ["t3 t7 t1"]


def collectives(compiled):
    """The elements in the largest array that any collective of a program yields."""
    lines = re.findall(
        r"= (.*?) (?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)\S*\(", compiled.as_text()
    )
    return max(
        math.prod(map(int, filter(None, shape.split(","))))
        for line in lines
        for shape in re.findall(r"\[([\d,]*)\]", line)
    )


@needs_devices
def test_no_device_gathers_a_table_or_logits_in_training_search_or_a_switch_of_partition(toy, task_of):
    words, config = 100_003, toy(**{"mesh.vocab": 4, "output.label_smoothing": 0.1})
    vocabulary = Vocabulary(TOKENIZERS["space"](), [""] * words, np.ones(words))
    task = task_of(config)
    task.vocabularies = vocabulary, vocabulary
    mesh, model_def = task.mesh, task.model_def
    update, ids = Update(task, ["loss", "weight"], Programs()), np.ones((16, 8), np.int32)
    state, whole_bytes = update.shapes, 4 * model_def.size

    step = (
        jax.jit(update.step)
        .lower(state, place_batch({"source": ids, "target": ids}, mesh), step_hyperparameters(config))
        .compile()
    )
    assert collectives(step) <= ids.size * config.model.hidden_size
    assert step.memory_analysis().argument_size_in_bytes < 0.26 * 4 * whole_bytes

    plan = search.SearchSettings(((model_def, Dropout()),), "probability", 2, 8, 0, 1.0)
    found = search.search.lower(
        plan, [[model_def.shapes]], np.ones(1, np.float32), search.Sources(ids, ids[:, 0], None)
    ).compile()
    assert collectives(found) <= ids.size * config.model.hidden_size
    assert found.memory_analysis().temp_size_in_bytes < 16 * 2 * words * 4

    tables, rows = (
        {"target": {0: model_def.shapes["output/table"]}},
        {"target": np.arange(64, dtype=np.int32)},
    )
    taken = working_set.take_rows.lower(mesh, tables, rows)
    for program in (taken, working_set.put_rows.lower(mesh, tables, rows, taken.out_info)):
        assert collectives(program.compile()) <= 64 * config.model.hidden_size


def test_a_tied_smoothed_model_trains_on_its_partitions_corrected_logits(toy, task_of):
    changes = {"model.tie_embeddings": True, "output.label_smoothing": 0.1, "output.group_by_vocabulary": True}
    task = task_of(toy(**PARTITIONED | changes | {"output.partition_size": 12}))
    steps, rng = range(task.batches_per_epoch()), np.random.default_rng(0)
    rows, batch = task.partition_of(5).rows, task.batch(5)
    shares = np.mean([np.isin(rows["target"], task.partition_of(step).rows["target"]) for step in steps], axis=0)
    arrays = {name: rng.normal(0, 0.3, x.shape).astype(x.dtype) for name, x in task.model_def.shapes.items()}
    arrays |= {name: arrays[name][:16] for name in task.model_def.tables}

    @jax.jit
    def run(arrays):
        model = task.model_def.bind(arrays)
        return model.hidden(batch, Dropout(0)), model.loss(batch, Dropout(0), 0.1)

    hidden, loss = jax.device_get(run(arrays))
    logits = hidden @ arrays["target_embedding"][:12].T + arrays["output/word_bias"][:12] - np.log(shares)
    labels = 0.9 * np.eye(12)[batch["target"]] + 0.1 / shares / (1 / shares).sum()
    log_probs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    assert shares.min() < 0.9 and loss == pytest.approx(-(labels * log_probs)[batch["target"] != 0].sum(), rel=1e-4)
    assert "log_shares" not in task_of(toy(**PARTITIONED, **{"output.correct_partitions": False})).batch(0)
