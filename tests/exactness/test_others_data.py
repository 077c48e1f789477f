"""Datasets and streams that keep state, start processes, or are changed by hooks."""

import multiprocessing
import random
import subprocess
import time

import pytest
import torch
from jobs import Points, Probe, assert_same, contents, make
from torch.utils.data import DataLoader, IterableDataset

from engine import Hook
from engine.data.indexed import IndexedFeed
from engine.distributed.world import Share

datasets = pytest.importorskip("datasets")


def interrupted(folder, at, data, *hooks, **train):
    """A run that is stopped after `at` iterations and resumed, each time with a new `data()`. Returns the last."""
    with pytest.raises(SystemExit):
        make(folder, Probe(at, "SIGTERM"), *hooks, arguments={"train_dataset": data()}, **train).train()
    make(folder, *hooks, arguments={"train_dataset": (last := data())}, **train).train(resume=True)
    return last


class Reshuffling(Points):
    def __init__(self, draws=True):
        super().__init__()
        self.order, self.told, self.draws = list(range(40)), [], draws

    def set_epoch(self, epoch):
        self.told += [None]
        (random if self.draws else random.Random(epoch)).shuffle(self.order)

    def __getitem__(self, index):
        return super().__getitem__(self.order[index])


class AtEpochStart(Hook):
    def before_train_epoch(self, trainer):
        """With this stage, a resume restores the data twice."""


@pytest.mark.long_but_first
@pytest.mark.parametrize("loader", [{}, {"workers_per_gpu": 1}, {"workers_per_gpu": 2, "persistent_workers": True}])
@pytest.mark.parametrize("draws", [False, True])
def test_set_epoch_is_called_once_an_epoch(tmp_path, caplog, draws, loader):
    make(tmp_path / "a", arguments={"train_dataset": (data := Reshuffling(draws))}).train()
    loader = {"batch_size_per_gpu": 4, **loader}
    resumed = interrupted(tmp_path / "b", 3, lambda: Reshuffling(draws), AtEpochStart(), dataloader=loader)
    assert len(data.told) == len(resumed.told) == 3
    assert_same(contents(tmp_path / "b"), contents(tmp_path / "a"))
    assert "not exact" not in caplog.text


def assert_exact(tmp_path, at, data, *hooks):
    make(tmp_path / "a", *hooks, arguments={"train_dataset": data()}).train()
    interrupted(tmp_path / "b", at, data, *hooks)
    assert_same(contents(tmp_path / "b"), contents(tmp_path / "a"))


def test_an_order_that_depends_on_earlier_epochs_resumes_exactly(tmp_path):
    assert_exact(tmp_path, 13, Reshuffling)


class Mixing(IterableDataset):
    def __init__(self, size):
        self.weights, self.order, self.seen = [1] + [0] * (size - 1), list(range(40)), {}

    def __iter__(self):
        self.seen[len(self.seen)] = (self.weights.index(1), self.order == list(range(40)))
        random.shuffle(self.order)
        return (Points()[index] for index in self.order)


@pytest.mark.parametrize("size", [2, 1000])
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("stage", ["after_train_iter", "after_val"])
def test_a_list_that_a_hook_sets_on_a_stream_holds(tmp_path, stage, in_place, size):
    stream, hook = Mixing(size), Hook()

    def change(trainer):
        weights = stream.weights if in_place else list(stream.weights)
        weights[:2] = [0 if size == 2 else 0.5, 1]
        stream.weights = weights

    setattr(hook, stage, change)
    make(tmp_path, hook, arguments={"train_dataset": stream}).train()
    assert list(stream.seen.values()) == [(0, True), (1, False), (1, False)]


def test_a_stream_that_a_hook_changed_inside_the_replayed_epoch_resumes_exactly(tmp_path):
    streams = []

    class Change(Hook):
        def after_train_iter(self, trainer):
            streams[-1].weights = [0, 1]

    assert_exact(tmp_path, 3, lambda: streams.append(Mixing(2)) or streams[-1], Change())
    assert streams[-1].weights == [0, 1]


def test_batches_of_many_ranks_do_not_share_a_seed(tmp_path):
    class Seeds:
        def __len__(self):
            return 4096 * 2049

        def __getitem__(self, index):
            return torch.rand(())

    trainer = make(
        tmp_path, arguments={"train_dataset": Seeds()}, dataloader={"batch_size_per_gpu": 8, "shuffle": False}
    )
    feed = trainer._engine_core.state.feeds.train
    assert isinstance(feed, IndexedFeed)
    feed.world.share = Share(0, 512)
    drawn = [tuple(batch.tolist()) for batch, _ in feed.train(0, None, None)]
    assert len(set(drawn)) == len(drawn) == 2049


class Wrapping(IterableDataset):
    """Passes on the state of a stream from `datasets`."""

    def __init__(self, shuffles):
        stream = datasets.Dataset.from_dict({"index": list(range(40))}).to_iterable_dataset(num_shards=2)
        self.parts, self.points = {"text": stream.shuffle(seed=0, buffer_size=8) if shuffles else stream}, Points()

    def __iter__(self):
        return (self.points[row["index"]] for row in self.parts["text"])

    def state_dict(self):
        return self.parts["text"].state_dict()

    def load_state_dict(self, state):
        self.parts["text"].load_state_dict(state)


@pytest.mark.parametrize(("shuffles", "version"), [(True, "5.2.0"), (False, "5.0.0"), (False, "5.0.1")])
def test_a_wrapped_hugging_face_stream_is_replayed_if_its_state_loses_samples(
    tmp_path, monkeypatch, caplog, shuffles, version
):
    monkeypatch.setattr(datasets, "__version__", version)
    make(tmp_path / "a", arguments={"train_dataset": Wrapping(shuffles)}).train()
    interrupted(tmp_path / "b", 13, lambda: Wrapping(shuffles))
    assert_same(contents(tmp_path / "b"), contents(tmp_path / "a"))
    assert ("Replayed 12 items" in caplog.text) == (version != "5.0.1")


def test_seeking_in_such_a_stream_is_named_as_not_exact(tmp_path, caplog):
    interrupted(tmp_path, 13, lambda: Wrapping(True), dataloader={"batch_size_per_gpu": 4, "resume": "seek"})
    assert "not exact: `resume: seek` is set, but the state of a shuffled" in caplog.text


def end_a_child(how):
    if how == "program":
        (child := subprocess.Popen(["sleep", "60"])).terminate()
        try:
            return child.wait(20)
        finally:
            child.kill()
    multiprocessing.current_process().daemon = False
    (child := multiprocessing.get_context(how).Process(target=time.sleep, args=[60])).start()
    time.sleep(0.1)
    child.terminate()
    child.join(20)
    child.kill()
    return child.exitcode


class Decoding(Points):
    def __init__(self, how):
        super().__init__(2)
        self.how = how

    def __getitem__(self, index):
        assert end_a_child(self.how) == -15
        return super().__getitem__(index)


class OwnLoader:
    def __init__(self, how):
        self.loader = DataLoader(Decoding(how), batch_size=2, num_workers=1)

    def __iter__(self):
        return iter(self.loader)


@pytest.mark.parametrize("how", ["program", "fork", "spawn"])
@pytest.mark.parametrize("kind", [Decoding, OwnLoader])
def test_a_process_that_a_worker_starts_can_be_terminated(tmp_path, kind, how):
    loader = {"batch_size_per_gpu": 2, "workers_per_gpu": 1}
    trainer = make(tmp_path, arguments={"train_dataset": kind(how)}, dataloader=loader, max_epochs=1)
    assert trainer.train().stop_reason == "max_epochs"


class ReshufflingRows(Points):
    def __init__(self, kind):
        super().__init__()
        numbers = list(range(40))
        self.rows = {
            "dicts": [{"number": number} for number in numbers],
            "tensors": [torch.tensor([number]) for number in numbers],
            "table": datasets.Dataset.from_dict({"number": numbers}),
        }[kind]

    def set_epoch(self, epoch):
        if isinstance(self.rows, list):
            random.shuffle(self.rows)
        else:
            self.rows = self.rows.shuffle(seed=epoch)

    def __getitem__(self, index):
        row = self.rows[index]
        return super().__getitem__(row["number"] if isinstance(row, dict) else int(row))


@pytest.mark.parametrize("at", [3, 13])
@pytest.mark.parametrize("kind", ["dicts", "tensors", "table"])
def test_reshuffled_rows_of_any_kind_resume_exactly(tmp_path, kind, at):
    assert_exact(tmp_path, at, lambda: ReshufflingRows(kind))
