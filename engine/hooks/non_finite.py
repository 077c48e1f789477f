"""Deals with a loss that is NaN or infinite."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch

from ..builder import HOOKS
from ..errors import ConfigError, DivergedError
from ..state.savepoint import Savepoint
from ..wrappers import local
from .core import core_of
from .hook import Hook
from .priority import Priority

if TYPE_CHECKING:
    from ..trainer import EpochBasedTrainer

_SKIPPING_STAGES = ("_engine_before_batch", "_engine_after_batch", "before_optimizer_step")
_MOST_IN_A_ROW = 1000


@HOOKS.register_module()
@dataclass
class NonFiniteHook(Hook):
    """Stops the run, or leaves out the update, when a loss is not finite.

    Args:
        action: `raise` stops the run when it next logs, evaluates or saves, so a step never waits for the device.
            `skip` checks every update, drops a bad one, and takes back what its batches did to the model and the loss.
            It stops the run after 1,000 in a row.
    """

    PRIORITY = Priority.HIGH

    action: Literal["raise", "skip"] = "raise"

    def __post_init__(self) -> None:
        if self.action not in ("raise", "skip"):
            raise ConfigError(f"action must be raise or skip, found {self.action!r}.")
        self._savepoints: list[Savepoint] = []  # From before each batch of the open window.
        self._is_in_batch = False
        self._has_skipped = False  # Whether an update was left out, whose batches have yet to be taken back.
        self._count = 0  # Of the updates that the run has skipped.
        self._streak: list[int] = []  # The iterations of those since the last that was made.
        if self.action == "raise" and type(self) is NonFiniteHook:
            self._should_save = False

    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count, "streak": list(self._streak)} if self._count else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._count, self._streak = state_dict.get("count", 0), list(state_dict.get("streak", ()))

    def after_run(self, trainer: EpochBasedTrainer) -> None:
        if self._count:
            last = ""
            if len(self._streak) > 1:
                last = f" All from iteration {self._streak[0]} on were among them, so the model has not learned since."
            trainer.logger.info(f"{self.name} has skipped {self._count} update(s).{last}")

    def before_run(self, trainer: EpochBasedTrainer) -> None:
        self._idle_stages = _SKIPPING_STAGES if self.action == "raise" and type(self) is NonFiniteHook else ()

    def _engine_on_non_finite(self, trainer: EpochBasedTrainer, key: str, value: float, iteration: int) -> None:
        core = core_of(trainer)
        is_dealt_with = core.state.requests.is_rolling_back or core.healer.sees_to(iteration)
        if self.action == "raise" and not is_dealt_with and core.hooks.replay is None:
            raise DivergedError(
                f"Training has diverged: {key} was {value} at iteration {iteration}. The cause may be a sample, a "
                "layer or the rate. If it is a sample, NonFiniteHook with `action: skip`, or RollbackHook, drops such "
                "batches.",
                iteration,
            )

    def _engine_before_batch(self, trainer: EpochBasedTrainer) -> None:
        state = core_of(trainer).state
        if self.action != "skip":
            return
        if state.optimization.window.filled == 1:
            self._savepoints = []
        # The window's first has the values that the buffers go back to.
        self._savepoints.append(Savepoint(state.computing, largest_buffer=0 if self._savepoints else math.inf))
        self._is_in_batch = True
        self._has_skipped = False

    def _engine_after_batch(self, trainer: EpochBasedTrainer) -> None:
        """What hooks set on the modules between the batches is to stay, as their own state does."""
        self._is_in_batch = False
        if self._has_skipped:
            self._restore_attributes()
        elif self._savepoints:
            self._savepoints[-1].limit_to_changes()

    def _restore_attributes(self) -> None:
        for savepoint in reversed(self._savepoints):
            savepoint.restore_attributes()

    def before_optimizer_step(self, trainer: EpochBasedTrainer) -> None:
        if self.action != "skip":
            return
        updater = core_of(trainer).state.optimization.stepping
        checked = [updater.loss_sum()]
        if updater.scaler is None:  # Under fp16, gradients that overflow are the scaler's business.
            checked += [parameter.grad for parameter in updater.parameters]
        dense = (local(tensor.to_dense()) for tensor in checked if tensor is not None)
        if trainer.world.any(not torch.stack([tensor.isfinite().all() for tensor in dense]).all().item()):
            trainer.logger.warning(
                f"Skipped the update at iteration {trainer.iter + 1}: its loss or gradients are not finite."
            )
            updater.is_vetoed = True
            self._take_back()
            self._count_skip(trainer)
        else:
            self._streak.clear()

    def _count_skip(self, trainer: EpochBasedTrainer) -> None:
        self._count += 1
        self._streak.append(trainer.iter + 1)
        if len(self._streak) >= _MOST_IN_A_ROW:
            first = self._streak[0]
            raise DivergedError(
                f"Training has diverged: none of the {_MOST_IN_A_ROW} updates from iteration {first} on was finite.",
                first,
            )

    def _take_back(self) -> None:
        """A `train_step` that updates by itself is still running, and may need its attributes until it returns."""
        if self._is_in_batch:
            self._savepoints[-1].limit_to_changes()
            self._has_skipped = True
        else:
            self._restore_attributes()
        for savepoint in self._savepoints[:1]:
            savepoint.restore_buffers()
