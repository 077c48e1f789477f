"""Advances the schedules."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ..builder import HOOKS
from ..builder.build import construct
from ..config.paths import ConfigPath
from ..errors import ConfigError, suggest
from ..metrics.ranking import direction
from ..optim.schedule import Schedule
from ..optim.warmup import Warmup
from .accumulation import GradientAccumulationHook
from .core import core_of
from .intervals import Strategy, counts_updates, strategy_of
from .priority import Priority
from .traits import Traits
from .watcher import MetricWatcher

if TYPE_CHECKING:
    from ..trainer import EpochBasedTrainer

# The trainer's counter that each strategy follows, and each counter's name for people.
_COUNTERS = {"by_epoch": "epoch", "by_step": "iter", "by_update": "updates"}
_UNITS = {"epoch": "epochs", "iter": "iterations", "updates": "updates"}


@HOOKS.register_module()
@dataclass
class LrSchedulerHook(MetricWatcher):
    """Steps the learning rate schedulers, and applies a warm-up.

    Args:
        lr_strategy: When to step: `by_epoch`, `by_step` (iterations), `by_update` or `no`. By default each epoch, or
            each update in a run with `max_updates`.
        warmup: `type`, `warmup_iters` and `warmup_ratio`. It counts in the same unit.
        metric_key: What `ReduceLROnPlateau` is told. By default `val_loss`.
        by_epoch: True and False are other spellings of the first two strategies.
        optimizer: The name of the one whose scheduler it steps. By default all.
    """

    PRIORITY = Priority.LOW

    lr_strategy: Strategy | None = None
    warmup: dict[str, Any] | None = None
    metric_key: str | None = None
    by_epoch: bool | None = None
    optimizer: str | None = None

    def __post_init__(self) -> None:
        self._strategy = strategy_of(self.lr_strategy, self.by_epoch)
        self._warmup: Warmup | None = construct(Warmup, self.warmup, ConfigPath(("warmup",))) if self.warmup else None
        self._schedules: dict[str, Schedule] = {}
        self._stepped: set[str] = set()
        self._window: object = None  # The last that had an update.

    def _engine_traits(self) -> Traits:
        return replace(super()._engine_traits(), optimizer=self.optimizer)

    @property
    def watched(self) -> str | None:
        return (self.metric_key or "val_loss") if any(each.is_plateau for each in self._schedules.values()) else None

    def after_init(self, trainer: EpochBasedTrainer) -> None:
        schedules = core_of(trainer).state.optimization.schedules
        if self.optimizer is not None and self.optimizer not in schedules:
            raise ConfigError(
                f"LrSchedulerHook: there is no optimizer {self.optimizer!r}.{suggest(self.optimizer, schedules)}"
            )
        self._schedules = {name: each for name, each in schedules.items() if self.optimizer in (None, name)}
        self._stepped = set()
        if self._strategy == "no":
            self._schedules = {}
        elif self.metric_key and self._schedules and self.watched is None:
            raise ConfigError("LrSchedulerHook: metric_key is for ReduceLROnPlateau, which the scheduler is not.")
        is_unset = self.lr_strategy is None and self.by_epoch is None
        for schedule in self._schedules.values():
            by_update = is_unset and (counts_updates(trainer) or schedule.reads_length)
            schedule.drive("updates" if by_update else _COUNTERS[self._strategy], self._warmup)

    def before_run(self, trainer: EpochBasedTrainer) -> None:
        """Refuse a schedule that would fail during the run, and warn of one that seems meant for another unit."""
        super().before_run(trainer)
        planned = {str(each.unit): self._planned_steps(trainer, each) for each in self._schedules.values()}
        for schedule in self._schedules.values():
            steps, unit = planned[str(schedule.unit)], _UNITS[str(schedule.unit)]
            self._check_settings(trainer, schedule)
            if steps is not None and (total := getattr(schedule.scheduler, "total_steps", steps)) < steps:
                raise ConfigError(
                    f"{type(schedule.scheduler).__name__} has total_steps={total}, and would fail before the end "
                    f"of this run, which steps it {steps} times ({unit})."
                )
            if doubt := self._doubt(trainer, schedule, steps):
                trainer.logger.warning(
                    f"{doubt} The schedule counts {unit}. For another unit, set "
                    "train.lr_scheduler.options.lr_strategy to by_epoch, by_step or by_update."
                )
        for counter, steps in planned.items():
            if self._warmup is not None:
                trainer.logger.info(f"{self._warmup.type} lasts {self._warmup.warmup_iters} {_UNITS[counter]}.")
                if steps is not None and self._warmup.warmup_iters > steps:
                    trainer.logger.warning(f"The warm-up is longer than the run, which has {steps} {_UNITS[counter]}.")

    def _check_settings(self, trainer: EpochBasedTrainer, schedule: Schedule) -> None:
        scheduler = schedule.scheduler
        if fault := schedule.fault:
            raise ConfigError(fault)
        for name in ("step_size", "T_max"):
            if getattr(scheduler, name, 1) == 0:
                raise ConfigError(f"{type(scheduler).__name__} has {name}=0, and would fail at its first step.")
        if schedule.is_plateau and self.watched is not None:
            with contextlib.suppress(ConfigError):
                if (rule := direction(self.watched, "auto")) != scheduler.mode:
                    trainer.logger.warning(
                        f"ReduceLROnPlateau has mode {scheduler.mode}, but {self.watched} calls for {rule}."
                    )

    def _doubt(self, trainer: EpochBasedTrainer, schedule: Schedule, steps: int | None) -> str | None:
        """What suggests that the schedule was written for another unit than it is stepped in."""
        scheduler, kind = schedule.scheduler, type(schedule.scheduler).__name__
        if (scheduler is None and self._warmup is None) or schedule.is_plateau:
            return None
        if steps and (total := getattr(scheduler, "total_steps", 0)) >= 2 * steps:
            return f"{kind} has total_steps={total}, but this run steps it only {steps} times."
        if self.lr_strategy is not None or self.by_epoch is not None or schedule.reads_length:
            return None
        if schedule.unit != "epoch":
            return f"The run has both max_epochs and max_updates, and {kind} no unit." if trainer.max_epochs else None
        if not schedule.steps and not any(schedule.rates):
            return "The rate is 0 for the whole first epoch."
        if steps == 0:
            return "The run ends inside its first epoch, so the rate never changes."
        if steps is None:
            return "The data has no length, and the rate does not change before it ends."
        if (total := getattr(scheduler, "T_max", 0)) >= 10 * steps:
            return f"{kind} has T_max={total}, but this run steps it only {steps} times."
        return None

    def _planned_steps(self, trainer: EpochBasedTrainer, schedule: Schedule) -> int | None:
        """How often this run is going to step the schedule, if that can be known."""
        iterations, length, state = trainer.max_iters, trainer.iters_per_epoch, core_of(trainer).state
        if schedule.unit == "epoch":
            if iterations and length:
                return iterations // length
            return None if state.progress.max_iters or counts_updates(trainer) else trainer.max_epochs
        if schedule.unit == "updates" and counts_updates(trainer):
            return trainer.updates + (state.length.outlook().updates_left or 0)
        if iterations is None or (schedule.unit == "updates" and not length):
            return None
        factor = state.optimization.cumulative_iters
        if schedule.unit == "iter":
            return iterations - min(factor, length or factor) + 1
        if trainer.get_hook(GradientAccumulationHook):
            return None
        assert length
        return iterations // length * -(-length // factor) + -(-(iterations % length) // factor)

    def after_optimizer_step(self, trainer: EpochBasedTrainer) -> None:
        optimization = core_of(trainer).state.optimization
        self._stepped.update(member.name for member in optimization.stepping.members)
        if optimization.window.is_late:  # No checkpoint holds `_stepped`, so nothing may wait there for the next batch.
            self._advance(trainer, by_step=False)

    def after_train_iter(self, trainer: EpochBasedTrainer) -> None:
        optimization = core_of(trainer).state.optimization
        if optimization.window.is_skipped and optimization.window.closes:
            self._stepped.update(optimization.updaters)
        self._advance(trainer, by_step=trainer.updates > 0)

    def _advance(self, trainer: EpochBasedTrainer, *, by_step: bool) -> None:
        """Step the schedules that count iterations, and those whose optimizer has stepped since the last call."""
        window = core_of(trainer).state.optimization.window
        for name, schedule in self._schedules.items():
            has_stepped = name in self._stepped
            if schedule.reads_length:  # It ends with the run, also if its own optimizer leaves out some updates.
                has_stepped = bool(self._stepped) and window is not self._window
            if (schedule.unit == "iter" and by_step) or (schedule.unit == "updates" and has_stepped):
                schedule.advance()
        if self._stepped:
            self._window = window
            self._stepped.clear()

    def after_train_epoch(self, trainer: EpochBasedTrainer) -> None:
        super().after_train_epoch(trainer)
        for schedule in self._schedules.values():
            if schedule.unit == "epoch":
                schedule.advance()

    def check(self, trainer: EpochBasedTrainer, value: float) -> None:
        for schedule in self._schedules.values():
            if schedule.is_plateau:
                schedule.report(value)


@HOOKS.register_module()
@dataclass
class PlateauLrSchedulerHook(LrSchedulerHook):
    """LrSchedulerHook under the name that ModelScope has for ReduceLROnPlateau."""
