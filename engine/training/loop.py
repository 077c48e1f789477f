"""The loop over epochs and batches, and the boundary between two windows at which it serves the hooks' requests.

A boundary is where an accumulation window has closed. No gradients are pending there and no stage is half done, so the
state says exactly what comes next. Evaluations, saves, rollbacks and stops happen there alone.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Generator, Iterator
from time import perf_counter
from typing import Any

from ..distributed.world import is_lost_contact
from ..errors import ConfigError
from ..plan import RunPlan
from ..process.monitor import OUT_OF_TIME, SignalMonitor
from ..trees import to_device
from .evaluation import Evaluator
from .healing.healer import Healer
from .healing.window_filter import WindowFilter
from .hook_runner import HookRunner
from .saves import Saves
from .state import StageSavepoint, TrainState
from .step import Step
from .survivor import NoSurvivor


class Loop:
    """Reads the batches, hands each to the step, and advances the counters.

    Args:
        choose_step: Returns the step that fits the run's hooks, once they have been started.
    """

    def __init__(
        self,
        plan: RunPlan,
        state: TrainState,
        choose_step: Callable[[], Step],
        boundary: Boundary,
        healer: Healer,
        evaluator: Evaluator,
        saves: Saves,
        hooks: HookRunner,
    ) -> None:
        self.boundary = boundary
        self._survivor = boundary.survivor
        self._device = plan.device
        self._world = plan.world
        self._state = state
        self._choose_step = choose_step
        self._healer = healer
        self._evaluator = evaluator
        self._saves = saves
        self._hooks = hooks
        self._stopwatch = state.records.stopwatch
        self._has_updated = False

    def run(self) -> None:
        """Train until the run is finished, or the requests hold an interrupt or a rollback. It leaves at a boundary."""
        step = self._choose_step()
        runner = WindowFilter(step, self._state, self._healer) if self._healer.may_skip() else step
        run_step = self._survivor.guarded(runner.run)
        self._has_updated = False
        with self._survivor.guarding_loop(), step.attached():
            while not self.boundary.serve():  # The first serves what was still pending at the checkpoint.
                if not self._state.progress.in_epoch:
                    self._begin_epoch()
                if not self._state.progress.epoch_is_read and self._train_epoch(run_step):
                    return
                self._end_epoch()

    def _begin_epoch(self) -> None:
        progress, stage = self._state.progress, "before_train_epoch"
        has_stage = self._world.any(self._hooks.has_stage(stage))  # A script may give a hook to one rank alone.
        with self._survivor.guarding_epoch_start():
            progress.in_epoch = True
            progress.groups_at_epoch_start = self._state.optimization.group_counts()
            if has_stage:
                self._saves.wait_for_copy()  # This is where hooks prune, reset or unfreeze weights.
                self._invoke_epoch_stage(stage)

    def _invoke_epoch_stage(self, stage: str) -> None:
        with self._evaluator.logging_apart("train"):
            self._hooks.invoke(stage)

    def _train_epoch(self, run_step: Callable[[Any], bool]) -> bool:
        """Train the rest of the epoch. Returns True if a boundary in it has said to leave the loop."""
        progress, stopwatch, serve = self._state.progress, self._stopwatch, self.boundary.serve
        with contextlib.closing(self._batches()) as batches:
            for batch, left in batches:
                progress.batches_left = left
                started = perf_counter()
                has_closed_window = run_step(batch)
                progress.iter += 1
                progress.inner_iter += 1
                progress.epoch_is_read = progress.batches_left == 0
                stopwatch.iterations += 1
                stopwatch.step += perf_counter() - started
                if has_closed_window:
                    if not self._has_updated:  # Optimizers make their state in their first step.
                        self._saves.check_optimizers()
                        self._has_updated = True
                    if serve():
                        return True
        return False

    def _end_epoch(self) -> None:
        progress = self._state.progress
        with self.boundary.saving_on_error("end", self._state.before_epoch_end()):
            self._evaluator.score_epoch()
            try:
                self._invoke_epoch_stage("after_train_epoch")
            finally:
                self._evaluator.validation.put_back()
        progress.epoch += 1
        progress.inner_iter = 0
        progress.in_epoch = progress.epoch_is_read = False

    def _batches(self) -> Generator[tuple[Any, int | None], None, None]:
        """The epoch's remaining batches, on the device, each with the number that follow it."""
        state, progress, device = self._state, self._state.progress, self._device
        feed, cap = state.feeds.train, state.feeds.epoch_cap
        moves = device.type != "cpu" and not feed.source.micro_batches  # The dealer moves those one at a time.
        pins = device.type == "cuda" and feed.source.pin_memory
        limit = None if cap is None else max(cap - progress.inner_iter, 0)
        started = perf_counter()
        with contextlib.closing(feed.train(progress.epoch, limit, state.length.budget())) as batches:
            for count in itertools.count():
                try:
                    batch, left = next(batches)
                except StopIteration:
                    break
                except Exception as error:
                    if not state.optimization.window.filled and feed.survives_failure:
                        self.boundary.save_before_raising(error, "fetch", None)
                    raise
                if not count and left is not None:
                    state.length.note_epoch(left + 1)
                batch = to_device(batch, device, pin=pins) if moves else batch
                state.batch.samples = feed.latest_samples
                self._stopwatch.data += perf_counter() - started
                yield batch, left
                started = perf_counter()
        if not progress.inner_iter:
            message = f"The training data gave no batch in epoch {progress.epoch + 1}: it is empty."
            hint = " An iterator can be read only once: pass something that can be read again."
            raise ConfigError(message + hint if progress.epoch else message)


class Boundary:
    """Serves what is due between two windows: an evaluation, and then the saves.

    For a rollback or a stop it tells the loop to leave, and `Session` takes over. Each of its steps returns True if the
    loop must leave at once.
    """

    def __init__(
        self,
        plan: RunPlan,
        state: TrainState,
        healer: Healer,
        evaluator: Evaluator,
        saves: Saves,
        monitor: SignalMonitor,
        survivor: NoSurvivor,
        logger: logging.Logger,
    ) -> None:
        self.survivor = survivor
        self._world = plan.world
        self._state = state
        self._requests = state.requests
        self._healer = healer
        self._evaluator = evaluator
        self._saves = saves
        self._monitor = monitor
        self._logger = logger

    def serve(self) -> bool:
        """Do what has been asked for. Returns whether to leave the loop, in order to roll back or to stop."""
        requests, progress = self._requests, self._state.progress
        if self._world.size > 1 or requests.outbox:
            requests.collect()
            self.collect_last_requests()
        else:
            requests.interrupt = self._monitor.pending()
        has_work = self._is_due() or requests.stop or progress.limit_reached()
        if (has_work or self._saves.checkpointer.has_finished_save) and self._serve_requests():
            return True
        if self._world.size > 1 and not (requests.acts_at_once or progress.epoch_is_read):
            requests.post(self._monitor.pending())  # The next boundary collects it.
        return False

    def _serve_requests(self) -> bool:
        """The evaluation first, since a save may need its score. A rollback comes before both."""
        requests = self._requests
        if self._must_roll_back():
            return True
        if requests.evaluation:
            if self._healer.finds_harm() or self._evaluate():
                return True
            self.collect_last_requests()
            if self._must_roll_back():
                return True
        if self._state.progress.epoch_is_read:  # Saves and a stop come after the epoch's end.
            return False
        return self._save_and_stop()

    def _is_due(self) -> bool:
        """Whether all ranks know of something to do."""
        requests = self._requests
        return bool(
            requests.evaluation or requests.saves or requests.unconfirmed or requests.interrupt or requests.rollback
        )

    def collect_last_requests(self) -> None:
        """Exchange the ranks' requests now, where the next boundary is too late: with a global batch, or at the end."""
        if self._requests.acts_at_once or (self._world.size > 1 and self._state.is_finished):
            self._requests.post(self._monitor.pending())
            self._requests.collect()

    def _must_roll_back(self) -> bool:
        """Whether to leave now, before evaluating or saving a state that the rollback would abandon."""
        requests = self._requests
        if self._is_due():
            requests.share_rollback()
        return requests.rollback is not None and not self._saves.is_about_to_make(requests.rollback.checkpoint)

    def _evaluate(self) -> bool:
        """If a signal comes first or cuts it short, the run is saved with the request, and the resume serves it."""
        requests, started = self._requests, perf_counter()
        if requests.interrupt:
            self._saves.save_for_resume()
            return True
        self._saves.wait_for_copy()  # An evaluation swaps in the averaged weights.
        savepoint = self._state.before_evaluation()
        requests.evaluation = False
        # A hook may have swapped in weights of its own, which it puts back only if the evaluation ends.
        can_restore = functools.cache(lambda: self._evaluator.with_trained_weights(savepoint.can_restore))
        try:
            with self.saving_on_error("evaluation", savepoint):
                is_done = self._evaluator.evaluate_for_run(lambda: bool(self._monitor.pending()) and can_restore())
        finally:
            self._state.records.stopwatch.evaluation += perf_counter() - started
        if not is_done:
            savepoint.restore()
            requests.interrupt = next(filter(None, self._world.gather(self._monitor.pending())))
            self._saves.save_for_resume()
        return not is_done

    def _save_and_stop(self) -> bool:
        """Make the saves that are due, also for the run's end or a signal. Returns whether to leave the loop."""
        state, requests, saves = self._state, self._requests, self._saves
        is_finished = state.is_finished
        if self._world.size == 1:  # A signal may have come during the evaluation.
            requests.interrupt = self._monitor.pending() or requests.interrupt
        if is_finished and requests.interrupt == OUT_OF_TIME:
            requests.interrupt = None
        is_final = state.progress.limit_reached() is not None or requests.lasting_stop() is not None
        if self._healer.rolls_back(is_finished=is_finished, is_final=is_final):
            return True

        if requests.saves or requests.unconfirmed or requests.interrupt or is_finished:
            unless_saved = requests.take_unconfirmed()
            unless_saved += requests.at_end.values() if is_finished and not state.progress.is_past_end() else []
            unless_saved += [saves.recovery()] if requests.interrupt else []
            saves.save(requests.take_saves(), unless_saved)
        if requests.interrupt:
            saves.finish(finished=False)
            return True
        if saves.checkpointer.has_finished_save:
            saves.announce()
        return requests.rollback is not None or state.is_finished  # `after_save` may have asked for either.

    # An error between two windows need not cost the work since the last save

    @contextlib.contextmanager
    def saving_on_error(self, place: str, savepoint: StageSavepoint) -> Iterator[None]:
        """If the block fails, go back to `savepoint` and save there."""
        try:
            with self.survivor.guarding_stage(savepoint):
                yield
        except Exception as error:
            self.save_before_raising(error, place, savepoint)
            raise

    def save_before_raising(self, error: Exception, place: str, savepoint: StageSavepoint | None) -> None:
        """A save is a collective, so it is made only if every rank has had an error at the same `place`."""
        state = self._state
        if not state.records.stopwatch.iterations or is_lost_contact(error):
            return
        try:
            can_restore = savepoint is None or savepoint.can_restore()
            if can_restore and self._world.all_have_failed_at(f"{place}/{state.progress.iter}"):
                if savepoint is not None:
                    savepoint.restore()
                self._requests.unpost()
                self._saves.save_for_resume()
                self._saves.checkpointer.upload_rest()
        except Exception as second:
            if str(second) != str(error):
                self._logger.error(f"The state could not be saved after the error: {second}")
