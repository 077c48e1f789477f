"""Where a run is in its epoch, and how its counters stand to its limits."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..checkpoint.format.manifest import COUNTERS
from .attributes import Progress


@dataclass
class EpochPhase:
    """The loop owns it. A checkpoint stores it under these names, and so knows what is still to do."""

    in_epoch: bool = False  # `before_train_epoch` has been called, and `after_train_epoch` has not.
    epoch_is_read: bool = False  # The epoch's last batch is trained, and its end is still to come.
    groups_at_epoch_start: dict[str, int] = field(default_factory=dict)  # By optimizer. That stage may add one.


def counters_of(progress: Progress) -> dict[str, int]:
    return {name: getattr(progress, name) for name in COUNTERS}


def limits_of(progress: Progress) -> dict[str, int | None]:
    return {"max_epochs": progress.max_epochs, "max_iters": progress.iter_limit}


def limit_reached(progress: Progress) -> str | None:
    if progress.max_epochs is not None and progress.epoch >= progress.max_epochs:
        return "max_epochs"
    return "max_iters" if progress.iter_limit is not None and progress.iter >= progress.iter_limit else None


def is_past_limit(progress: Progress) -> bool:
    """As when a script trains in two phases, and is resumed in the second."""
    return progress.max_epochs is not None and (progress.epoch, progress.inner_iter) > (progress.max_epochs, 0)


def last_iter(progress: Progress, epoch_length: int | None) -> int | None:
    """The iterations that the run will have at most, if that is known."""
    by_epochs = None
    if epoch_length and progress.max_epochs:
        by_epochs = progress.iter - progress.inner_iter + (progress.max_epochs - progress.epoch) * epoch_length
    return min(filter(None, [progress.iter_limit, by_epochs]), default=None)
