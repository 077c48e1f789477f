"""Deals with a loss that is NaN or infinite."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal

import torch

from ..builder import HOOKS
from ..errors import ConfigError, EngineError
from ..optim.buffer_copy import BufferCopy
from ..wrappers import local
from .core import Core, core_of
from .hook import Hook
from .priority import Priority

if TYPE_CHECKING:
    from ..trainer import EpochBasedTrainer


@HOOKS.register_module()
@dataclass
class NonFiniteHook(Hook):
    """`raise` stops the run when it next logs, evaluates or saves, so a step never waits for the device.

    `skip` drops the window and restores the model's buffers. It checks every update.
    """

    PRIORITY = Priority.HIGH

    action: Literal["raise", "skip"] = "raise"

    def __post_init__(self) -> None:
        if self.action not in ("raise", "skip"):
            raise ConfigError(f"action must be raise or skip, found {self.action!r}.")
        self._buffers = BufferCopy()

    def before_run(self, trainer: EpochBasedTrainer) -> None:
        is_idle = self.action == "raise" and type(self) is NonFiniteHook
        self._idle_stages = ("before_train_iter", "before_optimizer_step") if is_idle else ()
        trainer.log_buffer.on_non_finite = partial(_raise, core_of(trainer)) if self.action == "raise" else _leave_out
        for updater in core_of(trainer).optimization.all_updaters:
            updater.tracks_loss = self.action == "skip"

    def before_train_iter(self, trainer: EpochBasedTrainer) -> None:
        if self.action == "skip" and not core_of(trainer).optimization.filled:
            self._buffers = BufferCopy(trainer.model)

    def before_optimizer_step(self, trainer: EpochBasedTrainer) -> None:
        if self.action != "skip":
            return
        updater = core_of(trainer).optimization.stepping_updater
        checked = [updater.loss]
        if updater.scaler is None:  # Under fp16, gradients that overflow are the scaler's business.
            checked += [parameter.grad for parameter in updater.parameters]
        dense = (local(tensor.to_dense()) for tensor in checked if tensor is not None)
        if trainer.world.any(not torch.stack([tensor.isfinite().all() for tensor in dense]).all().item()):
            trainer.logger.warning(
                f"Skipped the update at iteration {trainer.iter + 1}: its loss or gradients are not finite."
            )
            core_of(trainer).optimization.skips_step = True
            self._buffers.put_back()


def _raise(core: Core, key: str, value: float, iteration: int) -> None:
    if core.requests.is_going_back:  # A hook is dealing with it.
        return
    raise EngineError(
        f"Training has diverged: {key} was {value} at iteration {iteration}. Lower the rate or clip the gradients; "
        "to drop such batches, list NonFiniteHook with `action: skip`, or RollbackHook. "
        f"{core.incidents.advice(iteration)}"
    )


def _leave_out(key: str, value: float, iteration: int) -> None:
    """The log's means leave out what was skipped."""
