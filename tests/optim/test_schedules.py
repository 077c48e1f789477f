"""Schedules that were written for another unit, or for another interface than torch's."""

import itertools
import math

import pytest
import torch
from jobs import Crash, Net, Points, Probe, make, manifest, rows, saved
from torch.utils.data import IterableDataset

from engine import ConfigError
from engine.hooks.checkpoint import periodic

KEY = "train.lr_scheduler.options.lr_strategy"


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


@pytest.mark.parametrize(
    ("scheduler", "settings", "doubt"),
    [
        (warming, {"data": Endless(), "max_iters": 30}, "The rate is 0 for the whole first epoch"),
        (stepping, {"data": Endless(), "max_iters": 30}, "The data has no length"),
        (stepping, {"max_iters": 5}, "ends inside its first epoch"),
        (one_cycle, {}, "total_steps=30, but this run steps it only 3 times"),
        (one_cycle, {"strategy": "by_step"}, None),
        (warming, {"data": Endless(), "max_iters": 30, "strategy": "by_update"}, None),
        (stepping, {}, None),
    ],
)
def test_a_schedule_that_seems_meant_for_another_unit_is_named_before_the_first_batch(
    tmp_path, caplog, scheduler, settings, doubt
):
    class Look(Probe):
        said = None

        def before_train_iter(self, trainer):
            self.said = caplog.text if self.said is None else self.said

    scheduled(tmp_path, scheduler, look := Look(), **settings).train()
    assert (doubt in look.said and KEY in look.said) if doubt else KEY not in caplog.text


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
        scheduled(tmp_path, scheduler, probe := Probe()).train()
    assert not probe.iterations
