"""What reading does to the user's samplers and streams, and how a resume or a rollback makes up for it.

A pass over such an object may change it: it counts its epochs, or shuffles a list in place. `SamplerState` saves or
undoes that, so that a new process gets the same next pass. `InitialState` returns the objects to how they were built.
"""

from __future__ import annotations

import copy
import operator
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from .source import has_state

_SHORT = 256  # The longest list that is compared after each batch of a stream.
_NUMBERS = {bool, int, float}


class SamplerState:
    """What a checkpoint keeps of samplers or streams, which are called the owners here.

    An owner's `state_dict` is saved if it has one. Otherwise those of its numeric attributes are saved that a pass
    changes, such as a count of epochs. A list that a pass shuffles in place is not saved but put back, so that an
    epoch's order does not depend on the last.

    Args:
        owners: The objects to watch. None is ignored.
        by_numbers: Go by the numeric attributes even if an owner has a `state_dict`, since that is not to be trusted.
    """

    def __init__(self, *owners: Any, by_numbers: bool = False) -> None:
        self._owners = [owner for owner in owners if hasattr(owner, "__dict__")]
        self._uses_state = [has_state(owner) and not by_numbers for owner in self._owners]
        self._changed: list[set[str]] = [set() for _ in self._owners]
        self._before: list[Any] | None = None
        self._saved: list[_SavedLists] = []
        self.set_by_user: set[str] = set()  # The attributes that were changed from outside during this pass.

    @contextmanager
    def during_pass(self) -> Iterator[None]:
        """Wrap one pass over the owners. It notes their state at the start, and puts their lists back at the end."""
        self._before = self._now()
        self.set_by_user = set()
        owners = [owner for owner in self._owners if not has_state(owner)]
        saved = (_SavedLists(owner, key) for owner in owners for key in vars(owner))
        self._saved = [each for each in saved if each.orders]
        try:
            yield
        finally:
            for each in self._saved:
                each.put_back()
            self._saved = []

    @contextmanager
    def between_reads(self) -> Iterator[None]:
        """Wrap the training on one of a stream's batches. A list that changes then is a hook's doing, and stays."""
        snapshots = [each.snapshot() for each in self._saved]
        try:
            yield
        finally:
            for index, each in enumerate(self._saved):
                if each.has_changed_since(snapshots[index]):
                    self._saved[index] = _SavedLists(each.owner, each.key)
                    self.set_by_user.add(each.key)

    def state(self, *, pass_is_over: bool) -> list[Any]:
        """One state for each owner. Inside an epoch it is that from before the pass, which a resume makes again."""
        now = self._now()
        states = []
        for uses, changed, before, after in zip(self._uses_state, self._changed, self._before or now, now, strict=True):
            chosen = after if pass_is_over else before
            if not uses:
                changed.update(key for key in before if before[key] != after.get(key))
                chosen = {key: chosen[key] for key in sorted(changed) if key in chosen}
            states.append(chosen)
        return states

    def load(self, states: list[Any]) -> None:
        """Give the owners what `state` has returned."""
        self._before = None
        for owner, uses, changed, state in zip(self._owners, self._uses_state, self._changed, states, strict=False):
            if uses:
                owner.load_state_dict(copy.deepcopy(state))
            else:
                changed.update(state)
                vars(owner).update(state)

    def _now(self) -> list[Any]:
        pairs = zip(self._owners, self._uses_state, strict=True)
        return [copy.deepcopy(owner.state_dict()) if uses else numbers_of(owner) for owner, uses in pairs]


class _SavedLists:
    """Copies of the lists in one attribute of `owner`, taken at the start of a pass."""

    def __init__(self, owner: Any, key: str) -> None:
        self.owner = owner
        self.key = key
        self._value = vars(owner)[key]
        self.orders = [(order, _copy(order)) for order in orders_in(self._value)]
        # Looking at a long list after each batch would cost too much. It is the pass's if it was shuffled.
        self._short = [order for order, _ in self.orders[:_SHORT] if len(order) <= _SHORT]
        self._long = [pair for pair in self.orders if len(pair[0]) > _SHORT]
        self._left_alone: list[Any] | None = None  # Those long ones that the first read has not changed.

    def snapshot(self) -> tuple[Any, list[Any]]:
        """The attribute's value and copies of its short lists, for `has_changed_since`."""
        if self._left_alone is None:
            self._left_alone = [order for order, content in self._long if _is_same(order, content)]
        return vars(self.owner).get(self.key), list(map(_copy, self._short))

    def has_changed_since(self, snapshot: tuple[Any, list[Any]]) -> bool:
        return vars(self.owner).get(self.key) is not snapshot[0] or not all(map(_is_same, self._short, snapshot[1]))

    def put_back(self) -> None:
        """Undo the shuffles of the pass. A list that has another length now is left as it is."""
        for order, content in self.orders:
            is_in_doubt = any(order is each for each in self._left_alone or ())
            if is_in_doubt and (_is_same(order, content) or not _is_shuffled(order, content)):
                continue
            if len(order) == len(content):
                order[:] = content
        now = vars(self.owner).get(self.key)
        if type(now) is type(self._value) and len(now) == len(self._value):
            vars(self.owner)[self.key] = self._value


def numbers_of(owner: Any) -> dict[str, Any]:
    """The attributes of `owner` that are plain numbers or booleans."""
    return {key: value for key, value in getattr(owner, "__dict__", {}).items() if type(value) in _NUMBERS}


def orders_in(value: Any) -> Iterator[Any]:
    """Each list or vector in `value` that could be shuffled."""
    is_vector = isinstance(value, torch.Tensor) and value.ndim == 1 and not value.is_floating_point()
    is_array = type(value) is np.ndarray and value.ndim == 1 and value.flags.writeable
    if is_vector or is_array or isinstance(value, list):
        yield value
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    if len(parts) <= 10_000 and isinstance(next(iter(parts), None), (list, np.ndarray)):
        for part in parts:
            yield from orders_in(part)


def _copy(order: Any) -> Any:
    return order.clone() if isinstance(order, torch.Tensor) else order.copy()


def _is_same(order: Any, content: Any) -> bool:
    """Whether a list or vector still equals its copy. A list's items go by identity, since they may be anything."""
    if isinstance(order, list):
        return len(order) == len(content) and all(map(operator.is_, order, content))
    return torch.equal(order, content) if isinstance(order, torch.Tensor) else order.tobytes() == content.tobytes()


def _is_shuffled(order: Any, content: Any) -> bool:
    """Whether both have the same items, in whichever order."""
    if isinstance(order, list):
        return sorted(map(id, order)) == sorted(map(id, content))
    return Counter(map(repr, order.tolist())) == Counter(map(repr, content.tolist()))


class InitialState:
    """Lets a rollback undo what reading has done to the user's objects, which a new process would build anew.

    A checkpoint can't: it has no data state before the first batch, and no number that a pass has yet to change.

    Args:
        counting: The objects whose numeric attributes to keep.
        stateful: The objects whose `state_dict` to keep, if they have one.
    """

    def __init__(self, counting: list[Any], stateful: list[Any]) -> None:
        self._counting = [owner for owner in counting if hasattr(owner, "__dict__")]
        self._stateful = list(filter(has_state, stateful))
        self._changed: list[set[str]] = [set() for _ in self._counting]
        self._numbers: list[dict[str, Any]] = []
        self._states: list[Any] | None = None

    def note(self) -> None:
        """Record the state, before anything reads from the objects or loads into them. Only the first call counts."""
        if self._states is None:
            self._numbers = list(map(numbers_of, self._counting))
            self._states = [copy.deepcopy(owner.state_dict()) for owner in self._stateful]

    @contextmanager
    def during_pass(self) -> Iterator[None]:
        """Notes which numbers a pass changes. The others are the user's to set."""
        before = list(map(numbers_of, self._counting))
        try:
            yield
        finally:
            for owner, changed, numbers in zip(self._counting, self._changed, before, strict=True):
                after = numbers_of(owner)
                changed.update(key for key in numbers if numbers[key] != after.get(key))

    def put_back(self) -> None:
        """Return the objects to the state that `note` has recorded."""
        if self._states is None:
            return
        for owner, changed, numbers in zip(self._counting, self._changed, self._numbers, strict=True):
            vars(owner).update({key: numbers[key] for key in changed & numbers.keys()})
        for owner, state in zip(self._stateful, self._states, strict=True):
            owner.load_state_dict(copy.deepcopy(state))
