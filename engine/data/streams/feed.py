"""Batches from a stream: an `IterableDataset`, or any other iterable of batches.

A stream has no indices, so a resume gets back to its position in one of two ways. It seeks, by loading the stream's own
`state_dict`, or it replays, by reading the pass again under the same seeds and dropping what was consumed.

`StreamFeed` runs in the training process, and owns the position. `reader.py` makes the batches.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from torch.utils.data import IterableDataset

from ... import rng
from ...distributed.world import WHOLE, Share
from ...errors import ConfigError
from ...libraries import forget_start, is_library_stream, why_lossy
from ...process import link
from ...state.attributes import has_state
from ...state.baseline import Entries
from ...state.marks import mark_of
from .. import shield, workers
from ..batch_plan import count_steps, length_of
from ..feed import Feed, Item
from ..micro_batches import GlobalBatch, MicroBatch
from ..state import COLLATOR, DATASET, READERS, Journal
from .reader import Cursor, StreamBatch, StreamReader, digest_of

Step = list[StreamBatch]  # A batch for each rank or micro-batch.


class StreamFeed(Feed):
    """The feed of a stream. Its position is a cursor for each lane.

    It reads one step ahead, to know when a batch is the last. A checkpoint keeps a checksum of that step, by which a
    resume notices if the stream goes on with other data. With several ranks, either the stream gives each its own
    share, or all read the whole of it and take turns at its batches. See `Feed` for the arguments and the public
    methods.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        source = self.source
        if source.resume == "seek" and not has_state(source.dataset):
            raise ConfigError(f"`resume: seek` needs a state_dict, and {type(source.dataset).__name__} has none.")
        self._why_lossy = why_lossy(source.dataset) if has_state(source.dataset) else None
        is_sound = source.resume != "replay" and has_state(source.dataset) and not self._why_lossy
        self._seeks = source.resume == "seek" or is_sound
        # Whether the stream itself gives each rank, and each worker, its own share. None until that was compared.
        self._is_split: bool | None = None
        self._knows_workers: bool | None = True if is_library_stream(source.dataset) else None
        self._has_sought = False
        self._steps: Generator[Any, None, None] | None = None  # Reads the rest of the pass.
        self._journal = Journal(self.state)
        # Where a rank may have to save by itself: the position before the latest step, and the collator's state then.
        self._before_step: tuple[dict[str, Any], Entries | None] | None = None
        self._unread_to: dict[str, Any] | None = None
        self._begin_pass(None)

    def _begin_pass(self, number: int | None) -> None:
        """Put the position at the start of a pass."""
        self._stop_reading()
        if self._has_sought:
            forget_start(self.source.dataset)
        self._pass = number
        self._has_sought = False
        self._workers = self.source.workers
        self._cursors = _unread(self._workers)
        self._next_lane = 0
        self._ahead: Step | int | None = None  # The step that comes next, or its digest in a checkpoint.
        self._items_read = 0  # With those of that step.
        self._earlier_batch_size: int | None = None
        self._is_exhausted = False
        self._for_workers: Entries | None = None  # The state that the workers have copied.
        self._collator: Entries | None = None  # Its state from before it has made the step ahead.
        self._journal.forget_until(math.inf)
        if not self._seeks:
            self._journal.start = None

    def _stop_reading(self) -> None:
        if self._steps is not None:
            self._steps.close()
        self._steps = None
        self._journal.settle()

    def close(self) -> None:
        """Stop reading. An iterator can't be read again, so it stays open for the next call of `train()`."""
        if self.can_rewind:
            self._stop_reading()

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

    @property
    def _name(self) -> str:
        return type(self.source.dataset).__name__

    # Training

    def train(self, epoch: int, limit: int | None, budget: int | None) -> Generator[Item, None, None]:
        """The epoch's remaining batches. Under a `limit`, an epoch takes up the stream where the last one left it.

        A stream does not say how much is left, so each batch comes with 0 if it is the last, and else with None.
        """
        if epoch != self._epoch:
            self._start_epoch(epoch, is_capped=limit is not None)
        count = 0
        while count != limit and (self._reads_on or not self._is_exhausted):
            if self._is_exhausted:
                self._begin_pass(self._next_pass)
                self._reads_on = False
            self._steps = self._steps or self._rest_of_pass()
            try:
                batch = next(self._steps)
            except StopIteration:
                self._is_exhausted = True
                continue
            except BaseException:
                self._steps = None
                raise
            count += 1
            is_last = count == limit or (self._is_exhausted and not self._reads_on)
            yield batch, 0 if is_last else None

    def _start_epoch(self, epoch: int, *, is_capped: bool) -> None:
        """Under a cap the pass goes on. If the user has changed the stream meanwhile, new workers take it up."""
        self._epoch = epoch
        self._reads_on = is_capped and self._pass is not None and not self._is_exhausted
        if not self._reads_on:
            self._begin_pass(self._next_pass if is_capped and self._pass is not None else epoch)
        elif self._workers and mark_of(self.state.capture(*READERS)) != mark_of(self._for_workers):
            self._stop_reading()
            self._for_workers = self._ahead = None

    def _rest_of_pass(self) -> Generator[Any, None, None]:
        """Catch up with the cursors, and then yield this rank's part of each step."""
        # One bookmark for each batch, however many reads it takes: a resumed run starts with two.
        bookmark = rng.capture() if self.has_advanced_streams else rng.leave()
        try:
            play = self._prepare_stream()
            reads, step = self._first_step(play)
            among = self.source.micro_batches or self._share.among
            keeps_collator = not self._workers and self.state.has(COLLATOR)
            may_unread = bool(self.source.micro_batches) and link.attempt().may_save_alone(self.world.rank)
            while step:
                collator = self.state.capture(COLLATOR) if keeps_collator else None
                # A resume makes the step again, and needs the collator's state from before it for that.
                can_unread = may_unread and (not collator or self._collator is not None)
                self._before_step = (self.state_dict(), collator) if can_unread else None
                following = self._next_step(reads, among)
                play(math.inf)
                self._collator = collator
                self._is_exhausted = not following
                self._consume(step)
                self._ahead = following or None
                rng.come_back(bookmark)
                self.has_advanced_streams = False
                if self._has_journal:
                    self._journal.watch(self._items_read)
                yield self._own(step)
                self._journal.settle()
                step = following
                if step:
                    bookmark = rng.leave()
        except Exception:
            rng.come_back(bookmark)
            self.has_advanced_streams = True
            raise

    @property
    def _has_journal(self) -> bool:
        """Whether reading changes the user's own copy of the stream, so that its state is the feed's to keep."""
        return not self._workers and (self._seeks or not self._is_exhausted)

    def _prepare_stream(self) -> Callable[[float], None]:
        """Make the stream what it was where reading begins. Returns what repeats the user's changes from there on."""
        journal = self._journal
        journal.settle()
        assert self._pass is not None
        self._enter_epoch(self._pass)
        if self._workers:
            if self._for_workers is None:
                self._for_workers = self.state.capture(*READERS)
        elif self._seeks:
            self.state.load((journal.start or {}) if journal.changes else {})
        elif journal.start is None:
            journal.start = self.state.capture(DATASET)
        else:
            self.state.restore(journal.start, DATASET)
        return journal.player()

    def _first_step(self, play: Callable[[float], None]) -> tuple[Iterator[StreamBatch], Step]:
        """Start reading, and get to the position. A collective."""
        started = time.perf_counter()
        seed = rng.derive(self.seed, "stream", self._pass)
        if not any(cursor.samples for cursor in self._cursors):
            self._cursors = self._new_cursors(seed, self._workers)
        self.is_catching_up = any(cursor.samples > cursor.state_at for cursor in self._cursors)
        reader = StreamReader(
            self.source,
            seed,
            [replace(cursor) for cursor in self._cursors],
            self._seeks,
            self._next_lane,
            self._earlier_batch_size,
            refuses_counts=True,
            before_read=None if self._workers or not self._journal.changes else play,
        )
        with self.state.as_of(self._collator, COLLATOR):
            reads = self._compare_ranks(self._read(reader, self._workers))
            if self._is_split and self.source.micro_batches:
                raise ConfigError(
                    f"The stream {self._name} gives each rank its own share, but a global batch must not depend on the "
                    "ranks. Give every rank the whole stream: the trainer deals it out."
                )
            step = self._next_step(reads, self.source.micro_batches or self._share.among)
        self.is_catching_up = False
        replayed = sum(cursor.samples - cursor.state_at for cursor in self._cursors)
        if replayed:
            self.logger.info(
                f"Replayed {replayed} items of the stream to reach the saved position, "
                f"in {time.perf_counter() - started:.1f} s."
            )
        if isinstance(self._ahead, int) and self.world.any(self._ahead != _digest_of_step(step)):
            self._give_up_position(f"{self._name} goes on with another batch than it would have", self._advice())
            self._cursors = _unread(self._workers)
            self._next_lane = 0
            self._ahead = self._collator = self._earlier_batch_size = None
            play(math.inf)
            self._journal.forget_until(math.inf)
            forget_start(self.source.dataset)
            return self._first_step(play)
        return reads, step

    def _advice(self) -> str:
        if self._seeks:
            return "If its state_dict leaves something out, set `train.dataloader.resume: replay`."
        return "Make its order follow from set_epoch and the global RNG."

    def _new_cursors(self, seed: int, count: int) -> list[Cursor]:
        """For the start of a pass by `count` workers. If all of them find the same first batch, they share one lane."""
        cursors = _unread(count)
        if count > 1 and self._knows_workers is None:
            reader = StreamReader(self.source, seed, list(map(replace, cursors)), seeks=False, has_one_seed=True)
            with contextlib.closing(self._from_workers(reader, count)) as reads:
                firsts = {read.lane: digest_of(read.batch) for read in islice(reads, count)}
            self._knows_workers = len(firsts) < count or len(set(firsts.values())) > 1
            if not self._knows_workers:
                self.logger.info(f"The stream {self._name} is the same in all workers, which take turns at it.")
        return cursors if self._knows_workers else cursors[:1]

    def _own(self, step: Step) -> Any:
        """This rank's part of a step. In a short last step a batch is repeated, unless there is a global batch."""
        turn, among = self.world.share
        if not self.source.micro_batches:
            read = step[turn % len(step)]
            self.latest_samples = read.size if self.source.is_collated else None
            return read.batch
        own = [MicroBatch(read.batch, read.size if self.source.is_collated else None) for read in step[turn::among]]
        return GlobalBatch(len(step), own)

    def _next_step(self, reads: Iterator[StreamBatch], sharing: int) -> Step:
        """Read the `sharing` batches of a step. An empty list means that the pass is over."""
        observed = self.state.observe()
        step = list(islice(reads, sharing))
        observed()
        if self._is_split and self.world.any(not step):
            step = self._shared_step(reads, step)
            sharing = self.world.size
        self._items_read = max([self._items_read, *(read.samples for read in step)])
        is_dropped = self.source.drop_last and (self.source.micro_batches or self._is_split) and len(step) < sharing
        return [] if is_dropped else step

    def _shared_step(self, reads: Iterator[StreamBatch], own: Step) -> Step:
        """A step after some rank's share has run out. The others read a batch for it too. A collective."""
        world = self.world
        counts = world.gather(len(own))
        busy = [rank for rank, count in enumerate(counts) if count]
        while busy and sum(counts) < world.size:
            asked = busy[: world.size - sum(counts)]
            own += islice(reads, int(world.rank in asked))
            before, counts = counts, world.gather(len(own))
            busy = [rank for rank in busy if rank not in asked] + [
                rank for rank in asked if counts[rank] > before[rank]
            ]
        shares = world.gather([StreamBatch(read.batch, read.size, None) for read in own])
        shares[world.rank] = own
        return [read for share in shares for read in share]

    def _consume(self, step: Step) -> None:
        """Move the cursors past a step that is about to be handed out."""
        for read in step:
            if read.lane is None:
                continue
            cursor = self._cursors[read.lane]
            cursor.samples = read.samples
            # The last batch leaves the state as it is: see `_finish_pass`.
            if read.state is not None and (not self._is_exhausted or cursor.state is None):
                cursor.state, cursor.state_at = read.state, read.samples
            self._next_lane = (read.lane + 1) % len(self._cursors)
        if self._seeks:
            self._journal.forget_until(self._cursors[0].state_at - 1)

    # Reading

    def evaluate(self, limit: int | None) -> Generator[tuple[Any, int | None], None, None]:
        seed, count = rng.derive(self.seed, "evaluation"), self.source.workers
        reads = self._compare_ranks(
            self._read(StreamReader(self.source, seed, self._new_cursors(seed, count), seeks=False), count)
        )
        for read in islice(reads, self._share.turn, limit, self._share.among):
            yield read.batch, read.size if self.source.batch_size else None

    def _read(self, reader: StreamReader, count: int) -> Iterator[StreamBatch]:
        return self._from_workers(reader, count) if count else shield.shielding_forks(filter(None, reader))

    def _from_workers(self, reader: StreamReader, count: int) -> Generator[StreamBatch, None, None]:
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

        for read in filter(
            None, self._supervisor.read(begin, place, lambda: self.state.as_of(self._for_workers, *READERS))
        ):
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
        self._is_split = len(set(self.world.gather(digest_of([read.batch for read in first])))) > 1
        how = "gives each rank its own share" if self._is_split else "is the same on all ranks, which take turns at it"
        self.logger.info(f"The stream {self._name} {how}.")
        return chain(first, reads)

    # In a checkpoint

    @property
    def can_rewind(self) -> bool:
        """An iterator is used up by reading, unless it can seek or only its copies in workers are read."""
        dataset = self.source.dataset
        is_used_up = isinstance(dataset, Iterator) and not isinstance(dataset, IterableDataset)
        return not is_used_up or self._seeks or self.source.workers > 0

    @property
    def own_roots(self) -> list[str]:
        return (
            self.state.names(DATASET) if self._has_journal and (self._seeks or self._journal.start is not None) else []
        )

    def unread(self) -> bool:
        if self._before_step is None:
            return False
        self._unread_to, collator = self._before_step
        self._is_exhausted = False
        if collator is not None:
            self.state.restore(collator, COLLATOR)
        return True

    def rewind(self) -> None:
        self._unread_to = None
        self._stop_reading()
        super().rewind()
        forget_start(self.source.dataset)

    def state_dict(self) -> dict[str, Any]:
        """The position, for a checkpoint. Besides `epoch` and `position`, it has:

        - `cursors`, `next_lane` and `end`, which say where each lane stands and whose turn it is;
        - `workers`, `batch_size`, `ranks`, `is_split` and `micro_batches`, under which the cursors were counted;
        - `ahead`, by which a resume notices that it is not exact;
        - `earlier`, the plain state that reading again has to find, if there is any.
        """
        if self._unread_to is not None:
            return self._unread_to
        journal = self._journal
        earlier = {"workers": self._for_workers, "collator": self._collator} if not self._is_exhausted else {}
        if self._has_journal:
            earlier |= {"stream": journal.start, "changes": journal.so_far()}  # type: ignore[dict-item]
        return {
            **self._common_state(earlier),
            "position": sum(cursor.samples for cursor in self._cursors) * (self.world.size if self._is_split else 1),
            "cursors": [vars(cursor).copy() for cursor in self._cursors],
            "items_read": 0 if self._workers else self._items_read,
            "next_lane": self._next_lane,
            "ahead": _digest_of_step(self._ahead) if isinstance(self._ahead, list) else self._ahead,
            "end": "exhausted" if self._is_exhausted else None,
            "workers": self._workers,
            "batch_size": self._earlier_batch_size or self.source.batch_size,
            "is_split": None if self.source.micro_batches else self._is_split,
            "ranks": self._ranks,
        } | ({"micro_batches": self.source.micro_batches} if self.source.micro_batches else {})

    @property
    def _has_new_position(self) -> bool:
        return super()._has_new_position or len(self._cursors) < self._workers

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Set the cursors from a saved position. The next `train` seeks or replays up to them.

        The rest of this pass keeps the saved number of workers.
        """
        if self._steps is not None and not self.can_rewind and state["position"] == self.state_dict()["position"]:
            return
        self._unread_to = None
        self._begin_pass(None)
        self._journal = Journal(self.state)
        self._load_common(state)
        if "cursors" not in state:  # Another trainer's file gives only a count.
            self._workers = 0
            self._cursors = [Cursor(state["position"])]
            return
        self._load_numbers([self.source.dataset], state.get("carried", ()))
        is_shared_alike = (state["ranks"], state.get("micro_batches")) == (self._ranks, self.source.micro_batches)
        if is_shared_alike:
            self._is_split = state["is_split"]
        elif state["is_split"] and not state["end"]:
            cause = f"{self._name} gives each rank its own share, and the checkpoint is of {state['ranks']} ranks"
            self._give_up_position(cause, "Resume on as many, or from an epoch's end.")
            return
        self._load_cursors(state)
        if state["batch_size"] != self.source.batch_size:
            self._earlier_batch_size = state["batch_size"]
        elif self._seeks and self._why_lossy and not state["end"]:
            self.logger.info(f"The resume is not exact: `resume: seek` is set, but {self._why_lossy}.")
        elif is_shared_alike:
            self._ahead = state.get("ahead")
        self._load_earlier(state, is_legacy="items_read" not in state, is_finished=state["end"] == "exhausted")

    def _load_cursors(self, state: dict[str, Any]) -> None:
        """Each worker has its own share of a stream, so their number can change only with the pass."""
        self._workers = state["workers"]
        self._next_lane = state["next_lane"]
        self._is_exhausted = bool(state["end"])
        self._items_read = state.get("items_read", 0)
        self._cursors = [Cursor(**cursor) if self._seeks else Cursor(cursor["samples"]) for cursor in state["cursors"]]
        self._has_sought = self._seeks

    def _load_earlier(self, state: dict[str, Any], *, is_legacy: bool, is_finished: bool) -> None:
        """Hooks may look at the stream before it is read again, so it gets the values that they have set last."""
        earlier, journal = state.get("earlier", {}), self._journal
        if self._workers:
            self._for_workers = None if is_legacy else earlier.get("workers", {})
            return
        self._collator = None if is_legacy or self._is_exhausted else earlier.get("collator", {})
        if not self._has_journal:
            return
        journal.start = None if is_legacy else earlier.get("stream", {})
        journal.changes = list(earlier.get("changes", ()))
        if self._seeks:
            self.state.load(journal.start or {})
        elif journal.start is not None:
            self.state.restore(journal.start, DATASET)
        play = journal.player()
        if self._is_exhausted and self._cursors[0].state is not None:
            self._finish_pass(play, reads_to_end=is_finished)
        play(math.inf)
        journal.watch(self._items_read)

    def _finish_pass(self, play: Callable[[float], None], *, reads_to_end: bool) -> None:
        """Read the last batch again, and let the stream end as it did.

        Loading the final state alone would make many streams start the next pass at the end of this one.
        """
        seed = rng.derive(self.seed, "stream", self._pass)
        reader = StreamReader(self.source, seed, self._cursors, True, 0, self._earlier_batch_size, before_read=play)
        with rng.preserved():
            stream = reader.catch_up(0)
            for _ in stream if reads_to_end else ():
                pass


def _unread(lanes: int) -> list[Cursor]:
    """Cursors at the start of a pass. Without workers there is one lane."""
    return [Cursor() for _ in range(max(lanes, 1))]


def _digest_of_step(step: Step) -> int:
    return digest_of([read.batch for read in step], of_objects=False)
