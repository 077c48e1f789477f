"""Whatever takes a batch back takes all of it back: buffers, extra state and attributes, in the model and the loss."""

import gc
import math
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from engine import EpochBasedTrainer, Hook


class Counting(nn.Module):
    """Counts its calls in every place where a module can keep a number."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)
        self.register_buffer("in_buffer", torch.zeros((), dtype=torch.long))
        self.extra = {"calls": 0}
        self.in_attribute = 0
        self.in_list = []
        self.in_tensor = torch.zeros(())
        self.in_array = np.zeros(1)
        self.generator = random.Random(0)

    def forward(self, x):
        self.in_buffer += 1
        self.extra["calls"] += 1
        self.in_attribute += 1
        self.in_list.append(self.generator.random())
        self.in_tensor += 1
        self.in_array += 1
        return self.layer(x)

    def get_extra_state(self):
        return dict(self.extra)

    def set_extra_state(self, state):
        self.extra = dict(state)

    def counts(self):
        places = (self.in_buffer, self.extra["calls"], self.in_attribute, len(self.in_list), self.in_tensor)
        return {int(count) for count in (*places, self.in_array[0])}


def eight_batches(poisoned=None):
    """Of two samples each. The batch `poisoned` has a target that is NaN."""
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(16, 4, generator=generator), torch.randn(16, 1, generator=generator)
    if poisoned is not None:
        y[2 * poisoned] = math.nan
    return list(zip(x, y, strict=True))


def trained(folder, model, data, *callbacks, loss="MSELoss", options=None, dataloader=None, **train):
    train |= {
        "max_epochs": 1,
        "optimizer": {"type": "SGD", "lr": 0.01, "options": options or {}},
        "dataloader": {"batch_size_per_gpu": 2, "shuffle": False, **(dataloader or {})},
    }
    cfg = {"loss": {"type": loss}, "train": train}
    trainer = EpochBasedTrainer(model, cfg=cfg, train_dataset=data, callbacks=callbacks, work_dir=folder, device="cpu")
    trainer.train()
    return trainer


SKIP = {"type": "NonFiniteHook", "action": "skip"}
WAYS = {
    "a skipped window": (7, 4, {"hooks": [SKIP]}),
    "a skipped window of two batches": (6, 4, {"hooks": [SKIP], "options": {"cumulative_iters": 2}}),
    "a dropped window": (7, 4, {"hooks": ["RollbackHook"]}),
    "a dropped window of two batches": (6, 5, {"hooks": ["RollbackHook"], "options": {"cumulative_iters": 2}}),
    "a closure": (8, None, {"options": {"closure": True}}),
    "a closure over two batches": (8, None, {"options": {"closure": True, "cumulative_iters": 2}}),
    "a global batch": (2, None, {"dataloader": {"global_batch_size": 8}}),
    "a global batch with a closure": (2, None, {"dataloader": {"global_batch_size": 8}, "options": {"closure": True}}),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_place_counts_the_batches_that_were_kept(tmp_path, way):
    expected, poisoned, settings = WAYS[way]
    trained(tmp_path, model := Counting(), eight_batches(poisoned), **settings)
    assert model.counts() == {expected}
    fresh = random.Random(0)
    assert model.in_list == [fresh.random() for _ in range(expected)]


class ScaledByRunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.ones(()))

    def forward(self, output, target):
        loss = nn.functional.mse_loss(output, target)
        self.mean.lerp_(loss.detach(), 0.1)
        return loss / self.mean.clone()


def test_a_skipped_batch_leaves_nothing_in_the_loss(tmp_path):
    def weights_after(name, data):
        torch.manual_seed(0)
        trainer = trained(tmp_path / name, model := nn.Linear(4, 1), data, loss=ScaledByRunningMean, hooks=[SKIP])
        return trainer.updates, model.weight.tolist()

    healthy = eight_batches()
    updates, weights = weights_after("skipped", eight_batches(poisoned=2))
    assert updates == 7
    assert (updates, weights) == weights_after("without it", healthy[:4] + healthy[6:])


class SetsOnce(Hook):
    """Remembers in a plain attribute that it has changed the model, in the very iteration that trains nothing."""

    has_set = False

    def before_train_iter(self, trainer):
        if trainer.iter >= 4 and not self.has_set:
            self.has_set = True
            trainer.model.temperature = 0.5


@pytest.mark.parametrize("hook", [SKIP, "RollbackHook"])
def test_what_a_hook_sets_on_the_model_outlasts_a_window_that_trains_nothing(tmp_path, hook):
    trained(tmp_path, model := Counting(), eight_batches(poisoned=4), SetsOnce(), hooks=[hook])
    assert (model.temperature, model.counts()) == (0.5, {7})


class Block(nn.Module):
    def __init__(self, note):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.layer.register_forward_hook(lambda layer, inputs, output: note(inputs[0], output))

    def forward(self, x):
        return self.layer(x).tanh().float()


class CountsOutputs(Hook):
    def __init__(self):
        self.references = []
        self.alive = []

    def note(self, *tensors):
        self.references += map(weakref.ref, tensors)

    def before_train_iter(self, trainer):
        trainer.train_outputs = {}
        self.alive.append(sum(reference() is not None for reference in self.references))


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("param_dtype", [None, "bf16"])
def test_no_output_of_a_finished_step_waits_for_the_garbage_collector(tmp_path, recomputes, param_dtype):
    counter = CountsOutputs()
    model = nn.Sequential(*[Block(counter.note) for _ in range(32)], nn.Linear(4, 1))
    settings = {"precision": "bf16", "parallel": {"param_dtype": param_dtype}, "activation_checkpointing": recomputes}
    gc.disable()
    try:
        trained(tmp_path, model, eight_batches(), counter, **settings)
    finally:
        gc.enable()
    assert counter.alive == [0] * 8
