"""What does each published cell learn, at the same size as the others and as a Transformer?

Command:  GRU_RESEARCH_DATA=FOLDER python experiments/catalogue.py --workdir=DIR
Hardware: one CPU core (AMD EPYC)
"""

import argparse
import os
import statistics
from pathlib import Path
from typing import Any

import gru_research as gr
from gru_research.training.presets import preset_settings

gr.load_cells(Path(__file__).parents[1] / "examples" / "transformer.py")

CELLS = (
    *("gru", "lstm", "indrnn", "janet", "cornn", "lem", "multiplicative_lstm", "mogrifier_lstm", "projected_lstm"),
    *("on_lstm", "slstm", "sru", "min_gru", "rg_lru", "lru", "mlstm", "deltanet"),
)
GATED = {"model.block": "gated", "model.layers": 1}
MODELS: dict[str, dict[str, Any]] = {
    **{cell: GATED | {"model.cell": cell} for cell in CELLS},
    "deltanet, most_beta=2": GATED | {"model.cell": "deltanet", "model.cell_options.most_beta": 2},
    # One layer of attention cannot look up what followed a key.
    "transformer": {"model.block": "transformer", "model.layers": 2, "model.block_options.context": 64},
}
