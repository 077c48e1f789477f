"""A median, and how far it can be trusted."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

_TAIL = 0.025


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> Estimate:
        """With the sign test's 95% interval, which assumes no distribution. Up to eight samples give their range."""
        ordered, count = sorted(samples), len(samples)
        left_out = 0
        while sum(math.comb(count, below) for below in range(left_out + 2)) <= _TAIL * 2**count:
            left_out += 1
        return cls(median(ordered), ordered[left_out], ordered[count - 1 - left_out])

    @classmethod
    def once(cls, value: float) -> Estimate:
        """For a count of bytes, which noise does not reach."""
        return cls(value, value, value)

    def verdict(self, target: float) -> str:
        return "met" if self.high <= target else "MISSED" if self.low > target else "unclear"
