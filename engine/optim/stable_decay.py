"""The schedule that warms up, holds its rate and decays, in shares of a run whose length it is told."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..builder.registry import LR_SCHEDULERS
from ..errors import ConfigError

Shape = Literal["cosine", "linear", "sqrt"]

_SHAPES: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "sqrt": lambda done: 1 - math.sqrt(done),
}


class Outlook(NamedTuple):
    """What a run knows of its end."""

    updates_left: int | None
    basis: str  # All that the count follows from, such as the limits and the batches of an epoch.


@dataclass(frozen=True)
class Phases:
    """The curve of one run, in updates."""

    warmup: int
    decay: int
    total: int
    shape: Shape
    final: float
    basis: str = ""

    def factor(self, update: int) -> float:
        if update < self.warmup:
            return update / self.warmup
        if not self.decay or update <= self.total - self.decay:
            return 1.0
        done = min((update - self.total + self.decay) / self.decay, 1.0)
        return float(self.final + (1 - self.final) * _SHAPES[self.shape](done))

    def first_difference(self, other: Phases) -> float:
        """The first update at which the two curves may differ."""
        if replace(other, basis=self.basis) == self:
            return math.inf
        if self.warmup != other.warmup:
            return 1 if self.warmup and other.warmup else 0
        return min(each.total - each.decay + 1 if each.decay else math.inf for each in (self, other))


@LR_SCHEDULERS.register_module()
class WarmupStableDecay(LRScheduler):
    """A linear warm-up from 0, a stable rate, and a decay that ends with the run. The trainer tells it the length.

    Args:
        optimizer: Its rates are the stable ones.
        warmup: Its length: a whole number is updates, and a fraction a share of the run. So `1` is one update, and
            `1.0` all. Update t of W, from 0, has the factor t / W.
        decay: The decay's length, in the same way. By default it takes all that follows the warm-up.
        shape: The decay's curve: `cosine`, `linear`, or `sqrt`, which is 1 - √x.
        final: The last rate, as a share of the stable one.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        warmup: int | float = 0,
        decay: int | float | None = None,
        shape: Shape = "cosine",
        final: float = 0.0,
    ) -> None:
        for name, value in (("warmup", warmup), ("decay", decay or 0)):
            if not (0 <= value <= 1 or (value > 1 and float(value).is_integer())):
                raise ConfigError(f"{name} must be a whole number of updates or a share from 0 to 1, found {value}.")
        if shape not in _SHAPES:
            raise ConfigError(f"shape must be cosine, linear or sqrt, found {shape!r}.")
        if not 0 <= final <= 1:
            raise ConfigError(f"final is a share of the peak rate, from 0 to 1, found {final}.")
        if any(group.get("lr") is None for group in optimizer.param_groups):
            raise ConfigError(f"WarmupStableDecay needs a rate, and {type(optimizer).__name__} has lr=None.")
        self.warmup, self.decay, self.shape, self.final = warmup, decay, shape, final
        self.phases: dict[str, Any] | None = None  # The fields of `Phases`, as a checkpoint can hold them.
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        if self.phases is None and self.last_epoch:
            raise ConfigError("WarmupStableDecay needs a run's length, so it must be a trainer's own scheduler.")
        factor = 1.0 if self.phases is None else Phases(**self.phases).factor(self.last_epoch)
        return [rate * factor for rate in self.base_lrs]

    def phases_for(self, outlook: Outlook) -> Phases:
        """Refuses a run that the warm-up and the decay don't fit in."""
        if self.phases is not None and self.phases["basis"] == outlook.basis:
            total = self.phases["total"]  # An update that was skipped since must not move the end.
        elif outlook.updates_left is None:
            raise ConfigError(
                "WarmupStableDecay needs the run's length, and the training data has none. Set train.max_updates."
            )
        else:
            total = self.last_epoch + outlook.updates_left
        warmup = _updates(self.warmup, total)
        decay = max(total - warmup, 0) if self.decay is None else _updates(self.decay, total)
        if type(self.warmup) is type(self.decay) is float and self.warmup + self.decay <= 1:
            decay = min(decay, total - warmup)  # Both may have been rounded up.
        if warmup + decay > total:
            what = f"warm-up of {warmup}" + (f" and its decay of {decay}" if decay else "")
            raise ConfigError(
                f"The run has {total} updates, which is too few for WarmupStableDecay's {what}. "
                "Lengthen the run, or give them as shares of it, such as 0.1."
            )
        return Phases(warmup, decay, total, self.shape, self.final, outlook.basis)

    def fit_to(self, outlook: Outlook) -> str | None:
        """Take the run's length. Returns why the rates so far were not those of such a run, if they weren't."""
        old, new = self.phases and Phases(**self.phases), self.phases_for(outlook)
        self.phases = asdict(new)
        if not old or new.first_difference(old) <= self.last_epoch:
            self.go_to(self.last_epoch)
        if not old or new.first_difference(old) >= self.last_epoch:
            return None
        if old.warmup != new.warmup:
            cause = f"its warm-up had {old.warmup} updates, and would have {new.warmup}"
        else:
            tense, decaying = ("began", old) if old.factor(self.last_epoch - 1) < 1 else ("would have begun", new)
            cause = f"it is at update {self.last_epoch}, and the decay {tense} at {decaying.total - decaying.decay}"
        return f"This run will not have the bits of one that had {new.total} updates from its start: {cause}."

    def go_to(self, update: int) -> None:
        """The rates wait for `fit_to` if the length is not known yet."""
        self.last_epoch = update
        if self.phases is not None:
            self._last_lr = self.get_lr()
            for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=False):
                group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], torch.Tensor) else rate


def _updates(amount: int | float, total: int) -> int:
    """1.0 is all of the run, and 1 is one update."""
    return round(amount * total) if isinstance(amount, float) and amount <= 1 else int(amount)
