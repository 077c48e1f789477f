"""Calls an optimizer's `load_state_dict`, and takes back what torch does to the state on the way.

torch casts each tensor to its parameter's type and device, which spoils fp32 master weights, 8-bit moments and counts.
It also takes from the file how a step is computed, which is the running program's choice.
"""

from __future__ import annotations

from collections import deque
from typing import Any

import torch
from torch.optim import Optimizer

from ...optim import kinds
from ...trees import map_leaves

# The settings that say how a step is computed, and not what it computes.
_SWITCHES = ("fused", "foreach", "capturable", "differentiable")
# The numbers in the state of torch's optimizers. They are on the CPU, unless a kernel reads them.
_NUMBERS = ("step", "mu_product", "eta", "mu")


def load_into(optimizer: Optimizer, given: Any, *, know_devices: bool) -> None:
    """Load the state dict `given`, whose tensors the optimizer may keep.

    With `know_devices`, those tensors are where they belong already. Otherwise they stay where torch puts them.
    """
    before = [dict(group) for group in optimizer.param_groups]
    sharers = [layer for layer in kinds.layers(optimizer) if layer.param_groups is optimizer.param_groups]
    if kinds.is_torchs(optimizer) and "param_groups" in given:
        for group, live in zip(given["param_groups"], before, strict=True):
            group |= {key: live[key] for key in _SWITCHES if key in live}
    optimizer.load_state_dict(map_leaves(lambda leaf: leaf, given))  # It may take the containers apart.
    if vars(optimizer).get("param_groups") is not None and len(sharers) > 1:
        optimizer.param_groups = sharers[-1].param_groups  # torch has given the wrapped one a new list.
    keep_choices(optimizer, before)
    if kinds.is_torchs(optimizer):
        _put_back_numbers(optimizer, given)
    else:
        dtypes = {parameter.dtype for group in optimizer.param_groups for parameter in group["params"]}
        _put_back(given, optimizer.state_dict(), dtypes, know_devices)
    for layer in filter(kinds.is_torchs, kinds.layers(optimizer)):
        _place_numbers(layer)


def keep_choices(optimizer: Optimizer, before: list[dict[str, Any]]) -> None:
    """Give the groups back the switches that they had `before`, and their learning rate's type and device.

    A rate that is a tensor is filled in place, since a compiled or captured step holds on to it.
    """
    for group, live in zip(optimizer.param_groups, before, strict=False):
        group.update({key: live[key] for key in _SWITCHES if key in live})
        for key in ("lr", "initial_lr"):
            rate, kept = group.get(key), live.get(key)
            if isinstance(kept, torch.Tensor) and rate is not None:
                group[key] = kept.copy_(rate) if isinstance(rate, torch.Tensor) else kept.fill_(rate)
            elif isinstance(rate, torch.Tensor) and isinstance(kept, float) and kinds.is_torchs(optimizer):
                group[key] = float(rate)


def _put_back_numbers(optimizer: Optimizer, given: Any) -> None:
    """Undo the cast of the numbers in one of torch's own optimizers.

    The rest of the state is meant to follow its parameter, should the type of that have changed.
    """
    for group, listed in zip(optimizer.param_groups, given.get("param_groups", ()), strict=False):
        for parameter, index in zip(group["params"], listed["params"], strict=True):
            state = given["state"].get(index, {})
            for key in _NUMBERS[1:]:  # torch leaves `step` as it is.
                if isinstance(state.get(key), torch.Tensor):
                    optimizer.state[parameter][key] = state[key]


def _place_numbers(optimizer: Optimizer) -> None:
    """Move the numbers in a torch optimizer's state to the device on which its kind of step expects them."""
    for group in optimizer.param_groups:
        in_kernel = group.get("fused") or group.get("capturable")
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            follows = in_kernel or "eta" in state  # ASGD keeps its numbers with the parameter.
            for key in _NUMBERS:
                number = state.get(key)
                if isinstance(number, torch.Tensor):
                    dtype = torch.float32 if group.get("fused") else number.dtype
                    state[key] = number.to(parameter.device if follows else "cpu", dtype)


def _put_back(given: Any, found: Any, dtypes: set[torch.dtype], know_devices: bool) -> Any:
    """Undo the casts in another library's optimizer, and return the value that belongs where `found` is.

    `given` is what was loaded, and `found` the same place in the state dict afterwards. That has the live containers,
    so they are mended in place. A tensor counts as cast if it now has one of the parameters' `dtypes`.
    """
    if isinstance(given, torch.Tensor) and isinstance(found, torch.Tensor):
        # Another change of type or shape is the optimizer's own doing.
        if given.shape != found.shape or not (found.dtype == given.dtype or found.dtype in dtypes):
            return found
        device = given.device if know_devices else found.device
        return found if (found.dtype, found.device) == (given.dtype, device) else given.to(device)
    if type(given) is not type(found):
        return found
    if isinstance(given, dict):
        for key in given.keys() & found.keys() - {"param_groups", "step"}:
            found[key] = _put_back(given[key], found[key], dtypes, know_devices)
    elif type(given) in (list, tuple, deque) and len(given) == len(found):
        items = [_put_back(*pair, dtypes, know_devices) for pair in zip(given, found, strict=True)]
        if type(given) is not list:
            return tuple(items) if type(given) is tuple else deque(items, given.maxlen)
        found[:] = items
    return given if isinstance(given, str) else found  # torch takes text for a sequence of tensors.
