"""Schedules that were written for another unit, or for another interface than torch's."""

import itertools
import math

import pytest
import torch
from jobs import Crash, Net, Points, Probe, make, manifest, rows, saved
from torch.utils.data import IterableDataset

from engine import LR_SCHEDULERS, ConfigError, Hook, set_seed
from engine.hooks.checkpoint import periodic


class Endless(IterableDataset):
    def __iter__(self):
        return itertools.cycle(Points()[index] for index in range(40))


def scheduled(folder, scheduler, *hooks, data=None, strategy=None, **train):
    optimizer = torch.optim.SGD((model := Net()).parameters(), lr=0.1)
    arguments = {"model": model, "optimizers": (optimizer, scheduler(optimizer)), "train_dataset": data}
    own = [{"type": "LrSchedulerHook", "lr_strategy": strategy}]
    return make(folder, *hooks, arguments=arguments, hooks=own, logging={"interval": 1}, resume=True, **train)


def warming(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 10, 1))


def one_cycle(optimizer):
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, epochs=3, steps_per_epoch=10)


def stepping(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 1)


def by_hand(scheduler, updates, every):
    """The rate of each update in a plain loop, which steps the scheduler after `every` so many."""
    plain, rates = scheduler(optimizer := torch.optim.SGD(Net().parameters(), lr=0.1)), []
    for update in range(1, updates + 1):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if not update % every:
            plain.step()
    return rates


def rates_in(folder):
    return [row["lr"] for row in rows(folder) if row["mode"] == "train"]


def milestones(optimizer):
    return torch.optim.lr_scheduler.MultiStepLR(optimizer, [12, 18])


@pytest.mark.parametrize(
    ("scheduler", "settings", "every"),
    [
        (one_cycle, {}, 1),
        (lambda each: torch.optim.lr_scheduler.CyclicLR(each, 0.01, 0.1, step_size_up=5), {}, 1),
        (milestones, {"max_epochs": None, "max_iters": 30}, 1),
        (warming, {"data": Endless(), "max_epochs": None, "max_iters": 30}, 1),
        (warming, {"strategy": "by_update"}, 1),
        (warming, {"max_updates": 30}, 1),
        (warming, {"strategy": "by_epoch"}, 10),
        (stepping, {}, 10),
        (lambda each: torch.optim.lr_scheduler.CosineAnnealingLR(each, 8), {}, 10),
    ],
)
def test_a_scheduler_steps_in_the_unit_that_is_named_or_its_own_or_the_runs(tmp_path, scheduler, settings, every):
    scheduled(tmp_path, scheduler, **settings).train()
    assert rates_in(tmp_path) == by_hand(scheduler, 30, every)


@pytest.mark.parametrize(
    ("scheduler", "doubt"),
    [
        (warming, "LambdaLR may count epochs or updates"),
        (lambda each: torch.optim.lr_scheduler.LinearLR(each, total_iters=30), "LinearLR may count"),
        (milestones, "has milestones up to 18, and the run has 3 epochs"),
    ],
)
def test_one_whose_unit_is_in_doubt_is_refused_before_the_first_batch(tmp_path, scheduler, doubt):
    with pytest.raises(ConfigError, match=f"{doubt}.*LrSchedulerHook, lr_strategy: by_update") as caught:
        scheduled(tmp_path, scheduler, probe := Probe()).train()
    assert "train.lr_scheduler" not in str(caught.value)  # That key is not for one that is passed.
    assert not probe.iterations


def test_that_refusal_names_the_key_of_one_among_several_optimizers(tmp_path):
    head = {"match": "head.*", "optimizer": {"type": "SGD"}, "lr_scheduler": {"type": "LinearLR"}}
    with pytest.raises(ConfigError, match=r"in train\.optimizers\.head\.lr_scheduler\."):
        make(tmp_path, optimizer=None, optimizers={"head": head, "rest": {"optimizer": {"type": "SGD"}}}).train()


def test_so_is_one_that_reaches_to_the_last_update_of_a_single_epoch(tmp_path):
    with pytest.raises(ConfigError, match="has T_max=10"):
        make(tmp_path, max_epochs=1, lr_scheduler={"type": "CosineAnnealingLR", "T_max": 10}).train()


def test_so_is_a_warm_up_that_would_count_more_epochs_than_there_are(tmp_path):
    options = {"warmup": {"type": "LinearWarmup", "warmup_iters": 10}}
    with pytest.raises(ConfigError, match="warm-up of 10 would count epochs"):
        make(tmp_path, lr_scheduler={"type": "StepLR", "step_size": 1, "options": options}).train()


class Rising(Hook):
    PRIORITY = 10

    def after_val(self, trainer):
        trainer.metric_values["accuracy"] = trainer.epoch / 10


@pytest.mark.parametrize(("mode", "rate"), [({}, 0.01), ({"mode": "min"}, 1e-4)])
def test_a_plateau_goes_by_the_direction_of_its_metric_unless_it_is_told(tmp_path, mode, rate):
    scheduler = {"type": "ReduceLROnPlateau", "patience": 0, "options": {"metric_key": "accuracy"}, **mode}
    for epochs in (2, 3):
        (trainer := make(tmp_path, Rising(), lr_scheduler=scheduler, max_epochs=epochs, resume=True)).train()
    assert trainer.optimizer.param_groups[0]["lr"] == pytest.approx(rate)


class Growing(torch.utils.data.Sampler):
    """Each epoch is longer than the last. With `guesses`, its length does not show that."""

    epoch = 0

    def __init__(self, guesses):
        self.guesses = guesses

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(range(24 + 8 * self.epoch))

    def __len__(self):
        return 24 if self.guesses else 24 + 8 * self.epoch


@pytest.mark.parametrize("guesses", [False, True])
@pytest.mark.parametrize("stop", [6, 9, 14])
def test_warmup_stable_decay_ends_with_a_run_whose_epochs_grow(tmp_path, guesses, stop):
    def run(name, *hooks):
        settings = {"lr_scheduler": {"type": "WarmupStableDecay", "shape": "linear"}, "logging": {"interval": 1}}
        make(tmp_path / name, *hooks, arguments={"samplers": Growing(guesses)}, resume=True, **settings).train()
        return rates_in(tmp_path / name)

    rates = run("calm")
    assert len(rates) == 24
    assert min(rates) == rates[-1] == pytest.approx(0.01 / 24)
    run("stopped", Probe(stop, "stop"))
    assert run("stopped") == rates


class AddsTheBody(Hook):
    def before_train_epoch(self, trainer):
        if trainer.epoch >= 1 and len(trainer.optimizer.param_groups) == 1:
            trainer.optimizer.add_param_group({"params": list(trainer.model.body.parameters()), "lr": 0.05})

    def before_optimizer_step(self, trainer):
        trainer.log_buffer.update({"body": trainer.optimizer.param_groups[-1]["lr"]})


def wsd(optimizer):
    return LR_SCHEDULERS.get("WarmupStableDecay")(optimizer, shape="linear")


@pytest.mark.parametrize("scheduler", [wsd, lambda each: torch.optim.lr_scheduler.LambdaLR(each, lambda n: 1 - n / 30)])
@pytest.mark.parametrize("stop", [None, 10, 14])
def test_a_group_that_is_added_later_follows_the_curve(tmp_path, scheduler, stop):
    for hooks in [[Probe(stop, "stop")], []]:
        set_seed(0)
        optimizer = torch.optim.SGD((model := Net()).head.parameters(), lr=0.1)
        arguments = {"model": model, "optimizers": (optimizer, scheduler(optimizer))}
        settings = {"logging": {"interval": 1}, "resume": True, "max_updates": 30}
        make(tmp_path, AddsTheBody(), *hooks, arguments=arguments, **settings).train()
    logged = [(row["lr"], row["body"]) for row in rows(tmp_path) if row["mode"] == "train"]
    expected = [(0.1 * (1 - n / 30), (0.1 if n < 10 else 0.05) * (1 - n / 30)) for n in range(30)]
    torch.testing.assert_close(logged, expected)


@pytest.mark.parametrize(
    ("period", "expected"), [({}, [25]), ({"minutes": math.inf}, []), ({"save_trainer_state": False}, [])]
)
def test_a_run_whose_epoch_never_ends_is_saved_within_half_an_hour(tmp_path, monkeypatch, period, expected):
    class Clock(Probe):
        def monotonic(self):  # A minute a step, and later than any real reading.
            return 1e9 + 60 * (trainer.iter + 1 if self.iterations else 0)

    monkeypatch.setattr(periodic, "time", clock := Clock(at=29))
    trainer = make(tmp_path, clock, arguments={"train_dataset": Endless()}, checkpoint={"period": period})
    with pytest.raises(Crash):
        trainer.train()
    assert [manifest(tmp_path / name)["iter"] for name in saved(tmp_path)] == expected


class Told:
    """Has the interface of timm's schedulers, which are told where the run is."""

    def __init__(self, optimizer, t_in_epochs=True):
        self.optimizer, self.t_in_epochs = optimizer, t_in_epochs

    def step(self, epoch, metric=None):
        if self.t_in_epochs:
            self.optimizer.param_groups[0]["lr"] = 0.1 / (1 + epoch)

    def step_update(self, num_updates, metric=None):
        if not self.t_in_epochs:
            self.optimizer.param_groups[0]["lr"] = 0.1 / (1 + num_updates)

    def state_dict(self):
        return {"t_in_epochs": self.t_in_epochs}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize(("strategy", "length"), [(None, 10), ("by_update", 1)])
def test_a_scheduler_that_is_told_the_position_gets_it_also_after_a_resume(tmp_path, strategy, length):
    for limit in (13, None):
        scheduled(tmp_path, lambda each: Told(each, strategy is None), strategy=strategy, max_iters=limit).train()
    rates = [row["lr"] for row in rows(tmp_path) if row["mode"] == "train"]
    assert rates == [0.1 / (1 + done // length) for done in range(30)]


def test_a_scheduler_without_a_state_dict_resumes_by_its_attributes(tmp_path):
    from pytorch_optimizer import CosineScheduler

    def cosine(optimizer):
        return CosineScheduler(optimizer, t_max=30, max_lr=0.1, min_lr=0.001, init_lr=0.001, warmup_steps=3)

    for limit in (13, None):
        scheduled(tmp_path, cosine, strategy="by_step", max_iters=limit).train()
    plain, expected = cosine(optimizer := torch.optim.SGD(Net().parameters(), lr=0.1)), []
    for _ in range(30):
        expected.append(optimizer.param_groups[0]["lr"])
        plain.step()
    assert [row["lr"] for row in rows(tmp_path) if row["mode"] == "train"] == expected


class Needy(Told):
    def step(self, loss):
        raise AssertionError


@pytest.mark.parametrize(
    ("scheduler", "cause"),
    [(Needy, "Needy.step needs loss"), (lambda each: Told(each, False), "needs lr_strategy: by_update")],
)
def test_a_scheduler_that_cannot_be_driven_is_refused_before_the_first_batch(tmp_path, scheduler, cause):
    with pytest.raises(ConfigError, match=cause):
        scheduled(tmp_path, scheduler, probe := Probe(), strategy="by_epoch").train()
    assert not probe.iterations
