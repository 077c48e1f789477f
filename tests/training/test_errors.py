"""What an error costs: nothing between two windows, and else no more than the error says."""

import random
import signal
import sys

import numpy as np
import pytest
from jobs import (
    Crash,
    Points,
    Probe,
    Stream,
    assert_same,
    config,
    contents,
    make,
    manifest,
    saved,
    signal_now,
    write_config,
)
from processes import engine

from engine import ConfigError, Hook

PLATEAU = {"type": "ReduceLROnPlateau", "patience": 0, "threshold": 0.5}
JOB = {"resume": True, "lr_scheduler": PLATEAU, "logging": {"interval": 3}}
JOB["hooks"] = ["EMAHook", {"type": "EarlyStopHook", "patience": 3, "min_delta": 9}]


def said_by(error, caplog):
    return "\n".join(error.__notes__) if sys.version_info >= (3, 11) else caplog.text


def test_a_misspelt_metric_costs_no_work(tmp_path):
    make(tmp_path / "a", checkpoint={"best": {"metric_key": "accuracy"}}, **JOB).train()
    with pytest.raises(ConfigError, match="val_accuracy"):
        make(tmp_path / "b", checkpoint={"best": {"metric_key": "val_accuracy"}}, **JOB).train()
    make(tmp_path / "b", probe := Probe(), checkpoint={"best": {"metric_key": "accuracy"}}, **JOB).train()
    assert probe.started_at == 10
    assert_same(contents(tmp_path / "b"), contents(tmp_path / "a"))


class Failing(Hook):
    PRIORITY = 100

    def __init__(self, stage):
        setattr(self, stage, self.fail)

    def fail(self, trainer):
        if trainer.iter == 20:
            raise Crash


@pytest.mark.long_but_first
@pytest.mark.parametrize("stage", ["before_val", "after_val_iter", "after_val", "after_train_epoch"])
def test_an_error_in_an_evaluation_or_at_an_epochs_end_is_undone_and_saved(tmp_path, caplog, stage):
    job = {**JOB, "max_epochs": 5, "checkpoint": {"best": {}}}
    expected = make(tmp_path / "a", **job).train()
    with pytest.raises(Crash) as caught:
        make(tmp_path / "b", Failing(stage), **job).train()
    assert "recovery_20, with 20 of the 20 iterations done" in said_by(caught.value, caplog)
    assert make(tmp_path / "b", probe := Probe(), **job).train().stop_reason == expected.stop_reason
    assert probe.started_at == 20
    assert_same(contents(tmp_path / "b"), contents(tmp_path / "a"))


class Flaky(Points):
    def __init__(self, reads):
        super().__init__(augment=True)
        self.limit = reads

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        if len(self.reads) == self.limit:
            raise Crash
        return sample


def flaky(kind, reads):
    if kind == "map":
        return Flaky(reads)
    (stream := Stream()).points = Flaky(reads)
    return stream


class Drawing(Hook):
    def before_train_iter(self, trainer):
        trainer.model.head.bias.data[0] += 0.01 * (random.random() + np.random.rand())


@pytest.mark.long
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("kind", "done"), [("map", 6), ("stream", 5)])
def test_an_error_in_fetching_a_batch_is_saved_and_the_resume_is_exact(tmp_path, kind, done, workers):
    def run(folder, reads, *hooks):
        loader = {"batch_size_per_gpu": 4, "workers_per_gpu": workers}
        arguments = {"train_dataset": flaky(kind, reads)}
        make(tmp_path / folder, Drawing(), *hooks, arguments=arguments, dataloader=loader, **JOB).train()

    run("a", None)
    with pytest.raises(Crash):
        run("b", 26)
    assert manifest(tmp_path / "b" / f"recovery_{done}")["format"] == 2
    run("b", None, probe := Probe())
    assert probe.started_at == done
    assert_same(contents(tmp_path / "b"), contents(tmp_path / "a"))


def test_an_error_inside_a_window_names_the_last_checkpoint(tmp_path, caplog):
    options = {"train.optimizer.options.cumulative_iters": 2}
    with pytest.raises(Crash) as caught:
        make(tmp_path, arguments={"train_dataset": Flaky(55)}, options=options).train()
    assert saved(tmp_path) == ["epoch_1"]
    assert f"The last checkpoint is {tmp_path}/epoch_1, with 10 of the 13 iterations done." in said_by(
        caught.value, caplog
    )


def test_the_command_line_names_it_too(tmp_path):
    content = config(tmp_path / "run", checkpoint={"best": {"metric_key": "val_accuracy"}})
    done = engine("train", write_config(tmp_path / "job.json", content))
    assert "recovery_10, with 10 of the 10 iterations done." in done.stderr
    assert "Traceback" not in done.stderr


class Swapping(Hook):
    """Evaluates with other weights, as hand-written averages do."""

    def __init__(self, trouble=lambda: None):
        self.trouble = trouble

    def before_val(self, trainer):
        trainer.model.head.bias.data.neg_()

    after_val = before_val

    def after_val_iter(self, trainer):
        if trainer.iter == 20:
            self.trouble()


def crash():
    raise Crash


@pytest.mark.parametrize("trouble", [crash, lambda: signal_now(signal.SIGTERM)])
def test_weights_that_a_hook_has_swapped_in_are_never_saved(tmp_path, trouble):
    make(tmp_path / "a", Swapping(), **JOB).train()
    with pytest.raises((Crash, SystemExit)):
        make(tmp_path / "b", Swapping(trouble), **JOB).train()
    make(tmp_path / "b", Swapping(), probe := Probe(), **JOB).train()
    assert probe.started_at == (10 if trouble is crash else 20)
    assert_same(contents(tmp_path / "b"), contents(tmp_path / "a"))
