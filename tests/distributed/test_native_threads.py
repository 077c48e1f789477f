"""A rank forks and exits only when the threads that torch has started are at rest."""

import _thread
import hashlib
import math
import os
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest
from processes import free_port, started

from engine.distributed.world import World
from engine.process import native_threads


def fork_beside_a_busy_thread():
    """Returns whether the thread's work was done at the fork. Like gloo's, the thread is unknown to `threading`."""
    World.current()
    native_threads._FORK_SECONDS = math.inf  # The wait must end by itself.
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


BEGINNINGS = {
    "a trainer": "make('run', max_epochs=1).train()",
    "an own loop": "dist.init_process_group('gloo'); CheckpointManager('run', model=torch.nn.Linear(1, 1)).close()",
}
ENDS_AFTER_A_COLLECTIVE = """
import torch, torch.distributed as dist
from engine import CheckpointManager
from jobs import make

{}
dist.all_reduce_coalesced([torch.zeros(1) for _ in range(50_000)], async_op=True)
dist.barrier()
"""


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="it takes /proc")
@pytest.mark.parametrize("beginning", BEGINNINGS)
def test_a_script_that_ends_while_gloo_frees_its_tensors_exits_with_0(beginning):
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [sys.executable, "-c", ENDS_AFTER_A_COLLECTIVE.format(BEGINNINGS[beginning])]
    with ExitStack() as stack:
        ranks = [stack.enter_context(started(command, Path(f"{n}.log"), RANK=n, LOCAL_RANK=n, **job)) for n in "01"]
        assert [each.wait(120) for each in ranks] == [0, 0], Path("0.log").read_text()[-500:]
