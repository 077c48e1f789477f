"""Restores an optimizer from its record, which may be of a run with other layers, groups or ranks.

`optimizer_record.py` describes the record. Three kinds are read:

- Our own, keyed by parameter name. Each parameter that still exists gets its state, and the rest start afresh.
- Our own with a `whole` state dict in the optimizer's private layout. That needs the very same parameters.
- Another trainer's, which has no `type` and is keyed by position. `optimizer_positions.py` finds the names.

A difference that our own record can account for gives a remark. One that could put state on the wrong parameter is an
error.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch.optim import Optimizer

from ...errors import CheckpointError, first_few
from ...optim import kinds
from ...torch_private import loads_as_torch_does
from ...trees import map_leaves
from ...wrappers import is_sharded
from ..format import forms
from ..format.encoding import decode, encode
from ..format.forms import Forms
from ..format.objects import ObjectDecoder
from ..format.shards import Scattered, copy_into
from .optimizer_positions import WEIGHTS_ALONE, name_positions
from .optimizer_record import RECORD_KEYS, Member, Parameters, encoded_record, indices_in, members_of, type_of
from .parts import SavedState

Record = Mapping[str, Any]


def name_parameters(
    saved: SavedState, key: str, optimizer: Optimizer, parameters: Parameters, *, by_rules: bool = False
) -> None:
    """If the record `key` is another trainer's, work out which parameters it is of. The optimizer is not changed.

    Call it before `restore_optimizer`. `by_rules` says that the config has made the optimizer's groups. Raises
    CheckpointError if the record can't be matched to `optimizer`.
    """
    record = saved.shared["optimizers"][key]
    if not _is_other_kind(optimizer, record) and not _is_by_name(record):
        name_positions(optimizer, record, parameters, saved.shared.get("key_order", ()), by_rules=by_rules)


def restore_optimizer(saved: SavedState, key: str, optimizer: Optimizer, parameters: Parameters) -> list[str]:
    """Load the record that `saved` calls `key` into `optimizer`. `parameters` are the model's, by name.

    Returns a remark for each thing that did not carry over. Raises CheckpointError if the state can't be matched to the
    parameters.
    """
    record = saved.shared["optimizers"][key]
    if _is_other_kind(optimizer, record):
        for layer in kinds.layers(optimizer):
            kinds.states(layer).clear()
        kind, package = type_of(optimizer)
        now = f"{package}'s {kind}" if kind == record["type"] else kind
        return [f"the optimizer is now {now}, not {record['type']}, so it starts without state"]
    if _is_by_name(record):
        _add_missing_groups(optimizer, decode(record["param_groups"]), parameters)
    members = members_of(optimizer, parameters)
    for name, parameter, _ in members:
        value = record.get("outside", {}).get(name)
        if value is not None and value.shape == parameter.shape:
            copy_into(parameter, value)
    values = _Values(optimizer, members, saved)
    if "whole" in record:
        _check_same_members(record, members)
        _load_into(optimizer, values.take(record["whole"]), know_devices=saved.forms.know_devices)
        return []

    # Build a state dict of torch's layout for the optimizer as it is now. Under ZeRO that is for the optimizer inside,
    # and has the states of this rank's parameters alone.
    holder = kinds.own_share(optimizer) or optimizer
    packed = holder.state_dict()
    states = {name: (state, saved.forms) for name, state in record["state"].items()} | saved.shares(key)
    if not _is_by_name(record):
        listed = [name for group in record["param_groups"] for name in group.get("param_names") or ()]
        names = dict(zip(_keys(record), listed, strict=True))
        states = {names.get(position, position): state for position, state in states.items()}
    state, lost = _states_by_index(optimizer, packed, record, states, members, values)
    remarks = [f"the saved optimizer state fits no parameter for {first_few(map(str, lost))}"] if lost else []

    order = matching_groups(optimizer, record, parameters)
    saved_groups = len(values.take(record["param_groups"]))
    if saved_groups != len(order) and ("type" in record or None in order):
        remarks.append(f"the optimizer has {len(order)} parameter groups, not {saved_groups}")
    elif None in order:
        remarks.append("the optimizer groups its parameters in another way than the file, so it keeps its own settings")
    settings = []
    for own, at in zip(optimizer.param_groups, order, strict=True):
        # Each takes its own copy, since several may come from one and an optimizer may change its tensors in place.
        group = own if at is None else values.take(record["param_groups"])[at]
        settings.append({name: value for name, value in group.items() if name not in ("params", "param_names")})

    groups = [own | each for own, each in zip(packed["param_groups"], settings, strict=True)]
    rest = {name: values.take(value) for name, value in record.items() if name not in RECORD_KEYS}
    _load_into(holder, {**rest, "state": state, "param_groups": groups}, know_devices=saved.forms.know_devices)
    if holder is not optimizer:  # The outer groups are the ones that count.
        before = [dict(group) for group in optimizer.param_groups]
        for group, each in zip(optimizer.param_groups, settings, strict=True):
            group.update(each)
        _keep_choices(optimizer, before)
    return remarks


def matching_groups(optimizer: Optimizer, record: Record, parameters: Parameters) -> list[int | None]:
    """For each of the optimizer's groups, the place in `record` of the one whose values it goes on with, if any.

    In our own record that is the group which most of its parameters come from. Another trainer's file does not say
    which settings the user has changed, so there it must be that all groups have the same parameters, in any order.
    """
    groups = decode(record["param_groups"])
    members = members_of(optimizer, parameters)
    ours: list[set[str]] = [set() for _ in optimizer.param_groups]
    for each in members:
        ours[each.group].add(each.name)
    in_place: list[int | None] = [at if len(groups) == len(ours) else None for at in range(len(ours))]
    if "type" in record:
        shared = [[len(names.intersection(group["params"])) for group in groups] for names in ours]
        return [counts.index(max(counts)) if any(counts) else at for counts, at in zip(shared, in_place, strict=True)]
    theirs = [set(group.get("param_names", ())) for group in groups]
    named = set().union(*theirs)
    if not named or not named <= set().union(*ours) or [names & named for names in ours] == theirs:
        return in_place
    is_same = all(names & named in theirs for names in ours)
    return [theirs.index(names & named) if is_same else None for names in ours]


def follow_parameters(optimizer: Optimizer, parameters: Parameters) -> None:
    """Move the state of an optimizer whose parameters have been moved to another device.

    The state is recorded and restored, since a restore knows where each of its tensors belongs.
    """
    if kinds.own_share(optimizer) is not None:
        return
    record = {"optimizers": {"": encode(encoded_record(optimizer, parameters, "")[0])}}
    # As if it had been saved on another kind of device, so that each tensor follows its parameter.
    state = {**record, forms.KEY: forms.describe(record, torch.device("meta"))}
    restore_optimizer(SavedState(state, 0, next(iter(parameters.values())).device), "", optimizer, parameters)


def _states_by_index(
    optimizer: Optimizer, packed: Any, record: Record, states: dict[Any, Any], members: list[Member], values: _Values
) -> tuple[dict[Any, Any], list[Any]]:
    """The saved `states` under their parameters' keys in the live state dict `packed`, and the names that fit none.

    `states` has each saved state by parameter name, still encoded, together with the forms of the rank that saved it.
    """
    holder = kinds.own_share(optimizer) or optimizer
    indices = indices_in(packed, holder)
    if indices is None:
        raise CheckpointError(
            f"The checkpoint has torch's layout of an optimizer's state, and {type(optimizer).__name__} has another. "
            f"Configure the optimizer that it was saved with, or {WEIGHTS_ALONE}"
        )
    index_of = dict(zip((each for group in holder.param_groups for each in group["params"]), indices, strict=True))
    listed = {*_keys(record), *(member.name for member in members)}
    loaded = {key: values.take(*state) for key, state in states.items() if key not in listed}  # Of no parameter.
    lost = sorted(states.keys() - loaded.keys() - {member.name for member in members}, key=str)
    for name, parameter, _ in members:
        if name not in states or parameter not in index_of:
            continue
        state, its_forms = states[name]
        if _fits(holder, record, name, state, parameter):
            index = index_of[parameter]
            loaded[index] = values.take_state(state, its_forms, parameter, packed["state"].get(index))
        elif "type" in record:  # The weight has another shape, which `strict=False` has allowed.
            lost.append(name)
        else:
            raise CheckpointError(
                f"The checkpoint's optimizer has its parameters in another order: the state in the place of {name} "
                f"has another shape. Build the optimizer as it was built, or {WEIGHTS_ALONE}"
            )
    return loaded, lost


class _Values:
    """Decodes a record's values into ones that the optimizer may keep.

    An optimizer holds on to the tensors that it is given, so none may be the file's mapped memory. Each is copied, and
    placed and sharded for the present run.
    """

    def __init__(self, optimizer: Optimizer, members: list[Member], saved: SavedState) -> None:
        self._forms = saved.forms
        self._is_torchs = kinds.is_torchs(kinds.own_share(optimizer) or optimizer)
        self._device = members[0].parameter.device
        self._objects = ObjectDecoder(kinds.packages(optimizer), self._device)
        self._sharded = {each.shape: each for _, each, _ in members if is_sharded(each)}
        self._reused: set[int] = set()
        # The parameters that had 16 bits in the saved run and have 32 now, with their types then.
        narrow = saved.shared.get("narrow_weights", {})
        self._widened: dict[torch.Tensor, torch.dtype] = {
            each: narrow[name] for name, each, _ in members if name in narrow and each.dtype is torch.float32
        }

    def take(self, value: Any, forms: Forms | None = None) -> Any:
        """A copy of a value that belongs to no one parameter. `forms` are those of the rank that saved it."""
        return self._objects.decode(value, lambda leaf: self._leaf(leaf, forms or self._forms, None, None))

    def take_state(self, state: Any, forms: Forms, parameter: torch.Tensor, live: Any) -> Any:
        """A copy of one parameter's state. To save memory, the tensors of `live` are filled where they fit."""

        def take(value: Any, spare: Any = None) -> Any:
            return self._objects.decode(value, lambda leaf: self._leaf(leaf, forms, parameter, spare))

        if type(state) is not dict or not isinstance(live, dict) or decode(state).keys() != state.keys():
            return take(state)
        return {key: take(value, self._once(live.get(key), parameter)) for key, value in state.items()}

    def _once(self, live: Any, parameter: torch.Tensor) -> torch.Tensor | None:
        """`live` if it is a tensor that may be overwritten: not the parameter itself, nor one that has been already."""
        if not isinstance(live, torch.Tensor) or live.layout is not torch.strided:
            return None
        address = id(live) if is_sharded(live) else live.data_ptr()
        if address in self._reused or (not is_sharded(live) and address == parameter.data_ptr()):
            return None
        self._reused.add(address)
        return live

    def _leaf(self, value: Any, forms: Forms, parameter: torch.Tensor | None, spare: Any) -> Any:
        """A copy of one saved tensor, in the memory of `spare` if that fits.

        A tensor of its parameter's shape is laid out as that parameter is now. Any other comes back as it was saved,
        and so does another library's unsharded state, whose strides and shared memory may matter.
        """
        if not isinstance(value, (torch.Tensor, Scattered)):
            return value
        like = parameter if parameter is not None else self._sharded.get(value.shape)
        is_dense = isinstance(value, Scattered) or value.layout is torch.strided
        is_alike = like is not None and like.shape == value.shape != () and is_dense and like.layout is torch.strided
        # The state of a widened parameter is widened too. Any other type is the optimizer's own choice.
        dtype = torch.float32 if like is not None and value.dtype is self._widened.get(like) else value.dtype
        follows_layout = self._is_torchs or isinstance(value, Scattered) or is_sharded(like) or not forms.are_known
        if like is not None and is_alike and follows_layout:
            fits = spare is not None and is_sharded(spare) == is_sharded(like) and spare.device == like.device
            is_reusable = fits and (spare.shape, spare.dtype) == (value.shape, dtype)
            target = spare if is_reusable else torch.empty_like(like.detach(), dtype=dtype)
            copy_into(target, value)
            return target
        tensor = forms.revive(value, spare).to(dtype)
        follows = not forms.know_devices and tensor.is_floating_point() and tensor.ndim > 0
        return tensor.to(self._device if parameter is None else parameter.device) if follows else tensor


def _is_other_kind(optimizer: Optimizer, record: Record) -> bool:
    """Whether the user has changed the optimizer. For another trainer's file, which names none, that is an error."""
    kind, package = type_of(optimizer)
    # Switches are left out, as each version of torch adds some.
    defaults = getattr(optimizer, "defaults", {})
    settings = {key for key, value in defaults.items() if not (isinstance(value, bool | None) or callable(value))}
    lacking = sorted(settings - decode(record["param_groups"])[0].keys() - {"lr"})
    if "type" not in record and lacking:
        raise CheckpointError(
            f"The checkpoint's optimizer is no {kind}: it has no {first_few(lacking)}. "
            "Configure the kind that it was saved with, or pass load_all_state=False."
        )
    if record.get("type", kind) != kind:
        return {record["type"], kind} != {"Adam", "AdamW"}
    # Two packages may each have a class of this name.
    return bool(lacking) and record.get("package", None if kind in vars(torch.optim) else package) != package


def _keys(record: Record) -> list[Any]:
    """What the record calls its parameters, in the order of its groups: names, or another trainer's positions."""
    return [key for group in decode(record["param_groups"]) for key in group["params"]]


def _is_by_name(record: Record) -> bool:
    return all(isinstance(key, str) for key in _keys(record))


def _add_missing_groups(optimizer: Optimizer, groups: list[dict[str, Any]], parameters: Parameters) -> None:
    """Bring back the groups that a hook added while the run went on."""
    present = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for group in groups[len(optimizer.param_groups) :]:
        if all(name in parameters and id(parameters[name]) not in present for name in group["params"]):
            optimizer.add_param_group({"params": [parameters[name] for name in group["params"]]})


def _check_same_members(record: Record, members: list[Member]) -> None:
    """Raise CheckpointError unless the optimizer has the record's parameters, in the same order and shapes.

    In a layout of its own, nothing but that order says which state is a parameter's.
    """
    saved = [(name, record["shapes"][name] if "shapes" in record else None) for name in _keys(record)]
    live = [(name, parameter.shape if "shapes" in record else None) for name, parameter, _ in members]
    if saved != live:
        differing = [ours[0] for ours, theirs in zip(live, saved, strict=False) if ours != theirs]
        detail = f"they differ from {differing[0]} on" if differing else f"it had {len(saved)}, not {len(live)}"
        raise CheckpointError(
            f"The state of {record['type']} has a layout of its own, so it needs the same parameters in the same "
            f"order, but {detail}. Build the optimizer as it was built, or {WEIGHTS_ALONE}"
        )


def _fits(optimizer: Optimizer, record: Record, name: str, state: Any, parameter: torch.Tensor) -> bool:
    """Whether the `state` that was saved for `name` is for a parameter of this one's shape."""
    if not kinds.is_torchs(optimizer):
        return bool(record.get("shapes", {}).get(name, parameter.shape) == parameter.shape)
    # In torch's optimizers a state has its parameter's shape, or 1 along a factored axis.
    shapes = [value.shape for value in state.values() if getattr(value, "shape", ())]
    return all(
        len(shape) == parameter.ndim and all(size in (1, own) for size, own in zip(shape, parameter.shape, strict=True))
        for shape in shapes
    )


# Calling `load_state_dict`, and taking back what torch does to the state on the way
#
# torch casts each tensor to its parameter's type and device, which spoils fp32 master weights, 8-bit state and counts.
# It also takes from the file how a step is computed, which is the running program's choice.

# The settings that say how a step is computed, and not what it computes.
_SWITCHES = ("fused", "foreach", "capturable", "differentiable")
# The numbers in the state of torch's optimizers. They are on the CPU, unless a kernel reads them.
_NUMBERS = ("step", "mu_product", "eta", "mu")


def _load_into(optimizer: Optimizer, given: Any, *, know_devices: bool) -> None:
    """Load the state dict `given`, whose tensors the optimizer may keep.

    With `know_devices`, those tensors are where they belong already. Otherwise they stay where torch puts them.
    """
    before = [dict(group) for group in optimizer.param_groups]
    sharers = [layer for layer in kinds.layers(optimizer) if layer.param_groups is optimizer.param_groups]
    if kinds.is_torchs(optimizer) and "param_groups" in given:
        for group, live in zip(given["param_groups"], before, strict=True):
            group |= {key: live[key] for key in _SWITCHES if key in live}
    state = map_leaves(lambda leaf: leaf, given)  # The optimizer may take the containers apart.
    for group in state["param_groups"] if loads_as_torch_does(optimizer) else ():
        group["params"] = _Indices(group["params"])
    optimizer.load_state_dict(state)
    if vars(optimizer).get("param_groups") is not None and len(sharers) > 1:
        optimizer.param_groups = sharers[-1].param_groups  # torch has given the wrapped one a new list.
    _keep_choices(optimizer, before)
    if kinds.is_torchs(optimizer):
        _put_back_numbers(optimizer, given)
    else:
        dtypes = {parameter.dtype for group in optimizer.param_groups for parameter in group["params"]}
        _put_back(given, optimizer.state_dict(), dtypes, know_devices)
    for layer in filter(kinds.is_torchs, kinds.layers(optimizer)):
        _place_numbers(layer)


class _Indices(list[Any]):
    """A group's parameters. torch searches them for each tensor of the state, which in a list takes quadratic time."""

    @cached_property
    def _members(self) -> set[Any]:
        return set(self)

    def __contains__(self, index: object) -> bool:
        return index in self._members


def _keep_choices(optimizer: Optimizer, before: list[dict[str, Any]]) -> None:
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
