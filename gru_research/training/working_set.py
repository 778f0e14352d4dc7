"""Partitioned training: the step sees only the current partition's rows, so its cost is flat in the vocabulary.

Those rows of the word tables, of their average and of the optimiser's state are copied out when a partition starts,
and copied back when it ends. Rows outside a partition are not trained, but their average goes on towards them.
"""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from gru_research.core.mesh import VOCAB, Shards, on_each_device
from gru_research.models.model_def import ModelDef, Params
from gru_research.training.state import TrainState, average_keeps, table_at
from gru_research.training.task import ActiveRows

# For each vocabulary: the arrays that have its rows, by their position among the leaves of the state; some row ids.
Tables = dict[str, dict[int, Array]]
RowIds = Mapping[str, np.ndarray | Array]

_NOWHERE = np.iinfo(np.int32).max
_SPECS = PartitionSpec(VOCAB), PartitionSpec()


def _by_vocabulary(function: functools.partial, rows: RowIds, *tables: Tables) -> Tables:
    return jax.tree.map_with_path(lambda path, *xs: function(rows[path[0].key], *xs), *tables)


def _take(shards: Shards, ids: Array, table: Array) -> Array:
    own = shards.own_rows(table, ids)
    return own if shards.count == 1 else jax.lax.psum_scatter(own, VOCAB, tiled=True)


def _put(shards: Shards, ids: Array, table: Array, part: Array) -> Array:
    whole = part if shards.count == 1 else jax.lax.all_gather(part, VOCAB, tiled=True)
    return table.at[ids - shards.first(len(table))].set(whole, mode="drop", wrap_negative_indices=False)


@functools.partial(jax.jit, static_argnums=0)
def take_rows(mesh: Mesh, tables: Tables, rows: RowIds) -> Tables:
    """The given rows of each table."""
    take = functools.partial(_by_vocabulary, functools.partial(_take, Shards(mesh.shape[VOCAB])))
    taken = on_each_device(take, mesh, (_SPECS[1], _SPECS[0]), _SPECS[0])(rows, tables)
    return jax.lax.with_sharding_constraint(taken, jax.NamedSharding(mesh, _SPECS[0]))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def put_rows(mesh: Mesh, tables: Tables, rows: RowIds, parts: Tables) -> Tables:
    """`tables` with those rows replaced, in place."""
    put = functools.partial(_by_vocabulary, functools.partial(_put, Shards(mesh.shape[VOCAB])))
    replaced = on_each_device(put, mesh, (_SPECS[1], _SPECS[0], _SPECS[0]), _SPECS[0])(rows, tables, parts)
    return jax.lax.with_sharding_constraint(replaced, jax.NamedSharding(mesh, _SPECS[0]))


@functools.partial(jax.jit, donate_argnums=0)
def _averaged_on(averages: Params, params: Params, decay: float, first: int, end: int) -> Params:
    """The `averages` after the updates from `first` to `end`, had those left `params` as they are."""
    keep = jax.lax.fori_loop(first, end, lambda step, keep: keep * average_keeps(decay, step), jnp.float32(1))
    return jax.tree.map(lambda average, x: x + keep.astype(x.dtype) * (average - x), averages, params)


def _with_tables(state: TrainState, tables: Tables) -> TrainState:
    leaves, structure = jax.tree.flatten(state)
    for arrays in tables.values():
        for position, x in arrays.items():
            leaves[position] = x
    return jax.tree.unflatten(structure, leaves)


class WorkingSet:
    """Holds the whole tables while the state holds one partition's rows.

    Args:
        model_def: The model.
        average_decay: That of the average of the rows outside a partition. 0: their average pauses.
    """

    def __init__(self, model_def: ModelDef, average_decay: float) -> None:
        self._model_def, self._mesh, self._average_decay = model_def, model_def.mesh, average_decay
        self._partition: ActiveRows | None = None
        self._whole: Tables = {}
        self._rows: RowIds = {}

    def _tables(self, state: TrainState) -> Tables:
        tables: Tables = {}
        for position, (path, x) in enumerate(jax.tree.leaves_with_path(state)):
            if name := table_at(path, x, state.params, self._model_def):
                tables.setdefault(self._model_def.tables[name].vocabulary, {})[position] = x
        return tables

    def enter(self, state: TrainState, partition: ActiveRows | None, step: int) -> TrainState:
        """`state` with only the rows of `partition`, if there is one, for the update `step`."""
        if partition is None or (self._partition and self._partition.steps == partition.steps):
            return state
        state, shards = self.leave(state), Shards(self._mesh.shape[VOCAB])
        self._partition = partition
        self._rows = {
            vocabulary: np.pad(ids, (0, shards.rows(len(ids)) - len(ids)), constant_values=_NOWHERE)
            for vocabulary, ids in partition.rows.items()
        }
        taken = take_rows(self._mesh, self._tables(state), self._rows)
        # All at once and in advance, so that it does not matter where in the partition a run is saved.
        if self._average_decay and step == partition.steps.start:
            state = self._with_absent_rows_averaged(state, partition.steps)
        self._whole = self._tables(state)
        return _with_tables(state, taken)

    def _with_absent_rows_averaged(self, state: TrainState, steps: range) -> TrainState:
        """A rare word is present for a few steps only. Were its average to pause, it would stay almost untrained."""
        assert state.averaged is not None
        tables = ({name: arrays[name] for name in self._model_def.tables} for arrays in (state.averaged, state.params))
        moved = _averaged_on(*tables, self._average_decay, steps.start, steps.stop)
        return state._replace(averaged=state.averaged | moved)

    def leave(self, state: TrainState) -> TrainState:
        """`state` with its whole tables again. Nothing is lost in either direction, so this may happen at any step."""
        if self._partition is None:
            return state
        tables = put_rows(self._mesh, self._whole, self._rows, self._tables(state))
        self._partition, self._whole = None, {}
        return _with_tables(state, tables)
