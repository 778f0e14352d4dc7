"""Every probe at once, on a recording or on a bare cell."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gru_research.cells.catalogue import find_cell
from gru_research.cells.definition import Cell
from gru_research.cells.parameters import CellParams, check_params, sized_for
from gru_research.core.arguments import Count, Size, checked
from gru_research.core.errors import UserError
from gru_research.core.noise import NO_DROPOUT
from gru_research.models.recurrent import Runner
from gru_research.probes import gates, jacobian
from gru_research.probes.curves import Flow, jsonable
from gru_research.probes.gradient import gradient_by_lag
from gru_research.probes.half_life import half_lives
from gru_research.probes.options import EXPONENTS, JACOBIAN_STEPS
from gru_research.probes.recording import Recording, record
from gru_research.recurrence.identity import pinned
from gru_research.recurrence.preparation import prepare_loop
from gru_research.recurrence.step import Unrolled
from gru_research.recurrence.unroll import to_time_major


@dataclasses.dataclass(frozen=True)
class LayerFindings:
    """What the probes found in one direction of one layer.

    Attributes:
        gradient: The gradient by lag, and its split.
        log10_singular_values: Of the state's Jacobian over k steps, by k.
        lyapunov_exponents: The largest, in nats a step.
        half_life: Of each unit's memory, in steps.
        has_carry: False if every path from state to state crosses a recurrent matrix. The half-lives are then 0.
        taps: The histogram and saturation of each tap.
        first_sequence: Each tap's values `[T, H]` on the first sequence.
    """

    gradient: Flow
    log10_singular_values: dict[int, np.ndarray]
    lyapunov_exponents: np.ndarray
    half_life: np.ndarray
    has_carry: bool
    taps: dict[str, gates.TapStatistics]
    first_sequence: dict[str, np.ndarray]

    def to_json(self) -> dict[str, Any]:
        """Plain data, less `first_sequence`."""
        kept = {name: value for name, value in vars(self).items() if name not in ("gradient", "first_sequence")}
        return jsonable(self.gradient.total) | jsonable(
            {"carry": self.gradient.carry, "gates": self.gradient.gates} | kept
        )


@checked
def examine(
    recording: Recording, jacobian_steps: Sequence[Size] = JACOBIAN_STEPS, exponents: Count = EXPONENTS
) -> dict[str, LayerFindings]:
    """The findings for each direction of each layer.

    Args:
        recording: From `record`.
        jacobian_steps: The numbers of steps over which to take singular values.
        exponents: How many Lyapunov exponents to find.
    """
    found = {}
    for name, flow in gradient_by_lag(recording).items():
        trajectory = recording.trajectory(name)
        found[name] = LayerFindings(
            flow,
            jacobian.singular_values(trajectory, jacobian_steps),
            jacobian.lyapunov_exponents(trajectory, exponents),
            *half_lives(trajectory),
            gates.tap_statistics(trajectory),
            gates.first_sequence(trajectory),
        )
    return found


def _along_a_direction(result: Unrolled) -> Array:
    output = result.state[0]
    direction = np.random.default_rng(0).standard_normal(output.shape)
    return (output * (direction / np.linalg.norm(direction, axis=-1, keepdims=True)).astype(np.float32)).sum()


@checked
def probe_cell(
    cell: Cell | str,
    params: CellParams,
    inputs: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    reverse: bool = False,
    initial_state: Sequence[ArrayLike] | ArrayLike | None = None,
    loss: Callable[[Unrolled], Array] = _along_a_direction,
    jacobian_steps: Sequence[Size] = JACOBIAN_STEPS,
    exponents: Count = EXPONENTS,
) -> LayerFindings:
    """Runs every probe on a cell with plain arrays. For surgery, pass `cell.clamp(...)` or `cell.cut(...)`.

    >>> params = init_cell("gru", jax.random.key(0), input_size=3, hidden_size=8)
    >>> probe_cell("gru", params, jnp.ones((4, 100, 3))).gradient.total.log10.shape
    (100,)

    `loss` maps what `unroll` returns to a number. By default it is the last output's component along a random
    direction, so that the norm at lag 0 is 1. The other arguments are those of `unroll` and of `examine`.
    """
    cell = pinned(sized_for(find_cell(cell), params))
    params = check_params(cell, params)
    ordered, mask, _ = to_time_major(inputs, lengths, None, None, False)
    if not ordered.size:
        raise UserError(f"There is nothing to probe in inputs of shape {np.shape(inputs)}.")

    def through(runner: Runner) -> Array:
        loop = prepare_loop(cell, params, ordered, mask, None, initial_state, NO_DROPOUT, jnp.float32)
        ((outputs, state),) = runner(["cell"], cell, [loop], [reverse])
        return loss(Unrolled(outputs.swapaxes(0, 1), state))

    return examine(record(through)[1], jacobian_steps, exponents)["cell"]
