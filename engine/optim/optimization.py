"""A run's optimizers, and the accumulation window that they share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from ..distributed.parallel import Parallel
from ..errors import ConfigError, suggest
from . import kinds
from .schedule import Schedule
from .updater import GradClip, Updater

DEFAULT = "default"


class Optimization:
    """Owns the open window, and a schedule and an updater for each optimizer, by its name."""

    def __init__(
        self, pairs: Mapping[str, tuple[Optimizer, Any]], parallel: Parallel, make_scaler: Callable[[], Any]
    ) -> None:
        self.schedules = {name: Schedule(*pair) for name, pair in pairs.items()}
        # A scaler each: one optimizer's step must not change the scale of another's pending gradients.
        self.updaters = {
            name: Updater(name, optimizer, make_scaler(), parallel, is_alone=len(pairs) == 1)
            for name, (optimizer, _) in pairs.items()
        }
        self.cumulative_iters = 1
        self.filled = 0  # Batches in the open window.
        self.window = 1  # Batches that it is expected to get.
        self.closes = True  # Whether the current batch is its last.
        self.was_updated = False  # Whether `update` was called for the current batch.
        self.stepping = DEFAULT  # The optimizer whose step the `*_optimizer_step` stages surround.
        self.skips_step = False  # Set in `before_optimizer_step` to drop the window.

    @property
    def first(self) -> Schedule | None:
        return self.schedules.get(DEFAULT) or next(iter(self.schedules.values()), None)

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        return {name: schedule.optimizer for name, schedule in self.schedules.items()}

    @property
    def stepping_updater(self) -> Updater:
        return self.updaters[self.stepping]

    def configure(self, cumulative_iters: int, clip: GradClip | None) -> None:
        """`clip` is for the optimizers that have none of their own."""
        self.cumulative_iters = cumulative_iters
        for updater in self.updaters.values():
            updater.clip = updater.own_clip or clip

    def group_counts(self) -> dict[str, int]:
        return {name: len(optimizer.param_groups) for name, optimizer in self.optimizers.items()}

    def drop_later_groups(self, counts: Mapping[str, int]) -> None:
        """Take away the parameter groups that were added since `group_counts` gave `counts`."""
        for name in self.updaters.keys() & counts.keys():
            self.updaters[name].keep_groups(counts[name])

    def mark(self) -> Callable[[], None]:
        """Returns what puts the groups, their settings and the schedules back to what they are now."""
        counts, schedules = self.group_counts(), [schedule.mark() for schedule in self.schedules.values()]

        def go_back() -> None:
            self.drop_later_groups(counts)
            for step in schedules:
                step()

        return go_back

    def next_batch(self, left: int | None) -> None:
        """`left` batches follow this one at most, before the epoch or the run ends."""
        if not self.filled:
            self.window = self.cumulative_iters if left is None else min(self.cumulative_iters, left + 1)
        self.filled += 1
        self.closes = self.filled >= self.window or left == 0
        self.was_updated = False

    def close_window(self) -> None:
        self.filled = 0

    def updater(self, name: str) -> Updater:
        if name in self.updaters:
            return self.updaters[name]
        if name == DEFAULT and len(self.updaters) == 1:
            return next(iter(self.updaters.values()))
        raise ConfigError(f"There is no optimizer {name!r}.{suggest(name, self.updaters)}")

    def discard(self) -> None:
        self.filled = 0
        for updater in self.updaters.values():
            updater.discard()

    def step_tensors(self) -> list[torch.Tensor]:
        """The optimizers' state, which changes in their step alone."""
        return [tensor for updater in self.updaters.values() for tensor in kinds.state_tensors(updater.optimizer)]
