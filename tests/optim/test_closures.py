"""Optimizers that compute the loss again, against loops written by hand."""

import contextlib

import pytest
import torch
from by_hand import assert_bits_and_resume, backward, fresh, job, windows
from jobs import Net, Probe, assert_same, rows
from pytorch_optimizer import SAM

from engine import ConfigError, EpochBasedTrainer, Hook, rng

LBFGS = {"type": "LBFGS", "lr": 0.1, "max_iter": 3, "history_size": 4}


def by_hand(make_optimizer, factor, **model):
    """Each pass has the first one's dropout and starts from its buffers, and the first one's buffers are kept."""
    optimizer, losses = make_optimizer(model := fresh(**model)), []
    for window in windows(3, factor):
        streams, before = rng.capture(), [each.clone() for each in model.buffers()]
        optimizer.zero_grad()
        losses.append(backward(model, window).item())
        after = [each.clone() for each in model.buffers()]

        def closure(window=window, streams=streams, before=before):
            rng.restore(streams)
            for buffer, value in zip(model.buffers(), before, strict=True):
                buffer.copy_(value)
            optimizer.zero_grad()
            return backward(model, window)

        optimizer.step(closure)
        for buffer, value in zip(model.buffers(), after, strict=True):
            buffer.copy_(value)
    return model, losses


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_lbfgs_gives_the_bits_of_the_loop_in_torchs_manual(tmp_path, search):
    model = fresh(dropout=0.0, norm=False)
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3, history_size=4, line_search_fn=search)
    for [batch] in windows(3):

        def closure(batch=batch):
            optimizer.zero_grad()
            (loss := model(*batch)["loss"]).backward()
            return loss

        optimizer.step(closure)
    settings = {
        "model": {"type": "jobs.Net", "dropout": 0.0, "norm": False},
        "optimizer": {**LBFGS, "line_search_fn": search},
    }
    assert_bits_and_resume(tmp_path, model, lambda *given: job(*given, **settings))


@pytest.mark.parametrize("factor", [1, 2])
def test_a_closure_repeats_the_window_under_the_same_randomness_and_leaves_no_trace(tmp_path, factor):
    model, losses = by_hand(lambda model: torch.optim.LBFGS(model.parameters(), 0.1, 3, history_size=4), factor)
    settings = {"optimizer": {**LBFGS, "options": {"cumulative_iters": factor}}, "logging": {"interval": factor}}
    trainer = assert_bits_and_resume(tmp_path, model, lambda *given: job(*given, **settings))
    assert [row["loss"] for row in rows(trainer.work_dir) if "loss" in row] == pytest.approx(losses, rel=1e-6)
    assert trainer.model.body[1].num_batches_tracked == 30


@pytest.mark.parametrize("factor", [1, 2])
def test_sam_gets_a_closure_by_its_options(tmp_path, factor):
    model, _ = by_hand(lambda model: SAM(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9), factor)
    sam = {"type": "pytorch_optimizer.SAM", "base_optimizer": "SGD", "lr": 0.1, "momentum": 0.9}
    settings = {"optimizer": {**sam, "options": {"closure": True, "cumulative_iters": factor}}}
    assert_bits_and_resume(tmp_path, model, lambda *given: job(*given, **settings))


def test_sam_without_that_option_is_told_of_it():
    with pytest.raises(ConfigError, match=r"options: \{closure: true\}"):
        job("run", optimizer={"type": "pytorch_optimizer.SAM", "base_optimizer": "SGD", "lr": 0.1}).train()


def test_hooks_see_each_batch_and_each_update_once():
    class Counting(Probe):
        steps = 0

        def after_optimizer_step(self, trainer):
            self.steps += 1

    job("run", probe := Counting(), optimizer=LBFGS, max_epochs=1).train()
    assert (probe.iterations, probe.steps) == (list(range(10)), 10)


def test_a_penalty_that_a_hook_adds_is_refused_since_the_closure_would_lose_it():
    class Penalty(Hook):
        PRIORITY = 10

        def after_train_iter(self, trainer):
            trainer.train_outputs["loss"] += trainer.model.head.weight.abs().sum()

    with pytest.raises(ConfigError, match="closure runs train_step alone"):
        job("run", Penalty(), optimizer=LBFGS).train()


def test_a_closure_cannot_share_its_loss():
    optimizers = {"body": {"optimizer": LBFGS}, "head": {"optimizer": {"type": "SGD"}}}
    with pytest.raises(ConfigError, match="can't share its loss"):
        job("run", optimizers=optimizers).train()


@pytest.mark.parametrize("factor", [1, 0])
def test_a_hook_that_changes_the_gradients_is_refused_since_the_closure_does_not(factor):
    class Mask(Hook):
        def before_optimizer_step(self, trainer):
            trainer.model.head.weight.grad.data.mul_(factor)

    trainer = job("run", Mask(), optimizer=LBFGS, max_epochs=1)
    with contextlib.nullcontext() if factor else pytest.raises(ConfigError, match="closure computes them anew"):
        trainer.train()
    assert bool(trainer.updates) == bool(factor)


def test_the_closure_goes_through_an_update_that_a_subclass_overrides():
    class Squaring(EpochBasedTrainer):
        def update(self, loss, *arguments, **options):
            super().update(loss.square(), *arguments, **options)

    class Squared(Net):
        def forward(self, x, y):
            return {"loss": super().forward(x, y)["loss"].square()}

    (by_update := job("update", kind=Squaring, optimizer=LBFGS, max_epochs=1)).train()
    unscored = {"evaluation.metrics": []}
    (by_model := job("model", model={"type": Squared}, optimizer=LBFGS, max_epochs=1, options=unscored)).train()
    assert_same(by_update.model.state_dict(), by_model.model.state_dict())
