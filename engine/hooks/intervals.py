"""The one reading of `interval` and its strategy."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, get_args

from ..errors import ConfigError
from .core import core_of

if TYPE_CHECKING:
    from ..trainer import EpochBasedTrainer

Strategy = Literal["by_epoch", "by_step", "by_update", "no"]

_TIMES = 10  # How often a run that counts updates evaluates and saves, unless it is told.


class Unset(int):
    """A default that can be told from the same number when it is given."""


def strategy_of(strategy: str | None, by_epoch: bool | None) -> str:
    """`by_epoch: true` and `false` are other spellings of `by_epoch` and `by_step`."""
    spelled = None if by_epoch is None else "by_epoch" if by_epoch else "by_step"
    choices = get_args(Strategy)
    if strategy is not None and strategy not in choices:
        raise ConfigError(f"{strategy!r} is not a strategy. Choose from: {', '.join(choices)}.")
    if strategy and spelled and strategy != spelled:
        raise ConfigError(f"by_epoch: {str(by_epoch).lower()} contradicts the strategy {strategy}.")
    return strategy or spelled or "by_epoch"


def check_count(value: object, name: str) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ConfigError(f"{name} must be a whole number of 1 or more, found {value!r}.")


def counts_updates(trainer: EpochBasedTrainer) -> bool:
    """Whether the run has `max_updates`, which makes `by_update` the default of every strategy."""
    return trainer.max_updates is not None


def occasion(trainer: EpochBasedTrainer, strategy: str, interval: int | None) -> int:
    """In `after_train_iter`: n if this batch ends the n-th interval, else 0. None is a tenth of a run by updates."""
    if strategy == "by_step":
        done = trainer.iter + 1
    elif strategy == "by_epoch" and core_of(trainer).state.progress.batches_left == 0:
        done = trainer.epoch + 1
    elif strategy == "by_update":
        length = core_of(trainer).state.length
        counts = length.updates_by_batch()
        if counts[0] == counts[1]:
            return 0
        total = length.total_updates() if interval is None else None
        times, span = (_TIMES, total) if total else (1, interval or 1)
        before, after = (updates * min(times, span) // span for updates in counts)
        return after if after > before else 0
    else:
        return 0
    return 0 if done % (interval or 1) else done // (interval or 1)


def occasions_in(strategy: str, interval: int | None, totals: Mapping[str, int], total_updates: int | None) -> int:
    """How often `occasion` comes in a run, whose `totals` are by strategy."""
    if strategy == "by_update" and interval is None and total_updates:
        return totals[strategy] * min(_TIMES, total_updates) // total_updates
    return totals.get(strategy, 0) // (interval or 1)
