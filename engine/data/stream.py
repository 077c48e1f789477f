"""Batches from a stream: an `IterableDataset`, or any other iterable of batches.

A stream has no indices, so a resume gets back to its position in one of two ways. It seeks, by loading the stream's own
`state_dict`, or it replays, by reading the epoch again under the same seeds and dropping what was consumed.

`StreamFeed` runs in the training process, and owns the position. A `StreamReader` makes the batches, there or in a
loader's worker. Each worker has its own copy of the stream, which is called a lane. Without workers there is one lane.
"""

from __future__ import annotations

import copy
import logging
import time
import zlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from .. import rng
from ..distributed.world import WHOLE, Share
from ..errors import ConfigError, add_note, first_few
from ..libraries import forget_start, is_library_stream, why_lossy
from ..trees import leaves
from . import shield, workers
from .batch_plan import count_steps, length_of
from .feed import Feed, Item
from .generators import find_generators, seed_generators
from .micro_batches import GlobalBatch, MicroBatch
from .sampler_state import InitialState, SamplerState
from .source import DataSource, has_state

_SEEK_ADVICE = "If its state_dict leaves something out, set `resume: replay`."
_REPLAY_ADVICE = "Its order must follow from the epoch and the global RNG."


class StreamFeed(Feed):
    """The feed of a stream. Its position is a cursor for each lane, which is a worker's copy or the only copy.

    It reads one step ahead, to know when a batch is the epoch's last. A checkpoint keeps a checksum of that step, by
    which a resume notices if the stream goes on with other data. With several ranks, either the stream gives each its
    own share, or all read the whole of it and take turns at its batches. See `Feed` for the arguments and the public
    methods.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        source = self.source
        if source.resume == "seek" and not has_state(source.dataset):
            raise ConfigError(f"`resume: seek` needs a state_dict, and {type(source.dataset).__name__} has none.")
        self._why_lossy = why_lossy(source.dataset) if has_state(source.dataset) else None
        is_sound = source.resume == "auto" and has_state(source.dataset) and not self._why_lossy
        self._seeks = source.resume == "seek" or is_sound
        # Whether the stream itself gives each rank its own share. None until the ranks have compared.
        self._is_split: bool | None = None
        # A stream without a `state_dict`, or a wrapper that passes on a lossy one, may count its epochs itself.
        is_wrapper = self._why_lossy is not None and not self._seeks and not is_library_stream(source.dataset)
        carrier = source.dataset if is_wrapper or not has_state(source.dataset) else None
        self._sampler_state = SamplerState(carrier, by_numbers=True)
        # Asked for its state before the first pass, a stream may begin one.
        self._initial = InitialState(counting=[source.dataset], stateful=[])
        self._has_sought = False
        self._begin(None)

    def _begin(self, epoch: int | None) -> None:
        """Put the position at the start of `epoch`."""
        if self._has_sought:
            forget_start(self.source.dataset)
        self._epoch = epoch
        self._has_sought = False
        self._workers = self.source.workers
        self._cursors = [Cursor() for _ in range(max(self._workers, 1))]
        self._next_lane = 0
        self._ahead: list[StreamBatch] | int | None = None  # The step that comes next, or its digest in a checkpoint.
        self._earlier_batch_size: int | None = None
        self._end: str | None = None  # Why the epoch has no more batches: "exhausted" or "cut".

    @property
    def length(self) -> int | None:
        """Known only for a stream of ready batches that has a `len`, and is shared among neither workers nor ranks."""
        is_counted = self.source.batch_size is None and not self.source.workers and self._ranks == 1
        length = length_of(self.source.dataset) if is_counted else None
        return length and count_steps(length, self.source.micro_batches or 1, self.source.drop_last)

    @property
    def splits_itself(self) -> bool:
        return bool(self._is_split)

    @property
    def _ranks(self) -> int:
        """The number of ranks that the position depends on, which with a global batch is 1."""
        return 1 if self.source.micro_batches else self.world.size

    @property
    def _share(self) -> Share:
        """This rank's share of what its own copy of the stream gives."""
        return WHOLE if self._is_split else self.world.share

    def train(self, epoch: int, limit: int | None, budget: int | None) -> Generator[Item, None, None]:
        if epoch != self._epoch:
            self._begin(epoch)
        if self._end or (limit is not None and limit <= 0):
            return
        self._initial.note()
        self._dataset_epoch.enter(epoch)
        with self._initial.during_pass(), self._sampler_state.during_pass():
            yield from self._rest_of_epoch(limit)
        if str(self._end) == "cut" and epoch == 0 and not isinstance(self.source.dataset, Iterator):
            self.logger.warning(
                "Each epoch starts the stream again, so under train_iters_per_epoch one that is not shuffled "
                "gives the same batches each time. To read on, use max_iters and intervals by_step instead."
            )

    def _rest_of_epoch(self, limit: int | None) -> Generator[Item, None, None]:
        """Catch up with the cursors, and then yield step by step. A step is a batch for each rank or micro-batch."""
        started = time.perf_counter()
        # One bookmark for each batch, however many reads it takes: a resumed run starts with two.
        bookmark = rng.capture() if self.has_advanced_streams else rng.leave()
        self.is_catching_up = any(cursor.samples > cursor.state_at for cursor in self._cursors)
        try:
            reads = self._compare_ranks(self._read(self._reader(), self._workers))
            if self._is_split and self.source.micro_batches:
                raise ConfigError(
                    f"The stream {type(self.source.dataset).__name__} gives each rank its own share, but a global "
                    "batch must not depend on the ranks. Give every rank the whole stream: the trainer deals it out."
                )
            among = self.source.micro_batches or self._share.among
            step = self._next_step(reads, among)
            self.is_catching_up = False
            replayed = sum(cursor.samples - cursor.state_at for cursor in self._cursors)
            if replayed:
                self.logger.info(
                    f"Replayed {replayed} items of the stream to reach the saved position, "
                    f"in {time.perf_counter() - started:.1f} s."
                )
            if isinstance(self._ahead, int) and self._ahead != _digest([read.batch for read in step], of_objects=False):
                self.logger.warning(
                    f"The resume is not exact: {type(self.source.dataset).__name__} goes on with another batch than "
                    f"it would have. {_SEEK_ADVICE if self._seeks else _REPLAY_ADVICE}"
                )
            count = 0
            while step:
                count += 1
                following = [] if count == limit else self._next_step(reads, among)
                if not following:
                    self._end = "cut" if count == limit else "exhausted"
                self._consume(step)
                self._ahead = following or None
                rng.come_back(bookmark)
                self.has_advanced_streams = False
                with self._sampler_state.between_reads():
                    yield self._own(step), None if following else 0
                step = following
                if step:
                    bookmark = rng.leave()
        except Exception:
            rng.come_back(bookmark)
            self.has_advanced_streams = True
            raise

    def _own(self, step: list[StreamBatch]) -> Any:
        """This rank's part of a step. In a short last step a batch is repeated, unless there is a global batch."""
        turn, among = self._share
        if not self.source.micro_batches:
            read = step[turn % len(step)]
            self.latest_samples = read.size if self.source.is_collated else None
            return read.batch
        own = [MicroBatch(read.batch, read.size if self.source.is_collated else None) for read in step[turn::among]]
        return GlobalBatch(len(step), own)

    def evaluate(self, limit: int | None) -> Generator[tuple[Any, int | None], None, None]:
        cursors = [Cursor() for _ in range(max(self.source.workers, 1))]
        reader = StreamReader(self.source, rng.derive(self.seed, "evaluation"), cursors, seeks=False)
        reads = self._compare_ranks(self._read(reader, self.source.workers))
        for read in islice(reads, self._share.turn, limit, self._share.among):
            yield read.batch, read.size if self.source.batch_size else None

    def _reader(self) -> StreamReader:
        """A reader that starts at the position, with copies of the cursors."""
        cursors = [replace(cursor) for cursor in self._cursors]
        seed = rng.derive(self.seed, "stream", self._epoch)
        return StreamReader(self.source, seed, cursors, self._seeks, self._next_lane, self._earlier_batch_size)

    def _read(self, reader: StreamReader, count: int) -> Iterator[StreamBatch]:
        return self._from_workers(reader, count) if count else shield.shielding_forks(filter(None, reader))

    def _from_workers(self, reader: StreamReader, count: int) -> Iterator[StreamBatch]:
        """Read through `count` workers. The reader's cursors follow, so that new workers can go on if one dies."""
        behind = 0  # The reads until each new worker has caught up.

        def begin(has_died: bool) -> Any:
            nonlocal behind
            if has_died:
                behind = count
                self.is_catching_up = True
            # Persistent workers would carry state from epoch to epoch where no checkpoint sees it.
            return workers.make_loader(reader, self.source, reader.seed, num_workers=count, persistent_workers=False)

        def place() -> str:
            return f"item {reader.cursors[reader.next_lane].samples} of worker {reader.next_lane}'s stream"

        for read in filter(None, self._supervisor.read(begin, place)):
            reader.next_lane = (read.lane + 1) % len(reader.cursors)
            cursor = reader.cursors[read.lane]
            cursor.samples = read.samples
            if read.state is not None:
                cursor.state, cursor.state_at = read.state, read.samples
            if behind == 1:
                self.is_catching_up = False
            behind = max(behind - 1, 0)
            yield read

    def _compare_ranks(self, reads: Iterator[StreamBatch]) -> Iterator[StreamBatch]:
        """Find out once whether the stream splits itself among the ranks, and return `reads` whole. A collective.

        All ranks read under the same seeds, so their first batches differ only if it does.
        """
        if self.world.size == 1 or self._is_split is not None:
            return reads
        first = list(islice(reads, 1))
        self._is_split = len(set(self.world.gather(_digest([read.batch for read in first])))) > 1
        how = "gives each rank its own share" if self._is_split else "is the same on all ranks, which take turns at it"
        self.logger.info(f"The stream {type(self.source.dataset).__name__} {how}.")
        return chain(first, reads)

    def _next_step(self, reads: Iterator[StreamBatch], sharing: int) -> list[StreamBatch]:
        """Read the `sharing` batches of a step. An empty list means that the epoch is over."""
        step = list(islice(reads, sharing))
        if self.source.micro_batches and self.source.drop_last and len(step) < sharing:
            return []
        # Shares of unequal length end together with the shortest, so that no rank waits for ever.
        return [] if self._is_split and self.world.any(not step) else step

    def _consume(self, step: list[StreamBatch]) -> None:
        """Move the cursors past a step that is about to be handed out."""
        for read in step:
            cursor = self._cursors[read.lane]
            cursor.samples = read.samples
            # The last batch leaves the state as it is: see `_finish_epoch`.
            if read.state is not None and (not self._end or cursor.state is None):
                cursor.state, cursor.state_at = read.state, read.samples
            self._next_lane = (read.lane + 1) % len(self._cursors)

    @property
    def can_rewind(self) -> bool:
        """An iterator is used up by reading, unless it can seek or only its copies in workers are read."""
        return not isinstance(self.source.dataset, Iterator) or self._seeks or self.source.workers > 0

    def rewind(self, state: dict[str, Any] | None) -> None:
        self._initial.put_back()
        has_saved_state = any(cursor["state"] is not None for cursor in (state or {}).get("cursors", ()))
        if self._seeks and not self.source.workers and not has_saved_state:
            self.logger.warning(
                f"The checkpoint has no state of {type(self.source.dataset).__name__}, so the rollback is exact only "
                "if a new pass starts it from its beginning."
            )

    def state_dict(self) -> dict[str, Any]:
        """The position, for a checkpoint. Besides `epoch` and `position`, it has:

        - `cursors`, `next_lane` and `end`, which say where each lane stands and whose turn it is;
        - `workers`, `batch_size`, `ranks`, `is_split` and `micro_batches`, under which the cursors were counted;
        - `carried`, the stream's own counters from `SamplerState`;
        - `ahead`, `order` and `set_by_user`, by which a resume notices that it is not exact.
        """
        return {
            **self._common_state(),
            "set_by_user": [] if self._end else sorted(self._sampler_state.set_by_user),
            "position": sum(cursor.samples for cursor in self._cursors) * (self.world.size if self._is_split else 1),
            "cursors": [vars(cursor).copy() for cursor in self._cursors],
            "carried": self._sampler_state.state(pass_is_over=bool(self._end)),
            "next_lane": self._next_lane,
            "ahead": self._digest_ahead(),
            "end": self._end,
            "workers": self._workers,
            "batch_size": self._earlier_batch_size or self.source.batch_size,
            "is_split": None if self.source.micro_batches else self._is_split,
            "ranks": self._ranks,
        } | ({"micro_batches": self.source.micro_batches} if self.source.micro_batches else {})

    def _digest_ahead(self) -> int | None:
        """The checksum of the step that was read ahead, or the saved one if nothing has been read since the resume."""
        if not isinstance(self._ahead, list):
            return self._ahead
        return _digest([read.batch for read in self._ahead], of_objects=False)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Set the cursors from a saved position. The next `train` seeks or replays up to them.

        The rest of this epoch keeps the saved number of workers. A stream that was split among another number of ranks
        starts the epoch again.
        """
        self._initial.note()
        self._begin(state["epoch"])
        self._enter_saved_epoch(state)
        if "cursors" not in state:  # Another trainer's file gives only a count.
            self._workers = 0
            self._cursors = [Cursor(state["position"])]
            return
        self._sampler_state.load(state["carried"])
        is_shared_alike = (state["ranks"], state.get("micro_batches")) == (self._ranks, self.source.micro_batches)
        if is_shared_alike:
            self._is_split = state["is_split"]
        elif state["is_split"] and not state["end"]:
            self.logger.warning("The stream was split among other ranks, so it starts this epoch again.")
            return
        # Each worker has its own share of a stream, so their number can change only with the epoch.
        self._workers = state["workers"]
        self._next_lane = state["next_lane"]
        self._end = state["end"]
        self._cursors = [Cursor(**cursor) for cursor in state["cursors"]]
        self._has_sought = self._seeks
        if not self._seeks:
            self._cursors = [Cursor(cursor.samples) for cursor in self._cursors]
        if state["batch_size"] != self.source.batch_size:
            self._earlier_batch_size = state["batch_size"]
        elif is_shared_alike:
            self._ahead = state.get("ahead")
        cause = self._why_inexact(state)
        if cause:
            self.logger.warning(f"The resume is not exact: {cause}.")
        if self._end and not self._workers and self._cursors[0].state is not None:
            self._finish_epoch()

    def _why_inexact(self, state: dict[str, Any]) -> str | None:
        """Why the batches after this state may not be those of the saved run, if a cause is known beforehand."""
        if isinstance(self.source.dataset, Iterator) and self._epoch and not self._seeks:
            return "the data is an iterator, which can't be read again"
        if self._seeks and self._why_lossy and not self._end:
            return f"`resume: seek` is set, but {self._why_lossy}"
        if state.get("set_by_user") and not self._workers:
            return f"the stream's {first_few(state['set_by_user'])} changed inside the epoch that is now replayed"
        return None

    def _finish_epoch(self) -> None:
        """Read the last batch again, and let the stream end as it did.

        Loading the final state alone would make many streams start the next epoch at the end of this one.
        """
        with rng.preserved():
            stream = self._reader().catch_up(0)
            if self._end == "exhausted" and not self._is_split:
                for _ in stream:
                    pass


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


def _digest(value: Any, *, of_objects: bool = True) -> int:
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
            total = zlib.crc32(str(_digest(vars(leaf))).encode(), total)
        else:
            total = zlib.crc32(repr(leaf).encode(), total)
    return total
