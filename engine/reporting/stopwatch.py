"""Where the time of a `train()` call goes. On a GPU, waiting shows up wherever the host next synchronises."""

from __future__ import annotations

import time
from typing import Any

_SLOW_SHARE = 0.05


class Stopwatch:
    """The seconds of a call, by kind of work. Whoever does the work adds its time."""

    def __init__(self) -> None:
        self.is_reported = False
        self._hooks: dict[str, list[float]] = {}
        self.restart()

    def restart(self) -> None:
        self._started = time.perf_counter()
        self.data = self.step = self.evaluation = self.checkpoint = 0.0
        self.iterations = self.evaluation_batches = 0
        self._reported = (0, 0.0, 0.0)
        for cell in self._hooks.values():
            cell[0] = 0.0

    def of_hook(self, name: str) -> list[float]:
        """A hook's seconds, in a list of one, which the caller adds to without a look-up."""
        return self._hooks.setdefault(name, [0.0])

    def totals(self) -> dict[str, Any]:
        """Seconds so far. A hook's time is also part of the step or evaluation in which it ran."""
        total = time.perf_counter() - self._started
        parts = {"data": self.data, "step": self.step, "evaluation": self.evaluation, "checkpoint": self.checkpoint}
        slow = {name: cell[0] for name, cell in self._hooks.items() if cell[0] > _SLOW_SHARE * total}
        return {"total": total, **parts, "hooks": slow}

    def seconds_for(self, iterations: int) -> float:
        """What so many more would take at this call's pace, with its share of evaluations and saves."""
        return iterations * (self.data + self.step + self.evaluation + self.checkpoint) / self.iterations

    def report(self) -> dict[str, Any]:
        """The totals, and the means per iteration since the last report."""
        iterations, data, step = self._reported
        self._reported = (self.iterations, self.data, self.step)
        count = self.iterations - iterations
        if not count:
            return {"time": self.totals()}
        waited = (self.data - data) / count
        return {
            "iter_time": waited + (self.step - step) / count,
            "data_time": waited,
            "time": self.totals(),
        }
