"""A shuffle that is a function of the index, so it holds no table and costs the same at any size."""

from __future__ import annotations

import hashlib
import math
from typing import overload

import numpy as np
from numpy.typing import NDArray

_ROUNDS = 12
_CHUNK = 1024  # NumPy's cost is per call, so neighbours are computed together.


class Permutation:
    """The numbers below `size`, in an order that follows from `key` alone. Runs depend on it, so it must never change.

    It is a Feistel network on a grid that is just large enough. A number that lands past the end goes through it again.
    """

    def __init__(self, size: int, *key: object) -> None:
        self._size = size
        self._rows = math.isqrt(max(size - 1, 0)) + 1
        self._columns = max(-(-size // self._rows), 1)
        digest = hashlib.shake_128(repr(key).encode()).digest(8 * _ROUNDS)
        self._keys = np.frombuffer(digest, "<u8")
        self._first = 0  # The place of the first number in `_known`, the chunk that was computed last.
        self._known: list[int] = []

    def __len__(self) -> int:
        return self._size

    @overload
    def __getitem__(self, where: int) -> int: ...
    @overload
    def __getitem__(self, where: slice) -> list[int]: ...
    def __getitem__(self, where: int | slice) -> int | list[int]:
        places = range(self._size)[where]
        start, stop = (places, places + 1) if isinstance(places, int) else (places.start, places.stop)
        if not self._first <= start <= stop <= self._first + len(self._known):
            ahead = np.arange(start, min(max(stop, start + _CHUNK), self._size), dtype=np.uint64)
            self._first = start
            self._known = self._shuffled(ahead).tolist()
        found = self._known[start - self._first : stop - self._first]
        return found[0] if isinstance(places, int) else found[:: places.step]

    def _shuffled(self, numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
        """Send each of `numbers` through the network, until it lands below the size."""
        rows, columns = np.uint64(self._rows), np.uint64(self._columns)
        row, column = np.divmod(numbers, columns)
        for first, second in self._keys.reshape(-1, 2):
            row = (row + _scrambled(column ^ first) % rows) % rows
            column = (column + _scrambled(row ^ second) % columns) % columns
        result: NDArray[np.uint64] = row * columns + column
        is_past = result >= np.uint64(self._size)
        if is_past.any():
            result[is_past] = self._shuffled(result[is_past])
        return result


def _scrambled(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finalizer, in which each bit of the input reaches each of the output."""
    numbers = (numbers ^ (numbers >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return numbers ^ (numbers >> np.uint64(31))
