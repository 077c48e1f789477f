"""Contenders take turns, so that whatever else the machine does falls on all of them alike."""

from __future__ import annotations

import gc
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import torch

from .setting import Row

# Each returns the seconds that count, so that it can prepare and clear up outside them.
Contenders = Mapping[str, Callable[[], float]]


def now() -> float:
    """The time once the training stream is idle. Copies on a side stream are free to go on, as they hold up nothing."""
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()
    return time.perf_counter()


def timed(action: Callable[[], object]) -> float:
    started = now()
    action()
    return now() - started


class Rounds:
    def __init__(self, contenders: Contenders) -> None:
        self._turns = list(contenders.items())
        self.samples: dict[str, list[float]] = defaultdict(list, {name: [] for name in contenders})

    def run_one(self) -> None:
        gc.collect()
        for name, contender in self._turns:
            self.samples[name].append(contender())
        self._turns = self._turns[1:] + self._turns[:1]

    def medians(self) -> dict[str, float]:
        """Without the first round, which pays for imports, buffers and a cold cache."""
        return {name: statistics.median(samples[1:]) for name, samples in self.samples.items()}


def interleaved(contenders: Contenders, count: int) -> dict[str, float]:
    rounds = Rounds(contenders)
    for _ in range(count + 1):
        rounds.run_one()
    return rounds.medians()


def ratios(medians: Mapping[str, float], baseline: str, targets: Mapping[str, float]) -> Iterator[Row]:
    """The baseline, then ours, then the others."""
    for name in dict.fromkeys([baseline, *targets, *medians]):
        yield Row(name, medians[name] / medians[baseline], duration(medians[name]), targets.get(name))


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} us" if seconds < 0.002 else f"{seconds * 1e3:.1f} ms"
