"""Traces some iterations with torch's profiler."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import profiler

from ... import rng
from ...builder import HOOKS
from ...errors import ConfigError
from ...storage import disk
from ..core import core_of
from ..hook import Hook
from ..priority import Priority

if TYPE_CHECKING:
    from ...trainer import EpochBasedTrainer


@HOOKS.register_module()
@dataclass
class ProfilerHook(Hook):
    """Writes each rank's trace of some iterations to `work_dir/profile`, and logs the slowest operators.

    A run that is stopped or rolled back between the first and the last of them leaves a trace for each part.

    Args:
        iters: The first and the last iteration to trace, counted from 1.
        record_shapes: Note the shapes of each operator's inputs.
        profile_memory: Note the tensors that are allocated and freed.
        with_stack: Note the line of source behind each operator.
    """

    PRIORITY = Priority.LOWEST

    iters: tuple[int, int] = (11, 15)
    record_shapes: bool = False
    profile_memory: bool = False
    with_stack: bool = False

    def __post_init__(self) -> None:
        if len(self.iters) != 2 or not 1 <= self.iters[0] <= self.iters[1]:
            raise ConfigError(f"iters is the first and the last iteration to trace, from 1, found {list(self.iters)}.")
        self._profile: profiler.profile | None = None
        self._span = contextlib.ExitStack()  # Gives the current iteration its label in the trace.
        self._first = self._last = 0  # The iterations that the open trace has.

    def before_run(self, trainer: EpochBasedTrainer) -> None:
        last = trainer.max_iters
        if last is not None and last < self.iters[0]:
            trainer.logger.info(
                f"ProfilerHook starts at iteration {self.iters[0]}, and the run has {last}, so it traces only an "
                f"extended run. To trace this one's end, set iters: [{max(last - 4, 1)}, {last}]."
            )

    def before_train_iter(self, trainer: EpochBasedTrainer) -> None:
        if not self.iters[0] <= trainer.iter + 1 <= self.iters[1]:
            return
        if self._profile is None:
            self._start(trainer)
        self._last = trainer.iter + 1
        self._span.enter_context(profiler.record_function(f"iteration {self._last}"))

    def after_train_iter(self, trainer: EpochBasedTrainer) -> None:
        if self._profile is not None:
            self._span.close()
            if trainer.iter + 1 == self.iters[1]:
                self._finish(trainer)

    def _start(self, trainer: EpochBasedTrainer) -> None:
        """Start the profiler. It traces CUDA only for a run on a GPU, and only if this build of torch can."""
        activities = [profiler.ProfilerActivity.CPU]
        if trainer.device.type == "cuda" and profiler.ProfilerActivity.CUDA in profiler.supported_activities():
            activities.append(profiler.ProfilerActivity.CUDA)
        with rng.preserved():
            profile = profiler.profile(
                activities=activities,
                record_shapes=self.record_shapes,
                profile_memory=self.profile_memory,
                with_stack=self.with_stack,
                acc_events=True,
            )
            profile.start()
        self._profile = profile
        self._first = trainer.iter + 1

    def _finish(self, trainer: EpochBasedTrainer) -> None:
        """Stop the profiler if it runs, write its trace, and log its table."""
        profile, self._profile = self._profile, None
        if profile is None:
            return
        self._span.close()
        folder = core_of(trainer).checkpointer.work_dir / "profile"
        file = folder / f"iters_{self._first}-{self._last}_rank{trainer.world.rank}.pt.trace.json"
        with rng.preserved():
            profile.stop()
            with disk.writing(file):
                folder.mkdir(parents=True, exist_ok=True)
                with disk.replacing(file) as draft, disk.spelled(draft) as name:
                    profile.export_chrome_trace(str(name))
            order = "self_cpu_time_total" if trainer.device.type != "cuda" else "self_device_time_total"
            table = profile.key_averages().table(sort_by=order, row_limit=10)
        trainer.logger.info(f"The trace of iterations {self._first} to {self._last} is {file}.\n{table.rstrip()}")

    def _engine_after_rollback(self, trainer: EpochBasedTrainer) -> None:
        self._finish(trainer)

    def after_run(self, trainer: EpochBasedTrainer) -> None:
        self._finish(trainer)

    def on_exception(self, trainer: EpochBasedTrainer, error: BaseException) -> None:
        self._finish(trainer)
