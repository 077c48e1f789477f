"""Gives all ranks the changes that rank 0 has made to some modules since a savepoint.

Rank 0 calls `changes_since`, and the result travels with whatever else the ranks exchange. It describes tensors by
their form alone. A broadcast then brings their values from device to device, so that no rank waits for its GPU.

Whatever a checkpoint could store travels, but for layers and weights. Those, and a function or a file that a forward
pass has made, stay each rank's own.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from ..torch_private import own_parameters
from ..trees import KeyPath, map_leaves
from ..wrappers import is_sharded
from .attributes import Kind, kind_of, name_of_path
from .packing import Names, Packer, Unpacker, UnstorableError
from .savepoint import ContainerCopy, ModuleCopy, Savepoint, ValueCopy, refill, set_items

_ABSENT = object()


@dataclass(frozen=True)
class _Form:
    """Stands for a tensor."""

    shape: torch.Size
    strides: tuple[int, ...]  # A kernel's order of sums may go by them.
    dtype: torch.dtype
    is_cpu: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> _Form:
        return cls(tensor.shape, _strides_of(tensor), tensor.dtype, tensor.is_cpu)

    def empty(self, device: torch.device) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu" if self.is_cpu else device)


# A packed value, in a list that is empty if it can't travel.
_Packed = list[Any]


class _ListEdit(NamedTuple):
    """What has become of a list, a deque or a set. A log that has only grown sends only its end."""

    same: int  # So many of its first items are as they were.
    rest: _Packed


class _DictEdit(NamedTuple):
    """What has become of a mapping."""

    gone: list[_Packed]  # The keys to take out first. Those that have only moved are among them.
    items: list[tuple[_Packed, _Packed]]


@dataclass
class Changes:
    """Rank 0's state, as far as the other ranks can't know it. Each entry is under its path in the modules."""

    edits: dict[KeyPath, _ListEdit | _DictEdit] = field(default_factory=dict)
    values: dict[KeyPath, Any] = field(default_factory=dict)  # Of arrays and generators.
    extra_states: dict[KeyPath, Any] = field(default_factory=dict)
    written: dict[KeyPath, _Form] = field(default_factory=dict)  # The tensors that may have changed in place.


def changes_since(start: Savepoint) -> tuple[Changes, list[torch.Tensor]]:
    """On rank 0: what is different from the time of `start`, and the tensors to broadcast."""
    changes = Changes()
    tensors: list[torch.Tensor] = []

    def describe(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        tensors.append(leaf)
        return _Form.of(leaf)

    changed = {path: each for path, each in _containers_of(start).items() if each.has_changed()}
    if changed:
        packer = Packer(_names_in(start), copies=False, accepts=_can_travel)
        labels = map(str, itertools.count())

        def pack(key: Any, value: Any) -> _Packed:
            try:
                return [map_leaves(describe, packer.pack(next(labels), key, value))]
            except UnstorableError:
                return []

        changes.edits = {path: _edit_of(each, pack) for path, each in changed.items()}
    for path, module in start.modules.items():
        if module.has_extra_state:
            changes.extra_states[path] = module.module.get_extra_state()
    for path, value in (start.buffers | start.values).items():
        if not isinstance(value.live, torch.Tensor):
            changes.values |= {path: ValueCopy(value.live).kept} if value.has_changed() else {}
        # Another rank may have its own data under that path, so an attribute is sent only if it may have changed.
        elif _can_travel(value.live) and (path in start.buffers or not value.live.is_cpu or value.has_changed()):
            changes.written[path] = describe(value.live)
    return changes, tensors


def apply_changes(
    changes: Changes, start: Savepoint, device: torch.device, receive: Callable[[list[torch.Tensor]], None]
) -> None:
    """On the other ranks: undo their own changes since `start`, and make rank 0's.

    `receive` fills tensors with the values of those that `changes_since` has returned.
    """
    tensors: list[torch.Tensor] = []

    def make(leaf: Any) -> Any:
        if type(leaf) is not _Form:
            return leaf
        tensors.append(leaf.empty(device))
        return tensors[-1]

    edits = {path: map_leaves(make, edit) for path, edit in changes.edits.items()}
    for value in start.values.values():
        value.restore()
    for path, form in changes.written.items():
        kept = start.buffers.get(path) or start.values.get(path)
        tensor = form.empty(device) if kept is None else kept.live
        if _Form.of(tensor) != form or 0 in tensor.stride():
            tensor.data = form.empty(device)
        tensors.append(tensor)
    receive(tensors)

    for path, state in changes.extra_states.items():
        start.modules[path].module.set_extra_state(state)
    containers = _containers_of(start)
    for path, container in containers.items():
        if path not in edits:
            container.restore()
    unpack = functools.partial(_unpacked, Unpacker(_names_in(start) if edits else Names()))
    for path, edit in edits.items():
        if path in containers:
            _apply(edit, containers[path], unpack)
    for path in changes.values.keys() & start.values.keys():
        received = ValueCopy(start.values[path].live)
        received.kept = changes.values[path]
        received.restore()


def _containers_of(start: Savepoint) -> dict[KeyPath, ContainerCopy]:
    """Its containers, with the tables in which the modules keep their attributes and buffers."""
    names = ModuleCopy.SHARED_TABLES
    tables = {(*path, (name,)): module.table(name) for path, module in start.modules.items() for name in names}
    return tables | start.containers


def _names_in(start: Savepoint) -> Names:
    """What every rank had at `start`, and so need not travel."""
    names = Names()
    for path, kind, value in start.found:
        name = names.add(name_of_path(path), value)
        for key, parameter in own_parameters(value).items() if kind is Kind.MODULE else ():
            if parameter is not None:
                names.add(f"{name}.{key}", parameter)
    return names


def _strides_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """Its own, or those of a copy if it has gaps."""
    return tuple((tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")).stride())


def _can_travel(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        is_whole = value.layout is torch.strided and not (is_sharded(value) or value.is_meta or value.is_nested)
        return is_whole and not isinstance(value, nn.Parameter)
    return kind_of(type(value)) not in (Kind.MODULE, Kind.COMPONENT)


def _edit_of(container: ContainerCopy, pack: Callable[[Any, Any], _Packed]) -> _ListEdit | _DictEdit:
    """What another rank must do to its own copy of a container, for it to be as this rank's is now."""
    live, kept = container.live, container.kept
    if not isinstance(kept, dict):
        same = 0 if isinstance(live, set) else container.same_at_start()
        return _ListEdit(same, pack(None, list(live)[same:]))
    now = dict(live.items())
    # From the first key that is out of its old place, all are set anew, so that the order is the same too.
    staying = (key for key in kept if key in now)
    moved = dict.fromkeys(itertools.dropwhile(lambda key: key is next(staying, _ABSENT), now))
    changed = [key for key in container.changed_keys() if key in now and key not in moved]
    return _DictEdit(
        [pack(None, key) for key in kept if key in moved or key not in now],
        [(pack(None, key), pack(key, now[key])) for key in [*changed, *moved]],
    )


def _unpacked(unpacker: Unpacker, packed: _Packed) -> Any:
    """`_ABSENT` for a value that could not travel, or that refers to something which this rank lacks."""
    try:
        return unpacker.unpack(packed[0]) if packed else _ABSENT
    except UnstorableError:
        return _ABSENT


def _apply(edit: _ListEdit | _DictEdit, container: ContainerCopy, unpack: Callable[[_Packed], Any]) -> None:
    """Where a value has not travelled, this rank keeps its own."""
    live = container.live
    if isinstance(edit, _ListEdit):
        rest = unpack(edit.rest)
        if rest is not _ABSENT:
            container.restore()
            refill(live, [*container.kept[: edit.same], *rest])
        return
    own = dict(live.items())
    container.restore()
    set_items(live, map(unpack, edit.gone), {})
    for packed in edit.items:
        key, value = map(unpack, packed)
        set_items(live, [key], own if key is _ABSENT or value is _ABSENT else {key: value})
