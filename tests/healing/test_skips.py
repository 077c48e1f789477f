"""`train.skip_iters`."""

import copy

import pytest
import torch
from faults import assert_same_end, calm
from jobs import Net, Points, Probe, Stream, assert_same, make, manifest, rows, saved
from torch.utils.data import DataLoader

from engine import ConfigError, Hook

ORDERED = {"dataset.train.augment": False, "train.dataloader.shuffle": False, "train.logging.interval": 1}


@pytest.mark.parametrize(("window", "skipped"), [(1, [[4, 6], [13, 13]]), (4, [[1, 8], [11, 14]])])
def test_it_ends_as_a_plain_loop_that_leaves_those_windows_out_and_steps_its_schedule(window, skipped):
    schedule = {"type": "StepLR", "step_size": 2, "gamma": 0.5, "options": {"lr_strategy": "by_update"}}
    options = {**ORDERED, "train.optimizer.options.cumulative_iters": window, "train.lr_scheduler": schedule}
    options |= {"train.skip_iters": [[4, 6], [13, 13]], "train.max_epochs": 2, "model.dropout": 0.0}
    trainer = make("run", options=options, arguments={"device": "cpu"})
    model, batches = copy.deepcopy(trainer.model), list(DataLoader(Points(), 4))
    assert trainer.train().skipped_iters == skipped

    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    windows = [(epoch * 10 + at + 1, batches[at : at + window]) for epoch in (0, 1) for at in range(0, 10, window)]
    for update, (start, some) in enumerate(windows):
        optimizer.param_groups[0]["lr"] = 0.01 * 0.5 ** (update // 2)
        if not any(first <= start <= last for first, last in skipped):
            for batch in some:
                (model(*batch)["loss"] / len(some)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same(trainer.model.state_dict(), model.state_dict())
    assert (trainer.iter, trainer.updates) == (20, len(windows))


class Counting(Net):
    calls = 0

    def forward(self, x, y):
        self.calls += self.training
        return super().forward(x, y)


def test_what_is_due_in_the_range_happens_and_nothing_else():
    options = {"train.checkpoint.period": {"save_strategy": "by_step", "interval": 4}, "train.hooks": ["EMAHook"]}
    options |= {"train.skip_iters": [[5, 12]], "train.logging.interval": 2, "train.max_epochs": 2}
    make("run", options=options, arguments={"model": (model := Counting())}).train()
    assert model.calls == 12
    assert saved("run") == ["iter_12", "iter_16", "iter_20", "iter_4", "iter_8"]
    assert_same(torch.load("run/iter_12.pth"), torch.load("run/iter_4.pth"))
    before, after = (torch.load(f"run/iter_{at}_trainer_state.pth") for at in (4, 12))
    assert_same([after["optimizers"], after["raw_weights"]], [before["optimizers"], before["raw_weights"]])
    assert (manifest("run/iter_12")["epoch"], manifest("run/iter_12")["updates"]) == (1, 12)
    assert [row["iter"] for row in rows("run") if row["mode"] == "val"] == [10, 20]
    assert [row["iter"] for row in rows("run") if "loss" in row] == [2, 4, 14, 16, 18, 20]


class Reader(Hook):
    def __init__(self):
        self.begun, self.read, self.last = [], [], []

    def after_train_iter(self, trainer):
        self.begun.append(trainer.iter + 1)
        self.read.append((trainer.train_outputs["logits"].shape, trainer.iter + 1)[1])

    def after_train_epoch(self, trainer):
        self.last.append(float(trainer.train_outputs["loss"].detach()))


def test_a_users_hook_is_called_until_it_asks_for_an_output():
    make("run", reader := Reader(), skip_iters=[[3, 10]], max_epochs=1, logging={"interval": 1}).train()
    assert (reader.begun, reader.read) == (list(range(1, 11)), [1, 2])
    assert reader.last == [rows("run")[1]["loss"]]


def test_a_window_that_a_streams_end_cuts_short_is_not_widened():
    arguments = {"train_dataset": Stream()}
    options = {"train.optimizer.options.cumulative_iters": 4, "train.max_epochs": 2}
    for name, given in (("inside", [[12, 12]]), ("whole", [[11, 14]])):
        assert make(name, options=options, arguments=arguments, skip_iters=given).train().skipped_iters == [[11, 14]]
    assert_same_end("inside", "whole")


@pytest.mark.parametrize("size", [None, 8])
def test_a_resume_inside_the_range_is_exact(size):
    options = {"train.dataloader.global_batch_size": size}
    make("run", Probe(6, "stop"), options=options, skip_iters=[[4, 8]]).train()
    assert calm("run", [[4, 8]], options) == calm("unbroken", [[4, 8]], options) == [[4, 8]]
    assert_same_end("run", "unbroken")


def test_a_range_that_is_trained_already_is_named(caplog):
    make("run", Probe(6, "stop")).train()
    assert calm("run", [[4, 8]]) == [[7, 8]]
    assert "skip_iters has iterations 4-6, which this checkpoint has trained already" in caplog.text


@pytest.mark.parametrize("given", [[[9, 3]], [[1.5, 3]], [[0, 3]], [3, 9], [[3]], [["3", 9]], [[True, 9]], [[1, 2, 3]]])
def test_what_is_no_range_is_refused(given):
    with pytest.raises(ConfigError, match=r"train.skip_iters\[0\]: expected a range \[first, last\] of whole numbers"):
        make("run", skip_iters=given)
