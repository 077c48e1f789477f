import contextlib
import os
import signal
import time
from pathlib import Path

import pytest
from jobs import Probe, assert_same, config, contents, make, rows, saved, signal_now, write_config
from processes import forked_python, wait_for

from engine import EngineError, Hook


@pytest.mark.parametrize(
    ("name", "raised", "status"),
    [("SIGTERM", SystemExit, (143,)), ("SIGUSR1", SystemExit, (138,)), ("SIGINT", KeyboardInterrupt, ())],
)
def test_a_signal_saves_when_the_window_closes_and_raises(tmp_path, name, raised, status):
    with pytest.raises(raised) as caught:
        make(tmp_path, Probe(5, name), options={"train.optimizer.options.cumulative_iters": 4}).train()
    assert (caught.value.args, saved(tmp_path)) == (status, ["recovery_8"])


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        make(tmp_path, Probe(5, "SIGINT"), Probe(5, "SIGINT")).train()
    assert saved(tmp_path) == []


def test_an_evaluation_under_way_is_abandoned_and_done_again(tmp_path):
    class Interrupt(Hook):
        batches = 0
        _should_save = False

        def after_val_iter(self, trainer):
            self.batches += 1
            signal_now(signal.SIGTERM)

    make(tmp_path / "a").train()
    with pytest.raises(SystemExit):
        make(tmp_path / "b", interrupt := Interrupt()).train()
    assert (interrupt.batches, saved(tmp_path / "b"), len(rows(tmp_path / "b"))) == (1, ["recovery_10"], 1)
    make(tmp_path / "b", probe := Probe()).train(resume=True)
    assert probe.started_at == 10
    assert_same(contents(tmp_path / "b"), contents(tmp_path / "a"))


class Clock(Hook):
    """Each iteration takes a minute."""

    _should_save = False

    def __init__(self, monkeypatch):
        self.minutes, self.saves = 0, []
        real = time.monotonic
        monkeypatch.setattr(time, "monotonic", lambda: real() + 60 * self.minutes)

    def before_train_iter(self, trainer):
        self.minutes += 1

    def after_save(self, trainer, path):
        self.saves.append(os.path.basename(path).removesuffix(".pth"))


def test_max_minutes_saves_and_exits_with_75_until_the_run_is_finished(tmp_path, monkeypatch):
    make(tmp_path / "a").train()
    for goes_on_at in (0, 12):
        with pytest.raises(SystemExit, match="75"):
            make(tmp_path / "b", Clock(monkeypatch), probe := Probe(), max_minutes=11.9, resume=True).train()
        assert probe.started_at == goes_on_at
    assert make(tmp_path / "b", Clock(monkeypatch), max_minutes=11.9, resume=True).train().stop_reason == "max_epochs"
    assert_same(contents(tmp_path / "b"), contents(tmp_path / "a"))


def test_minutes_saves_into_one_rolling_slot(tmp_path, monkeypatch):
    make(tmp_path, clock := Clock(monkeypatch), max_iters=16, checkpoint={"period": {"minutes": 3.9}}).train()
    assert clock.saves == ["recovery_4", "recovery_8", "epoch_1", "recovery_14", "iter_16"]
    assert saved(tmp_path) == ["epoch_1", "iter_16"]


def test_auto_saves_as_often_as_its_share_of_the_time_allows(tmp_path, monkeypatch):
    from engine.checkpoint.checkpointer import Checkpointer

    monkeypatch.setattr(Checkpointer, "cost", property(lambda _: 1.7 if any(tmp_path.glob("recovery*")) else 0))
    checkpoint = {"period": {"interval": "auto"}, "async_save": False}
    make(tmp_path, clock := Clock(monkeypatch), max_epochs=1, checkpoint=checkpoint).train()
    assert clock.saves == ["recovery_1", "recovery_4", "recovery_7", "epoch_1"]


class Waiter(Hook):
    """Holds iteration 4 until the test has acted."""

    def after_train_iter(self, trainer):
        if trainer.iter == 3:
            Path("waiting").touch()
            wait_for(Path("go").exists)


@contextlib.contextmanager
def waiting_run(folder):
    job = config(
        folder, resume=True, hooks=["test_signals.Waiter"], dataloader={"batch_size_per_gpu": 4, "workers_per_gpu": 2}
    )
    job["train"]["optimizer"]["options"] = {"cumulative_iters": 9}
    with forked_python("-m", "engine", "train", write_config("job.json", job)) as process:
        wait_for(Path("waiting").exists)
        yield process


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_the_whole_process_group_loses_no_iteration(tmp_path, number):
    with waiting_run(tmp_path / "b") as process:
        os.killpg(process.pid, number)
        Path("go").touch()
        assert (process.wait(), "Traceback" in process.stderr) == (128 + number, False)
    options = {"train.optimizer.options.cumulative_iters": 9}
    make(tmp_path / "a", options=options).train()
    make(tmp_path / "b", probe := Probe(), options=options).train(resume=True)
    assert probe.iterations == list(range(9, 30))
    assert_same(contents(tmp_path / "b"), contents(tmp_path / "a"))


def test_a_live_run_holds_the_folder_and_a_dead_one_with_live_workers_does_not(tmp_path):
    with waiting_run(tmp_path) as process:
        with pytest.raises(EngineError, match=r"in use: another run holds .*\.lock"):
            make(tmp_path).train(resume=True)
        os.killpg(process.pid, signal.SIGSTOP)  # So that the workers can't notice, and end.
        process.kill()
        process.wait()
        assert make(tmp_path).train(resume=True).stop_reason == "max_epochs"
