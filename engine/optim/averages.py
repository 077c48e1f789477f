"""Moving averages of the trained weights, by the names of their parameters."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import nn

from ..wrappers import named_parameters


@dataclass
class Averages:
    """Owns the averaged parameters, by name. They are None unless a hook, such as EMAHook, keeps them up to date."""

    evaluation_weights: dict[str, torch.Tensor] | None = None
    # The names that each parameter had at the last look. The trainer has this field too, hence its own name.
    _engine_names: dict[torch.Tensor, list[str]] = field(default_factory=dict)


def follow_names(averages: Averages, model: nn.Module) -> None:
    """Move each average to the names that its parameter has now. Pruning, for one, renames a parameter."""
    if (weights := averages.evaluation_weights) is None:
        return
    names: dict[torch.Tensor, list[str]] = {}
    for name, parameter in named_parameters(model, aliases=True).items():
        names.setdefault(parameter, []).append(name)
    moved: dict[str, torch.Tensor] = {}
    for tensor, old in averages._engine_names.items():
        if old[0] in weights and names.get(tensor, old) != old:
            moved |= dict.fromkeys(names[tensor], weights[old[0]])
            for name in old:
                weights.pop(name, None)
    weights |= moved
    averages._engine_names = names


def names_in(averages: Averages) -> dict[torch.Tensor, list[str]]:
    """The keys of each parameter's average, as of the last `follow_names`."""
    return averages._engine_names
