"""Orbax checkpoints that open on any mesh, and that are verified when read."""

import contextlib
import json
import logging
import secrets
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from gru_research.core import cluster
from gru_research.core.errors import UserError
from gru_research.core.logs import keeping_root_logger
from gru_research.training.directory import RunDirectory

with keeping_root_logger():
    import orbax.checkpoint as ocp

Tree = dict[str, Any]
# From the step and the notes of a checkpoint to the shapes of the entries to read from it.
Wanted = Callable[[int, dict[str, Any]], Tree]

_log = logging.getLogger(__name__)
_KEPT = 2


class Checkpoint(NamedTuple):
    """The arrays of one step, and the notes saved with them."""

    step: int
    arrays: Tree
    notes: dict[str, Any]


def _holds_keys(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _name(path: Any) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _storable(arrays: Tree) -> Tree:
    """Any trees of arrays or shapes as nested dicts, with keys as their bits, and without what is empty."""

    def plain(x: Any) -> Any:
        if not _holds_keys(x):
            return x
        if isinstance(x, Array):
            return jax.random.key_data(x)
        return jax.eval_shape(jax.random.key_data, x).update(sharding=x.sharding)

    return unflatten_dict({_name(path): plain(x) for path, x in jax.tree.leaves_with_path(arrays) if x.size})


def _restored(stored: Tree, shapes: Tree) -> Tree:
    """The inverse of `_storable`."""
    flat = flatten_dict(stored)

    def leaf(path: Any, like: Any) -> Array:
        if not like.size:
            return jnp.zeros(like.shape, like.dtype, device=like.sharding)
        return jax.random.wrap_key_data(flat[_name(path)], dtype=like.dtype) if _holds_keys(like) else flat[_name(path)]

    return jax.tree.map_with_path(leaf, shapes)


@jax.jit
def _checksums(stored: Tree) -> dict[str, Array]:
    """For each entry, the wrapping sum of its bits: the same on any mesh, and with any number of spare zero rows."""

    def bits(x: Array) -> Array:
        if jnp.iscomplexobj(x):
            return bits(x.real) + bits(x.imag)
        unsigned = f"uint{8 * min(x.dtype.itemsize, 4)}"
        return (x if x.dtype == bool else jax.lax.bitcast_convert_type(x, unsigned)).sum(dtype=jnp.uint32)

    return {
        name: jnp.stack(list(map(bits, jax.tree.leaves(tree)))).sum(dtype=jnp.uint32) for name, tree in stored.items()
    }


@keeping_root_logger()
def stored_shapes(directory: RunDirectory, step: int, entry: str) -> Tree:
    """The shapes and types of what one `entry` of a checkpoint holds."""
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as reader:
        found = reader.metadata(directory.checkpoints / str(step) / "arrays").item_metadata.tree[entry]
    return {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in found.items()}


@keeping_root_logger()
def _read(directory: RunDirectory, step: int, wanted: Wanted) -> Checkpoint:
    path = directory.checkpoints / str(step)
    notes = json.loads((path / "notes" / "metadata").read_bytes())
    checksums, shapes = notes.pop("checksums"), wanted(step, notes)
    storable = _storable(shapes)
    # Tables have more or fewer spare rows on another mesh, so their shapes are not strict.
    arguments = jax.tree.map(
        lambda x: ocp.ArrayRestoreArgs(sharding=x.sharding, global_shape=x.shape, dtype=x.dtype, strict=False), storable
    )
    # Each host reads alone, without Orbax's barrier, since the damage may lie in the share of just one.
    alone = ocp.options.MultiprocessingOptions(primary_host=None, active_processes={jax.process_index()})
    with cluster.together(), ocp.Checkpointer(ocp.PyTreeCheckpointHandler(), multiprocessing_options=alone) as reader:
        arrays = reader.restore(path / "arrays", ocp.args.PyTreeRestore(storable, arguments, partial_restore=True))
    if wrong := [name for name, found in jax.device_get(_checksums(arrays)).items() if found != checksums[name]]:
        raise ValueError(f"the checksum of {wrong[0]!r} is wrong")
    return Checkpoint(step, _restored(arrays, shapes), notes)


def read_latest(directory: RunDirectory, wanted: Wanted) -> Checkpoint | None:
    """The `wanted` entries of the newest checkpoint that is whole; None if there is no checkpoint at all."""
    found = directory.checkpoint_steps()
    for step in found:
        try:
            return _read(directory, step, wanted)
        except Exception as error:  # Orbax and TensorStore report damage in many ways, plain Exception among them.
            if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
                raise
            cause = str(error.__cause__ or error).partition("\n")[0][:200]
            _log.warning(f"The checkpoint {directory.checkpoints / str(step)} is damaged ({cause}), and is skipped.")
    if found:
        raise UserError(f"No checkpoint in {directory.checkpoints} can be read. Nothing was changed.")
    return None


class CheckpointWriter:
    """Saves in the background and keeps the last two. Checkpoints after `step` were unreadable, and are set aside."""

    def __init__(self, directory: RunDirectory, step: int) -> None:
        self._directory = directory
        with cluster.together():
            for later in directory.checkpoint_steps() if directory.writes else ():
                if later > step:
                    aside = directory.path / f"damaged-{later}-{secrets.token_hex(2)}"
                    (directory.checkpoints / str(later)).rename(aside)
        options = ocp.CheckpointManagerOptions(max_to_keep=_KEPT, cleanup_tmp_directories=True, todelete_subdir=None)
        with self._explaining(), contextlib.ExitStack() as resources:
            # Orbax also logs from its background threads, so this lasts until `close`.
            resources.enter_context(keeping_root_logger())
            self._manager = ocp.CheckpointManager(directory.checkpoints, options=options)
            self._resources = resources.pop_all()

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, RuntimeError) as error:
            cause = "No space left on device" if "No space left" in str(error) else str(error).partition("\n")[0][:300]
            raise UserError(
                f"Cannot save a checkpoint in {self._directory}: {cause}. Earlier checkpoints are whole, "
                "and the same command resumes from them."
            ) from error

    def save(self, checkpoint: Checkpoint) -> None:
        """Starts saving, unless this step is saved already. The arrays may change as soon as it returns."""
        if checkpoint.step in self._manager.all_steps():
            return
        self._directory.check_lock()
        self._directory.remove_probes(checkpoint.step)
        arrays = _storable(checkpoint.arrays)
        checksums = {name: int(value) for name, value in jax.device_get(_checksums(arrays)).items()}
        items = ocp.args.Composite(
            arrays=ocp.args.PyTreeSave(arrays),
            notes=ocp.args.JsonSave(checkpoint.notes | {"checksums": checksums}),
        )
        with self._explaining():
            self._manager.save(checkpoint.step, args=items, force=True)

    def wait(self) -> None:
        """Returns when everything is on disk."""
        with self._explaining():
            self._manager.wait_until_finished()

    def close(self) -> None:
        """Waits, and stops the background threads."""
        with self._explaining(), self._resources:
            self._manager.close()
