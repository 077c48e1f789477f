"""Warm-up: a factor on the schedule's rate during its first steps."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from ..errors import ConfigError


@dataclass(frozen=True)
class Warmup:
    """The settings of a warm-up, and its factor at each step."""

    type: Literal["ConstantWarmup", "LinearWarmup", "ExponentialWarmup"]
    warmup_iters: int
    warmup_ratio: float = 0.1

    def __post_init__(self) -> None:
        if self.warmup_iters < 0:
            raise ConfigError(f"warmup_iters must be 0 or more, found {self.warmup_iters}.")
        if not 0 <= self.warmup_ratio <= 1:
            raise ConfigError(f"warmup_ratio must be from 0 to 1, found {self.warmup_ratio}.")

    def factor(self, step: int) -> float:
        ratio = self.warmup_ratio
        if self.type == "ConstantWarmup":
            return ratio
        if self.type == "LinearWarmup":
            return ratio + (1 - ratio) * step / self.warmup_iters
        return float(ratio ** (1 - step / self.warmup_iters))
