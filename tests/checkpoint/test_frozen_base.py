"""Which parameters count as never trained."""

import copy

import pytest
import torch
from torch import nn

from engine import CheckpointError, EpochBasedTrainer
from engine.checkpoint.state.frozen_base import FrozenBase
from engine.hooks import LoadCheckpointHook


def after_a_backward_pass(model):
    base = FrozenBase(model)
    model(torch.ones(1, 2)).sum().backward()
    base.note_gradients()
    return base


def test_once_all_parameters_have_had_a_gradient_nothing_is_left_to_watch():
    assert not after_a_backward_pass(nn.Linear(2, 2)).has_untouched


def test_a_frozen_parameter_is_watched_until_it_has_had_a_gradient():
    model = nn.Linear(2, 2)
    model.weight.requires_grad_(False)
    base = after_a_backward_pass(model)
    assert base.has_untouched
    assert base.names() == ["weight"]

    model.weight.requires_grad_(True)
    model(torch.ones(1, 2)).sum().backward()
    base.note_gradients()
    model.weight.requires_grad_(False)
    assert not base.has_untouched
    assert base.names() == []


def test_a_checkpoint_that_is_refused_leaves_its_base_out_of_a_trained_model(tmp_path):
    def trainer(name, *layers, **train):
        train |= {"max_epochs": 1, "optimizer": {"type": "SGD", "lr": 0.1}, "dataloader": {"batch_size_per_gpu": 2}}
        data = [(torch.ones(4), torch.ones(4))] * 4
        cfg = {"loss": "MSELoss", "train": train}
        return EpochBasedTrainer(nn.Sequential(*layers), cfg=cfg, train_dataset=data, work_dir=tmp_path / name)

    torch.save(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).state_dict(), tmp_path / "base.pth")
    frozen = nn.Linear(4, 4).requires_grad_(False)
    adapter = trainer("adapter", frozen, nn.Linear(4, 4), checkpoint={"period": {"trainable_only": True}})
    checkpoint = adapter.train(tmp_path / "base.pth", load_all_state=False).last_checkpoint

    other = trainer("other", nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    other.train()
    trained = copy.deepcopy(other.model.state_dict())
    with pytest.raises(CheckpointError, match="was trained on another base"):
        LoadCheckpointHook.load_checkpoint(checkpoint, other, load_all_state=False, strict=True)
    torch.testing.assert_close(other.model.state_dict(), trained, rtol=0, atol=0)
