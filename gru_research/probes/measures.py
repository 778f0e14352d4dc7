"""A run's stored findings as curves and single numbers, by which runs compare."""

import math
from typing import Any

import numpy as np

from gru_research.probes.curves import Curve

# What `measures` gives, with the words for each.
TITLES = {
    "initial_gradient_left": "log10 of the gradient left, at step 0",
    "gradient_left": "log10 of the gradient left",
    "carry_share": "carry's share of the gradient",
    "half_life": "median half-life, steps",
    "longest_half_life": "longest half-life, steps",
    "saturation": "saturated share of gate values",
    "lyapunov_exponent": "largest Lyapunov exponent, nats a step",
}


def relative(curve: Curve) -> np.ndarray:
    """log10 of the norm at each lag, as a share of that at lag 0."""
    with np.errstate(invalid="ignore"):
        return curve.log10 - curve.log10[0]


def carry_share(layer: dict[str, Any]) -> np.ndarray:
    """At each lag, the carry's norm as a share of the sum of both parts' norms.

    It is empty where no gradient gets onto a carry: without one, or if the output reads it through a recurrent matrix.
    """
    if not layer["has_carry"] or set(layer["carry"]["status"][1:]) == {"zero"}:
        return np.zeros(0)
    carry, gates = (Curve.from_json(layer[part]).log10 for part in ("carry", "gates"))
    with np.errstate(invalid="ignore", over="ignore"):
        return 1 / (1 + 10 ** (gates - carry))


def stored_half_lives(layer: dict[str, Any]) -> np.ndarray:
    """Those of the units, from the shortest. Empty without a carry, or if the states were not finite."""
    # JSON has null both for infinity and for NaN, and only the states tell which it is.
    if not layer["has_carry"] or "not_finite" in layer["status"]:
        return np.zeros(0)
    return np.sort([math.inf if x is None else x for x in layer["half_life"]])


def saturation(layer: dict[str, Any]) -> dict[str, float]:
    """The saturated share of each tap that lies within [0, 1], as a sigmoid gate does."""
    return {name: sum(x["saturated"]) for name, x in layer["taps"].items() if x["saturated"] and x["thresholds"][0] > 0}


def stored_exponents(layer: dict[str, Any]) -> np.ndarray:
    """From the largest, with NaN for one that is not finite."""
    return np.array(layer["lyapunov_exponents"], float)


def measures(findings: dict[str, Any]) -> dict[str, float]:
    """Each of `TITLES` that has a meaning for the run's top layer."""
    layer = findings["layers"][findings["top"]]
    first = [Curve.from_json(snapshot) for snapshot in findings["history"] if snapshot["step"] == 0]
    lives, shares, gates = stored_half_lives(layer), carry_share(layer)[1:], list(saturation(layer).values())
    shares, exponents = shares[~np.isnan(shares)], stored_exponents(layer)
    found = {
        "initial_gradient_left": relative(first[0])[-1] if first else math.nan,
        "gradient_left": relative(Curve.from_json(layer))[-1],
        "carry_share": shares.mean() if len(shares) else math.nan,
        "half_life": np.quantile(lives, 0.5, method="lower") if len(lives) else math.nan,
        "longest_half_life": lives[-1] if len(lives) else math.nan,
        "saturation": np.mean(gates) if gates else math.nan,
        "lyapunov_exponent": exponents[0] if len(exponents) else math.nan,
    }
    return {name: float(x) for name, x in found.items() if not math.isnan(x)}
