"""Turns each batch's loss into an update."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from ..builder import HOOKS
from ..builder.build import construct
from ..config.paths import ConfigPath
from ..errors import ConfigError
from ..optim.clipping import GradClip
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
    """Trains the loss in each batch's outputs, unless `train_step` has called `update` itself.

    Args:
        cumulative_iters: How many batches make one update.
        grad_clip: `{max_norm: 1.0}`, with an optional `norm_type`, or `{clip_value: 0.5}`.
        loss_keys: The outputs whose sum is trained.
        closure: Give the optimizer a closure that computes the loss again, as SAM needs. One whose `step` requires a
            closure, such as LBFGS, gets it anyway.
    """

    PRIORITY = Priority.ABOVE_NORMAL

    cumulative_iters: int = 1
    grad_clip: dict[str, Any] | None = None
    loss_keys: str | list[str] = "loss"
    closure: bool = field(default=False, kw_only=True)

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
            super()._engine_traits(),
            is_timed=False,
            loss_keys=tuple(self.keys),
            window=self.cumulative_iters,
            gives_closure=self.closure is True,
        )

    def before_run(self, trainer: EpochBasedTrainer) -> None:
        core_of(trainer).state.optimization.configure(self.cumulative_iters, self.clip, self.closure is True)

    def after_train_iter(self, trainer: EpochBasedTrainer) -> None:
        core_of(trainer).step.update_by_outputs()
