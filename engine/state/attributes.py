"""The one walker: finds the state in a module or another object of the user's.

State is whatever code can change in place: a module's buffers and attributes, containers, tensors, arrays, random
generators, and the plain objects among them. Weights are not, since optimizers and checkpoints see to those.

An object leaves attributes out by naming them in `_not_saved`, and all of them by `_should_save = False`. That is for
timers, and for data which training never changes: size alone can't tell that from a large queue.
"""

from __future__ import annotations

import argparse
import copy
import dis
import enum
import functools
import inspect
import io
import itertools
import math
import random
import socket
import sys
import threading
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler

from .. import libraries
from ..redaction import safe_name
from ..torch_private import MODULE_INTERNALS, own_buffers, own_children
from ..trees import KeyPath
from ..wrappers import unwrap

T = TypeVar("T")

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_RESOURCES = (io.IOBase, socket.socket, threading.Thread, type(threading.Lock()), type(threading.RLock()))
_COMPONENTS = (
    *(Dataset, Sampler, DataLoader),
    *(torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler),
)
# The parts of torch whose objects are plain Python, and hold a user's settings or state.
_HELPERS = ("torch.distributions", "torch.ao.pruning", "torch.nn.utils")
ENGINE = __name__.partition(".")[0]
# A tensor of more bytes is too large to copy just in case. Where it must not change, it is watched instead.
SMALL_TENSOR = 2**20
_NOT_USERS = frozenset({"torch", ENGINE, *sys.stdlib_module_names}) - {"__main__"}
CLASS = "__class__"  # In the path of what an object shares with its class.
# A walk of the whole job enters no more items of one attribute. The rest are rows of data.
LONG_IN_DATASET, LONG = 256, 16384
_LONGEST_PATH = 32  # The keys in a name. A linked list has many more.


class Kind(enum.Enum):
    """What the walker takes a value for."""

    MODULE = enum.auto()
    BUFFER = enum.auto()
    TENSOR = enum.auto()  # Any other.
    ARRAY = enum.auto()
    GENERATOR = enum.auto()
    DICT = enum.auto()
    COLLECTION = enum.auto()  # A list, a deque or a set.
    TABLE = enum.auto()  # To `find_state`, a long list of rows with nothing but numbers and text, such as a history.
    TUPLE = enum.auto()  # It can't change, but its items can.
    OBJECT = enum.auto()  # An instance whose state is in its attributes.
    COMPONENT = enum.auto()  # Such an object that no batch changes: a dataset, a hook, an optimizer, a model's config.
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


def package_of(code: Any) -> str:
    """The top-level package that defines a class or a function."""
    return str(getattr(code, "__module__", None)).partition(".")[0]


def _by_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Keep the answer for each class, since a walk asks for every value."""
    return functools.lru_cache(maxsize=4096)(function)


@_by_class
def kind_of(cls: type) -> Kind | None:
    """What the instances of a class are. None if they have no state of the user's.

    That goes for numbers and text, for the objects of Python, torch and the engine, such as a logger or the ranks, and
    for a library's tokenizers and tables.
    """
    for classes, kind in _KINDS:
        if issubclass(cls, classes):
            return kind
    packages = list(map(package_of, cls.__mro__))
    if libraries.is_stateless(cls):
        return None
    if issubclass(cls, _COMPONENTS) or libraries.is_settings(cls) or (packages[0] != ENGINE and ENGINE in packages):
        return Kind.COMPONENT
    if hasattr(cls, "__del__"):
        return Kind.RESOURCE
    is_torchs = any(package_of(base) == "torch" and not base.__module__.startswith(_HELPERS) for base in cls.__mro__)
    is_foreign = packages[0] in sys.stdlib_module_names or ENGINE in packages or is_torchs
    return Kind.OBJECT if (cls.__dictoffset__ or _slots_of(cls)) and not is_foreign else None


@_by_class
def _slots_of(cls: type) -> dict[str, Any]:
    """By name, the descriptors of the attributes that a class keeps in `__slots__`."""
    tables = (vars(base) for base in cls.__mro__ if "__slots__" in vars(base))
    return {name: each for table in tables for name, each in table.items() if type(each) is MemberDescriptorType}


class _Slots(MutableMapping[str, Any]):
    """The attributes of an object that has no `__dict__`, as a mapping that can be written to."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._slots = _slots_of(type(owner))

    def __getitem__(self, name: str) -> Any:
        try:
            return self._slots[name].__get__(self._owner)
        except AttributeError:
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        self._slots[name].__set__(self._owner, value)

    def __delitem__(self, name: str) -> None:
        self._slots[name].__delete__(self._owner)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._slots if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def namespace_of(owner: Any) -> MutableMapping[str, Any]:
    """The live table of an object's attributes. Writing to it calls none of the object's code."""
    return vars(owner) if type(owner).__dictoffset__ else _Slots(owner)


def _declared(owner: Any, name: str, default: Any) -> Any:
    """An attribute of the object or its class. `getattr` would ask a wrapper's `__getattr__`, and be slow."""
    return namespace_of(owner).get(name, getattr(type(owner), name, default))


def left_out(owner: Any) -> Collection[str]:
    """The attributes that are no state: those that an object has declared so, and those that the engine sets."""
    if not _declared(owner, "_should_save", True):
        return namespace_of(owner).keys() - MODULE_INTERNALS
    names = _declared(owner, "_not_saved", ())
    return (*((names,) if isinstance(names, str) else names), *_set_by_engine(type(owner)))


@_by_class
def _set_by_engine(cls: type) -> frozenset[str]:
    """The attributes that the engine's own classes among the bases assign, such as a built-in hook's open writer.

    Those classes save what they need by themselves, but for the attributes that they name in `_engine_walked`.
    """
    bases = [base for base in cls.__mro__ if package_of(base) == ENGINE]
    members = [getattr(each, "fset", each) for base in bases for each in vars(base).values()]
    methods = [inspect.unwrap(each) for each in members if inspect.isfunction(each)]
    stores = {name for each in methods for name in _stored_on_self(each)}
    return frozenset(stores.difference(getattr(cls, "_engine_walked", ())))


def _stored_on_self(method: Any) -> Iterator[str]:
    """The attributes that a method assigns, but for those of other objects, as in `self.part.name = value`."""
    own = method.__code__.co_varnames[:1]
    steps = (step for step in dis.get_instructions(method) if step.opname != "EXTENDED_ARG")
    for before, step in itertools.pairwise(steps):
        loaded = before.argval[-1:] if isinstance(before.argval, tuple) else (before.argval,)  # Python 3.13 loads two.
        is_of_other = before.opname == "LOAD_ATTR" or ("LOAD" in before.opname and loaded != own)
        if step.opname == "STORE_ATTR" and not is_of_other:
            yield step.argval


def attributes_of(owner: Any) -> dict[str, Any]:
    """An object's attributes, but for those that it leaves out and those that torch keeps in a module."""
    if isinstance(owner, torch.jit.ScriptModule):  # Its attributes are in C++.
        return {}
    internals = MODULE_INTERNALS if isinstance(owner, nn.Module) else ()
    attributes = {name: value for name, value in namespace_of(owner).items() if name not in internals}
    for name in left_out(owner):
        attributes.pop(name, None)
    return attributes


def find_state(roots: Mapping[str, Any]) -> list[Found]:
    """All that a batch can change inside `roots`, with paths that begin with their names.

    A root is a module or any other object. A holder comes before its parts. A tensor is listed under each of its paths,
    and anything else under its first. The registered submodules come first, so no attribute that refers to one can
    hide it.
    """
    return _Walk(outside=(), is_of_job=False).through(roots)


def find_job_state(roots: Mapping[str, Any], outside: Iterable[Any] = ()) -> list[Found]:
    """As `find_state`, for all that a whole run can change. It enters components, and stops at long containers.

    It does not enter the objects of `outside`, whose state has another owner.
    """
    return _Walk(outside, is_of_job=True).through(roots)


class _Walk:
    """One walk. Modules and components are holders: each of their attributes is walked, or left out, by itself."""

    def __init__(self, outside: Iterable[Any], *, is_of_job: bool) -> None:
        self._is_of_job = is_of_job
        self._seen = set(map(id, outside))
        self._found: list[Found] = []

    def through(self, roots: Mapping[str, Any]) -> list[Found]:
        """Walk each root to its end before the next, so that what two of them share belongs to the first."""
        containers = (Kind.DICT, Kind.COLLECTION, Kind.TUPLE)
        started = {
            name: [] if kind_of(type(root)) in containers else self._add_holder((name,), root)
            for name, root in roots.items()
        }
        for name, holders in started.items():
            if kind_of(type(roots[name])) in containers:
                holders += self._add_attribute((name,), roots[name], LONG_IN_DATASET)
            for path, kind, holder in holders:  # The list grows by the holders that are found in attributes.
                if kind is Kind.MODULE:
                    buffers = own_buffers(holder).items()
                    self._found += [((*path, key), Kind.BUFFER, each) for key, each in buffers if each is not None]
                longest = LONG_IN_DATASET if is_dataset(holder) else LONG
                for key, value in attributes_of(holder).items():
                    if kind_of(type(value)) is not None and id(value) not in self._seen:
                        holders += self._add_attribute((*path, key), value, longest)
                for key, value in _shared_with_class(holder).items() if self._is_of_job else ():
                    holders += self._add_attribute((*path, CLASS, key), value, longest)
        return self._found

    def _add_holder(self, path: KeyPath, root: Any) -> list[Found]:
        """List an object, or a module with its submodules. Returns what is new."""
        added: list[Found] = []
        waiting = [(path, root)]
        for path, holder in waiting:
            is_module = isinstance(holder, nn.Module)
            holder = unwrap(holder) if is_module else holder
            if id(holder) in self._seen:
                continue
            self._seen.add(id(holder))
            added.append((path, Kind.MODULE if is_module else Kind.COMPONENT, holder))
            if is_module:
                waiting += [((*path, name), each) for name, each in own_children(holder).items() if each is not None]
        self._found += added
        return added

    def _add_attribute(self, path: KeyPath, attribute: Any, longest: int) -> list[Found]:
        """List the state in one attribute. Returns the holders in it, whose attributes are still to be walked.

        There is none if the attribute leads to a resource: it then stands for something outside, which can't be taken
        back and may change on another thread.
        """
        found: list[Found] = []
        holders: list[tuple[KeyPath, Any]] = []
        inside: set[int] = set()
        waiting = [(path, attribute)]
        for at, value in waiting:
            kind = kind_of(type(value))
            if kind is None or id(value) in self._seen or id(value) in inside:
                continue
            if kind is Kind.RESOURCE:
                self._seen.add(id(attribute))
                return []
            if kind in (Kind.MODULE, Kind.COMPONENT):
                holders += [(at, value)] if kind is Kind.MODULE or self._is_of_job else []
                continue
            if kind is Kind.COLLECTION and not self._is_of_job and _is_table(value):
                kind = Kind.TABLE
            found.append((at, kind, value))
            if kind is not Kind.TENSOR:
                inside.add(id(value))
                parts = _changeable_parts(value, kind, longest if self._is_of_job else math.inf)
                if self._is_of_job and len(waiting) + len(parts) > 4 * longest and kind is not Kind.OBJECT:
                    parts = [(key, each) for key, each in parts if kind_of(type(each)) in (Kind.MODULE, Kind.COMPONENT)]
                waiting += [((*at, key), part) for key, part in parts]
        self._seen |= inside
        self._found += found
        return [each for at, holder in holders for each in self._add_holder(at, holder)]


def _is_table(items: Any) -> bool:
    """Whether it is many rows of plain values. Asking by types is a hundred times as quick as walking them."""
    rows = set(map(type, items)) if len(items) > LONG_IN_DATASET and not isinstance(items, set) else set()
    if rows not in ({dict}, {list}, {tuple}):
        return False
    cells = itertools.chain.from_iterable(map(dict.values, items) if rows == {dict} else items)
    return all(each is type(None) or issubclass(each, (int, float, str, np.generic)) for each in set(map(type, cells)))


def _shared_with_class(owner: Any) -> dict[str, Any]:
    """The containers and tensors in the body of a class of the user's, which its instance may change in place."""
    if isinstance(owner, nn.Module) and libraries.keeps_only_caches(owner):
        return {}
    values = _class_values(type(owner))
    hidden = {*namespace_of(owner), *left_out(owner), "_not_saved"} if values else ()
    return {
        name: value for name, value in values.items() if name not in hidden and _declared(owner, "_should_save", True)
    }


def _class_values(cls: type) -> dict[str, Any]:
    kinds = (Kind.DICT, Kind.COLLECTION, Kind.TENSOR, Kind.ARRAY, Kind.GENERATOR)
    own = [base for base in reversed(cls.__mro__) if package_of(base) not in _NOT_USERS]
    values = {name: value for base in own for name, value in vars(base).items() if not name.startswith("__")}
    return {name: value for name, value in values.items() if kind_of(type(value)) in kinds}


def has_state(value: Any) -> bool:
    """Whether `value` can save and load a state of its own. A `state_dict` that needs arguments is for its loader."""
    if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
        return False
    arguments = inspect.signature(value.state_dict).parameters.values()
    return all(
        each.default is not each.empty or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in arguments
    )


def name_of_path(path: KeyPath) -> str:
    """A path as text that is the same in every process, and shows no secret. An object as key gives its class."""
    if len(path) > _LONGEST_PATH:
        return f"{name_of_path(path[:_LONGEST_PATH])}...{len(path)}"
    return str(path[0]) + "".join(map(_name_of_key, path[1:]))


def _name_of_key(key: Any) -> str:
    if type(key) is str:
        return f".{key if len(key) < 30 and key.replace('.', '_').isidentifier() else safe_name(key)}"
    return f"[{key!r}]" if type(key) in (int, float) else f"[{type(key).__name__}]"


def can_be_root(value: Any) -> bool:
    """Whether a walk can start at it. A function or a library's table has no state to find."""
    kind = kind_of(type(value))
    is_object = kind is Kind.RESOURCE and not isinstance(value, (*_RESOURCES, Iterator))  # It only has a `__del__`.
    return is_object or kind in (Kind.MODULE, Kind.COMPONENT, Kind.OBJECT, Kind.DICT, Kind.COLLECTION, Kind.TUPLE)


def is_dataset(value: Any) -> bool:
    """Whether samples can be read from it. It need not be of torch's class."""
    return isinstance(value, Dataset) or (hasattr(type(value), "__getitem__") and not isinstance(value, nn.Module))


def _changeable_parts(value: Any, kind: Kind | None, longest: float = math.inf) -> list[tuple[Any, Any]]:
    """The parts of a value that have state of their own, each with its name, key or index."""
    if kind not in (Kind.OBJECT, Kind.DICT, Kind.COLLECTION, Kind.TUPLE) or isinstance(value, set):
        return []
    content = attributes_of(value) if kind is Kind.OBJECT else value
    is_dict = isinstance(content, dict)
    values = dict.values(content) if is_dict else content
    if len(values) > longest and kind_of(type(next(iter(values)))) not in (Kind.MODULE, Kind.COMPONENT):
        return []
    # A vocabulary has many items and few types, so the types are asked first.
    changeable = {cls for cls in set(map(type, values)) if kind_of(cls)}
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
    stays = kind in (None, Kind.MODULE, Kind.COMPONENT, Kind.RESOURCE) or (kind is Kind.OBJECT and not objects)
    if stays or id(value) in copies:
        return copies.get(id(value), value)
    copy_part = functools.partial(copy_state, copy_tensor=copy_tensor, objects=objects, copies=copies)
    if kind is Kind.TUPLE:
        is_plain = type(value) is tuple or hasattr(value, "_make")  # A `torch.Size` is not.
        return getattr(value, "_make", tuple)(list(map(copy_part, value))) if is_plain else value
    twin = copies[id(value)] = copy.deepcopy(value) if kind is Kind.GENERATOR else copy.copy(value)
    for key, part in _changeable_parts(value, kind) if twin is not value else ():
        (namespace_of(twin) if kind is Kind.OBJECT else twin)[key] = copy_part(part)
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


def seed_generator(generator: Any, seed: int) -> None:
    """Seed a random generator of Python's, NumPy's or torch's."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed)
