"""Has a rank wait for the threads that torch has started, before it forks and before it exits.

One of gloo's threads frees a collective's tensors after the caller has gone on, and enters Python for each. If Python
is shutting down by then, the process aborts. And before Python 3.12, a child that is forked meanwhile, such as a
loader's worker, waits for ever for the lock of the interpreter's list of threads.

gloo's threads can't be told from the others, since in torch 2.10 they have no name.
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

_LONGEST_WAIT = 2.0  # Seconds.
# The threads that have outlasted a wait, and have not been seen asleep since. OpenMP's can be set to spin for good.
_spinning: set[int] = set()


@functools.cache
def guard_forks_and_exit() -> None:
    """Have this process wait before its exit and before each fork, also those of a user's own loader.

    Only Linux shows what a thread is doing, so elsewhere this does nothing.
    """
    if sys.platform == "linux":
        atexit.register(_wait_for_rest)
        if sys.version_info < (3, 12):
            os.register_at_fork(before=_wait_for_rest)


def _wait_for_rest() -> None:
    deadline = time.monotonic() + _LONGEST_WAIT
    while (awake := _awake_threads()) - _spinning and time.monotonic() < deadline:
        time.sleep(0.001)
    _spinning.clear()
    _spinning.update(awake)


def _awake_threads() -> set[int]:
    """The running threads that Python has not started.

    A thread that waits for the GIL is asleep. But opening a file here releases the GIL, which wakes that thread.
    """
    # `threading` also lists, as a dummy, any other thread that has logged. After a fork, its id for this one is stale.
    started = [each for each in threading.enumerate() if not isinstance(each, threading._DummyThread)]  # noqa: SLF001
    pythons, awake = {threading.get_native_id(), *(each.native_id for each in started)}, set()
    for task in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # It has ended.
            if int(task.name) not in pythons and (task / "stat").read_bytes().rpartition(b") ")[2][:1] != b"S":
                awake.add(int(task.name))
    return awake
