"""The interface through which the loop reads data: a `Feed` for one dataset, and `Feeds` for those of a run."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sized
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from ..distributed.world import World
from .epochs import DatasetEpoch
from .source import DataSource, has_state
from .tokens import file_settings
from .workers import Supervisor

# A batch or a `GlobalBatch`, and how many follow it in the epoch: None where only "at least one" is known.
Item = tuple[Any, int | None]

# Records an incident. It gets the cause, and the label of a bad sample or else None for a dead worker.
Report = Callable[[str, int | str | None], None]

GLOBAL_BATCH = "global batch size"  # A key of `Feed.settings`.


@dataclass(eq=False)
class Feed(ABC):
    """Hands out the batches of one dataset, and owns the position, which is just after the last of them.

    The loop iterates `train` once for each epoch. `state_dict` can be taken between any two batches, and after
    `load_state_dict` the next `train` goes on from there. The subclasses are `IndexedFeed` and `StreamFeed`.

    Each batch is made under a seed of its own. So a feed takes a bookmark in the global random streams before a fetch,
    and returns to it afterwards. What training draws thus depends neither on the data nor on the number of workers.

    Args:
        source: The data, and how it becomes batches.
        seed: The run's seed.
        world: The ranks that share the data.
        logger: Gets the warnings that a resume is not exact.
        report: Is called for each bad sample and each dead worker.
    """

    source: DataSource
    seed: int
    world: World
    logger: logging.Logger
    report: Report

    def __post_init__(self) -> None:
        self._epoch: int | None = None
        self._dataset_epoch = DatasetEpoch(self.source.dataset, self.seed, seeds_generators=not self.source.is_stream)
        # The cheap bookmark, `rng.leave`, advances the streams. A fetch that failed has done so for the next batch
        # already, which must therefore take `rng.capture` as its bookmark.
        self.has_advanced_streams = False
        self.latest_samples: int | None = None  # In this rank's latest batch, unless the data came batched.
        self.is_catching_up = False  # Whether a stream is being read up to a saved position.
        self._supervisor = Supervisor(self.report)

    @property
    @abstractmethod
    def length(self) -> int | None:
        """Batches in a whole epoch on each rank, if that is known."""

    @abstractmethod
    def train(self, epoch: int, limit: int | None, budget: int | None) -> Generator[Item, None, None]:
        """Yield the remaining batches of an epoch, each with the number that follow it.

        Args:
            epoch: The epoch. If it is not the one of the position, it starts from its beginning.
            limit: End the epoch after this many more batches at most.
            budget: How many more batches the run expects to need, which bounds the reading of an endless sampler.
        """

    @abstractmethod
    def evaluate(self, limit: int | None) -> Generator[tuple[Any, int | None], None, None]:
        """Yield this rank's share of one pass over the data, or over its first `limit` batches, without repeats.

        Each batch comes with its number of samples, or with None if the data came batched. The position stays as it is.
        """

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """The position, for a checkpoint. Its `epoch` and `position`, a count of samples, are enough to go on from."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go to a saved position, and warn if the batches from there will not be those of the saved run."""

    @property
    def can_rewind(self) -> bool:
        """Whether the feed can return to an earlier position in this process, which a rollback needs."""
        return True

    @abstractmethod
    def rewind(self, state: dict[str, Any] | None) -> None:
        """Undo what reading has done to the user's objects, so that a rollback finds them as a new process would.

        `state` is what will be loaded next, or None for a rollback to before the first batch.
        """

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
        """Raise a `ConfigError` if the ranks have validation data of different lengths. A collective."""

    def _enter_saved_epoch(self, state: Mapping[str, Any]) -> None:
        """Load what `_common_state` has saved, and put the dataset into that epoch."""
        self.has_advanced_streams = state.get("has_advanced_streams", False)
        if state["epoch"] is None:
            return
        was_entered = self._dataset_epoch.epoch == state["epoch"]
        self._dataset_epoch.enter(state["epoch"])
        orders = {state.get("order"), self._dataset_epoch.order}
        if not was_entered and None not in orders and len(orders) > 1 and not has_state(self.source.dataset):
            self.logger.warning(
                f"The resume is not exact: {type(self.source.dataset).__name__}.set_epoch({state['epoch']}) has given "
                "another order than in the saved run. Make the order a function of the epoch alone."
            )

    def _common_state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"epoch": self._epoch, "order": self._dataset_epoch.order}
        return state | ({"has_advanced_streams": True} if self.has_advanced_streams else {})

    def close(self) -> None:  # noqa: B027
        """Stop persistent workers."""

    @property
    def samples_per_step(self) -> int:
        """The samples of a full iteration, on all ranks together."""
        return (self.source.batch_size or 1) * (self.source.micro_batches or self.world.share.among)

    def samples(self) -> list[list[int | str]] | None:
        """The indices of this rank's latest batch, as one list for each micro-batch. None for a stream."""
        return None

    def usage(self) -> dict[str, float]:
        """Values to log: for each source of a `Mixture`, how many passes over it are done."""
        return {}

    def settings(self) -> dict[str, Any]:
        """The sizes that a resume compares with the saved run's, by the names that its warning uses."""
        dataset = self.source.dataset
        size = len(dataset) if isinstance(dataset, Sized) and not self.source.is_stream else None
        found = {"batch size": self.source.batch_size, "training samples": size, **file_settings(dataset)}
        return found | ({GLOBAL_BATCH: self.source.global_batch_size} if self.source.micro_batches else {})


class Feeds(Protocol):
    """A run's data. A feed is built when it is first asked for, so an evaluation needs no training data."""

    has_validation: bool
    epoch_cap: int | None  # `train_iters_per_epoch`

    @property
    def train(self) -> Feed:
        """The feed of the training data."""

    @property
    def has_built_train(self) -> bool:
        """Whether `train` has been asked for yet."""

    @property
    def epoch_length(self) -> int | None:
        """Batches in an epoch, under the cap. None for a stream without one."""

    @property
    def validation(self) -> Mapping[str, Feed]:
        """The feeds of the validation sets, by name. A single set has the empty name."""

    def feed(self, data: Any, split: str) -> Feed:
        """A feed for other data, with the settings of `split`."""

    def naming_token_files(self) -> AbstractContextManager[None]:
        """Add the file's name to an error inside that a token id beyond the vocabulary may have caused."""

    def close(self) -> None:
        """Stop the persistent workers of the feeds that have been built."""
