"""Keeps a forked process, such as a loader's worker, from hanging at its start.

One of gloo's threads frees a collective's tensors after the caller has gone on. To enter Python for that, it takes the
lock of the interpreter's list of threads. Before Python 3.12, a child that is forked meanwhile waits for it for ever.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from pathlib import Path

import torch.distributed as dist

_PATIENCE_SECONDS = 0.02  # Some threads spin, as OpenMP's do for a while.


def _await_native_threads() -> None:
    """Before a fork on one of several ranks: wait until the threads that Python has not started are all asleep."""
    if dist.is_available() and dist.is_initialized():
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while _is_any_awake() and time.monotonic() < deadline:
            time.sleep(0.001)


def _is_any_awake() -> bool:
    """One that waits for the GIL counts too, since reading its state releases that."""
    # In a forked process, the main thread's `native_id` is still its parent's.
    pythons = {threading.get_native_id(), *(each.native_id for each in threading.enumerate())}
    for task in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # It has ended.
            if int(task.name) not in pythons and (task / "stat").read_bytes().rpartition(b") ")[2][:1] != b"S":
                return True
    return False


def guard_forks() -> None:
    """Cover every fork of this process from now on, also those of a user's own loader."""
    if sys.platform == "linux" and sys.version_info < (3, 12):
        os.register_at_fork(before=_await_native_threads)
