"""`train(resume=True)` on a trainer whose last `train()` has failed before any checkpoint."""

import pytest
import torch
from jobs import Crash, Net, Probe, assert_same, contents, make, rows, state_of

from engine.errors import CheckpointError
from engine.wrappers import local

JOB = {
    "logging": {"interval": 2},
    "lr_scheduler": {"type": "WarmupStableDecay"},
    "hooks": ["EMAHook"],
    "options": {"train.optimizer.options.cumulative_iters": 2},
}


class FailsOnce(Probe):
    def on_exception(self, trainer, error):
        self.at = None
        self.iterations = []


def fail(trainer, *arguments):
    with pytest.raises(Crash):
        trainer.train(*arguments)


@pytest.mark.long_but_first
@pytest.mark.parametrize("at", [1, 7])
@pytest.mark.parametrize("start", ["seed", "load_from", "checkpoint"])
def test_it_starts_over_and_ends_as_the_unbroken_run_does(start, at):
    make("other", **JOB).train()
    settings = JOB | ({"load_from": "other/epoch_3"} if start == "load_from" else {})
    checkpoint, first = ("other/epoch_1", 10) if start == "checkpoint" else (None, 0)
    (unbroken := make("unbroken", **settings)).train(checkpoint)
    fail(trainer := make("run", probe := FailsOnce(first + at), **settings), checkpoint)
    with pytest.raises(CheckpointError, match=r"Call train\(resume=True\) to go back to where that call began"):
        trainer.train()
    trainer.train(resume=True)
    assert probe.iterations == list(range(first, 30))
    assert_same(state_of(trainer), state_of(unbroken))
    assert_same(contents("run"), contents("unbroken"))


def test_a_run_without_checkpoints_goes_back_to_where_its_second_call_began():
    (unbroken := make("unbroken", checkpoint=False)).train()
    (trainer := make("run", probe := FailsOnce(15), checkpoint=False, max_epochs=1)).train()
    trainer.max_epochs = 3
    fail(trainer)
    trainer.train(resume=True)
    assert probe.iterations == list(range(10, 30))
    assert_same(state_of(trainer), state_of(unbroken))
    assert rows("run") == rows("unbroken")


def weights_after(folder, parallel, fails_at):
    trainer = make(folder, FailsOnce(fails_at), parallel=parallel, max_epochs=1)
    if fails_at:
        fail(trainer)
    trainer.train(resume=True)
    return {key: local(each).tolist() for key, each in trainer.model.state_dict().items()}


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_so_do_several_ranks(ranks, parallel):
    assert ranks(2, weights_after, "run", parallel, 3) == ranks(2, weights_after, "unbroken", parallel, None)


class FrozenBody(Net):
    def __init__(self):
        super().__init__(width=4096, norm=False)
        self.body.requires_grad_(False)


def test_weights_that_are_too_large_to_copy_must_be_unchanged_or_else_the_advice_works(monkeypatch):
    # The head fits, and not the body too.
    monkeypatch.setattr("engine.training.healing.starting_point._BUDGET", 100_000)
    settings = {"options": {"model.type": FrozenBody}, "max_epochs": 1}
    (unbroken := make("unbroken", **settings)).train()
    fail(trainer := make("run", FailsOnce(5), **settings))
    trainer.train(resume=True)
    assert_same(state_of(trainer), state_of(unbroken))

    fail(trainer := make("changed", probe := FailsOnce(5), **settings))
    trainer.model.body[0].bias.data.add_(torch.ones(()))
    with pytest.raises(CheckpointError, match=r"before its first checkpoint.* or call train\(fresh=True\)"):
        trainer.train(resume=True)
    trainer.train(fresh=True)
    assert probe.iterations == list(range(10))


def test_the_copy_is_let_go_once_a_checkpoint_has_taken_its_place():
    class Looks(Probe):
        def before_train_epoch(self, trainer):
            has_copy.append(trainer._engine_core.saves.starting_point is not None)

    has_copy = []
    make("run", Looks()).train()
    make("run", Looks(), max_epochs=4).train(resume=True)
    assert has_copy == [True, True, False, False]


def test_without_room_for_the_copy_the_run_trains_and_a_resume_says_what_works(monkeypatch):
    trainer = make("run", probe := FailsOnce(5))
    monkeypatch.setattr("tempfile.tempdir", "missing")
    fail(trainer)
    with pytest.raises(CheckpointError, match=r"before its first checkpoint.* Build a new trainer"):
        trainer.train(resume=True)
    trainer.train(fresh=True)
    assert probe.iterations == list(range(30))
