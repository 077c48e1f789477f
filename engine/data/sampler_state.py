"""What a sampler or a stream carries from one pass over it to the next."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from .source import has_state


class SamplerState:
    """Owns what a checkpoint keeps of a sampler or a stream between two passes over it.

    A list that a pass shuffles in place is put back, so that an epoch's order does not depend on the last.

    Numbers that a pass changes, such as a count of epochs, are saved. So is a `state_dict`.
    """

    def __init__(self, *owners: Any) -> None:
        self._owners = [owner for owner in owners if hasattr(owner, "__dict__")]
        self._changed: list[set[str]] = [set() for _ in self._owners]
        self._before: list[Any] | None = None

    @contextmanager
    def during_pass(self) -> Iterator[None]:
        self._before = self._now()
        held = [
            (owner, key, value) for owner in self._owners if not has_state(owner) for key, value in vars(owner).items()
        ]
        orders = [(owner, key, value, list(_orders(value))) for owner, key, value in held if not _is_number(value)]
        try:
            yield
        finally:
            for owner, key, value, parts in orders:
                for part, content in parts:
                    if len(part) == len(content):
                        part[:] = content
                if parts and type(now := vars(owner).get(key)) is type(value) and len(now) == len(value):
                    vars(owner)[key] = value

    def state(self, *, pass_is_over: bool) -> list[Any]:
        """Inside an epoch, the state from before its pass, since a resume makes that pass again."""
        now = self._now()
        states = []
        for owner, changed, before, after in zip(self._owners, self._changed, self._before or now, now, strict=True):
            chosen = after if pass_is_over else before
            if not has_state(owner):
                changed.update(key for key in before if before[key] != after.get(key))
                chosen = {key: chosen[key] for key in sorted(changed) if key in chosen}
            states.append(chosen)
        return states

    def load(self, states: list[Any]) -> None:
        self._before = None
        for owner, changed, state in zip(self._owners, self._changed, states, strict=False):
            if has_state(owner):
                owner.load_state_dict(copy.deepcopy(state))
            else:
                changed.update(state)
                vars(owner).update(state)

    def _now(self) -> list[Any]:
        return [copy.deepcopy(owner.state_dict()) if has_state(owner) else numbers_of(owner) for owner in self._owners]


def numbers_of(owner: Any) -> dict[str, Any]:
    return {key: value for key, value in vars(owner).items() if _is_number(value)}


def _is_number(value: Any) -> bool:
    return type(value) in (bool, int, float)


def _orders(value: Any) -> Iterator[tuple[Any, Any]]:
    """Each list or vector in `value` that could be shuffled, with a copy of its content."""
    if isinstance(value, torch.Tensor) and value.ndim == 1 and not value.is_floating_point():
        yield value, value.clone()
    elif isinstance(value, list) or (type(value) is np.ndarray and value.ndim == 1 and value.flags.writeable):
        yield value, value.copy()
    parts = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []
    for part in parts if parts and isinstance(parts[0], (list, np.ndarray)) and len(parts) <= 10_000 else ():
        yield from _orders(part)
