"""Has a rank wait for gloo's threads, before it forks and before it exits.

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

_THREAD_NAME = b"pt_gloo_runloop"
_LONGEST_WAIT = 5.0  # Seconds. A thread that works through a long queue of collectives may never rest.


@functools.cache
def guard_forks_and_exit() -> None:
    """Have this process wait before its exit and before each fork, also those of a user's own loader.

    Only Linux shows what a thread is doing, so elsewhere this does nothing.
    """
    if sys.platform == "linux":
        atexit.register(_wait_for_gloo)
        if sys.version_info < (3, 12):
            os.register_at_fork(before=_wait_for_gloo)


def _wait_for_gloo() -> None:
    deadline = time.monotonic() + _LONGEST_WAIT
    while _is_gloo_awake() and time.monotonic() < deadline:
        time.sleep(0.001)


def _is_gloo_awake() -> bool:
    """Whether one of gloo's threads, other than the caller, is running.

    A thread that waits for the GIL is asleep. But opening a file here releases the GIL, which wakes that thread.
    """
    for task in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # It has ended.
            name, _, fields = (task / "stat").read_bytes().rpartition(b") ")
            if name.endswith(_THREAD_NAME) and fields[:1] != b"S" and int(task.name) != threading.get_native_id():
                return True
    return False
