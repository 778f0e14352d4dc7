"""The compiled training step. It keeps its own statistics and stops itself on a NaN, so the host need not watch."""

import concurrent.futures
import functools
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from gru_research.core import fingerprints
from gru_research.core.errors import UserError
from gru_research.core.mesh import VOCAB
from gru_research.core.runtime import NO_TRITON, UNTUNED
from gru_research.models.model_def import Params, layer_of
from gru_research.recurrence.backends import record_backends
from gru_research.training.config import Config
from gru_research.training.feed import Buffer
from gru_research.training.objective import (
    Hyperparameters,
    Outcome,
    Share,
    fresh_carry,
    hyperparameters_of,
    objective,
    on_mesh,
    training_dropout,
)
from gru_research.training.programs import Programs, shape_of
from gru_research.training.state import Pending, TrainState, average_keeps, table_at
from gru_research.training.task import Task, initial_arrays

_ROW = 1024
_STATISTICS = ("steps", "clipped", "gradient_norm", "learning_rate")


def compiles_ahead() -> bool:
    """Whether to compile several shapes at once. On a CPU that is slower, and hosts must all compile in one order."""
    return jax.process_count() == 1 and jax.default_backend() != "cpu"


def step_hyperparameters(config: Config, rate_scale: float = 1.0) -> dict[str, np.generic]:
    """What a step takes as arguments. `rate_scale` is what plateaus have left of the learning rate."""
    peak = config.optimizer.learning_rate or config.optimizer.default_rate
    return hyperparameters_of(config) | {"peak_rate": np.float32(peak * rate_scale)}


class Update:
    """The step of one run, or under `vmap` of a `pack` of runs that differ only in their hyperparameters.

    Args:
        task: That of the first run.
        sums: The names of the sums that its loss gives.
        programs: Where compiled steps are kept.
        pack: The config of each run.
    """

    def __init__(self, task: Task, sums: Sequence[str], programs: Programs, pack: Sequence[Config] = ()) -> None:
        self.task, self.config, self.model_def = task, task.config, task.model_def
        self.programs, self.packed, self._sums = programs, len(pack) > 1, sums
        self.layers = list(dict.fromkeys(map(layer_of, self.model_def.trained)))
        # What is zero in every run is left out of the program.
        values = [hyperparameters_of(config) for config in pack or [task.config]]
        self._off = {key: 0.0 for key in values[0] if key != "seed" and not any(each[key] for each in values)}

    def _optimizer(self, hyperparameters: Hyperparameters) -> tuple[optax.Schedule, Any]:
        """The learning rate and the update rule."""
        optimizer = self.config.optimizer
        rate = optimizer.rate(hyperparameters["peak_rate"], self.task.steps_per_epoch())
        return rate, optimizer.rule(rate, (hyperparameters | self._off)["optimizer.weight_decay"])

    def _start(self, arrays: Params, hyperparameters: Hyperparameters) -> TrainState:
        params, variables = self.model_def.split(arrays)
        window = {name: jnp.zeros((), jnp.float32) for name in (*self._sums, *_STATISTICS)}
        window["layers"] = jnp.zeros(len(self.layers), jnp.float32)
        optimizer = jax.tree.map(_strongly_typed, self._optimizer(hyperparameters)[1].init(params))
        step, failed = jnp.zeros((), jnp.int32), jnp.zeros((), bool)
        return TrainState(params, params, variables, optimizer, fresh_carry(self.task, arrays), window, step, failed)

    def _with_shardings(self, state: TrainState) -> TrainState:
        def placed(path: Any, x: Any) -> jax.ShapeDtypeStruct:
            spec = PartitionSpec(VOCAB) if table_at(path, x, state.params, self.model_def) else PartitionSpec()
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(self.model_def.mesh, spec))

        return jax.tree.map_with_path(placed, state)

    @functools.cached_property
    def shapes(self) -> TrainState:
        """The shapes and shardings of one run's state."""
        start = jax.eval_shape(self._start, self.model_def.shapes, step_hyperparameters(self.config))
        return self._with_shardings(start)

    def check_rows(self) -> None:
        """Refuses an optimiser whose state cannot be split by word, as partitions and `mesh.vocab` need."""
        params, init = self.shapes.params, self._optimizer(step_hyperparameters(self.config))[1].init
        taller = {
            name: jax.ShapeDtypeStruct((2 * len(x), *x.shape[1:]), x.dtype)
            for name, x in params.items()
            if name in self.model_def.tables
        }
        grown = jax.tree.leaves(jax.eval_shape(init, params | taller))
        for (path, x), other in zip(jax.tree.leaves_with_path(self.shapes.optimizer), grown, strict=True):
            if x.shape != other.shape and not table_at(path, x, params, self.model_def):
                raise UserError(
                    f"The optimiser {self.config.optimizer.name} has a factored state, which cannot be split by word. "
                    "Use another, or neither output.kind=partitioned nor mesh.vocab."
                )

    def start(self, taken: Params) -> TrainState:
        """One run's state before its first step, with the arrays `taken` from another run in place of fresh ones."""

        def start(hyperparameters: Hyperparameters, taken: Params) -> TrainState:
            return self._start(initial_arrays(self.task, hyperparameters["seed"]) | taken, hyperparameters)

        arguments = step_hyperparameters(self.config), taken
        shardings = jax.tree.map(lambda x: x.sharding, self.shapes)
        traced = jax.jit(start, out_shardings=shardings).trace(*arguments)
        # Runs that share their step may still start from other values.
        key = "start", fingerprints.hash_of(traced.jaxpr), shape_of(arguments)
        if key not in self.programs.compiled:
            self.programs.compiled[key] = traced.lower().compile(UNTUNED)
        return self.programs.compiled[key](*arguments)

    def enter(self, state: TrainState) -> TrainState:
        """`state` in the form that the step takes."""
        if "train.average_decay" in self._off:
            state = state._replace(averaged=None)
        if self.config.train.accumulate > 1:
            sums = {name: state.window[name] for name in self._sums}
            state = state._replace(pending=jax.tree.map(jnp.zeros_like, Pending(state.params, sums, state.step)))
        return state

    def batch_number(self, state: TrainState) -> Array:
        """The number of the batch whose turn it is."""
        return state.step * self.config.train.accumulate + (state.pending.batches if state.pending else 0)

    def _differentiate(
        self, share: Share, arrays: Params, batch: Any, carry: Any, hyperparameters: Hyperparameters, number: Array
    ) -> tuple[Outcome, tuple[Array, Params]]:
        """One batch's outcome, objective and gradient. These two are means, unless more batches are to follow."""
        params, variables = self.model_def.split(arrays)
        hyperparameters = {**hyperparameters, **self._off}
        dropout = training_dropout(self.config.model.dropout.kind, hyperparameters, number, share.first_row)

        def of_params(params: Params) -> tuple[Array, Outcome]:
            model = self.model_def.bind(params | variables)
            return objective(self.task, model, batch, carry, dropout, hyperparameters)

        value, pull_back, outcome = jax.vjp(of_params, params, has_aux=True)
        sums = share.sum(outcome.sums)
        scale = _reciprocal(sums["weight"]) if self.config.train.accumulate == 1 else jnp.ones((), jnp.float32)
        (gradients,) = pull_back(scale)
        return Outcome(sums, share.mean(outcome.variables), outcome.carry), share.sum((scale * value, gradients))

    def _squared_norms(self, gradients: Params) -> Array:
        """For each layer. On an accelerator each sum is a launch, so all but the tables of words are summed as one."""
        gradients = {
            name: jnp.abs(g) if jnp.iscomplexobj(g) else g.astype(jnp.float32) for name, g in gradients.items()
        }
        apart = [name for name in gradients if name in self.model_def.tables or jax.default_backend() == "cpu"]
        sums = [jnp.vdot(gradients[name], gradients[name])[None] for name in apart]
        rows = {
            name: jnp.pad(g.ravel(), (0, -g.size % _ROW)).reshape(-1, _ROW)
            for name, g in gradients.items()
            if name not in apart
        }
        if rows:
            sums.append(jnp.square(jnp.concatenate(list(rows.values()))).sum(1))
        layers = [self.layers.index(layer_of(name)) for name in (*apart, *rows)]
        owners = np.repeat(layers, [1] * len(apart) + [len(x) for x in rows.values()])
        return jnp.where(owners == np.arange(len(self.layers))[:, None], jnp.concatenate(sums)[None], 0).sum(1)

    def _apply(
        self,
        state: TrainState,
        gradients: Params,
        sums: dict[str, Array],
        hyperparameters: Hyperparameters,
        **extras: Any,
    ) -> TrainState:
        """Clips the mean gradient, and updates the parameters, their average and the statistics."""
        squares = self._squared_norms(gradients)
        norm, most = jnp.sqrt(squares.sum()), (hyperparameters | self._off)["optimizer.clip_norm"]
        clipped = (most > 0) & (norm > most)
        shrink = jnp.where(clipped, most / norm, 1)
        # JAX's gradient by a complex parameter is the conjugate of the direction of ascent.
        gradients = {name: (shrink * jnp.conj(g)).astype(g.dtype) for name, g in gradients.items()}

        (rate, rule), step, averaged = self._optimizer(hyperparameters), state.step + 1, None
        with jax.named_scope("optimizer"):
            updates, optimizer = rule.update(gradients, state.optimizer, state.params, grad=gradients, **extras)
            optimizer = _like(optimizer, state.optimizer)
            params = optax.apply_updates(state.params, updates)
            if state.averaged:
                keep = average_keeps((hyperparameters | self._off)["train.average_decay"], state.step)
                averaged = _like(jax.tree.map(lambda a, x: x + keep * (a - x), state.averaged, params), params)

        seen = sums | {"steps": 1, "clipped": clipped, "gradient_norm": norm, "learning_rate": rate(state.step)}
        window = jax.tree.map(jnp.add, state.window, seen | {"layers": jnp.sqrt(squares)})
        failed = state.failed | ~jnp.isfinite(norm)
        return state._replace(
            params=params, averaged=averaged, optimizer=optimizer, window=window, step=step, failed=failed
        )

    def _accumulate(self, state: TrainState, new: Pending, apply: Callable[..., TrainState]) -> TrainState:
        """Adds one batch to those that are pending, and updates if it is the last."""
        pending: Pending = jax.tree.map(jnp.add, state.pending, new)

        def update() -> TrainState:
            scale = _reciprocal(pending.sums["weight"])
            gradients = _like(jax.tree.map(functools.partial(jnp.multiply, scale), pending.gradients), state.params)
            updated = apply(state, gradients, pending.sums, value=scale * pending.sums["loss"])
            return updated._replace(pending=jax.tree.map(jnp.zeros_like, pending))

        return lax.cond(
            pending.batches == self.config.train.accumulate, update, lambda: state._replace(pending=pending)
        )

    def step(self, state: TrainState, batch: Any, hyperparameters: Hyperparameters) -> TrainState:
        """One batch of one run."""
        specs = PartitionSpec(), self.model_def.split(self.model_def.specs)[0]
        differentiate = on_mesh(self.task, self._differentiate, specs)

        def at(params: Params) -> tuple[Outcome, tuple[Array, Params]]:
            return differentiate(
                params | state.variables, batch, state.carry, hyperparameters, self.batch_number(state)
            )

        outcome, (value, gradients) = at(state.params)
        failed = state.failed | ~jnp.isfinite(value)
        new = state._replace(variables=_like(outcome.variables, state.variables), carry=outcome.carry, failed=failed)
        apply = functools.partial(self._apply, hyperparameters=hyperparameters)
        if state.pending:
            new = self._accumulate(new, Pending(gradients, outcome.sums, jnp.int32(1)), apply)
        else:
            # Some optimisers want the objective, and a line search wants it as a function.
            new = apply(new, gradients, outcome.sums, value=value, value_fn=lambda params: at(params)[1][0])
        return jax.tree.map(functools.partial(jnp.where, new.failed), state._replace(failed=new.failed), new)

    def next_step(self, state: TrainState, buffer: Buffer, hyperparameters: Hyperparameters) -> TrainState:
        """`step`, on the batch whose turn it is."""
        return self.step(state, buffer.at(self.batch_number(state)), hyperparameters)

    def compile(
        self, state: TrainState, buffers: Sequence[Buffer], hyperparameters: Hyperparameters
    ) -> tuple[Any, float]:
        """`next_step` for the first buffer's shape, and the seconds that were spent compiling just now.

        The shapes of the other buffers are compiled at the same time, on other cores: see `compiles_ahead`.
        """
        programs = self.programs
        keys = [("step", tuple(self._off), shape_of(buffer)) for buffer in buffers]
        missing = {key: buffer for key, buffer in zip(keys, buffers, strict=True) if key not in programs.compiled}
        if not missing:
            return programs.compiled[keys[0]], 0.0
        jax.block_until_ready(state)
        start, shardings = time.perf_counter(), jax.tree.map(lambda x: x.sharding, state)
        function = jax.vmap(self.next_step) if self.packed else self.next_step
        step = jax.jit(function, donate_argnums=0, out_shardings=shardings, compiler_options=NO_TRITON)
        with record_backends() as choices, concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            started = {
                key: pool.submit(step.lower(state, buffer, hyperparameters).compile) for key, buffer in missing.items()
            }
        programs.backends += [choice for choice in choices if choice not in programs.backends]
        for key, compiling in started.items():
            programs.compiled[key] = compiling.result()
            memory = programs.compiled[key].memory_analysis()
            programs.peak_bytes = max(programs.peak_bytes, memory.argument_size_in_bytes + memory.temp_size_in_bytes)
        return programs.compiled[keys[0]], time.perf_counter() - start


def _reciprocal(count: Array) -> Array:
    """A batch that counts nothing has no gradient."""
    return jnp.where(count > 0, 1 / count, 0)


def _strongly_typed(x: Any) -> Array:
    """A Python number in an optimiser's state would come back from a checkpoint as another type."""
    return x if isinstance(x, Array) and not x.weak_type else jnp.asarray(x, jnp.result_type(x))


def _like(new: Any, old: Any) -> Any:
    """`new` in the types of `old`, since the next step takes what this one gives."""
    return jax.tree.map(lambda x, y: x if jax.typeof(x).dtype == y.dtype else jnp.asarray(x, y.dtype), new, old)
