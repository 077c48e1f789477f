"""How a run's counters stand to its limits, and how iterations and updates convert into each other."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from ..data.feed import Feeds
from ..optim.optimization import Optimization
from ..optim.stable_decay import Outlook
from .attributes import Progress, UpdateLimit
from .hook_runner import HookRunner


@dataclass
class RunLength:
    """It owns nothing. What it says of the future assumes that no update is skipped."""

    progress: Progress
    limit: UpdateLimit
    optimization: Optimization
    feeds: Feeds
    hooks: HookRunner

    @property
    def max_updates(self) -> int | None:
        return self.limit.max_updates

    def limits(self) -> dict[str, int | None]:
        progress = self.progress
        return {"max_epochs": progress.max_epochs, "max_iters": progress.iter_limit, "max_updates": self.max_updates}

    def reached(self) -> str | None:
        """The limit that ends the run now."""
        progress, max_updates = self.progress, self.limit.max_updates
        if progress.max_epochs is not None and progress.epoch >= progress.max_epochs:
            return "max_epochs"
        if progress.iter_limit is not None and progress.iter >= progress.iter_limit:
            return "max_iters"
        return "max_updates" if max_updates is not None and progress.updates >= max_updates else None

    def is_past(self) -> bool:
        """As when a script trains in two phases, and is resumed in the second."""
        progress = self.progress
        return progress.max_epochs is not None and (progress.epoch, progress.inner_iter) > (progress.max_epochs, 0)

    # The batch in hand

    @property
    def is_in_batch(self) -> bool:
        """From `train_step` to the end of `after_train_iter`."""
        filled = self.optimization.filled
        return filled > 0 and self.optimization.opened_at[0] + filled == self.progress.iter + 1

    def updates_by_batch(self) -> tuple[int, int]:
        """In `after_train_iter`: the updates before this batch, and after it. Its own may be still to come."""
        optimization, done = self.optimization, self.progress.updates
        if not optimization.closes:
            return done, done
        before = optimization.opened_at[1]
        to_come = sum(each.batches > 0 for each in optimization.all_updaters) or int(not optimization.was_updated)
        return before, done + to_come if self.max_updates is None else min(done + to_come, before + 1)

    def is_last_batch(self) -> bool:
        progress, optimization = self.progress, self.optimization
        if progress.iter + 1 == progress.iter_limit:
            return True
        if self.limit.max_updates is None:
            return False
        if self.is_in_batch:
            return self.updates_by_batch()[1] >= self.limit.max_updates
        window = optimization.window if optimization.filled else optimization.cumulative_iters
        closes = optimization.filled + 1 >= window or progress.batches_left == 0
        return closes and progress.updates + 1 == self.limit.max_updates

    # The rest of the run

    def last_iter(self) -> int | None:
        """The iterations that the run will have, if that is known."""
        by_updates = None if self.max_updates is None else self._start()[0] + self._iterations_for_updates_left()
        return min(filter(None, [self._last_by_batches(), by_updates]), default=None)

    def total_updates(self) -> int | None:
        """In a run that counts updates: those that it will have, which another limit may make fewer."""
        if self.max_updates is None or (self.progress.max_epochs is None and self.progress.iter_limit is None):
            return self.max_updates
        return self._start()[1] + (self.outlook().updates_left or 0)

    def budget(self) -> int | None:
        """The batches that the run is going to need at most, as far as that is known without the data's length."""
        progress, counts = self.progress, []
        if progress.iter_limit is not None:
            counts.append(progress.iter_limit - progress.iter)
        if self.max_updates is not None:
            counts.append(max(self.max_updates - progress.updates, 1) * max(self._windows().values()))
        return min(counts, default=None)

    def outlook(self) -> Outlook:
        (done, updates), counts = self._start(), []
        if self.max_updates is not None:
            counts.append(max(self.max_updates - updates, 0))
        if (last := self._last_by_batches()) is not None:
            counts.append(self._updates_in(max(last - done, 0)))
        return Outlook(min(counts, default=None), repr((self.limits(), self.feeds.epoch_length, self._windows())))

    def _last_by_batches(self) -> int | None:
        progress, by_epochs = self.progress, None
        if progress.max_epochs and (length := self.feeds.epoch_length):
            by_epochs = progress.iter - progress.inner_iter + (progress.max_epochs - progress.epoch) * length
        return min(filter(None, [progress.iter_limit, by_epochs]), default=None)

    def _start(self) -> tuple[int, int]:
        """The iterations and updates before the open window."""
        return self.optimization.opened_at if self.optimization.filled else (self.progress.iter, self.progress.updates)

    def _iterations_for_updates_left(self) -> int:
        assert self.max_updates is not None
        updates, iterations = max(self.max_updates - self._start()[1], 0), 0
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
        progress, windows, length = self.progress, self._windows(), self.feeds.epoch_length

        def window_in(epoch: float) -> int:
            return windows[max(first for first in windows if first <= epoch)]

        if length is None:  # As if a stream had no end.
            yield math.inf, window_in(progress.epoch), window_in(progress.epoch)
            return
        if (left := length - progress.inner_iter + progress.iter - self._start()[0]) > 0:
            yield 1, left, window_in(progress.epoch)
        later = sorted(first for first in windows if first > progress.epoch + 1)
        for first, following in pairwise([progress.epoch + 1, *later, math.inf]):
            yield following - first, length, window_in(first)

    def _windows(self) -> dict[int, int]:
        """The batches of a window, by the first epoch that has them."""
        traits = self.hooks.traits()
        changes = {first: window for each in traits for first, window in each.window_from}
        return {0: max((each.window for each in traits), default=1)} | changes
