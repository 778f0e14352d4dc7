# The public names. Editors read their types from here, and `__init__.py` where to find them.

from gru_research.blocks.definition import Block, block, find_block
from gru_research.blocks.layer import Layer
from gru_research.cells.catalogue import find_cell, load_cells
from gru_research.cells.definition import Cell, cell
from gru_research.cells.exchange import from_flax, from_torch, to_flax, to_torch
from gru_research.cells.gates import Gates, sigmoid, tanh
from gru_research.cells.parameters import init_cell
from gru_research.cells.state import State
from gru_research.core.cluster import join as join_cluster
from gru_research.core.errors import UserError
from gru_research.core.noise import Dropout
from gru_research.core.runtime import prepare_process
from gru_research.evaluation.alignment.aligner import align as align_documents
from gru_research.evaluation.alignment.aligner import check as check_pairs
from gru_research.evaluation.alignment.aligner import match as match_sentences
from gru_research.evaluation.bleu import corpus_bleu
from gru_research.launchers.local import run_sweep
from gru_research.models.check import check_block
from gru_research.models.recurrent import Recurrent
from gru_research.probes.findings import examine, probe_cell
from gru_research.probes.history import record_gradients
from gru_research.probes.plots import gradient_figure
from gru_research.probes.recording import record
from gru_research.probes.runs import probe
from gru_research.probes.sweep import probe_sweep
from gru_research.recurrence.backends import record_backends
from gru_research.recurrence.check import CellFault, check_cell
from gru_research.recurrence.unroll import step, unroll
from gru_research.reports.charts import Chart
from gru_research.reports.files import write_report
from gru_research.reports.study import Study, read_study
from gru_research.sweeps.adaptive import run_search
from gru_research.sweeps.points import Range, grid, matched, product, random_search, zipped
from gru_research.training.config import Config
from gru_research.training.loading import Trained, load
from gru_research.training.optimizer import optimizer, schedule
from gru_research.training.presets import preset
from gru_research.training.task import Loss, Task, find_task, task
from gru_research.training.trainer import train

__all__ = [
    "Block",
    "Cell",
    "CellFault",
    "Chart",
    "Config",
    "Dropout",
    "Gates",
    "Layer",
    "Loss",
    "Range",
    "Recurrent",
    "State",
    "Study",
    "Task",
    "Trained",
    "UserError",
    "align_documents",
    "block",
    "cell",
    "check_block",
    "check_cell",
    "check_pairs",
    "corpus_bleu",
    "examine",
    "find_block",
    "find_cell",
    "find_task",
    "from_flax",
    "from_torch",
    "gradient_figure",
    "grid",
    "init_cell",
    "join_cluster",
    "load",
    "load_cells",
    "match_sentences",
    "matched",
    "optimizer",
    "prepare_process",
    "preset",
    "probe",
    "probe_cell",
    "probe_sweep",
    "product",
    "random_search",
    "read_study",
    "record",
    "record_backends",
    "record_gradients",
    "run_search",
    "run_sweep",
    "schedule",
    "sigmoid",
    "step",
    "tanh",
    "task",
    "to_flax",
    "to_torch",
    "train",
    "unroll",
    "write_report",
    "zipped",
]
