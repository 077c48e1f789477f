"""Which of several weighted sources has its turn at a position. Pure functions of integers, which must never change.

Positions come in blocks. A block is a row of evenly spaced marks, laid over the weights end to end, and each source
gets as many turns as marks fall on it: its share, rounded up or down. From block to block the marks shift by the golden
ratio, so the rounding evens out, also for a source whose share of a block is far below one.
"""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, pairwise

BLOCK = 1000

_UNIT = 2**64  # The distance between two marks.
_SHIFT = 0x9E3779B97F4A7C15


class Shares:
    """The turns of sources, which are known by their places in `weights`."""

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(repr(float(weight))) for weight in weights]  # As written: 0.7 is 700 in every block.
        self._borders = [int(end / sum(exact) * BLOCK * _UNIT) for end in accumulate(exact, initial=Fraction(0))]

    def turns(self, block: int) -> list[int]:
        """The source for each position of a block. Each one's turns are spread evenly, so a batch has the mix too."""
        shift = block * _SHIFT % _UNIT
        marks = [(border + shift) // _UNIT for border in self._borders]
        counts = [end - start for start, end in pairwise(marks)]
        spread = (((turn + 0.5) / count, source) for source, count in enumerate(counts) for turn in range(count))
        return [source for _, source in sorted(spread)]

    def counts(self, position: int) -> list[int]:
        """The turns that each source has had before `position`."""
        blocks, inside = divmod(position, BLOCK)
        marks = [_floor_sum(blocks, _UNIT, _SHIFT, border) for border in self._borders]
        counts = [end - start for start, end in pairwise(marks)]
        for source in self.turns(blocks)[:inside] if inside else ():
            counts[source] += 1
        return counts


def _floor_sum(count: int, divisor: int, slope: int, offset: int) -> int:
    """The sum of (slope * i + offset) // divisor for i below `count`, in the steps of Euclid's algorithm."""
    total = 0
    while count:
        total += slope // divisor * count * (count - 1) // 2 + offset // divisor * count
        slope, offset = slope % divisor, offset % divisor
        # What is left counts the grid points under a line, which can be done along the other axis.
        count, offset = divmod(slope * count + offset, divisor)
        divisor, slope = slope, divisor
    return total
