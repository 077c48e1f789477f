"""What a feed hands to the step in place of a batch, if the run has a global batch size."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple


class MicroBatch(NamedTuple):
    """What one call of `train_step` gets as `data`. `samples` is its size, or None if the data came batched."""

    data: Any
    samples: int | None


@dataclass
class GlobalBatch:
    """One rank's part of a global batch.

    The ranks take its `count` micro-batches in turn, and `own` holds this rank's, in order. In the short last batch of
    an epoch, a rank may have none.
    """

    count: int
    own: list[MicroBatch]
