"""A rank forks only when the threads that torch has started are at rest."""

import _thread
import hashlib
import math
import os
import sys
import threading

import pytest

from engine.process import forks


def fork_beside_a_busy_thread():
    """Returns whether the thread's work was done at the fork. Like gloo's, the thread is unknown to `threading`."""
    forks._PATIENCE_SECONDS = math.inf  # The wait must end by itself.
    begun, done, data = threading.Event(), [], bytes(100_000_000)

    def work():
        begun.set()
        done.append(hashlib.sha256(data))

    _thread.start_new_thread(work, ())
    begun.wait()
    child = os.fork()
    if not child:
        os._exit(len(done))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


@pytest.mark.skipif(sys.platform != "linux" or sys.version_info >= (3, 12), reason="a child does not hang here")
def test_a_fork_waits_for_a_thread_that_is_about_to_enter_python(ranks):
    assert ranks(2, fork_beside_a_busy_thread) == [True, True]
