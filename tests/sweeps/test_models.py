"""transformers' architectures against a plain loop: the update on uneven rows, the scores, and a resume."""

import copy
import logging
from pathlib import Path

import pytest
import torch
from jobs import assert_same
from sweeping import sweep
from torch import nn
from torch.utils.data import default_collate

from engine import EpochBasedTrainer, Hook
from engine.diagnosis.splitting import split_update

model_zoo = pytest.importorskip("model_zoo")

ROWS, RATE = 5, 0.01


class Wrapped(nn.Module):
    """A module of the user's, which hands on nothing but the loss."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, **batch):
        return {"loss": self.inner(**batch).loss}


class FirstGradient(Hook):
    gradient = None

    def before_optimizer_step(self, trainer):
        self.gradient = gradient_of(trainer.model) if self.gradient is None else self.gradient


def copy_of(model):
    """Some models keep activations of their last pass, which torch refuses to copy."""
    held = [value for module in model.modules() for value in vars(module).values() if torch.is_tensor(value)]
    return copy.deepcopy(model, {id(each): each.detach().clone() for each in held if not each.is_leaf})


def gradient_of(model):
    parts = [torch.zeros_like(each) if each.grad is None else each.grad for each in model.parameters()]
    return torch.cat([each.to_dense().flatten() for each in parts])


def trainer_for(model, rows, folder, scored_in, window=1, epochs=1, **loader):
    train = {"max_epochs": epochs, "dataloader": {"batch_size_per_gpu": 2, "shuffle": False, **loader}}
    train["optimizer"] = {"type": "SGD", "lr": RATE, "momentum": 0.9, "options": {"cumulative_iters": window}}
    cfg = {"train": train, "evaluation": {"dataloader": {"batch_size_per_gpu": scored_in}, "period": False}}
    data = {"train_dataset": rows, "eval_dataset": rows, "callbacks": FirstGradient()}
    return EpochBasedTrainer(copy_of(model), cfg=cfg, work_dir=folder, device="cpu", **data)


def check(member, folder):
    form, task, model_type = member
    model = model_zoo.build(task, model_type)
    rows = model_zoo.samples(task, model_type, model, ROWS)
    model = model_zoo.with_lora(model, task) if form == "lora" else Wrapped(model) if form == "wrapped" else model
    for module in model.modules():  # Their statistics are those of a batch by design.
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.eval()
    model.zero_grad()

    plain = copy_of(model)
    plain(**default_collate(rows))["loss"].backward()
    expected = gradient_of(plain)
    with torch.no_grad():
        score = copy_of(model).eval()(**default_collate(rows))["loss"].item()

    accumulating = trainer_for(model, rows, Path(folder, "a"), scored_in=2, window=3, epochs=2)
    with_global_batch = trainer_for(model, rows, Path(folder, "b"), scored_in=3, global_batch_size=6)
    is_one_batch = True
    for trainer in (accumulating, with_global_batch):
        is_one_batch &= trainer.evaluate()["val_loss"] == pytest.approx(score, rel=1e-4)
        trainer.train()
        is_one_batch &= bool((trainer.get_hook(FirstGradient)[0].gradient - expected).norm() <= 1e-3 * expected.norm())
    resumed = trainer_for(model, rows, Path(folder, "c"), scored_in=2, window=3, epochs=2)
    resumed.train(Path(folder, "a", "epoch_1"))
    assert_same(resumed.model.state_dict(), accumulating.model.state_dict())
    if is_one_batch:
        return None
    assert not split_update(trainer_for(model, rows, folder, 2, batch_size_per_gpu=ROWS)).is_rounding, "It is silent."
    return "have a loss that depends on the batch, which --dry-run reports"


@pytest.mark.long
@pytest.mark.parametrize("task", model_zoo.MODEL_TYPES)
@pytest.mark.parametrize("form", ["bare", "wrapped", "lora"])
def test_an_architecture_trains_scores_and_resumes_as_in_a_plain_loop(request, monkeypatch, form, task):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    logging.getLogger("engine").setLevel(logging.ERROR)
    members = [(form, *each) for each in model_zoo.architectures() if each[0] == task]
    sweep(request, f"Models, {form}, {task}", members, check, sample=2)
