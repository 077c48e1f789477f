"""Advances the schedules."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from ..builder import HOOKS
from ..builder.build import construct
from ..config.paths import ConfigPath
from ..errors import ConfigError, suggest
from ..metrics.ranking import direction
from ..optim import units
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
        lr_strategy: When to step: `by_epoch`, `by_step` (iterations), `by_update` or `no`. By default in the
            scheduler's own unit or the run's. Where that leaves a doubt, it must be given.
        warmup: Multiplies the schedule's rate for its first W = `warmup_iters` steps. With r = `warmup_ratio` (0.1),
            step t has the factor r for the `type` `ConstantWarmup`, r + (1 - r) t / W for `LinearWarmup`, and r ^ (1 -
            t / W) for `ExponentialWarmup`.
        metric_key: What `ReduceLROnPlateau` is told. By default `val_loss`.
        by_epoch: True and False are other spellings of the first two strategies.
        optimizer: The name of the one whose scheduler it steps. By default all.
        rule: Whether less or more of that metric is better. `auto` goes by its name, or else the scheduler's `mode`.
    """

    PRIORITY = Priority.LOW

    lr_strategy: Strategy | None = None
    warmup: dict[str, Any] | None = None
    metric_key: str | None = None
    by_epoch: bool | None = None
    optimizer: str | None = None
    rule: Literal["auto", "min", "max"] = field(default="auto", kw_only=True)

    _engine_is_shortened = False  # A trial's epochs are not the run's, so they say nothing about a scheduler's unit.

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
            for schedule in self._schedules.values():
                schedule.drive(None, None)  # It may take the place of a hook that has driven them.
            self._schedules = {}
        elif self.metric_key and self._schedules and self.watched is None:
            raise ConfigError("LrSchedulerHook: metric_key is for ReduceLROnPlateau, which the scheduler is not.")
        self._drive(trainer)
        for schedule in self._schedules.values():
            if schedule.is_plateau:
                schedule.set_mode(self._mode_for(schedule.scheduler))

    @property
    def _names_unit(self) -> bool:
        return self.lr_strategy is not None or self.by_epoch is not None

    def _drive(self, trainer: EpochBasedTrainer) -> None:
        """Give each schedule its unit. The limits may change between building the trainer and a start."""
        for schedule in self._schedules.values():
            # A plateau schedule steps by its metric, so the unit is only that of its warm-up.
            has_epochs = trainer.max_epochs is not None or schedule.is_plateau
            default = units.default_unit(
                schedule.scheduler, has_max_epochs=has_epochs, has_max_updates=counts_updates(trainer)
            )
            schedule.drive(_COUNTERS[self._strategy] if self._names_unit else default, self._warmup)

    def _mode_for(self, plateau: Any) -> str:
        """torch's default is `min`, so only `max` shows that the user has thought about it."""
        assert self.watched is not None
        if self.rule != "auto":
            return direction(self.watched, self.rule)
        with contextlib.suppress(ConfigError):
            return "max" if plateau.mode == "max" else direction(self.watched, "auto")
        return str(plateau.mode)

    def before_run(self, trainer: EpochBasedTrainer) -> None:
        """Refuse a schedule whose unit is in doubt, or that would fail during the run. Log the unit of the others."""
        super().before_run(trainer)
        self._drive(trainer)
        for name, schedule in self._schedules.items():
            steps, unit = self.planned_steps(trainer, schedule), _UNITS[str(schedule.unit)]
            self._check_settings(schedule, steps)
            if not self._names_unit and schedule.unit == "epoch" and not self._engine_is_shortened:
                self._check_counts_epochs(trainer, name, schedule)
            # Inside an epoch the batch size may have changed, and the first batch has yet to show what is left.
            of_run = "" if steps is None or trainer.inner_iter else f", of which the run has {steps}"
            if schedule.scheduler is not None and not schedule.is_plateau:
                trainer.logger.info(f"{type(schedule.scheduler).__name__} counts {unit}{of_run}.")
            if self._warmup is not None:
                trainer.logger.info(f"{self._warmup.type} lasts {self._warmup.warmup_iters} {unit}{of_run}.")

    def _check_settings(self, schedule: Schedule, steps: int | None) -> None:
        scheduler, name = schedule.scheduler, type(schedule.scheduler).__name__
        if schedule.fault:
            raise ConfigError(schedule.fault)
        for argument in ("step_size", "T_max"):
            if getattr(scheduler, argument, 1) == 0:
                raise ConfigError(f"{name} has {argument}=0, and would fail at its first step.")
        if steps is not None and getattr(scheduler, "total_steps", steps) < steps:
            raise ConfigError(
                f"{name} has total_steps={scheduler.total_steps}, and would fail before the end of this run, which "
                f"steps it {steps} times ({_UNITS[str(schedule.unit)]}). Raise that, or set another lr_strategy."
            )

    def _check_counts_epochs(self, trainer: EpochBasedTrainer, name: str, schedule: Schedule) -> None:
        """Refuse to step a schedule by epochs, for lack of a named unit, if its settings look like updates."""
        epochs, length = trainer.max_epochs, trainer.iters_per_epoch
        if epochs is None:  # The scheduler's own unit, or that of a plateau schedule's warm-up.
            return
        updates = length and -(-length // core_of(trainer).state.optimization.cumulative_iters)
        doubt = units.doubt(schedule.scheduler, epochs, updates)
        if (
            doubt is None
            and self._warmup
            and self._warmup.warmup_iters > epochs
            and not units.own_unit(schedule.scheduler)
        ):
            doubt = f"The warm-up of {self._warmup.warmup_iters} would count epochs, and the run has {epochs}."
        if doubt is not None:
            train = core_of(trainer).plan.train
            place = f"train.optimizers.{name}.lr_scheduler" if train.optimizers else "train.lr_scheduler"
            how = "list `{type: LrSchedulerHook, lr_strategy: by_update}` in train.hooks"
            if train.optimizers or train.lr_scheduler:
                how = f"write `options: {{lr_strategy: by_update}}` in {place}"
            raise ConfigError(f"{doubt} To name its unit, {how}. The other unit is `by_epoch`.")

    def planned_steps(self, trainer: EpochBasedTrainer, schedule: Schedule) -> int | None:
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
