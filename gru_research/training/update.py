"""The compiled training step. It keeps its own statistics and stops itself on a NaN, so the host need not watch."""

import concurrent.futures
import dataclasses
import functools
import json
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from gru_research.core.mesh import DATA, on_each_device
from gru_research.core.noise import Dropout, Rate
from gru_research.models.blueprint import Blueprint, Params, layer_of
from gru_research.models.seq2seq import Batch, vocabulary_side
from gru_research.recurrence.backends import Choice, record_backends
from gru_research.training.architecture import training_dropout
from gru_research.training.config import Config
from gru_research.training.feed import Stock

_ROW = 1024
# On a GPU, trying Triton for each product makes compiling slower, and a step no faster than with cuBLAS.
_COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False}


class State(NamedTuple):
    """All that a step changes.

    Attributes:
        copies: Sets of arrays shaped as the parameters: "last", "averaged", and the optimiser's slots.
        window: Sums since the last row of metrics.
        step: Updates so far.
        failed: Whether the next update had a non-finite loss or gradient. The state is frozen from then on.
    """

    copies: dict[str, Params]
    window: dict[str, Array]
    step: Array
    failed: Array

    def complete(self) -> "State":
        """The inverse of `Update.trim`."""
        return self._replace(copies={"averaged": self.copies["last"]} | self.copies)


def numbers_of(config: Config) -> dict[str, np.generic]:
    """The settings that enter the step as arguments, so that runs which differ only in them share it."""
    floats = {key: np.float32(value) for key, value in config.flat("number").items() if isinstance(value, float)}
    return {**floats, "seed": np.uint32(config.seed)}


def compiles_ahead() -> bool:
    """Whether to compile several shapes at once. On a CPU that is slower, and hosts must all compile in one order."""
    return jax.process_count() == 1 and jax.default_backend() != "cpu"


def step_dropout(config: Config, numbers: Mapping[str, Any], step: Array, first_row: Array | int = 0) -> Dropout:
    """The dropout of the update that follows `step` others."""
    return training_dropout(config, numbers, numbers["seed"], first_row).fold(step)


@dataclasses.dataclass
class Programs:
    """What has been compiled for one model.

    Attributes:
        starts: The initialiser for each set of initial values.
        steps: The step for each shape of batch.
        backends: What runs the recurrence in those steps, and why.
        peak_bytes: The most that one of them needs on a device, by the compiler's account.
    """

    starts: dict[str, Any] = dataclasses.field(default_factory=dict)
    steps: dict[tuple[Any, ...], Any] = dataclasses.field(default_factory=dict)
    backends: list[Choice] = dataclasses.field(default_factory=list)
    peak_bytes: int = 0


@functools.lru_cache(maxsize=8)
def _programs(blueprint: Blueprint, settings: str) -> Programs:
    """Runs in one process share their programs, as the points of a sweep do."""
    return Programs()


class Update:
    """The step of one run, or under `vmap` of several that differ only in their `numbers_of`."""

    def __init__(self, configs: Sequence[Config], blueprint: Blueprint) -> None:
        self.config, self.blueprint, self.packed = configs[0], blueprint, len(configs) > 1
        # What is zero in every run is left out of the program.
        numbers = [numbers_of(config) for config in configs]
        self._off = {key: 0.0 for key in numbers[0] if key != "seed" and not any(each[key] for each in numbers)}
        self.layers = list(dict.fromkeys(map(layer_of, blueprint.shapes)))
        static = {key: value for key, value in self.config.flat("result").items() if not key.startswith("train.")}
        self.programs = _programs(blueprint, json.dumps([static, self._off, len(configs)]))

    def shapes(self) -> State:
        """The shapes and shardings of one run's state."""
        whole = NamedSharding(self.blueprint.mesh, PartitionSpec())
        state = jax.eval_shape(self._start, self.blueprint.shapes)
        state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), state)
        return state._replace(copies=dict.fromkeys(state.copies, self.blueprint.shapes))

    def _start(self, params: Params) -> State:
        sums = ("loss", "weight", "steps", "clipped", "gradient_norm", "learning_rate")
        window = {name: jnp.zeros((), jnp.float32) for name in sums} | {
            "layers": jnp.zeros(len(self.layers), jnp.float32)
        }
        copies = {"last": params, "averaged": params, **self.config.optimizer.slots(params)}
        return State(copies, window, jnp.zeros((), jnp.int32), jnp.zeros((), bool))

    def start(self, config: Config, blueprint: Blueprint) -> State:
        """One run's state before its first step."""
        starts = {key: value for key, value in config.flat("number").items() if key.startswith("model.gates.")}
        cell = blueprint.bind(blueprint.shapes).encoder.cell
        key = repr((starts, cell.bias, cell.chrono_steps, cell.recurrent_init, cell.input_init))
        if key not in self.programs.starts:
            shardings = jax.tree.map(lambda x: x.sharding, self.shapes())
            self.programs.starts[key] = jax.jit(lambda seed: self._start(blueprint.init(seed)), out_shardings=shardings)
        return self.programs.starts[key](np.uint32(config.seed))

    def trim(self, state: State) -> State:
        """`state` without its average, if that is only a copy which each step would have to write."""
        spare = "averaged" if "train.average_decay" in self._off else None
        return state._replace(copies={name: arrays for name, arrays in state.copies.items() if name != spare})

    def _gradients(self, params: Params, batch: Batch, numbers: dict[str, Rate], step: Array) -> Any:
        """The summed loss, the summed weight and the mean's gradient, from one device's share of a batch."""
        split = self.blueprint.mesh.shape[DATA] > 1
        total = functools.partial(lax.psum, axis_name=DATA) if split else lambda x: x
        weights = self.blueprint.bind(params).weights(batch)
        dropout = step_dropout(
            self.config, numbers | self._off, step, lax.axis_index(DATA) * len(weights) if split else 0
        )
        weight, smoothing = total(weights.sum()), (numbers | self._off)["output.label_smoothing"]
        loss, pull_back = jax.vjp(lambda params: self.blueprint.bind(params).loss(batch, dropout, smoothing), params)
        return total(loss), weight, total(pull_back(1 / weight)[0])

    def _squared_norms(self, gradients: Params) -> Array:
        """For each layer. On an accelerator each sum is a launch, so all but the tables of words are summed as one."""
        apart = [name for name in gradients if vocabulary_side(name) or jax.default_backend() == "cpu"]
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

    def step(self, state: State, batch: Batch, numbers: dict[str, Rate]) -> State:
        """One update of one run."""
        specs, whole, slots = self.blueprint.specs, PartitionSpec(), dict(state.copies)
        params, averaged, step = slots.pop("last"), slots.pop("averaged", None), state.step + 1
        loss, weight, gradients = on_each_device(
            self._gradients, self.blueprint.mesh, (specs, PartitionSpec(DATA), whole, whole), (whole, whole, specs)
        )(params, batch, numbers, state.step)
        numbers = numbers | self._off

        squares = self._squared_norms(gradients)
        norm, most = jnp.sqrt(squares.sum()), numbers["optimizer.clip_norm"]
        clipped = (most > 0) & (norm > most)
        gradients = jax.tree.map(functools.partial(jnp.multiply, jnp.where(clipped, most / norm, 1)), gradients)
        with jax.named_scope("optimizer"):
            params, slots = self.config.optimizer.update(params, gradients, slots, step, numbers)
            copies = {"last": params, **slots}
            if averaged:
                keep = jnp.minimum(numbers["train.average_decay"], (step - 1) / (step + 9))
                copies["averaged"] = jax.tree.map(lambda a, x: x + keep * (a - x), averaged, params)

        rate = self.config.optimizer.rate(numbers["optimizer.learning_rate"], step)
        seen = {"loss": loss, "weight": weight, "steps": 1, "clipped": clipped, "gradient_norm": norm}
        seen |= {"learning_rate": rate, "layers": jnp.sqrt(squares)}
        failed = state.failed | ~jnp.isfinite(loss + norm)
        new = State(copies, jax.tree.map(jnp.add, state.window, seen), step, failed)
        return jax.tree.map(functools.partial(jnp.where, failed), state._replace(failed=failed), new)

    def next_step(self, state: State, stock: Stock, numbers: dict[str, Rate]) -> State:
        """`step`, on the batch whose turn it is."""
        return self.step(state, stock.at(state.step), numbers)

    def compile(self, state: State, stocks: Sequence[Stock], numbers: dict[str, Any]) -> tuple[Any, float]:
        """`next_step` for the first stock's shape, and the seconds that were spent compiling just now.

        The shapes of the other stocks are compiled at the same time, on other cores: see `compiles_ahead`.
        """
        programs = self.programs
        missing = {stock.shape: stock for stock in stocks if stock.shape not in programs.steps}
        if not missing:
            return programs.steps[stocks[0].shape], 0.0
        jax.block_until_ready(state)
        start, shardings = time.perf_counter(), jax.tree.map(lambda x: x.sharding, state)
        function = jax.vmap(self.next_step) if self.packed else self.next_step
        step = jax.jit(function, donate_argnums=0, out_shardings=shardings, compiler_options=_COMPILER_OPTIONS)
        with record_backends() as choices, concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            started = {key: pool.submit(step.lower(state, stock, numbers).compile) for key, stock in missing.items()}
        programs.backends += [choice for choice in choices if choice not in programs.backends]
        for key, compiling in started.items():
            programs.steps[key] = compiling.result()
            memory = programs.steps[key].memory_analysis()
            programs.peak_bytes = max(programs.peak_bytes, memory.argument_size_in_bytes + memory.temp_size_in_bytes)
        return programs.steps[stocks[0].shape], time.perf_counter() - start
