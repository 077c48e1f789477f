"""Where a run starts: one pure function of the options, of what is in memory, and of what the folder holds."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple

from .. import rng
from ..checkpoint.checkpointer import Name
from ..checkpoint.history.catalog import CheckpointRef
from ..checkpoint.history.run_history import Origin


@dataclass(frozen=True)
class StartOptions:
    """The arguments of `train()`. Those that are None fall back on the load hook's and on the config."""

    checkpoint: Name | None = None
    load_all_state: bool = True
    strict: bool | None = None
    resume: bool | None = None
    fresh: bool = False
    resume_by_default: bool = False  # `train.resume`
    load_from: str | None = None

    @property
    def resumes(self) -> bool:
        return not self.fresh and (self.resume_by_default if self.resume is None else self.resume)

    def for_restart(self) -> StartOptions:
        """A restart goes on with the run that the launch has begun, whatever the first start asked."""
        return replace(self, fresh=False, resume=True)


class Held(Enum):
    """What the trainer's memory holds."""

    NEW = auto()  # No run yet, though perhaps loaded weights.
    PAUSED = auto()  # A run, at a boundary.
    REPLACED = auto()  # A run, but with the weights of another checkpoint.
    IN_PROGRESS = auto()  # A run whose loop or rollback has not ended in order. After an error, it is no boundary's.


@dataclass
class Carryover:
    """What a trainer carries from one of its calls to the next, by which `train()` knows whether it can go on."""

    held: Held = Held.NEW
    has_loaded_weights: bool = False  # From any checkpoint.
    is_training: bool = False  # For all of `train()`, `after_run` included.
    is_running: bool = False  # From `before_run` to the last save.
    # The trainer state from before any training, which is what a new process would have.
    blank: dict[str, Any] | None = None
    # The checkpoint whose whole state was loaded by hand. The next `train()` goes on from there.
    loaded: tuple[CheckpointRef | None, Origin] | None = None
    _streams: dict[str, Any] = field(default_factory=dict)

    @property
    def is_new(self) -> bool:
        return self.held is Held.NEW

    def keep_streams(self) -> None:
        """The run will go on with the random streams as they are now, whatever other code draws until then."""
        self._streams = rng.capture()

    def resume_streams(self) -> None:
        rng.restore(self._streams)


class FolderContents(NamedTuple):
    """What the folder and the mirror hold, as far as a resume needs to know."""

    can_resume: bool = False
    grew_from_checkpoint: bool = False  # Its run was started from the named checkpoint, and has gone on since.


class Source(Enum):
    """What a run starts from."""

    NAMED = auto()  # The checkpoint that `train` or the load hook was given.
    FURTHEST = auto()  # The furthest whole checkpoint in the run's folder or its mirror.
    MEMORY = auto()  # The run that is there goes on.
    STARTING_POINT = auto()  # What the last `train()` started from, which has failed before any checkpoint.
    LOAD_FROM = auto()  # Iteration 0, with the weights of `train.load_from`.
    ZERO = auto()  # Iteration 0, with whatever weights are in memory.


class Start(NamedTuple):
    """Where to start. `found_nothing` says that a resume was wanted, but the folder has no checkpoint."""

    source: Source
    found_nothing: bool = False


def choose_start(options: StartOptions, held: Held, has_loaded_weights: bool, history: FolderContents) -> Start:
    """A named checkpoint comes first, then the run in memory, then the folder's, and else the run starts at zero."""
    has_run = held is not Held.NEW and not options.fresh
    if options.checkpoint is not None:
        # So that a job that is requeued with the same command keeps its progress.
        return Start(Source.FURTHEST if options.resumes and history.grew_from_checkpoint else Source.NAMED)
    # The config's `resume` is for a new process. Memory is further than the folder, unless a run failed.
    if has_run and not options.resume and not (options.resumes and held is Held.IN_PROGRESS):
        return Start(Source.MEMORY)
    if options.resumes and history.can_resume:
        return Start(Source.FURTHEST)
    if has_run and held is Held.IN_PROGRESS:
        return Start(Source.STARTING_POINT, found_nothing=True)
    if has_run:
        return Start(Source.MEMORY, options.resumes)
    if options.load_from and not (has_loaded_weights and held is Held.NEW):
        return Start(Source.LOAD_FROM, options.resumes)
    return Start(Source.ZERO, options.resumes)
