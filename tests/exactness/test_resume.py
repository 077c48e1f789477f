"""Exact resume: the position, the randomness, the schedule and changed settings."""

import contextlib
import copy
import gc
import math

import datasets
import pytest
import torch
from jobs import (
    Crash,
    Net,
    Points,
    Probe,
    SeekingStream,
    Stream,
    assert_same,
    contents,
    make,
    noise,
    rows,
    saved,
    state_of,
)
from torch.utils.data import DataLoader, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from engine import Hook

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital'")

EVERY_STEP = {"period": {"by_epoch": False}}


class Watch(Probe):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.batches, self.rates, self.epoch_ends, self.epoch_starts = [], [], [], []

    def before_train_epoch(self, trainer):
        self.epoch_starts.append((trainer.epoch, trainer.replaying))

    def before_train_iter(self, trainer):
        self.batches.append(trainer.data_batch)
        self.rates.append(trainer.optimizer.param_groups[0]["lr"])

    def after_train_epoch(self, trainer):
        self.epoch_ends.append(trainer.epoch)


def stopped_and_resumed(tmp_path, build, at):
    """Checks that the resume is exact, and returns the unbroken run's watch and the resumed one's."""
    unbroken = build(tmp_path / "a", whole := Watch())
    unbroken.train()
    with pytest.raises(SystemExit):
        build(tmp_path / "b", Probe(at, "SIGTERM")).train()
    resumed = build(tmp_path / "b", rest := Watch())
    resumed.train(resume=True)
    assert rest.started_at == at
    assert_same(rest.batches, whole.batches[at:])
    assert_same(state_of(resumed), state_of(unbroken))
    assert_same(contents(tmp_path / "b"), contents(tmp_path / "a"))
    return whole, rest


def test_inside_an_epoch_the_rest_of_its_batches_follow_and_its_start_is_replayed(tmp_path):
    _, rest = stopped_and_resumed(tmp_path, make, at=13)
    assert (rest.epoch_starts, rest.epoch_ends) == ([(1, True), (2, False)], [1, 2])


def test_a_save_by_step_on_an_epochs_last_batch_ends_that_epoch_once(tmp_path):
    with pytest.raises(Crash):
        make(tmp_path, first := Watch(11), checkpoint={"period": {"by_epoch": False, "interval": 10}}).train()
    make(tmp_path, second := Watch()).train(tmp_path / "iter_10")
    assert (first.epoch_ends, second.epoch_ends, second.iterations) == ([0], [1, 2], list(range(10, 30)))


def test_a_resume_at_iteration_1000_reads_no_batch_that_was_trained(tmp_path):
    settings = {"dataloader": {"batch_size_per_gpu": 2}, "max_epochs": 1, "logging": False, "resume": True}
    make(tmp_path, arguments={"train_dataset": (before := Points(2020))}, max_iters=1000, **settings).train()
    make(tmp_path, probe := Probe(), arguments={"train_dataset": (after := Points(2020))}, **settings).train()
    assert (probe.started_at, len(after.reads)) == (1000, 20)
    assert sorted(before.reads + after.reads) == list(range(2020))


@pytest.mark.long
def test_the_result_is_the_same_for_any_number_and_kind_of_workers(tmp_path):
    loaders = [{}, {"workers_per_gpu": 1}, {"workers_per_gpu": 3, "persistent_workers": True}]
    runs = [make(tmp_path / str(n), dataloader={"batch_size_per_gpu": 4, **loader}) for n, loader in enumerate(loaders)]
    for run in runs:
        run.train()
        assert_same(state_of(run), state_of(runs[0]))
    make(tmp_path / "spawn", max_iters=25).train()
    spawned = {"batch_size_per_gpu": 4, "workers_per_gpu": 1, "multiprocessing_context": "spawn"}
    resumed = make(tmp_path / "spawn", probe := Probe(), dataloader=spawned, resume=True)
    resumed.train()
    assert probe.started_at == 25
    assert_same(state_of(resumed), state_of(runs[0]))


def test_no_two_batches_or_epochs_share_their_noise(tmp_path):
    points = Points(augment=True)
    points.x.zero_()
    make(
        tmp_path, watch := Watch(), arguments={"train_dataset": points}, options={"train.dataloader.workers_per_gpu": 2}
    ).train()
    assert len({value for x, _ in watch.batches for value in x[:, 0].tolist()}) == 120


def test_a_workers_init_function_finds_the_users_dataset(tmp_path):
    def clear(worker):
        get_worker_info().dataset.x = torch.zeros(40, 4)

    make(
        tmp_path,
        watch := Watch(),
        max_epochs=1,
        arguments={"train_dataset": DataLoader(Points(), 4, num_workers=1, worker_init_fn=clear)},
    ).train()
    assert [x.abs().sum() for x, _ in watch.batches] == [0] * 10


def table():
    points = Points()
    return datasets.Dataset.from_dict({"x": points.x.tolist(), "y": points.y.tolist()})


def with_noise(rows):
    return torch.stack([torch.tensor(row["x"]) + noise() for row in rows]), torch.tensor([row["y"] for row in rows])


DATA = {
    "hugging face": lambda workers: table(),
    "hugging face stream": lambda workers: table().to_iterable_dataset(num_shards=4),
    "shuffled hugging face stream": lambda workers: (
        table().to_iterable_dataset(4).shuffle(seed=1, buffer_size=8).map(dict)
    ),
    "stateful loader": lambda workers: StatefulDataLoader(Points(augment=True), 4, shuffle=True, num_workers=workers),
    "stateful stream loader": lambda workers: StatefulDataLoader(SeekingStream(), 4, num_workers=workers),
}


@pytest.mark.long
@pytest.mark.parametrize("at", [13, 20])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", DATA)
def test_other_libraries_data_resumes_exactly(tmp_path, caplog, kind, workers, at):
    def build(folder, hook):
        arguments = {"train_dataset": DATA[kind](workers), "data_collator": {"train": with_noise}}
        return make(folder, hook, arguments=arguments, options={"train.dataloader.workers_per_gpu": workers})

    stopped_and_resumed(tmp_path, build, at)
    assert ("Replayed 12 items" in caplog.text) == (kind.startswith("shuffled") and at == 13)


@pytest.mark.parametrize(("how", "reads"), [("auto", 28), ("replay", 40)])
def test_a_stream_with_state_seeks_unless_told_to_replay(tmp_path, how, reads):
    streams = []

    def build(folder, hook):
        streams.append(SeekingStream())
        return make(
            folder,
            hook,
            max_epochs=1,
            arguments={"train_dataset": streams[-1]},
            options={"train.dataloader.resume": how},
        )

    stopped_and_resumed(tmp_path, build, at=3)
    assert len(streams[-1].points.reads) == reads


@pytest.mark.parametrize(
    "data", [lambda: Points(), lambda: SeekingStream(augment=False), lambda: Stream(augment=False)]
)
def test_after_a_change_of_batch_size_each_unseen_sample_is_seen_once(tmp_path, caplog, data):
    with pytest.raises(SystemExit):
        make(tmp_path, first := Watch(3, "SIGTERM"), max_epochs=1, arguments={"train_dataset": data()}).train()
    make(
        tmp_path,
        rest := Watch(),
        max_epochs=1,
        arguments={"train_dataset": data()},
        dataloader={"batch_size_per_gpu": 5},
    ).train(resume=True)
    assert rest.started_at == 3
    assert sorted(value for x, _ in first.batches + rest.batches for value in x[:, 0].tolist()) == sorted(
        Points().x[:, 0].tolist()
    )
    assert "not exact: batch size: 4 -> 5" in caplog.text


@pytest.mark.parametrize("epoch", [1, 2, 5])
def test_the_rates_are_the_unbroken_runs_from_inside_warmup_and_around_a_decay(tmp_path, epoch):
    warmup = {"warmup": {"type": "LinearWarmup", "warmup_iters": 2}}
    settings = {"max_epochs": 6, "lr_scheduler": {"type": "MultiStepLR", "milestones": [4], "options": warmup}}
    make(tmp_path / "a", whole := Watch(), **settings).train()
    make(tmp_path / "b", rest := Watch(), **settings).train(tmp_path / f"a/epoch_{epoch}")
    assert whole.rates[::10] == pytest.approx([0.001, 0.0055, 0.01, 0.01, 0.001, 0.001])
    assert rest.rates == whole.rates[10 * epoch :]


@pytest.mark.parametrize(("limit", "iterations"), [(4, list(range(20, 40))), (2, [])])
def test_a_finished_run_trains_on_only_if_its_limit_was_raised(tmp_path, limit, iterations):
    settings = {"checkpoint": {"best": {"rule": "max", "restore_best": True}}, "resume": True}
    make(tmp_path / "a", max_epochs=limit, **settings).train()
    make(tmp_path / "b", max_epochs=2, **settings).train()
    trainer = make(tmp_path / "b", probe := Probe(), max_epochs=limit, **settings)
    result = trainer.train()
    assert (probe.started_at, probe.iterations) == (20, iterations)
    assert_same(trainer.model.state_dict(), torch.load(result.best_checkpoint))
    assert_same(contents(tmp_path / "b"), contents(tmp_path / "a"))


@pytest.mark.parametrize("given_as", ["config", "optimizer"])
def test_a_changed_rate_wins_and_the_moments_are_kept(tmp_path, caplog, given_as):
    class Moments(Watch):
        def before_train_epoch(self, trainer):
            self.moments = copy.deepcopy(trainer.optimizer.state_dict()["state"])

    def build(rate, decay, *hooks, **settings):
        if given_as == "config":
            return make(tmp_path, *hooks, optimizer={"type": "Adam", "lr": rate, "weight_decay": decay}, **settings)
        model = Net()
        optimizer = torch.optim.Adam(model.parameters(), rate, weight_decay=decay)
        return make(tmp_path, *hooks, arguments={"model": model, "optimizers": (optimizer, None)}, **settings)

    first = build(0.1, 0.0, max_epochs=2)
    first.train()
    second = build(0.01, 0.5, watch := Moments())
    second.train(resume=True)
    assert (watch.started_at, set(watch.rates), second.optimizer.param_groups[0]["weight_decay"]) == (20, {0.01}, 0.5)
    assert_same(watch.moments, first.optimizer.state_dict()["state"])
    assert caplog.text.count("lr: 0.1 -> 0.01") == 1


@pytest.mark.parametrize("kind", ["CosineAnnealingLR", "LambdaLR"])
def test_a_longer_run_follows_the_longer_schedule(tmp_path, kind):
    def cosine(length):
        shape = (
            {"T_max": length}
            if kind != "LambdaLR"
            else {"lr_lambda": lambda t: (1 + math.cos(math.pi * t / length)) / 2, "options": {"by_epoch": True}}
        )
        return {"max_epochs": length, "lr_scheduler": {"type": kind, **shape}, "resume": True}

    make(tmp_path, **cosine(2)).train()
    make(tmp_path, watch := Watch(), **cosine(5)).train()
    assert watch.rates[::10] == pytest.approx([0.005 * (1 + math.cos(math.pi * epoch / 5)) for epoch in (2, 3, 4)])


PLATEAU = {"type": "ReduceLROnPlateau", "patience": 0, "threshold": 0.99, "factor": 0.5}
HALVING = {"type": "ExponentialLR", "gamma": 0.5}


@pytest.mark.parametrize(
    ("before", "after", "rate"),
    [
        ({"lr_scheduler": PLATEAU}, {"lr_scheduler": PLATEAU, "optimizer": {"type": "AdamW", "lr": 0.1}}, 0.05),
        ({"lr_scheduler": HALVING}, {"lr_scheduler": HALVING, "optimizer": {"type": "AdamW", "lr": 0.1}}, 0.025),
        ({"lr_scheduler": HALVING}, {"lr_scheduler": HALVING, "optimizer": {"type": "SGD", "lr": 0.01}}, 0.0025),
        ({}, {"lr_scheduler": HALVING}, 0.0025),
        ({"lr_scheduler": HALVING}, {}, 0.01),
    ],
)
def test_a_changed_schedule_is_rebuilt_or_rescaled(tmp_path, before, after, rate):
    make(tmp_path, max_epochs=2, **before).train()
    make(tmp_path, watch := Watch(), resume=True, **after).train()
    assert (watch.started_at, watch.rates[0]) == (20, pytest.approx(rate))


def test_a_rate_that_a_hook_set_and_a_group_that_it_added_are_kept(tmp_path):
    class Unfreeze(Hook):
        def after_train_epoch(self, trainer):
            if trainer.epoch == 0:
                trainer.optimizer.param_groups[0]["lr"] = 0.123
                trainer.optimizer.add_param_group(
                    {"params": trainer.model.body.requires_grad_().parameters(), "lr": 0.001}
                )

    def build(folder, hook):
        torch.manual_seed(0)
        model = Net()
        model.body.requires_grad_(False)
        return make(
            folder,
            hook,
            Unfreeze(),
            arguments={"model": model, "optimizers": torch.optim.Adam(model.head.parameters())},
        )

    assert stopped_and_resumed(tmp_path, build, at=15)[1].rates[0] == 0.123


def test_the_log_has_one_row_per_logged_iteration(tmp_path):
    settings = {"max_epochs": 20, "resume": True, "checkpoint": {"period": {"by_epoch": False, "interval": 100}}}
    with pytest.raises(Crash):
        make(tmp_path, Probe(150), **settings).train()
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"mode": "tra')
    make(tmp_path, probe := Probe(), **settings).train()
    assert probe.started_at == 100
    for mode in ("train", "val"):
        assert [row["iter"] for row in rows(tmp_path) if row["mode"] == mode] == list(range(10, 201, 10))


def test_preemptions_do_not_push_out_the_epoch_checkpoints(tmp_path):
    settings = {"max_epochs": 4, "resume": True, "checkpoint": {"period": {"max_checkpoint_num": 3}}}
    for at in (32, 34, 36):
        with pytest.raises(SystemExit):
            make(tmp_path, Probe(at, "SIGTERM"), **settings).train()
    assert saved(tmp_path) == ["epoch_1", "epoch_2", "epoch_3", "recovery_36"]
    make(tmp_path, probe := Probe(), **settings).train()
    assert (probe.started_at, saved(tmp_path)) == (36, ["epoch_2", "epoch_3", "epoch_4"])


def test_no_second_copy_of_the_state_stays_alive_after_a_resume(tmp_path):
    class Weigh(Hook):
        def after_train_iter(self, trainer):
            if trainer.iter == 11:
                gc.collect()
                tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
                self.copies = len({each.data_ptr() for each in tensors if each.shape == (3, 77)})

    copies = []
    for folder, resume in (("a", False), ("a", True)):
        with contextlib.suppress(Crash):
            make(
                tmp_path / folder,
                weigh := Weigh(),
                Probe(12),
                options={"model.width": 77},
                checkpoint={"async_save": False},
            ).train(resume=resume)
        copies.append(weigh.copies)
    assert copies == [3, 3], "the weight and its two moments"


def test_after_an_error_a_second_train_goes_on_from_the_disk(tmp_path):
    unbroken = make(tmp_path / "a")
    unbroken.train()
    trainer = make(tmp_path / "b", probe := Probe(17), resume=True, checkpoint=EVERY_STEP)
    with pytest.raises(Crash):
        trainer.train()
    probe.at = None
    trainer.train()
    assert probe.started_at == 16
    assert_same(state_of(trainer), state_of(unbroken))
