"""The trainer's long calls from beginning to end: `train`, `evaluate`, `predict`, and a save by hand."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from .. import rng
from ..checkpoint.checkpointer import Name
from ..checkpoint.history.folders import has_been_saved_to
from ..checkpoint.history.request import SaveRequest
from ..errors import (
    CheckpointError,
    ConfigError,
    DamagedCheckpointError,
    DivergedError,
    EngineError,
    PeerError,
    add_note,
)
from ..plan import RunPlan
from ..process import link, monitor
from ..process.monitor import SignalMonitor
from ..reporting import goodput
from ..reporting.incidents import summary
from .documents import check_documents
from .evaluation import Evaluator
from .healing.healer import Healer
from .healing.stalls import StallWatch
from .hook_runner import HookRunner
from .loop import Loop
from .progress import Mode
from .restore import Restorer
from .saves import Saves
from .start import Held, StartOptions
from .state import TrainState


@dataclass(frozen=True)
class TrainResult:
    """What `train()` returns: how the run has ended, and which checkpoints it has left.

    Attributes:
        metrics: The scores of the last weights.
        best_score: The best checkpoint's score, if the run keeps one.
        best_checkpoint: Its path.
        last_checkpoint: The path of the furthest checkpoint.
        stop_reason: `max_epochs`, `max_iters`, `max_updates`, `early_stop`, or what `request_stop` was given.
        skipped_iters: The ranges of iterations that trained nothing, in the form of `train.skip_iters`.
    """

    metrics: dict[str, Any]
    best_score: float | None
    best_checkpoint: str | None
    last_checkpoint: str | None
    stop_reason: str
    skipped_iters: list[list[int]] = field(default_factory=list)


class Session:
    """Takes what a call needs, such as locks, signals and workers, and gives it back however the call ends."""

    def __init__(
        self,
        plan: RunPlan,
        state: TrainState,
        restorer: Restorer,
        loop: Loop,
        healer: Healer,
        evaluator: Evaluator,
        saves: Saves,
        hooks: HookRunner,
        signals: SignalMonitor,
    ) -> None:
        self._plan = plan
        self._state = state
        self._restorer = restorer
        self._carryover = restorer.carryover
        self._loop = loop
        self._healer = healer
        self._evaluator = evaluator
        self._saves = saves
        self._checkpointer = saves.checkpointer
        self._hooks = hooks
        self._signals = signals
        self._was_finished = False  # Whether the current call of `train` has found nothing left to do.
        self._logger: logging.Logger = state.records.logger

    # Training

    def train(self, options: StartOptions, work_dir: Path, describe: Callable[[], None]) -> TrainResult:
        """All of `trainer.train()`. `describe` writes the first lines of the run's log."""
        options = replace(options, resume_by_default=self._plan.train.resume, load_from=self._plan.train.load_from)
        options = options.for_restart() if link.goes_on_in(str(work_dir)) else options
        self._state.records.hold()
        with (
            rng.preserved(),
            self._training(),
            self._watching(work_dir, is_fresh=options.fresh),
            self._naming_last_checkpoint(),
            self._holding(work_dir),
            self._reporting_errors(),
            self._state.feeds.naming_token_files(),
        ):
            self._carryover.is_running = True
            try:
                self._start(options, work_dir, describe)
                self._run_loop()
                self._saves.finish(finished=True)
            finally:
                self._carryover.is_running = False
                self._state.plain.end_run()
            link.tell(is_training=False)
            metrics = self._evaluator.final_metrics()
            self._restore_best()
            self._hooks.invoke("after_run")
            return self._conclude(metrics)

    def _start(self, options: StartOptions, work_dir: Path, describe: Callable[[], None]) -> None:
        """From the run's first log lines to the moment before its first batch."""
        state = self._state
        if options.fresh and options.resume:
            raise ConfigError("resume and fresh contradict each other. Choose one.")
        state.requests.begin_run()
        state.records.time_use.begin_call()
        self._carryover.resume_streams()
        describe()
        if self._carryover.is_new:
            state.scores.metric_values = {}  # A baseline that the user has taken is not the run's result.
        self._restorer.start(options)
        check_documents(self._plan, state)
        self._was_finished = state.is_finished and not state.requests.evaluation
        if link.current() is not None:
            self._checkpointer.commit_to_start()
            link.note_begun(str(work_dir))
        state.requests.note_started()
        self._hooks.refresh()
        self._healer.begin_run()
        state.records.stopwatch.restart()
        state.records.time_use.note_started()
        state.log_buffer.throughput.restart()

    def _run_loop(self) -> None:
        """Run the loop, and again after each rollback. After a signal, this raises."""
        state, requests, carryover = self._state, self._state.requests, self._carryover
        while True:
            state.records.incidents.open(self._checkpointer.work_dir)
            self._healer.begin_loop()
            # A finished run trains nothing, so weights that were not its own still won't be.
            stays_replaced = state.is_finished and carryover.held is Held.REPLACED
            carryover.held = Held.IN_PROGRESS
            self._loop.run()
            requests.share_rollback()
            state.log_buffer.flush_on_all_ranks()
            carryover.held = Held.REPLACED if stays_replaced else Held.PAUSED
            carryover.keep_streams()
            if requests.rollback is None and self._plan.world.any(self._hooks.has_stage("after_save")):
                self._saves.finish(finished=False)  # The last `after_save` may still ask.
                requests.share_rollback()
            if requests.rollback is None:
                break
            self._restorer.roll_back(requests.rollback)
        if requests.interrupt:
            self._log_goodput()
            cause = monitor.describe(requests.interrupt)
            level = logging.INFO if requests.interrupt == monitor.OUT_OF_TIME else logging.WARNING
            self._logger.log(
                level, f"Stopped by {cause} after iteration {state.progress.iter}. A resume goes on from there."
            )
            self._checkpointer.upload_rest()
            raise monitor.as_exception(requests.interrupt)

    def _log_goodput(self) -> None:
        records = self._state.records
        if records.stopwatch.iterations:
            self._logger.info(goodput.in_words(records.time_use.so_far()))

    def _restore_best(self) -> None:
        """Load the best weights, if a hook has asked for that."""
        series = self._state.requests.best_at_end
        if series is None:
            return
        advice = "The model has the last weights. To end with those, turn restore_best off."
        try:
            best = self._checkpointer.best_of(series)
            if not best:
                raise DamagedCheckpointError(f"{series} has kept no checkpoint.")
            self._hooks.load(self._hooks.load_hook, best, False, True)
        except DamagedCheckpointError as error:
            self._checkpointer.upload_rest()  # The run itself is whole.
            raise DamagedCheckpointError(f"restore_best: {error} {advice}") from error

    def _conclude(self, metrics: dict[str, Any]) -> TrainResult:
        """Serve the saves that `after_run` has asked for, and write the last lines."""
        state, incidents = self._state, self._state.records.incidents
        self._loop.boundary.collect_last_requests()
        late = state.requests.take_saves()
        if late:
            self._saves.save(late, has_own_weights=self._carryover.held is Held.PAUSED)
            self._saves.finish(finished=True)
        skipped = list(map(list, state.skips.done))
        result = TrainResult(metrics, *self._checkpointer.outcome(), state.stop_reason or "", skipped)
        incidents.share()
        trouble = summary(incidents.entries, state.skips.done)
        if trouble:
            self._logger.info(trouble)
        self._log_goodput()
        best = f" The best is {result.best_checkpoint}." if result.best_checkpoint else ""
        self._logger.info(f"Finished after {state.progress.iter} iterations ({result.stop_reason}).{best}")
        if not state.records.stopwatch.iterations and self._was_finished:
            self._logger.warning(
                f"Nothing was trained: the run in {self._checkpointer.work_dir} was finished already, and the result "
                "is the one that it had. For a new run use another work_dir or `fresh`. To go on, raise its limit."
            )
        state.requests.end_run()
        self._checkpointer.upload_rest()
        status = self._signals.pending()
        if status is not None and status != monitor.OUT_OF_TIME:  # A signal during the last save still ends the script.
            raise monitor.as_exception(status)
        return result

    @contextlib.contextmanager
    def _training(self) -> Iterator[None]:
        self._carryover.is_training = True
        self._hooks.refresh()
        self._state.optimization.discard()
        self._state.modes.begin_training()
        try:
            with self._state.modules.computing(), torch.enable_grad():
                yield
        finally:
            self._carryover.is_training = False
            self._state.modes.keep()
            self._state.feeds.close()

    @contextlib.contextmanager
    def _watching(self, work_dir: Path, *, is_fresh: bool) -> Iterator[None]:
        """Have the monitor's thread answer signals, and look for a stall if the config asks for that."""
        if self._plan.train.stall_minutes is None:
            with self._signals.watching():
                yield
            return
        stalls = StallWatch(self._plan, self._state, work_dir, self._logger)
        if is_fresh:
            stalls.forget()
        with self._signals.watching(stalls):
            yield
        stalls.forget()

    @contextlib.contextmanager
    def _holding(self, work_dir: Path, *, mirrored: bool = True) -> Iterator[None]:
        """Lock the folders that the run saves to."""
        save_dirs = (  # Rank 0 alone goes through these.
            traits.save_dir
            for traits in self._hooks.traits()
            if traits.save_dir is not None and (traits.fills_save_dir or has_been_saved_to(work_dir, traits.save_dir))
        )
        self._checkpointer.open(work_dir, save_dirs, mirrored=mirrored)
        try:
            yield
        finally:
            with contextlib.closing(self._state.records):
                self._checkpointer.close(wait=not self._signals.is_forced)

    @contextlib.contextmanager
    def _naming_last_checkpoint(self) -> Iterator[None]:
        """Add to an error in the middle of a run how much of its work is safe."""
        self._checkpointer.left_at = None
        try:
            yield
        except Exception as error:
            has_lost_work = self._carryover.held is Held.IN_PROGRESS and self._state.records.stopwatch.iterations > 0
            if self._plan.world.is_main and has_lost_work:
                last, done = self._checkpointer.left_at, self._state.progress.iter
                note = f"The run has done {done} iterations, and has saved no checkpoint."
                if last:
                    note = f"The last checkpoint is {last}, with {last.summary.iter} of the {done} iterations done."
                add_note(error, note, otherwise=self._logger.error)
            raise

    @contextlib.contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        """Tell the hooks and the log. An error that only echoes another rank's is replaced by that cause."""
        records = self._state.records
        try:
            yield
        except BaseException as error:
            if isinstance(error, DivergedError):
                records.incidents.note_divergence(error)
                error.args = f"{error} {records.incidents.advice(error.args[1])}", error.args[1]
            if type(error) is RuntimeError and self._state.modules.widening.widens_batches and "type" in str(error):
                note = "The model was widened to fp32. If it needs 16 bits, set train.precision to bf16 or bf16-true."
                add_note(error, note, otherwise=self._logger.error)
            link.tell(iteration=self._state.progress.iter + 1 if self._carryover.held is Held.IN_PROGRESS else None)
            earlier = self._plan.world.first_failure(error) if isinstance(error, Exception) else None
            self._hooks.tell_of_error(error, lambda: self._logger.exception("A hook's on_exception failed too."))
            if isinstance(error, Exception):
                records.note_failure(earlier or error)
            if earlier and not isinstance(error, EngineError):
                raise PeerError(earlier) from None
            raise

    # Outside the loop

    def save(self, name: str, work_dir: Path) -> str:
        """Save now, and return the model file. Weights that are not the run's own are saved without its state."""
        carryover = self._carryover
        with self._holding(work_dir, mirrored=not carryover.is_new), rng.preserved():
            carryover.resume_streams()
            self._state.weights.complete()
            self._checkpointer.keep_going(None)
            request = SaveRequest(name=name, trainable_only=self._state.modules.has_adapter)
            self._saves.save([request], has_own_weights=carryover.held in (Held.NEW, Held.PAUSED))
            saved = self._saves.finish(finished=True)
            self._checkpointer.upload_rest()
        return self._plan.world.broadcast(saved)[0]

    def evaluate(self, checkpoint: Name | None, strict: bool | None, data: Any) -> dict[str, Any]:
        """Score `data`, or else the validation data, whose result stays in `metric_values` while there is no run."""
        carryover = self._carryover
        is_whole = not (isinstance(data, str) and data.startswith("val/"))  # That is scored as the run does it.
        # Before the weights are replaced.
        feeds = {} if data is None else self._state.feeds.to_score(data, is_whole=is_whole)
        try:
            with self._inferring("eval", checkpoint, strict):
                if data is None:
                    values = self._evaluator.evaluate(keeps_result=carryover.is_new and not carryover.is_training)
                else:
                    values = self._evaluator.score(feeds, names_sets=isinstance(data, Mapping), is_whole=is_whole)
        finally:
            for feed in feeds.values():
                feed.close()
        if not values and not self._hooks.looks_at_validation():
            raise ConfigError(
                "The evaluation has no result: there are no metrics, and the model has named no loss, as a tuple "
                "can't. Return {'loss': loss}, or set evaluation.metrics."
            )
        return values

    def predict(self, dataset: Any, saving_fn: Callable[[Any, Any], Any], checkpoint: Name | None) -> None:
        with self._inferring("predict", checkpoint, None):
            self._evaluator.predict(dataset, saving_fn)

    @contextlib.contextmanager
    def _inferring(self, mode: Mode, checkpoint: Name | None, strict: bool | None) -> Iterator[None]:
        """With the weights of `checkpoint`. Without one, a trainer that has none yet takes those in its config."""
        hook, carryover = self._hooks.load_hook, self._carryover
        if carryover.is_running and checkpoint is not None:
            raise CheckpointError(
                "Loading a checkpoint now would replace the weights that are being trained. "
                "Use another trainer for it, or do it in after_run."
            )
        if checkpoint is None and carryover.is_new and not carryover.has_loaded_weights and not carryover.is_running:
            checkpoint = hook.checkpoint_file or self._plan.train.load_from
        self._saves.wait_for_copy()
        try:
            with rng.preserved(), self._evaluator.inferring(mode), self._state.feeds.naming_token_files():
                if checkpoint is not None:
                    self._hooks.load(hook, checkpoint, False, hook.strict if strict is None else strict)
                self._state.weights.complete()
                yield
        finally:
            if not carryover.is_training:
                self._state.feeds.close()
