"""What every row is given, and what it returns."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import torch

from .estimate import Estimate


@dataclass(frozen=True)
class Sizes:
    rounds: int  # For each contender, after one that is thrown away.
    passes: int  # With new trainers for each.
    step_rounds: int  # In each pass.
    few_rounds: int  # Where a round is long.
    steps: int  # In a round. A multiple of the log's interval.
    layers: int  # 64 layers of width 1024, with AdamW's moments, are 0.8 GB.
    width: int
    far_iteration: int
    many_checkpoints: int
    growth: int  # The smaller number of tensors, iterations and checkpoints.
    model_width: int


FULL = Sizes(21, 11, 30, 7, 20, 64, 1024, 1_000_000, 10_000, 300, 256)
QUICK = Sizes(1, 2, 2, 1, 20, 4, 256, 1_000, 100, 10, 16)


@dataclass(frozen=True)
class Setting:
    sizes: Sizes
    device: torch.device
    folder: Path
    others: bool
    other_version: Path | None = None  # A checkout to compare with.


@dataclass(frozen=True)
class Row:
    label: str
    figure: Estimate | None  # None for a baseline.
    detail: str = ""
    target: float | None = None
    unit: str = "x"

    @property
    def verdict(self) -> str:
        return "" if self.figure is None or self.target is None else self.figure.verdict(self.target)
