"""The trainer's long calls from beginning to end: `train`, `evaluate`, `predict`, and a save or a load by hand."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from .. import rng
from ..checkpoint.checkpointer import Checkpointer, Name
from ..checkpoint.history.request import SaveRequest
from ..config.schema import TrainSettings
from ..data.feed import Feeds
from ..distributed.world import World
from ..errors import CheckpointError, ConfigError, DamagedCheckpointError, DivergedStateError, EngineError, add_note
from ..optim.optimization import Optimization
from ..reporting.incidents import IncidentLog, summary
from ..reporting.log_buffer import LogBuffer
from ..reporting.records import RunRecords
from ..reporting.stopwatch import Stopwatch
from ..reporting.work import Work
from ..run.result import TrainResult
from . import interrupts
from .attributes import Mode, Progress
from .evaluation import Evaluator
from .healing.healer import Healer
from .hook_runner import HookRunner
from .interrupts import Interrupts
from .loop import Loop
from .media import Media
from .memory import Memory
from .precision import Precision
from .requests import Requests
from .restorer import Restorer
from .rollback import Rollbacks
from .saves import Saves
from .sentry import Sentry
from .stalls.watchdog import Watchdog
from .start import Held, StartOptions
from .starter import Starter


@dataclass
class Calls:
    """Takes what a call needs, such as locks, signals and workers, and gives it back however the call ends."""

    settings: TrainSettings
    describe: Callable[[], None]  # The first lines of a run's log.
    progress: Progress
    requests: Requests
    memory: Memory
    restorer: Restorer
    starter: Starter
    rollbacks: Rollbacks
    loop: Loop
    healer: Healer
    watchdog: Watchdog
    incidents: IncidentLog
    evaluator: Evaluator
    saves: Saves
    checkpointer: Checkpointer
    feeds: Feeds
    optimization: Optimization
    precision: Precision
    hooks: HookRunner
    interrupts: Interrupts
    records: RunRecords
    log_buffer: LogBuffer
    media: Media
    stopwatch: Stopwatch
    work: Work
    world: World
    logger: logging.Logger
    is_training: bool = field(default=False, init=False)  # For all of `train()`, `after_run` included.

    def train(self, options: StartOptions, work_dir: Path) -> TrainResult:
        settings = self.settings
        options = replace(options, resume_by_default=settings.resume, load_from=settings.load_from)
        signals = self.interrupts.watching(
            settings.checkpoint.on_signal,
            settings.max_minutes,
            relayed=self.world.size > 1,
            sentry=Sentry(self.logger, lambda: self.checkpointer.is_busy),
        )
        self.records.hold()
        with (
            self._training(),
            signals,
            self.watchdog.watching(work_dir, is_fresh=options.fresh),
            self._naming_last_checkpoint(),
            self._holding(work_dir),
            self._reporting_errors(),
        ):
            with self.memory.running():
                self._start(options)
                self._run_loop()
                self.saves.finish(finished=True)
            self._restore_best()
            self.hooks.invoke("after_run")
            return self._conclude()

    def _start(self, options: StartOptions) -> None:
        if options.fresh and options.resume:
            raise ConfigError("resume and fresh contradict each other. Choose one.")
        self.requests.begin_run()
        self.rollbacks.begin_run()
        self.memory.resume_streams()
        self.describe()
        if self.memory.is_new:
            self.evaluator.load_state_dict({})  # A baseline that the user took is not the run's result.
        with self.media.starting():
            self.starter.start(options)
        self.requests.note_started()
        self.hooks.refresh()
        self.healer.begin_run(self.hooks.spike_rules())
        self.stopwatch.restart()
        self.work.restart()

    def _run_loop(self) -> None:
        while True:
            self.incidents.open(self.checkpointer.work_dir)
            self.healer.begin_loop()
            with self.memory.training(is_finished=self.hooks.is_finished()), self.loop.step.attached():
                self.loop.run()
                self.requests.share_rollback()
                self.log_buffer.flush()
            if self.requests.rollback is None and self.hooks.has_stage("after_save"):
                self.saves.finish(finished=False)  # The last `after_save` may still ask.
                self.requests.share_rollback()
            if self.requests.rollback is None:
                break
            with self.media.starting():
                self.rollbacks.serve(self.requests.rollback)
        if status := self.requests.interrupt:
            cause, done = interrupts.describe(status), self.progress.iter
            self.logger.warning(f"Stopped by {cause} after iteration {done}. A resume goes on from there.")
            self.checkpointer.upload_rest()
            raise interrupts.as_exception(status)

    def _restore_best(self) -> None:
        if self.requests.best_at_end is None:
            return
        try:
            if not (best := self.checkpointer.best_of(self.requests.best_at_end)):
                raise DamagedCheckpointError("There is no best checkpoint.")
            self.hooks.load_through(self.hooks.load_hook, best, False, True)
        except DamagedCheckpointError as error:
            self.logger.warning(f"{error} The best is not restored, and the last weights stay.")

    def _conclude(self) -> TrainResult:
        self.loop.collect_last_requests()
        # From `after_run`. After `restore_best`, the state is not these weights'.
        if late := self.requests.take_saves():
            is_own = self.memory.held is Held.PAUSED
            self.saves.save([replace(each, save_trainer_state=each.save_trainer_state and is_own) for each in late])
            self.saves.finish(finished=True)
        skipped, reason = self.healer.skips.done, self.hooks.stop_reason() or ""
        result = TrainResult(
            self.evaluator.final_metrics(), *self.checkpointer.outcome(), reason, list(map(list, skipped))
        )
        self.incidents.share()
        if trouble := summary(self.incidents.entries, skipped):
            self.logger.info(trouble)
        best = f" The best is {result.best_checkpoint}." if result.best_checkpoint else ""
        self.logger.info(f"Finished after {self.progress.iter} iterations ({result.stop_reason}).{best}")
        self.requests.end_run()
        self.checkpointer.upload_rest()
        # A signal that came during the last save still ends the script.
        if (status := self.interrupts.pending()) not in (None, interrupts.OUT_OF_TIME):
            raise interrupts.as_exception(status)
        return result

    @contextlib.contextmanager
    def _training(self) -> Iterator[None]:
        self.is_training = True
        self.hooks.refresh()
        self.optimization.discard()
        try:
            with self.precision.kernels(), torch.enable_grad():
                yield
        finally:
            self.is_training = False
            self.feeds.close()

    @contextlib.contextmanager
    def _holding(self, work_dir: Path, *, mirrored: bool = True) -> Iterator[None]:
        save_dirs = [traits.save_dir for traits in self.hooks.traits() if traits.save_dir is not None]
        self.checkpointer.open(work_dir, save_dirs, mirrored=mirrored)
        try:
            yield
        finally:
            try:
                self.checkpointer.close(wait=not self.interrupts.is_forced)
            finally:
                self.records.close()
                self.incidents.close()

    @contextlib.contextmanager
    def _naming_last_checkpoint(self) -> Iterator[None]:
        self.checkpointer.left_at = None
        try:
            yield
        except Exception as error:
            if self.world.is_main and self.memory.held is Held.TORN and self.stopwatch.iterations:
                last, done = self.checkpointer.left_at, self.progress.iter
                where = f"The last checkpoint is {last}, after iteration {last.summary.iter}" if last else ""
                note = f"{where} of {done}." if last else f"No checkpoint has any of its {done} iterations."
                add_note(error, note, otherwise=self.logger.error)
            raise

    @contextlib.contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if isinstance(error, DivergedStateError):
                error.args = f"{error} {self.incidents.advice(error.args[1])}", error.args[1]
            earlier = self.world.first_failure(error) if isinstance(error, Exception) else None
            self.hooks.tell_of_error(error, lambda: self.logger.exception("A hook's on_exception failed too."))
            if isinstance(error, Exception):
                self.records.note_failure(earlier or error)
            if earlier and not isinstance(error, EngineError):
                raise EngineError(earlier) from None
            raise

    def save(self, name: str, work_dir: Path) -> str:
        """Save outside the loop. Weights that are not the run's own are saved without its state."""
        request = SaveRequest(name=name, save_trainer_state=self.memory.held in (Held.NEW, Held.PAUSED))
        with self._holding(work_dir, mirrored=not self.memory.is_new), rng.preserved():
            self.memory.resume_streams()
            self.restorer.state.weights.complete()
            self.checkpointer.keep_going(None)
            self.saves.save([request])
            saved = self.saves.finish(finished=True)
            self.checkpointer.upload_rest()
        return self.world.broadcast(saved)[0]

    def load(self, filename: Name, load_all_state: bool, strict: bool | None) -> dict[str, Any]:
        """What the load hook's `load_checkpoint` does. A running loop can take all state only at a boundary."""
        if load_all_state and self.memory.is_running and not self.restorer.is_in_first_stage:
            return self.rollbacks.request_by_load(filename, strict)
        return self.restorer.load(filename, load_all_state, strict)

    def evaluate(self, checkpoint: Name | None, strict: bool | None) -> dict[str, Any]:
        with self._inferring("eval", checkpoint, strict):
            values = self.evaluator.evaluate(keeps_result=self.memory.is_new and not self.is_training)
        if not values:
            self.logger.warning(
                "The evaluation has no result: there are no metrics, and the model has named no loss, as a tuple "
                "can't. Return {'loss': loss}, or set evaluation.metrics."
            )
        return values

    def predict(self, dataset: Any, saving_fn: Callable[[Any, Any], Any], checkpoint: Name | None) -> None:
        with self._inferring("predict", checkpoint, None):
            self.evaluator.predict(dataset, saving_fn)

    @contextlib.contextmanager
    def _inferring(self, mode: Mode, checkpoint: Name | None, strict: bool | None) -> Iterator[None]:
        """With the weights of `checkpoint`. Without one, a trainer that has none yet takes those in its config."""
        hook, memory = self.hooks.load_hook, self.memory
        if memory.is_running and checkpoint is not None:
            raise CheckpointError(
                "Loading a checkpoint now would replace the weights that are being trained. "
                "Use another trainer for it, or do it in after_run."
            )
        if checkpoint is None and memory.is_new and not memory.has_weights and not memory.is_running:
            checkpoint = hook.checkpoint_file or self.settings.load_from
        self.saves.wait_for_copy()
        try:
            with self.evaluator.inferring(mode):
                if checkpoint is not None:
                    self.hooks.load_through(hook, checkpoint, False, hook.strict if strict is None else strict)
                self.restorer.state.weights.complete()
                yield
        finally:
            if not self.is_training:
                self.feeds.close()
