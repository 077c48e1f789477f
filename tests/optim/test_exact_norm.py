"""The norm by which a global batch is clipped."""

import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from engine.distributed.world import World
from engine.optim.clipping import GradClip
from engine.optim.exact_norm import exact_norm


class Operations(TorchDispatchMode):
    """Lists the operations that a GPU would launch a kernel for, which a view is not."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names += [] if function.is_view else [str(function)]
        return function(*args, **kwargs or {})


def test_clipping_the_148_tensors_of_a_gpt_takes_40_operations_at_most():
    parameters = [nn.Parameter(torch.zeros(shape)) for shape in [(32, 96), (96,), (32,), (128, 32)] * 37]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    with Operations() as operations:
        norm = GradClip(max_norm=1).apply(parameters, World())
    assert norm.item() == pytest.approx(math.sqrt(sum(each.numel() for each in parameters)))
    assert len(operations.names) <= 40


def by_python_integers(tensors, norm_type):
    """The definition, tensor by tensor, with sums that can't overflow."""
    norms = []
    for tensor in tensors:
        values = tensor.flatten().float()
        scale = 2 ** (40 / norm_type) / (values.abs().max() if len(values) else torch.zeros(())).clamp(min=1e-25)
        terms = (values * scale).abs() if norm_type == 1 else (values * scale).square()
        norms.append(torch.tensor(float(sum(terms.long().tolist())), dtype=torch.float64) ** (1 / norm_type) / scale)
    return torch.linalg.vector_norm(torch.stack(norms), norm_type).float()


@pytest.mark.parametrize("norm_type", [1.0, 2.0])
def test_the_norm_does_not_depend_on_how_the_tensors_fall_into_blocks_and_groups(norm_type):
    generator = torch.Generator().manual_seed(0)
    lengths = [0, 1, 1023, 1024, 1025, 700_000, 2**20 + 5, 3]
    tensors = [torch.randn(length, generator=generator) * 10.0**index for index, length in enumerate(lengths)]
    tensors[2] = tensors[2].bfloat16()
    assert exact_norm(tensors, norm_type, World()).item() == by_python_integers(tensors, norm_type).item()
