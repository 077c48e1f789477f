"""From building the trainer to its first batch, in a run that has got far and in one that has just begun."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from engine import EpochBasedTrainer, Hook

from . import old_runs
from .estimate import Estimate
from .setting import Row, Setting
from .timing import duration, now, paired, seconds_of


class _ArrivedError(Exception):
    """Ends the run without a save, so that the next round finds the same folder."""


class _FirstBatch(Hook):
    def before_train_iter(self, trainer: EpochBasedTrainer) -> None:
        self.time, self.place = now(), (trainer.iter, trainer._engine_core.state.progress.batches_left)
        raise _ArrivedError


def _resume(setting: Setting, folder: Path, iteration: int) -> float:
    hook, started = _FirstBatch(), now()
    with contextlib.suppress(_ArrivedError):
        old_runs.trainer_in(folder, setting.device, iteration, 2 * iteration, hook).train()
    if hook.place != (iteration, old_runs.AHEAD - 1):
        raise RuntimeError(f"The run of {iteration} iterations resumed at (iteration, batches left) {hook.place}.")
    return hook.time - started


def measure(setting: Setting) -> Iterator[Row]:
    far, many = setting.sizes.far_iteration, setting.sizes.many_checkpoints
    baseline = "Resume: at iteration 10"
    runs = {baseline: (10, 1), f"at iteration {far:,}": (far, 1), f"with {many:,} checkpoints": (10 * many, many)}
    contenders = {}
    for name, (iteration, checkpoints) in runs.items():
        folder = setting.folder / f"{iteration}-{checkpoints}"
        old_runs.make(folder, setting.device, iteration, checkpoints)
        contenders[name] = partial(_resume, setting, folder, iteration)
    rounds = paired(contenders, setting.sizes.few_rounds)
    for name in runs:
        extra = None if name == baseline else Estimate.of([each[name] - each[baseline] for each in rounds])
        yield Row(name, extra, duration(seconds_of(rounds, name)), 1, "s")
