"""A trainer's saves: what it tells the checkpointer of its position, and what it tells the hooks afterwards."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import rng
from ..checkpoint.checkpointer import Checkpointer
from ..checkpoint.format.manifest import MODEL_SUFFIX, LimitHistory
from ..checkpoint.history.request import SaveRequest
from ..checkpoint.history.retention import RECOVERY
from ..checkpoint.history.run_history import SavePoint
from ..config.secrets import storable
from ..errors import CheckpointError, ConfigError
from ..plan import RunPlan
from ..torch_private import write_count
from .healing.starting_point import StartingPoint
from .hook_runner import HookRunner
from .state import TrainState


class Saves:
    """Serves the requests to save, and calls `after_save` for what has become durable.

    The `checkpointer` does the writing, in the background unless the config says otherwise.

    Attributes:
        last_resumable: When the last save with the trainer state began, by `time.monotonic`.
        starting_point: Stands in for a checkpoint until the run has one with the trainer state.
    """

    def __init__(self, plan: RunPlan, checkpointer: Checkpointer, state: TrainState, hooks: HookRunner) -> None:
        self.checkpointer = checkpointer
        self.last_resumable = 0.0
        self.starting_point: StartingPoint | None = None
        self._world = plan.world
        self._config = plan.config.stored
        self._state = state
        self._hooks = hooks
        self._saves_on_signal = plan.train.checkpoint.on_signal
        self._stopwatch = state.records.stopwatch
        self._updates_at_start: int | None = None
        self._limits: LimitHistory = ()
        self._last_asked: tuple[dict[str, int], list[SaveRequest]] = {}, []  # With the counters at that point.

    def begin_run(self) -> None:
        """Once the state is restored. The first save after an update looks for frozen weights that have changed."""
        self.last_resumable = 0.0
        self._updates_at_start = None
        self._last_asked = {}, []
        self._limits = ((self._state.progress.iter, self._state.progress.limits()),)
        if any(traits.trainable_only for traits in self._hooks.traits()):
            self._state.weights.base.note_contents()
            self._updates_at_start = self._state.progress.updates

    def keep_starting_point(self) -> None:
        """At the end of a start: copy the state, unless a resume would find a checkpoint. A collective."""
        self.starting_point = None
        if not self.checkpointer.can_resume() and all(self._world.gather(StartingPoint.is_affordable(self._state))):
            self.starting_point = StartingPoint(self._state)

    def check_optimizers(self) -> None:
        """Refuse now an optimizer's state that could not be saved, and not when an epoch's work would be lost."""
        try:
            self._state.check_can_be_saved(only="optimizers")
        except CheckpointError as error:
            if any(traits.saves_state for traits in self._hooks.traits()):
                raise
            if self._saves_on_signal:
                advice = "A save on a signal would fail. To train without any, set `train.checkpoint: false`."
                raise CheckpointError(f"{error} {advice}") from error

    def recovery(self) -> SaveRequest:
        """The request for a recovery save. It takes the periodic hook's folder and `trainable_only`."""
        for traits in self._hooks.traits():
            if traits.hosts_recovery:
                return SaveRequest(series=RECOVERY, save_dir=traits.save_dir, trainable_only=traits.trainable_only)
        return SaveRequest(series=RECOVERY, trainable_only=self._state.modules.has_adapter)

    def save(
        self,
        requests: list[SaveRequest],
        unless_saved: Sequence[SaveRequest] = (),
        *,
        is_abandoned: bool = False,
        has_own_weights: bool = True,
    ) -> None:
        """Start saving `requests`, and those of `unless_saved` that this point does not have yet. A collective.

        Weights that are not the run's own, as after `restore_best`, are saved without its state and its metrics.
        """
        point = self._point()
        if not has_own_weights:
            requests = [replace(each, save_trainer_state=False) for each in requests]
            point = replace(point, metrics={})
        state, started = self._state, time.perf_counter()
        self._last_asked = state.progress.counters(), [*requests, *unless_saved]
        state.log_buffer.flush_on_all_ranks()  # A loss that is not finite stops the run here.
        state.records.incidents.share()
        if self._hooks.replay is not None:
            return
        if self._stopwatch.iterations:
            state.frozen.check_unchanged()
        if self._updates_at_start is not None and state.progress.updates > self._updates_at_start:
            state.weights.base.find_changed()
            self._updates_at_start = None
        with state.requests.serving([*requests, *unless_saved]):
            saved = self.checkpointer.save(requests, point, unless_saved=unless_saved, is_abandoned=is_abandoned)
        if saved and any(request.save_trainer_state for request in requests):
            if self.last_resumable:  # The one before this has committed.
                self.starting_point = None
            self.last_resumable = time.monotonic()
        self._stopwatch.checkpoint += time.perf_counter() - started

    def save_for_resume(self) -> None:
        """Make sure that a durable checkpoint has the state as it is now, before the run is left unfinished."""
        self.save([], unless_saved=[self.recovery()])
        self.finish(finished=False)

    def save_alone(self, *, as_deputy: bool) -> None:
        """Save for a resume, on a rank that has lost the others. The resume makes the saves that were cut short."""
        state, checkpointer = self._state, self.checkpointer
        counters, asked = self._last_asked
        is_at_save = counters == state.progress.counters()
        if as_deputy and not checkpointer.take_over(state.records.take_over, is_at_save=is_at_save):
            return
        state.requests.unconfirmed += asked if is_at_save else []
        self.save([], unless_saved=[self.recovery()])
        checkpointer.finish(finished=False)
        if as_deputy:
            checkpointer.upload_rest()

    def _point(self) -> SavePoint:
        progress = self._state.progress
        metrics = storable(self._state.own_metrics, {})
        between_epochs = not progress.in_epoch
        return SavePoint(
            **progress.counters(),
            metrics=metrics,
            config=self._config,
            between_epochs=between_epochs,
            limits=self._limits,
            time_use=self._state.records.time_use.so_far(),
        )

    def is_about_to_make(self, checkpoint: str) -> bool:
        """Whether a name that the run does not have yet is that of a save which is due. A collective."""
        path, point = Path(checkpoint), self._point()
        if len(path.parts) > 1 and path.parent.resolve() != self.checkpointer.work_dir.resolve():
            return False
        name = path.name.removesuffix(MODEL_SUFFIX)
        if self._state.progress.epoch_is_read:  # Saves wait for the epoch's end.
            point = replace(point, epoch=point.epoch + 1, between_epochs=True)
        # A template may name a metric that is still to come.
        due = [point.name_for(request) for request in self._state.requests.saves if request.filename is None]
        return name in due and not self.checkpointer.has(name)

    def wait_for_copy(self) -> None:
        """Call before anything may change the weights or the optimizers."""
        self._stopwatch.checkpoint += self.checkpointer.wait_for_copy()

    def announce(self) -> list[str]:
        """Call `after_save` for what has become durable."""
        paths = self.checkpointer.poll()
        if paths and self._hooks.has_stage("after_save"):
            before = self._writes()
            with rng.preserved():  # When this happens depends on the disk.
                for path in paths:
                    self._hooks.invoke("after_save", path)
            if self._writes() != before:
                raise ConfigError(
                    "A hook has changed the weights or the rate in after_save. When that stage comes depends on the "
                    "disk, so no two runs would be alike. Make the change in after_train_iter or after_train_epoch."
                )
        return paths

    def _writes(self) -> list[Any]:
        """A value that differs after a change to the learning rates, or one to the weights that torch counts."""
        if not self._hooks.has_users_stage("after_save"):
            return []
        rates = [repr(schedule.rates) for schedule in self._state.optimization.schedules.values()]
        return [*rates, *map(write_count, self._state.modules.trained.parameters())]

    def finish(self, *, finished: bool) -> list[str]:
        """Wait until every save is durable, and announce it."""
        started = time.perf_counter()
        self.checkpointer.finish(finished=finished, has_trained=self._stopwatch.iterations > 0)
        if finished or self.last_resumable:
            self.starting_point = None
        self._stopwatch.checkpoint += time.perf_counter() - started
        return self.announce()
