"""Finds and seeds the random generators that a dataset, collator or sampler keeps for itself.

Each is seeded by its place in the order in which they are found. Recorded runs depend on that order, so it must not
change.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch

from ..rng import derive
from ..state.attributes import GENERATORS, seed_generator
from .mixture import Mixture

_DEPTH = 5
# A longer list holds samples, not parts.
_MAX_PARTS = 64


def find_generators(*owners: Any) -> list[Any]:
    """The generators among the attributes of `owners` and of their parts, such as a list of transforms."""
    found = find_parts(owners, lambda value: isinstance(value, GENERATORS))
    return [generator for generator in found if generator is not torch.default_generator]


def find_parts(owners: Iterable[Any], matches: Callable[[Any], bool]) -> list[Any]:
    """Search `owners` and their attributes breadth first, and return the objects for which `matches` is true."""
    found: list[Any] = []
    seen: set[int] = set()
    level = list(owners)
    # A mixture's sources are searched as deep as they would be alone, however many there are.
    for owner in level:
        level += owner.datasets.values() if isinstance(owner, Mixture) else ()
    for _ in range(_DEPTH + 1):
        below: list[Any] = []
        for value in level:
            if id(value) in seen or isinstance(value, (type, ModuleType, torch.Tensor)):
                continue
            seen.add(id(value))
            if matches(value):
                found.append(value)
            elif not isinstance(value, (list, tuple, dict)):
                below += getattr(value, "__dict__", {}).values()
            elif len(value) <= _MAX_PARTS:
                below += value.values() if isinstance(value, dict) else value
        level = below
    return found


def seed_generators(generators: Iterable[Any], seed: int) -> None:
    """Give each generator a seed that follows from `seed` and its place in the list."""
    for index, generator in enumerate(generators):
        seed_generator(generator, derive(seed, index))
