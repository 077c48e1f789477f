"""What the loop sees of the data."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sized
from typing import Any, Protocol

from ..distributed.world import World
from .source import DataSource

# A batch, and how many follow it in the epoch: None where only "at least one" is known.
Item = tuple[Any, int | None]


class Feed(ABC):
    """Turns a position into batches. It owns that position, which is just after the last batch that it handed out."""

    def __init__(self, source: DataSource, seed: int, world: World, logger: logging.Logger) -> None:
        self.source = source
        self.seed = seed
        self.world = world
        self.logger = logger
        self._epoch: int | None = None

    @property
    @abstractmethod
    def length(self) -> int | None:
        """Batches in a whole epoch on each rank, if that is known."""

    @abstractmethod
    def train(self, epoch: int, limit: int | None, budget: int | None) -> Generator[Item, None, None]:
        """The rest of `epoch`, which ends after `limit` more batches at most. The run needs `budget` at most."""

    @abstractmethod
    def evaluate(self, limit: int | None) -> Generator[tuple[Any, int | None], None, None]:
        """This rank's share of one pass, without repeats: each batch with its size, if we made the batch."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Holds `epoch` and `position`, the samples consumed in it; these two are enough to go on from."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    @property
    def can_rewind(self) -> bool:
        return True

    @abstractmethod
    def rewind(self, state: dict[str, Any] | None) -> None:
        """Be as a new process would have it, before `state` is loaded. None is the state before the first batch."""

    def close(self) -> None:  # noqa: B027
        """Stop persistent workers."""

    @property
    def samples_per_step(self) -> int:
        return (self.source.batch_size or 1) * self.world.share.among

    def settings(self) -> dict[str, Any]:
        """What a resume compares with the saved run."""
        dataset = self.source.dataset
        size = len(dataset) if isinstance(dataset, Sized) and not self.source.is_stream else None
        return {"batch size": self.source.batch_size, "training samples": size}


class Feeds(Protocol):
    """A run's data. A feed is built when it is first asked for, so an evaluation needs no training data."""

    has_validation: bool
    epoch_cap: int | None  # `train_iters_per_epoch`

    @property
    def train(self) -> Feed: ...
    @property
    def has_built_train(self) -> bool: ...
    @property
    def epoch_length(self) -> int | None:
        """Batches in an epoch, under the cap. None for a stream without one."""

    @property
    def validation(self) -> Mapping[str, Feed]: ...
    def feed(self, data: Any, split: str) -> Feed:
        """A feed for other data, with the settings of `split`."""

    def close(self) -> None: ...
