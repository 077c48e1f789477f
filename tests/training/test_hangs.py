"""Signals to a run whose step or worker never comes back."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from jobs import Points, environment, make, saved

from engine import CheckpointProcessor, Hook
from engine.training import sentry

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
        wait_until(Path("go").exists)
        return super().save_checkpoints(snapshot, prefix)


def job(kind):
    sentry.ECHO_SECONDS = ECHO
    if kind == "worker":
        trainer = make("run", arguments={"train_dataset": HungData()}, dataloader={"workers_per_gpu": 1})
    elif kind == "step":
        trainer = make("run", HungStep())
    else:
        trainer = make("run", max_epochs=1, checkpoint={"processor": SlowDisk})
    trainer.train()


def wait_until(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def log():
    return Path("run/train.log").read_text()


@pytest.fixture
def run(request):
    command = [sys.executable, "-c", f"import test_hangs; test_hangs.job({request.param!r})"]
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(Path("hanging").exists)
            process.terminate()
            wait_until(lambda: "Got SIGTERM." in log())
            yield process
        finally:
            process.kill()


@pytest.mark.long
@pytest.mark.parametrize("run", ["step", "worker"], indirect=True)
def test_the_first_sigterm_is_logged_and_a_late_second_ends_the_run(run):
    workers = psutil.Process(run.pid).children()
    run.terminate()
    time.sleep(ECHO + 0.1)
    assert run.poll() is None
    run.terminate()
    assert run.wait(60) == 143
    assert "ends without a save" in log()
    assert "loop.py" in run.stderr.read()  # It ends only when the workers are gone too.
    wait_until(lambda: all(map(has_ended, workers)))  # A killed process closes its files a moment before it ends.


@pytest.mark.parametrize("run", ["save"], indirect=True)
def test_a_second_sigterm_lets_a_save_end(run):
    time.sleep(ECHO + 0.1)
    run.terminate()
    wait_until(lambda: "A save is under way" in log())
    Path("go").touch()
    assert (run.wait(60), saved("run")) == (143, ["epoch_1"])
