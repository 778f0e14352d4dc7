"""Partitioned training: the step sees only the current partition's rows, so its cost is flat in the vocabulary.

Those rows of the embeddings, the output layer, their average and their optimiser slots are copied out when a
partition starts, and copied back when it ends. Rows outside a partition are not touched at all.
"""

import functools

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from gru_research.core.mesh import VOCAB, Shards, on_each_device
from gru_research.data.partitions import Partition
from gru_research.models.blueprint import Params
from gru_research.models.seq2seq import vocabulary_side
from gru_research.training.update import State

Tables = dict[str, Params]
Rows = dict[str, np.ndarray | Array]

_NOWHERE = np.iinfo(np.int32).max
_SPECS = PartitionSpec(VOCAB), PartitionSpec()


def _by_side(function: functools.partial, rows: Rows, *tables: Tables) -> Tables:
    return jax.tree.map_with_path(lambda path, *xs: function(rows[str(vocabulary_side(path[-1].key))], *xs), *tables)


def _take(shards: Shards, ids: Array, table: Array) -> Array:
    own = shards.own_rows(table, ids)
    return own if shards.count == 1 else jax.lax.psum_scatter(own, VOCAB, tiled=True)


def _put(shards: Shards, ids: Array, table: Array, part: Array) -> Array:
    whole = part if shards.count == 1 else jax.lax.all_gather(part, VOCAB, tiled=True)
    return table.at[ids - shards.first(len(table))].set(whole, mode="drop", wrap_negative_indices=False)


@functools.partial(jax.jit, static_argnums=0)
def take_rows(mesh: Mesh, tables: Tables, rows: Rows) -> Tables:
    """The given rows of each table."""
    take = functools.partial(_take, Shards(mesh.shape[VOCAB]))
    taken = on_each_device(lambda tables, rows: _by_side(take, rows, tables), mesh, _SPECS, _SPECS[0])(tables, rows)
    return jax.lax.with_sharding_constraint(taken, jax.NamedSharding(mesh, _SPECS[0]))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def put_rows(mesh: Mesh, tables: Tables, rows: Rows, parts: Tables) -> Tables:
    """`tables` with those rows replaced, in place."""
    put = functools.partial(_put, Shards(mesh.shape[VOCAB]))
    function = on_each_device(
        lambda tables, rows, parts: _by_side(put, rows, tables, parts), mesh, (*_SPECS, _SPECS[0]), _SPECS[0]
    )
    return jax.lax.with_sharding_constraint(function(tables, rows, parts), jax.NamedSharding(mesh, _SPECS[0]))


def _tables(state: State) -> Tables:
    return {copy: {k: x for k, x in arrays.items() if vocabulary_side(k)} for copy, arrays in state.copies.items()}


def _with_tables(state: State, tables: Tables) -> State:
    return state._replace(copies={copy: arrays | tables[copy] for copy, arrays in state.copies.items()})


class WorkingSet:
    """Holds the whole tables while the state holds one partition's rows."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._partition: Partition | None = None
        self._whole: Tables = {}
        self._rows: Rows = {}

    def enter(self, state: State, partition: Partition | None) -> State:
        """`state` with only the rows of `partition`, if there is one."""
        if partition is None or (self._partition and self._partition.index == partition.index):
            return state
        state, shards = self.leave(state), Shards(self._mesh.shape[VOCAB])
        self._partition, self._whole = partition, _tables(state)
        self._rows = {
            side: np.pad(ids, (0, shards.rows(len(ids)) - len(ids)), constant_values=_NOWHERE)
            for side, ids in (("source", partition.source_rows), ("target", partition.target_rows))
        }
        return _with_tables(state, take_rows(self._mesh, self._whole, self._rows))

    def leave(self, state: State) -> State:
        """`state` with its whole tables again. Nothing is lost in either direction, so this may happen at any step."""
        if self._partition is None:
            return state
        tables = put_rows(self._mesh, self._whole, self._rows, _tables(state))
        self._partition, self._whole = None, {}
        return _with_tables(state, tables)
