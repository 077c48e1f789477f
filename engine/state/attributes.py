"""The one walker: finds the state in a module or another object of the user's.

State is whatever code can change in place: a module's buffers and attributes, containers, tensors, arrays, random
generators, and the plain objects among them. Weights are not, since optimizers and checkpoints see to those.

Nor is data. The walker runs for every batch in some jobs, so it leaves alone what is too large to be a counter, a
running mean or a cache of a few entries: a vocabulary, say, or a table of precomputed features.
"""

from __future__ import annotations

import argparse
import copy
import enum
import functools
import io
import random
import socket
import sys
import threading
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from ..torch_private import MODULE_INTERNALS, own_buffers, own_children
from ..trees import KeyPath
from ..wrappers import unwrap

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_RESOURCES = (io.IOBase, socket.socket, threading.Thread, type(threading.Lock()), type(threading.RLock()))
# An attribute that has more items than this, at all depths together, is data. So is a tensor or an array of more bytes.
MOST_ITEMS = 1024
SMALL_TENSOR = 2**20


class Kind(enum.Enum):
    """What the walker takes a value for."""

    MODULE = enum.auto()
    BUFFER = enum.auto()
    TENSOR = enum.auto()  # Any other.
    ARRAY = enum.auto()
    GENERATOR = enum.auto()
    DICT = enum.auto()
    COLLECTION = enum.auto()  # A list, a deque or a set.
    LONG_LIST = enum.auto()  # One with more than `MOST_ITEMS`, such as a log. Only its end counts.
    TUPLE = enum.auto()  # It can't change, but its items can.
    OBJECT = enum.auto()  # An instance whose state is in its `__dict__`.
    RESOURCE = enum.auto()  # A file, a socket, a lock, a thread, or an object that cleans up in `__del__`.


_KINDS: list[tuple[Any, Kind | None]] = [
    ((type, enum.Enum, random.SystemRandom, nn.Parameter), None),
    (nn.Module, Kind.MODULE),
    (torch.Tensor, Kind.TENSOR),
    (np.ndarray, Kind.ARRAY),
    (GENERATORS, Kind.GENERATOR),
    (dict, Kind.DICT),
    ((list, deque, set), Kind.COLLECTION),
    (tuple, Kind.TUPLE),
    (_RESOURCES, Kind.RESOURCE),
    ((SimpleNamespace, argparse.Namespace, UserDict, UserList, ChainMap), Kind.OBJECT),
]

# Where a value was found, what it is, and the value.
Found = tuple[KeyPath, Kind, Any]


def _kind_of(cls: type) -> Kind | None:
    """What the instances of a class are. None if they have no state of the user's.

    That goes for numbers and text, and for the objects of Python, torch and the engine, such as a logger, an optimizer,
    a dataset or the trainer.
    """
    for classes, kind in _KINDS:
        if issubclass(cls, classes):
            return kind
    if hasattr(cls, "__del__"):
        return Kind.RESOURCE
    packages = [str(base.__module__).partition(".")[0] for base in cls.__mro__]
    is_foreign = packages[0] in sys.stdlib_module_names or not {"torch", "engine"}.isdisjoint(packages)
    return Kind.OBJECT if cls.__dictoffset__ and not is_foreign else None


kind_of: Callable[[type], Kind | None] = functools.lru_cache(maxsize=4096)(_kind_of)


def attributes_of(owner: Any) -> dict[str, Any]:
    """An object's attributes. Those of a module leave out what torch keeps there, such as its tables and its mode."""
    attributes = getattr(owner, "__dict__", {})
    if not isinstance(owner, nn.Module):
        return dict(attributes)
    if isinstance(owner, torch.jit.ScriptModule):  # Its attributes are in C++.
        return {}
    return {name: value for name, value in attributes.items() if name not in MODULE_INTERNALS}


def find_state(roots: dict[str, Any]) -> list[Found]:
    """All that can change inside `roots`, with paths that begin with their names. A holder comes before its parts.

    A root is a module, or a dict of an object's attributes. A tensor is listed under each of its paths, and anything
    else under its first. The registered submodules come first, so no attribute that refers to one can hide it.
    """
    found: list[Found] = []
    seen: set[int] = set()
    for name, root in roots.items():
        if isinstance(root, nn.Module):
            _add_modules((name,), root, found, seen)
        else:
            found.append(((name,), Kind.DICT, root))
    holders = list(found)
    for path, kind, holder in holders:  # The list grows by the modules that are held in plain attributes.
        if kind is Kind.MODULE:
            buffers = own_buffers(holder).items()
            found += [((*path, name), Kind.BUFFER, buffer) for name, buffer in buffers if buffer is not None]
        for name, value in (attributes_of(holder) if kind is Kind.MODULE else holder).items():
            if kind_of(type(value)) is None or id(value) in seen:
                continue
            for entry in _state_in((*path, name), value, seen):
                if entry[1] is Kind.MODULE:
                    count = len(found)
                    _add_modules(entry[0], entry[2], found, seen)
                    holders += found[count:]
                else:
                    found.append(entry)
    return found


def _add_modules(path: KeyPath, root: nn.Module, found: list[Found], seen: set[int]) -> None:
    waiting = [(path, root)]
    for path, module in waiting:
        module = unwrap(module)
        if id(module) not in seen:
            seen.add(id(module))
            found.append((path, Kind.MODULE, module))
            waiting += [((*path, name), child) for name, child in own_children(module).items() if child is not None]


def _state_in(path: KeyPath, attribute: Any, seen: set[int]) -> list[Found]:
    """The state in one attribute, down to any modules.

    There is none if the attribute is data, or if it leads to a resource: it then stands for something outside, which
    can't be taken back and may change on another thread.
    """
    found: list[Found] = []
    inside: set[int] = set()
    items = 0
    waiting = [(path, attribute)]
    for at, value in waiting:  # By breadth, so that data shows its size before much of it has been looked at.
        kind = kind_of(type(value))
        if kind is None or id(value) in seen or id(value) in inside:
            continue
        found.append((at, kind, value))
        if kind in (Kind.MODULE, Kind.TENSOR):
            continue
        inside.add(id(value))
        content = _content_of(value, kind)
        items += len(content)
        if kind is Kind.RESOURCE or items > MOST_ITEMS:
            seen.add(id(attribute))
            return [(path, Kind.LONG_LIST, attribute)] if isinstance(attribute, list) and items > MOST_ITEMS else []
        waiting += [((*at, key), part) for key, part in _items_of(content) if kind_of(type(part)) is not None]
    seen |= inside
    return found


def _content_of(value: Any, kind: Kind | None) -> Any:
    """The container in which a value has its parts."""
    if kind is Kind.OBJECT:
        return vars(value)
    return value if kind in (Kind.DICT, Kind.COLLECTION, Kind.TUPLE) else ()


def _items_of(content: Any) -> Iterable[tuple[Any, Any]]:
    """Each part with its key or index. Those of a set have neither, and can't change."""
    return dict.items(content) if isinstance(content, dict) else () if isinstance(content, set) else enumerate(content)


def copy_state(value: Any, copy_tensor: Callable[[Any], Any], *, objects: bool, copies: Any = None) -> Any:
    """A copy of `value` that shares no container or generator with it. Modules stay the same.

    Args:
        value: What to copy.
        copy_tensor: Says what the copy gets in place of each tensor and array.
        objects: Whether to copy plain objects too, with `copy.copy`. Not every object can stand that.
        copies: Those that are made already, by the id of their original, so that what was one object stays one.
    """
    copies = {} if copies is None else copies
    kind = kind_of(type(value))
    if kind in (Kind.TENSOR, Kind.ARRAY):
        return copy_tensor(value)
    if kind in (None, Kind.MODULE, Kind.RESOURCE) or (kind is Kind.OBJECT and not objects) or id(value) in copies:
        return copies.get(id(value), value)
    copy_part = functools.partial(copy_state, copy_tensor=copy_tensor, objects=objects, copies=copies)
    if kind is Kind.TUPLE:
        is_plain = type(value) is tuple or hasattr(value, "_make")  # A `torch.Size` is not.
        return getattr(value, "_make", tuple)(list(map(copy_part, value))) if is_plain else value
    twin = copies[id(value)] = copy.deepcopy(value) if kind is Kind.GENERATOR else copy.copy(value)
    for key, part in list(_items_of(_content_of(value, kind))) if twin is not value else ():
        if kind_of(type(part)) is not None:
            _content_of(twin, kind)[key] = copy_part(part)
    return twin


def generator_state(generator: Any) -> Any:
    """The state of a random generator of Python's, NumPy's or torch's."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    """Give a generator what `generator_state` has returned."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
