"""Decides whether a config may train in a directory, from settings and code alone."""

import logging

from gru_research.core.errors import UserError
from gru_research.training import fine_tuning
from gru_research.training.config import Config
from gru_research.training.definition import Definition, Traced, inheriting, refuse_unread
from gru_research.training.directory import UNCHANGED, Identity, RunDirectory

_log = logging.getLogger(__name__)


def define_run(
    config: Config, directory: RunDirectory, traced: Traced | None = None, in_sweep: bool = False
) -> tuple[Definition, Identity | None]:
    """The run that `config` stands for in `directory`, and the identity that is stored there.

    The settings of a run `in_sweep` were checked with those of the other points, for whose tasks some may be meant.
    """
    stored = directory.identity() if directory.exists() else None
    if stored and stored.inherited:
        config = inheriting(config, stored)
        kept = ", ".join(f"{key}={value}" for key, value in stored.inherited.items())
        _log.warning(f"{directory} began under an earlier release, whose settings it keeps: {kept}.")
    definition = Definition(config, fine_tuning.files_for(config, directory), traced)
    check_directory(definition, directory, stored)
    if not in_sweep:
        # The command that started a stored run keeps working, whatever it gave.
        ours, theirs = config.flat(), stored.config.flat() if stored else {}
        unread = [key for key in definition.given if key in definition.unread and theirs.get(key) != ours[key]]
        refuse_unread(unread, [config.data.task])
        definition.warn_of_idle()
    return definition, stored


def check_directory(definition: Definition, directory: RunDirectory, stored: Identity | None) -> None:
    """Refuses a directory that holds something other than this run."""
    if not stored:
        directory.check_free(definition.kind.file_names)
    elif difference := definition.difference(stored):
        raise UserError(f"{directory} holds a run with {difference}. {UNCHANGED}")
