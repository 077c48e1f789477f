"""The one walker: finds the state in a module or another object of the user's.

State is whatever code can change in place: a module's buffers and attributes, containers, tensors, arrays, random
generators, and the plain objects among them. Weights are not, since optimizers and checkpoints see to those.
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
from collections import deque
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
_LONGEST_SEARCHED = 1024  # A longer container holds data and not parts, so the walker does not look at its items.


class Kind(enum.Enum):
    """What the walker takes a value for."""

    MODULE = enum.auto()
    TENSOR = enum.auto()
    ARRAY = enum.auto()
    GENERATOR = enum.auto()
    DICT = enum.auto()
    COLLECTION = enum.auto()  # A list, a deque or a set.
    TUPLE = enum.auto()  # It can't change, but its items can.
    OBJECT = enum.auto()  # An instance whose state is in its `__dict__`.
    RESOURCE = enum.auto()  # A file, a socket, a lock or a thread.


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
    ((SimpleNamespace, argparse.Namespace), Kind.OBJECT),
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


def parts_of(value: Any, kind: Kind | None) -> Iterable[tuple[Any, Any]]:
    """The values directly inside another, each with its name, key or index."""
    if kind is Kind.MODULE:
        return [*own_buffers(value).items(), *attributes_of(value).items(), *own_children(value).items()]
    if kind is Kind.OBJECT:
        return attributes_of(value).items()
    if kind is Kind.DICT and len(value) <= _LONGEST_SEARCHED:
        return dict.items(value)
    if kind in (Kind.COLLECTION, Kind.TUPLE) and len(value) <= _LONGEST_SEARCHED and not isinstance(value, set):
        return enumerate(value)
    return ()


def find_state(roots: dict[str, Any]) -> list[Found]:
    """All that can change inside `roots`, with paths that begin with their names. A holder comes before its parts.

    A tensor is listed under each of its paths, and anything else under its first. An object that leads to a file, a
    socket, a lock or a thread is left out whole: it stands for something outside, and may change on another thread.
    """
    found: list[Found] = []
    seen: set[int] = set()
    for name, root in roots.items():
        _visit((name,), root, found, seen)
    return found


def _visit(path: KeyPath, value: Any, found: list[Found], seen: set[int]) -> bool:
    """Add `value` and its parts to `found`. Returns whether it leads to a resource."""
    kind = kind_of(type(value))
    if kind is None or kind is Kind.RESOURCE or id(value) in seen:
        return kind is Kind.RESOURCE
    if kind is Kind.MODULE:
        value = unwrap(value)
    if kind is not Kind.TENSOR:
        seen.add(id(value))
    start = len(found)
    found.append((path, kind, value))
    has_resource = False
    for key, part in parts_of(value, kind):
        if kind_of(type(part)) is not None:
            has_resource |= _visit((*path, key), part, found, seen)
    if has_resource and kind is Kind.OBJECT:
        del found[start:]
    return has_resource and kind is not Kind.MODULE


def copy_state(value: Any, copy_tensor: Callable[[Any], Any], copies: dict[int, Any] | None = None) -> Any:
    """A copy of `value` that shares no container, object or generator with it. Modules stay the same.

    Args:
        value: What to copy.
        copy_tensor: Says what the copy gets in place of each tensor and array.
        copies: Those that are made already, by the id of their original, so that what was one object stays one.
    """
    copies = {} if copies is None else copies
    kind = kind_of(type(value))
    if kind in (Kind.TENSOR, Kind.ARRAY):
        return copy_tensor(value)
    if kind in (None, Kind.MODULE, Kind.RESOURCE) or id(value) in copies:
        return copies.get(id(value), value)
    if kind is Kind.TUPLE:
        if type(value) is not tuple and not hasattr(value, "_make"):  # Such as a `torch.Size`.
            return value
        return getattr(value, "_make", tuple)([copy_state(item, copy_tensor, copies) for item in value])
    twin = copies[id(value)] = copy.deepcopy(value) if kind is Kind.GENERATOR else copy.copy(value)
    holder = vars(twin) if kind is Kind.OBJECT else twin
    for key, part in list(parts_of(value, kind)) if twin is not value else ():
        if kind_of(type(part)) is not None:
            holder[key] = copy_state(part, copy_tensor, copies)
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
