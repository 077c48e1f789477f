"""Paired rounds. A machine's speed drifts, so a time is compared only with one that was taken right beside it."""

from __future__ import annotations

import gc
import random
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from statistics import median

import torch
from greenlet import greenlet

from .estimate import Estimate
from .setting import Row

# Each returns the seconds that count, so that it can prepare and clear up outside them.
Contenders = Mapping[str, Callable[[], float]]
Rounds = list[dict[str, float]]
HandOver = Callable[[float], None]


def now() -> float:
    """The time once the training stream is idle. Copies on a side stream are free to go on, as they hold up nothing."""
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()
    return time.perf_counter()


def timed(action: Callable[[], object]) -> float:
    started = now()
    action()
    return now() - started


def wait_for_saves() -> None:
    """Until no save of ours is in flight. It goes by the thread's name, which other versions have too."""
    for thread in threading.enumerate():
        if thread.name == "engine-save":
            thread.join()


class Turns:
    """Makes a contender of a training loop, which would not return between rounds.

    `loop` is given a function to call with each round's seconds. That suspends it until its next turn. All loops stay
    on one thread, so they share torch's thread pool as they would not in threads of their own.
    """

    def __init__(self, loop: Callable[[HandOver], object]) -> None:
        self._loop = greenlet(lambda: loop(self._hand_over))

    def _hand_over(self, seconds: float) -> None:
        self._loop.parent.switch(seconds)

    def __call__(self) -> float:
        seconds = self._loop.switch()
        if self._loop.dead:
            raise RuntimeError("A loop has ended before its last round.")
        return seconds

    def close(self) -> None:
        self._loop.throw()


def paired(contenders: Contenders, count: int, *, seldom: Collection[str] = (), collects: bool = True) -> Rounds:
    """`count` rounds in which each contender has one turn, and those that are `seldom` in every third.

    The order is drawn anew for each, or a contender would always inherit the same one's cache and dirty pages. A first
    round, which pays for imports and buffers, is thrown away.
    """
    dice, rounds, started = random.Random(count), [], list(contenders)
    try:
        for number in range(count + 1):
            if collects:
                gc.collect()
            names = [name for name in contenders if name not in seldom or number == 0 or number % 3 == 1]
            # Those that are compared most closely stay next to each other.
            order = sorted(dice.sample(names, len(names)), key=lambda name: name in seldom)
            started = started if number else order
            rounds.append({name: contenders[name]() for name in order})
    finally:
        # Each trainer puts back the signal handlers that it found, so the last to begin ends first.
        for contender in map(contenders.get, reversed(started)):
            if isinstance(contender, Turns):
                contender.close()
    return rounds[1:]


def seconds_of(rounds: Rounds, name: str) -> float:
    return median(each[name] for each in rounds if name in each)


def quotients(rounds: Rounds, name: str, baseline: str) -> list[float]:
    return [each[name] / each[baseline] for each in rounds if name in each]


def ratios(passes: list[Rounds], baseline: str, targets: Mapping[str, float | None]) -> Iterator[Row]:
    """The baseline, then ours, then the others.

    Of one pass, each round is a sample. Of several, each pass is one, as rounds of the same objects err alike.
    """
    rounds = [each for one in passes for each in one]
    yield Row(baseline, None, duration(seconds_of(rounds, baseline)))
    for name in dict.fromkeys([*targets, *sorted(rounds[0].keys() - {baseline})]):
        by_pass = [quotients(one, name, baseline) for one in passes]
        samples = by_pass[0] if len(passes) == 1 else [median(each) for each in by_pass]
        yield Row(name, Estimate.of(samples), duration(seconds_of(rounds, name)), targets.get(name))


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} us" if seconds < 0.002 else f"{seconds * 1e3:.1f} ms"
