"""The one way to take back what a batch has done, apart from its update.

A savepoint serves a skipped or dropped window, a closure, a recomputed layer, the next micro-batch of a global batch,
and an evaluation or an epoch's end that is cut short. They differ only in what they give it.
"""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from ..torch_private import non_persistent_buffers, own_buffers, own_parameters
from ..trees import KeyPath
from ..wrappers import local
from .attributes import Kind, find_state, generator_state, set_generator_state

# Puts one thing back as it was. An object with state of its own returns one from a method named `remember`.
Undo = Callable[[], Any]
SMALL_TENSOR = 2**20  # In bytes. Where a copy would be made very often, it is made up to this size only.


class Savepoint:
    """A copy of the state in some objects, which `restore` writes back in place, as often as it is called.

    It has buffers, extra state, attributes, containers, arrays and generators, as `find_state` finds them. It does not
    have parameters, or tensors that are part of an autograd graph. Neither making nor restoring it waits for a device.

    Args:
        roots: The objects by name, such as the model and the loss.
        others: What puts back the state of other owners, such as the random streams. They are called last.
        largest_copy: A tensor or an array of more bytes keeps its place, but its values are not copied.
    """

    def __init__(self, roots: dict[str, Any], others: Iterable[Undo] = (), largest_copy: float = math.inf) -> None:
        self.containers: dict[KeyPath, ContainerCopy] = {}
        self.values: dict[KeyPath, ValueCopy] = {}
        self.modules: dict[KeyPath, ModuleCopy] = {}
        self._others = list(others)
        for path, kind, value in find_state(roots):
            if kind is Kind.MODULE:
                self.modules[path] = ModuleCopy(value)
            elif kind in (Kind.DICT, Kind.COLLECTION, Kind.OBJECT):
                self.containers[path] = ContainerCopy(vars(value) if kind is Kind.OBJECT else value)
            elif kind is Kind.GENERATOR or (kind is not Kind.TUPLE and _size_to_copy(value) <= largest_copy):
                self.values[path] = ValueCopy(value)
        if any(isinstance(each.live, torch.Tensor) for each in self.values.values()):
            self._leave_out_views_of_weights()

    def _leave_out_views_of_weights(self) -> None:
        """An attribute may share a parameter's memory, and putting it back would then undo an update."""
        buffers = {id(buffer) for each in self.modules.values() for buffer in each.buffers.kept.values()}
        paths = [path for path, each in self.values.items() if id(each.live) not in buffers]
        if paths:
            weights = {_memory_of(weight) for each in self.modules.values() for weight in each.parameters()} - {None}
            for path in paths:
                if _memory_of(self.values[path].live) in weights:
                    del self.values[path]

    def restore(self) -> None:
        """Put everything back. The objects stay the same ones, so whoever refers to them sees the old state."""
        for module in self.modules.values():
            module.restore()
        for container in self.containers.values():
            container.restore()
        for value in self.values.values():
            value.restore()
        for undo in self._others:
            undo()

    def restore_buffers(self) -> None:
        """Put back the buffers alone. Where one was replaced, as a cache is, its module's attributes go back too."""
        for path, module in self.modules.items():
            copies = [self.values[(*path, name)] for name in module.buffers.kept if (*path, name) in self.values]
            if module.buffers.has_changed() or any(each.live.shape != each.kept.shape for each in copies):
                module.restore()
            for each in copies:
                each.restore()

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """A block after which `restore` is called, however it ends."""
        try:
            yield
        finally:
            self.restore()

    def limit_to_changes(self) -> None:
        """From now on, put back only the attributes and items that have changed so far, and leave later changes."""
        for container in self.all_containers().values():
            container.limit_to_changes()

    def all_containers(self) -> dict[KeyPath, ContainerCopy]:
        """The containers, with the tables in which the modules keep their attributes and buffers."""
        tables = {
            (*path, (name,)): table for path, module in self.modules.items() for name, table in module.tables.items()
        }
        return tables | self.containers

    def has_same_parameters(self) -> bool:
        """Whether no module has gained, lost or renamed a parameter, which `restore` could not take back."""
        return all(module.has_same_parameters() for module in self.modules.values())


class ContainerCopy:
    """Which items a dict, a list, a deque or a set had. What is inside those items has copies of its own."""

    def __init__(self, live: Any) -> None:
        self.live = live
        self._is_mapping = hasattr(live, "keys")
        self.kept: Any = dict(live.items()) if self._is_mapping else list(live)
        self._only: list[Any] | None = None  # After `limit_to_changes`, the keys to put back.

    def has_changed(self) -> bool:
        """Whether it has other items by now, or has them in another order."""
        if len(self.live) != len(self.kept):
            return True
        if self._is_mapping and not all(map(operator.is_, self.live.values(), self.kept.values())):
            return True
        return not all(map(operator.is_, self.live.keys() if self._is_mapping else self.live, self.kept))

    def changed_keys(self) -> list[Any]:
        """The keys of a mapping that are new, gone, or have another value."""
        now = dict(self.live.items())
        return [key for key in self.kept | now if now.get(key, self) is not self.kept.get(key, self)]

    def limit_to_changes(self) -> None:
        if not self.has_changed():
            self._only = []
        elif self._is_mapping:
            self._only = self.changed_keys()

    def restore(self) -> None:
        if self._only is not None:
            set_items(self.live, self._only, self.kept)
        elif self.has_changed():
            refill(self.live, self.kept)


def set_items(live: Any, keys: Iterable[Any], values: dict[Any, Any]) -> None:
    """Give each of `keys` its value from `values`, and remove it from the mapping `live` if it has none there."""
    for key in keys:
        if key in values:
            live[key] = values[key]
        elif key in live:
            del live[key]


def refill(live: Any, content: Any) -> None:
    """Replace all that a container holds."""
    if hasattr(live, "clear"):  # The buffers of a scripted module are in a table that can only be assigned to.
        live.clear()
    if isinstance(content, dict):
        set_items(live, content, content)
    elif isinstance(live, set):
        live.update(content)
    else:
        live.extend(content)


class ModuleCopy:
    """A module's attributes and mode, which tensors its buffers were, and its extra state."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._names = list(own_parameters(module).keys())
        self._class = type(module)
        self.buffers = ContainerCopy(own_buffers(module))
        self.tables = {
            "attributes": ContainerCopy(vars(module)),
            "buffers": self.buffers,
            "non-persistent": ContainerCopy(non_persistent_buffers(module)),
        }
        self.has_extra_state = self._class.set_extra_state is not nn.Module.set_extra_state
        self._extra_state = copy.deepcopy(module.get_extra_state()) if self.has_extra_state else None

    def parameters(self) -> Iterable[Any]:
        return own_parameters(self.module).values()

    def has_same_parameters(self) -> bool:
        """A lazy layer changes its class when it gets its weights, and pruning renames a parameter."""
        return type(self.module) is self._class and list(own_parameters(self.module).keys()) == self._names

    def restore(self) -> None:
        """A module with other parameters is left alone, since its old attributes would not fit them."""
        if not self.has_same_parameters():
            return
        if self.has_extra_state:
            self.module.set_extra_state(copy.deepcopy(self._extra_state))
        for table in self.tables.values():
            table.restore()


class ValueCopy:
    """The numbers in a tensor or an array, or the state of a generator."""

    def __init__(self, live: Any) -> None:
        self.live = live
        self.kept: Any
        if isinstance(live, torch.Tensor):
            self.kept = live.detach().clone()
        else:
            self.kept = live.copy() if isinstance(live, np.ndarray) else generator_state(live)

    def restore(self) -> None:
        if isinstance(self.live, torch.Tensor):
            write_into(self.live, self.kept)
        elif isinstance(self.live, np.ndarray):
            self.live[...] = self.kept
        else:
            set_generator_state(self.live, self.kept)


def write_into(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Give a tensor other values, and their shape. It goes through `.data`, since a graph may hold the tensor."""
    fits = (tensor.shape, tensor.dtype, tensor.device) == (values.shape, values.dtype, values.device)
    if not fits or tensor.layout is not torch.strided:
        tensor.data = values.clone()
        return
    # Memory that torch does not own may be a read-only file, and an expanded tensor refuses a copy.
    is_expanded = 0 in tensor.stride()
    is_borrowed = type(tensor) is torch.Tensor and tensor.is_cpu and not tensor.untyped_storage().resizable()
    if (is_borrowed or (is_expanded and tensor.is_cpu)) and torch.equal(tensor, values):
        return
    if is_expanded:
        tensor.data = values.clone()
    else:
        tensor.data.copy_(values)


def _size_to_copy(value: Any) -> float:
    """The bytes of a tensor or an array. NaN, which is below no limit, for one that can't change or is not state."""
    if isinstance(value, np.ndarray):
        return value.nbytes if value.flags.writeable and not isinstance(value, np.memmap) else math.nan
    if nn.parameter.is_lazy(value) or value.requires_grad or value.is_inference() or value.is_nested or value.is_meta:
        return math.nan
    return float(value.numel() * value.element_size())


def _memory_of(value: Any) -> int | None:
    """The address of the storage that a tensor is a view of, if it has one."""
    if not isinstance(value, torch.Tensor) or nn.parameter.is_lazy(value):
        return None
    part = local(value)
    is_plain = type(part) in (torch.Tensor, nn.Parameter) and part.layout is torch.strided
    return (part.untyped_storage().data_ptr() or None) if is_plain else None
