"""Makes the batches of a stream, in the training process or in a loader's worker.

A stream that gives each worker its own share has a lane for each. Any other has one lane: without workers it is read
here, and with them all read the whole of it and take turns at its batches.
"""

from __future__ import annotations

import copy
import itertools
import logging
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from ... import rng
from ...errors import add_note
from ...state.attributes import has_state
from ...trees import leaves
from ..generators import find_generators, seed_generators
from ..source import DataSource
from ..state import COLLATOR, CountCheck


@dataclass
class Cursor:
    """How far a lane has been read. To get back there, load `state` and read on from item `state_at` to `samples`.

    Without a `state`, the lane is replayed from its first item.
    """

    samples: int = 0
    state: Any = None
    state_at: int = 0


class StreamBatch(NamedTuple):
    """A batch of a stream, with its lane's position and state just after it. One from another rank has no lane."""

    batch: Any
    size: int
    lane: int | None
    samples: int = 0
    state: Any = None


@dataclass
class StreamReader(IterableDataset[StreamBatch | None]):
    """Yields the batches of one lane from its cursor on, each under a seed that follows from its position.

    It moves no cursor, since the feed reads ahead and may never use a batch.
    """

    source: DataSource
    seed: int
    cursors: list[Cursor]
    seeks: bool  # Whether to use the stream's `state_dict`.
    next_lane: int = 0  # The lane whose batch comes first.
    earlier_batch_size: int | None = None  # That of the saved run if it was another, to replay with the same seeds.
    has_one_seed: bool = False  # All lanes draw the same numbers, so that only the stream can make them differ.
    refuses_counts: bool = False  # In a worker, a collator must not carry state from batch to batch.
    before_read: Callable[[int], None] | None = None  # Gets the position of each batch.

    def __iter__(self) -> Iterator[StreamBatch | None]:
        """This reader's batches, from its lane's cursor on.

        Each is seeded by its position in the lane, so it is the same after a resume. Workers that share a lane all read
        every sample, and each collates only the batches of its turn.
        """
        info = get_worker_info()
        lane = info.id if info and len(self.cursors) > 1 else 0
        turn, among = (info.id, info.num_workers) if info and len(self.cursors) == 1 else (0, 1)
        if lane < self.next_lane:
            yield None  # A loader always asks worker 0 first, and it is another's turn.
        source = self.source
        size = source.batch_size or 1
        base = self._seed_of(lane)
        stream = self.catch_up(lane)
        position = self.cursors[lane].samples
        generators = find_generators(source.collate)
        check = CountCheck(source, [COLLATOR], "worker") if info and self.refuses_counts else None
        for count in itertools.count():
            if self.before_read is not None:
                self.before_read(position)
            seed = rng.offset(base, 1 + position)
            rng.seed_host(seed)
            seed_generators(generators, seed)
            samples = self._take(stream, lane, position)
            if not samples or (source.drop_last and len(samples) < size):
                return
            position += len(samples)
            if count % among == turn:
                collate = partial(source.collate, samples if source.batch_size else samples[0])
                if check is not None:
                    check.before_batch()
                batch = collate()
                if check is not None:
                    check.after_batch(collate)
                # After a short batch the stream has ended, and many then reset their state.
                state = copy.deepcopy(source.dataset.state_dict()) if self.seeks and len(samples) == size else None
                yield StreamBatch(batch, len(samples), lane, position, state)
            if len(samples) < size:
                return

    def _seed_of(self, lane: int) -> int:
        return rng.derive(self.seed, 0 if self.has_one_seed else lane)

    def _take(self, stream: Iterator[Any], lane: int, position: int) -> list[Any]:
        """The items of one batch."""
        samples: list[Any] = []
        try:
            samples.extend(itertools.islice(stream, self.source.batch_size or 1))
        except Exception as error:
            whose = f"worker {lane}'s stream" if get_worker_info() else "the stream"
            note = f"This was raised by item {position + len(samples)} of {whose}, counting from 0."
            add_note(error, note, otherwise=logging.getLogger("engine").error)
            raise
        return samples

    def catch_up(self, lane: int) -> Iterator[Any]:
        """Return an iterator over the stream that stands at the lane's cursor.

        It loads the cursor's state if there is one, and reads the remaining items under the seeds that they first had.
        """
        dataset = self.source.dataset
        cursor = self.cursors[lane]
        base = self._seed_of(lane)
        position = 0
        rng.seed_host(base)
        if self.seeks and cursor.state is not None:
            dataset.load_state_dict(copy.deepcopy(cursor.state))
            position = cursor.state_at
        elif not has_state(dataset) and not hasattr(dataset, "set_epoch"):
            seed_generators(find_generators(dataset), base)
        # `islice` calls `iter` again, and a stream that is its own iterator would then start over.
        stream: Iterator[Any] = map(next, itertools.repeat(iter(dataset)))
        size = self.earlier_batch_size or self.source.batch_size or 1
        for start in range(position, cursor.samples, size):
            if self.before_read is not None:
                self.before_read(start)
            rng.seed_host(rng.offset(base, 1 + start))
            for _ in itertools.islice(stream, min(size, cursor.samples - start)):
                pass
        return stream


def digest_of(value: Any, *, of_objects: bool = True) -> int:
    """A checksum of batches. Without `of_objects`, it covers only what is the same in another process."""
    total = 0
    for _, leaf in leaves(value):
        if isinstance(leaf, torch.Tensor):
            leaf = leaf.detach().cpu().to_dense().contiguous().reshape(-1).view(torch.uint8).numpy()
        if isinstance(leaf, np.ndarray) and (of_objects or not leaf.dtype.hasobject):
            total = zlib.crc32(leaf.tobytes(), total)
        elif not of_objects and not isinstance(leaf, (str, bytes, int, float)):
            continue
        elif hasattr(leaf, "__dict__"):
            total = zlib.crc32(str(digest_of(vars(leaf))).encode(), total)
        else:
            total = zlib.crc32(repr(leaf).encode(), total)
    return total
