"""Saves the best by a metric."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from ...builder import HOOKS
from ...metrics.ranking import direction
from ..core import core_of
from ..intervals import check_count, counts_updates
from ..watcher import MetricWatcher
from .saver import SaveHook

if TYPE_CHECKING:
    from ...trainer import EpochBasedTrainer


@HOOKS.register_module()
@dataclass
class BestCkptSaverHook(SaveHook, MetricWatcher):
    """Keeps the checkpoints that are best by a metric. `train.checkpoint.best` turns it on.

    Args:
        metric_key: The metric that ranks them. Without validation data there is `train_loss`, at each epoch's end.
        rule: `min`, `max`, or `auto`, which knows common names such as loss, error, perplexity, accuracy, F1, mAP and
            IoU, and refuses others. NaN never ranks, and in a tie the earlier one stays.
        max_checkpoint_num: How many to keep.
        interval: Look at every n-th evaluation only. A run that has fewer looks at its last.
        restore_best: Whether `train()` ends with the best weights in the model.
    """

    metric_key: str = "val_loss"
    rule: Literal["auto", "min", "max"] = "auto"
    max_checkpoint_num: int = field(default=1, kw_only=True)
    interval: int = 1
    restore_best: bool = False

    _checks_closing = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count(self.interval, "interval")
        self._rule = direction(self.metric_key, self.rule)
        self.evaluations = 0

    @property
    def watched(self) -> str:
        return self.metric_key

    def after_init(self, trainer: EpochBasedTrainer) -> None:
        self.evaluations = 0

    def before_run(self, trainer: EpochBasedTrainer) -> None:
        super().before_run(trainer)
        self.check_filename(trainer)
        if self.restore_best:
            core_of(trainer).state.requests.restore_best_at_end(self.name)

    def check(self, trainer: EpochBasedTrainer, value: float) -> None:
        self.evaluations += 1
        is_last_chance = self.evaluations < self.interval and core_of(trainer).state.progress.is_at_end()
        if self.evaluations % self.interval and not is_last_chance:
            return
        if math.isnan(value):
            trainer.logger.warning(f"{self.metric_key} is NaN, which does not rank.")
            return
        is_first = trainer.get_hook(BestCkptSaverHook)[0] is self
        unit = "update" if counts_updates(trainer) else None
        self.request(trainer, unit=unit, score=value, rule=self._rule, metric_key=self.metric_key, primary=is_first)

    def after_run(self, trainer: EpochBasedTrainer) -> None:
        if self.evaluations < self.interval and not core_of(trainer).checkpointer.best_of(self.name):
            trainer.logger.info(f"{self.name} has kept no best in the {self.evaluations} evaluation(s) so far.")

    def state_dict(self) -> dict[str, Any]:
        return {"evaluations": self.evaluations}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.evaluations = state_dict["evaluations"]
