"""What a sampler or a stream carries from one pass over it to the next."""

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

_SHORT = 256
_NUMBERS = {bool, int, float}


class SamplerState:
    """Owns what a checkpoint keeps of a sampler or a stream between two passes over it.

    A list that a pass shuffles in place is put back, so that an epoch's order does not depend on the last.

    Numbers that a pass changes, such as a count of epochs, are saved. So is a `state_dict`.
    """

    def __init__(self, *owners: Any, by_numbers: bool = False) -> None:
        """With `by_numbers`, an owner's `state_dict` is not to be trusted."""
        self._owners = [owner for owner in owners if hasattr(owner, "__dict__")]
        self._uses_state = [has_state(owner) and not by_numbers for owner in self._owners]
        self._changed: list[set[str]] = [set() for _ in self._owners]
        self._before: list[Any] | None = None
        self._held: list[_Held] = []
        self.set_by_user: set[str] = set()  # The attributes that were changed from outside during this pass.

    @contextmanager
    def during_pass(self) -> Iterator[None]:
        self._before, self.set_by_user = self._now(), set()
        owners = [owner for owner in self._owners if not has_state(owner)]
        held = (_Held(owner, key) for owner in owners for key in vars(owner))
        self._held = [each for each in held if each.orders]
        try:
            yield
        finally:
            for each in self._held:
                each.put_back()
            self._held = []

    @contextmanager
    def between_reads(self) -> Iterator[None]:
        """While a stream's batch is trained on. What changes then is a hook's doing, and stays."""
        looks = [each.look() for each in self._held]
        try:
            yield
        finally:
            for index, each in enumerate(self._held):
                if each.has_changed_since(looks[index]):
                    self._held[index] = _Held(each.owner, each.key)
                    self.set_by_user.add(each.key)

    def state(self, *, pass_is_over: bool) -> list[Any]:
        """Inside an epoch, the state from before its pass, since a resume makes that pass again."""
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


class _Held:
    """An attribute's lists as a pass found them."""

    def __init__(self, owner: Any, key: str) -> None:
        self.owner, self.key, self._value = owner, key, vars(owner)[key]
        self.orders = [(order, _copy(order)) for order in orders_in(self._value)]
        # Looking at a long list after each batch would cost too much. It is the pass's if it was shuffled.
        self._short = [order for order, _ in self.orders[:_SHORT] if len(order) <= _SHORT]
        self._long = [pair for pair in self.orders if len(pair[0]) > _SHORT]
        self._left_alone: list[Any] | None = None  # Those long ones that the first read has not changed.

    def look(self) -> tuple[Any, list[Any]]:
        if self._left_alone is None:
            self._left_alone = [order for order, content in self._long if _is_same(order, content)]
        return vars(self.owner).get(self.key), list(map(_copy, self._short))

    def has_changed_since(self, look: tuple[Any, list[Any]]) -> bool:
        return vars(self.owner).get(self.key) is not look[0] or not all(map(_is_same, self._short, look[1]))

    def put_back(self) -> None:
        for order, content in self.orders:
            is_in_doubt = any(order is each for each in self._left_alone or ())
            if is_in_doubt and (_is_same(order, content) or not _is_shuffled(order, content)):
                continue
            if len(order) == len(content):
                order[:] = content
        if type(now := vars(self.owner).get(self.key)) is type(self._value) and len(now) == len(self._value):
            vars(self.owner)[self.key] = self._value


def numbers_of(owner: Any) -> dict[str, Any]:
    return {key: value for key, value in getattr(owner, "__dict__", {}).items() if type(value) in _NUMBERS}


def orders_in(value: Any) -> Iterator[Any]:
    """Each list or vector in `value` that could be shuffled."""
    is_vector = isinstance(value, torch.Tensor) and value.ndim == 1 and not value.is_floating_point()
    if (
        is_vector
        or isinstance(value, list)
        or (type(value) is np.ndarray and value.ndim == 1 and value.flags.writeable)
    ):
        yield value
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    if len(parts) <= 10_000 and isinstance(next(iter(parts), None), (list, np.ndarray)):
        for part in parts:
            yield from orders_in(part)


def _copy(order: Any) -> Any:
    return order.clone() if isinstance(order, torch.Tensor) else order.copy()


def _is_same(order: Any, content: Any) -> bool:
    if isinstance(order, list):
        return len(order) == len(content) and all(map(operator.is_, order, content))
    return torch.equal(order, content) if isinstance(order, torch.Tensor) else order.tobytes() == content.tobytes()


def _is_shuffled(order: Any, content: Any) -> bool:
    if isinstance(order, list):
        return sorted(map(id, order)) == sorted(map(id, content))
    return Counter(map(repr, order.tolist())) == Counter(map(repr, content.tolist()))
