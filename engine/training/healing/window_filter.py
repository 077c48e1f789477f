"""Wraps the step in a run that may skip or drop a window.

A window is skipped if it is known beforehand that it must train nothing, and dropped if that turns out on the way. To
drop one is to go back to a savepoint from before it, and then through it again as a skipped one. So the two leave the
same state, and a resume need not know which it was.
"""

from __future__ import annotations

from typing import Any

from torch import nn

from ... import ranges, rng
from ...state.savepoint import Savepoint
from ...torch_private import write_count
from ...trees import map_leaves
from ..state import TrainState
from ..step import Step
from .healer import Healer
from .spike_watch import Dropped, Spike


class WindowFilter:
    """Runs the step's parts, with `skip` in place of `train` where that is due. It keeps the open window's batches."""

    def __init__(self, step: Step, state: TrainState, healer: Healer) -> None:
        self._step = step
        self._state = state
        self._healer = healer
        self._savepoint: Savepoint | None = None  # From before the open window, if that may have to be dropped.
        self._writes: list[tuple[Any, int]] = []  # The weights are too large to copy, so they are only watched.
        self._batches: list[tuple[Any, int | None]] = []  # Each with the number that were left after it.
        self._is_skipped = False

    def run(self, data: Any) -> bool:
        """Train on one batch, or don't. Returns whether that has closed the window."""
        state, progress = self._state, self._state.progress
        if not state.optimization.window.filled:
            self._open_window()
        if self._savepoint is not None:  # In new containers, since `train_step` may empty them.
            self._batches.append((map_leaves(lambda leaf: leaf, data), progress.batches_left))
        spike = None
        try:
            closes = self._run_step(data)
        except Dropped as dropped:
            spike = dropped.spike
            closes = self._drop(spike)
        if closes:
            window = state.optimization.window.iters_before + 1, progress.iter + 1
            self._savepoint = None
            self._batches = []
            if self._is_skipped:
                state.skips.add_done(*window)
            self._healer.after_window(window, is_skipped=self._is_skipped, is_spike=spike is not None)
        return closes

    def _open_window(self) -> None:
        state, watch = self._state, self._healer.watch
        self._is_skipped = False
        if watch is not None:
            watch.begin_window()
        # A stream may end inside a window, which then can't know whether it reaches a skipped range.
        if watch is not None or (state.progress.batches_left is None and state.skips.has_any_ahead):
            self._savepoint = state.before_window()
            weights = self._savepoint.parameters()
            self._writes = [(each, write_count(each)) for each in weights if not nn.parameter.is_lazy(each)]

    def _run_step(self, data: Any) -> bool:
        self._step.begin(data)
        if self._is_skipped or self._begins_to_skip():
            self._step.skip()
        else:
            self._step.train()
        return self._step.end()

    def _begins_to_skip(self) -> bool:
        """Whether the window meets a range to skip. If it has trained a batch already, this raises `Dropped`."""
        progress, window = self._state.progress, self._state.optimization.window
        if 0 < self._healer.spared - window.iters_before <= window.length:
            return False
        opens, now = window.filled == 1, progress.iter + 1
        last = now + window.length - 1 if opens and progress.batches_left is not None else now
        self._is_skipped = ranges.meets(self._state.skips.due, now, last)
        if self._is_skipped and not opens:
            raise Dropped(None)
        return self._is_skipped

    def _drop(self, spike: Spike | None) -> bool:
        """Take the open window back, and go through its batches again without training. Returns whether it closes."""
        assert self._savepoint is not None
        progress, earlier = self._state.progress, len(self._batches) - 1
        if spike is not None:
            has_other_weights = any(write_count(each) != count for each, count in self._writes)
            window = progress.iter + 1 - earlier, progress.iter + 1
            self._healer.note_spike(window, spike, has_other_weights=has_other_weights)
        self._step.drop_window()
        progress.iter -= earlier
        progress.inner_iter -= earlier
        self._savepoint.restore()
        self._is_skipped = True
        for index, (data, left) in enumerate(self._batches):
            progress.batches_left = left
            if index:
                progress.iter += 1
                progress.inner_iter += 1
                rng.come_back(rng.leave())  # As the fetch has done.
            closes = self._run_step(data)
        return closes
