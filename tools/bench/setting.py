"""What every row is given, and what it returns."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Sizes:
    rounds: int  # For each contender, after one that is thrown away.
    step_rounds: int
    few_rounds: int  # Where a round is long.
    steps: int
    layers: int  # 64 layers of width 1024, with AdamW's moments, are 0.8 GB.
    width: int
    far_iteration: int
    many_checkpoints: int
    growth: int  # The smaller number of tensors, iterations and checkpoints.
    model_width: int


FULL = Sizes(9, 61, 3, 200, 64, 1024, 1_000_000, 10_000, 300, 256)
QUICK = Sizes(1, 1, 1, 40, 4, 256, 1_000, 100, 10, 16)


@dataclass(frozen=True)
class Setting:
    sizes: Sizes
    device: torch.device
    folder: Path
    others: bool


@dataclass(frozen=True)
class Row:
    label: str
    figure: float
    detail: str = ""
    target: float | None = None
    unit: str = "x"

    @property
    def is_met(self) -> bool:
        return self.target is not None and self.figure <= self.target
