"""Makes a loader's worker on Linux deaf to the signals that stop a job, but not the processes that it starts.

Only `sigwaitinfo` tells who has sent a signal, and it needs the signal blocked. A child would inherit that, and could
then not be terminated. So each way in which Python starts a process lifts the block for it.
"""

from __future__ import annotations

import functools
import multiprocessing.util
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ..process.threads import start_thread

T = TypeVar("T")

SIGNALS = {getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)}
_LAUNCHERS = [
    (subprocess.Popen, "__init__"),
    (multiprocessing.util, "spawnv_passfds"),
    *((os, name) for name in ("system", "posix_spawn", "posix_spawnp")),
]

_reading = threading.local()
_shielded: int | None = None  # The id of this process, once it is a worker.


def obey_only(parent: int) -> None:
    """Make this process ignore the stop signals, except for SIGTERM from `parent`, which is how a loader ends it."""
    global _shielded

    def listen() -> None:
        while True:
            received = signal.sigwaitinfo(SIGNALS)
            if received.si_signo == signal.SIGTERM and received.si_pid == parent:
                os._exit(0)

    if _shielded == os.getpid():
        return
    _shielded = os.getpid()
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    start_thread("worker-signals", listen)
    for owner, name in _LAUNCHERS:
        setattr(owner, name, _unblocking(getattr(owner, name)))


def _unblocking(launch: Callable[..., T]) -> Callable[..., T]:
    """Wrap a function that starts a process, so that the new process does not inherit the blocked signals."""

    @functools.wraps(launch)
    def call(*arguments: Any, **keywords: Any) -> T:
        if _shielded != os.getpid():
            return launch(*arguments, **keywords)
        _outlive_signals()
        mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        try:
            return launch(*arguments, **keywords)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    return call


def _outlive_signals() -> None:
    """Install handlers that do nothing, for the moment without the block. A new program would inherit SIG_IGN."""
    if threading.current_thread() is threading.main_thread():
        for number in SIGNALS:
            signal.signal(number, lambda *_: None)


def shielding_forks(items: Iterator[T]) -> Iterator[T]:
    """Yield from a stream, and shield any process that it forks while it is read, as a user's own loader does."""
    while True:
        _reading.is_on = True
        try:
            item = next(items, None)
        finally:
            _reading.is_on = False
        if item is None:
            return
        yield item


def _after_fork() -> None:
    """In a new child: undo the shield if the parent is a worker, or put it up if the child is a user's worker."""
    is_worker = getattr(_reading, "is_on", False)
    _reading.is_on = False
    if _shielded == os.getppid():
        for number in SIGNALS:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    elif is_worker:
        obey_only(os.getppid())


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_after_fork)
