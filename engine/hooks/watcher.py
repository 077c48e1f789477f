"""The base of hooks that act on a metric."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from ..errors import ConfigError
from ..metrics.ranking import look_up
from .core import core_of
from .hook import STAGES, Hook

if TYPE_CHECKING:
    from ..trainer import EpochBasedTrainer

TRAIN_LOSS = "train_loss"


class MetricWatcher(Hook, ABC):
    """Checks after each of the run's own evaluations, or without validation data at each epoch's end."""

    # Whether it checks an evaluation that is made only because the run ends. A longer run would not have had that.
    _checks_closing = False

    @property
    @abstractmethod
    def watched(self) -> str | None:
        """The metric's key, or None to watch nothing."""

    @abstractmethod
    def check(self, trainer: EpochBasedTrainer, value: float) -> None:
        """Act on the metric's new value."""

    def before_run(self, trainer: EpochBasedTrainer) -> None:
        if self.watched not in (None, TRAIN_LOSS) and not trainer.has_validation:
            raise ConfigError(
                f"{type(self).__name__}: nothing produces the metric {self.watched!r}, since there is no "
                f"validation data. There is: {TRAIN_LOSS}."
            )
        hooks = core_of(trainer).hooks
        may_be_requested = hooks.of_user(STAGES) or hooks.is_overridden("train_step")
        if self.watched is not None and trainer.has_validation and not (hooks.evaluates() or may_be_requested):
            raise ConfigError(
                f"{self.name} watches {self.watched!r}, but evaluation is off. Set evaluation.period, or take it out."
            )

    def after_val(self, trainer: EpochBasedTrainer) -> None:
        """An evaluation after nothing but skipped iterations scores the last one's weights again, and is no news."""
        state = core_of(trainer).state
        is_closing = state.scored_at.closing == trainer.iter
        is_repeat = state.skips.has_all_since(state.scored_at.iteration)
        if (
            trainer.has_validation
            and trainer.evaluation_counts
            and not is_repeat
            and (self._checks_closing or not is_closing)
        ):
            self._look(trainer)

    def after_train_epoch(self, trainer: EpochBasedTrainer) -> None:
        if not trainer.has_validation:
            self._look(trainer)

    def _look(self, trainer: EpochBasedTrainer) -> None:
        # Since the last check there may have been no batch, or only skipped ones.
        if self.watched is not None and (self.watched != TRAIN_LOSS or TRAIN_LOSS in trainer.metric_values):
            self.check(trainer, look_up(trainer.metric_values, self.watched, type(self).__name__))
