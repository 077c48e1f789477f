"""A global batch as one rank sees it, and how the batches that one process would make are grouped into such."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from ..distributed.world import Share
from .batch_plan import BatchPlan, PlannedBatch, count_steps


class MicroBatch(NamedTuple):
    """`samples` is None unless we have made the batch."""

    data: Any
    samples: int | None


@dataclass
class GlobalBatch:
    """The ranks take its `count` micro-batches in turn. In a short one, a rank may have none."""

    count: int
    own: list[MicroBatch]


@dataclass
class GlobalPlan:
    """The steps of `whole`, which is one process's plan, `size` at a time."""

    whole: BatchPlan
    size: int
    share: Share
    drop_last: bool

    @property
    def steps(self) -> int:
        return count_steps(self.whole.steps, self.size, self.drop_last)

    def beginning(self) -> list[int]:
        return self.whole.beginning()

    def __iter__(self) -> Iterator[PlannedBatch]:
        """In place of a batch's indices it has this rank's planned micro-batches, and as its key their whole count."""
        planned = iter(self.whole)
        for _ in range(self.steps):
            group = list(islice(planned, self.size))
            yield group[self.share.turn :: self.share.among], len(group), group[-1][2]
