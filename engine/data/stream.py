"""Batches from a stream, which seeks by its `state_dict` or else is replayed."""

from __future__ import annotations

import dataclasses
import logging
import time
import zlib
from collections.abc import Generator, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from .. import rng
from ..distributed.world import WHOLE, Share, World
from ..errors import ConfigError, first_few
from ..libraries import forget_start, is_library_stream, why_lossy
from ..trees import leaves
from . import shield, workers
from .batch_plan import count_steps, length_of
from .feed import Feed, Item
from .initial_state import InitialState
from .micro_batches import GlobalBatch, MicroBatch
from .sampler_state import SamplerState
from .source import DataSource, has_state
from .stream_reader import Cursor, StreamBatch, StreamReader

_SEEK_ADVICE = "If its state_dict leaves something out, set `resume: replay`."
_REPLAY_ADVICE = "Its order must follow from the epoch and the global RNG."


class StreamFeed(Feed):
    """Owns the epoch, and a cursor for each lane: a worker's copy of the stream, or the only copy."""

    def __init__(self, source: DataSource, seed: int, world: World, logger: logging.Logger) -> None:
        super().__init__(source, seed, world, logger)
        if source.resume == "seek" and not has_state(source.dataset):
            raise ConfigError(f"`resume: seek` needs a state_dict, and {type(source.dataset).__name__} has none.")
        self._loss = why_lossy(source.dataset) if has_state(source.dataset) else None
        is_sound = source.resume == "auto" and has_state(source.dataset) and not self._loss
        self._seeks = source.resume == "seek" or is_sound
        # Whether the stream itself gives each rank its own share. None until the ranks have compared.
        self._is_split: bool | None = None
        is_wrapper = self._loss is not None and not self._seeks and not is_library_stream(source.dataset)
        carrier = source.dataset if is_wrapper or not has_state(source.dataset) else None
        self._sampler_state = SamplerState(carrier, by_numbers=True)
        # Asked for its state before the first pass, a stream may begin one.
        self._initial = InitialState(counting=[source.dataset], stateful=[])
        self._has_sought = False
        self._begin(None)

    def _begin(self, epoch: int | None) -> None:
        if self._has_sought:
            forget_start(self.source.dataset)
        self._epoch, self._has_sought = epoch, False
        self._workers = self.source.workers
        self._cursors = [Cursor() for _ in range(max(self._workers, 1))]
        self._next_lane = 0
        self._ahead: list[StreamBatch] | int | None = None  # The step that comes next, or its digest in a checkpoint.
        self._earlier_batch_size: int | None = None
        self._end: str | None = None  # Why the epoch has no more batches: "exhausted" or "cut".

    @property
    def length(self) -> int | None:
        is_counted = self.source.batch_size is None and not self.source.workers and self._ranks == 1
        length = length_of(self.source.dataset) if is_counted else None
        return length and count_steps(length, self.source.micro_batches or 1, self.source.drop_last)

    @property
    def splits_itself(self) -> bool:
        return bool(self._is_split)

    @property
    def _ranks(self) -> int:
        """Those that the position depends on."""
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
        self._teller.tell(epoch)
        with self._initial.during_pass(), self._sampler_state.during_pass():
            yield from self._rest_of_epoch(limit)
        if str(self._end) == "cut" and epoch == 0 and not isinstance(self.source.dataset, Iterator):
            self.logger.warning(
                "Each epoch starts the stream again, so under train_iters_per_epoch one that is not shuffled "
                "gives the same batches each time. To read on, use max_iters and intervals by_step instead."
            )

    def _rest_of_epoch(self, limit: int | None) -> Generator[Item, None, None]:
        started = time.perf_counter()
        # One bookmark for each batch, however many reads it takes: a resumed run starts with two.
        bookmark = self._leave_streams()
        self.is_catching_up = any(cursor.samples > cursor.state_at for cursor in self._cursors)
        try:
            reads = self._compare_ranks(self._read(self._reader(), self._workers))
            if self._is_split and self.source.micro_batches:
                raise ConfigError(
                    f"The stream {type(self.source.dataset).__name__} gives each rank its own share, but a global "
                    "batch must not depend on the ranks. Give every rank the whole stream: the trainer deals it out."
                )
            among = self.source.micro_batches or self._share.among
            step, self.is_catching_up = self._next_step(reads, among), False
            if replayed := sum(cursor.samples - cursor.state_at for cursor in self._cursors):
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
                self._return_to_streams(bookmark)
                with self._sampler_state.between_reads():
                    yield self._own(step), None if following else 0
                if step := following:
                    bookmark = self._leave_streams()
        except Exception:
            self._return_to_streams(bookmark, has_failed=True)
            raise

    def _own(self, step: list[StreamBatch]) -> Any:
        turn, among = self._share
        if not self.source.micro_batches:
            return step[turn % len(step)].batch
        is_ours = self.source.batch_size is not None
        return GlobalBatch(
            len(step), [MicroBatch(read.batch, read.size if is_ours else None) for read in step[turn::among]]
        )

    def evaluate(self, limit: int | None) -> Generator[tuple[Any, int | None], None, None]:
        cursors = [Cursor() for _ in range(max(self.source.workers, 1))]
        reader = StreamReader(self.source, rng.derive(self.seed, "evaluation"), cursors, seeks=False)
        reads = self._compare_ranks(self._read(reader, self.source.workers))
        for read in islice(reads, self._share.turn, limit, self._share.among):
            yield read.batch, read.size if self.source.batch_size else None

    def _reader(self) -> StreamReader:
        cursors = [dataclasses.replace(cursor) for cursor in self._cursors]
        seed = rng.derive(self.seed, "stream", self._epoch)
        return StreamReader(self.source, seed, cursors, self._seeks, self._next_lane, self._earlier_batch_size)

    def _read(self, reader: StreamReader, count: int) -> Iterator[StreamBatch]:
        return self._from_workers(reader, count) if count else shield.shielding_forks(filter(None, reader))

    def _from_workers(self, reader: StreamReader, count: int) -> Iterator[StreamBatch]:
        """The reader follows what has come, so that new workers can go on from there as after a resume."""

        behind = 0  # The reads until each new worker has caught up.

        def begin(has_died: bool) -> Any:
            nonlocal behind
            if has_died:
                behind, self.is_catching_up = count, True
            # Persistent workers would carry state from epoch to epoch where no checkpoint sees it.
            return workers.make_loader(reader, self.source, reader.seed, num_workers=count, persistent_workers=False)

        def place() -> str:
            return f"item {reader.cursors[reader.next_lane].samples} of worker {reader.next_lane}'s stream"

        for read in filter(None, self._supervisor.read(begin, place)):
            cursor, reader.next_lane = reader.cursors[read.lane], (read.lane + 1) % len(reader.cursors)
            cursor.samples = read.samples
            if read.state is not None:
                cursor.state, cursor.state_at = read.state, read.samples
            if behind and not (behind := behind - 1):
                self.is_catching_up = False
            yield read

    def _compare_ranks(self, reads: Iterator[StreamBatch]) -> Iterator[StreamBatch]:
        """All ranks read under the same seeds, so their first batches differ only if the stream is split."""
        if self.world.size == 1 or self._is_split is not None:
            return reads
        first = list(islice(reads, 1))
        self._is_split = len(set(self.world.gather(_digest([read.batch for read in first])))) > 1
        how = "gives each rank its own share" if self._is_split else "is the same on all ranks, which take turns at it"
        self.logger.info(f"The stream {type(self.source.dataset).__name__} {how}.")
        return chain(first, reads)

    def _next_step(self, reads: Iterator[StreamBatch], sharing: int) -> list[StreamBatch]:
        step = list(islice(reads, sharing))
        if self.source.micro_batches and self.source.drop_last and len(step) < sharing:
            return []
        # Shares of unequal length end together with the shortest, so that no rank waits for ever.
        return [] if self._is_split and self.world.any(not step) else step

    def _consume(self, step: list[StreamBatch]) -> None:
        for read in step:
            cursor = self._cursors[read.lane]
            cursor.samples = read.samples
            # The last batch leaves the mark where it is: see `_finish_epoch`.
            if read.state is not None and (not self._end or cursor.state is None):
                cursor.state, cursor.state_at = read.state, read.samples
            self._next_lane = (read.lane + 1) % len(self._cursors)

    @property
    def can_rewind(self) -> bool:
        """An iterator is used up by reading, unless it can seek or only its copies in workers are read."""
        return not isinstance(self.source.dataset, Iterator) or self._seeks or self.source.workers > 0

    def rewind(self, state: dict[str, Any] | None) -> None:
        self._initial.put_back()
        has_mark = any(cursor["state"] is not None for cursor in (state or {}).get("cursors", ()))
        if self._seeks and not self.source.workers and not has_mark:
            self.logger.warning(
                f"The checkpoint has no state of {type(self.source.dataset).__name__}, so the rollback is exact only "
                "if a new pass starts it from its beginning."
            )

    def state_dict(self) -> dict[str, Any]:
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
        if not isinstance(self._ahead, list):
            return self._ahead
        return _digest([read.batch for read in self._ahead], of_objects=False)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._initial.note()
        self._begin(state["epoch"])
        self._enter_saved_epoch(state)
        if "cursors" not in state:
            self._workers, self._cursors = 0, [Cursor(state["position"])]
            return
        self._sampler_state.load(state["carried"])
        is_shared_alike = (state["ranks"], state.get("micro_batches")) == (self._ranks, self.source.micro_batches)
        if is_shared_alike:
            self._is_split = state["is_split"]
        elif state["is_split"] and not state["end"]:
            self.logger.warning("The stream was split among other ranks, so it starts this epoch again.")
            return
        # Each worker has its own share of a stream, so their number can change only with the epoch.
        self._workers, self._next_lane, self._end = state["workers"], state["next_lane"], state["end"]
        self._cursors = [Cursor(**cursor) for cursor in state["cursors"]]
        self._has_sought = self._seeks
        if not self._seeks:
            self._cursors = [Cursor(cursor.samples) for cursor in self._cursors]
        if state["batch_size"] != self.source.batch_size:
            self._earlier_batch_size = state["batch_size"]
        elif is_shared_alike:
            self._ahead = state.get("ahead")
        if cause := self._why_inexact(state):
            self.logger.warning(f"The resume is not exact: {cause}.")
        if self._end and not self._workers and self._cursors[0].state is not None:
            self._finish_epoch()

    def _why_inexact(self, state: dict[str, Any]) -> str | None:
        if isinstance(self.source.dataset, Iterator) and self._epoch and not self._seeks:
            return "the data is an iterator, which can't be read again"
        if self._seeks and self._loss and not self._end:
            return f"`resume: seek` is set, but {self._loss}"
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


def _digest(value: Any, *, of_objects: bool = True) -> int:
    """Without `of_objects`, it covers only what is the same in another process."""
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
