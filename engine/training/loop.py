"""The loop over epochs and batches, and the boundary at which it serves the hooks' requests."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch

from ..checkpoint.checkpointer import Checkpointer
from ..data.feed import Feeds
from ..distributed.world import World, is_lost_contact
from ..errors import ConfigError
from ..optim.optimization import Optimization
from ..reporting.stopwatch import Stopwatch
from ..trees import to_device
from .attributes import Progress
from .evaluation import Evaluator
from .healing.sieve import Sieve
from .hook_runner import HookRunner
from .interrupts import OUT_OF_TIME, Interrupts
from .length import RunLength
from .progress import EpochPhase
from .requests import Requests
from .saves import Saves
from .step import Step
from .undo import EPOCH_END, EVALUATION, Mark, Undo


@dataclass
class Loop:
    """Owns the data iterator, the counters and the epoch's phase.

    A boundary is where an accumulation window has closed. No gradients are pending there and no stage is half done,
    so the state says exactly what comes next. Evaluations, saves, rollbacks and stops happen there alone.
    """

    progress: Progress
    phase: EpochPhase
    length: RunLength
    requests: Requests
    feeds: Feeds
    step: Step
    sieve: Sieve
    optimization: Optimization
    evaluator: Evaluator
    saves: Saves
    undo: Undo
    checkpointer: Checkpointer
    hooks: HookRunner
    interrupts: Interrupts
    stopwatch: Stopwatch
    world: World
    device: torch.device
    logger: logging.Logger

    def run(self) -> None:
        """Train until the run is finished, or `requests` holds an interrupt or a rollback. It leaves at a boundary."""
        progress, phase, stopwatch = self.progress, self.phase, self.stopwatch
        is_first, run_step = True, self.sieve.run if self.sieve.attach() else self.step.run
        while not self.at_boundary():  # The first serves what was still pending at the checkpoint.
            if not phase.in_epoch:
                self._begin_epoch()
            with contextlib.closing(self._batches()) as batches:
                for batch, progress.batches_left in batches:
                    started = perf_counter()
                    has_closed_window = run_step(batch)
                    progress.iter += 1
                    progress.inner_iter += 1
                    stopwatch.iterations += 1
                    stopwatch.step += perf_counter() - started
                    phase.epoch_is_read = progress.batches_left == 0
                    if has_closed_window:
                        if is_first:  # Optimizers make their state in their first step.
                            self.saves.check_optimizers()
                            is_first = False
                        if self.at_boundary():
                            return
            self._end_epoch()

    def _begin_epoch(self) -> None:
        self.phase.in_epoch, self.phase.groups_at_epoch_start = True, self.optimization.group_counts()
        if self.hooks.has_stage("before_train_epoch"):
            self.saves.wait_for_copy()  # This is where hooks prune, reset or unfreeze weights.
            self.hooks.invoke("before_train_epoch")

    def _end_epoch(self) -> None:
        with self._saving_on_error("end", self.undo.mark(EPOCH_END)):
            self.evaluator.score_epoch()
            self.hooks.invoke("after_train_epoch")
        self.progress.epoch += 1
        self.progress.inner_iter = 0
        self.phase.in_epoch = self.phase.epoch_is_read = False

    def _batches(self) -> Generator[tuple[Any, int | None], None, None]:
        """The rest of the epoch, on the device."""
        if self.phase.epoch_is_read:
            return
        progress, feed, cap = self.progress, self.feeds.train, self.feeds.epoch_cap
        moves = self.device.type != "cpu" and not feed.source.micro_batches  # The step moves those one at a time.
        pins = self.device.type == "cuda" and feed.source.pin_memory
        limit = None if cap is None else max(cap - progress.inner_iter, 0)
        started = perf_counter()
        with contextlib.closing(feed.train(progress.epoch, limit, self.length.budget())) as batches:
            while True:
                try:
                    batch, left = next(batches)
                except StopIteration:
                    break
                except Exception as error:
                    if not self.optimization.filled and feed.survives_failure:
                        self._save_before_raising(error, "fetch", None)
                    raise
                batch = to_device(batch, self.device, pin=pins) if moves else batch
                self.stopwatch.data += perf_counter() - started
                yield batch, left
                started = perf_counter()
        if not progress.inner_iter:
            hint = (
                " An iterator can be read only once: pass something that can be read again." if progress.epoch else ""
            )
            raise ConfigError(f"The training data gave no batch in epoch {progress.epoch + 1}: it is empty.{hint}")

    def at_boundary(self) -> bool:
        """Evaluate and save, as far as that was asked for. Returns whether to leave the loop: to go back or to stop."""
        requests, is_alone = self.requests, not self.requests.are_posted
        if is_alone:
            requests.interrupt = self.interrupts.pending()
            if not (requests.is_due or self.checkpointer.has_finished_save or self.hooks.stop_reason()):
                return False
        else:
            requests.collect()
            self.collect_last_requests()
        if self._goes_back():
            return True
        if requests.evaluation:
            if self.sieve.healer.finds_harm():
                return True
            if not self._evaluate():
                self.saves.save([], unless_saved=[self.saves.recovery()])
                self.saves.finish(finished=False)
                return True
            self.collect_last_requests()
            if self._goes_back():
                return True
        if self.phase.epoch_is_read:  # Saves and a stop come after the epoch's end.
            return False
        is_finished = self.hooks.is_finished()
        if is_alone:
            requests.interrupt = self.interrupts.pending()
        if is_finished and requests.interrupt == OUT_OF_TIME:
            requests.interrupt = None
        is_final = is_finished and (self.length.reached() is not None or bool(requests.stop and requests.stop["by"]))
        if self.sieve.healer.goes_back(is_finished=is_finished, is_final=is_final):
            return True
        self._save(is_finished)
        if requests.interrupt:
            self.saves.finish(finished=False)
            return True
        if self.checkpointer.has_finished_save:
            self.saves.announce()
        if requests.rollback is not None:
            return True
        if not (is_alone or is_finished or requests.is_prompt):
            requests.post(self.interrupts.pending())
        return self.hooks.is_finished()

    def _goes_back(self) -> bool:
        """Whether to leave for a rollback before evaluating or saving a state that it would abandon."""
        requests = self.requests
        if requests.is_due:
            requests.share_rollback()
        return requests.rollback is not None and not self.saves.is_about_to_make(requests.rollback.checkpoint)

    def collect_last_requests(self) -> None:
        """At the end of a run, no later window will bring what one rank has asked for. Nor with a global batch."""
        if self.requests.is_prompt or (self.world.size > 1 and self.hooks.is_finished()):
            self.requests.post(self.interrupts.pending())
            self.requests.collect()

    def _evaluate(self) -> bool:
        """False if a signal came. Then the request stays, and the resume serves it."""
        requests, started = self.requests, perf_counter()
        if requests.interrupt:
            return False
        self.saves.wait_for_copy()  # An evaluation swaps in the averaged weights.
        mark = self.undo.mark(EVALUATION)
        requests.evaluation = False
        # A hook may have swapped in weights of its own, which it puts back only if the evaluation ends.
        can_go_back = functools.cache(lambda: self.evaluator.with_trained_weights(mark.can_go_back))
        try:
            with self._saving_on_error("evaluation", mark):
                is_done = self.evaluator.evaluate_for_run(lambda: bool(self.interrupts.pending()) and can_go_back())
        finally:
            self.stopwatch.evaluation += perf_counter() - started
        if not is_done:
            mark.go_back()
            requests.interrupt = next(filter(None, self.world.gather(self.interrupts.pending())))
        return is_done

    @contextlib.contextmanager
    def _saving_on_error(self, place: str, mark: Mark) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._save_before_raising(error, place, mark)
            raise

    def _save_before_raising(self, error: Exception, place: str, mark: Mark | None) -> None:
        """Between two windows, an error need not cost the work since the last save. Every rank must have had one."""
        if not self.stopwatch.iterations or is_lost_contact(error):
            return
        try:
            if (mark is None or mark.can_go_back()) and self.world.all_have_failed_at(f"{place}/{self.progress.iter}"):
                if mark is not None:
                    mark.go_back()
                self.requests.unpost()
                self.saves.save([], unless_saved=[self.saves.recovery()])
                self.saves.finish(finished=False)
                self.checkpointer.upload_rest()
        except Exception as second:
            if str(second) != str(error):
                self.logger.error(f"The state could not be saved after the error: {second}")

    def _save(self, is_finished: bool) -> None:
        requests = self.requests
        if requests.saves or requests.served or requests.interrupt or is_finished:
            unless_saved = requests.take_served()
            unless_saved += requests.at_end.values() if is_finished and not self.length.is_past() else []
            unless_saved += [self.saves.recovery()] if requests.interrupt else []
            self.saves.save(requests.take_saves(), unless_saved)
