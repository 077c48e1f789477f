"""A rank's link to the launcher that has started it. In any other process there is none, and `tell` does nothing."""

from __future__ import annotations

import contextlib
import os
import threading
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

from ..errors import ConfigError


@dataclass(frozen=True)
class Attempt:
    """What a rank is told of the launch when it starts.

    Attributes:
        begun: The work folders in which earlier attempts have begun a run, each as often as one attempt has.
        unfinished: The folder of the last call that was begun, if that has saved and has not ended.
        spent: The seconds of `max_minutes` that are used up.
        is_elastic: Whether the number of ranks may change.
        deputy: The rank that saves if rank 0 dies. It is on another node if there is one.
    """

    begun: tuple[str, ...] = ()
    unfinished: str | None = None
    spent: float = 0.0
    is_elastic: bool = False
    deputy: int | None = None

    def may_save_alone(self, rank: int) -> bool:
        """Whether it may fall to this rank to save the run when another has died."""
        return self.deputy is not None and rank in (0, self.deputy)


@dataclass
class Link:
    """The rank's end of a pipe.

    Attributes:
        has_lost_peer: Set once the launcher has said that another rank is gone.
        may_take_over: Set once it has said that rank 0 is gone, and has not saved.
        begun: The work folders in which this rank has begun a run.
    """

    connection: Connection
    attempt: Attempt
    begun: tuple[str, ...] = ()
    has_lost_peer: threading.Event = field(default_factory=threading.Event)
    may_take_over: threading.Event = field(default_factory=threading.Event)
    pid: int = field(default_factory=os.getpid)
    lock: threading.Lock = field(default_factory=threading.Lock)


_link: Link | None = None


def connect(connection: Connection, attempt: Attempt) -> Link:
    """Make this process a rank of the launcher at the other end."""
    global _link
    _link = Link(connection, attempt)
    return _link


def current() -> Link | None:
    """This rank's link to its launcher. None without one, and in a process that a rank has forked."""
    return _link if _link is not None and _link.pid == os.getpid() else None


def attempt() -> Attempt:
    """Without a launcher, that of a first start."""
    link = current()
    return Attempt() if link is None else link.attempt


def tell(**news: Any) -> None:
    """Set fields of this rank's `RankReport`, from any thread. A launcher that has gone hears nothing."""
    link = current()
    if link is not None:
        with link.lock, contextlib.suppress(OSError):
            link.connection.send(news)


def goes_on_in(work_dir: str) -> bool:
    """Whether a call of `train()` repeats one that an earlier attempt has begun, and so must resume its run.

    Raises:
        ConfigError: The program runs from its top again, and would not come back to where it was.
    """
    link = current()
    if link is None or work_dir in link.begun:
        return False
    begun, unfinished = link.attempt.begun, link.attempt.unfinished
    if begun.count(work_dir) > 1:
        raise ConfigError(
            f"The ranks can't start again: the script has called train() more than once in {work_dir}, and its first "
            "call would now resume the run of a later one. Give each call a work_dir of its own."
        )
    if work_dir not in begun and unfinished is not None and unfinished not in link.begun:
        raise ConfigError(
            f"The ranks can't start again: the run in {unfinished} is not finished, and the job now trains in "
            f"{work_dir}. A work_dir must be the same at each start, so take a time or a random name as an argument."
        )
    return work_dir in begun


def note_begun(work_dir: str) -> None:
    """From now on a restart must resume the run in this folder."""
    link = current()
    if link is not None:
        link.begun += (work_dir,)
        tell(begun=link.begun, is_training=True)
