"""Research on gated recurrent models: write a cell, and train it fast inside a translation system.

Names load on first use, so that commands which need no JAX do not pay for importing it.
"""

import importlib
from typing import Any

_HOMES = {
    "cell": "cells.definition",
    "Cell": "cells.definition",
    "State": "cells.state",
    "Gates": "cells.gates",
    "block": "blocks.definition",
    "Block": "blocks.definition",
    "find_block": "blocks.definition",
    "Layer": "blocks.layer",
    "check_block": "models.check",
    "sigmoid": "cells.gates",
    "tanh": "cells.gates",
    "find_cell": "cells.catalogue",
    "load_cells": "cells.catalogue",
    "init_cell": "cells.parameters",
    "from_torch": "cells.exchange",
    "to_torch": "cells.exchange",
    "from_flax": "cells.exchange",
    "to_flax": "cells.exchange",
    "UserError": "core.errors",
    "Dropout": "core.noise",
    "record_backends": "recurrence.backends",
    "check_cell": "recurrence.check",
    "CellFault": "recurrence.check",
    "step": "recurrence.unroll",
    "unroll": "recurrence.unroll",
    "Recurrent": "models.recurrent",
    "Config": "training.config",
    "task": "training.task",
    "Task": "training.task",
    "Loss": "training.task",
    "optimizer": "training.optimizer",
    "schedule": "training.optimizer",
    "preset": "training.presets",
    "train": "training.trainer",
    "load": "training.loading",
    "Trained": "training.loading",
    "grid": "sweeps.points",
    "zipped": "sweeps.points",
    "product": "sweeps.points",
    "random_search": "sweeps.points",
    "Range": "sweeps.points",
    "matched": "sweeps.points",
    "run_sweep": "launchers.local",
    "probe": "probes.runs",
    "probe_sweep": "probes.sweep",
    "probe_cell": "probes.findings",
    "record_gradients": "probes.history",
    "run_search": "sweeps.adaptive",
    "write_report": "reports.files",
    "read_study": "reports.study",
    "Study": "reports.study",
    "Chart": "reports.charts",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
