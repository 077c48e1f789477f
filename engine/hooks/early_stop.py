"""Stops a run that no longer improves."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from ..builder import HOOKS
from ..errors import ConfigError
from ..metrics.ranking import direction, is_better
from .intervals import check_count
from .priority import Priority
from .watcher import MetricWatcher

if TYPE_CHECKING:
    from ..trainer import EpochBasedTrainer


@HOOKS.register_module()
@dataclass
class EarlyStopHook(MetricWatcher):
    """Stops the run when a metric no longer improves. The stop holds in a resume, until a setting here changes.

    Args:
        metric_key: The metric to watch. It is checked after each evaluation.
        rule: `min`, `max`, or `auto`, which knows common names such as loss, error, perplexity, accuracy, F1, mAP and
            IoU, and refuses others.
        patience: The run stops at this many checks in a row that fail to beat the best.
        min_delta: By how much a value must beat it.
        check_finite: Whether to stop at once if the metric is NaN or infinite.
    """

    PRIORITY = Priority.VERY_LOW

    metric_key: str = "val_loss"
    rule: Literal["auto", "min", "max"] = "auto"
    patience: int = 3
    min_delta: float = 0.0
    check_finite: bool = True

    def __post_init__(self) -> None:
        check_count(self.patience, "patience")
        if not self.min_delta >= 0:
            raise ConfigError(f"min_delta must be 0 or more, found {self.min_delta}.")
        self._rule = direction(self.metric_key, self.rule)
        self.best: float | None = None
        self.misses = 0

    @property
    def watched(self) -> str:
        return self.metric_key

    def after_init(self, trainer: EpochBasedTrainer) -> None:
        self.best, self.misses = None, 0

    def check(self, trainer: EpochBasedTrainer, value: float) -> None:
        if self.check_finite and not math.isfinite(value):
            self._stop(trainer, f"{self.metric_key} is {value}")
        elif is_better(value, self.best, self._rule, self.min_delta):
            self.best, self.misses = value, 0
        else:
            self.misses += 1
            if self.misses >= self.patience:
                best = "no value yet" if self.best is None else f"{self.best:.6g}"
                self._stop(trainer, f"{self.metric_key} has not improved on {best} in {self.misses} checks")

    def _stop(self, trainer: EpochBasedTrainer, why: str) -> None:
        trainer.logger.info(f"Stopping early in epoch {trainer.epoch + 1}, after iteration {trainer.iter}: {why}.")
        trainer.request_stop("early_stop", by=self, all_ranks=True)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "misses": self.misses}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best, self.misses = state_dict["best"], state_dict["misses"]
