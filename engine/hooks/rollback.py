"""Heals a run whose loss spikes. The work is done by `training/healing/`."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ..builder import HOOKS
from ..errors import ConfigError
from ..optim.spikes import LEAST_HISTORY, SpikeRules
from .core import core_of
from .hook import Hook
from .intervals import check_count
from .traits import Traits

if TYPE_CHECKING:
    import torch

    from ..trainer import EpochBasedTrainer


@HOOKS.register_module()
@dataclass
class RollbackHook(Hook):
    """Drops a window whose loss or gradient norm spikes, and rolls the run back after several in a row.

    If the spikes return after that, it rolls back once more and skips those iterations.

    Args:
        sigma: A value is a spike if it is not finite, or this many deviations above the healthy ones.
        history: How many healthy values it goes by.
        patience: How many spikes in a row cause a rollback.
        back: How many iterations before the first of them the run goes back to.
        max_rollbacks: The run stops rather than go back more often.
    """

    sigma: float = 6
    history: int = 128
    patience: int = 3
    back: int = 100
    max_rollbacks: int = 5

    def __post_init__(self) -> None:
        if isinstance(self.sigma, bool) or not isinstance(self.sigma, (int, float)) or not 0 < self.sigma < math.inf:
            raise ConfigError(f"sigma must be a finite number above 0, found {self.sigma!r}.")
        for name in ("history", "patience", "back"):
            check_count(getattr(self, name), name)
        if self.history < LEAST_HISTORY:
            raise ConfigError(f"history must be {LEAST_HISTORY} or more to tell noise by, found {self.history}.")
        if type(self.max_rollbacks) is not int or self.max_rollbacks < 0:
            raise ConfigError(f"max_rollbacks must be a whole number of 0 or more, found {self.max_rollbacks!r}.")

    def _engine_traits(self) -> Traits:
        rules = SpikeRules(self.sigma, self.history, self.patience, self.back, self.max_rollbacks)
        return replace(super()._engine_traits(), saves_state=True, heals=rules)

    def _engine_attach(self, trainer: EpochBasedTrainer) -> None:
        if len(trainer.get_hook(RollbackHook)) > 1:
            raise ConfigError("A run can have one RollbackHook only.")

    def before_grad_clip(self, trainer: EpochBasedTrainer) -> None:
        core = core_of(trainer)
        if core.healer.watch is not None:
            core.healer.watch.measure(core.state.optimization.stepping)

    def _engine_after_clip(self, trainer: EpochBasedTrainer, norms: dict[str, torch.Tensor]) -> None:
        core = core_of(trainer)
        if core.healer.watch is not None:
            core.healer.watch.judge(core.state.optimization.stepping, norms)
