"""Whether a loss or a gradient norm is a spike. Pure functions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

LEAST_HISTORY = 4
_LEAST_SPREAD = 0.02  # Of the values' size, so that one which is nearly constant may still move.


@dataclass(frozen=True)
class SpikeRules:
    """The arguments of RollbackHook."""

    sigma: float
    history: int
    patience: int
    back: int
    max_rollbacks: int


def is_spike(value: float, healthy: Sequence[float], sigma: float) -> bool:
    """Whether `value` is not finite, or is above the `ceiling` of the `healthy` values before it."""
    if not math.isfinite(value):
        return True
    return len(healthy) >= LEAST_HISTORY and value > max(healthy) and value > ceiling(healthy, sigma)


def ceiling(healthy: Sequence[float], sigma: float) -> float:
    """`sigma` deviations above the mean, and more where the noise has a long tail.

    The losses of small batches, and most norms, vary by factors: a hard batch is many deviations above the mean. So
    the deviations are also counted in logarithms, up to 3 `sigma` times the highest value.
    """
    values = np.array(healthy)
    if not values.any():  # Nothing says how large a value may be.
        return math.inf
    # Few values tell their spread badly, hence Student's correction, and a wider least spread.
    reach = sigma * (1 + sigma**2 / (4 * len(values)))
    top, middle = values.max(), np.median(values)
    spread = max(values.std(), max(_LEAST_SPREAD, 1 / len(values)) * np.abs(values).mean())
    plain = max(values.mean() + reach * spread, top + (top - middle))
    if values.min() < 0:
        return float(plain)
    logarithms = np.log(values.clip(min=top * 1e-12))
    by_factors = min(logarithms.mean() + reach * logarithms.std(), math.log(top * 3 * sigma))
    return float(max(plain, math.exp(by_factors)))
