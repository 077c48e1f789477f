"""A rank forks and exits only when gloo's threads are at rest."""

import logging
import os
import sys
import weakref
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from processes import free_port, started

from engine.distributed.world import World

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it takes /proc")


def log_from_gloos_threads():
    """As the callback of a DDP comm hook may. From then on `threading` lists those threads."""
    for _ in range(30):
        work = dist.all_reduce(torch.zeros(100_000), async_op=True)
        work.get_future().then(lambda _: logging.makeLogRecord({})).wait()


def leave_gloo_tensors_to_free():
    """Returns weak references to them."""
    tensors = [torch.zeros(1) for _ in range(100_000)]
    references = list(map(weakref.ref, tensors))
    dist.all_reduce_coalesced(tensors, async_op=True)
    del tensors
    dist.barrier()
    return references


def fork_after_a_collective():
    """Returns how many of its tensors were still there at the fork."""
    World.current()
    log_from_gloos_threads()
    references, left = leave_gloo_tensors_to_free(), []
    os.register_at_fork(after_in_parent=lambda: left.append(sum(each() is not None for each in references)))
    child = os.fork()
    if not child:
        os._exit(0)
    os.kill(child, 9)  # It may hang.
    os.waitpid(child, 0)
    return left[0]


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="a child does not hang here")
def test_a_fork_waits_until_gloo_has_freed_a_collectives_tensors(ranks):
    assert ranks(2, fork_after_a_collective) == [0, 0]


SPINS = """
import time, torch
from engine.process import native_threads

torch.set_num_threads(2)
torch.ones(10**6).sin()
native_threads._LONGEST_WAIT, sleep, naps = 0.1, time.sleep, []
time.sleep = lambda seconds: (naps.append(seconds), sleep(seconds))
for _ in range(2):
    naps.clear()
    native_threads._wait_for_rest()
    print(bool(naps))
"""


@pytest.mark.long
@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="OpenMP does not spin on one core")
def test_a_thread_that_spins_for_good_is_waited_for_once():
    with started([sys.executable, "-c", SPINS], Path("out.log"), OMP_WAIT_POLICY="ACTIVE") as process:
        assert process.wait(120) == 0
    assert Path("out.log").read_text().split()[-2:] == ["True", "False"]


BEGINNINGS = {
    "a trainer": "make('run', max_epochs=1).train()",
    "an own loop": "dist.init_process_group('gloo'); CheckpointManager('run', model=torch.nn.Linear(1, 1)).close()",
}
ENDS_AFTER_A_COLLECTIVE = f"""
import runpy, torch, torch.distributed as dist
from engine import CheckpointManager
from jobs import make

here = runpy.run_path({__file__!r})
BEGINNING
here["log_from_gloos_threads"]()
dist.all_reduce_coalesced([torch.zeros(1) for _ in range(50_000)], async_op=True)
dist.barrier()
"""


@pytest.mark.long
@pytest.mark.parametrize("beginning", BEGINNINGS)
def test_a_script_that_ends_while_gloo_frees_its_tensors_exits_with_0(beginning):
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [sys.executable, "-c", ENDS_AFTER_A_COLLECTIVE.replace("BEGINNING", BEGINNINGS[beginning])]
    with ExitStack() as stack:
        ranks = [stack.enter_context(started(command, Path(f"{n}.log"), RANK=n, LOCAL_RANK=n, **job)) for n in "01"]
        assert [each.wait(120) for each in ranks] == [0, 0], Path("0.log").read_text()[-500:]
