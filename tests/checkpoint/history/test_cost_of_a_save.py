"""A save does the same work however much the run has gathered, and still keeps what it should."""

import itertools
import random
import sys
import threading
from pathlib import Path

import pytest
from jobs import Probe, numbered_draws, saved
from mirrors import At, KeepsStep, checkpoint_files, mirrored

import engine
from engine import Hook
from engine.checkpoint.history import catalog, retention
from engine.storage.location import Location

TINY = {"dataset.train.size": 4000, "dataset.val": None, "model.norm": False, "train.optimizer": "SGD"}
BOOKKEEPING = tuple(str(Path(engine.__file__).parent / folder) for folder in ("checkpoint/history", "storage"))


def run(*hooks, iterations, **mirror):
    settings = {"max_epochs": None, "max_iters": iterations, "checkpoint": {"period": False, "async_save": False}}
    mirrored("copy", *hooks, KeepsStep(), options=TINY, mirror=mirror, **settings).train()


class Asks(Hook):
    """After each iteration, it asks for what `options(iteration)` says."""

    def __init__(self, options):
        self.options = options

    def after_train_iter(self, trainer):
        for options in self.options(trainer.iter):
            trainer.request_checkpoint(**options, all_ranks=True)


@pytest.mark.long
@pytest.mark.parametrize(
    "options",
    [
        lambda at: [{"series": "all", "keep": -1}],
        lambda at: [{"series": "some", "keep": 2, "permanent": at % 2 == 0}],
        lambda at: [{"series": "scored", "keep": -1, "score": at % 7, "rule": "min", "metric_key": "loss"}],
        lambda at: [{"name": f"step{at}"}, {"name": "last"}],
    ],
    ids=["all", "permanent", "scored", "named"],
)
def test_a_save_makes_as_many_calls_with_four_times_the_checkpoints(options):
    calls, counts = itertools.count(), []

    def count(frame, event, argument):
        if event == "call" and frame.f_code.co_filename.startswith(BOOKKEEPING) and frame.f_code.co_name != "_has_work":
            next(calls)

    marks = At(dict.fromkeys([20, 40, 110, 145], lambda: counts.append(next(calls))))
    threading.setprofile(count)
    sys.setprofile(count)
    try:
        run(Asks(options), marks, iterations=146)
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    assert (counts[3] - counts[2]) / 35 < 1.15 * (counts[1] - counts[0]) / 20
    assert checkpoint_files("copy") == checkpoint_files("run")


def test_each_byte_of_the_logs_goes_to_a_folder_once(monkeypatch):
    written, write = [], Location.write

    def note(location, content, **options):
        written.append(location.name)
        write(location, content, **options)

    monkeypatch.setattr(Location, "write", note)
    run(Asks(lambda at: [{"series": "all"}]), iterations=40)
    assert (written.count("train.log"), written.count("metrics.jsonl")) == (1, 1)
    assert Path("copy/metrics.jsonl").read_bytes() == Path("run/metrics.jsonl").read_bytes()
    assert Path("run/train.log").read_bytes().startswith(Path("copy/train.log").read_bytes())


@pytest.mark.long
@pytest.mark.parametrize("seed", numbered_draws(3, quick=1))
def test_between_reviews_the_folder_and_the_mirror_have_what_retention_keeps_of_all(seed):
    draw = random.Random(seed)

    def options(at):
        keep = draw.choice([-1, 2, 2, 3])
        choices = [
            {"series": "recent", "keep": keep, "permanent": draw.random() < 0.3},
            {"series": "best", "keep": 2, "score": draw.random() + at / 50, "metric_key": "accuracy"},
            {"series": "recovery"},
            {"name": draw.choice("abc")},
        ]
        return [{"series": "all"}] if at < 60 else draw.sample(choices, draw.randint(1, 2))

    class Compares(Probe):
        def before_train_iter(self, trainer):
            if trainer.iter > 60:
                assert retention.prunable(catalog.scan([Location("run")]).stored) == []
                assert saved("copy") == saved("run")

    run(Asks(options), Compares(), iterations=140)
    assert checkpoint_files("copy") == checkpoint_files("run")


def test_a_file_that_a_large_mirror_has_lost_is_back_before_the_run_ends():
    lost, seen = Path("copy/iter_3.pth"), []
    run(
        Asks(lambda at: [{"series": "all"}]),
        At({60: lost.unlink, 75: lambda: seen.append(lost.exists())}),
        iterations=76,
    )
    assert seen == [True]
