"""How a run's counters stand to its limits, and how iterations and updates convert into each other."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from itertools import pairwise

from ..data.feed import Feeds
from ..errors import ConfigError
from ..optim.optimization import Optimization
from ..optim.stable_decay import Outlook
from .hook_runner import HookRunner
from .progress import Batch, Progress


class RunLength:
    """Works out how long a run will be, and keeps the schedules that span the run in step with that.

    What it says of the future assumes that no update is skipped.

    Attributes:
        schedules: Those that read the run's length.
    """

    def __init__(
        self,
        progress: Progress,
        batch: Batch,
        optimization: Optimization,
        feeds: Feeds,
        hooks: HookRunner,
        logger: logging.Logger,
    ) -> None:
        self.schedules = [each for each in optimization.schedules.values() if each.reads_length]
        self._progress = progress
        self._batch = batch
        self._optimization = optimization
        self._feeds = feeds
        self._hooks = hooks
        self._logger = logger
        self._fitted_to: tuple[dict[str, int | None], int] | None = None  # The limits, and the epoch.
        self._seen: dict[int, int] = {}  # The current epoch, with the batches that it has turned out to have.

    # The schedules

    def begin_run(self) -> None:
        """Once a state is restored. A curve that it has stays until the first batch shows the epoch's length."""
        self._fitted_to = None
        self._seen = {}
        if self._progress.inner_iter:  # An evaluation or the epoch's end may come before that batch.
            self.note_epoch(self._progress.batches_left)
        for schedule in self.schedules:
            if schedule.scheduler.phases is None:
                schedule.fit_to(self.outlook())

    def follow_run(self) -> None:
        """With a window's first batch in hand. A hook may have changed a limit, and each epoch has its own length.

        A limit that cuts the run short must not make it fail.
        """
        progress, last = self._progress, self._fitted_to
        self._fitted_to = progress.limits(), progress.epoch
        if self._fitted_to == last:
            return
        for schedule in self.schedules:
            try:
                remark = schedule.fit_to(self.outlook())
            except ConfigError as error:
                remark = f"The schedule keeps its curve. {error}"
            if remark and (last is None or last[0] != progress.limits()):
                self._logger.info(remark)

    # The batch in hand

    def note_epoch(self, left: int | None) -> None:
        """Learn the current epoch's length from the batches that are `left` after those that have been trained.

        A sampler's `len` may be a guess, and a resume may have changed the batch size inside the epoch.
        """
        if left is not None and not self._feeds.train.source.is_stream:
            self._seen = {self._progress.epoch: self._progress.inner_iter + left}

    @property
    def is_in_batch(self) -> bool:
        """True from `train_step` to the end of `after_train_iter`."""
        window = self._optimization.window
        return window.filled > 0 and window.iters_before + window.filled == self._progress.iter + 1

    def updates_by_batch(self) -> tuple[int, int]:
        """In `after_train_iter`: the updates before this batch, and after it. Its own may be still to come."""
        window, done = self._optimization.window, self._progress.updates
        if not window.closes:
            return done, done
        waiting = sum(bool(each.losses) for each in self._optimization.all_updaters)
        after = done + (waiting or int(not self._batch.is_loss_added))
        before = window.updates_before
        return before, after if self._progress.max_updates is None else min(after, before + 1)

    def is_last_batch(self) -> bool:
        """Whether `max_iters` or `max_updates` ends the run with the current batch."""
        progress, window = self._progress, self._optimization.window
        if progress.iter + 1 == progress.max_iters:
            return True
        if progress.max_updates is None:
            return False
        if self.is_in_batch:
            return self.updates_by_batch()[1] >= progress.max_updates
        length = window.length if window.filled else self._optimization.cumulative_iters
        closes = window.filled + 1 >= length or progress.batches_left == 0
        return closes and progress.updates + 1 == progress.max_updates

    # The rest of the run

    def last_iter(self) -> int | None:
        """The iterations that the run will have, if that is known."""
        by_updates = (
            None if self._progress.max_updates is None else self._start()[0] + self._iterations_for_updates_left()
        )
        return min(filter(None, [self._last_by_batches(), by_updates]), default=None)

    def total_updates(self) -> int | None:
        """In a run that counts updates: those that it will have, which another limit may make fewer."""
        if self._progress.max_updates is None or (
            self._progress.max_epochs is None and self._progress.max_iters is None
        ):
            return self._progress.max_updates
        return self._start()[1] + (self.outlook().updates_left or 0)

    def budget(self) -> int | None:
        """The batches that the run is going to need at most, as far as that is known without the data's length."""
        progress = self._progress
        counts = []
        if progress.max_iters is not None:
            counts.append(progress.max_iters - progress.iter)
        if self._progress.max_updates is not None:
            counts.append(max(self._progress.max_updates - progress.updates, 1) * max(self._windows().values()))
        return min(counts, default=None)

    def outlook(self) -> Outlook:
        """The updates that are left, and what that number rests on."""
        done, updates = self._start()
        last = self._last_by_batches()
        counts = []
        if self._progress.max_updates is not None:
            counts.append(max(self._progress.max_updates - updates, 0))
        if last is not None:
            counts.append(self._updates_in(max(last - done, 0)))
        terms: tuple[object, ...] = self._progress.limits(), self._feeds.epoch_length, self._windows()
        terms += (self._surplus(),) if self._surplus() else ()
        return Outlook(min(counts, default=None), repr(terms))

    def _last_by_batches(self) -> int | None:
        """The last iteration by `max_iters` and `max_epochs`."""
        progress = self._progress
        length = self._feeds.epoch_length if progress.max_epochs else None
        by_epochs = None
        if progress.max_epochs and length:
            by_epochs = progress.iter - progress.inner_iter + (progress.max_epochs - progress.epoch) * length
            by_epochs += self._surplus()
        return min(filter(None, [progress.max_iters, by_epochs]), default=None)

    def _surplus(self) -> int:
        """How many more batches the current epoch has turned out to have than its length says."""
        length, seen = self._feeds.epoch_length, self._seen.get(self._progress.epoch)
        return seen - length if seen and length and not self._progress.replaying else 0

    def _start(self) -> tuple[int, int]:
        """The iterations and updates before the open window."""
        window, progress = self._optimization.window, self._progress
        return (window.iters_before, window.updates_before) if window.filled else (progress.iter, progress.updates)

    def _iterations_for_updates_left(self) -> int:
        assert self._progress.max_updates is not None
        updates, iterations = max(self._progress.max_updates - self._start()[1], 0), 0
        for epochs, batches, window in self._stretches():
            each = math.ceil(batches / window)
            whole = int(min(epochs, updates // each))
            updates, iterations = updates - whole * each, iterations + whole * batches
            if whole < epochs:
                break
        return iterations + updates * window

    def _updates_in(self, iterations: int) -> int:
        updates = 0
        for epochs, batches, window in self._stretches():
            whole = int(min(epochs, iterations // batches))
            updates, iterations = updates + whole * math.ceil(batches / window), iterations - whole * batches
            if whole < epochs:
                break
        return updates + math.ceil(iterations / window)

    def _stretches(self) -> Iterator[tuple[float, int, int]]:
        """The epochs to come, in runs of equal ones: how many, their batches, and the batches of a window."""
        progress, windows, length = self._progress, self._windows(), self._feeds.epoch_length

        def window_in(epoch: float) -> int:
            return windows[max(first for first in windows if first <= epoch)]

        if length is None:  # As if a stream had no end.
            yield math.inf, window_in(progress.epoch), window_in(progress.epoch)
            return
        left = length + self._surplus() - progress.inner_iter + progress.iter - self._start()[0]
        if left > 0:
            yield 1, left, window_in(progress.epoch)
        later = sorted(first for first in windows if first > progress.epoch + 1)
        for first, following in pairwise([progress.epoch + 1, *later, math.inf]):
            yield following - first, length, window_in(first)

    def _windows(self) -> dict[int, int]:
        """The batches of a window, by the first epoch that has them."""
        traits = self._hooks.traits()
        changes = {first: window for each in traits for first, window in each.window_from}
        return {0: max((each.window for each in traits), default=1)} | changes
