"""What the user's data objects held before the run read from them."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .sampler_state import numbers_of
from .source import has_state


class InitialState:
    """Lets a rollback undo what reading has done to the objects, which a new process would build anew.

    A checkpoint can't: it has no data state before the first batch, and no number that a pass has yet to change.
    Of `counting` this keeps the numbers among their attributes, and of `stateful` the `state_dict`, if they have one.
    """

    def __init__(self, counting: list[Any], stateful: list[Any]) -> None:
        self._counting = [owner for owner in counting if hasattr(owner, "__dict__")]
        self._stateful = list(filter(has_state, stateful))
        self._changed: list[set[str]] = [set() for _ in self._counting]
        self._numbers: list[dict[str, Any]] = []
        self._states: list[Any] | None = None

    def note(self) -> None:
        """Call before anything reads from the objects or loads into them. Only the first call counts."""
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
        if self._states is None:
            return
        for owner, changed, numbers in zip(self._counting, self._changed, self._numbers, strict=True):
            vars(owner).update({key: numbers[key] for key in changed & numbers.keys()})
        for owner, state in zip(self._stateful, self._states, strict=True):
            owner.load_state_dict(copy.deepcopy(state))
