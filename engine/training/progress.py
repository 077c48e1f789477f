"""Where a run is in its epoch, and its counters."""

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
