"""How one object was at the start of a run: enough to tell later whether it has changed, and to put it back.

A record has places that change one by one. Those of an object are its attributes, by name. A container, a tensor and a
generator have only one, whose key is None.
"""

from __future__ import annotations

import copy
import enum
import math
import operator
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ..torch_private import MODULE_INTERNALS, renewed_attributes, write_count
from ..trees import bytes_of
from ..wrappers import local
from .attributes import (
    CLASS,
    LONG_IN_DATASET,
    Kind,
    generator_state,
    kind_of,
    left_out,
    namespace_of,
    set_generator_state,
)
from .marks import has_values, is_scalar, mark_of, mark_of_values
from .packing import UnstorableError, fill, has_secret
from .savepoint import is_equal, refill
from .withheld import Withheld

Key = str | None

_DAY = 86400.0
# These count from the machine's start, so only a reading from this process's life is taken for one of theirs.
_CLOCKS = {clock: clock() for clock in (time.monotonic, time.perf_counter)}
_SHOWN = 16  # The most items of a container that its description has.
_MOST_CELLS = 2**21  # A long container's rows are compared too, if they have no more items together.
_LARGEST_DECLARED = 2**26  # The most bytes of a `state_dict` that are copied.
_HUGE = 2**31  # A value of more bytes is not read at each save.


class _Gone:
    """The value of an attribute that has been deleted."""


GONE = _Gone()


class Record(ABC):
    """The record of the object `live`.

    Attributes:
        name: The object's, as `Names` has it.
        root: The name of the model, hook or other root under which it was found.
        holder: The name of the object whose attribute it is or lies in. For an object, its own.
        built: By place, what the constructor left there, in words.
        pinned: Places that count as changed whatever they hold, since a checkpoint has had them.
        is_nested: It is a plain object inside another, and no module, dataset or hook.
        is_made: It is a tensor that `before_run` has made or written to, so that a resume might do that otherwise.
    """

    is_nested = False
    is_made = False

    def __init__(self, live: Any, name: str, root: str, holder: str) -> None:
        self.live = live
        self.name = name
        self.root = root
        self.holder = holder
        self.built: dict[Key, str | None] = {}
        self.pinned: set[Key] = set()

    def name_of(self, key: Key) -> str:
        """What logs and checkpoints call a place."""
        return f"{self.name}[...]" if key is None else f"{self.name}.{key}"

    @abstractmethod
    def note(self) -> None:
        """Take the object as it is now for the one to compare with."""

    @abstractmethod
    def changes(self) -> list[Key]:
        """The places that differ from then."""

    @abstractmethod
    def value(self, key: Key) -> Any:
        """What is to be stored of a place."""

    @abstractmethod
    def load(self, key: Key, value: Any) -> None:
        """Give a place what `value` has returned, in this process or another."""

    @abstractmethod
    def put_back(self, key: Key) -> None:
        """Make a place what it was at `note`."""

    def describe(self) -> None:
        """Set `built`, before any code but the constructors has run."""
        self.built = {None: None if CLASS in self.name else describe(None, self.live)}

    def size(self) -> int:
        """The number of items or elements, by which a quick look passes over what is long."""
        return 0

    def anew(self) -> Record:
        """A second record of the same object, as it is now."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin.note()
        return twin


class Place(NamedTuple):
    """Something that can change by itself: an attribute, or what is in a container, a tensor or a generator."""

    record: Record
    key: Key

    @property
    def name(self) -> str:
        return self.record.name_of(self.key)

    @property
    def attribute(self) -> str:
        """The name of the attribute that it is or lies in, as `_not_saved` would have it."""
        return (
            self.key
            or re.split(r"[.\[#]", self.record.name.removeprefix(f"{self.record.holder}.").removeprefix(f"{CLASS}."))[0]
        )

    @property
    def value(self) -> Any:
        """The live object there."""
        return self.record.live if self.key is None else self.record.value(self.key)


class Attributes(Record):
    """Which value each attribute of an object had."""

    ignored: Collection[str] = ()

    def note(self) -> None:
        self.table = namespace_of(self.live)
        self.kept = dict(self.table)

    def describe(self) -> None:
        bases = reversed(type(self.live).__mro__)
        defaults = {key: each for base in bases for key, each in vars(base).items() if type(each) in (bool, int, float)}
        values = defaults | {key: each for key, each in self.kept.items() if key not in self.ignored}
        self.built = {key: describe(key, each) for key, each in values.items()}

    def changes(self) -> list[Key]:
        table, kept = self.table, self.kept
        if table.keys() == kept.keys() and all(map(operator.is_, table.values(), kept.values())):
            return []
        keys = [key for key in {**kept, **table} if not is_same(table.get(key, GONE), kept.get(key, GONE))]
        return [key for key in keys if self.is_state(key)]

    def is_state(self, key: str) -> bool:
        if key in self.ignored or key in left_out(self.live):
            return False
        return not isinstance(self.live, nn.Module) or key not in renewed_attributes(self.live)

    def value(self, key: Key) -> Any:
        assert key is not None
        return self.table.get(key, GONE)

    def load(self, key: Key, value: Any) -> None:
        assert key is not None
        if value is GONE:
            self.table.pop(key, None)
        else:
            self.table[key] = value

    def put_back(self, key: Key) -> None:
        assert key is not None
        self.load(key, self.kept.get(key, GONE))


def ignored_in_modules(*, has_saved_modes: bool) -> frozenset[str]:
    """What is in a module's `__dict__` and is no state of the user's."""
    return _OF_TORCH if has_saved_modes else _OF_TORCH - {"training"}


_OF_TORCH = MODULE_INTERNALS | {"forward"}


class Contents(Record):
    """Which items a list, a deque, a set or a dict had.

    A long one is stored as the positions of its first items, so that a shuffled dataset's rows stay out of checkpoints.
    """

    def note(self) -> None:
        self.kept = self._columns()
        self._rows: list[Any] = []  # Copies of the rows of a long one, which have no records of their own.

    def note_rows(self) -> None:
        """Have a change inside a row count as one of the container, such as a new label."""
        rows = self.kept[-1]
        is_table = len(rows) <= _MOST_CELLS // 8 and {dict, list}.issuperset(map(type, rows))
        if is_table and sum(map(len, rows)) <= _MOST_CELLS:
            self._rows = [row.copy() for row in rows]

    def _columns(self) -> list[list[Any]]:
        """The keys and the values, or the items."""
        live = self.live
        return [list(live.keys()), list(live.values())] if isinstance(live, dict) else [list(live)]

    def size(self) -> int:
        return len(self.live)

    def changes(self) -> list[Key]:
        """`[None]`, which stands for the whole container, if it has other items than were noted. Else nothing."""
        if len(self.live) != len(self.kept[0]):
            return [None]
        if not self.kept[0]:  # As most of a model's are.
            return []
        if isinstance(self.live, set):
            return [] if self.live.issuperset(self.kept[0]) else [None]
        pairs = list(zip([self.live] if type(self.live) is list else self._columns(), self.kept, strict=True))
        if self._is_long:
            is_alike = all(is_equal(*pair) for pair in pairs)
        else:
            is_alike = all(all(map(operator.is_, *pair)) or all(map(is_same, *pair)) for pair in pairs)
        return [] if is_alike and is_equal(self._rows and self.kept[-1], self._rows) else [None]

    @property
    def _is_long(self) -> bool:
        return len(self.kept[0]) > LONG_IN_DATASET and not isinstance(self.live, set)

    def _edited_rows(self) -> list[int]:
        rows = zip(self.kept[-1], self._rows, strict=False)
        return [position for position, (row, first) in enumerate(rows) if not is_equal(row, first)]

    def value(self, key: Key) -> Any:
        columns = self._columns()
        if self._is_long or self._rows:
            edited = {position: self.kept[-1][position].copy() for position in self._edited_rows()}
            return len(self.kept[0]), edited, *map(_by_position, columns, self.kept)
        return dict(zip(*columns, strict=True)) if isinstance(self.live, dict) else columns[0]

    def load(self, key: Key, value: Any) -> None:
        if type(value) is not tuple:
            self._fill([list(value), list(value.values())] if isinstance(value, dict) else [value])
            return
        length, edited, *columns = value
        if length != len(self.kept[0]):
            raise UnstorableError
        self.put_back(key)
        for position, row in edited.items():
            refill(self.kept[-1][position], row)
        self._fill([_placed(*column, kept=kept) for column, kept in zip(columns, self.kept, strict=True)])

    def put_back(self, key: Key) -> None:
        for position in self._edited_rows():
            refill(self.kept[-1][position], self._rows[position])
        self._fill(self.kept)

    def _fill(self, columns: list[list[Any]]) -> None:
        refill(self.live, dict(zip(*columns, strict=True)) if isinstance(self.live, dict) else columns[0])


def _by_position(now: list[Any], kept: list[Any]) -> tuple[Any, list[Any]]:
    """For each item its position among the first ones, or else -1; and those others."""
    positions = dict(zip(map(id, kept), range(len(kept)), strict=True))
    found = [positions.get(id(item), -1) for item in now]
    return np.array(found, dtype=np.int64), [item for item, position in zip(now, found, strict=True) if position < 0]


def _placed(positions: Any, others: list[Any], *, kept: list[Any]) -> list[Any]:
    rest = iter(others)
    return [next(rest) if position < 0 else kept[position] for position in positions.tolist()]


class Values(Record):
    """A checksum of a tensor or an array, and perhaps a copy. Code writes through `.data`, which torch can't count."""

    copy: Any = None

    @property
    def bytes(self) -> int:
        return int(self.live.nbytes if isinstance(self.live, np.ndarray) else bytes_of(self.live))

    def size(self) -> int:
        return math.prod(self.live.shape)

    def note(self) -> None:
        self._mark = self._mark_now()

    def _mark_now(self) -> Any:
        if self.bytes <= _HUGE or isinstance(self.live, nn.Parameter):
            return mark_of_values(self.live)
        return self.live.shape, None if isinstance(self.live, np.ndarray) else write_count(self.live)

    def keep_copy(self) -> None:
        """Copy the values, to the host, since the model needs a GPU's memory."""
        live = self.live
        self.copy = live.copy() if isinstance(live, np.ndarray) else local(live).detach().to("cpu", copy=True)

    def changes(self) -> list[Key]:
        return [None] if self._mark_now() != self._mark else []

    def value(self, key: Key) -> Any:
        return self.live.view() if isinstance(self.live, np.ndarray) else self.live.detach()

    def load(self, key: Key, value: Any) -> None:
        _overwrite(self.live, value)

    def put_back(self, key: Key) -> None:
        if self.copy is not None and not self.is_made:
            _overwrite(local(self.live), self.copy)


def _overwrite(live: Any, value: Any) -> None:
    if isinstance(live, torch.Tensor):
        fill(live, value)
    elif live.shape == value.shape:
        live[...] = value
    else:
        raise UnstorableError


class Gradient(Record):
    """A tensor's `grad`. The trainer's optimizers have none between two windows, but one of the user's may."""

    def name_of(self, key: Key) -> str:
        return self.name

    def describe(self) -> None:
        """No constructor sets one."""

    def note(self) -> None:
        self._mark = self._mark_now()
        self._kept = None if self.live.grad is None else self.live.grad.clone()

    def _mark_now(self) -> Any:
        return None if self.live.grad is None else mark_of_values(self.live.grad)

    def changes(self) -> list[Key]:
        return [None] if self._mark_now() != self._mark else []

    def value(self, key: Key) -> Any:
        return self.live.grad

    def load(self, key: Key, value: Any) -> None:
        self.live.grad = None if value is None else value.to(self.live.device, self.live.dtype)

    def put_back(self, key: Key) -> None:
        self.load(key, None if self._kept is None else self._kept.clone())


class Draws(Record):
    """The state of a random generator."""

    def note(self) -> None:
        self.kept = generator_state(self.live)

    def changes(self) -> list[Key]:
        return [None] if mark_of(self.value(None)) != mark_of(self.kept) else []

    def value(self, key: Key) -> Any:
        return generator_state(self.live)

    def load(self, key: Key, value: Any) -> None:
        set_generator_state(self.live, value)

    def put_back(self, key: Key) -> None:
        self.load(key, self.kept)


class Declared(Record):
    """An object of the user's that has a `state_dict`, which takes the place of its attributes and is always saved."""

    def name_of(self, key: Key) -> str:
        return f"{self.name}.state_dict()"

    def note(self) -> None:
        state = self.live.state_dict()
        self.kept = [copy.deepcopy(state)] if bytes_of(state) <= _LARGEST_DECLARED else []
        self._mark = mark_of(state)

    def changes(self) -> list[Key]:
        return [None] if mark_of(self.value(None)) != self._mark else []

    def value(self, key: Key) -> Any:
        return _detached(self.live.state_dict())

    def load(self, key: Key, value: Any) -> None:
        self.live.load_state_dict(value)

    def put_back(self, key: Key) -> None:
        for state in self.kept if self.changes() else ():
            self.load(key, copy.deepcopy(state))


def _detached(state: Any) -> Any:
    """A state whose containers and tensors are other objects, so that none is stored by its name alone."""
    if isinstance(state, dict):
        twin = copy.copy(state)
        twin.update({key: _detached(value) for key, value in state.items()})
        return twin
    if type(state) in (list, tuple):
        return type(state)(map(_detached, state))
    return state.detach() if isinstance(state, torch.Tensor) else copy.copy(state)


def is_same(one: Any, other: Any) -> bool:
    """Whether it is the same object, or an equal number or text."""
    return one is other or (type(one) is type(other) and is_scalar(one) and bool(one == other))


def is_outside(value: Any) -> bool:
    """Whether a value stands for something outside the run's state, as a file or the handle of a forward hook does."""
    kind = kind_of(type(value))
    is_data = is_scalar(value) or isinstance(value, (torch.Tensor, enum.Enum, frozenset, Withheld, _Gone))
    return kind is Kind.RESOURCE or (kind is None and not is_data and not callable(value))


def describe(key: Any, value: Any) -> str | None:
    """A first value in words, by which a resume notices that the user has changed it.

    It is None for what differs from start to start by itself, as a time does. A tensor's values may be random.
    """
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return None if isinstance(value, torch.Tensor) and not has_values(value) else f"of shape {list(value.shape)}"
    if is_scalar(value):
        return None if is_time(value) or has_secret(key, value) else repr(value)[:200]
    if kind_of(type(value)) not in (Kind.DICT, Kind.COLLECTION, Kind.TUPLE):
        return None
    if len(value) > _SHOWN:
        return f"of {len(value)} items"
    pairs = list(value.items()) if isinstance(value, dict) else [(key, item) for item in value]
    parts: Sequence[Any] = [describe(key, item) if is_scalar(item) else "..." for key, item in pairs]
    if None in parts:
        return None
    return f"[{', '.join(sorted(parts) if isinstance(value, set) else parts)}]"


def is_time(value: Any) -> bool:
    """Whether one of Python's clocks may have given this number lately."""
    if type(value) is int:
        return 0 <= time.time() - value < _DAY or 0 <= time.time_ns() - value < _DAY * 1e9
    if type(value) is not float or round(value, 4) == value:
        return False
    return 0 <= time.time() - value < _DAY or any(start <= value <= clock() for clock, start in _CLOCKS.items())
