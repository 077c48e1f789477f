"""Layers that `torch.nn.utils.prune` has pruned. It replaces `weight` by `weight_orig` and `weight_mask`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from ...wrappers import is_sharded, named_modules


def pruned_only_in(saved: Mapping[str, Any], model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """By key, the parameters that are pruned in a file and not yet in the model: each one's module and name there."""
    keys = {key.removesuffix("_mask") for key in saved if key.endswith("_mask")}
    keys = {key for key in keys if f"{key}_orig" in saved and key not in saved}
    modules = named_modules(model) if keys else []
    return {
        prefix + name: (module, name)
        for prefix, module in modules
        for name, parameter in module._parameters.items()
        if prefix + name in keys and parameter is not None and not is_sharded(parameter)
        if parameter.shape == saved[f"{prefix}{name}_mask"].shape
    }


def as_if_pruned(live: dict[str, Any], saved: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """The model's state dict, with the keys that `prune_like` would give it."""
    for key in pruned_only_in(saved, model):
        live[f"{key}_orig"] = live.pop(key)
        live[f"{key}_mask"] = saved[f"{key}_mask"]
    return live


def prune_like(saved: Mapping[str, Any], model: nn.Module) -> None:
    """Give the model a mask wherever the file has one. Its parameters stay the same objects."""
    from torch.nn.utils import prune

    for module, name in dict.fromkeys(pruned_only_in(saved, model).values()):
        prune.identity(module, name)
