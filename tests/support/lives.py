"""Kills a job again and again, and asserts where each next life goes on and how the run ends.

Each way of doing so (`crash`, `supersede`, ...) returns what it saw. The lives are forks of the process that calls it,
so a test calls it through `processes.call` and not in pytest's process, which has threads.
"""

import contextlib
import logging
import os
import random
import shutil
import signal
import sys
import time
import traceback
from functools import partial

import speed
import torch
from faults import assert_same_end, calm, flip, heal, incidents, kinds_of, spoil
from fork_server import end_fork
from jobs import GoBack, Net, Points, Probe, assert_same, contents, make, manifest, noise, saved
from mirrors import KeepsStep, checkpoint_files, has_whole_checkpoint

from engine import CheckpointManager, set_seed
from engine.storage.durable_file import DurableFile
from engine.storage.location import Location

# A life dies before each of these, and before each write. A kill before `fsync` leaves the files that one before the
# next operation does, so only `make kills` adds it.
OPERATIONS = ["rename", "replace", "link", "symlink", "unlink", "rmdir"]


def trainer_job(folder, limit, started, fresh=False, hooks=(), keep=1, start=None, rate=0.01, mirror=None):
    class Started(Probe):
        def before_run(self, trainer):
            started(trainer.iter)

    checkpoint = {"period": {"by_epoch": False, "max_checkpoint_num": keep}, "best": {"metric_key": "val_loss"}}
    checkpoint |= {"mirror": {"url": str(mirror)}, "async_save": False} if mirror else {}
    options = {"dataset.train.size": 8, "dataset.val.size": 4, "train.logging.interval": 1}
    options["train.optimizer.lr"] = rate
    scheduler = {"type": "ExponentialLR", "gamma": 0.999}
    settings = {"max_epochs": None, "max_iters": limit, "resume": True, "lr_scheduler": scheduler, "hooks": ["EMAHook"]}
    make(folder, Started(), *hooks, options=options, checkpoint=checkpoint, **settings).train(start, fresh=fresh)


def manager_job(folder, limit, started):
    set_seed(0)
    model, points = Net(), Points()
    optimizer = torch.optim.AdamW(model.parameters())
    with CheckpointManager(folder, keep_recent=1, model=model, optimizer=optimizer) as manager:
        started(start := manager.resume())
        for iteration in range(start + 1, limit + 1):
            chosen = torch.randint(40, (4,))
            loss = model(points.x[chosen] + noise(), points.y[chosen])["loss"]
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            manager.step(iteration, metric=-loss if iteration % 2 == 0 else None)


def fork(action):
    """Returns the child's id, and a pipe on which it tells where it started."""
    reader, writer = os.pipe()
    child = os.fork()
    if not child:
        try:
            action(lambda at: os.write(writer, f"{at}\n".encode()))
        except BaseException:
            traceback.print_exc()
            end_fork(1)
        end_fork(0)
    os.close(writer)
    return child, os.fdopen(reader)


def live(action):
    child, pipe = fork(action)
    with pipe:
        started = pipe.readline()
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), int(started) if started else None


def furthest(folder):
    return max((manifest(folder / name)["iter"] for name in saved(folder)), default=0)


def assert_same_folders(actual, expected):
    assert sorted(set(os.listdir(actual)) - {"superseded", "run.json"}) == sorted(
        set(os.listdir(expected)) - {"superseded"}
    )
    assert_same(contents(actual), contents(expected))


def doomed(number, note, job, started):
    """Run `job`, and die before its `number`-th file operation."""
    count = 0

    def guard(owner, name):
        real = getattr(owner, name)

        def operation(*arguments, **keywords):
            nonlocal count
            count += 1
            if count == number:
                note.write_text("write" if name == "_flush" else name)
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*arguments, **keywords)

        setattr(owner, name, operation)

    for name in OPERATIONS:
        guard(os, name)
    guard(DurableFile, "_flush")
    job(started)


def crash(job, root):
    """Die before the first file operation, then before the second, until a run gets through."""
    assert live(lambda started: job(root / "unbroken", 4, started)) == (0, 0)
    seen, folder = [], root / "run"
    for number in range(1, 10_000):
        shutil.rmtree(folder, ignore_errors=True)
        status, _ = live(partial(doomed, number, root / "note", partial(job, folder, 4)))
        if status == 0:
            return seen
        assert status == -signal.SIGKILL
        committed = furthest(folder)
        assert live(lambda started: job(folder, 4, started)) == (0, committed), number
        assert_same_folders(folder, root / "unbroken")
        seen.append([(root / "note").read_text(), committed])
    raise AssertionError("the run never got through")


def supersede(job, root):
    """The same, while `fresh` moves an old run away. Each of its checkpoints must survive, somewhere."""
    assert live(lambda started: job(root / "old", 4, started)) == (0, 0)
    assert live(lambda started: job(root / "new", 1, started)) == (0, 0)
    seen, folder = [], root / "run"
    for number in range(1, 10_000):
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(root / "old", folder, symlinks=True)
        status, _ = live(partial(doomed, number, root / "note", partial(job, folder, 1, fresh=True)))
        if status == 0:
            return seen
        status, started_at = live(lambda started: job(folder, 1, started))
        assert status == 0
        if started_at != 4:
            assert_same(contents(folder), contents(root / "new"))
        assert_same(contents(folder if started_at == 4 else folder / "superseded/1"), contents(root / "old"))
        seen.append([(root / "note").read_text(), started_at])
    raise AssertionError("the run never got through")


def requeue(job, root, how):
    """The same, in a command that branches from another folder, steps back, or starts anew. It is then run again."""
    folder, old = root / "run", root / "old"
    assert live(lambda started: job(old, 6, started, keep=-1, rate=0.5)) == (0, 0)  # So fast that its best is early.
    assert manifest(next(old / name for name in saved(old) if name.startswith("best")))["iter"] < 5
    starts = {"branch": {"start": old / "iter_5"}, "step_back": {"start": folder / "iter_3"}, "fresh": {"fresh": True}}
    command = partial(job, folder, {"branch": 7, "step_back": 5, "fresh": 2}[how], rate=0.3, **starts[how])

    def reset():
        shutil.rmtree(folder, ignore_errors=True)
        if how != "branch":
            shutil.copytree(old, folder, symlinks=True)

    reset()
    assert live(command)[0] == 0
    expected, seen = contents(folder), []
    for number in range(1, 10_000):
        reset()
        if (status := live(partial(doomed, number, root / "note", command))[0]) == 0:
            return seen
        assert status == -signal.SIGKILL
        status, started_at = live(command)
        assert status == 0, number
        assert_same(contents(folder), expected)
        seen.append([(root / "note").read_text(), started_at])
    raise AssertionError("the run never got through")


def watched(number, mirror, job, started):
    """Run `job`, and die before its `number`-th change to the mirror. Before each, that has a whole checkpoint."""
    count, had_one = 0, has_whole_checkpoint(mirror)

    def guard(name):
        real = getattr(Location, name)

        def operation(location, *arguments, **keywords):
            nonlocal count, had_one
            if location.scheme:
                count, has_one = count + 1, has_whole_checkpoint(mirror)
                if had_one and not has_one:
                    print(f"Before {name} of {location}, the mirror has no whole checkpoint.", file=sys.stderr)
                    os._exit(1)
                if count == number:
                    os.kill(os.getpid(), signal.SIGKILL)
                had_one = has_one
            return real(location, *arguments, **keywords)

        setattr(Location, name, operation)

    for name in ("write", "remove", "copy_to"):
        guard(name)
    job(started)


def mirroring(job, root, how):
    """Die before each change to the mirror. The same command then runs again, on this machine and on an empty one."""
    folder, mirror, old, left = root / "run", root / "mirror", root / "old", root / "left"
    job = partial(job, folder, mirror=mirror, hooks=[KeepsStep()])
    starts = {"plain": {}, "step_back": {"start": mirror / "iter_3"}, "fresh": {"fresh": True}}
    command = partial(job, {"plain": 4, "step_back": 5, "fresh": 2}[how], rate=0.3, **starts[how])

    def copy(source, target):
        for name in ("run", "mirror"):
            shutil.rmtree(target / name, ignore_errors=True)
            if (source / name).exists():
                shutil.copytree(source / name, target / name, symlinks=True)

    if how != "plain":
        assert live(partial(job, 6, keep=-1, rate=0.5)) == (0, 0)
    copy(root, old)
    assert live(command)[0] == 0
    expected, seen = contents(folder), []
    for number in range(1, 10_000):
        copy(old, root)
        if (status := live(partial(watched, number, mirror, command))[0]) == 0:
            return seen
        assert status == -signal.SIGKILL, number
        copy(root, left)
        for keeps_folder in (True, False):
            copy(left, root)
            if not keeps_folder:
                shutil.rmtree(folder)
            status, started_at = live(partial(watched, 0, mirror, command))
            assert status == 0, (number, keeps_folder)
            assert_same(contents(mirror), expected)
            assert checkpoint_files(mirror).items() >= checkpoint_files(folder).items(), (number, keeps_folder)
            assert len(checkpoint_files(mirror)) == 3 * len(saved(mirror)), (number, keeps_folder)
            assert not list((mirror / ".staging").glob("*")), (number, keeps_folder)
            seen.append(started_at)
    raise AssertionError("the run never got through")


def quietly(job, started):
    with contextlib.suppress(SystemExit):
        job(started)


def rollback(job, root):
    """The same, in a run that goes back from iteration 4 to 1. Whichever side a kill leaves it on, the end is one."""
    assert live(lambda started: job(root / "unbroken", 4, started, keep=-1)) == (0, 0)
    stopped = partial(job, root / "old", 4, hooks=[Probe(3, "SIGTERM")], keep=-1)
    assert live(partial(quietly, stopped)) == (0, 0)
    seen, folder = [], root / "run"
    for number in range(1, 10_000):
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(root / "old", folder, symlinks=True)
        hooks = [GoBack(4, "iter_1"), Probe(2, "SIGUSR2")]  # This signal ends the process once it has landed.
        status, _ = live(partial(doomed, number, root / "note", partial(job, folder, 4, hooks=hooks, keep=-1)))
        if status == -signal.SIGUSR2:
            return seen
        assert status == -signal.SIGKILL
        status, started_at = live(lambda started: job(folder, 4, started, keep=-1))
        assert status == 0
        assert_same(contents(folder), contents(root / "unbroken"))
        seen.append([(root / "note").read_text(), started_at])
    raise AssertionError("the run never got through")


def healing(_, root, fault, stride):
    """The same, from two spikes to the run's end. A fault that `returns` is skipped, but not a passing one."""
    period = {"by_epoch": False, "interval": 2, "max_checkpoint_num": 1}
    options = {
        "train.max_iters": 7,
        "train.checkpoint.period": period,
        "train.logging.interval": 1,
        "dataset.val": None,
    }
    faults, skipped = ([spoil(5, 6)], [[3, 6]]) if fault == "returns" else ([flip(4, factor="nan")], [])
    folder, seen = root / "run", []

    def job(started):
        assert heal(folder, faults, options, back=2, patience=2) == skipped

    assert live(lambda _: calm(root / "calm", skipped, options))[0] == 0
    assert live(lambda _: heal(root / "old", [], options | {"train.max_iters": 3}, back=2, patience=2))[0] == 0
    for number in range(1, 10_000, stride):
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(root / "old", folder, symlinks=True)
        (root / "run.flipped4.0").unlink(missing_ok=True)
        if (status := live(partial(doomed, number, root / "note", job))[0]) == 0:
            return seen
        assert status == -signal.SIGKILL
        seen.append(kinds_of(folder))
        assert live(job)[0] == 0, number
        assert_same_end(folder, root / "calm")
        assert len(incidents(folder, "retry", "skip")) <= 1 + (fault == "returns"), number
    raise AssertionError("the run never got through")


def kill(job, root, kills):
    dice, starts, folder = random.Random(0), [], root / "run"
    for number in range(kills):
        committed, names = furthest(folder), set(saved(folder))
        child, pipe = fork(lambda started: job(folder, 10**9, started))
        with pipe:
            if dice.random() < 0.9:  # Else it dies while it starts.
                assert int(pipe.readline()) == committed
            # Some live until they have saved, so that the run gets on however slow the machine is.
            while number % 4 == 1 and names.issuperset(saved(folder)):
                assert os.waitpid(child, os.WNOHANG) == (0, 0)
                time.sleep(0.005)
            time.sleep(dice.uniform(0, 0.12))
            os.kill(child, signal.SIGKILL)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        assert furthest(folder) >= committed
        starts.append(committed)
    committed = furthest(folder)
    limit = committed + 4 - committed % 2
    assert live(lambda started: job(folder, limit, started)) == (0, committed)
    assert live(lambda started: job(root / "unbroken", limit, started)) == (0, 0)
    assert_same_folders(folder, root / "unbroken")
    return {"kills": len(starts), "different starts": len(set(starts)), "iterations": limit}


def warmed_up(way, job, root, *arguments, before_fsync):
    """Calls `way` after one run in this process, so that the lives inherit what is loaded on first use."""
    if before_fsync:
        OPERATIONS.append("fsync")
    logging.getLogger("engine").setLevel(logging.ERROR)
    job(root / "warm-up", 2, lambda at: None)
    speed.save_coverage(and_stop=True)  # Thousands of lives run the same lines.
    return way(job, root, *arguments)
