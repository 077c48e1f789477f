"""Optimizer state keyed by parameter name. By position, reordered layers would swap their moments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ...errors import CheckpointError, first_few
from ...wrappers import is_sharded
from ..format.encoding import decode
from ..format.shards import Scattered, copy_into, owned

Parameters = Mapping[str, nn.Parameter]


def optimizer_state(optimizer: Optimizer, parameters: Parameters) -> dict[str, Any]:
    packed = optimizer.state_dict()
    members = _members(optimizer, packed, parameters)
    name_of = {index: name for index, name, _ in members}
    return {
        **packed,
        "state": {name_of.get(index, index): state for index, state in packed["state"].items()},
        "param_groups": [
            {**group, "params": [name_of[index] for index in group["params"]]} for group in packed["param_groups"]
        ],
        "type": type(optimizer).__name__,
        # No model file has these, such as a learned temperature.
        "outside": {name: parameter for _, name, parameter in members if name not in parameters},
    }


def load_optimizer_state(optimizer: Optimizer, saved: Mapping[str, Any], parameters: Parameters) -> list[str]:
    """Copy `saved` into the optimizer's own tensors. Returns a remark for each thing that did not carry over."""
    groups, states = decode(saved["param_groups"], owned), saved["state"]
    kind = type(optimizer).__name__
    if saved.get("type", kind) != kind and {saved["type"], kind} != {"Adam", "AdamW"}:
        optimizer.state.clear()
        return [f"the optimizer is now {kind}, not {saved['type']}, so it starts without state"]
    _check_kind(optimizer, saved, groups)
    _add_missing_groups(optimizer, groups, parameters)
    packed = optimizer.state_dict()
    members = _members(optimizer, packed, parameters)
    keys = _keys(groups)
    if not all(isinstance(key, str) for key in keys):
        states = _by_name(states, keys, members)
    remarks, loaded, misfits = [], {}, []
    for index, name, parameter in members:
        if (value := saved.get("outside", {}).get(name)) is not None and value.shape == parameter.shape:
            copy_into(parameter, value)
        if name not in states:
            continue
        if any(_misfits(value, parameter) for value in states[name].values()) and kind in vars(torch.optim):
            misfits.append(name)
            continue
        live = packed["state"].get(index, {})
        loaded[index] = {key: _materialize(value, live.get(key), parameter) for key, value in states[name].items()}
    if lost := misfits + sorted(states.keys() - {name for _, name, _ in members}, key=str):
        remarks.append(f"the saved optimizer state fits no parameter for {first_few(map(str, lost))}")
    if len(groups) != len(packed["param_groups"]):
        remarks.append(f"the optimizer has {len(packed['param_groups'])} parameter groups, not {len(groups)}")
        groups = packed["param_groups"]
    merged = [
        {**own, **{key: value for key, value in group.items() if key != "param_names"}, "params": own["params"]}
        for own, group in zip(packed["param_groups"], groups, strict=True)
    ]
    rest = {
        key: decode(value, owned)
        for key, value in saved.items()
        if key not in ("state", "param_groups", "type", "outside")
    }
    optimizer.load_state_dict({**rest, "state": loaded, "param_groups": merged})
    if kind not in vars(torch.optim):  # torch has cast fp32 master weights and 8-bit moments to the parameter's type.
        for index, _, parameter in members:
            for key, value in loaded.get(index, {}).items():
                if isinstance(value, torch.Tensor) and value.shape == parameter.shape != ():
                    optimizer.state[parameter][key] = value
    return remarks


def check_optimizer_state(optimizer: Optimizer, saved: Mapping[str, Any], parameters: Parameters) -> None:
    """Raise what loading `saved` would, and change nothing."""
    groups = decode(saved["param_groups"])
    _check_kind(optimizer, saved, groups)
    if not all(isinstance(key, str) for key in _keys(groups)):
        _by_name({}, _keys(groups), _members(optimizer, optimizer.state_dict(), parameters))


def _check_kind(optimizer: Optimizer, saved: Mapping[str, Any], groups: list[dict[str, Any]]) -> None:
    # Another trainer's file names no type. Switches are left out, as each version of torch adds some.
    settings = {key for key, value in optimizer.defaults.items() if not isinstance(value, (bool, type(None)))}
    if "type" not in saved and (lacking := sorted(settings - groups[0].keys() - {"lr"})):
        raise CheckpointError(
            f"The checkpoint's optimizer is no {type(optimizer).__name__}: it has no {first_few(lacking)}. "
            "Configure the kind that it was saved with, or pass load_all_state=False."
        )


def _keys(groups: list[dict[str, Any]]) -> list[Any]:
    return [key for group in groups for key in group["params"]]


def _members(optimizer: Optimizer, packed: Mapping[str, Any], parameters: Parameters) -> list[tuple[int, str, Any]]:
    """Each parameter's index in torch's state dict, its name, and itself."""
    names = {id(parameter): name for name, parameter in parameters.items()}
    return [
        (index, names.get(id(parameter), f"<outside the model: {index}>"), parameter)
        for group, indices in zip(optimizer.param_groups, packed["param_groups"], strict=True)
        for index, parameter in zip(indices["params"], group["params"], strict=True)
    ]


def _add_missing_groups(optimizer: Optimizer, groups: list[dict[str, Any]], parameters: Parameters) -> None:
    """Bring back the groups that a hook added while the run went on."""
    present = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for group in groups[len(optimizer.param_groups) :]:
        if all(name in parameters and id(parameters[name]) not in present for name in group["params"]):
            optimizer.add_param_group({"params": [parameters[name] for name in group["params"]]})


def _by_name(states: Mapping[Any, Any], keys: list[Any], members: list[tuple[int, str, Any]]) -> dict[str, Any]:
    """Other trainers key the state by position, and many of them leave frozen parameters out."""
    for candidates in (members, [member for member in members if member[2].requires_grad]):
        if len(candidates) == len(keys):
            return {name: states[key] for key, (_, name, _) in zip(keys, candidates, strict=True) if key in states}
    raise CheckpointError(
        f"The checkpoint's optimizer has {len(keys)} parameters and this one has {len(members)}. "
        "Pass load_all_state=False to take the weights alone."
    )


def _misfits(value: Any, parameter: torch.Tensor) -> bool:
    """In torch's optimizers a state has its parameter's shape, or 1 along a factored axis."""
    shape = getattr(value, "shape", ())
    pairs = zip(shape, parameter.shape, strict=False)
    return len(shape) > 0 and (len(shape) != parameter.ndim or any(size not in (1, own) for size, own in pairs))


def _materialize(value: Any, live: Any, parameter: torch.Tensor) -> Any:
    """The optimizer keeps the tensors that it is given, so they must not be the file's."""
    if not isinstance(value, (torch.Tensor, Scattered)) or value.shape != parameter.shape or not parameter.ndim:
        return decode(value, owned)
    if isinstance(value, torch.Tensor) and value.layout is not torch.strided:
        return value.clone()
    reusable = (
        isinstance(live, torch.Tensor) and live.shape == value.shape and is_sharded(live) == is_sharded(parameter)
    )
    target = live if reusable and live.dtype == value.dtype else torch.empty_like(parameter.detach(), dtype=value.dtype)
    copy_into(target, value)
    return target
