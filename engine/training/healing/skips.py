"""Which iterations train nothing."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ... import ranges
from ...checkpoint.state.parts import CapturedState, Part, Remarks, SavedState
from ...ranges import Range
from ..attributes import Progress
from .decisions import Decisions


class Skips(Part):
    """Owns the iterations that have been skipped, and those that are to be: by the config, or by a decision."""

    def __init__(self, given: Iterable[Sequence[int]], progress: Progress) -> None:
        self.done: list[Range] = []
        self.due = self._given = ranges.merged(given)
        self._decided: list[Range] = []  # A checkpoint has these too, as it may be taken elsewhere inside one.
        self._progress = progress

    def follow(self, decisions: Decisions) -> None:
        self._decided = ranges.merged([*self._decided, *decisions.skips])
        self.due = ranges.merged([*self._given, *self._decided, *decisions.drops, *decisions.known])

    def add_done(self, first: int, last: int) -> None:
        self.done[-1:] = ranges.merged([*self.done[-1:], (first, last)])

    def capture(self, state: CapturedState) -> None:
        ahead = [each for each in self._decided if each[1] > self._progress.iter]
        if self.done or ahead:
            state.shared["run"]["skips"] = {"done": self.done, "ahead": ahead}
        if ahead:
            state.need_format(2)

    def restore(self, saved: SavedState, remarks: Remarks) -> None:
        state = saved.take(saved.shared["run"].get("skips", {"done": [], "ahead": []}))
        self.done, self._decided = ranges.merged(state["done"]), ranges.merged(state["ahead"])
        past = ranges.up_to(self._given, self._progress.iter)
        if missed := [each for each in past if ranges.merged([*self.done, each]) != self.done]:
            remarks.notes.append(
                f"train.skip_iters has {ranges.in_words(missed)}, which this checkpoint has trained already, at least "
                "in part. To leave that out, go on from an earlier checkpoint."
            )
