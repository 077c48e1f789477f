"""The engine neither repeats nor drops what a sampler or a stream gives."""

import random
from collections import Counter

import pytest
import torch
from numbered import Numbers, Shuffled, Split, Unaware, trained
from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler, Subset

from engine import CheckpointError, ConfigError, Hook
from engine.builder import build_dataset

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Seeking(Unaware):
    start = position = 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        while self.position < self.size:
            self.position += 1
            yield self.position - 1

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = state["position"]


CAPPED = {
    "a stream": lambda size: (Unaware(size), {}),
    "one that seeks": lambda size: (Seeking(size), {}),
    "one in workers": lambda size: (Unaware(size), {"workers_per_gpu": 2}),
    "no shuffling": lambda size: (Numbers(size), {"shuffle": False}),
    "a sampler": lambda size: (Numbers(size), {"sampler": SequentialSampler}),
}


@pytest.mark.long_but_first
@pytest.mark.parametrize("kind", CAPPED)
@pytest.mark.parametrize(
    ("size", "expected"), [(100, range(20)), (7, [*range(7), *range(7), *range(6)]), (3, [0, 1, 2] * 4)]
)
@pytest.mark.parametrize("stops", [[], [5, 7, 11]])
def test_a_capped_epoch_reads_on(kind, size, expected, stops):
    seen = []
    for at in [*stops, None]:
        data, loader = CAPPED[kind](size)
        seen += trained("run", data, at, max_epochs=4, train_iters_per_epoch=5, dataloader=loader)
    assert seen == list(expected)


def test_capped_epochs_use_up_a_shuffle_before_they_begin_another():
    seen = trained("run", Numbers(20), max_epochs=8, train_iters_per_epoch=5)
    assert sorted(seen[:20]) == sorted(seen[20:]) == list(range(20))
    assert seen[:20] != seen[20:]


def test_a_stream_that_is_its_own_iterator_is_begun_once_in_an_epoch():
    class Own(Unaware):
        def __iter__(self):
            self.numbers = super().__iter__()
            return self

        def __next__(self):
            return next(self.numbers)

    job = {"max_epochs": 2, "max_iters": 20}
    assert trained("run", Own(5), 7, **job) + trained("run", Own(5), **job) == [0, 1, 2, 3, 4] * 2


def test_an_iterator_reads_on_in_a_resume():
    def numbers():
        return (torch.tensor([number]) for number in range(100))

    job = {"max_epochs": 4, "train_iters_per_epoch": 5}
    assert trained("run", numbers(), 12, **job) + trained("run", numbers(), **job) == list(range(20))


@pytest.mark.parametrize("kind", [Unaware, Shuffled, Seeking])
def test_a_stream_that_knows_nothing_of_its_workers_gives_what_it_gives_without(kind):
    expected = trained("alone", kind(11), max_epochs=2, dataloader={"batch_size_per_gpu": 2})
    job = {"max_epochs": 2, "dataloader": {"batch_size_per_gpu": 2, "workers_per_gpu": 2}}
    assert trained("run", kind(11), 3, **job) + trained("run", kind(11), **job) == expected
    assert Counter(expected) == dict.fromkeys(range(11), 2)


def joined(shares):
    return [number for share in shares for number in share]


def on_each_rank(folder, kind, at=None, options=None):
    return trained(folder, kind(), at, **(options or {}))


def three_files():
    return Split(12, files=3)


@pytest.mark.long_but_first
@pytest.mark.parametrize("count", [2, 3])
def test_a_stream_whose_shares_are_uneven_is_trained_whole(ranks, count):
    data = three_files if count == 2 else two_files
    expected = ranks(count, on_each_rank, "unbroken", data)
    assert sorted(joined(expected)) == list(range(12))
    first, rest = (ranks(count, on_each_rank, "stopped", data, at) for at in (7 - count, None))
    assert [one + other for one, other in zip(first, rest, strict=True)] == expected


def two_files():
    return Split(12, files=2)


@pytest.mark.long
def test_inside_an_epoch_such_a_stream_cannot_change_its_ranks(ranks):
    ranks(2, on_each_rank, "run", three_files, 2)
    for error in ranks.errors(3, on_each_rank, "run", three_files):
        assert "Split gives each rank its own share, and the checkpoint is of 2 ranks" in error
        assert "`train.dataloader.resume: restart`" in error
    again = ranks(3, on_each_rank, "run", three_files, None, {"dataloader": {"resume": "restart"}})
    assert sorted(joined(again)) == list(range(12))


def sampled(at, loader):
    return trained("run", Numbers(24), at, dataloader={"batch_size_per_gpu": 2, **loader})


def test_inside_an_epoch_a_distributed_sampler_can_change_its_ranks_and_not_give_way(ranks):
    first = ranks(2, sampled, 2, {"sampler": DistributedSampler})
    for error in ranks.errors(2, sampled, None, {"global_batch_size": 4}):
        assert "the trainer gives another order than in the saved run" in error
    rest = ranks(3, sampled, None, {"sampler": DistributedSampler})
    assert sorted(joined(first) + rest[0][:-1] + rest[1][:-1] + rest[2]) == list(range(24))  # Two are padding.


def test_a_batch_samplers_batches_can_be_resized():
    def life(size, at):
        return trained("run", Numbers(20), at, samplers=BatchSampler(range(20), size, drop_last=False))

    assert life(3, 2) + life(4, None) == list(range(20))


class Unseeded(Unaware):
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(self.size), self.size))


def test_a_stream_that_cannot_be_read_again_is_refused_or_begun_again():
    job = {"batch_size_per_gpu": 8}
    trained("run", Unseeded(80), 3, dataloader=job)
    with pytest.raises(CheckpointError, match="Unseeded goes on with another batch"):
        trained("run", Unseeded(80), dataloader=job)
    assert sorted(trained("run", Unseeded(80), dataloader=job | {"resume": "restart"})) == list(range(80))


class Striding(Unaware):
    """A hook sets how far it steps."""

    stride = 1

    def __iter__(self):
        number = 0
        while number < self.size:
            yield number
            number += self.stride


class SeekingAndOffset(Seeking):
    stride = 1

    def __iter__(self):
        return (number + 100 * self.stride for number in super().__iter__())


@pytest.mark.long_but_first
@pytest.mark.parametrize("kind", [Striding, SeekingAndOffset])
@pytest.mark.parametrize("cap", [None, 4])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_a_hook_changes_as_it_is_read_resumes_exactly(kind, cap, workers):
    class Steer(Hook):
        def __init__(self, stream):
            self.stream = stream

        def after_train_iter(self, trainer):
            self.stream.stride = self.stream.stride % 3 + 1

    def life(folder, at):
        job = {"max_epochs": 3, "train_iters_per_epoch": cap, "dataloader": {"workers_per_gpu": workers}}
        return trained(folder, stream := kind(10), at, Steer(stream), **job)

    assert [number for at in (3, 4, 6, 10, None) for number in life("stopped", at)] == life("unbroken", None)


def test_a_collator_that_counts_is_not_ahead_of_its_stream():
    class Offset:
        calls = 0

        def __call__(self, samples):
            self.calls += 1
            return torch.tensor(samples) + 100 * self.calls

    seen = [number for at in (3, None) for number in trained("run", Unaware(6), at, data_collator=Offset())]
    assert seen == [100, 201, 302, 403, 504, 605]


def mixture(**options):
    sources = {name: {"weight": 1, "dataset": Numbers(size)} for name, size in (("a", 50), ("b", 50))}
    return build_dataset({"type": "Mixture", "sources": sources, **options})


def test_a_mixture_inside_a_wrapper_is_refused_if_it_would_leave_out_samples():
    with pytest.raises(ConfigError, match=r"Subset holds a Mixture.* some of a, b never"):
        trained("short", Subset(mixture(size=60), range(60)))
    assert Counter(trained("whole", Subset(mixture(), range(100)))) == dict.fromkeys(range(50), 2)


class Repeating:
    """Repeated augmentation, with the attributes of a sampler that could split itself."""

    num_replicas, rank, epoch = 1, 0, 0

    def __init__(self, dataset):
        self.size = len(dataset)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 2 * self.size

    def __iter__(self):
        return (index for index in random.Random(self.epoch).sample(range(self.size), self.size) for _ in range(2))


def test_a_sampler_for_one_replica_serves_a_global_batch():
    job = {"max_epochs": 2, "dataloader": {"batch_size_per_gpu": 2, "global_batch_size": 4, "sampler": Repeating}}
    expected = [index for epoch in (0, 1) for index in random.Random(epoch).sample(range(6), 6) for _ in range(2)]
    assert trained("run", Numbers(6), 4, **job) + trained("run", Numbers(6), **job) == expected
