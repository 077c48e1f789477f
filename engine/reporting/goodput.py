"""A run's goodput: the share of the time since its first start that has gone to updates that count.

Each manifest has the run's `time_use` up to its point, and a resume or a rollback goes on from that. So the iterations
that are repeated count once, and what the first try has taken is part of the time that is left over.
"""

from __future__ import annotations

import time
from collections.abc import Mapping

from ..process import link
from .stopwatch import Stopwatch

_PARTS = {"updates": "updates", "evaluation": "evaluation", "checkpoint": "saving", "start": "starting"}


class TimeUse:
    """Adds the `stopwatch` of the present call to the seconds of the run's earlier starts."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch
        self._first_start = self._called_at = time.time()
        self._earlier = dict.fromkeys(_PARTS, 0.0)

    def begin_call(self) -> None:
        """At the start of `train()`."""
        self._earlier = self._seconds()
        self._stopwatch.restart()
        self._called_at = time.time()

    def begin_run(self) -> None:
        """For a run that starts at zero. The launcher may have started it before, without a checkpoint."""
        self._first_start = self._called_at - link.attempt().spent
        self._earlier = dict.fromkeys(_PARTS, 0.0)

    def go_on_from(self, saved: Mapping[str, float], *, is_rollback: bool) -> None:
        """`saved` is a manifest's `time_use`. A checkpoint of an earlier release has none, so counting begins here."""
        if not is_rollback:
            self.begin_run()
            self._first_start = saved.get("first_start", self._first_start)
            self._earlier = {key: saved.get(key, 0.0) for key in _PARTS}
        elif saved:
            self._earlier["updates"] += saved["updates"] - self._seconds()["updates"]

    def note_started(self) -> None:
        """Just before the first batch."""
        self._earlier["start"] += time.time() - self._called_at

    def _seconds(self) -> dict[str, float]:
        watch = self._stopwatch
        now = {"updates": watch.data + watch.step, "evaluation": watch.evaluation, "checkpoint": watch.checkpoint}
        return {key: seconds + now.get(key, 0.0) for key, seconds in self._earlier.items()}

    def so_far(self) -> dict[str, float]:
        """For a manifest: when the run was first started, the `total` seconds since, and those of each part."""
        seconds = self._seconds()
        total = max(time.time() - self._first_start, sum(seconds.values()))  # The clock may have been set back.
        return {
            key: round(value, 3) for key, value in {"first_start": self._first_start, "total": total, **seconds}.items()
        }


def goodput_of(use: Mapping[str, float]) -> float | None:
    """From 0 to 1. None if the run has not recorded its time."""
    return min(use.get("updates", 0.0) / use["total"], 1.0) if use.get("total") else None


def in_words(use: Mapping[str, float]) -> str:
    """A line with the goodput and where the rest has gone. Empty if the run has not recorded its time."""
    goodput = goodput_of(use)
    if goodput is None:
        return ""
    total = use["total"]
    rest = {name: use.get(key, 0.0) for key, name in _PARTS.items() if key != "updates"}
    rest["stopped, repeating or other"] = max(total - sum(use.get(key, 0.0) for key in _PARTS), 0.0)
    shares = ", ".join(f"{name} {seconds / total:.1%}" for name, seconds in rest.items())
    head = f"Goodput: {goodput:.1%} of the {total:,.1f} s since the first start went to updates that count."
    return f"{head} The rest: {shares}."
