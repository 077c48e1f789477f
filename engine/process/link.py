"""A rank's link to the launcher that has started it. In any other process there is none, and `tell` does nothing."""

from __future__ import annotations

import contextlib
import os
import threading
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any


@dataclass(frozen=True)
class Attempt:
    """What a rank is told of the launch when it starts.

    Attributes:
        is_restart: Whether ranks have been started before.
        begun: The work folders whose runs this launch has begun. `fresh` must not supersede those again.
        spent: The seconds of `max_minutes` that are used up.
        is_elastic: Whether the number of ranks may change.
        deputy: The rank that saves if rank 0 dies. It is on another node if there is one.
    """

    is_restart: bool = False
    begun: frozenset[str] = frozenset()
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
    """None also in a process that a rank has forked."""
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


def note_begun(work_dir: str) -> None:
    """From now on a restart must resume the run in this folder."""
    link = current()
    if link is not None:
        link.begun += (work_dir,)
        tell(begun=link.begun)
