"""The attention maps of a translation run's samples."""

import logging
from typing import Any

from gru_research.core.errors import UserError
from gru_research.data.vocabulary import Vocabulary
from gru_research.reports.comparable import UNUSED
from gru_research.reports.record import Record

_log = logging.getLogger(__name__)


def attention_maps(run: Record) -> tuple[list[Any], str]:
    """A map for each sample translation, or why there are none."""
    if not (samples := run.results.get("samples")) or run.settings["model.attention"] in ("none", UNUSED):
        return [], ""
    from gru_research.training.loading import load

    try:
        sources, translations = ([sample[side] for sample in samples] for side in ("source", "translation"))
        model = load(run.directory.path, mesh_vocab=1)
        maps = model.attention(sources, translations)
    except UserError as error:
        _log.warning(f"No attention maps: {error}")
        return [], str(error)

    def shown(pieces: list[str], vocabulary: Vocabulary) -> list[str]:
        # Without the marks that tell how pieces join, which many fonts lack.
        return [*(vocabulary.detokenize([piece]) for piece in pieces[:-1]), pieces[-1]]

    return [
        each._replace(
            source=shown(each.source, model.source_vocabulary), target=shown(each.target, model.target_vocabulary)
        )
        for each in maps
    ], ""
