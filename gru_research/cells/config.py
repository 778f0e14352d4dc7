"""Per-gate settings."""

import dataclasses
from typing import Any, Literal

import jax

from gru_research.cells.definition import Cell, require
from gru_research.cells.gates import Activation, Initializer, identity, sigmoid, tanh
from gru_research.cells.parameters import INITIALISERS
from gru_research.core.settings import Needs, Settings, setting

ActivationName = Literal["sigmoid", "tanh", "relu", "identity", "hard_sigmoid", "hard_tanh", "softsign", "silu", "gelu"]
InitName = Literal["orthogonal", "identity", "gaussian", "glorot", "zeros"]

_ACTIVATIONS: dict[str, Activation] = {
    "sigmoid": sigmoid,
    "tanh": tanh,
    "relu": jax.nn.relu,
    "identity": identity,
    "hard_sigmoid": jax.nn.hard_sigmoid,
    "hard_tanh": jax.nn.hard_tanh,
    "softsign": jax.nn.soft_sign,
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
}


def _bias_counts(config: Any, projection: str) -> bool:
    cell = config.model.changed_cell()
    return not config.model.uniform_init and not (cell.chrono_steps and projection in cell.chrono_signs)


def _initialiser_counts(config: Any, kind: str, matrix: str) -> bool:
    """`all` counts only if there is a matrix that has no entry of its own."""
    matrices = getattr(config.model.changed_cell().layout, kind)
    chosen = config.model.gates.recurrent_init if kind == "recurrent" else config.model.gates.input_init
    return not config.model.uniform_init and (matrix != "all" or not set(matrices) <= set(chosen))


def _is_free(config: Any, tap: str) -> bool:
    return tap not in dict(config.model.changed_cell().edits.clamps)


_OWN_START = Needs("model.uniform_init=0", lambda config: not config.model.uniform_init)
_BIAS = Needs("a bias that neither chrono nor model.uniform_init sets", _bias_counts)
_MATRIX = "a matrix that nothing else initialises"
_RECURRENT = Needs(_MATRIX, lambda config, matrix: _initialiser_counts(config, "recurrent", matrix))
_INPUT = Needs(_MATRIX, lambda config, matrix: _initialiser_counts(config, "inputs", matrix))
_FREE_TAP = Needs("a tap that is not clamped", _is_free)


@dataclasses.dataclass
class GatesConfig(Settings):
    """Changes to the cell. Weights go by projection (the GRU's `z`), the rest by tap (its `update`)."""

    bias: dict[str, float] = setting({}, "Initial bias of a projection.", role="number", needs=_BIAS)
    chrono: int = setting(
        0, "If not 0, chrono initialisation for up to this many steps.", least=0, role="number", needs=_OWN_START
    )
    recurrent_init: dict[str, InitName] = setting(
        {}, "Initialiser of a recurrent matrix, or of `all`; orthogonal if not given.", role="number", needs=_RECURRENT
    )
    input_init: dict[str, InitName] = setting(
        {}, "Initialiser of an input matrix, or of `all`; glorot if not given.", role="number", needs=_INPUT
    )
    activation: dict[str, ActivationName] = setting({}, "Activation of a tap made by `g.gate`.", needs=_FREE_TAP)
    clamp: dict[str, float] = setting({}, "Hold a tap at this value.")
    stop_gradient: dict[str, bool] = setting({}, "Stop the gradient at a tap.", needs=_FREE_TAP)

    def apply(self, cell: Cell) -> Cell:
        """`cell` with these changes."""
        cell = cell.activate(**{tap: _ACTIVATIONS[name] for tap, name in self.activation.items()})
        cell = cell.clamp(**self.clamp).cut(*(tap for tap, stop in self.stop_gradient.items() if stop))
        require(cell, "input projection", self.bias, cell.layout.names("bias"))
        require(cell, "input projection", self.input_init.keys() - {"all"}, cell.layout.inputs)
        require(cell, "recurrent matrix", self.recurrent_init.keys() - {"all"}, cell.layout.recurrent)
        return cell.initialised(
            bias=self.bias,
            recurrent=_initialisers(self.recurrent_init, cell.layout.recurrent),
            input=_initialisers(self.input_init, cell.layout.inputs),
            chrono=self.chrono,
        )


def _initialisers(chosen: dict[str, InitName], matrices: tuple[str, ...]) -> dict[str, Initializer]:
    names = (dict.fromkeys(matrices, chosen["all"]) if "all" in chosen else {}) | chosen
    return {matrix: INITIALISERS[name] for matrix, name in names.items() if matrix != "all"}
