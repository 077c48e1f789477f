"""Which parameters count as never trained."""

import torch
from torch import nn

from engine.checkpoint.state.frozen_base import FrozenBase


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
