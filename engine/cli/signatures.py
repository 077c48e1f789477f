"""What a config can say to a registered class."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from ..builder import LR_SCHEDULERS, OPTIMIZERS, Registry
from ..builder.arguments import parameters


def arguments_of(factory: Callable[..., Any], registry: Registry) -> tuple[dict[str, inspect.Parameter], bool]:
    """The arguments by name, without those that the trainer supplies, and whether it takes any others."""
    known, is_open = parameters(factory)
    supplied = None
    if registry in (OPTIMIZERS, LR_SCHEDULERS):
        supplied = "optimizer" if registry is LR_SCHEDULERS and "optimizer" in known else next(iter(known), None)
    return {name: parameter for name, parameter in known.items() if name != supplied}, is_open


def summary_of(factory: Callable[..., Any]) -> str:
    """The first paragraph of its own docstring. A dataclass without one has its signature there."""
    text = " ".join(inspect.cleandoc(factory.__doc__ or "").partition("\n\n")[0].split())
    return "" if text.startswith(f"{getattr(factory, '__name__', '')}(") else text


def is_plain(value: Any) -> bool:
    """Whether JSON can hold it."""
    if isinstance(value, (list, tuple)):
        return all(map(is_plain, value))
    if isinstance(value, dict):
        return all(isinstance(key, str) and is_plain(item) for key, item in value.items())
    return value is None or isinstance(value, (bool, int, str)) or (isinstance(value, float) and abs(value) < 1e308)
