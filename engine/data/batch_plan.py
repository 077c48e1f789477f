"""Which samples of a map-style dataset go into which batch, on which rank."""

from __future__ import annotations

import random
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler

from .. import rng
from ..distributed.world import Share
from .generators import find_generators, seed_generators, set_epoch
from .source import DataSource

# A batch's indices; a key that differs for each batch of an epoch, and seeds it; and the samples that all
# ranks together have consumed after it.
PlannedBatch = tuple[list[Any], int, int]

_COMPARED = 32


class BatchPlan:
    """An epoch's batches for one rank, from a position on. Building it reads no sample."""

    def __init__(
        self,
        source: DataSource,
        seed: int,
        epoch: int,
        share: Share,
        position: int,
        limit: int | None,
        order: Any = None,
    ) -> None:
        """`order` stands in for the shuffled table of indices: it has a length, and takes slices."""
        self._rank, self._ranks = share
        sampler = source.own_sampler
        # A sampler that is split already gives this rank's share alone.
        self._scale = share.among if is_split(sampler) else 1
        self._sharing = share.among // self._scale
        self._size = (source.batch_size or 1) * self._sharing
        self._offset = position // self._scale
        self._ends: list[int] | None = None
        self._items: Sequence[Any] | np.ndarray[Any, Any]
        if source.batch_sampler is not None:
            self._items = self._draw_batches(sampler, seed, epoch, limit)
            self._ends = [0, *accumulate(map(len, self._items))]
            self._offset = bisect_left(self._ends, self._offset + 1) - 1
            self._size = self._sharing
        elif sampler is not None:
            with _sampling(sampler, seed, epoch):
                self._items = list(
                    islice(_bounded(sampler), None if limit is None else self._offset + limit * self._size)
                )
        elif order is not None:
            self._items = order
        elif source.shuffle:
            self._items = np.random.default_rng([seed, epoch]).permutation(len(source.dataset))
        else:
            self._items = range(len(source.dataset))
        drop_last = source.drop_last and source.batch_sampler is None
        steps = count_steps(max(len(self._items) - self._offset, 0), self._size, drop_last)
        self.steps = steps if limit is None else min(steps, limit)

    def _draw_batches(self, sampler: Any, seed: int, epoch: int, limit: int | None) -> list[list[Any]]:
        batches: list[list[Any]] = []
        samples = ahead = 0
        with _sampling(sampler, seed, epoch):
            for batch in _bounded(sampler):
                if limit is not None and ahead >= limit * self._sharing:
                    break
                batches.append(list(batch))
                samples += len(batches[-1])
                ahead += samples > self._offset
        return batches

    def beginning(self) -> list[int]:
        """The epoch's first few indices, as far as they are numbers, by which a resume knows its order again."""
        firsts: Any = self._items[:_COMPARED]
        items = (index for batch in firsts for index in batch) if self._ends is not None else iter(firsts)
        return [int(index) for index in islice(items, _COMPARED) if isinstance(index, (int, np.integer))]

    def draw(self, count: int, end: int, seed: int) -> list[Any]:
        """Some of a sampler's indices up to the position `end`, which every resume has drawn too, or a few more."""
        dice, end = random.Random(seed), max(end // self._scale, _COMPARED)
        if self._ends is None:
            return [self._items[dice.randrange(min(end, len(self._items)))] for _ in range(count)]
        batches = min(bisect_left(self._ends, end), len(self._items))
        return [dice.choice(batch) for _ in range(count) if (batch := self._items[dice.randrange(batches)])]

    def __iter__(self) -> Iterator[PlannedBatch]:
        mine, is_array = self._rank % self._sharing, isinstance(self._items, np.ndarray)
        for first in range(self._offset, self._offset + self.steps * self._size, self._size):
            taken: Any = self._items[first : first + self._size]
            chunk = taken.tolist() if is_array else list(taken)
            last = first + len(chunk)
            if self._ends is not None:
                # Repeats fill a short last step, so that the ranks stay in step.
                chunk, first, last = chunk[mine % len(chunk)], self._ends[first], self._ends[last]
            elif self._sharing > 1:
                padded = len(chunk) + -len(chunk) % self._sharing
                chunk = [chunk[index % len(chunk)] for index in range(mine, padded, self._sharing)]
            yield chunk, first * self._ranks + self._rank, last * self._scale


def steps_per_epoch(source: DataSource, ranks: int) -> int | None:
    sampler = source.own_sampler
    if (length := length_of(source.dataset if sampler is None else sampler)) is None:
        return None
    sharing = 1 if is_split(sampler) else source.micro_batches or ranks
    if source.batch_sampler is not None:
        return count_steps(length, sharing, source.drop_last and source.micro_batches is not None)
    return count_steps(length, (source.batch_size or 1) * sharing, source.drop_last)


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):  # Wrappers define __len__ whatever they wrap.
        return None


def _bounded(sampler: Any) -> Iterator[Any]:
    """Some endless samplers give an epoch's length as theirs. Any other gets to run to its end."""
    items, length = iter(sampler), length_of(sampler)
    yield from islice(items, length)
    # A batch sampler's length is often an estimate, and its last batches must not be lost.
    rest = list(islice(items, (length or 0) + 1))
    if len(rest) <= (length or 0):
        yield from rest


def is_split(sampler: Any) -> bool:
    while sampler is not None:
        if (
            isinstance(sampler, DistributedSampler)
            or hasattr(sampler, "num_replicas")
            or hasattr(sampler, "world_size")
        ):
            return True
        sampler = getattr(sampler, "sampler", None)
    return False


def count_steps(items: int, size: int, drop_last: bool) -> int:
    return items // size if drop_last else -(-items // size)


def _sampling(sampler: Any, seed: int, epoch: int) -> Any:
    own_seed = rng.derive(seed, "sampler", epoch)
    set_epoch(sampler, epoch)
    set_epoch(getattr(sampler, "sampler", None), epoch)
    seed_generators(find_generators(sampler), own_seed)
    return rng.preserved(own_seed)
