"""Reads one copy of a stream, in the training process or in a loader's worker.

Each worker has a copy of its own, which is called a lane. Without workers there is one lane.
"""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, get_worker_info

from .. import rng
from ..errors import add_note
from .generators import find_generators, seed_generators
from .source import DataSource, has_state


@dataclass
class Cursor:
    """How far a lane has been read. To get back there, load `state` and read on from item `state_at` to `samples`.

    Without a `state`, the lane is replayed from its first item.
    """

    samples: int = 0
    state: Any = None
    state_at: int = 0


class StreamBatch(NamedTuple):
    """A batch of a stream, with its lane's position and state just after it."""

    batch: Any
    size: int
    lane: int
    samples: int
    state: Any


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

    def __iter__(self) -> Iterator[StreamBatch | None]:
        info = get_worker_info()
        lane = info.id if info and len(self.cursors) > 1 else 0
        if lane < self.next_lane:
            yield None  # A loader always asks worker 0 first, and it is another's turn.
        source = self.source
        size = source.batch_size or 1
        base = rng.derive(self.seed, lane)
        stream = self.catch_up(lane)
        position = self.cursors[lane].samples
        generators = find_generators(source.collate)
        while True:
            seed = rng.offset(base, 1 + position)
            rng.seed_host(seed)
            seed_generators(generators, seed)
            samples: list[Any] = []
            try:
                samples.extend(islice(stream, size))
            except Exception as error:
                whose = f"worker {lane}'s stream" if info else "the stream"
                note = f"This was raised by item {position + len(samples)} of {whose}, counting from 0."
                add_note(error, note, otherwise=logging.getLogger("engine").error)
                raise
            if not samples or (source.drop_last and len(samples) < size):
                return
            position += len(samples)
            batch = source.collate(samples if source.batch_size else samples[0])
            # After a short batch the stream has ended, and many then reset their state.
            state = copy.deepcopy(source.dataset.state_dict()) if self.seeks and len(samples) == size else None
            yield StreamBatch(batch, len(samples), lane, position, state)
            if len(samples) < size:
                return

    def catch_up(self, lane: int) -> Iterator[Any]:
        """Return an iterator over the stream that stands at the lane's cursor.

        It loads the cursor's state if there is one, and reads the remaining items under the seeds that they first had.
        """
        dataset = self.source.dataset
        cursor = self.cursors[lane]
        base = rng.derive(self.seed, lane)
        position = 0
        rng.seed_host(base)
        if self.seeks and cursor.state is not None:
            dataset.load_state_dict(copy.deepcopy(cursor.state))
            position = cursor.state_at
        elif not has_state(dataset) and not hasattr(dataset, "set_epoch"):
            seed_generators(find_generators(dataset), base)
        stream: Iterator[Any] = iter(dataset)
        size = self.earlier_batch_size or self.source.batch_size or 1
        for start in range(position, cursor.samples, size):
            rng.seed_host(rng.offset(base, 1 + start))
            for _ in islice(stream, min(size, cursor.samples - start)):
                pass
        return stream
