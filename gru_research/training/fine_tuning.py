"""`train.init_from`: a run that starts from another's best parameters."""

import logging

import jax

from gru_research.core.errors import UserError
from gru_research.models.model_def import Params
from gru_research.training import checkpoints
from gru_research.training.config import Config
from gru_research.training.directory import RunDirectory
from gru_research.training.task import Task

_log = logging.getLogger(__name__)


def files_for(config: Config, directory: RunDirectory | None) -> RunDirectory | None:
    """The run whose vocabularies a task uses: its own once it has been saved, or else the one that it starts from."""
    if directory and directory.exists() and directory.checkpoint_steps():
        return directory
    if not config.train.init_from:
        return None
    origin = RunDirectory(config.train.init_from)
    if not origin.exists() or not origin.checkpoint_steps():
        raise UserError(f"train.init_from={config.train.init_from} must be a run that has a checkpoint, and is not.")
    return origin


def origin_fingerprint(config: Config) -> str:
    """Identifies the parameters that `train.init_from` gives now. Empty if there are none."""
    origin = RunDirectory(config.train.init_from or ".")
    return origin.checksum("best") if config.train.init_from and origin.checkpoint_steps() else ""


def taken_arrays(task: Task) -> Params:
    """Those of the origin's best arrays that have the name and the shape of one in the model, if the task agrees."""
    config, model_def = task.config, task.model_def
    if not config.train.init_from:
        return {}
    origin, whole = RunDirectory(config.train.init_from), jax.NamedSharding(model_def.mesh, jax.P())

    def fits(name: str, theirs: jax.ShapeDtypeStruct) -> bool:
        ours = model_def.shapes.get(name)
        if ours is None or ours.dtype != theirs.dtype or not task.takes_from(origin, name):
            return False
        if name not in model_def.tables:
            return ours.shape == theirs.shape
        # A table's spare rows depend on the mesh.
        spare = len(theirs) - model_def.tables[name].words
        return ours.shape[1:] == theirs.shape[1:] and 0 <= spare < 8 * origin.identity().config.mesh.vocab

    def wanted(step: int, notes: object) -> checkpoints.Tree:
        # The whole entry is read, since its checksum covers all of it.
        entry = origin.best_entry(step)
        theirs = checkpoints.stored_shapes(origin, step, entry)
        fitting[:] = [name for name, x in theirs.items() if fits(name, x)]
        return {
            entry: {
                name: model_def.shapes[name] if name in fitting else x.update(sharding=whole)
                for name, x in theirs.items()
            }
        }

    fitting: list[str] = []
    found = checkpoints.read_latest(origin, wanted)
    assert found is not None
    (arrays,) = found.arrays.values()
    taken = [name for name in model_def.trained if name in fitting]
    if not taken:
        raise UserError(
            f"No parameter of {origin} fits this model, by name and shape. Give the settings of its model again, such "
            "as model.cell and model.hidden_size."
        )
    _log.info(f"Took from {origin}: {', '.join(taken)}.")
    if fresh := [name for name in model_def.trained if name not in fitting]:
        _log.warning(f"Not taken, since {origin} has none that fits, and so fresh: {', '.join(fresh)}.")
    return {name: arrays[name] for name in fitting}
