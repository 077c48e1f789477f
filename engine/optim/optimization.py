"""A run's optimizers, and the accumulation window that they share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from ..distributed.parallel import Parallel
from ..errors import ConfigError, suggest
from . import kinds
from .clipping import GradClip
from .groups import check_disjoint
from .schedule import Schedule
from .shared_loss import SharedLoss
from .updater import JointUpdater, Updater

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
        named = list(self.updaters.values())
        self.joint = JointUpdater(DEFAULT, named, make_scaler(), parallel) if len(named) > 1 else None
        self.all_updaters = [*named, self.joint] if self.joint else named
        self.shared_loss = SharedLoss(named, parallel) if self.joint else None
        self.is_joint = False  # Whether the loss that `train_step` returns is for all of several optimizers.
        self.layout = ""  # A table of the groups that the config has made.
        self.has_closures = self._is_joint_checked = False
        self._model = parallel.model
        self.cumulative_iters = 1
        self.opened_at = (0, 0)  # The run's iterations and updates when the window opened.
        self.filled = 0  # Batches in the open window.
        self.window = 1  # Batches that it is expected to get.
        self.closes = True  # Whether the current batch is its last.
        self.was_updated = False  # Whether `update` was called for the current batch.
        self.stepping = DEFAULT  # The optimizer whose step the `*_optimizer_step` stages surround.
        self.is_late = False  # Whether that step comes after the batch's `after_train_iter`.
        # With a global batch, after its last micro-batch: what OptimizerHook calls to make the updates.
        self.step_all: Callable[[], None] | None = None
        self.skips_step = False  # Set in `before_optimizer_step` to drop the window.
        self.is_skipped = False  # In the `after_train_iter` of an iteration that trains nothing.

    @property
    def first(self) -> Schedule | None:
        return self.schedules.get(DEFAULT) or next(iter(self.schedules.values()), None)

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        return {name: schedule.optimizer for name, schedule in self.schedules.items()}

    @property
    def stepping_updater(self) -> Updater:
        return self.updater(self.stepping)

    def configure(self, cumulative_iters: int, clip: GradClip | None, closure: bool = False) -> None:
        """`clip` is for the optimizers that have none of their own."""
        self.cumulative_iters = cumulative_iters
        for updater in self.all_updaters:
            updater.clip = updater.own_clip or clip
        for updater in self.updaters.values():
            updater.has_closure = updater.has_own_closure or closure
        self.has_closures = any(updater.has_closure for updater in self.all_updaters)

    def group_counts(self) -> dict[str, int]:
        return {name: len(optimizer.param_groups) for name, optimizer in self.optimizers.items()}

    def drop_later_groups(self, counts: Mapping[str, int]) -> None:
        """Take away the parameter groups that were added since `group_counts` gave `counts`."""
        for name in self.updaters.keys() & counts.keys():
            self.updaters[name].keep_groups(counts[name])
        if self.joint is not None:
            self.joint.forget_groups()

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
        """The default name means all optimizers, unless one has it."""
        if name == DEFAULT and self.joint is not None and (self.is_joint or name not in self.updaters):
            return self.joint
        if name in self.updaters:
            return self.updaters[name]
        if name == DEFAULT and len(self.updaters) == 1:
            return next(iter(self.updaters.values()))
        raise ConfigError(f"There is no optimizer {name!r}.{suggest(name, self.updaters)}")

    def backward(self, updater: Updater, loss: torch.Tensor, weight: Any) -> None:
        """Add a batch's gradients to the window of `updater`, which is one of several."""
        assert self.shared_loss is not None
        self.check_use(updater)
        if updater is self.joint:
            updater.backward(updater.add_batch(loss, weight, self.window))
        else:
            self.shared_loss.backward(updater, loss, weight, self.window)

    def check_use(self, updater: Updater) -> None:
        """Before `updater`, which is one of several, is given a loss."""
        if any(each.batches for each in self.all_updaters if (each is self.joint) != (updater is self.joint)):
            raise ConfigError("In one window, call update either without a name, for all optimizers, or with names.")
        if updater is self.joint and not self._is_joint_checked:
            self.check_joint(self.has_closures)

    def check_joint(self, has_closures: bool) -> None:
        """Refuse optimizers that can't share a loss."""
        if has_closures:
            raise ConfigError(
                "An optimizer with a closure can't share its loss with others, whose gradients the closure would "
                "replace. Override train_step, and call update(loss, name) for each."
            )
        check_disjoint({name: each.parameters for name, each in self.updaters.items()}, self._model)
        self._is_joint_checked = True

    def discard(self) -> None:
        self.filled, self.is_late, self.step_all = 0, False, None
        for updater in self.all_updaters:
            updater.discard()
        if self.shared_loss is not None:
            self.shared_loss.end_batch()

    def step_tensors(self) -> list[torch.Tensor]:
        """The optimizers' state, which changes in their step alone."""
        return [tensor for updater in self.updaters.values() for tensor in kinds.state_tensors(updater.optimizer)]
