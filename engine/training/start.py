"""Where a run starts: one pure function of the options, what is in memory, and what the folder holds."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from ..checkpoint.checkpointer import Name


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


class Held(Enum):
    """What the trainer's memory holds."""

    NEW = auto()  # No run yet, though perhaps loaded weights.
    PAUSED = auto()  # A run, at a boundary.
    REPLACED = auto()  # A run, but with the weights of another checkpoint.
    TORN = auto()  # A run in the middle of an iteration or of a restore.


class History(NamedTuple):
    """What the folder and the mirror hold, as far as a resume needs to know."""

    can_resume: bool = False
    grew_from_checkpoint: bool = False  # Its run was started from the named checkpoint, and has gone on since.


class Source(Enum):
    """What a run starts from."""

    NAMED = auto()
    FURTHEST = auto()
    MEMORY = auto()  # The run that is there goes on.
    LOAD_FROM = auto()
    ZERO = auto()  # Iteration 0, with whatever weights are in memory.


class Start(NamedTuple):
    """With `found_nothing`, a resume was wanted. That is harmless only if the run never had a checkpoint."""

    source: Source
    found_nothing: bool = False


def choose_start(options: StartOptions, held: Held, has_weights: bool, history: History) -> Start:
    has_run = held is not Held.NEW and not options.fresh
    if options.checkpoint is not None:
        # So that a job that is requeued with the same command keeps its progress.
        return Start(Source.FURTHEST if options.resumes and history.grew_from_checkpoint else Source.NAMED)
    # The config's `resume` is for a new process. Memory is further than the folder, unless it is torn.
    if has_run and not options.resume and not (options.resumes and held is Held.TORN):
        return Start(Source.MEMORY)
    if options.resumes and history.can_resume:
        return Start(Source.FURTHEST)
    if has_run:
        return Start(Source.MEMORY, options.resumes)
    if options.load_from and not (has_weights and held is Held.NEW):
        return Start(Source.LOAD_FROM, options.resumes)
    return Start(Source.ZERO, options.resumes)
