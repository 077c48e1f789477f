"""The one walker: finds the state in a module or another object of the user's.

State is whatever code can change in place: a module's buffers and attributes, containers, tensors, arrays, random
generators, and the plain objects among them. Weights are not, since optimizers and checkpoints see to those.

An object leaves attributes out by naming them in `_not_saved`. That is for data which training never changes, such as
a table of precomputed features: size alone can't tell that from a large queue or cache.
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
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from .. import libraries
from ..torch_private import MODULE_INTERNALS, own_buffers, own_children
from ..trees import KeyPath
from ..wrappers import unwrap

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_RESOURCES = (io.IOBase, socket.socket, threading.Thread, type(threading.Lock()), type(threading.RLock()))
# A tensor of more bytes is too large to copy just in case. Where it must not change, it is watched instead.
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
    a dataset or the trainer. It also goes for a library's settings and tokenizers.
    """
    for classes, kind in _KINDS:
        if issubclass(cls, classes):
            return kind
    if hasattr(cls, "__del__"):
        return Kind.RESOURCE
    packages = [str(base.__module__).partition(".")[0] for base in cls.__mro__]
    is_foreign = packages[0] in sys.stdlib_module_names or not {"torch", "engine"}.isdisjoint(packages)
    return Kind.OBJECT if cls.__dictoffset__ and not is_foreign and not libraries.is_stateless(cls) else None


kind_of: Callable[[type], Kind | None] = functools.lru_cache(maxsize=4096)(_kind_of)


def left_out(owner: Any) -> Collection[str]:
    """The attributes that an object, or its class, has declared to be no state."""
    names = getattr(owner, "__dict__", {}).get("_not_saved", getattr(type(owner), "_not_saved", ()))
    return (names,) if isinstance(names, str) else names


def attributes_of(owner: Any) -> dict[str, Any]:
    """An object's attributes, but for those that it leaves out and those that torch keeps in a module."""
    if isinstance(owner, torch.jit.ScriptModule):  # Its attributes are in C++.
        return {}
    internals = MODULE_INTERNALS if isinstance(owner, nn.Module) else ()
    attributes = {name: value for name, value in getattr(owner, "__dict__", {}).items() if name not in internals}
    for name in left_out(owner):
        attributes.pop(name, None)
    return attributes


def find_state(roots: dict[str, Any]) -> list[Found]:
    """All that can change inside `roots`, with paths that begin with their names. A holder comes before its parts.

    A root is a module or any other object. A tensor is listed under each of its paths, and anything
    else under its first. The registered submodules come first, so no attribute that refers to one can hide it.
    """
    found: list[Found] = []
    seen: set[int] = set()
    for name, root in roots.items():
        if isinstance(root, nn.Module):
            _add_modules((name,), root, found, seen)
        else:
            found.append(((name,), Kind.OBJECT, root))
    holders = list(found)
    for path, kind, holder in holders:  # The list grows by the modules that are held in plain attributes.
        if kind is Kind.MODULE:
            buffers = own_buffers(holder).items()
            found += [((*path, name), Kind.BUFFER, buffer) for name, buffer in buffers if buffer is not None]
        for name, value in attributes_of(holder).items():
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

    There is none if the attribute leads to a resource: it then stands for something outside, which can't be taken
    back and may change on another thread.
    """
    found: list[Found] = []
    inside: set[int] = set()
    waiting = [(path, attribute)]
    for at, value in waiting:
        kind = kind_of(type(value))
        if kind is None or id(value) in seen or id(value) in inside:
            continue
        if kind is Kind.RESOURCE:
            seen.add(id(attribute))
            return []
        found.append((at, kind, value))
        if kind not in (Kind.MODULE, Kind.TENSOR):
            inside.add(id(value))
            waiting += [((*at, key), part) for key, part in _changeable_parts(value, kind)]
    seen |= inside
    return found


def _changeable_parts(value: Any, kind: Kind | None) -> list[tuple[Any, Any]]:
    """The parts of a value that have state of their own, each with its name, key or index."""
    if kind not in (Kind.OBJECT, Kind.DICT, Kind.COLLECTION, Kind.TUPLE) or isinstance(value, set):
        return []
    content = attributes_of(value) if kind is Kind.OBJECT else value
    is_dict = isinstance(content, dict)
    # A vocabulary has many items and few types, so the types are asked first.
    changeable = {cls for cls in set(map(type, dict.values(content) if is_dict else content)) if kind_of(cls)}
    items = (dict.items(content) if is_dict else enumerate(content)) if changeable else ()
    return [(key, part) for key, part in items if type(part) in changeable]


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
    for key, part in _changeable_parts(value, kind) if twin is not value else ():
        (vars(twin) if kind is Kind.OBJECT else twin)[key] = copy_part(part)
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
