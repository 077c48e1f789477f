"""Reads one copy of a stream: the only one, or a worker's."""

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
    """How far a lane has got. To get back there, load `state` and read on from `state_at`."""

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
    """Reads seeded batches from a lane's cursor on. It moves no cursor, as the feed may not use what it reads."""

    source: DataSource
    seed: int
    cursors: list[Cursor]
    seeks: bool
    next_lane: int = 0
    earlier_batch_size: int | None = None

    def __iter__(self) -> Iterator[StreamBatch | None]:
        info = get_worker_info()
        lane = info.id if info and len(self.cursors) > 1 else 0
        if lane < self.next_lane:
            yield None  # A loader always asks worker 0 first, and it is another's turn.
        source, size = self.source, self.source.batch_size or 1
        base = rng.derive(self.seed, lane)
        stream, position = self.catch_up(lane), self.cursors[lane].samples
        generators = find_generators(source.collate)
        while True:
            rng.seed_host(seed := rng.offset(base, 1 + position))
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
            has_mark = self.seeks and len(samples) == size
            yield StreamBatch(
                batch, len(samples), lane, position, copy.deepcopy(source.dataset.state_dict()) if has_mark else None
            )
            if len(samples) < size:
                return

    def catch_up(self, lane: int) -> Iterator[Any]:
        """The stream, just after the last sample that was consumed."""
        dataset, cursor = self.source.dataset, self.cursors[lane]
        base, position = rng.derive(self.seed, lane), 0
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
