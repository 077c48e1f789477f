"""Turns each batch's loss into an update."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from ..builder import HOOKS
from ..builder.build import construct
from ..config.paths import ConfigPath
from ..errors import ConfigError
from ..optim.updater import GradClip
from .core import core_of
from .hook import Hook
from .intervals import check_count
from .priority import Priority
from .traits import Traits

if TYPE_CHECKING:
    from ..trainer import EpochBasedTrainer


@HOOKS.register_module()
@dataclass
class OptimizerHook(Hook):
    """Calls `trainer.update` with the sum of `loss_keys`, unless `train_step` has called it itself."""

    PRIORITY = Priority.ABOVE_NORMAL

    cumulative_iters: int = 1
    grad_clip: dict[str, Any] | None = None
    loss_keys: str | list[str] = "loss"

    def __post_init__(self) -> None:
        check_count(self.cumulative_iters, "cumulative_iters")
        self.clip: GradClip | None = (
            construct(GradClip, self.grad_clip, ConfigPath(("grad_clip",))) if self.grad_clip else None
        )
        self.keys = [self.loss_keys] if isinstance(self.loss_keys, str) else list(self.loss_keys)
        if not self.keys:
            raise ConfigError("loss_keys is empty.")

    def _engine_traits(self) -> Traits:
        return replace(
            super()._engine_traits(), is_timed=False, loss_keys=tuple(self.keys), window=self.cumulative_iters
        )

    def before_run(self, trainer: EpochBasedTrainer) -> None:
        core_of(trainer).optimization.configure(self.cumulative_iters, self.clip)

    def after_train_iter(self, trainer: EpochBasedTrainer) -> None:
        optimization, outputs = core_of(trainer).optimization, trainer.train_outputs
        if optimization.was_updated:
            return
        if len(optimization.updaters) > 1 and self.keys[0] not in outputs:
            return  # A custom step may leave out an update on some iterations.
        loss = self._loss(outputs, self.keys[0])
        for key in self.keys[1:]:
            loss = loss + self._loss(outputs, key)
        trainer.update(loss, weight=outputs.get("loss_weight"))

    @staticmethod
    def _loss(outputs: Any, key: str) -> torch.Tensor:
        if not isinstance(loss := outputs.get(key), torch.Tensor):
            raise ConfigError(
                f"The model returned no {key!r} tensor; its outputs are: {', '.join(outputs) or 'none'}. Return the "
                "loss, or a mapping with `loss`, or name a loss function in the config, as in `loss: CrossEntropyLoss`."
            )
        return loss
