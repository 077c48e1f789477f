"""Gives all ranks the changes that rank 0 has made to some modules since a savepoint.

Rank 0 calls `changes_since`, and the result travels with whatever else the ranks exchange. It describes tensors by
their form alone. Their values follow in `apply_changes`, from device to device, so that no rank waits for its GPU.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from ..distributed.tensors import broadcast_in_place
from ..trees import KeyPath, leaves, map_leaves
from ..wrappers import is_sharded
from .attributes import Kind, find_state, kind_of
from .savepoint import ContainerCopy, Savepoint, ValueCopy, refill, set_items

_SENT_AS_IS = (type(None), bool, int, float, complex, str, bytes, np.generic, np.ndarray, torch.Size, torch.dtype, set)


@dataclass(frozen=True)
class _Form:
    """Stands for a tensor."""

    shape: torch.Size
    dtype: torch.dtype
    is_cpu: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> _Form:
        return cls(tensor.shape, tensor.dtype, tensor.is_cpu)

    def empty(self, device: torch.device) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="cpu" if self.is_cpu else device)


class _Edit(NamedTuple):
    """What has become of a container."""

    keys: list[Any] | None  # Those of a mapping that have changed. None for a list, a deque or a set.
    content: Any  # The new values of these keys, or else all items.
    unsent: list[Any]  # Those of the keys whose values can't travel. A rank keeps its own.


@dataclass
class Changes:
    """Rank 0's state, as far as the other ranks can't know it. Each entry is under its path in the modules."""

    edits: dict[KeyPath, _Edit] = field(default_factory=dict)
    values: dict[KeyPath, Any] = field(default_factory=dict)  # Of arrays and generators.
    extra_states: dict[KeyPath, Any] = field(default_factory=dict)
    tensors: dict[KeyPath, _Form] = field(default_factory=dict)


def changes_since(start: Savepoint, roots: dict[str, Any]) -> Changes:
    """On rank 0: describe what is different in `roots` from the time of `start`."""
    changes = Changes()
    for path, container in start.all_containers().items():
        if container.has_changed():
            changes.edits[path] = _edit_of(container)
    for path, value in start.values.items():
        if not isinstance(value.live, torch.Tensor):
            changes.values[path] = ValueCopy(value.live).kept
    for path, module in start.modules.items():
        if module.has_extra_state:
            changes.extra_states[path] = module.module.get_extra_state()
    changes.tensors = {path: _Form.of(tensor) for path, tensor in _tensors_in(roots).items()}
    return changes


def apply_changes(changes: Changes, start: Savepoint, device: torch.device) -> None:
    """On the other ranks: undo their own changes since `start`, and make rank 0's. `share_tensors` must follow."""
    containers = start.all_containers()
    edits = {path: edit for path, edit in changes.edits.items() if path in containers}
    own = {path: ContainerCopy(containers[path].live).kept for path in edits}
    start.restore()
    for path, state in changes.extra_states.items():
        start.modules[path].module.set_extra_state(state)
    for path, edit in edits.items():
        live = containers[path].live
        content = map_leaves(lambda leaf: leaf.empty(device) if type(leaf) is _Form else leaf, edit.content)
        if edit.keys is None:
            refill(live, own[path] if edit.unsent else content)
        else:
            set_items(live, edit.keys, content)
            set_items(live, edit.unsent, own[path])
    for path in changes.values.keys() & start.values.keys():
        received = ValueCopy(start.values[path].live)
        received.kept = changes.values[path]
        received.restore()


def share_tensors(changes: Changes, roots: dict[str, Any], device: torch.device) -> None:
    """On all ranks: give each tensor that `changes` lists the values that it has on rank 0. A collective."""
    own = _tensors_in(roots) if changes.tensors else {}
    tensors = []
    for path, form in changes.tensors.items():
        tensor = own.get(path)
        if tensor is None:
            tensor = form.empty(device)
        elif _Form.of(tensor) != form or 0 in tensor.stride():
            tensor.data = tensor.contiguous() if _Form.of(tensor) == form else form.empty(device)
        tensors.append(tensor)
    broadcast_in_place(tensors)


def _edit_of(container: ContainerCopy) -> _Edit:
    if not isinstance(container.kept, dict):
        items = list(container.live)
        return _Edit(None, _described(items), []) if _can_travel(items) else _Edit(None, [], [None])
    keys = container.changed_keys()
    now = {key: container.live[key] for key in keys if key in container.live}
    unsent = [key for key, value in now.items() if not _can_travel(value)]
    return _Edit(keys, {key: _described(value) for key, value in now.items() if key not in unsent}, unsent)


def _can_travel(value: Any) -> bool:
    """Plain data can. An object or an activation is made anew by each rank's own forward pass."""
    return all(isinstance(leaf, _SENT_AS_IS) or _is_shared(leaf) for _, leaf in leaves(value))


def _described(value: Any) -> Any:
    return map_leaves(lambda leaf: _Form.of(leaf) if isinstance(leaf, torch.Tensor) else leaf, value)


def _is_shared(value: Any) -> bool:
    if kind_of(type(value)) is not Kind.TENSOR or is_sharded(value):
        return False
    return value.layout is torch.strided and not (value.requires_grad or value.is_meta or value.is_nested)


def _tensors_in(roots: dict[str, Any]) -> dict[KeyPath, torch.Tensor]:
    """Two paths may lead to one tensor on some ranks alone, so each is listed."""
    return {path: value for path, _, value in find_state(roots) if _is_shared(value)}
