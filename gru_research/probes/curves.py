"""A gradient's norm against lag, and findings as strict JSON."""

import dataclasses
import math
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

_SMALLEST, _LARGEST = sys.float_info.min, sys.float_info.max


@dataclasses.dataclass(frozen=True)
class Curve:
    """A norm at each lag from 0: the mean over sequences.

    Attributes:
        log10: Its logarithm, which has no limit of range. It is -inf where the computed norm is zero.
        lost: Where that zero comes from rounding, in a step so saturated that float32 leaves it no slope.
    """

    log10: np.ndarray
    lost: np.ndarray

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Curve":
        """From the lists `log10_gradient_norm` and `status`."""
        log10, status = np.array(stored["log10_gradient_norm"], np.float64), np.array(stored["status"])
        vanished = np.isnan(log10) & (status != "not_finite")
        return cls(np.where(vanished, -np.inf, log10), vanished & (status == "underflow"))

    @property
    def status(self) -> np.ndarray:
        """At each lag "ok", "zero", or why `norm` is not the norm: "underflow", "overflow" or "not_finite"."""
        conditions = {
            "not_finite": np.isnan(self.log10) | np.isposinf(self.log10),
            "zero": np.isneginf(self.log10) & ~self.lost,
            "underflow": self.log10 < np.log10(_SMALLEST),
            "overflow": self.log10 > np.log10(_LARGEST),
        }
        return np.select(list(conditions.values()), list(conditions), "ok")

    @property
    def norm(self) -> np.ndarray:
        """In float64. A norm beyond that range is held at its edge, so 0 always means a true zero."""
        with np.errstate(over="ignore", under="ignore"):
            return np.where(self.status == "zero", 0.0, np.clip(10.0**self.log10, _SMALLEST, _LARGEST))


class Flow(NamedTuple):
    """The gradient in one direction of one layer. As vectors, `total` is the sum of the other two.

    Attributes:
        carry: The part that has crossed no recurrent matrix since it entered the layer.
        gates: The part that has.
    """

    total: Curve
    carry: Curve
    gates: Curve


class Snapshot(NamedTuple):
    """The gradient by lag in the top layer's forward direction, at one moment of training."""

    gradient: Curve
    with_attention: Curve | None

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Snapshot":
        """The inverse of `to_json`."""
        return cls(Curve.from_json(stored), stored["with_attention"] and Curve.from_json(stored["with_attention"]))

    def to_json(self) -> dict[str, Any]:
        """Plain data."""
        return jsonable(self.gradient) | {"with_attention": jsonable(self.with_attention)}


def jsonable(value: Any) -> Any:
    """`value` as lists, dicts and finite numbers. JSON has no NaN or infinity, so those become null."""
    if isinstance(value, Curve):
        return jsonable({"gradient_norm": value.norm, "log10_gradient_norm": value.log10, "status": value.status})
    if dataclasses.is_dataclass(value):
        return jsonable(vars(value))
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | list | tuple):
        return [jsonable(item) for item in (value.tolist() if isinstance(value, np.ndarray) else value)]
    return None if isinstance(value, float) and not math.isfinite(value) else value
