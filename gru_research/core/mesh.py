"""Several devices: sentences are split over the `data` axis, and words over the `vocab` axis."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from gru_research.core.errors import UserError
from gru_research.core.settings import Settings, setting

DATA, VOCAB = "data", "vocab"


@dataclasses.dataclass
class MeshConfig(Settings):
    """How one run is spread over devices. A checkpoint resumes on any other mesh."""

    data: int = setting(1, "Devices that share each batch.", least=1, role="free")
    vocab: int = setting(
        1, "Devices that share the embeddings and the output layer.", least=1, role="free", topic="words"
    )

    def build(self) -> Mesh:
        """The mesh over the first `data * vocab` devices."""
        devices, needed = jax.devices(), self.data * self.vocab
        asked = f"mesh.data={self.data} times mesh.vocab={self.vocab} is {needed} device(s)"
        if needed > len(devices):
            raise UserError(f"{asked}, but JAX sees {len(devices)}.")
        if jax.process_count() > 1 and needed != len(devices):
            raise UserError(f"{asked}, but a run on several hosts must use all {len(devices)}.")
        return Mesh(np.array(devices[:needed]).reshape(self.data, self.vocab), (DATA, VOCAB))


def one_abstract_device() -> Any:
    """A mesh on which to find a model's shapes. It opens no device, which the workers of a sweep will need."""
    return AbstractMesh((1, 1), (DATA, VOCAB))


def place(tree: Any, mesh: Mesh, specs: Any) -> Any:
    """Host arrays, sent to the devices of `mesh` as a spec or a tree of them says. Each host sends only its share."""
    if mesh.size == 1:
        return jax.device_put(tree)

    def send(spec: PartitionSpec, x: Any) -> Array:
        x = np.asarray(x, jax.dtypes.canonicalize_dtype(np.result_type(x)))
        return jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec), x.__getitem__)

    return jax.tree.map(send, jax.tree.broadcast(specs, tree), tree)


class Whole(NamedTuple):
    """A `value` in a batch that belongs to no row. Every device gets all of it."""

    value: Any


def _is_whole(x: Any) -> bool:
    return isinstance(x, Whole)


def rows_of(batch: Any) -> int:
    """The first axis of a batch's largest array."""
    shape = max((np.shape(x) for x in jax.tree.leaves(batch, _is_whole) if not _is_whole(x)), key=math.prod)
    return shape[0] if shape else 1


def batch_specs(batch: Any, mesh: Mesh) -> Any:
    """Splits a batch's rows over the `data` axis, if they divide. Arrays without those rows stay whole."""
    rows = rows_of(batch)

    def spec(x: Any) -> Any:
        if _is_whole(x):
            return Whole(PartitionSpec())
        return PartitionSpec(DATA) if rows % mesh.shape[DATA] == 0 and np.shape(x)[:1] == (rows,) else PartitionSpec()

    return jax.tree.map(spec, batch, is_leaf=_is_whole)


def pad_rows(batch: Any, mesh: Mesh) -> Any:
    """`batch` with as many more rows of zeros as make it divide over the `data` axis."""

    def pad(x: np.ndarray) -> np.ndarray:
        return np.pad(x, [(0, -len(x) % mesh.shape[DATA])] + [(0, 0)] * (x.ndim - 1))

    return batch if mesh.shape[DATA] == 1 else jax.tree.map(pad, batch)


def place_batch(batch: Any, mesh: Mesh) -> Any:
    """Sends a batch to the devices, by its `batch_specs`."""
    return place(batch, mesh, batch_specs(batch, mesh))


def on_each_device(function: Any, mesh: Mesh, in_specs: Any, out_specs: Any) -> Any:
    """`function` as it sees one device's share, with its collectives written out."""
    if mesh.size == 1:
        return function
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


@jax.custom_jvp
def _sum_of_shares(x: Array) -> Array:
    return lax.psum(x, VOCAB)


# Every shard goes on with the same sum and gets the whole cotangent back, so each keeps it for its own share.
_sum_of_shares.defjvp(lambda primals, tangents: (_sum_of_shares(primals[0]), tangents[0]))


@dataclasses.dataclass(frozen=True)
class Shards:
    """The `vocab` axis, seen from inside `on_each_device`. With one shard nothing is exchanged."""

    count: int = 1

    def rows(self, words: int) -> int:
        """Rows of a table for `words` words: they divide evenly, and suit matrix units. Spare rows stay zero."""
        return words + -words % math.lcm(8, self.count)

    def pad(self, table: Array) -> Array:
        """`table` with its spare rows."""
        return jnp.pad(table, [(0, self.rows(len(table)) - len(table))] + [(0, 0)] * (table.ndim - 1))

    def first(self, local_rows: int) -> Array | int:
        """The id of this shard's first word."""
        return lax.axis_index(VOCAB) * local_rows if self.count > 1 else 0

    def sum(self, x: Any) -> Any:
        """The sum over shards."""
        return jax.tree.map(_sum_of_shares, x) if self.count > 1 else x

    def max(self, x: Array) -> Array:
        """The maximum over shards."""
        return lax.pmax(x, VOCAB) if self.count > 1 else x

    def join(self, x: Array) -> Array:
        """Every shard's `x`, side by side on the last axis."""
        return lax.all_gather(x, VOCAB, axis=x.ndim - 1, tiled=True) if self.count > 1 else x

    def own_rows(self, table: Array, ids: Array) -> Array:
        """The rows `ids` that this shard holds, and zeros for the rest."""
        return table.at[ids - self.first(len(table))].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    def look_up(self, table: Array, ids: Array) -> Array:
        """The rows `ids` of the whole table."""
        return self.sum(self.own_rows(table, ids))
