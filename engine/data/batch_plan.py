"""Which samples of a map-style dataset go into which batch, on which rank.

A plan is a function of the seed, the epoch and the position, which is the number of samples that all ranks together
have consumed in the epoch. So a resume builds the plan from its position on, and reads no sample to get there.
"""

from __future__ import annotations

import random
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler

from .. import rng
from ..distributed.world import Share
from .generators import find_generators, seed_generators
from .source import DataSource, set_epoch

# A batch's indices; a key that differs for each batch of an epoch, and seeds it; and the position after it.
PlannedBatch = tuple[list[Any], int, int]

_COMPARED = 32  # How many of an epoch's first indices a checkpoint keeps, to notice another order at a resume.


class BatchPlan:
    """The rest of an epoch for one rank. Iterating it gives `steps` planned batches.

    Each step takes the next slice of the epoch's order, and the ranks deal that slice out among themselves. The items
    of the order are indices, or whole batches if the user has a batch sampler. A sampler of the user's is read once, up
    front and under a seed of its own.

    Args:
        source: The dataset, with its sampler and batch size.
        seed: The run's seed.
        epoch: The epoch, from 0, which a sampler is told.
        number: The pass, which decides the order. It is the epoch, unless epochs are cut short.
        share: This rank, and the number of ranks.
        position: The samples of the epoch that are consumed already.
        limit: The most steps to plan, if there is a limit.
        order: Takes the place of the shuffled table of indices. It needs a length, and must take slices.
    """

    def __init__(
        self,
        source: DataSource,
        seed: int,
        epoch: int,
        number: int,
        share: Share,
        position: int,
        limit: int | None,
        order: Any = None,
    ) -> None:
        self._rank, self._ranks = share
        sampler = source.own_sampler
        # A sampler that is split already gives this rank's share alone.
        self._scale = share.among if is_split(sampler) else 1
        self._sharing = share.among // self._scale  # The ranks that deal out `_items` among themselves.
        self._size = (source.batch_size or 1) * self._sharing  # The items of a step.
        self._offset = position // self._scale  # The first item that is not consumed.
        self._ends: list[int] | None = None  # Under a batch sampler, the samples before each of its batches.
        self._items: Sequence[Any] | np.ndarray[Any, Any]
        self._skipped = 0  # The samples of the first batch that are consumed, as its sampler made smaller ones then.
        # Fewer or more ranks may have left the position inside a step of these. Those that are ahead skip a sample.
        self._surplus = position % self._scale if source.batch_sampler is None else 0
        if source.batch_sampler is not None:
            with _sampling(sampler, seed, epoch, number):
                self._items = self._draw_batches(sampler, limit)
            self._ends = [0, *accumulate(map(len, self._items))]
            samples, self._offset = self._offset, bisect_left(self._ends, self._offset + 1) - 1
            self._skipped = samples - self._ends[self._offset]
            self._size = self._sharing
        elif sampler is not None:
            stop = None if limit is None else self._offset + limit * self._size + bool(self._surplus)
            with _sampling(sampler, seed, epoch, number):
                self._items = list(islice(_bounded(sampler), stop))
        elif order is not None:
            self._items = order
        elif source.shuffle:
            self._items = np.random.default_rng([seed, number]).permutation(len(source.dataset))
        else:
            self._items = range(len(source.dataset))
        drop_last = source.drop_last and source.batch_sampler is None
        steps = count_steps(max(len(self._items) - self._offset, 0), self._size, drop_last)
        self.steps = steps if limit is None else min(steps, limit)

    def _draw_batches(self, sampler: Any, limit: int | None) -> list[list[Any]]:
        """Read a batch sampler from its start, until `limit` steps past the position or to its end."""
        batches: list[list[Any]] = []
        samples = ahead = 0
        for batch in _bounded(sampler):
            if limit is not None and ahead >= limit * self._sharing:
                break
            batches.append(list(batch))
            samples += len(batches[-1])
            ahead += samples > self._offset
        return batches

    def beginning(self) -> list[int]:
        """The epoch's first few indices, as far as they are numbers. A resume compares them with the saved ones."""
        firsts: Any = self._items[:_COMPARED]
        items = (index for batch in firsts for index in batch) if self._ends is not None else iter(firsts)
        return [int(index) for index in islice(items, _COMPARED) if isinstance(index, (int, np.integer))]

    def draw(self, count: int, end: int, seed: int) -> list[Any]:
        """Choose `count` of the sampler's indices at random, as spares for the bad samples of a batch.

        They come from before `end`, the position after that batch, or from the epoch's first few. How far the sampler
        was read beyond that depends on `limit`, and so may differ in a resumed run.
        """
        generator = random.Random(seed)
        end = max(end // self._scale, _COMPARED)
        if self._ends is None:
            return [self._items[generator.randrange(min(end, len(self._items)))] for _ in range(count)]
        available = min(bisect_left(self._ends, end), len(self._items))
        batches = (self._items[generator.randrange(available)] for _ in range(count))
        return [generator.choice(batch) for batch in batches if batch]

    def __iter__(self) -> Iterator[PlannedBatch]:
        """For each remaining step: this rank's indices, a number that seeds its batch, and the position after it."""
        mine = self._rank % self._sharing
        items = self._items
        if self._rank < self._surplus:  # Its consumed sample goes to the end, as padding.
            items = [*items[: self._offset], *items[self._offset + 1 :], *items[self._offset : self._offset + 1]]
        elif self._skipped and self._offset < len(items):
            items = [*items[: self._offset], items[self._offset][self._skipped :], *items[self._offset + 1 :]]
        for first in range(self._offset, self._offset + self.steps * self._size, self._size):
            taken: Any = items[first : first + self._size]
            chunk = taken.tolist() if isinstance(taken, np.ndarray) else list(taken)
            last = first + len(chunk)
            # In both cases repeats fill a short last step, so that the ranks stay in step.
            if self._ends is not None:
                chunk = chunk[mine % len(chunk)]
                first, last = self._ends[first], self._ends[last]
            elif self._sharing > 1:
                padded = len(chunk) + -len(chunk) % self._sharing
                chunk = [chunk[index % len(chunk)] for index in range(mine, padded, self._sharing)]
            yield chunk, first * self._ranks + self._rank, last * self._scale + self._surplus


def steps_per_epoch(source: DataSource, ranks: int) -> int | None:
    """The iterations of a whole epoch on `ranks` ranks, or None if the sampler has no length."""
    sampler = source.own_sampler
    length = length_of(source.dataset if sampler is None else sampler)
    if length is None:
        return None
    sharing = 1 if is_split(sampler) else source.micro_batches or ranks
    if source.batch_sampler is not None:
        return count_steps(length, sharing, source.drop_last and source.micro_batches is not None)
    return count_steps(length, (source.batch_size or 1) * sharing, source.drop_last)


def length_of(value: Any) -> int | None:
    """`len(value)`, or None if it has no length."""
    try:
        return len(value)
    except (TypeError, NotImplementedError):  # Wrappers define __len__ whatever they wrap.
        return None


def _bounded(sampler: Any) -> Iterator[Any]:
    """Iterate a sampler, and cut it at its `len` only if it seems endless.

    Some endless samplers give an epoch's length as theirs. But a batch sampler's length is often an estimate, and its
    last batches must not be lost. So a sampler counts as endless if it gives over twice its length.
    """
    items = iter(sampler)
    length = length_of(sampler)
    yield from islice(items, length)
    rest = list(islice(items, (length or 0) + 1))
    if len(rest) <= (length or 0):
        yield from rest


def is_split(sampler: Any) -> bool:
    """Whether a sampler, or one that it wraps, gives each rank its own share, as `DistributedSampler` does."""
    while sampler is not None:
        if isinstance(sampler, DistributedSampler):  # A subclass need not call its `__init__`.
            return True
        if getattr(sampler, "num_replicas", 1) != 1 or getattr(sampler, "world_size", 1) != 1:
            return True
        sampler = getattr(sampler, "sampler", None)
    return False


def without_padding(shares: list[list[PlannedBatch]]) -> list[list[PlannedBatch]]:
    """Each rank's batches, without the repeats by which a sampler that splits itself makes all shares equally long.

    Padding is less than one step of all ranks. More repeats are the sampler's purpose, and stay. So do shares that are
    all alike, which index data that each rank has for itself.
    """
    seen: set[str] = set()
    kept: list[list[PlannedBatch]] = [[] for _ in shares]
    repeats = largest = 0
    for step in range(max(map(len, shares))):
        for rank, share in enumerate(shares):
            for indices, key, end in share[step : step + 1]:
                new = {repr(index): index for index in indices if repr(index) not in seen}
                seen.update(new)
                repeats += len(indices) - len(new)
                largest = max(largest, len(indices))
                kept[rank] += [(list(new.values()), key, end)] if new else []
    are_alike = len(seen) > 1 and len({repr([indices for indices, _, _ in share]) for share in shares}) == 1
    return shares if are_alike or repeats >= largest * len(shares) else kept


def count_steps(items: int, size: int, drop_last: bool) -> int:
    return items // size if drop_last else -(-items // size)


def _sampling(sampler: Any, seed: int, epoch: int, number: int) -> AbstractContextManager[None]:
    """Tell a sampler its epoch, and seed its generators for the pass `number`. Read it inside the block.

    torch's own sampler takes the epoch for nothing but its seed, and so is told the pass.
    """
    own_seed = rng.derive(seed, "sampler", number)
    for each in (sampler, getattr(sampler, "sampler", None)):
        set_epoch(each, number if type(each) is DistributedSampler else epoch)
    seed_generators(find_generators(sampler), own_seed)
    return rng.preserved(own_seed)


@dataclass
class GlobalPlan:
    """Groups the batches of `whole`, the plan of a single process, into global batches of `size` micro-batches.

    The ranks take the micro-batches of a group in turn. So what each one holds, and its seed, do not depend on the
    number of ranks.
    """

    whole: BatchPlan
    size: int
    share: Share
    drop_last: bool

    @property
    def steps(self) -> int:
        return count_steps(self.whole.steps, self.size, self.drop_last)

    def __iter__(self) -> Iterator[tuple[list[PlannedBatch], int, int]]:
        """For each step: this rank's micro-batches, the number of those of all ranks, and the position after it."""
        planned = iter(self.whole)
        for _ in range(self.steps):
            group = list(islice(planned, self.size))
            yield group[self.share.turn :: self.share.among], len(group), group[-1][2]
