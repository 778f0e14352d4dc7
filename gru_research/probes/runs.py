"""`probe`: every probe on a stored run."""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from gru_research.cells.catalogue import load_cells
from gru_research.core import fingerprints
from gru_research.core.arguments import Count, Sentence, Size, checked
from gru_research.core.errors import UserError
from gru_research.core.runtime import explaining_memory
from gru_research.core.text import PathLike
from gru_research.probes.findings import EXPONENTS, JACOBIAN_STEPS, LayerFindings, examine, plain
from gru_research.probes.gradient import Flow
from gru_research.probes.history import Snapshot, read_history
from gru_research.probes.model import PORTABLE, SEQUENCES, Subject, gradients
from gru_research.training.fine_tuning import origin_fingerprint
from gru_research.training.loading import Parameters, StoredRun

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class RunFindings:
    """What the probes found in a run's recurrent layers: for translation, those of the encoder.

    Attributes:
        parameters: Which of the run's parameters were probed.
        changes: The surgery, and any input other than the run's own, in words.
        loss: The mean loss whose gradient was taken.
        layers: By name. Their gradients leave attention out.
        top: The name of the top layer's forward direction.
        with_attention: The gradients with attention, by layer; empty for a model that has none.
        history: The top layer's gradient by step: at 0, and wherever `record_gradients` saved it.
        words: The pieces of the sentence in each layer's `first_sequence`.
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
    words: list[str]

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
        attending = {name: plain(flow.total) for name, flow in self.with_attention.items()}
        return {
            **plain(head),
            "lag": list(range(len(self.gradient.total.log10))),
            **plain(self.gradient.total),
            "layers": {name: x.to_json() | {"with_attention": attending.get(name)} for name, x in self.layers.items()},
            "history": [{"step": step} | snapshot.to_json() for step, snapshot in self.history.items()],
        }


@checked
def probe(
    workdir: PathLike,
    *,
    cells: PathLike | None = None,
    parameters: Literal[Parameters, "initial"] = "best",
    clamp: Mapping[str, float] | None = None,
    stop_gradient: str | Sequence[str] = (),
    pairs: Sequence[tuple[Sentence, Sentence]] | None = None,
    sequences: Size = SEQUENCES,
    length: int | None = None,
    jacobian_steps: Sequence[int] = JACOBIAN_STEPS,
    exponents: Count = EXPONENTS,
) -> RunFindings:
    """Runs every probe on a run. Nothing is written.

    Args:
        workdir: The run.
        cells: The file that defines the run's own cell, unless it is defined already.
        parameters: "best", "last", "averaged", or "initial".
        clamp: Taps to hold at constants, in the probed layers only.
        stop_gradient: Taps whose gradient to stop there.
        pairs: Sources with their translations, instead of the validation set.
        sequences: How many of the longest sequences to use, up to half of them.
        length: A `data.length` other than that of training.
        jacobian_steps: The numbers of steps over which to take singular values.
        exponents: How many Lyapunov exponents to find.
    """
    clamp, cuts = dict(clamp or {}), [stop_gradient] if isinstance(stop_gradient, str) else list(stop_gradient)
    if cells:
        load_cells(cells)
    run = StoredRun(workdir)
    changes = [f"{tap} clamped to {value:g}" for tap, value in clamp.items()] + [f"no gradient at {x}" for x in cuts]
    changes += [f"length {length}"] * (length is not None) + ["given sentences"] * (pairs is not None)

    if length is not None and "length" not in run.kind.setting_topics:
        raise UserError(f"The {run.kind.name} task has no data.length, as adding and copy have, to probe at another.")

    with explaining_memory("Probe fewer --sequences, or a shorter --length."), fingerprints.revision(run.revision):
        task = run.task(PORTABLE | ({} if length is None else {"data.length": length}))
        subject, history = Subject(task, sequences, pairs, clamp, cuts), {}
        # The parameters that a fine-tuned run started from are known only while their run is unchanged.
        if origin_fingerprint(run.config) == run.identity.origin:
            history[0] = Snapshot.of(recorded := subject.record(subject.initial_arrays()))
        elif parameters == "initial":
            raise UserError(f"{run.config.train.init_from}, from which {run.directory} started, has changed or gone.")
        if parameters != "initial":
            recorded = subject.record(run.arrays(task.blueprint, parameters))
        found = (examine(recording, jacobian_steps, exponents) for recording in recorded.recordings)
        layers, with_attention = {name: x for each in found for name, x in each.items()}, gradients(recorded.attending)
    # What training recorded is about the unchanged model on the default batch.
    if not changes and sequences == SEQUENCES:
        history |= read_history(run.directory)
    if not math.isfinite(recorded.loss):
        _log.warning("The loss is not finite on these sequences, so neither is its gradient.")
    name, rows = run.config.model.cell, recorded.recordings[0][0][0].real.shape[1]
    return RunFindings(
        name, parameters, changes, rows, recorded.loss, layers, recorded.top, with_attention, history, subject.words
    )
