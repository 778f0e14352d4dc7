"""The decoder: its parameters, and all that it does before and after its loop."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Bool, Float

from gru_research.cells.definition import Cell
from gru_research.cells.parameters import init_cell
from gru_research.core.errors import UserError
from gru_research.core.noise import Dropout
from gru_research.core.numerics import matmul, widen
from gru_research.models.attention import Attention
from gru_research.models.config import ModelConfig
from gru_research.models.decoder_probing import run_watched
from gru_research.models.decoder_step import Carry, DecoderStep, Features, Masks, masked
from gru_research.models.recurrent import trainable, values
from gru_research.recurrence import backends
from gru_research.recurrence.ops import Invariants, direct_ops
from gru_research.recurrence.preparation import horizontal_dropout, input_bias, input_matrix, loop_weights, project
from gru_research.recurrence.step import Loop, biased


class Decoder(nnx.Module):
    """Recurrent layers, attention in one of four places, and a tanh readout.

    - inside (Luong et al. 2015): attention follows the stack, and its readout feeds the next step.
    - conditional (Sennrich et al. 2017): the first layer steps on the word, attends, and steps again on the context.
    - after: attention follows the stack and feeds nothing back, so training takes it out of the loop.
    - none (Sutskever et al. 2014): the source sets only the initial state.
    """

    def __init__(
        self, config: ModelConfig, cell: Cell, source_size: int, output_size: int, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        glorot = jax.nn.initializers.glorot_uniform()
        self.place, self.output_size, self.dtype = config.attention, output_size, dtype
        feed = output_size if self.place == "inside" else 0
        self.stack = stack = config.recurrent(cell, config.embedding_size + feed, rngs, dtype=dtype, time_major=True)
        second = self._second_sizes() if self.place == "conditional" else None
        self.second_sizes, self.score = second, config.attention_score

        bridged = stack.input_size if self._is_primed else config.layers * config.hidden_size
        self.bridge = trainable({"matrix": glorot(rngs.params(), (source_size, bridged)), "bias": jnp.zeros(bridged)})
        features = stack.output_size + (second[0] if second else 0)
        readout = {"matrix": glorot(rngs.params(), (features, output_size)), "bias": jnp.zeros(output_size)}
        self.readout = trainable(readout | ({"gain": jnp.ones(output_size)} if config.layer_norm else {}))
        if self.place != "none":
            query = stack.cell_of(stack.names[0]).layout.output_size if second else stack.output_size
            context = second[0] if second else output_size
            self.attention = Attention(config.attention_score, source_size, query, context, dtype, rngs)
        if second:
            self.second = trainable(init_cell(cell, rngs.params(), *second))

    @property
    def recurrence(self) -> DecoderStep:
        """The step of its loop."""
        stack, block = self.stack, None if self.stack.is_plain else self.stack.block
        return DecoderStep(stack.cell, block, stack.layers, self.second_sizes, self.place, self.score)

    def _second_sizes(self) -> tuple[int, int]:
        """The width of the context, and that of the cell which reads it. That cell goes on from the first's states."""
        if not self.stack.layers[0].cell:
            raise UserError(f"model.attention=conditional needs a cell in the first layer of {self.stack.block.name}.")
        cell = self.stack.cell_of(self.stack.names[0])
        usual = cell.layout.output_size, cell.layout.width
        return usual if cell.sized(*usual).layout.shapes == cell.layout.shapes else cell.sizes

    @property
    def _is_primed(self) -> bool:
        """Whether the source sets the states by way of a first step. Not any numbers will do for a declared state."""
        return bool(self.stack.cell.declared) or not self.stack.is_plain

    def start(self, summary: Float[Array, "N D"]) -> Carry:
        """The state before the first word."""
        bridge = values(self.bridge)
        first = jnp.tanh(widen(matmul(summary, bridge["matrix"], self.dtype)) + bridge["bias"][None])
        if self._is_primed:
            # This step belongs to no word, so a probe's runner is not to see it.
            unprobed = self.stack.runner and (lambda _, *layer: backends.run(*layer))
            states = self.stack(first[None], runner=unprobed).state
        else:
            states = [(h,) * len(self.stack.cell.state) for h in jnp.split(first, len(self.stack.names), axis=-1)]
        return Carry(states, jnp.zeros((len(summary), self.output_size)) if self.place == "inside" else None)

    def invariants(self, source: Float[Array, "B S D"], mask: Bool[Array, "B S"]) -> Invariants:
        """Everything that is the same at every step."""
        readout = values(self.readout)
        matrices: dict[str, Array] = {"readout": readout.pop("matrix")}
        vectors: dict[str, Any] = {"readout": {name: x[None] for name, x in readout.items()}}
        for name, cell in self.recurrence.cells.items():
            params = values(self.second) if name == "second" else self.stack.params(name)
            recurrent, vectors[f"{name}/vectors"] = loop_weights(cell.layout, params, self.dtype)
            matrices |= {f"{name}/{k}": matrix for k, matrix in recurrent.items()}
            matrices[f"{name}/input"] = input_matrix(cell.layout, params, self.dtype)
            vectors[f"{name}/bias"] = input_bias(cell.layout, params)
        if self.stack.is_plain and self.place == "inside":
            first = f"{self.stack.names[0]}/input"
            matrices[first], matrices["feed"] = jnp.split(matrices[first], [len(matrices[first]) - self.output_size])
        for number, layer in enumerate(() if self.stack.is_plain else self.stack.layers):
            weights = self.stack.block_params(layer)
            matrices |= {f"block{number}/{name}": matrix for name, matrix in weights["matrix"].items()}
            vectors[f"block{number}"] = weights["param"]
        memory = None
        if self.place != "none":
            matrices, memory = matrices | self.attention.matrices(), self.attention.memory(source, mask)
        return Invariants({name: matrix.astype(self.dtype) for name, matrix in matrices.items()}, vectors, memory)

    def _project(self, invariants: Invariants, embedded: Float[Array, "T N D"]) -> list[Array]:
        """What the step is given."""
        if not self.stack.is_plain:
            return [embedded.astype(self.dtype)]
        first = self.stack.names[0]
        widths = self.stack.cell_of(first).layout.input_widths
        projected = project(embedded, invariants.matrices[f"{first}/input"], widths)
        return biased(projected, invariants.vectors[f"{first}/bias"], widths)

    def _masks(self, embedded: Float[Array, "T N D"], dropout: Dropout) -> Masks:
        steps, rows, _ = embedded.shape
        cells = self.recurrence.cells
        controls = {name: horizontal_dropout(dropout.fold(name), cells[name].layout, steps, rows) for name in cells}
        widths = {layer.dropout_name(k): width for layer in self.stack.layers for k, width in enumerate(layer.dropped)}
        scales = {name: dropout.scale(name, (steps, rows, width), dropout.vertical) for name, width in widths.items()}
        return Masks(controls, scales | {"output": self._output_scale(embedded, dropout)})

    def _output_scale(self, embedded: Float[Array, "T N D"], dropout: Dropout) -> Array | None:
        return dropout.scale("output", (len(embedded), embedded.shape[1], self.output_size), dropout.output)

    def step(
        self, invariants: Invariants, carry: Carry, embedded: Float[Array, "1 N D"], dropout: Dropout
    ) -> tuple[Carry, Float[Array, "N R"], Float[Array, "B Q S"] | None]:
        """One word: the new carry, the vectors for the output layer, and the attention if there is any."""
        inputs = jax.tree.map(lambda x: x[0], (self._project(invariants, embedded), self._masks(embedded, dropout)))
        ops, seen = direct_ops(invariants, self.stack.hidden_size, self.dtype)
        return *self.recurrence.whole(ops, carry, *inputs), seen[0] if seen else None

    def loop(self, invariants: Invariants, carry: Carry, embedded: Float[Array, "T B D"], dropout: Dropout) -> Loop:
        """What a backend needs in order to run `recurrence` over known targets."""
        first, masks = self.stack.names[0], self._masks(embedded, dropout)
        outside = [f"{first}/input", f"{first}/bias"] if self.stack.is_plain else []
        outside += [] if self.place == "inside" else ["readout", "output"]

        def inside(parts: Mapping[str, Any]) -> dict[str, Any]:
            return {name: x for name, x in parts.items() if name not in outside}

        matrices, vectors, scales = inside(invariants.matrices), inside(invariants.vectors), inside(masks.scales)
        projected = jnp.concatenate(self._project(invariants, embedded), axis=-1)
        return Loop(projected, matrices, vectors, carry, masks._replace(scales=scales), invariants.memory)

    def __call__(
        self, invariants: Invariants, carry: Carry, embedded: Float[Array, "T B D"], dropout: Dropout
    ) -> tuple[Float[Array, "B T R"], Float[Array, "B T S"] | None]:
        """Every step of known targets. Whatever feeds nothing back is done for all steps at once, after the loop."""
        steps, rows, _ = embedded.shape
        attention = None

        def by_sentence(x: Array) -> Array:
            return x.swapaxes(0, 1).reshape(rows * steps, -1)

        if self.place in ("inside", "conditional"):
            # No update that attends is affine.
            backend = "scan" if self.stack.backend == "associative" else self.stack.backend
            loop = self.loop(invariants, carry, embedded, dropout)
            if self.stack.runner:
                features, attention = run_watched(self.recurrence, loop, self.stack.runner)
            else:
                (result,) = backends.run(self.recurrence, [loop], [False], backend, self.stack.remat)
                features, attention = result.outputs
            attention = attention[:, :, 0].swapaxes(0, 1)
            if self.place == "inside":
                return features.swapaxes(0, 1), attention
        else:
            features = Features(self.stack(embedded, initial_state=carry.states, dropout=dropout).outputs, None)
        ops, seen = direct_ops(invariants, self.stack.hidden_size, self.dtype)
        features, scale = jax.tree.map(by_sentence, (features, self._output_scale(embedded, dropout)))
        output = masked(self.recurrence.read_out(ops, features), scale)
        return output.reshape(rows, steps, -1), seen[0] if seen else attention
