"""A trainer's saves: what it tells the checkpointer of its position, and what it tells the hooks afterwards."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from .. import rng
from ..checkpoint.checkpointer import Checkpointer
from ..checkpoint.format.manifest import MODEL_SUFFIX
from ..checkpoint.history.request import SaveRequest
from ..checkpoint.history.retention import RECOVERY
from ..checkpoint.history.run_history import SavePoint
from ..config.secrets import storable
from ..errors import CheckpointError
from ..optim.optimization import Optimization
from ..reporting.incidents import IncidentLog
from ..reporting.log_buffer import LogBuffer
from ..reporting.stopwatch import Stopwatch
from .attributes import Scores
from .hook_runner import HookRunner
from .progress import counters_of
from .state import TrainState


@dataclass
class Saves:
    """Serves requests to save. It owns the time of the last resumable one, and the watch on the frozen base."""

    checkpointer: Checkpointer
    state: TrainState
    scores: Scores
    config: dict[str, Any]
    hooks: HookRunner
    log_buffer: LogBuffer
    stopwatch: Stopwatch
    optimization: Optimization
    incidents: IncidentLog
    logger: logging.Logger
    is_on: bool = field(default=True, init=False)  # A replay saves nothing.
    _has_warned: bool = field(default=False, init=False)
    last_resumable: float = field(default=0.0, init=False)  # When that save began, by `time.monotonic`.
    _updates_at_start: int | None = field(default=None, init=False)

    @property
    def is_saving(self) -> bool:
        return self.checkpointer.is_saving

    @property
    def cost(self) -> float:
        return self.checkpointer.cost

    def begin_run(self) -> None:
        """Once the state is restored. The first save after an update looks for frozen weights that have changed."""
        self.last_resumable, self._updates_at_start = 0.0, None
        if any(traits.trainable_only for traits in self.hooks.traits()):
            self.state.weights.base.note_contents()
            self._updates_at_start = self.state.progress.updates

    def check_optimizers(self) -> None:
        """Refuse now an optimizer's state that could not be saved, and not when an epoch's work would be lost."""
        try:
            self.state.check_can_be_saved(only="optimizers")
        except CheckpointError as error:
            if any(traits.saves_state for traits in self.hooks.traits()):
                raise
            self.logger.warning(f"{error} No hook saves it, so training goes on, but a save on a signal would fail.")

    def recovery(self) -> SaveRequest:
        """The request for a recovery save. It takes the periodic hook's folder and `trainable_only`."""
        for traits in self.hooks.traits():
            if traits.hosts_recovery:
                return SaveRequest(series=RECOVERY, save_dir=traits.save_dir, trainable_only=traits.trainable_only)
        return SaveRequest(series=RECOVERY)

    def save(
        self, requests: list[SaveRequest], unless_saved: Sequence[SaveRequest] = (), *, is_abandoned: bool = False
    ) -> None:
        """See `Checkpointer.save`."""
        state, started = self.state, time.perf_counter()
        self.log_buffer.flush()  # A loss that is not finite stops the run here.
        self.incidents.share()
        if not self.is_on:
            return
        if self._updates_at_start is not None and state.progress.updates > self._updates_at_start:
            state.weights.base.find_changed()
            self._updates_at_start = None
        with state.requests.serving([*requests, *unless_saved]):
            saved = self.checkpointer.save(
                requests, self._point(), unless_saved=unless_saved, is_abandoned=is_abandoned
            )
        if saved and any(request.save_trainer_state for request in requests):
            self.last_resumable = time.monotonic()
        self.stopwatch.checkpoint += time.perf_counter() - started

    def _point(self) -> SavePoint:
        metrics, is_between = storable(self.scores.metric_values, {}), not self.state.phase.in_epoch
        return SavePoint(
            **counters_of(self.state.progress), metrics=metrics, config=self.config, between_epochs=is_between
        )

    def is_about_to_make(self, checkpoint: str) -> bool:
        """Whether a name that the run does not have yet is that of a save which is due. A collective."""
        path, point = Path(checkpoint), self._point()
        if len(path.parts) > 1 and path.parent.resolve() != self.checkpointer.work_dir.resolve():
            return False
        name = path.name.removesuffix(MODEL_SUFFIX)
        if self.state.phase.epoch_is_read:  # Saves wait for the epoch's end.
            point = replace(point, epoch=point.epoch + 1, between_epochs=True)
        # A template may name a metric that is still to come.
        due = [point.name_for(request) for request in self.state.requests.saves if request.filename is None]
        return name in due and not self.checkpointer.has(name)

    def wait_for_copy(self) -> None:
        """Call before anything may change the weights or the optimizers."""
        self.stopwatch.checkpoint += self.checkpointer.wait_for_copy()

    def announce(self) -> list[str]:
        """Call `after_save` for what has become durable."""
        paths = self.checkpointer.poll()
        if paths and self.hooks.has_stage("after_save"):
            before = self._writes()
            with rng.preserved():  # When this happens depends on the disk.
                for path in paths:
                    self.hooks.invoke("after_save", path)
            if self._writes() != before and not self._has_warned:
                self._has_warned = True
                self.logger.warning(
                    "A hook has changed the weights or the rate in after_save. When that stage comes depends on the "
                    "disk, so neither this run nor a resume is exact. Use another stage."
                )
        return paths

    def _writes(self) -> list[Any]:
        """It differs after a change that torch counts."""
        if not self.hooks.has_users_stage("after_save"):
            return []
        rates = [repr(schedule.rates) for schedule in self.optimization.schedules.values()]
        return [*rates, *(parameter._version for parameter in self.state.weights.model.parameters())]

    def finish(self, *, finished: bool) -> list[str]:
        """Wait until every save is durable, and announce it."""
        started = time.perf_counter()
        self.checkpointer.finish(finished=finished, has_trained=self.stopwatch.iterations > 0)
        self.stopwatch.checkpoint += time.perf_counter() - started
        return self.announce()
