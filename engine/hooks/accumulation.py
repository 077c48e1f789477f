"""Changes the accumulation factor from epoch to epoch."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ..builder import HOOKS
from ..errors import ConfigError
from .core import core_of
from .hook import Hook
from .intervals import check_count
from .optimizer import OptimizerHook
from .priority import Priority
from .traits import Traits

if TYPE_CHECKING:
    from ..trainer import EpochBasedTrainer


@HOOKS.register_module()
@dataclass
class GradientAccumulationHook(Hook):
    """Changes how many batches make one update, from epoch to epoch.

    Args:
        scheduling: Maps a first epoch, from 1, to that number. Before the first listed epoch it is 1.
    """

    PRIORITY = Priority.HIGH

    scheduling: dict[int, int]

    def __post_init__(self) -> None:
        if not isinstance(self.scheduling, dict) or not self.scheduling:
            raise ConfigError("scheduling is empty. Give {first epoch: factor}, such as {1: 2, 5: 4}.")
        # JSON has only text keys.
        self.scheduling = {
            int(epoch) if isinstance(epoch, str) and epoch.isdecimal() else epoch: factor
            for epoch, factor in self.scheduling.items()
        }
        for epoch, factor in self.scheduling.items():
            check_count(epoch, "an epoch in scheduling")
            check_count(factor, f"the factor for epoch {epoch}")

    def _engine_traits(self) -> Traits:
        changes = tuple((epoch - 1, factor) for epoch, factor in self.scheduling.items())
        return replace(super()._engine_traits(), window_from=changes)

    def before_run(self, trainer: EpochBasedTrainer) -> None:
        if any(hook.cumulative_iters > 1 for hook in trainer.get_hook(OptimizerHook)):
            raise ConfigError("GradientAccumulationHook and cumulative_iters both set the factor. Use one of them.")

    def before_train_iter(self, trainer: EpochBasedTrainer) -> None:
        first = max((epoch for epoch in self.scheduling if epoch <= trainer.epoch + 1), default=0)
        core_of(trainer).state.optimization.cumulative_iters = self.scheduling.get(first, 1)
