"""Keeps a moving average of the weights."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ..builder import HOOKS
from ..errors import ConfigError
from ..wrappers import local
from .core import core_of
from .hook import Hook
from .priority import Priority

if TYPE_CHECKING:
    from ..trainer import EpochBasedTrainer


@HOOKS.register_module()
@dataclass
class EMAHook(Hook):
    """Keeps an exponential moving average of the trained weights, in fp32 at least. Buffers are not averaged.

    Evaluations and the model file use the average, and the raw weights go in the trainer state.

    Args:
        decay: After each update, average = decay * average + (1 - decay) * weights.
        decay_warmup: Whether to cap the decay after update n at (1 + n) / (10 + n), so that the average soon forgets
            the first weights.
    """

    PRIORITY = Priority.ABOVE_NORMAL

    decay: float = 0.999
    decay_warmup: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        if not 0 <= self.decay < 1:
            raise ConfigError(f"decay must be at least 0 and below 1, found {self.decay}.")

    def after_init(self, trainer: EpochBasedTrainer) -> None:
        if len(trainer.get_hook(EMAHook)) > 1:
            raise ConfigError("A run can have one EMAHook only.")
        core_of(trainer).state.scored.averages = {}

    def before_run(self, trainer: EpochBasedTrainer) -> None:
        core_of(trainer).state.scored.follow_names()

    def before_optimizer_step(self, trainer: EpochBasedTrainer) -> None:
        """A parameter gets its average when it is first trained, so a frozen base costs no memory."""
        averages = core_of(trainer).state.scored.averages
        assert averages is not None
        for parameter, names in self._stepping(trainer).items():
            if parameter.grad is not None and names[0] not in averages:
                averages.update(dict.fromkeys(names, _wide(parameter.detach()).clone()))

    def after_optimizer_step(self, trainer: EpochBasedTrainer) -> None:
        averages = core_of(trainer).state.scored.averages or {}
        pairs = {each: averages[names[0]] for each, names in self._stepping(trainer).items() if names[0] in averages}
        if pairs:
            decay = min(self.decay, (1 + trainer.updates) / (10 + trainer.updates)) if self.decay_warmup else self.decay
            get_ema_multi_avg_fn(decay)(list(map(local, pairs.values())), [_wide(local(each)) for each in pairs], None)

    def _stepping(self, trainer: EpochBasedTrainer) -> dict[torch.nn.Parameter, list[str]]:
        """The model's parameters that the current update moves, with their names."""
        state = core_of(trainer).state
        names = state.scored.names
        return {each: names[each] for each in state.optimization.stepping.parameters if each in names}


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    """In 16 bits, a step of a thousandth would be rounded away."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
