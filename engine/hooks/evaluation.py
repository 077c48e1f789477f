"""Decides when to evaluate."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..builder import HOOKS
from ..errors import ConfigError
from .hook import Hook
from .intervals import Strategy, check_count, occasion, strategy_of

if TYPE_CHECKING:
    from ..trainer import EpochBasedTrainer


@HOOKS.register_module()
@dataclass
class EvaluationHook(Hook):
    """Asks for an evaluation every `interval` epochs or iterations."""

    interval: int = 1
    eval_strategy: Strategy | None = None
    by_epoch: bool | None = None

    def __post_init__(self) -> None:
        check_count(self.interval, "interval")
        self.strategy = strategy_of(self.eval_strategy, self.by_epoch)

    def before_run(self, trainer: EpochBasedTrainer) -> None:
        if self.strategy != "no" and not trainer.has_validation:
            raise ConfigError("EvaluationHook has no data. Set dataset.val, or pass eval_dataset.")

    def after_train_iter(self, trainer: EpochBasedTrainer) -> None:
        if occasion(trainer, self.strategy, self.interval) or (
            self.is_last_iter(trainer) and self._ends_unscored(trainer)
        ):
            trainer.request_evaluation(all_ranks=True)

    def _ends_unscored(self, trainer: EpochBasedTrainer) -> bool:
        is_cut_short = self.strategy == "by_epoch" and not self.end_of_epoch(trainer)
        return self.strategy != "no" and (is_cut_short or not trainer.metric_values)
