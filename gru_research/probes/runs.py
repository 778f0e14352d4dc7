"""`probe`: every probe on a stored run."""

import dataclasses
import logging
import math
from typing import Any

from gru_research.cells.catalogue import load_cells
from gru_research.core import fingerprints
from gru_research.core.arguments import checked
from gru_research.core.errors import UserError
from gru_research.core.runtime import explaining_memory
from gru_research.core.text import PathLike
from gru_research.probes.curves import Flow, Snapshot, jsonable
from gru_research.probes.findings import LayerFindings, examine
from gru_research.probes.gradient import gradient_by_lag
from gru_research.probes.model import PORTABLE, ProbedModel
from gru_research.probes.options import SEQUENCES, NothingToProbe, ProbeOptions
from gru_research.probes.stored import read_history
from gru_research.training.directory import RunDirectory
from gru_research.training.fine_tuning import origin_fingerprint
from gru_research.training.loading import StoredRun

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class RunFindings:
    """What the probes found in a run's recurrent layers.

    Attributes:
        parameters: Which of the run's parameters were probed.
        changes: The surgery, and any input other than the run's own, in words.
        loss: The mean loss whose gradient was taken.
        layers: By name. Their gradients leave attention out.
        top: The name of the top layer's forward direction: for translation, the encoder's.
        with_attention: The gradients with attention, by layer; empty for a model that has none.
        history: The top layer's gradient by step: at 0, and wherever `record_gradients` saved it.
        layer_words: The pieces of the sentence in each layer's `first_sequence`.
    """

    cell: str
    parameters: str
    changes: list[str]
    sequences: int
    loss: float
    layers: dict[str, LayerFindings]
    top: str
    with_attention: dict[str, Flow]
    history: dict[int, Snapshot]
    layer_words: dict[str, list[str]]

    @property
    def words(self) -> list[str]:
        """Those of the top layer."""
        return self.layer_words[self.top]

    @property
    def gradient(self) -> Flow:
        """That of the top layer's forward direction."""
        return self.layers[self.top].gradient

    @property
    def title(self) -> str:
        """One line that says what was probed."""
        return ", ".join([self.cell, f"{self.parameters} parameters", *self.changes])

    def to_json(self) -> dict[str, Any]:
        """Plain data, with the top layer's gradient at the top level."""
        head = {name: getattr(self, name) for name in ("cell", "parameters", "changes", "sequences", "loss", "top")}
        attending = {name: jsonable(flow.total) for name, flow in self.with_attention.items()}
        return {
            **jsonable(head),
            "lag": list(range(len(self.gradient.total.log10))),
            **jsonable(self.gradient.total),
            "layers": {name: x.to_json() | {"with_attention": attending.get(name)} for name, x in self.layers.items()},
            "history": [{"step": step} | snapshot.to_json() for step, snapshot in self.history.items()],
        }


@checked
def probe(workdir: PathLike, *, cells: PathLike | None = None, **options: Any) -> RunFindings:
    """Runs every probe on a run. Nothing is written.

    Args:
        workdir: The run.
        cells: The file that defines the run's own cell and task, unless they are defined already.
        **options: `parameters`, `clamp`, `stop_gradient`, `pairs`, `sequences`, `length`, `jacobian_steps` and
            `exponents`, as `ProbeOptions` describes them.
    """
    chosen, directory = ProbeOptions.of(options), RunDirectory(workdir)
    if not directory.exists() and directory.runs():
        raise UserError(f"{directory} holds a sweep. Name one of its runs, or call probe_sweep.")
    if cells:
        load_cells(cells)
    return probe_run(directory, chosen)


def probe_run(directory: RunDirectory, options: ProbeOptions) -> RunFindings:
    """`probe`, once the user's code is loaded."""
    run = StoredRun(directory.path)
    if options.length is not None and "length" not in run.kind.setting_topics:
        raise UserError(f"The {run.kind.name} task has no data.length, as adding and copy have, to probe at another.")
    if options.parameters != "initial" and not directory.checkpoint_steps():
        raise NothingToProbe(f"{directory} has no checkpoint yet.")
    with explaining_memory("Probe fewer --sequences, or a shorter --length."), fingerprints.revision(run.revision):
        findings = _findings(run, options)
    if not math.isfinite(findings.loss):
        _log.warning("The loss is not finite on these sequences, so neither is its gradient.")
    # What training recorded is about the unchanged model on the default batch.
    if not options.changes and options.sequences == SEQUENCES:
        findings.history.update(read_history(directory))
    return findings


def _findings(run: StoredRun, options: ProbeOptions) -> RunFindings:
    task = run.task(PORTABLE | ({} if options.length is None else {"data.length": options.length}))
    batch = task.probe_batch(options.sequences, options.pairs)
    model, history = ProbedModel(task, batch, options.clamp, options.cuts), {}

    # The parameters that a fine-tuned run started from are known only while their run is unchanged.
    if origin_fingerprint(run.config) == run.identity.origin:
        arrays = model.initial_arrays()
        history[0] = (recorded := model.record(arrays)).snapshot()
    elif options.parameters == "initial":
        raise UserError(f"{run.config.train.init_from}, from which {run.directory} started, has changed or gone.")
    if options.parameters != "initial":
        arrays = run.arrays(task.model_def, options.parameters)
        recorded = model.record(arrays)

    loss, recording, attending = recorded
    layers = examine(recording, options.jacobian_steps, options.exponents)
    words = {name: list(batch.words) for name in layers}
    for part, own_batch in batch.parts.items():
        own = ProbedModel(task, own_batch, options.clamp, options.cuts).record(arrays).recording
        for name, found in examine(own, options.jacobian_steps, options.exponents).items():
            layers[f"{part}/{name}"], words[f"{part}/{name}"] = found, list(own_batch.words)
    return RunFindings(
        cell=run.config.model.cell,
        parameters=options.parameters,
        changes=options.changes,
        sequences=recording.trajectory(recording.top).real.shape[1],
        loss=loss,
        layers=layers,
        top=recording.top,
        with_attention=gradient_by_lag(attending) if attending else {},
        history=history,
        layer_words=words,
    )
