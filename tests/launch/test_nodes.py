"""Nodes that fail, leave and join. A launcher on this host, in a folder of its own, stands in for each."""

import contextlib
import signal
import time
from pathlib import Path

import pytest
from jobs import assert_same, config, contents, write_config
from launches import assert_as_calm, hook, job, ledger, repeats, wait_until
from processes import ENGINE, LIMIT, free_port, kill_family, started

from engine import EpochBasedTrainer, Hook

pytestmark = pytest.mark.long

HASTY = "last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=5"


@pytest.fixture
def node():
    """`node(name, *flags)` starts a launcher in the folder `name`, or with `home` in another."""
    endpoint, file = f"--endpoint=127.0.0.1:{free_port()}", Path("job.json").absolute()
    with contextlib.ExitStack() as stack:

        def start(name, *flags, home=None, is_host=False):
            Path(home or name).mkdir(exist_ok=True)
            settings = f"{HASTY},is_host={int(is_host)}"
            command = [*ENGINE, "train", file, endpoint, *flags]
            return stack.enter_context(started(command, Path(home or name, f"{name}.log"), PET_RDZV_CONF=settings))

        yield start
        for log in sorted(Path().rglob("?.log")):
            print(f"== {log}\n{log.read_text()}")


class Stages(Hook):
    """Marks time before the iterations in `ranks`, until the run has that many ranks or gets a signal."""

    _should_save = False

    def __init__(self, ranks, folder):
        self.ranks, self.folder = dict(ranks), folder

    def before_train_iter(self, trainer):
        while trainer.world.size != self.ranks.get(trainer.iter, trainer.world.size):
            if any(trainer.world.gather(trainer._engine_core.interrupts.pending())):
                return
            Path(self.folder, f"all-wait-at-{trainer.iter}").touch()
            time.sleep(0.02)


def stages(*ranks):
    return hook(f"{__name__}.Stages", ranks=ranks, folder=str(Path.cwd()))


def has_made(iteration, ranks):
    return lambda: any((each["iter"], each["ranks"]) == (iteration, ranks) for each in ledger("update"))


def fetched(remote):
    Path("fetched").mkdir()
    for name in (name for name in remote.names() if "/" not in name):
        Path("fetched", name).write_bytes(remote.get(name))
    return "fetched"


@pytest.mark.parametrize("victim", "ac")
def test_three_nodes_share_only_a_mirror_and_one_is_killed_whole_and_comes_back(node, remote, victim):
    """The node `a` has rank 0 and the endpoint, so the others save, and wait for it."""
    plan = [[0, 3], [1, 3], [6, 2 if victim == "c" else 0], [10, 3]]
    job(stages(*plan), options={"train.checkpoint.mirror": {"url": remote.url}})
    nodes = {name: node(name, "--nnodes=2:3", is_host=name == "a") for name in "abc"}
    wait_until(Path("all-wait-at-6").exists, nodes["a"], "a/a.log")
    kill_family(nodes.pop(victim))
    if victim == "c":
        wait_until(has_made(10, 2), nodes["a"], "a/a.log")
    else:
        wait_until(lambda: "recovery_6" in remote.saved(), nodes["b"], "b/b.log")
        job(stages([6, 3], [7, 3]), options={"train.checkpoint.mirror": {"url": remote.url}})
    nodes["again"] = node("d", "--nnodes=2:3", home=victim, is_host=victim == "a")
    assert [each.wait(LIMIT) for each in nodes.values()] == [0] * 3
    assert "frame #" not in Path("b/b.log").read_text()
    assert has_made(15, 3)() and not any(repeats())
    assert_as_calm(fetched(remote), {"train.checkpoint.mirror": None})


def test_sharded_nodes_join_leave_and_are_lost_and_the_job_ends_with_the_bits_of_one_process(node):
    job(stages([0, 2], [1, 2], [5, 1], [6, 1], [7, 2], [8, 2], [11, 1]), options={"train.parallel": "fsdp"})
    first = node("a", "--nnodes=1:2", home=".", is_host=True)
    wait_until(lambda: ledger("start"), first, "a.log")
    second = node("b", "--nnodes=1:2", home=".")
    wait_until(has_made(5, 2), first, "a.log")
    second.terminate()
    assert second.wait(LIMIT) == 128 + signal.SIGTERM
    wait_until(has_made(7, 1), first, "a.log")
    third = node("c", "--nnodes=1:2", home=".")
    wait_until(has_made(11, 2), first, "a.log")
    kill_family(third)
    assert first.wait(LIMIT) == 0
    log = Path("a.log").read_text()
    assert [log.count(news) for news in ("Another node joins.", " has left.", " is lost.")] == [2, 1, 1]
    assert_as_calm()


def train(file):
    EpochBasedTrainer(cfg_file=file, work_dir="unbroken", device="cpu").train()


def test_two_nodes_restart_after_a_kill_in_mid_save_and_end_with_the_same_bits(node, launched):
    checkpoint = {"period": {"interval": 4, "save_strategy": "by_step"}}
    launched(2, train, write_config("job.json", config("run", parallel="fsdp", checkpoint=checkpoint)))
    write_config("job.json", config("run", parallel="fsdp", checkpoint=checkpoint, hooks=[hook("DiesSaving", at=8)]))
    nodes = [node(name, "--nnodes=2", home=".", is_host=name == "a") for name in "ab"]
    assert [each.wait(LIMIT) for each in nodes] == [0, 0]
    assert Path("struck-saving").exists()
    assert "at epoch 1, after iteration 4." in Path("run/train.log").read_text()
    assert_same(contents("run"), contents("unbroken"))


def test_a_refusal_ends_every_node_at_once(node):
    job(options={"model.depth": 3})
    nodes = [node(name, "--nnodes=2", home=".", is_host=name == "a") for name in "ab"]
    assert [each.wait(LIMIT) for each in nodes] == [1, 1]
    assert [Path(f"{name}.log").read_text().count("no argument 'depth'") for name in "ab"] == [1, 1]


LATE_UPLOAD = """
import os, pathlib, time

if os.environ["GROUP_RANK"] == "1":
    time.sleep(8)  # Longer than the nodes take to count one as lost.
    pathlib.Path("uploaded").touch()
"""


def test_the_endpoint_waits_for_a_node_that_ends_late():
    Path("late.py").write_text(LATE_UPLOAD)
    command = [*ENGINE, "launch", "--nnodes=2", f"--endpoint=127.0.0.1:{free_port()}", "late.py"]
    with (
        started(command, "a.log", PET_RDZV_CONF=HASTY) as first,
        started(command, "b.log", PET_RDZV_CONF=HASTY) as second,
    ):
        assert [first.wait(LIMIT), second.wait(LIMIT)] == [0, 0]
    assert Path("uploaded").exists() and "lost" not in Path("a.log").read_text() + Path("b.log").read_text()
