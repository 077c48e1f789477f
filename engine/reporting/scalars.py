"""What a dashboard can draw of the values that are logged."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def scalars(prefix: str, values: Mapping[str, Any]) -> dict[str, float]:
    """The numbers in `values`, by names such as `val/accuracy`. Text and lists are left out."""
    found = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            found.update(scalars(f"{prefix}/{key}", value))
        elif isinstance(value, (int, float)):
            found[f"{prefix}/{key}"] = float(value)
    return found
