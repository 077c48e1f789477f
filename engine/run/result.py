"""What `train()` returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class TrainResult:
    """How a run ended, and which checkpoints it has left."""

    metrics: dict[str, Any]  # Of the last evaluation.
    best_score: float | None
    best_checkpoint: str | None
    last_checkpoint: str | None
    stop_reason: str  # "max_epochs", "max_iters", "max_updates", "early_stop", or what `request_stop` was given.
    skipped_iters: list[list[int]] = field(
        default_factory=list
    )  # Those that trained nothing, as in `train.skip_iters`.

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle may be older than a field."""
        vars(self).update({"skipped_iters": [], **state})
