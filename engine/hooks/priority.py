"""The order of hooks within a stage."""

from __future__ import annotations

from enum import IntEnum

from ..errors import ConfigError, suggest


class Priority(IntEnum):
    """Lower runs first. Any whole number from 0 to 100 will do."""

    HIGHEST = 0
    VERY_HIGH = 10
    HIGH = 30
    ABOVE_NORMAL = 40
    NORMAL = 50
    BELOW_NORMAL = 60
    LOW = 70
    VERY_LOW = 90
    LOWEST = 100


def as_number(priority: object) -> int:
    if isinstance(priority, str):
        if priority.upper() not in Priority.__members__:
            raise ConfigError(f"{priority!r} is not a priority.{suggest(priority, Priority.__members__)}")
        return Priority[priority.upper()].value
    if isinstance(priority, bool) or not isinstance(priority, int) or not 0 <= priority <= 100:
        raise ConfigError(f"A priority is a name such as LOW, or a whole number from 0 to 100. Found {priority!r}.")
    return int(priority)
