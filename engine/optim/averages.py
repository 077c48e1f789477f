"""Weights that stand in for the trained ones in an evaluation and in the model file."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import nn

from ..wrappers import local, named_parameters


@dataclass
class Averages:
    """Owns the averaged parameters, by name. They are None unless a hook, such as EMAHook, keeps them up to date."""

    evaluation_weights: dict[str, torch.Tensor] | None = None


def swap(averages: Averages, model: nn.Module) -> None:
    """Exchange the averages with the model's parameters. A second call undoes it."""
    if not (weights := averages.evaluation_weights):
        return
    with torch.no_grad():
        for name, parameter in named_parameters(model).items():
            if name in weights:
                live, average = local(parameter), local(weights[name])
                kept = live.clone()
                live.copy_(average)
                average.copy_(kept)
