"""How an optimizer's state is stored. `optimizers.py` reads it back.

Where `state_dict` has torch's layout, the state is keyed by parameter name: by position, reordered layers would swap
their state. Any other layout is stored as it is. The record of one optimizer has these keys:

- `state`: each parameter's state, by name. Under ZeRO it is empty, and each rank saves its share apart.
- `whole`: only for another layout, the state dict itself.
- `param_groups`: each group's settings, and the names of its parameters.
- `type` and `package`: the optimizer's class, so that a change of optimizer is noticed.
- `outside`: the values of parameters that are not the model's.
- `shapes`: only for optimizers that are not torch's, each parameter's shape.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from ...optim import kinds
from ..format.encoding import encode
from ..format.objects import ObjectEncoder
from .parts import CapturedState

Parameters = Mapping[str, nn.Parameter]

# The record's own keys. All others are from `state_dict`.
RECORD_KEYS = ("state", "param_groups", "type", "package", "outside", "shapes")


class Member(NamedTuple):
    """A parameter of an optimizer, with its name in the model and the index of its group."""

    name: str
    parameter: nn.Parameter
    group: int


def members_of(optimizer: Optimizer, parameters: Parameters) -> list[Member]:
    """The optimizer's parameters in its own order. One that is not in `parameters` is named by its position."""
    names = {id(parameter): name for name, parameter in parameters.items()}
    listed = [(parameter, at) for at, group in enumerate(optimizer.param_groups) for parameter in group["params"]]
    return [
        Member(names.setdefault(id(parameter), f"<outside the model: {position}>"), parameter, at)
        for position, (parameter, at) in enumerate(listed)
    ]


def indices_in(packed: Any, optimizer: Optimizer) -> list[int] | None:
    """Each parameter's key in `packed`, if that is a state dict of torch's layout for `optimizer`. Else None."""
    if not isinstance(packed, Mapping) or not isinstance(packed.get("state"), Mapping):
        return None
    groups = packed.get("param_groups")
    if not isinstance(groups, list) or any(key in packed for key in RECORD_KEYS[2:]):
        return None
    listed = [group.get("params") if isinstance(group, Mapping) else None for group in groups]
    sizes = [len(each) if isinstance(each, list) else None for each in listed]
    if sizes != [len(group["params"]) for group in optimizer.param_groups]:
        return None
    indices = [index for each in listed for index in each or ()]
    return indices if all(type(index) is int for index in indices) else None


def type_of(optimizer: Optimizer) -> tuple[str, str]:
    """The name of the optimizer's class, and the package of that. Under ZeRO it is the optimizer inside."""
    kind = type(kinds.own_share(optimizer) or optimizer)
    return kind.__name__, kind.__module__.partition(".")[0]


def _record_of(optimizer: Optimizer, parameters: Parameters) -> dict[str, Any]:
    """The record with the live values, not yet encoded. Under ZeRO, `state` is this rank's share."""
    members = members_of(optimizer, parameters)
    share = kinds.own_share(optimizer)
    record: dict[str, Any]
    groups = optimizer.param_groups
    if share is not None:
        record = {"state": {name: share.state[each] for name, each, _ in members if each in share.state}}
    else:
        packed = optimizer.state_dict()
        state = _by_name(packed, optimizer, members)
        record = {"state": {}, "whole": packed} if state is None else {**packed, "state": state}
        groups = record.get("param_groups", groups)
    names: list[list[str]] = [[] for _ in groups]
    for member in members:
        names[member.group].append(member.name)
    record["param_groups"] = [{**group, "params": each} for group, each in zip(groups, names, strict=True)]
    record["type"], record["package"] = type_of(optimizer)
    # No model file has these, such as a learned temperature.
    record["outside"] = {name: parameter for name, parameter, _ in members if name not in parameters}
    if not kinds.is_torchs(share or optimizer):  # Its state does not show which shape it is for.
        record["shapes"] = {name: parameter.shape for name, parameter, _ in members}
    return record


def _by_name(packed: Any, optimizer: Optimizer, members: list[Member]) -> dict[Any, Any] | None:
    """The state in `packed` with names for indices, or None if it has a layout of its own.

    What belongs to no parameter, such as a count of steps, keeps its key.
    """
    indices = indices_in(packed, optimizer)
    if indices is None or "whole" in packed or kinds.has_flat_state(optimizer):
        return None
    name_of = {index: member.name for index, member in zip(indices, members, strict=True)}
    others = packed["state"].keys() - name_of.keys()
    if not others.isdisjoint(name_of.values()) or not all(type(key) is str for key in others):
        return None
    return {name_of.get(key, key): state for key, state in packed["state"].items()}


def encoded_record(optimizer: Optimizer, parameters: Parameters, key: str) -> tuple[dict[str, Any], bool]:
    """The optimizer's record as data, and whether it holds objects of classes from the optimizer's own package.

    The tensors are the live ones. `key` is the optimizer's name, for messages about a value that can't be saved.
    """
    record = _record_of(optimizer, parameters)
    if kinds.is_torchs(optimizer) and not kinds.packages(optimizer):
        return record, False  # It is encoded with the rest of the state, and one walk is enough.
    for group in record["param_groups"]:  # A function among the settings is the program's, and stays as it is.
        for setting in [setting for setting, value in group.items() if callable(value)]:
            del group[setting]
    objects = ObjectEncoder(kinds.packages(optimizer))
    return encode(record, ("optimizers", key), objects), objects.was_needed


def capture_optimizer(state: CapturedState, key: str, optimizer: Optimizer, parameters: Parameters) -> None:
    """Add the record of `optimizer` to `state`, under the name `key`. `parameters` are the model's, by name."""
    record, has_objects = encoded_record(optimizer, parameters, key)
    if kinds.own_share(optimizer) is not None:
        state.add_share(key, record["state"])
        record["state"] = {}
    if has_objects or "whole" in record:
        state.need_format(2)
    state.shared.setdefault("optimizers", {})[key] = record
