"""The base of hooks that record metrics."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, get_args

from ..reporting.images import Pixels
from .core import core_of
from .hook import Hook
from .intervals import Strategy, Unset, check_count, counts_updates, occasion, strategy_of
from .priority import Priority
from .traits import Traits

if TYPE_CHECKING:
    from ..trainer import EpochBasedTrainer


@dataclass
class LoggerHook(Hook, ABC):
    """The base of a logger. Its `write` gets the means of every interval, and each evaluation's metrics.

    All three `write` methods are called on rank 0 alone, and again for the steps that a resume repeats.

    Args:
        interval: In the strategy's unit. By default 10, or 1 by epochs.
        log_strategy: `by_step` (iterations), `by_update`, `by_epoch` or `no`. By default the first, or the second in a
            run with `max_updates`.
    """

    PRIORITY = Priority.VERY_LOW

    interval: int = Unset(10)
    log_strategy: Strategy | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_count(self.interval, "interval")
        strategy_of(self.log_strategy, None)
        if isinstance(self.interval, Unset):
            self.interval = 1 if self.log_strategy == "by_epoch" else int(self.interval)

    @abstractmethod
    def write(self, trainer: EpochBasedTrainer, mode: str, iteration: int, values: dict[str, Any]) -> None:
        """Record some values.

        Args:
            trainer: The trainer.
            mode: `train` or `val`.
            iteration: The batches that are done.
            values: The means since the last call with the learning rates, or the metrics.
        """

    def write_image(self, trainer: EpochBasedTrainer, name: str, iteration: int, image: Pixels) -> None:
        """What `trainer.log_image` was given, as an array of bytes: height by width by 3 (RGB) or 4 (RGBA)."""

    def write_text(self, trainer: EpochBasedTrainer, name: str, iteration: int, text: str) -> None:
        """What `trainer.log_text` was given."""

    def _engine_traits(self) -> Traits:
        return replace(super()._engine_traits(), needs_own_name=True)

    def _engine_attach(self, trainer: EpochBasedTrainer) -> None:
        trainer.log_buffer.add_reader(self.name)
        usual = "by_update" if counts_updates(trainer) else "by_step"
        self._strategy = str(self.log_strategy) if self.log_strategy in get_args(Strategy) else usual
        self._rates: dict[str, float] = {}

    def before_train_iter(self, trainer: EpochBasedTrainer) -> None:
        """Notes the rates, which by `after_train_iter` are the next batch's."""
        if self._strategy != "by_step" or (trainer.iter + 1) % self.interval == 0:
            schedules, self._rates = core_of(trainer).state.optimization.schedules, {}
            for name, schedule in schedules.items():
                self._rates |= schedule.named_rates("lr" if len(schedules) == 1 else f"lr/{name}")

    def after_train_iter(self, trainer: EpochBasedTrainer) -> None:
        if self._strategy == "by_step":  # The usual case, without a call.
            if (trainer.iter + 1) % self.interval:
                return
        elif not occasion(trainer, self._strategy, self.interval):
            return
        means = trainer.log_buffer.read(self.name)
        if self._writes_here(trainer):
            state = core_of(trainer).state
            values = self._counted(trainer, "train", state.length.updates_by_batch()[1], self._rates | means)
            if state.log_buffer.throughput.shared_tokens:
                values.setdefault("tokens", state.log_buffer.throughput.shared_tokens)
            self.write(trainer, "train", trainer.iter + 1, values | state.feeds.train.usage())

    def after_val(self, trainer: EpochBasedTrainer) -> None:
        has_result = trainer.has_validation or trainer.metric_values
        if has_result and trainer.evaluation_counts and self._writes_here(trainer):
            self.write(
                trainer, "val", trainer.iter, self._counted(trainer, "val", trainer.updates, trainer.metric_values)
            )

    def _engine_write(self, trainer: EpochBasedTrainer, mode: str, values: dict[str, Any]) -> None:
        if (mode == "val" or self._strategy != "no") and self._writes_here(trainer):
            self.write(trainer, mode, trainer.iter, self._counted(trainer, mode, trainer.updates, values))

    def _writes_here(self, trainer: EpochBasedTrainer) -> bool:
        """Count a write that is due, as every rank must, and return whether this rank makes it."""
        core_of(trainer).state.records.logger_writes += 1
        return trainer.world.is_main

    def _counted(self, trainer: EpochBasedTrainer, mode: str, updates: int, values: dict[str, Any]) -> dict[str, Any]:
        """A copy of `values`, with the count of updates if the run or this logger goes by them."""
        if self._strategy != "by_update" and not counts_updates(trainer):
            return dict(values)
        return {"updates": updates} | {f"{mode}/{key}" if key == "updates" else key: values[key] for key in values}
