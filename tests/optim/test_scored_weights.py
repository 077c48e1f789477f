"""Schedule-free optimizers, `scored_weights()`, and the warm-up of a moving average."""

import copy

import pytest
import torch
from by_hand import assert_bits_and_resume, backward, fresh, job, windows
from jobs import DEVICE, Points, assert_same, manifest, state_of
from schedulefree import AdamWScheduleFree

from engine import EngineError, EpochBasedTrainer, Hook


class Lossy(AdamWScheduleFree):
    """Going back to the trained weights costs a rounding error on some processors. Here it costs 1% on all."""

    def train(self):
        was_scoring = not self.param_groups[0]["train_mode"]
        super().train()
        if was_scoring:
            for parameter, state in self.state.items():
                if "z" in state:  # It has stepped.
                    parameter.detach().mul_(0.99)


FREE = {"type": "schedulefree.AdamWScheduleFree", "lr": 0.05, "warmup_steps": 3}
LOSSY = {**FREE, "type": Lossy}
EMA = {"type": "EMAHook", "decay": 0.8}


def by_hand():
    optimizer = AdamWScheduleFree((model := fresh()).parameters(), lr=0.05, warmup_steps=3)
    optimizer.train()
    for window in windows(3):
        backward(model, window)
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def test_schedule_free_adamw_gives_the_bits_of_a_hand_written_loop(tmp_path):
    model, optimizer = by_hand()
    trainer = assert_bits_and_resume(tmp_path, model, lambda *given: job(*given, optimizer=FREE))
    trained = copy.deepcopy(model.state_dict())
    optimizer.eval()
    assert (model.head.weight - trained["head.weight"]).abs().max() > 0.01
    assert_same(torch.load(tmp_path / "unbroken/epoch_3.pth", map_location=DEVICE), model.state_dict())
    data = Points(10, seed=1)
    expected = model.eval()(data.x.to(DEVICE), data.y.to(DEVICE))["loss"].item()
    assert trainer.metric_values["val_loss"] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("async_save", [False, True, "overlap"])
def test_its_best_file_scores_what_was_logged_for_it(async_save):
    checkpoint = {"async_save": async_save, "best": {"metric_key": "val_loss", "restore_best": True}}
    result = (trainer := job("run", optimizer=FREE, checkpoint=checkpoint)).train()
    assert manifest(result.best_checkpoint.removesuffix(".pth"))["metrics"]["val_loss"] == result.best_score
    assert job("other", optimizer=FREE).evaluate("run/best")["val_loss"] == result.best_score
    assert trainer.evaluate()["val_loss"] == result.best_score


def test_how_often_it_is_evaluated_and_saved_does_not_change_its_bits():
    every = {"eval_strategy": "by_step", "interval": 1}
    checkpoint = {"period": {"save_strategy": "by_step", "interval": 3}}
    (trainer := job("run", optimizer=LOSSY, options={"evaluation.period": every}, checkpoint=checkpoint)).train()
    assert_same(trainer.model.state_dict(), by_hand()[0].state_dict())


class Sampler(Hook):
    """Runs the scored model in the middle of a window, and draws random numbers."""

    PRIORITY = 10

    def after_train_iter(self, trainer):
        with trainer.scored_weights() as model:
            model(torch.randn(3, 4, device=trainer.device), torch.zeros(3, dtype=torch.long, device=trainer.device))
            assert not torch.is_grad_enabled() and not any(each.training for each in model.modules())

    def after_run(self, trainer):
        with trainer.scored_weights() as model, trainer.scored_weights():
            self.weights = copy.deepcopy(model.state_dict())


@pytest.mark.parametrize("settings", [{"optimizer": FREE}, {"hooks": [EMA]}, {}], ids=["free", "ema", "plain"])
def test_scored_weights_are_the_model_files_and_looking_at_them_changes_nothing(settings):
    (plain := job("plain", **settings)).train()
    (watched := job("watched", sampler := Sampler(), **settings)).train()
    assert_same(state_of(watched), state_of(plain))
    assert_same(sampler.weights, torch.load("plain/epoch_3.pth", map_location=DEVICE))


def test_an_error_inside_scored_weights_leaves_the_trained_ones():
    (trainer := job("run", hooks=[EMA])).train()
    before = copy.deepcopy(state_of(trainer))
    with pytest.raises(EngineError, match="can't be saved inside scored_weights"), trainer.scored_weights():
        trainer.save_checkpoint("inside")
    assert_same(state_of(trainer), before)
    assert trainer.model.training


def test_the_decay_of_an_average_warms_up(tmp_path):
    optimizer = torch.optim.AdamW((model := fresh()).parameters(), lr=0.01)
    average = model.head.weight.detach().clone()
    for done, window in enumerate(windows(3), 1):
        backward(model, window)
        optimizer.step()
        optimizer.zero_grad()
        average.lerp_(model.head.weight.detach(), 1 - min(0.7, (1 + done) / (10 + done)))
    hooks = [{"type": "EMAHook", "decay": 0.7, "decay_warmup": True}]
    assert_bits_and_resume(tmp_path, model, lambda *given: job(*given, hooks=hooks))
    torch.testing.assert_close(
        torch.load(tmp_path / "stopped/epoch_3.pth", map_location=DEVICE)["head.weight"], average
    )


def test_an_average_can_teach_inside_a_step_in_mixed_precision():
    class Taught(EpochBasedTrainer):
        def train_step(self, model, inputs):
            first = model(*inputs)
            with self.scored_weights() as teacher:
                taught = teacher(*inputs)["logits"]
                assert torch.equal(taught, copy.deepcopy(teacher)(*inputs)["logits"])
            assert torch.equal(model(*inputs)["logits"], first["logits"])
            assert not self.updates or not torch.equal(taught, first["logits"])
            return first

    model = {"type": "jobs.Net", "dropout": 0.0, "norm": False}
    (trainer := job("run", kind=Taught, model=model, hooks=[EMA], precision="bf16", max_epochs=1)).train()
    assert trainer.updates == 10


def test_a_program_that_switches_the_optimizer_itself_has_the_bits_of_one_that_does_not(tmp_path):
    class Switch(Hook):
        def before_val(self, trainer):
            trainer.optimizer.eval()

        def after_val(self, trainer):
            trainer.optimizer.train()

    model, _ = by_hand()
    assert_bits_and_resume(tmp_path, model, lambda *given: job(*given, Switch(), optimizer=LOSSY))
