"""What the built-in hooks may ask of a trainer beyond its documented attributes. Users' hooks have no need of it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from ..optim.averages import Averages
from ..optim.optimization import Optimization
from ..optim.stable_decay import Outlook
from ..reporting.incidents import IncidentLog
from ..reporting.records import RunRecords
from ..reporting.stopwatch import Stopwatch
from ..reporting.work import Work

if TYPE_CHECKING:
    from ..trainer import EpochBasedTrainer
    from .checkpoint.load import LoadCheckpointHook


class Position(Protocol):
    """What ends the epoch and the run."""

    batches_left: int | None
    iter_limit: int | None


class Length(Protocol):
    """How the counters stand to the run's limits."""

    @property
    def max_updates(self) -> int | None: ...
    def updates_by_batch(self) -> tuple[int, int]: ...
    def total_updates(self) -> int | None: ...
    def is_last_batch(self) -> bool: ...
    def outlook(self) -> Outlook: ...


class SaveClock(Protocol):
    """What saving by the clock goes by."""

    last_resumable: float

    @property
    def is_saving(self) -> bool: ...
    @property
    def cost(self) -> float: ...


class Starts(Protocol):
    """What the load hook's `before_run` delegates to."""

    def begin(self, hook: LoadCheckpointHook) -> None: ...


class Loads(Protocol):
    """What its `load_checkpoint` delegates to."""

    def load(self, filename: str | os.PathLike[str], load_all_state: bool, strict: bool | None) -> dict[str, Any]: ...


class PendingRequests(Protocol):
    """What no public method asks for or tells."""

    @property
    def is_going_back(self) -> bool: ...
    def restore_best_at_end(self, series: str) -> None: ...


class Signals(Protocol):
    """Whether the run is being stopped, and whether a second Ctrl-C has asked to wait for nothing."""

    is_forced: bool

    def pending(self) -> int | None: ...


class Folder(Protocol):
    """The run's folder during `train()`, wherever the process has gone since."""

    @property
    def work_dir(self) -> Path: ...


class Data(Protocol):
    """What a row says of the training data."""

    def usage(self) -> dict[str, float]: ...


class Core(Protocol):
    """The core's objects, as far as hooks may use them."""

    @property
    def progress(self) -> Position: ...
    @property
    def length(self) -> Length: ...
    @property
    def optimization(self) -> Optimization: ...
    @property
    def averages(self) -> Averages: ...
    @property
    def records(self) -> RunRecords: ...
    @property
    def incidents(self) -> IncidentLog: ...
    @property
    def stopwatch(self) -> Stopwatch: ...
    @property
    def feeds(self) -> Data: ...
    @property
    def work(self) -> Work: ...
    @property
    def saves(self) -> SaveClock: ...
    @property
    def starter(self) -> Starts: ...
    @property
    def calls(self) -> Loads: ...
    @property
    def requests(self) -> PendingRequests: ...
    @property
    def checkpointer(self) -> Folder: ...
    @property
    def interrupts(self) -> Signals: ...


def core_of(trainer: EpochBasedTrainer) -> Core:
    return trainer._engine_core
