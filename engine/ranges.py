"""Sets of iterations, as sorted ranges from 1 that include both ends."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Sequence

from .errors import first_few

Range = tuple[int, int]


def merged(ranges: Iterable[Sequence[int]]) -> list[Range]:
    """The same iterations in ranges that neither overlap nor touch."""
    found: list[Range] = []
    for first, last in sorted(map(tuple, ranges)):
        if found and first <= found[-1][1] + 1:
            found[-1] = found[-1][0], max(found[-1][1], last)
        else:
            found.append((first, last))
    return found


def meets(ranges: Sequence[Range], first: int, last: int) -> bool:
    """Whether `ranges`, which are merged, have any iteration from `first` to `last`."""
    index = bisect_left(ranges, first, key=lambda each: each[1])
    return index < len(ranges) and ranges[index][0] <= last


def up_to(ranges: Iterable[Range], end: int) -> list[Range]:
    """The part of `ranges` up to and including iteration `end`."""
    return [(first, min(last, end)) for first, last in ranges if first <= end]


def count(ranges: Iterable[Range]) -> int:
    """The number of iterations in `ranges`, which are merged."""
    return sum(last - first + 1 for first, last in ranges)


def in_words(ranges: Sequence[Range]) -> str:
    """Ranges for a message, as in `iterations 3, 120-140`."""
    listed = first_few((str(first) if first == last else f"{first}-{last}" for first, last in ranges), 8)
    return f"iteration{'' if count(ranges) == 1 else 's'} {listed}"
