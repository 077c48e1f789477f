"""Lays out sequences in rows, so that little room is left. It goes by their lengths alone."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray


def pack(lengths: NDArray[np.int32], room: int) -> Iterator[NDArray[np.int64]]:
    """Blocks of rows, each a matrix with the indices of one row's sequences in a line. Those of length 0 are left out.

    A row takes the longest sequence that is left, and then those that fill it best. That choice is repeated for as long
    as there are such sequences, so the work goes by the number of different lengths, and not by that of sequences.
    """
    counts = np.bincount(lengths)
    by_length = np.argsort(lengths, kind="stable")
    taken = np.cumsum(counts) - counts  # For each length, where in `by_length` its next sequence is.
    left = {int(length): int(counts[length]) for length in np.flatnonzero(counts) if length}
    present = sorted(left)
    while present:
        longest = present[-1]
        left[longest] -= 1
        pattern = Counter([longest, *_best_fill(room - longest, present, left)])
        left[longest] += 1
        rows = min(left[length] // copies for length, copies in pattern.items())
        columns = []
        for length, copies in pattern.items():
            columns.append(by_length[taken[length] : taken[length] + rows * copies].reshape(rows, copies))
            taken[length] += rows * copies
            left[length] -= rows * copies
            if not left[length]:
                del present[bisect_right(present, length) - 1]
        yield np.concatenate(columns, axis=1)


def _best_fill(room: int, present: list[int], left: dict[int, int]) -> list[int]:
    """The lengths whose sum comes closest to `room`. Long ones are tried first, since short ones fit more gaps.

    Bit n of `sums` says whether some of the sequences that were tried so far add up to n.
    """
    sums, fitting = 1, (1 << room + 1) - 1
    tried: list[tuple[int, int]] = []  # Each sequence that has made a new sum, with `sums` as they were before it.
    for place in reversed(range(bisect_right(present, room))):
        length = present[place]
        for _ in range(min(left[length], room // length)):
            more = (sums | sums << length) & fitting
            if more == sums:
                break
            tried.append((length, sums))
            sums = more
        if sums >> room:
            break
    total, chosen = sums.bit_length() - 1, []
    for length, before in reversed(tried):
        if not before >> total & 1:
            chosen.append(length)
            total -= length
    return chosen
