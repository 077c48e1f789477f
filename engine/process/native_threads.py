"""Has a rank wait for the threads that torch has started, before it forks and before it exits.

One of gloo's threads frees a collective's tensors after the caller has gone on, and enters Python for each. If Python
is shutting down by then, the process aborts. And before Python 3.12, a child that is forked meanwhile, such as a
loader's worker, waits for ever for the lock of the interpreter's list of threads.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
import time
from pathlib import Path

import torch.distributed as dist

# The longest waits. Some threads spin, as OpenMP's do for a while.
_FORK_SECONDS, _EXIT_SECONDS = 0.02, 2.0


@functools.cache
def guard_forks_and_exit() -> None:
    """From now on. It covers every fork of this process, also those of a user's own loader."""

    def before_fork() -> None:
        if dist.is_initialized():
            _await_rest(_FORK_SECONDS)

    if sys.platform == "linux" and sys.version_info < (3, 12):
        os.register_at_fork(before=before_fork)
    atexit.register(_await_rest, _EXIT_SECONDS)


def _await_rest(seconds: float) -> None:
    """Until the threads that Python has not started are all asleep. Only Linux tells."""
    deadline = time.monotonic() + seconds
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
