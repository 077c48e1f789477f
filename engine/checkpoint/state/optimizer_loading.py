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

_SWITCHES = ("fused", "foreach", "capturable", "differentiable")
# The numbers in the state of torch's optimizers. They are on the CPU, unless a kernel reads them.
_COUNTS, _ON_DEVICE = ("step", "mu_product"), ("eta", "mu")


def load_into(optimizer: Optimizer, given: Any, *, know_devices: bool) -> None:
    """`given` is a state dict that the optimizer may keep. With `know_devices`, its tensors are where they belong."""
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
    """Give the groups back the switches that they had `before`, and their rate's type and device."""
    for group, live in zip(optimizer.param_groups, before, strict=False):
        group.update({key: live[key] for key in _SWITCHES if key in live})
        for key in ("lr", "initial_lr"):
            rate, kept = group.get(key), live.get(key)
            if isinstance(kept, torch.Tensor) and rate is not None:
                group[key] = kept.copy_(rate) if isinstance(rate, torch.Tensor) else kept.fill_(rate)
            elif isinstance(rate, torch.Tensor) and isinstance(kept, float) and kinds.is_torchs(optimizer):
                group[key] = float(rate)


def _put_back_numbers(optimizer: Optimizer, given: Any) -> None:
    """In torch's own optimizers the moments follow their parameter, should its type have changed."""
    for group, listed in zip(optimizer.param_groups, given.get("param_groups", ()), strict=False):
        for parameter, index in zip(group["params"], listed["params"], strict=True):
            state = given["state"].get(index, {})
            for key in (*_COUNTS[1:], *_ON_DEVICE):
                if isinstance(state.get(key), torch.Tensor):
                    optimizer.state[parameter][key] = state[key]


def _place_numbers(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        in_kernel = group.get("fused") or group.get("capturable")
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            follows = in_kernel or "eta" in state
            for key in (*_COUNTS, *_ON_DEVICE):
                if isinstance(number := state.get(key), torch.Tensor):
                    dtype = torch.float32 if group.get("fused") else number.dtype
                    state[key] = number.to(parameter.device if follows else "cpu", dtype)


def _put_back(given: Any, found: Any, dtypes: set[torch.dtype], know_devices: bool) -> Any:
    """The value that belongs where `found` is. A state dict has the live containers, so those are mended in place."""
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
