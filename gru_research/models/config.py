"""The settings under `model`."""

import dataclasses
from typing import Any, Literal

from flax import nnx

from gru_research.blocks.definition import BLOCKS, Block, find_block
from gru_research.cells.catalogue import find_cell
from gru_research.cells.config import GatesConfig
from gru_research.cells.definition import CELLS, Cell
from gru_research.core.errors import UserError
from gru_research.core.noise import HorizontalKind
from gru_research.core.numerics import compute_dtype
from gru_research.core.settings import Needs, Settings, setting
from gru_research.models.recurrent import Recurrent
from gru_research.recurrence.backends import Backend

Place = Literal["inside", "conditional", "after", "none"]
AttentionScore = Literal["additive", "dot"]


def _drops_along_time(config: Any) -> bool:
    return config.model.dropout.kind == "zoneout" or bool(config.model.changed_cell().layout.products)


def _is_stack(config: Any) -> bool:
    return config.model.layers > 1 or config.model.block != "plain"


def _drops_activations(config: Any) -> bool:
    rates = config.model.dropout
    return bool(rates.embedding or rates.output or (rates.vertical and _is_stack(config)))


_STACK = Needs("several layers, a block, or translation", lambda c: _is_stack(c) or "translation" in c.topics)
_PRODUCTS = Needs("zoneout, or a cell that calls g.recur", _drops_along_time)
_HORIZONTAL = Needs("horizontal dropout that acts", lambda c: c.model.dropout.horizontal and _drops_along_time(c))
_MATRICES = Needs("a cell that calls g.recur", lambda c: c.model.changed_cell().layout.products)
_ACTIVATIONS = Needs("embedding, vertical or output dropout", _drops_activations)
_ATTENTION = Needs("attention", lambda c: c.model.attention != "none")


def _rate(doc: str, needs: Needs | None = None, topic: str = "") -> Any:
    return setting(0.0, doc, least=0, below=1, role="number", needs=needs, topic=topic)


def _penalty(doc: str) -> Any:
    return setting(0.0, doc, least=0, role="number", topic="language_model")


@dataclasses.dataclass
class DropoutConfig(Settings):
    """Dropout rates."""

    vertical: float = _rate("Between recurrent layers or inside blocks, and on the encoder's outputs.", _STACK)
    embedding: float = _rate("On embeddings, or on the inputs of a sequence task.")
    output: float = _rate("Before the output layer.")
    horizontal: float = _rate("Along time, inside the recurrence.", _PRODUCTS)
    kind: HorizontalKind = setting(
        "sequence", "Along time: a fresh mask each `step`, one mask a `sequence`, or `zoneout`.", needs=_HORIZONTAL
    )
    word: float = _rate("On whole words: each is dropped wherever it stands in a batch.", topic="language_model")
    weight: float = _rate("On the recurrent matrices, with one mask a batch.", _MATRICES, topic="language_model")
    locked: bool = setting(
        False,
        "Embedding, vertical and output dropout keep one mask for all the steps of a window.",
        topic="language_model",
        needs=_ACTIVATIONS,
    )


@dataclasses.dataclass
class ModelConfig(Settings):
    """The network."""

    cell: str = setting("gru", "A built-in cell, or one from --cells.")
    cell_options: dict[str, Any] = setting({}, "An option of the cell.")
    block: str = setting("plain", "What each layer does around its cell: a built-in block, or one from --cells.")
    block_options: dict[str, Any] = setting({}, "An option of the block.")
    hidden_size: int = setting(256, "Units in a recurrent layer.", least=1)
    layers: int = setting(1, "Recurrent layers; for translation, in the encoder and in the decoder.", least=1)
    embedding_size: int = setting(128, "Width of word embeddings.", least=1, topic="embeddings")
    bidirectional: bool = setting(True, "Whether the encoder reads in both directions.", topic="directions")
    attention: Place = setting(
        "inside",
        "`inside` the loop with input feeding; `conditional`, between two cell steps; `after` the stack; or `none`.",
        topic="translation",
    )
    attention_score: AttentionScore = setting(
        "additive", "How attention compares a state with the source.", topic="translation", needs=_ATTENTION
    )
    layer_norm: bool = setting(False, "Normalise the encoder's outputs and the decoder's readout.", topic="translation")
    tie_embeddings: bool = setting(False, "The output layer uses the target embeddings as its table.", topic="words")
    scale_embeddings: bool = setting(True, "Multiply embeddings by the square root of their width.", topic="embeddings")
    activation_penalty: float = _penalty("Weight of the mean square of the last layer's outputs, after dropout (AR).")
    temporal_penalty: float = _penalty("Weight of the mean square of their change from step to step (TAR).")
    precision: Literal["auto", "float32", "bfloat16"] = setting(
        "auto", "Type of matrix products. auto: bfloat16 on accelerators, float32 on a CPU."
    )
    backend: Backend = setting("auto", "What runs the recurrence.", role="free")
    remat: bool = setting(False, "Save memory by computing recurrent products again going backward.", role="free")
    uniform_init: float = setting(
        0.0, "If not 0, every parameter starts uniform between minus and plus this.", least=0, role="number"
    )
    gates: GatesConfig = setting(GatesConfig(), "Per-gate settings.")
    dropout: DropoutConfig = setting(DropoutConfig(), "Dropout.")

    def sized_cell(self, cell: Cell) -> Cell:
        """`cell` with its options, in a layer of `hidden_size` above another."""
        # Not noted as read: a user's model may give the cell another width, and should be told so.
        width = vars(self)["hidden_size"]
        return cell.with_options(**self.cell_options).sized(width, width)

    def changed_cell(self, cell: Cell | None = None) -> Cell:
        """`sized_cell` with the changes in `gates`. By default it is the cell that `cell` names."""
        return self.gates.apply(self.sized_cell(cell or find_cell(self.cell)))

    @property
    def has_own_block(self) -> bool:
        """Whether `block` names one of the user's."""
        return not BLOCKS.is_built_in(find_block(self.block))

    def chosen_block(self) -> Block:
        """The block that `block` names, with its options."""
        return find_block(self.block).with_options(**self.block_options)

    def recurrent(self, cell: Cell, input_size: int, rngs: nnx.Rngs, **options: Any) -> Recurrent:
        """A `Recurrent` with the width, layers, block, backend, precision and `remat` set here, and more `options`."""
        own: dict[str, Any] = {"layers": self.layers, "backend": self.backend, "remat": self.remat}
        own |= {"block": self.chosen_block(), "dtype": compute_dtype(self.precision)}
        return Recurrent(cell, input_size, self.hidden_size, rngs=rngs, **own | options)

    def _assign(self, name: str, value: Any, key: str) -> None:
        if isinstance(value, Cell) and CELLS.get(value.name) is not value:
            raise UserError(f"This variant of {value.name} needs a name of its own: call its .named(...).")
        if isinstance(value, Block) and value.chosen:
            raise UserError(f"Set the options of {value.name} in model.block_options.")
        super()._assign(name, value, key)
