"""Going on from a hand-written loop's file gives the learning rates that the loop would have had."""

import pytest
import torch
from foreign_jobs import Pair, Rows
from torch.optim import lr_scheduler

from engine import CheckpointError, EpochBasedTrainer, Hook

EPOCHS, BATCHES = 6, 4


class Rates(Hook):
    _should_save = False

    def __init__(self):
        self.rates = []

    def before_optimizer_step(self, trainer):
        self.rates.append(trainer.optimizer.param_groups[0]["lr"])


def loop(optimizer_type, scheduler, *, counters=lambda epoch: {"epoch": epoch}, by_update=False, saves_first=False):
    """Saves `old.pt` after two epochs, and returns the rates of the updates that follow."""
    model, rates = Pair(), []
    optimizer = getattr(torch.optim, optimizer_type)(model.parameters(), lr=0.1)
    arguments = dict(scheduler)
    schedule = getattr(lr_scheduler, arguments.pop("type"))(optimizer, **arguments)
    for epoch in range(EPOCHS):
        for batch in torch.utils.data.DataLoader(Rows(2 * BATCHES), 2):
            rates.append(optimizer.param_groups[0]["lr"])
            optimizer.zero_grad()
            model(**batch)["loss"].backward()
            optimizer.step()
            if by_update:
                schedule.step()
        for action in ["save", "step"] if saves_first else ["step", "save"]:
            if action == "step" and not by_update:
                schedule.step()
            elif action == "save" and epoch == 1:
                parts = {"model": model, "optimizer": optimizer, "scheduler": schedule}
                torch.save({key: each.state_dict() for key, each in parts.items()} | counters(epoch), "old.pt")
    return rates[2 * BATCHES :]


def go_on(optimizer_type, scheduler, **train):
    train |= {"optimizer": {"type": optimizer_type, "lr": 0.1}, "lr_scheduler": scheduler, "max_epochs": EPOCHS}
    cfg = {"train": train | {"dataloader": {"batch_size_per_gpu": 2}}}
    arguments = {"train_dataset": Rows(2 * BATCHES), "callbacks": (hook := Rates()), "work_dir": "run"}
    EpochBasedTrainer(Pair(), cfg=cfg, **arguments).train("old.pt")
    return pytest.approx(hook.rates)


STEPS = {"type": "StepLR", "step_size": 2}


@pytest.mark.parametrize("optimizer", ["SGD", "Adam"])
@pytest.mark.parametrize("first", [0, 1])
def test_the_scheduler_shows_whether_epochs_count_from_0_or_1(optimizer, first):
    assert loop(optimizer, STEPS, counters=lambda epoch: {"epoch": epoch + first}) == go_on(optimizer, STEPS)


def test_a_file_from_before_the_schedulers_step_is_not_an_epoch_late():
    assert loop("Adam", STEPS, saves_first=True) == go_on("Adam", STEPS)


@pytest.mark.parametrize(("longer", "train"), [(6, {}), (24, {"max_updates": 24})])
def test_other_arguments_in_the_config_give_the_configs_curve(longer, train, caplog):
    expected = loop("Adam", scheduler := {"type": "CosineAnnealingLR", "T_max": longer}, by_update=bool(train))
    loop("Adam", scheduler | {"T_max": 3})
    assert expected == go_on("Adam", scheduler, **train)
    assert f"T_max: 3 -> {longer}" in caplog.text


def test_a_scheduler_that_has_counted_in_another_unit_is_refused_until_that_is_named():
    expected = loop("Adam", scheduler := {"type": "ExponentialLR", "gamma": 0.9}, by_update=True)
    with pytest.raises(CheckpointError, match=r"has made 8 steps.* 2 epochs and 8 updates.*lr_strategy"):
        go_on("Adam", scheduler)
    assert expected == go_on("Adam", scheduler | {"options": {"lr_strategy": "by_update"}})


def test_a_schedule_that_has_gone_on_in_a_file_without_a_known_counter_is_refused():
    loop("SGD", STEPS, counters=lambda epoch: {"round": epoch})
    with pytest.raises(CheckpointError, match=r"has made 2 steps.* 0 epochs and 0 updates"):
        go_on("SGD", STEPS)
