"""The one way to take back what a batch has done, apart from its update.

A savepoint serves a skipped or dropped window, a closure, a recomputed layer, the next micro-batch of a global batch,
and an evaluation or an epoch's end that is cut short. They differ only in what they give it.
"""

from __future__ import annotations

import copy
import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from ..rng import derive
from ..torch_private import (
    hook_tables,
    non_persistent_buffers,
    own_buffers,
    own_children,
    own_parameters,
    renewed_attributes,
    write_count,
)
from ..trees import KeyPath
from ..wrappers import local
from .attributes import (
    GENERATORS,
    Kind,
    find_state,
    generator_state,
    left_out,
    namespace_of,
    seed_generator,
    set_generator_state,
)
from .marks import mark_of

# Puts one thing back as it was. An object with state of its own returns one from a method named `remember`.
Undo = Callable[[], Any]


class Savepoint:
    """A copy of the state in some objects, which `restore` writes back in place, as often as it is called.

    It has buffers, extra state, forward hooks, attributes, containers, arrays and generators, as `find_state` finds
    them. It does not have parameters, or tensors that are part of an autograd graph. Neither making nor restoring it
    waits for a device.

    Args:
        roots: The objects by name, such as the model, the loss or a hook.
        others: What puts back the state of other owners, such as the random streams. They are called last.
        largest_buffer: A buffer of more bytes keeps its place, but its values are not copied.
    """

    def __init__(self, roots: dict[str, Any], others: Iterable[Undo] = (), largest_buffer: float = math.inf) -> None:
        self.modules: dict[KeyPath, ModuleCopy] = {}
        self.containers: dict[KeyPath, ContainerCopy] = {}
        self.buffers: dict[KeyPath, ValueCopy] = {}
        self.values: dict[KeyPath, ValueCopy] = {}  # The other tensors, the arrays and the generators.
        self._others = list(others)
        self.found = find_state(roots)
        for path, kind, value in self.found:
            if kind is Kind.MODULE:
                self.modules[path] = ModuleCopy(value)
            elif kind is Kind.BUFFER:
                if _size_to_copy(value) <= largest_buffer:
                    self.buffers[path] = ValueCopy(value)
            elif kind in (Kind.OBJECT, Kind.COMPONENT):
                self.containers[path] = ContainerCopy(namespace_of(value), spared=left_out(value))
            elif kind in (Kind.DICT, Kind.COLLECTION):
                self.containers[path] = ContainerCopy(value)
            elif kind is Kind.TABLE:
                self.containers[path] = TableCopy(value)
            elif kind is Kind.GENERATOR or (kind is not Kind.TUPLE and _size_to_copy(value) < math.inf):
                self.values[path] = ValueCopy(value)
        if any(isinstance(each.live, torch.Tensor) for each in self.values.values()):
            # An attribute may share a parameter's memory, and putting it back would then undo an update.
            weights = set(map(memory_of, self.parameters())) - {None}
            self.values = {path: each for path, each in self.values.items() if memory_of(each.live) not in weights}

    def parameters(self) -> Iterator[nn.Parameter]:
        """Those of the modules, which it does not copy."""
        tables = (own_parameters(each.module) for each in self.modules.values())
        return (parameter for table in tables for parameter in table.values() if parameter is not None)

    def restore(self) -> None:
        """Put everything back. The objects stay the same ones, so whoever refers to them sees the old state."""
        self.restore_attributes()
        for buffer in self.buffers.values():
            buffer.restore()
        for undo in self._others:
            undo()

    def restore_attributes(self) -> None:
        """Put back all of the roots but the values in their buffers."""
        for module in self.modules.values():
            module.restore()
        for container in self.containers.values():
            container.restore()
        for value in self.values.values():
            value.restore()

    def restore_buffers(self) -> None:
        """Put back the buffers alone. Where one was replaced, as a cache is, its module's attributes go back too."""
        resized = {path[:-1] for path, each in self.buffers.items() if each.live.shape != each.kept.shape}
        for path, module in self.modules.items():
            if path in resized or module.table("buffers").has_changed():
                module.restore()
        for buffer in self.buffers.values():
            buffer.restore()

    def reseed_generators(self, position: int) -> None:
        """Give each generator a seed that follows from its state here and from `position`, unless that is 0.

        Batches that all start from this savepoint would else draw the same numbers.
        """
        for value in self.values.values() if position else ():
            if isinstance(value.live, GENERATORS):
                seed_generator(value.live, derive(mark_of(value.kept), position))

    def leave_out(self, paths: Collection[KeyPath]) -> None:
        """Forget the state at these paths, and all below them."""
        tables: tuple[dict[KeyPath, Any], ...] = (self.modules, self.containers, self.buffers, self.values)
        for table, path in itertools.product(tables, paths):
            for below in [each for each in table if each[: len(path)] == path]:
                del table[below]

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """A block after which `restore` is called, however it ends."""
        try:
            yield
        finally:
            self.restore()

    def limit_to_changes(self) -> None:
        """From now on, put back only the attributes and items that have changed so far, and leave later changes."""
        for module in self.modules.values():
            module.limit_to_changes()
        for container in self.containers.values():
            container.limit_to_changes()
        self.values = {path: each for path, each in self.values.items() if each.has_changed()}


class ContainerCopy:
    """Which items a dict, a list, a deque or a set had. What is inside those items has copies of its own.

    Whatever happens to the `spared` keys counts as no change, and stays.
    """

    def __init__(self, live: Any, *, was_empty: bool = False, spared: Collection[str] = ()) -> None:
        self.live = live
        self._spared = spared
        self._is_mapping = hasattr(live, "keys")
        items = () if was_empty else live if type(live) is dict or not self._is_mapping else live.items()
        self.kept: Any = dict(items) if self._is_mapping else list(items)
        self._only: list[Any] | None = None  # After `limit_to_changes`, the keys to put back.

    def has_changed(self) -> bool:
        """Whether it has other items by now, or has them in another order."""
        set_items(self.kept, self._spared, self.live)
        if len(self.live) != len(self.kept):
            return True
        if self._is_mapping and not all(map(operator.is_, self.live.values(), self.kept.values())):
            return True
        return not all(map(operator.is_, self.live.keys() if self._is_mapping else self.live, self.kept))

    def changed_keys(self) -> list[Any]:
        """The keys of a mapping that are new, gone, or have another value."""
        now = dict(self.live.items())
        return [key for key in self.kept | now if now.get(key, self) is not self.kept.get(key, self)]

    def has_only_grown(self) -> bool:
        """Whether all its items are still there, as they were."""
        if isinstance(self.live, set):
            return self.live.issuperset(self.kept)
        has_same_values = not self._is_mapping or all(map(operator.is_, self.live.values(), self.kept.values()))
        return has_same_values and self.same_at_start() == len(self.kept)

    def same_at_start(self) -> int:
        """How many of its first items, or of a mapping's first keys, are as they were."""
        return sum(itertools.takewhile(bool, map(operator.is_, self.live, self.kept)))

    def earlier_items(self) -> list[Any]:
        """A sequence's items, to compare its values with."""
        return list(self.kept)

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


class TableCopy(ContainerCopy):
    """Of a long list of flat rows, which have no copies of their own."""

    def __init__(self, live: Any) -> None:
        super().__init__(live)
        kind = type(self.kept[0])
        self._rows = self.kept if kind is tuple else list(map(kind.copy, self.kept))

    def has_changed(self) -> bool:
        return super().has_changed() or self._edited() != []

    def same_at_start(self) -> int:
        return min([super().same_at_start(), *self._edited()])

    def earlier_items(self) -> list[Any]:
        return self._rows

    def restore(self) -> None:
        for position in self._edited() if self._only is None else ():
            refill(self.kept[position], self._rows[position])
        super().restore()

    def _edited(self) -> list[int]:
        if is_equal(self.kept, self._rows):
            return []
        return [at for at, pair in enumerate(zip(self.kept, self._rows, strict=True)) if not is_equal(*pair)]


def is_equal(one: Any, other: Any) -> bool:
    """Python compares items by identity first, so this is quick for what has not changed."""
    try:
        return bool(one == other)
    except Exception:  # Two different tensors, say, which have no single truth.
        return False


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
    """The tables in which a module keeps its attributes, its buffers and its hooks, and its extra state.

    The hooks go with the attributes because a module may add one in its first call, and note that in a flag.
    """

    SHARED_TABLES = ("attributes", "buffers", "non-persistent")  # The hooks' follow these, and have no names.

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._structure = _structure_of(module)
        self._tables = (vars(module), own_buffers(module), non_persistent_buffers(module), *hook_tables(module))
        # Most tables of most modules are empty, and a large model has thousands.
        self._copies = {index: ContainerCopy(table) for index, table in enumerate(self._tables) if index and len(table)}
        self._copies[0] = ContainerCopy(vars(module), spared=(*left_out(module), *renewed_attributes(module)))
        self._is_limited = False
        self.has_extra_state = type(module).set_extra_state is not nn.Module.set_extra_state
        self._extra_state = copy.deepcopy(module.get_extra_state()) if self.has_extra_state else None

    def table(self, name: str) -> ContainerCopy:
        """The copy of one of the `SHARED_TABLES`."""
        index = self.SHARED_TABLES.index(name)
        return self._copies.get(index) or ContainerCopy(self._tables[index], was_empty=True)

    def _all_copies(self) -> Iterable[ContainerCopy]:
        """With those of the tables that were empty and no longer are."""
        for index, table in () if self._is_limited else enumerate(self._tables):
            if len(table) and index not in self._copies:
                self._copies[index] = ContainerCopy(table, was_empty=True)
        return self._copies.values()

    def limit_to_changes(self) -> None:
        for table in self._all_copies():
            table.limit_to_changes()
        self._is_limited = True

    def restore(self) -> None:
        """A module that has other parameters or children by now is left alone, as its old attributes would not fit."""
        if _structure_of(self.module) != self._structure:
            return
        if self.has_extra_state:
            self.module.set_extra_state(copy.deepcopy(self._extra_state))
        for table in self._all_copies():
            table.restore()


def _structure_of(module: nn.Module) -> tuple[Any, ...]:
    """A value that differs once a lazy layer has got its weights, or pruning has renamed a parameter."""
    return type(module), *own_parameters(module).keys(), *own_children(module).keys()


class ValueCopy:
    """The numbers in a tensor or an array, or the state of a generator."""

    def __init__(self, live: Any) -> None:
        self.live = live
        self.kept: Any
        if isinstance(live, torch.Tensor):
            self.kept = live.detach().clone()
            self._writes = write_count(live)
        else:
            self.kept = live.copy() if isinstance(live, np.ndarray) else generator_state(live)

    def has_changed(self) -> bool:
        """On a GPU it goes by torch's count of writes, so as not to wait. A generator counts as changed."""
        live, kept = self.live, self.kept
        if not isinstance(live, torch.Tensor):
            return not np.array_equal(live, kept) if isinstance(live, np.ndarray) else True
        can_compare = live.is_cpu and type(live) is torch.Tensor and live.layout is torch.strided
        return not torch.equal(live, kept) if can_compare else write_count(live) != self._writes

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


def memory_of(value: Any) -> int | None:
    """The address of the storage that a tensor is a view of, if it has one."""
    if not isinstance(value, torch.Tensor) or nn.parameter.is_lazy(value):
        return None
    part = local(value)
    is_plain = type(part) in (torch.Tensor, nn.Parameter) and part.layout is torch.strided
    return (part.untyped_storage().data_ptr() or None) if is_plain else None
