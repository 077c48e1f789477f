"""Time and memory at ten times the work. Memory is the peak that Python and NumPy allocate, without tensors' data."""

from __future__ import annotations

import itertools
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from engine import CheckpointManager

from . import old_runs
from .estimate import Estimate
from .setting import Row, Setting
from .timing import duration, paired, quotients, seconds_of, timed
from .workloads import BATCH, Samples, State, Tower, mlp, trainer_for

# Work that is exactly linear measures on either side of 10, so the target allows a tenth for noise.
_TARGET = 11
Work = Callable[[], object]


def _new_folders(folder: Path) -> Iterator[Path]:
    return (folder / str(number) for number in itertools.count())


def _tensors(setting: Setting, folder: Path, count: int) -> Work:
    """A save and a load."""
    state, folders = State.of(Tower(count // 2, 8), setting.device), _new_folders(folder)

    def work() -> None:
        with CheckpointManager(next(folders), model=state.model, optimizer=state.optimizer) as manager:
            manager.step(1)
            manager.load(manager.directory / "latest")

    return work


def _iterations(setting: Setting, folder: Path, count: int) -> Work:
    """A whole run, with a save after each epoch of 100 batches."""
    data, folders = Samples(100 * BATCH), _new_folders(folder)
    return lambda: trainer_for(mlp(), data, next(folders), setting.device, max_iters=count).train()


def _samples(setting: Setting, folder: Path, count: int) -> Work:
    """A start, ten steps and a save."""
    data, folders = Samples(count), _new_folders(folder)
    return lambda: trainer_for(mlp(), data, next(folders), setting.device, max_iters=10).train()


def _checkpoints(setting: Setting, folder: Path, count: int) -> Work:
    """A resume, ten steps and a save."""
    old_runs.make(folder, setting.device, 10 * count, count)
    limits = itertools.count(10 * count + 10, 10)
    return lambda: old_runs.trainer_in(folder, setting.device, 10 * count, next(limits)).train()


def _peak(work: Work) -> int:
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def measure(setting: Setting) -> Iterator[Row]:
    base = setting.sizes.growth
    cases = {
        "parameter tensors": (_tensors, base),
        "iterations": (_iterations, base),
        "samples": (_samples, setting.sizes.far_iteration),
        "kept checkpoints": (_checkpoints, base),
    }
    for name, (prepare, count) in cases.items():
        works = [prepare(setting, setting.folder / f"{name}-{size}", size) for size in (count, 10 * count)]
        rounds = paired({"short": partial(timed, works[0]), "long": partial(timed, works[1])}, setting.sizes.few_rounds)
        times = " to ".join(duration(seconds_of(rounds, size)) for size in ("short", "long"))
        small, large = map(_peak, works)
        label, memory = f"{count:,} to {10 * count:,} {name}", f"{small / 1e6:.1f} to {large / 1e6:.1f} MB"
        yield Row(f"{label}: time", Estimate.of(quotients(rounds, "long", "short")), times, _TARGET)
        yield Row(f"{label}: Python's memory", Estimate.once(large / small), memory, _TARGET)
