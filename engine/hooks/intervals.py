"""The one reading of `interval` and its strategy."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from ..errors import ConfigError
from .core import core_of

if TYPE_CHECKING:
    from ..trainer import EpochBasedTrainer

Strategy = Literal["by_epoch", "by_step", "no"]


def strategy_of(strategy: str | None, by_epoch: bool | None, allowed: tuple[str, ...] = ()) -> str:
    """`by_epoch: true` and `false` are other spellings of `by_epoch` and `by_step`."""
    spelled = None if by_epoch is None else "by_epoch" if by_epoch else "by_step"
    choices = ("by_epoch", "by_step", *allowed, "no")
    if strategy is not None and strategy not in choices:
        raise ConfigError(f"{strategy!r} is not a strategy. Choose from: {', '.join(choices)}.")
    if strategy and spelled and strategy != spelled:
        raise ConfigError(f"by_epoch: {str(by_epoch).lower()} contradicts the strategy {strategy}.")
    return strategy or spelled or "by_epoch"


def check_count(value: object, name: str) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ConfigError(f"{name} must be a whole number of 1 or more, found {value!r}.")


def occasion(trainer: EpochBasedTrainer, strategy: str, interval: int) -> int:
    """In `after_train_iter`: n if this batch ends the n-th interval, else 0."""
    if strategy == "by_step":
        done = trainer.iter + 1
    elif strategy == "by_epoch" and core_of(trainer).progress.batches_left == 0:
        done = trainer.epoch + 1
    else:
        return 0
    return 0 if done % interval else done // interval
