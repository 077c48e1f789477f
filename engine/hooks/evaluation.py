"""Decides when to evaluate."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ..builder import HOOKS
from ..errors import ConfigError
from .core import core_of
from .hook import Hook
from .intervals import Strategy, Unset, check_count, counts_updates, occasion, strategy_of
from .traits import Traits

if TYPE_CHECKING:
    from ..trainer import EpochBasedTrainer


@HOOKS.register_module()
@dataclass
class EvaluationHook(Hook):
    """Asks for an evaluation at intervals, and at the end of the run.

    Args:
        interval: In the strategy's unit. By default each epoch, or a tenth of a run with `max_updates`.
        eval_strategy: `by_epoch`, `by_step` (iterations), `by_update` or `no`.
        by_epoch: True and False are other spellings of the first two.
    """

    interval: int = Unset(1)
    eval_strategy: Strategy | None = None
    by_epoch: bool | None = None

    strategy, _has_interval = "no", True  # For a subclass that has an `__init__` of its own.

    def __post_init__(self) -> None:
        check_count(self.interval, "interval")
        self.strategy = strategy_of(self.eval_strategy, self.by_epoch)
        self._has_interval, self.interval = not isinstance(self.interval, Unset), int(self.interval)

    def _engine_attach(self, trainer: EpochBasedTrainer) -> None:
        if self.eval_strategy is None and self.by_epoch is None and self.strategy in ("by_epoch", "by_update"):
            self.strategy = "by_update" if counts_updates(trainer) else "by_epoch"

    def _engine_traits(self) -> Traits:
        return replace(super()._engine_traits(), evaluates=(self.strategy, self._given_interval()))

    def _given_interval(self) -> int | None:
        """None if the interval was left at its default, which depends on the run."""
        return self.interval if self._has_interval or self.interval != 1 else None

    def before_run(self, trainer: EpochBasedTrainer) -> None:
        if self.strategy != "no" and not (trainer.has_validation or core_of(trainer).hooks.shows_samples()):
            raise ConfigError("EvaluationHook has no data. Set dataset.val, or pass eval_dataset.")

    def after_train_iter(self, trainer: EpochBasedTrainer) -> None:
        is_due = occasion(trainer, self.strategy, self._given_interval())
        if is_due or (self.strategy != "no" and self.is_last_iter(trainer)):
            core_of(trainer).state.scored_at.closing = None if is_due else trainer.iter + 1
            trainer.request_evaluation(all_ranks=True)
