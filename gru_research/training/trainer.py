"""The training loop, for one run or for a pack of runs that step together under `vmap`."""

import contextlib
import json
import logging
import operator
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from gru_research.core import cluster, fingerprints
from gru_research.core.arguments import checked
from gru_research.core.errors import UserError
from gru_research.core.mesh import place
from gru_research.core.numerics import platform
from gru_research.core.runtime import explaining_memory
from gru_research.core.text import PathLike
from gru_research.training import diagnosis
from gru_research.training.config import Config
from gru_research.training.definition import Traced
from gru_research.training.feed import Feed, packed
from gru_research.training.interrupts import Interrupts
from gru_research.training.progress import Report, progress_bar
from gru_research.training.run import Diverged, Run
from gru_research.training.state import TrainState
from gru_research.training.update import compiles_ahead, step_hyperparameters
from gru_research.training.working_set import WorkingSet

Ending = dict[str, Any] | Diverged
# Sees each row of metrics with its run and that run's state, and may raise to end training.
Watcher = Callable[[Run, dict[str, float], TrainState], None]

_log = logging.getLogger(__name__)
_stack = jax.jit(lambda trees: jax.tree.map(lambda *x: jnp.stack(x), *trees))
_member = jax.jit(lambda tree, index: jax.tree.map(lambda x: x[index], tree))
_emptied = jax.jit(lambda tree: jax.tree.map(lambda x: jnp.where(False, x, 0), tree), donate_argnums=0)


@checked
def train(config: Config, workdir: PathLike, watcher: Watcher | None = None) -> dict[str, Any]:
    """Trains in `workdir`, or resumes there, and returns the content of its `results.json`."""
    (ending,) = train_pack([config], [workdir], watcher)
    if isinstance(ending, Diverged):
        raise ending
    return ending


def pack_key(config: Config) -> str | None:
    """Runs with equal keys can train as a pack. None: this one trains alone."""
    alone = config.output.kind == "partitioned" or config.mesh.data * config.mesh.vocab > 1
    return None if alone else json.dumps(config.flat("result", "scoring", "free"), default=repr)


def train_pack(
    configs: Sequence[Config], workdirs: Sequence[PathLike], watcher: Watcher | None = None, in_sweep: bool = False
) -> list[Ending]:
    """Trains runs that have one `pack_key` in one program. Each gets an ordinary run directory, and fails alone."""
    keys = set(map(pack_key, configs))
    if len(configs) > 1 and (len(keys) > 1 or None in keys):
        raise UserError("Only runs on one device that differ just in seeds and rates can train as a pack.")
    advice = "Lower data.batch_size or model.hidden_size, or set model.remat=true. Saved checkpoints are whole."
    with contextlib.ExitStack() as resources, explaining_memory(advice):
        # Every host looks at the directory before the first one writes to it.
        with cluster.together():
            traced: Traced = {}
            runs = [
                Run(config, path, resources, traced, in_sweep) for config, path in zip(configs, workdirs, strict=True)
            ]
        endings: dict[Run, Ending] = {}
        starts: dict[Hashable, dict[Run, TrainState]] = {}
        for run in runs:
            if run.is_complete:
                _log.info(f"{run.directory} is already trained.")
                endings[run] = run.directory.results() or {}
                continue
            with fingerprints.revision(run.definition.revision):
                state = run.begin()
            # After a crash, members may resume from different steps. And a task's loss may depend on its seed.
            alike = run.step, run.program_key, run if run.task.partition_of(0) else None
            starts.setdefault(alike, {})[run] = state
        while starts:
            _, states = starts.popitem()
            with fingerprints.revision(next(iter(states)).definition.revision):
                endings |= _Loop(states, watcher).run()
        return [endings[run] for run in runs]


class _Loop:
    """Runs that are at the same step. The host waits for the device only where it logs, validates or saves."""

    def __init__(self, states: dict[Run, TrainState], watcher: Watcher | None) -> None:
        self.runs, self.watcher = list(states), watcher
        first = self.runs[0]
        self.train, self.model_def, self.step = first.train, first.task.model_def, first.step
        self.update = first.update([run.config for run in self.runs])
        self.state = self.update.enter(_stack(list(states.values())) if self.update.packed else states[first])
        states.clear()
        is_corrected = first.config.output.correct_partitions
        self.working_set = WorkingSet(self.model_def, self.train.average_decay if is_corrected else 0.0)
        self.endings: dict[Run, Ending] = {}
        self.feed = Feed([run.task for run in self.runs], self.train.steps * self.train.accumulate)
        self._upcoming = self.feed.of_each_shape(self.step * self.train.accumulate) if compiles_ahead() else []
        self._place_hyperparameters()

    def _place_hyperparameters(self) -> None:
        self._rate_scales = [run.progress.rate_scale for run in self.runs]
        each = [step_hyperparameters(run.config, run.progress.rate_scale) for run in self.runs]
        self.hyperparameters = place(packed(each), self.model_def.mesh, PartitionSpec())

    def _own(self, run: Run) -> TrainState:
        return _member(self.state, self.runs.index(run)) if self.update.packed else self.state

    def _state_of(self, run: Run) -> TrainState:
        self.state = self.working_set.leave(self.state)
        return self._own(run)

    def run(self) -> dict[Run, Ending]:
        """Trains until every run has finished, stopped early or diverged."""
        interrupts = Interrupts()
        _log.info(f"Training {self.model_def.size:,} parameters on {self.model_def.mesh.devices.flat[0].device_kind}.")
        with interrupts.catching(), progress_bar(self.train.steps, self.runs[0].metric[0]) as report:
            while self.step < self.train.steps and self._active():
                stop = self._train_until_due(interrupts, report)
                self._attend(stop, report)
                if stop:
                    _log.info(f"Stopped at step {self.step:,}. The same command resumes from here.")
                    break
        for run in self.runs:
            if run not in self.endings:
                self.endings[run] = run.finish(self._state_of(run), self.update)
        return self.endings

    def _active(self) -> list[Run]:
        return [run for run in self.runs if run not in self.endings and not run.stopped_early]

    def _due(self, every: int) -> bool:
        return every > 0 and self.step % every == 0

    def _take_step(self) -> float:
        """Makes one update, and returns the seconds that were spent compiling."""
        compiling = 0.0
        for number in range(self.step * self.train.accumulate, (self.step + 1) * self.train.accumulate):
            partition, buffer = self.feed.at(number)
            self.state = self.working_set.enter(self.state, partition, number)
            program, seconds = self.update.compile(self.state, [buffer, *self._upcoming], self.hyperparameters)
            self.state, self._upcoming = program(self.state, buffer, self.hyperparameters), []
            compiling += seconds
            # Simulated devices share a few threads. With steps queued, their collectives can take all and deadlock.
            if platform() == "cpu" and self.model_def.mesh.size > 1:
                jax.block_until_ready(self.state)
        self.step += 1
        return compiling

    def _train_until_due(self, interrupts: Interrupts, report: Report) -> bool:
        """Takes steps until something is due, and times them. Returns whether a signal asked to stop."""
        intervals = (self.train.log_every, self.train.valid_every, self.train.checkpoint_every, self.train.steps)
        before, start, compiling = np.array(self.state.window["weight"]), time.perf_counter(), 0.0
        while True:
            compiling += self._take_step()
            report(self.step, None)
            stop = interrupts.requested(self.step)
            if stop or any(map(self._due, intervals)):
                break
        tokens = np.atleast_1d(np.array(self.state.window["weight"]) - before)
        seconds = time.perf_counter() - start - compiling
        for run in self._active():
            run.step = self.step
            run.progress.tokens += float(tokens[self.runs.index(run)])
            run.progress.seconds += seconds
            run.progress.compile_seconds += compiling
            run.progress.backends = list(self.update.programs.backends)
            run.progress.step_bytes = self.update.programs.peak_bytes
        return stop

    def _attend(self, stop: bool, report: Report) -> None:
        """Does what is due at this step."""
        scheduled, last = self._due(self.train.valid_every), self.step == self.train.steps
        logging_due, saving = (
            scheduled or self._due(self.train.log_every),
            self._due(self.train.checkpoint_every) or stop,
        )
        counters = jax.tree.map(np.array, (self.state.window, self.state.failed))
        # The extra row at the end of a run leaves its window open, so that an extended run logs as an unbroken one.
        if logging_due:
            self.state = self.state._replace(window=_emptied(self.state.window))
        for position, run in enumerate(self._active()):
            own = operator.itemgetter(self.runs.index(run) if self.update.packed else ...)
            window, failed = jax.tree.map(own, counters)
            if failed:
                self.endings[run] = self._diverge(run)
                continue
            state = self._state_of(run) if scheduled or last or saving or self.watcher else None
            if state and (culprit := diagnosis.bad_parameter(state.params)):
                self.endings[run] = run.diverge(self.step, culprit, self.update)
                continue
            if logging_due or last:
                row = run.log(window, self.update.layers, run.validate(state) if state and (scheduled or last) else {})
                report(self.step, None if position else row)
                if state and self.watcher:
                    self.watcher(run, row, state)
            if state and run.stopped_early:
                self.endings[run] = run.finish(state, self.update)
            elif state and saving:
                run.save(state)
        if self._rate_scales != [run.progress.rate_scale for run in self.runs]:
            self._place_hyperparameters()

    def _diverge(self, run: Run) -> Diverged:
        # The state has not changed since the failed batch, so that batch can be run again and looked into.
        number = int(self.update.batch_number(self._own(run)))
        self.state = self.working_set.enter(self.state, run.task.partition_of(number), number)
        culprit = diagnosis.culprit(run.task, self._own(run), number)
        return run.diverge(number // self.train.accumulate + 1, culprit, self.update)
