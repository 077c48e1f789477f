"""Signals to a run whose step or worker never comes back."""

import contextlib
import signal
import time
from pathlib import Path

import psutil
import pytest
from jobs import Points, make, saved
from processes import forked_python, wait_for

from engine import CheckpointProcessor, Hook
from engine.process import monitor

ECHO = 1.5


def hang():
    Path("hanging").touch()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # As in a kernel, Python's handler does not run.
    time.sleep(600)


class HungData(Points):
    def __getitem__(self, index):
        hang()


class HungStep(Hook):
    def after_train_iter(self, trainer):
        hang()


class SlowDisk(CheckpointProcessor):
    def save_checkpoints(self, snapshot, prefix):
        Path("hanging").touch()
        wait_for(Path("go").exists)
        return super().save_checkpoints(snapshot, prefix)


def job(kind):
    monitor.ECHO_SECONDS = ECHO
    if kind == "worker":
        trainer = make("run", arguments={"train_dataset": HungData()}, dataloader={"workers_per_gpu": 1})
    elif kind == "step":
        trainer = make("run", HungStep())
    else:
        trainer = make("run", max_epochs=1, checkpoint={"processor": SlowDisk})
    trainer.train()


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def log():
    return Path("run/train.log").read_text()


@contextlib.contextmanager
def after_one_sigterm(kind):
    """A process whose job hangs in its `kind`, and has logged a first SIGTERM."""
    with forked_python("-c", f"import test_hangs; test_hangs.job({kind!r})") as run:
        wait_for(Path("hanging").exists)
        run.terminate()
        wait_for(lambda: "Got SIGTERM." in log())
        yield run


@pytest.mark.long
@pytest.mark.parametrize("kind", ["step", "worker"])
def test_the_first_sigterm_is_logged_and_a_late_second_ends_the_run(kind):
    with after_one_sigterm(kind) as run:
        workers = psutil.Process(run.pid).children()
        run.terminate()
        time.sleep(ECHO + 0.1)
        assert run.poll() is None
        run.terminate()
        assert run.wait(60) == 143
        assert "ends without a save" in log()
        assert "loop.py" in run.stderr
        wait_for(lambda: all(map(has_ended, workers)))


@pytest.mark.long
def test_a_second_sigterm_lets_a_save_end():
    with after_one_sigterm("save") as run:
        time.sleep(ECHO + 0.1)
        run.terminate()
        wait_for(lambda: "A save is under way" in log())
        Path("go").touch()
        assert (run.wait(60), saved("run")) == (143, ["epoch_1"])
