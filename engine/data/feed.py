"""What the loop sees of the data."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sized
from typing import Any, Protocol

from .. import rng
from ..distributed.world import World
from .epochs import EpochTeller
from .source import DataSource, has_state
from .supervisor import Supervisor

# A batch or a `GlobalBatch`, and how many follow it in the epoch: None where only "at least one" is known.
Item = tuple[Any, int | None]

# Is told the cause of an incident, with the label of a bad sample, or else with None for a dead worker.
Report = Callable[[str, int | str | None], None]

GLOBAL_BATCH = "global batch size"


class Feed(ABC):
    """Turns a position into batches. It owns that position, which is just after the last batch that it handed out."""

    def __init__(self, source: DataSource, seed: int, world: World, logger: logging.Logger) -> None:
        self.source = source
        self.seed = seed
        self.world = world
        self.logger = logger
        self._epoch: int | None = None
        self._teller = EpochTeller(source.dataset, seed, seeds_generators=not source.is_stream)
        # A fetch has failed, and the random streams are already as the next batch must find them.
        self.has_advanced_streams = False
        self.is_catching_up = False  # Whether a stream is being read up to a saved position.
        self.report: Report = lambda cause, sample: None
        self._supervisor = Supervisor(lambda cause: self.report(cause, None))

    @property
    @abstractmethod
    def length(self) -> int | None:
        """Batches in a whole epoch on each rank, if that is known."""

    @abstractmethod
    def train(self, epoch: int, limit: int | None, budget: int | None) -> Generator[Item, None, None]:
        """The rest of `epoch`, which ends after `limit` more batches at most. The run expects to need `budget`."""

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

    @property
    def survives_failure(self) -> bool:
        """Whether `state_dict` is still that of the last batch after a fetch has raised."""
        return True

    @property
    def needs_format_2(self) -> bool:
        """Whether an engine that knows only the first format would misread `state_dict`."""
        return self.has_advanced_streams

    @property
    def splits_itself(self) -> bool:
        """Whether a stream has turned out to give each rank its own share."""
        return False

    def check_same_on_all_ranks(self) -> None:  # noqa: B027
        """For validation data, whose batches the ranks deal out among themselves. A collective."""

    def _leave_streams(self) -> rng.Bookmark:
        """Before a fetch, which runs under seeds of its own. `_return_to_streams` must follow, also after an error."""
        return rng.capture() if self.has_advanced_streams else rng.leave()

    def _return_to_streams(self, bookmark: rng.Bookmark, *, has_failed: bool = False) -> None:
        rng.come_back(bookmark)
        self.has_advanced_streams = has_failed

    def _enter_saved_epoch(self, state: Mapping[str, Any]) -> None:
        self.has_advanced_streams = state.get("has_advanced_streams", False)
        if state["epoch"] is None:
            return
        was_told = self._teller.epoch == state["epoch"]
        self._teller.tell(state["epoch"])
        orders = {state.get("order"), self._teller.order}
        if not was_told and None not in orders and len(orders) > 1 and not has_state(self.source.dataset):
            self.logger.warning(
                f"The resume is not exact: {type(self.source.dataset).__name__}.set_epoch({state['epoch']}) has given "
                "another order than in the saved run. Make the order a function of the epoch alone."
            )

    def _common_state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"epoch": self._epoch, "order": self._teller.order}
        return state | ({"has_advanced_streams": True} if self.has_advanced_streams else {})

    def close(self) -> None:  # noqa: B027
        """Stop persistent workers."""

    @property
    def samples_per_step(self) -> int:
        return (self.source.batch_size or 1) * (self.source.micro_batches or self.world.share.among)

    def samples(self) -> list[list[int | str]] | None:
        """The indices in this rank's batch in hand, or in each of its micro-batches. A stream has none."""
        return None

    def usage(self) -> dict[str, float]:
        """For a row: how much of each part of the data has been used."""
        return {}

    def settings(self) -> dict[str, Any]:
        """What a resume compares with the saved run."""
        dataset = self.source.dataset
        size = len(dataset) if isinstance(dataset, Sized) and not self.source.is_stream else None
        found = {"batch size": self.source.batch_size, "training samples": size}
        return found | ({GLOBAL_BATCH: self.source.global_batch_size} if self.source.micro_batches else {})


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
