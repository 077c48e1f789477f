"""Samples that raise, and workers that die."""

import multiprocessing
import os
import signal
import time
import traceback

import pytest
import torch
from faults import Flawed, assert_same_end, calm, incidents, is_first_time
from global_jobs import Count
from jobs import Points, Probe, SeekingStream, Stream, make
from torch.utils.data import BatchSampler, SubsetRandomSampler

from engine import ConfigError, EngineError, Hook


def flawed(limit=0, workers=0, **faults):
    loader = {"train.dataloader.max_bad_samples": limit, "train.dataloader.workers_per_gpu": workers}
    return {"dataset.train": {"type": "faults.Flawed", **faults}, **loader}


def told(error):
    return "".join(traceback.format_exception(error))


class TornError(Exception):
    def __init__(self, path, reason):
        super().__init__(f"{path}: {reason}")
        self.path = path


class Raising(Points):
    def __init__(self, error):
        super().__init__()
        self.error = error

    def __getitem__(self, index):
        if index == 17:
            raise self.error()
        return super().__getitem__(index)


class Together(Raising):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


ERRORS = [
    lambda: FileNotFoundError(2, "No such file", "a.jpg"),
    lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid"),
    lambda: TornError("a.jpg", "torn"),
]


@pytest.mark.long_but_first
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("kind", "error"), [*((Raising, error) for error in ERRORS), (Together, ERRORS[0])])
def test_a_samples_error_keeps_its_type_and_traceback_and_names_the_index(caplog, workers, kind, error):
    with pytest.raises(type(error())) as caught:
        make("run", options=flawed(0, workers), arguments={"train_dataset": kind(error)}).train()
    assert str(caught.value) == str(error())
    assert vars(error()).items() <= vars(caught.value).items()
    assert "raise self.error()" in told(caught.value)
    assert "raised by the sample 17. To replace such samples" in told(caught.value) + caplog.text


def test_so_does_one_of_validation_of_a_collator_and_of_a_stream(caplog):
    def shown(**arguments):
        with pytest.raises((OSError, ZeroDivisionError)) as caught:
            make("run", options={"train.dataloader.shuffle": False}, arguments=arguments).train(fresh=True)
        return told(caught.value) + caplog.text

    assert "raised by the sample 3.\n" in shown(eval_dataset=Flawed(bad=[3]))
    assert "raised by the batch of the samples 0, 1, 2, 3." in shown(data_collator=lambda samples: 1 / 0)
    (stream := SeekingStream()).points = Flawed(bad=[6])
    assert "raised by item 6 of the stream" in shown(train_dataset=stream)


def test_replacements_are_the_same_for_any_workers_and_across_a_resume():
    calm("alone", [], flawed(2, bad=[3, 17]))
    make("run", Probe(13, "stop"), options=flawed(2, 2, bad=[3, 17])).train()
    calm("run", [], flawed(2, 1, bad=[3, 17]))
    assert_same_end("run", "alone")
    found = [(each["kind"], each["sample"], each["cause"]) for each in incidents("run")]
    assert sorted(found) == [("bad_sample", index, "OSError: broken data stream") for index in (3, 17)]


def test_each_other_sample_is_still_trained_once():
    make("run", count := Count(), options=flawed(1, bad=[3], augment=False), max_epochs=1).train()
    values = Points().x[:, 0].tolist()
    assert (len(count.samples), set(count.samples)) == (40, {*values[:3], *values[4:]})


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sample_that_fails_once_is_read_again_and_changes_nothing(workers):
    calm("run", [], flawed(1, workers, flaky=[3, 17]))
    calm("calm", [])
    assert_same_end("run", "calm")
    assert incidents("run") == []


@pytest.mark.parametrize("workers", [0, 2])
def test_one_more_than_allowed_raises_also_after_a_resume(caplog, workers):
    options = flawed(1, workers, bad=[3, 17]) | {"train.dataloader.shuffle": False}
    make("run", Probe(2, "stop"), options=options).train()
    with pytest.raises(OSError, match="broken data stream") as caught:
        calm("run", [], options)
    assert "sample 17. train.dataloader.max_bad_samples allows 1" in told(caught.value) + caplog.text


def test_a_dataset_that_fails_as_a_whole_is_soon_given_up():
    with pytest.raises(OSError, match="broken data stream"):
        make("run", options=flawed(5), arguments={"train_dataset": (data := Flawed(bad=range(40)))}).train()
    assert len(data.reads) <= 12


@pytest.mark.long
@pytest.mark.parametrize("by_batches", [False, True])
def test_no_sample_comes_in_that_the_sampler_leaves_out(by_batches):
    sampler, data = SubsetRandomSampler(range(0, 40, 5)), Flawed(bad=[5, 20])
    arguments = {
        "train_dataset": data,
        "samplers": {"train": BatchSampler(sampler, 4, False) if by_batches else sampler},
    }
    make("run", options=flawed(2), arguments=arguments).train()
    assert set(data.reads) == set(range(0, 40, 5))


def test_a_mixture_replaces_from_the_same_source():
    sources = {"a": {"type": "faults.Flawed", "bad": [3], "augment": False}, "b": {"type": "jobs.Points", "seed": 5}}
    mixture = {"type": "Mixture", "sources": {name: {"weight": 1, "dataset": each} for name, each in sources.items()}}
    make("run", count := Count(), options=flawed(1) | {"dataset.train": mixture}).train()
    assert sum(each in Points().x[:, 0].tolist() for each in count.samples) == 120
    assert incidents("run")[0]["sample"] == "a[3]"


def test_a_stream_is_refused():
    with pytest.raises(ConfigError, match="max_bad_samples: a stream that has raised"):
        make("run", options=flawed(1), arguments={"train_dataset": Stream()}).train()


@pytest.mark.long
def test_ranks_count_together_and_end_as_one_process_does(ranks):
    options = {"train.dataloader.global_batch_size": 12, "train.dataloader.shuffle": False}
    for count in (1, 3):
        ranks(count, calm, f"on_{count}", [], flawed(2, bad=[5, 9]) | options)
    assert_same_end("on_3", "on_1")
    assert [each["sample"] for each in incidents("on_3")] == [5, 9]
    errors = ranks.errors(3, calm, "over", [], flawed(1, bad=[5, 9]) | options)
    assert [error.partition(":")[0] for error in errors] == ["EngineError", "EngineError", "OSError"]
    assert "could not read the sample 9" in errors[0]


class KillWorker(Hook):
    """In the middle of a step, which is where torch would raise."""

    def after_init(self, trainer):
        self.strangers = set(multiprocessing.active_children())  # Other tests' workers, until they are collected.

    def before_optimizer_step(self, trainer):
        if trainer.iter in (2, 14):
            os.kill((set(multiprocessing.active_children()) - self.strangers).pop().pid, signal.SIGKILL)
            time.sleep(0.2)


@pytest.mark.long_but_first
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"train.dataloader.persistent_workers": True},
        {"train.dataloader.global_batch_size": 8, "dataset.train.size": 80},
        {"dataset.train": {"type": "jobs.Stream", "size": 80}, "train.max_iters": 18},
        {"dataset.train": {"type": "jobs.SeekingStream", "size": 120}, "train.max_iters": 18},
    ],
)
def test_a_worker_that_is_killed_is_started_again_and_the_bits_stay(options):
    options = {"train.dataloader.workers_per_gpu": 2, **options}
    make("run", KillWorker(), options=options).train()
    calm("calm", [], options)
    assert_same_end("run", "calm")
    assert ["killed by SIGKILL" in each["cause"] for each in incidents("run", "dead_worker")] == [True, True]


class Exiting(Points):
    def __getitem__(self, index):
        if index == 5 and is_first_time("exited"):
            os._exit(3)
        return super().__getitem__(index)


def test_so_is_one_of_validation_that_exits():
    options = {"evaluation.dataloader.workers_per_gpu": 1}
    for name in ("run", "calm"):
        make(name, options=options, arguments={"eval_dataset": Exiting()}).train()
    assert_same_end("run", "calm")
    assert [each["cause"] for each in incidents("run")] == ["A worker has exited with status 3."]


@pytest.mark.long
@pytest.mark.skipif(multiprocessing.get_all_start_methods()[0] != "fork", reason="workers are not forked here")
def test_so_is_one_that_hangs_as_it_is_forked(monkeypatch):
    fork = os.fork

    def fork_and_hang_once():
        pid = fork()
        if pid == 0 and is_first_time("hung"):
            time.sleep(600)
        return pid

    options = {"train.dataloader.workers_per_gpu": 2}
    calm("calm", [], options)
    monkeypatch.setattr(os, "fork", fork_and_hang_once)
    monkeypatch.setattr("engine.data.workers._START_SECONDS", 3)
    make("run", options=options).train()
    assert_same_end("run", "calm")
    assert [each["cause"] for each in incidents("run")] == ["A worker hangs since it was forked."]


def test_but_a_few_times_at_most():
    options = flawed(0, 1, deadly=[17], lives=99) | {"train.dataloader.shuffle": False}
    with pytest.raises(EngineError, match=r"have died 4 times, now while the run waited for the samples"):
        make("run", options=options).train()
    assert len(incidents("run", "dead_worker")) == 3
    assert torch.load("run/latest.pth")
