"""Runs the step in a run that may skip or drop a window."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ... import ranges, rng
from ...optim.optimization import Optimization
from ...trees import map_leaves
from ..attributes import Progress
from ..step import Step
from .healer import Healer
from .skips import Skips
from .watch import Dropped, Spike
from .window_mark import WindowMark, WindowMarks


@dataclass
class Sieve:
    """Owns the open window's mark and batches.

    A window is dropped by taking it back and going through it again as a skipped one. So the two leave one state.
    """

    step: Step
    skips: Skips
    healer: Healer
    marks: WindowMarks
    progress: Progress
    optimization: Optimization
    spared: int = field(default=0, init=False)  # For a replay: this iteration's window is trained in any case.
    _mark: WindowMark | None = field(default=None, init=False)
    _batches: list[tuple[Any, int | None]] = field(default_factory=list, init=False)  # Each with those left after it.
    _is_skipped: bool = field(default=False, init=False)

    def attach(self) -> bool:
        """Before the loop runs. Returns whether it is needed, which a plain run's steps should not pay for."""
        is_needed = self.healer.is_on or self._has_skips_ahead()
        self.step.is_skipped = self._skips_batch if is_needed else None
        self.step.judge = self.healer.watch.judge if self.healer.is_on else None
        return is_needed

    def _has_skips_ahead(self) -> bool:
        return bool(self.skips.due) and self.skips.due[-1][1] > self.progress.iter

    def run(self, data: Any) -> bool:
        """As `Step.run`."""
        progress, healer = self.progress, self.healer
        if not self.optimization.filled:
            # A stream may end inside a window, which then can't know whether it reaches a range.
            is_unsure = healer.is_on or (progress.batches_left is None and self._has_skips_ahead())
            self._is_skipped, self._mark, self._batches = False, self.marks.make() if is_unsure else None, []
            healer.watch.begin_window()
        if self._mark is not None:  # In new containers, since `train_step` may empty them.
            self._batches.append((map_leaves(lambda leaf: leaf, data), progress.batches_left))
        spike = None
        try:
            closes = self.step.run(data)
        except Dropped as dropped:
            spike = dropped.spike
            closes = self._take_back(spike)
        if closes:
            window = self.optimization.opened_at[0] + 1, progress.iter + 1
            self._mark, self._batches = None, []
            if self._is_skipped:
                self.skips.add_done(*window)
            healer.after_window(window, is_skipped=self._is_skipped, is_spike=spike is not None)
        return closes

    def _skips_batch(self, opens_window: bool) -> bool:
        """Once the window knows its length."""
        if self._is_skipped:
            return True
        if 0 < self.spared - self.optimization.opened_at[0] <= self.optimization.window:
            return False
        now, is_counted = self.progress.iter + 1, self.progress.batches_left is not None
        last = now + self.optimization.window - 1 if opens_window and is_counted else now
        self._is_skipped = ranges.meets(self.skips.due, now, last)
        if self._is_skipped and not opens_window:
            raise Dropped(None)
        return self._is_skipped

    def _take_back(self, spike: Spike | None) -> bool:
        assert self._mark is not None
        progress, earlier = self.progress, len(self._batches) - 1
        if spike is not None:
            window = progress.iter + 1 - earlier, progress.iter + 1
            self.healer.note_spike(window, spike, has_other_weights=self._mark.has_other_weights())
        self.step.drop_window()
        progress.iter, progress.inner_iter = progress.iter - earlier, progress.inner_iter - earlier
        self._mark.go_back()
        self._is_skipped = True
        for index, (data, progress.batches_left) in enumerate(self._batches):
            if index:
                progress.iter, progress.inner_iter = progress.iter + 1, progress.inner_iter + 1
                rng.come_back(rng.leave())  # As the fetch has done.
            closes = self.step.run(data)
        return closes
