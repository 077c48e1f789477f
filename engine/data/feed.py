"""The interface through which the loop reads data: a `Feed` for one dataset, and `Feeds` for those of a run."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sized
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..config.paths import ConfigPath
from ..distributed.world import World
from ..errors import CheckpointError
from ..state.attributes import has_state
from ..state.tracker import Tracker
from .epochs import DatasetEpoch
from .source import DataSource
from .state import DATASET, DataState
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

    A pass is one reading of the data. It is an epoch, unless `train_iters_per_epoch` cuts that short: then the next
    epoch reads on in the same pass, and into the following one.

    Each batch is made under a seed of its own. So a feed takes a bookmark in the global random streams before a fetch,
    and returns to it afterwards. What training draws thus depends neither on the data nor on the number of workers.

    Args:
        source: The data, and how it becomes batches.
        seed: The run's seed.
        world: The ranks that share the data.
        logger: Gets the lines on how the data is read.
        report: Is called for each bad sample and each dead worker.
        state: The plain state of the user's objects. By default they are no part of the run's.
    """

    source: DataSource
    seed: int
    world: World
    logger: logging.Logger
    report: Report
    state: DataState = field(default_factory=lambda: DataState(Tracker(), None))

    def __post_init__(self) -> None:
        self._epoch: int | None = None
        self._pass: int | None = None
        self._reads_on = False  # Whether the epoch began inside this pass, and so goes on into the next.
        self._has_unsaved_epochs = False  # Whether `set_epoch` leaves something that no checkpoint can hold.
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
        """Go to a saved position, or refuse if samples would then come twice or never."""

    @property
    def can_rewind(self) -> bool:
        """Whether the feed can return to an earlier position in this process, which a rollback needs."""
        return True

    def rewind(self) -> None:
        """Undo what reading has done to the dataset, so that a rollback finds it as a new process would."""
        self.close()
        self._dataset_epoch.epoch = None
        if self._has_unsaved_epochs or self.own_roots:
            self.state.put_back(DATASET)

    @abstractmethod
    def unread(self) -> bool:
        """Have `state_dict` give the position before the latest batch, if it can. No more is read after that."""

    @property
    def own_roots(self) -> list[str]:
        """The objects whose plain state is in the feed's `state_dict` at present, and so not in the run's."""
        return []

    @property
    def survives_failure(self) -> bool:
        """Whether `state_dict` is still that of the last batch after a fetch has raised."""
        return True

    def format_of(self, state: Mapping[str, Any]) -> int:
        """The oldest checkpoint format whose readers would understand what `state_dict` has returned."""
        if self._has_new_position or "earlier" in state:
            return 3
        return 2 if state.get("has_advanced_streams") or state.get("is_computed") else 1

    @property
    def _has_new_position(self) -> bool:
        return self._reads_on or self._pass != self._epoch or self._has_unsaved_epochs

    @property
    def splits_itself(self) -> bool:
        """Whether a stream has turned out to give each rank its own share."""
        return False

    def check_same_on_all_ranks(self) -> None:  # noqa: B027
        """Raise a `ConfigError` if the ranks have validation data of different lengths. A collective."""

    @property
    def _next_pass(self) -> int:
        return 0 if self._pass is None else self._pass + 1

    def _enter_epoch(self, epoch: int) -> None:
        """Call the dataset's `set_epoch` if that is due, and see whether a checkpoint can hold what it does."""
        if self._dataset_epoch.is_due(epoch):
            changed = self.state.glance(DATASET)
            self._dataset_epoch.enter(epoch)
            places = changed()
            self._has_unsaved_epochs |= len(self.state.pack(places)) < len(places)

    def _common_state(self, earlier: Mapping[str, Any]) -> dict[str, Any]:
        """What both kinds of feed save. A key is left out while it has the value that it has in most runs."""
        unusual = {
            "has_advanced_streams": self.has_advanced_streams,
            "reads_on": self._reads_on,
            "has_unsaved_epochs": self._has_unsaved_epochs,
            "earlier": {key: value for key, value in earlier.items() if value},
        }
        state: dict[str, Any] = {"epoch": self._epoch} | ({} if self._pass == self._epoch else {"pass": self._pass})
        return state | {key: value for key, value in unusual.items() if value}

    def _load_common(self, state: Mapping[str, Any]) -> None:
        """Load what `_common_state` has saved, and put the dataset into its epoch, which for a stream is the pass.

        That happens already now, since an evaluation that is still to come may share the dataset.
        """
        self._epoch = state["epoch"]
        self._pass = state.get("pass", self._epoch)
        self._reads_on = state.get("reads_on", False)
        self.has_advanced_streams = state.get("has_advanced_streams", False)
        self._has_unsaved_epochs |= state.get("has_unsaved_epochs", False)
        epoch = self._pass if self.source.is_stream else self._epoch
        if epoch is None:
            self._dataset_epoch.epoch = None
        elif self._dataset_epoch.is_due(epoch):
            if self._has_unsaved_epochs:  # Each call may build on the last, as a shuffle of a library's table does.
                self.state.put_back(DATASET)
            for each in range(0 if self._has_unsaved_epochs else epoch, epoch + 1):
                self._dataset_epoch.enter(each)

    def _load_numbers(self, owners: Iterable[Any], states: Iterable[Any]) -> None:
        """Formats 1 and 2 have the `state_dict` of a sampler, and else the numbers that a pass changes."""
        for owner, state in zip((each for each in owners if hasattr(each, "__dict__")), states, strict=False):
            if has_state(owner) and not self.source.is_stream:
                owner.load_state_dict(state)
            else:
                vars(owner).update(state)

    def _give_up_position(self, cause: str, advice: str) -> None:
        """The saved position means other samples now. Refuse, unless the config allows the pass to begin again."""
        if self.source.resume != "restart":
            raise CheckpointError(
                f"Can't resume inside this epoch: {cause}, so some samples would come twice and others never. {advice} "
                "Or set `train.dataloader.resume: restart`, to read the data from its start."
            )
        self.logger.info(f"The resume is not exact: {cause}. The data is read from its start.")

    def close(self) -> None:  # noqa: B027
        """Stop persistent workers."""

    @property
    def samples_per_step(self) -> int:
        """The samples of a full iteration, on all ranks together."""
        return (self.source.batch_size or 1) * (self.source.micro_batches or self.world.share.among)

    def samples(self) -> list[list[Any]] | None:
        """The indices of this rank's latest batch, as one list for each micro-batch. None for a stream."""
        return None

    def usage(self) -> dict[str, float]:
        """Values to log: for each source of a `Mixture`, how many passes over it are done."""
        return {}

    def settings(self) -> dict[str, Any]:
        """The sizes that a resume compares with the saved run's, by the names that its log uses."""
        dataset = self.source.dataset
        size = len(dataset) if isinstance(dataset, Sized) and not self.source.is_stream else None
        found = {"batch size": self.source.batch_size, "training samples": size, **file_settings(dataset)}
        return found | ({GLOBAL_BATCH: self.source.global_batch_size} if self.source.micro_batches else {})


class Feeds(Protocol):
    """A run's data. A feed is built when it is first asked for, so an evaluation needs no training data."""

    tracker: Tracker
    has_validation: bool
    epoch_cap: int | None  # `train_iters_per_epoch`

    @property
    def train(self) -> Feed:
        """The feed of the training data."""

    def build(self, spec: Any, place: ConfigPath) -> Any:
        """A dataset of the config's, as the run would build it."""

    def to_score(self, data: Any, *, is_whole: bool) -> dict[str, Feed]:
        """By name, feeds of what `evaluate` is given as its `dataset`."""

    @property
    def has_built_train(self) -> bool:
        """Whether `train` has been asked for yet."""

    @property
    def epoch_length(self) -> int | None:
        """Batches in an epoch, under the cap. None for a stream without one."""

    @property
    def validation(self) -> Mapping[str, Feed]:
        """The feeds of the validation sets, by name. A single set has the empty name."""

    def built(self) -> list[Feed]:
        """The feeds of training and validation that have been asked for so far."""

    def feed(self, data: Any, split: str) -> Feed:
        """A feed for other data, with the settings of `split`."""

    def naming_token_files(self) -> AbstractContextManager[None]:
        """Add the file's name to an error inside that a token id beyond the vocabulary may have caused."""

    def close(self) -> None:
        """Stop the persistent workers of the feeds that have been built."""
