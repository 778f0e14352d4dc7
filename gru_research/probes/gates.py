"""What the gates do: their values, and how often they saturate."""

import dataclasses

import numpy as np

from gru_research.probes.recording import Trajectory

_BINS, _ROUNDING = 40, 1e-6
# The range of a sigmoid and of a tanh, with the values beyond which each counts as saturated.
_SATURATED = {(0.0, 1.0): (0.1, 0.9), (-1.0, 1.0): (-0.9, 0.9)}


@dataclasses.dataclass(frozen=True)
class TapStatistics:
    """One tap, over all units and real steps.

    Attributes:
        edges: Of the histogram's bins.
        shares: The share of values in each bin.
        thresholds: Values under the first or over the second are saturated. None for a tap that can leave [-1, 1].
        saturated: The share under the first, and the share over the second.
    """

    mean: float
    edges: np.ndarray
    shares: np.ndarray
    thresholds: tuple[float, float] | None
    saturated: tuple[float, float] | None


def _statistics(values: np.ndarray, driven: np.ndarray) -> TapStatistics:
    finite = values[np.isfinite(values)]
    mean = float(values.mean(dtype=np.float64)) if finite.size == values.size else np.nan
    # A ReLU that happens to be small is no shut gate.
    reached = np.concatenate([finite, driven[~np.isnan(driven)]])
    low, high = (float(reached.min()), float(reached.max())) if finite.size else (-np.inf, np.inf)
    low, high = low + _ROUNDING, high - _ROUNDING
    bounds = next((bounds for bounds in _SATURATED if bounds[0] <= low and high <= bounds[1]), None)
    counts, edges = np.histogram(finite.clip(*bounds) if bounds else finite.astype(np.float64), _BINS, bounds)
    if bounds is None:
        return TapStatistics(mean, edges, counts / values.size, None, None)
    under, over = _SATURATED[bounds]
    saturated = float((values < under).mean()), float((values > over).mean())
    return TapStatistics(mean, edges, counts / values.size, (under, over), saturated)


def tap_statistics(trajectory: Trajectory) -> dict[str, TapStatistics]:
    """For each tap, in the cell's order."""
    real, driven = trajectory.real, trajectory.driven_taps
    return {name: _statistics(np.asarray(x)[real], np.asarray(driven[name])) for name, x in trajectory.taps.items()}


def first_sequence(trajectory: Trajectory) -> dict[str, np.ndarray]:
    """Each tap's values `[T, _]` over the real steps of the first sequence, in the order of the input."""
    real, order = trajectory.real[:, 0], -1 if trajectory.reverse else 1
    return {name: np.asarray(values)[real, 0][::order] for name, values in trajectory.taps.items()}
