"""Saves at intervals."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from ...builder import HOOKS
from ...checkpoint.history.retention import RECOVERY
from ...errors import ConfigError
from ..core import core_of
from ..intervals import Strategy, Unset, check_count, counts_updates, occasion, strategy_of
from ..traits import Traits
from .saver import SaveHook

if TYPE_CHECKING:
    from ...trainer import EpochBasedTrainer

_USUAL_MINUTES = 25  # It leaves five for the window to close and the save to be written.


@HOOKS.register_module()
@dataclass
class CheckpointHook(SaveHook):
    """Saves at intervals, and adds a recovery save when too much time has passed without a resumable one.

    It is on by default. A recovery save counts towards no limit, and goes when the next resumable save is there.

    Args:
        interval: In the strategy's unit. By default 1, or a tenth of a run with `max_updates`. `auto` saves each epoch,
            and adds as many recovery saves as `time_share` allows.
        save_strategy: `by_epoch`, `by_step` (iterations), `by_update` or `no`. By default the first, or `by_update` in
            a run with `max_updates`.
        by_epoch: True and False are other spellings of the first two.
        minutes: The longest time without a resumable save. By default 25, or no limit with `save_trainer_state: false`.
            `.inf` turns it off.
        save_last: Whether to save at the end of the run too.
        keep_every: Also keep every n-th of its checkpoints for good.
        time_share: Under `interval: auto`, the share of the run's time that saving may take.
    """

    interval: int | Literal["auto"] = Unset(1)
    save_strategy: Strategy | None = None
    by_epoch: bool | None = None
    minutes: float | None = None
    save_last: bool = True
    keep_every: int | None = None
    time_share: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        self._strategy = strategy_of(self.save_strategy, self.by_epoch)
        self._interval: int | None = None
        if isinstance(self.interval, Unset):
            self.interval = int(self.interval)
        elif self.interval != "auto":
            check_count(self.interval, "interval")
            self._interval = self.interval
        if self.interval == "auto" and self._strategy == "by_step":
            self._strategy = "no"
        if self.keep_every is not None:
            check_count(self.keep_every, "keep_every")
        if self.minutes is not None and not self.minutes > 0:
            raise ConfigError(f"minutes must be above 0, found {self.minutes}.")
        if not 0 < self.time_share < 1:
            raise ConfigError(f"time_share must be between 0 and 1, found {self.time_share}.")
        self._by_clock = self.minutes is not None or self.interval == "auto"
        self._saves_state = self._by_clock or (self.save_trainer_state and self.save_strategy != "no")
        self._seconds = 60 * (self.minutes or (_USUAL_MINUTES if self._saves_state else math.inf))
        self._asked = 0.0

    @property
    def _unit(self) -> str | None:
        return {"by_step": "iter", "by_update": "update"}.get(self._strategy)

    def _engine_attach(self, trainer: EpochBasedTrainer) -> None:
        super()._engine_attach(trainer)
        if self.save_strategy is None and self.by_epoch is None:
            self._strategy = "by_update" if counts_updates(trainer) else "by_epoch"

    def _engine_traits(self) -> Traits:
        every = self._strategy, self._interval
        return replace(super()._engine_traits(), hosts_recovery=True, saves_state=self._saves_state, saves=every)

    def before_run(self, trainer: EpochBasedTrainer) -> None:
        self.check_filename(trainer)
        self._asked = time.monotonic()
        if self.save_last and (self.save_strategy != "no" or self._by_clock):
            self.request(trainer, unit=self._unit, at_end=True)

    def after_train_iter(self, trainer: EpochBasedTrainer) -> None:
        is_inside_epoch = self._strategy == "by_epoch" and core_of(trainer).state.progress.batches_left != 0
        number = 0 if is_inside_epoch else occasion(trainer, self._strategy, self._interval)
        if number:
            self.request(trainer, unit=self._unit, permanent=bool(self.keep_every and number % self.keep_every == 0))
        elif self._is_time(trainer) and trainer.world.is_main:
            self._asked = time.monotonic()
            trainer.request_checkpoint(series=RECOVERY, save_dir=self.save_dir, trainable_only=self.trainable_only)

    def _is_time(self, trainer: EpochBasedTrainer) -> bool:
        """Whether the clock asks for a recovery save."""
        if self.interval != "auto" and time.monotonic() - self._asked < self._seconds:
            return False
        saves = core_of(trainer).saves
        waited = time.monotonic() - max(self._asked, saves.last_resumable)
        if waited >= self._seconds:
            return True
        # Until a save has been measured its cost counts as 0, so the first comes at once.
        return (
            self.interval == "auto"
            and not saves.checkpointer.is_saving
            and waited >= saves.checkpointer.cost / self.time_share
        )
