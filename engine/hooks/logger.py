"""The base of hooks that record metrics."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from .core import core_of
from .hook import Hook
from .intervals import check_count
from .priority import Priority
from .traits import Traits

if TYPE_CHECKING:
    from ..trainer import EpochBasedTrainer


@dataclass
class LoggerHook(Hook, ABC):
    """Calls `write` on rank 0 with the means of every `interval` iterations, and with each evaluation's metrics."""

    PRIORITY = Priority.VERY_LOW

    interval: int = 10

    def __post_init__(self) -> None:
        check_count(self.interval, "interval")
        self._rates: dict[str, float] = {}

    def _engine_traits(self) -> Traits:
        return replace(super()._engine_traits(), needs_own_name=True)

    @abstractmethod
    def write(self, trainer: EpochBasedTrainer, mode: str, iteration: int, values: dict[str, Any]) -> None:
        """`mode` is "train" or "val", and `iteration` counts the batches that are done."""

    def after_init(self, trainer: EpochBasedTrainer) -> None:
        trainer.log_buffer.add_reader(self.name)

    def before_train_iter(self, trainer: EpochBasedTrainer) -> None:
        if (trainer.iter + 1) % self.interval == 0:  # By `after_train_iter`, the rate is the next batch's.
            schedules = core_of(trainer).optimization.schedules
            rates = {"lr" if len(schedules) == 1 else f"lr/{name}": each.rates[0] for name, each in schedules.items()}
            self._rates = {key: rate for key, rate in rates.items() if not math.isnan(rate)}

    def after_train_iter(self, trainer: EpochBasedTrainer) -> None:
        if (trainer.iter + 1) % self.interval == 0:
            values = {**self._rates, **trainer.log_buffer.read(self.name)}
            if trainer.world.is_main:
                self.write(trainer, "train", trainer.iter + 1, values)

    def after_val(self, trainer: EpochBasedTrainer) -> None:
        if trainer.evaluation_counts and trainer.world.is_main:
            self.write(trainer, "val", trainer.iter, dict(trainer.metric_values))
