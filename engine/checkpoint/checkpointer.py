"""`Checkpointer`, through which a trainer or a `CheckpointManager` reaches its checkpoints.

This file orders the work among the ranks. The work itself is in `history/` (which checkpoints there are), `saving/`
(writing one) and `loading.py` (reading one).
"""

from __future__ import annotations

import contextlib
import logging
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..config.schema import MirrorSettings
from ..distributed.world import World
from ..errors import CheckpointError, DamagedCheckpointError, FolderInUseError
from ..process import link
from ..storage import disk
from ..storage.location import Location
from ..wrappers import is_sharded
from .deputy import Briefing, catch_up
from .foreign.runs import last_of_other_trainer, last_of_own_loop
from .format import shards
from .format.manifest import MODEL_SUFFIX
from .history import catalog, commit
from .history.catalog import CheckpointRef
from .history.commit import STAGING
from .history.folders import FolderLock
from .history.mirror import Mirror
from .history.nodes import Nodes
from .history.request import SaveRequest, merge
from .history.run_history import Origin, RunIdentity, SavePoint
from .history.run_storage import RollbackResult, RollbackTarget, RunStorage, metric_records_of
from .history.uploaders import Uploaders
from .loading import LoadedCheckpoint, Reader
from .processor import CheckpointProcessor, Codec
from .saving.saver import AsyncSave, Saver
from .state.checkpointable import Checkpointable

Name = str | os.PathLike[str]
T = TypeVar("T")

_LOCK_SECONDS = 10.0


class Outcome(NamedTuple):
    """What a run has left in its folder."""

    best_score: float | None
    best_checkpoint: str | None
    last_checkpoint: str | None


class Checkpointer:
    """Saves, finds and reads a run's checkpoints, on all ranks together.

    A run uses it in this order::

        open                      # locks the folders
        read_furthest, or read    # the checkpoint to start from, if any
        begin                     # decides what that start abandons
        save, poll, save, ...     # with wait_for_copy before each update
        finish, upload_rest
        close

    Rank 0 holds the `RunStorage` and decides, and the other ranks hear its result or its error. So every method is
    called on all ranks, unless it says otherwise. `read` works at any time, and the rest between `open` and `close`.
    The run's identity outlives `close`, so that a later save belongs to the same run.

    Args:
        subject: What is saved. It captures the snapshots, and has the model that loaded weights are fitted to.
        world: The run's ranks.
        logger: Hears of each checkpoint that is saved or deleted, and of faults that were handled.
        processor: Turns snapshots into files and back.
        async_save: How much of a save overlaps with training. See `saving/saver.py`.
        mirror: The URL at which to keep a copy of the run, if any.
        before_commit: Called on the save's thread of rank 0 before each commit, to flush what must be as durable.
        replicas: How many ranks hold each shard of a sharded model.
    """

    def __init__(
        self,
        subject: Checkpointable,
        world: World,
        logger: logging.Logger,
        processor: CheckpointProcessor,
        async_save: AsyncSave,
        mirror: MirrorSettings | None = None,
        before_commit: Callable[[], None] = lambda: None,
        replicas: int = 1,
    ) -> None:
        self.processor = processor
        self._subject = subject
        self._world = world
        self._logger = logger
        self._mirror_settings = mirror
        self._make_durable = before_commit
        self._replicas = replicas
        self._new_saver = partial(Saver, subject, world, async_save, logger, self._before_commit)
        self._saver = self._new_saver()
        self._calls = 0  # Those under way that save, or wait for a save.
        # From `open` to `close`. Only rank 0 has the storage and the mirror.
        self.is_open = False
        self._node_lock: FolderLock | None = None  # Of a folder other than rank 0's, on the first rank that sees it.
        self._uploaders: Uploaders | None = None  # On the first rank of each node.
        self._nodes = Nodes(Path(), owns_folder=world.is_main)
        self._opened: RunStorage | None = None
        self._mirror: Mirror | None = None
        self._briefing: Briefing | None = None
        self._sees_main_folder = True  # Known once the deputy has been briefed.
        # These outlive `close`.
        self._home = Location(".")
        self._cwd_at_close: str | None = None
        self._closed_run: RunIdentity | None = None
        self.left_at: CheckpointRef | None = None  # On rank 0, the run's furthest resumable checkpoint at `close`.

    def _before_commit(self) -> None:
        """Stop a save whose folder or mirror has been taken over, and else flush what the caller keeps."""
        if self._opened is not None:
            self._opened.check_held()
        self._make_durable()

    # Holding the folders

    @property
    def work_dir(self) -> Path:
        """The absolute path of the folder that is open."""
        assert self.is_open
        return self._home.local

    @property
    def _storage(self) -> RunStorage:
        assert self._opened is not None
        return self._opened

    @property
    def _run(self) -> RunIdentity | None:
        """The run's identity on rank 0: that of the open history once it has begun, and else the last one."""
        history = self._opened and self._opened.history
        return history.run if history and history.is_started else self._closed_run

    @property
    def run_id(self) -> str | None:
        """The id that all of the run's checkpoints carry. It is known on rank 0, once the run has begun."""
        return self._run.run_id if self._run else None

    def open(self, work_dir: Path, save_dirs: Iterable[str] = (), *, mirrored: bool = True) -> None:
        """Take the locks, clear what a crash has left, and list the checkpoints.

        Args:
            work_dir: A relative one stays where it is now, also for later calls if `os.chdir` is called while it is
                open.
            save_dirs: Further folders that the run will save to.
            mirrored: False leaves the mirror alone.

        Raises:
            EngineError: Another run has the folder, or it or the mirror can't be written.
        """
        is_same_name = self._home.anchor is not None and self._home.anchor[0] == str(work_dir)
        if not is_same_name or self._cwd_at_close != _current_folder():
            self._home = Location.anchored(work_dir)
        world = self._world
        mirror = self._mirror_settings

        def open_storage() -> None:
            self._opened = RunStorage(self._home, save_dirs, self._logger)

        def open_node() -> None:
            if self._nodes.owns_folder and not self._nodes.sees_main_folder:
                self._node_lock = FolderLock(self.work_dir, self._logger)
            if mirrored and mirror is not None and world.rank in self._nodes.uploaders:
                self._uploaders = Uploaders(mirror, self._nodes, world, self._is_uploading)
                self._mirror = self._storage.open_mirror(self._uploaders) if world.is_main else None

        self.is_open = True
        self._saver = self._new_saver()
        try:
            world.on_main(open_storage)
            self._nodes = Nodes(self.work_dir, owns_folder=world.is_main)
            if world.size > 1 and any(map(is_sharded, self._subject.weights.parameters().values())):
                self._nodes = Nodes.find(self.work_dir, world, allow_separate_disks=mirror is not None)
            world.on_each(open_node)
        except BaseException:
            self.close()
            raise

    def _is_uploading(self) -> bool:
        """Whether the mirror has more orders for the other nodes. The thread that sends heartbeats asks."""
        mirror = self._mirror
        return mirror is not None and mirror.is_busy()

    def _file_of(self, prefix: Path) -> str:
        """The model file, which both names the checkpoint and opens with `torch.load`; else the prefix."""
        file = self._home / f"{prefix}{MODEL_SUFFIX}"
        return str(file if file.local.exists() else self._home / str(prefix))

    def close(self, *, wait: bool = True) -> None:
        """Let a save in flight commit if it can, and give up the locks. No collective, as this follows errors too.

        Without `wait`, the save is cancelled and uploads are dropped.
        """
        with contextlib.ExitStack() as stack:  # The callbacks run in reverse order, each even if another fails.
            stack.callback(self._forget_open_run)
            if self._node_lock is not None:
                stack.callback(self._node_lock.release)
            if self._uploaders is not None:
                stack.callback(self._uploaders.close, wait=wait)
            if self._opened is not None:
                stack.callback(lambda: self._storage.close(wait=wait, is_idle=not self._saver.in_flight))
            self._saver.close(wait=wait)

    def _forget_open_run(self) -> None:
        """Keep only what outlives `close`."""
        self._closed_run = self._run
        if self._opened is not None:
            self.left_at = self._opened.history.latest
        self._opened = self._mirror = self._uploaders = self._node_lock = None
        self.is_open = False
        self._cwd_at_close = _current_folder()

    # Reading

    def location(self, name: Name) -> Location:
        """Parse a checkpoint's name. A URL in the mirror's bucket, or on its host, gets the mirror's options."""
        if name == "":
            raise CheckpointError("The checkpoint's name is empty. For the current folder, write a dot.")
        mirror = self._mirror_settings
        if mirror is not None and os.fspath(name).split("/")[:3] == mirror.url.split("/")[:3]:
            return Location.parse(name, mirror.storage_options, mirror.timeout)
        return Location.parse(name)

    def read(self, name: Location, load_all_state: bool) -> LoadedCheckpoint:
        """Verify and open a checkpoint, with its weights under the model's keys. Nothing is restored yet.

        Args:
            name: Anything that `catalog.locate` takes, also another trainer's file.
            load_all_state: Whether to read the trainer state too.

        Raises:
            CheckpointError: There is no such checkpoint, or it is damaged.
        """
        loaded = self._reader().read_named(name, load_all_state)
        if self._opened is not None:
            self._opened.last_download = loaded.temp_dir.path / loaded.location.name if loaded.temp_dir else None
        return self._fitted(loaded)

    def _reader(self) -> Reader:
        share = shards.share_of(self._subject.weights.parameters().values())
        work_dir = self._home.local if self._home.anchor else None
        return Reader(self.processor, self._world, share, work_dir, self._mirror_settings, self._mirror)

    def read_furthest(self, *, is_only_start: bool = True) -> LoadedCheckpoint | None:
        """Read the furthest whole checkpoint of the folder or its mirror. Damaged ones are skipped with a warning.

        Args:
            is_only_start: The run would else begin from nothing, so another trainer's checkpoints here are an error.

        Returns:
            The checkpoint, or None if there never was one to resume from.

        Raises:
            CheckpointError: There are checkpoints, but none is whole.
        """
        is_main = self._world.is_main
        faults: list[str] = []
        furthest = max((entry.summary.iter for entry in self._storage.candidates()), default=0) if is_main else 0
        offers = self._storage.offer_candidates(faults) if is_main else iter(())
        candidate = None  # On rank 0, the one that is being tried.

        def take_next() -> bool:
            nonlocal candidate
            candidate = next(offers, None)
            if candidate is None and is_only_start:
                self._check_for_foreign_checkpoints()
            return candidate is not None

        while self._world.on_main(take_next):
            try:
                loaded = self._reader().read(candidate, True)
            except DamagedCheckpointError as error:
                faults.append(str(error))
                continue
            if faults:
                repeated = furthest - loaded.snapshot.meta["iter"]
                cost = f"; {repeated} iterations will be repeated" if repeated > 0 else ""
                self._logger.warning(f"{' '.join(faults)} Resuming from {loaded.location.name}{cost}.")
            return self._fitted(loaded)
        self._refuse_if_elsewhere()
        return None

    def _check_for_foreign_checkpoints(self) -> None:
        """Before starting from zero: refuse if the folder has the run of another trainer, or of a hand-written loop."""
        theirs = last_of_other_trainer(self.work_dir) or last_of_own_loop(self.work_dir)
        if theirs:
            raise CheckpointError(
                f"{self._home} has another trainer's checkpoints, and resume looks only at ours. To go on from "
                f"the last, pass {self._home / str(theirs)} as the checkpoint (--checkpoint). To start from zero, "
                "use fresh (--fresh), which keeps these files."
            )

    def _refuse_if_elsewhere(self) -> None:
        """Refuse to start from zero if another rank sees checkpoints, as when a restart puts rank 0 on a new node."""
        stored = [] if self._world.is_main else catalog.scan_run(self._home).stored
        seen = self._world.gather(any(entry.resumable for entry in stored))
        if any(seen):
            raise CheckpointError(
                f"Rank {seen.index(True)} sees checkpoints in {self._home}, and rank 0 sees none. "
                "Use a file system that all machines share, or copy that folder to each."
            )

    def _fitted(self, loaded: LoadedCheckpoint) -> LoadedCheckpoint:
        """Give a checkpoint's weights the model's keys, and log the notes that reading it has left."""
        loaded.fit_to(self._subject.weights.model, self._subject.weights.name)
        for note in loaded.snapshot.meta.get("warnings", ()):
            self._logger.info(note)
        return loaded

    def can_resume(self) -> bool:
        """Whether the folder or its mirror lists a checkpoint with trainer state."""
        return self._world.on_main(lambda: bool(self._storage.candidates()))

    def was_started_from(self, name: Location, load_all_state: bool) -> bool:
        """Whether the run in the folder was started from the checkpoint `name`, and has saved progress since."""
        return self._world.on_main(lambda: self._storage.was_started_from(name, load_all_state))

    # Starting

    def rescan(self) -> None:
        """List the folders again, for a run that starts anew while it holds them."""
        self.wait()
        self._world.on_main(lambda: self._storage.history.rescan())

    def begin(
        self, start: CheckpointRef | None, origin: Origin | None, *, refusal: str | None, joins_own: bool = False
    ) -> bool:
        """Decide which run this is, and what it abandons. Returns whether it goes on where `start` was saved.

        With `joins_own`, what was saved before the last `close` is part of the new run. `RunStorage.begin` explains the
        other arguments.
        """
        own_run = self._closed_run if joins_own else None
        return self._world.on_main(lambda: self._storage.begin(start, origin, refusal=refusal, own_run=own_run))

    def hand_over_records(self, start: CheckpointRef | None, in_place: bool) -> bytes | None:
        """After `begin`, set an abandoned run's logs aside. `in_place` is what `begin` has returned. No collective.

        Returns on rank 0 the `metrics.jsonl` to go on with, if the run starts from another folder's checkpoint.
        """
        if not self._world.is_main:
            return None
        with disk.writing(self.work_dir, verb="write to"):
            self._storage.hand_over_records(start, keep_copy=in_place)
        return None if start is None or in_place else metric_records_of(start)

    def commit_to_start(self) -> None:
        """Move what the start has abandoned now, and not at its first save, so that any resume finds this run."""
        self._once_durable(lambda: self._storage.commit_to_start(self._world.timeout / 2))

    def keep_going(self, refusal: str | None) -> None:
        """Go on with the run that is in memory. With `refusal`, it is an error if another has taken the folder."""
        self._world.on_main(lambda: self._storage.keep_going(self._run or self._storage.history.run, refusal))

    # Rolling back

    def find(self, name: Name, *, bare_is_own: bool) -> str:
        """Resolve a name such as `best` among the run's own checkpoints, once the save in flight is durable.

        With `bare_is_own`, a name without a folder means one in the work folder. The result is for `location`.
        """
        text = os.fspath(name)

        def on_main() -> str:
            if not text or "://" in text:
                return text
            location = Location.parse(text)
            if bare_is_own and location.name == text and location.absolute() != self._home.absolute():
                location = self._home / text
            own = self._storage.history.named(location)
            return str(own.prefix if own else location)

        return self._once_durable(on_main)

    def has(self, name: str) -> bool:
        """Whether the run has a checkpoint of this name, once the save in flight is durable."""
        return self._once_durable(lambda: self._storage.history.named(self._home / name) is not None)

    def earlier(self) -> list[RollbackTarget]:
        """The run's checkpoints with trainer state, here and then in the mirror, once the save in flight is durable."""
        return self._once_durable(lambda: self._storage.rollback_targets())

    def is_left_over(self, checkpoint: CheckpointRef | None) -> bool:
        """Whether a checkpoint lies in the run's folders or its mirror, but is not on the branch that has led here."""
        return self._world.on_main(lambda: checkpoint is not None and self._storage.is_left_over(checkpoint))

    def go_back(self, checkpoint: CheckpointRef | None) -> RollbackResult:
        """Mark what came after `checkpoint` as abandoned, for `settle` to move. Rank 0 alone gets the `rows`."""
        result = self._once_durable(lambda: self._storage.go_back(checkpoint))
        inherits = self._world.is_main and not result.in_place
        return result._replace(rows=metric_records_of(checkpoint)) if checkpoint and inherits else result

    def settle(self) -> None:
        """Move what a rollback has abandoned now, and not at the next save. Other ranks wait, but not for ever."""
        self._once_durable(lambda: self._storage.settle(self._world.timeout / 2))

    # Saving

    def save(
        self,
        requests: list[SaveRequest],
        point: SavePoint,
        *,
        unless_saved: Sequence[SaveRequest] = (),
        is_abandoned: bool = False,
    ) -> list[Path]:
        """Start saving the subject's present state. This returns once training may go on.

        Args:
            requests: The checkpoints that are wanted. One whose score would not be kept is left out.
            point: The counters, metrics and config for their manifests.
            unless_saved: Further requests, which count only if the run has no such checkpoint at `point` yet.
            is_abandoned: The state is on its way to `superseded/`, so it prunes nothing and is not uploaded.

        Returns:
            The prefixes of the checkpoints that are being written. `poll` tells when they are durable.

        Raises:
            CheckpointError: The previous save has failed, or this one has in the foreground.
        """
        parameters = self._subject.weights.parameters()
        parts = self._world.size // self._replicas if any(map(is_sharded, parameters.values())) else 0

        def plan() -> Briefing | None:
            history = self._storage.history
            if unless_saved or any(target.manifest.policy.score is not None for target in self._saver.in_flight):
                self.wait()  # The history must know of it to decide.
            asked = [*requests, *(request for request in unless_saved if not history.covers(request, point))]
            wanted = merge(request for request in asked if history.earns_place(request))
            if not wanted:
                return None
            self.wait()
            with disk.writing(self.work_dir, CheckpointError, verb="write to"):
                self._storage.take_over()
                return Briefing.of(history, history.plan(wanted, point, parts))

        with self._saving():
            self.wait_for_copy()
            briefing = self._world.on_main(plan)
            targets = briefing.planned if briefing else []
            if targets:
                self._briefing = briefing
                self._saver.spare = None
                # A job that was cancelled may outlive `close`, so it gets the storage itself.
                record = self._opened.record if self._opened and not is_abandoned else lambda _: None
                self._saver.start(targets, parameters.keys(), Codec(self.processor), record, self._nodes)
        return [target.prefix for target in targets]

    def bear_divergence(self) -> None:
        """Until `close`, a state with NaN is left unsaved with a warning, and does not end the run."""
        self._saver.tolerates_divergence = True

    def wait_for_copy(self) -> float:
        """Call before the weights or the optimizers change. Returns the seconds that it took."""
        return self._saver.wait_for_copy()

    def wait(self) -> None:
        """Block until the save in flight is durable. One that failed raises here."""
        self._saver.join()

    def poll(self) -> list[str]:
        """On rank 0, the checkpoints that have become durable since the last call. A save that failed raises here."""
        if self._mirror is not None and self._mirror.lost is not None:
            raise self._mirror.lost
        return [self._file_of(prefix) for prefix in self._saver.poll()]

    @property
    def has_finished_save(self) -> bool:
        """Whether `poll` has something to return or to raise.

        This is read after every step, so it looks only at plain attributes, which the background threads set.
        """
        saver = self._saver
        if saver.durable or (saver.job is not None and saver.job.has_ended):
            return True
        return self._mirror is not None and self._mirror.lost is not None

    @property
    def is_saving(self) -> bool:
        """Whether a save has been started on this rank, and not yet been collected by `wait` or `poll`."""
        return bool(self._saver.in_flight)

    @property
    def is_busy(self) -> bool:
        """Whether to end the process now would cost a checkpoint. Any thread may ask."""
        return self._calls > 0 or self._saver.is_writing

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        """Count as `is_busy` for the length of the block."""
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1

    @property
    def cost(self) -> float:
        """Seconds that the last save took from training."""
        return self._saver.cost

    # In place of rank 0

    def brief_deputy(self) -> None:
        """From now on one other rank keeps what it needs for `take_over`, which includes a copy of each save."""
        marker = self.work_dir / STAGING / self._world.broadcast(uuid.uuid4().hex)

        def brief() -> Briefing:
            with disk.writing(self.work_dir, CheckpointError, verb="write to"):
                commit.staging_prefix(self.work_dir, marker.name).touch()
            return Briefing.of(self._storage.history, [])

        self._briefing = self._once_durable(brief)
        self._sees_main_folder = self._world.gather(marker.exists())[self._world.rank]
        if self._world.is_main:
            marker.unlink(missing_ok=True)
        self._saver.keeps_spare = self._world.rank == link.attempt().deputy
        self._saver.spare = None

    def take_over(self, take_records: Callable[[Path], None], *, is_at_save: bool) -> bool:
        """On the deputy, alone: open the run as rank 0 had it. Returns False if rank 0 has saved by itself.

        Args:
            take_records: Is called with the work folder, once that has the logs of rank 0 as far as they can be had.
            is_at_save: Whether the last save was asked for at the point where the deputy stands.

        Raises:
            EngineError: What rank 0 had can't be made whole here.
        """
        briefing, spare = self._briefing, self._saver.take_spare()
        assert briefing is not None
        if not self._sees_main_folder and self._mirror_settings is None:
            raise CheckpointError("its node shares neither the work folder nor a mirror with that of rank 0.")
        self._reopen()
        storage = self._storage
        own = [each for each in storage.candidates() if each.summary.run_id == briefing.run.run_id]
        if any(each.serial > briefing.run.serial for each in own):
            return False
        if not self._sees_main_folder:
            storage.fetch_records()
        storage.keep_going(briefing.run, None)
        take_records(self.work_dir)
        # A save in the foreground has been committed before this rank could go on.
        is_due_again = is_at_save or not self._saver.async_save
        self._saver.durable += catch_up(storage, briefing, spare, is_due_again=is_due_again)
        return True

    def _reopen(self) -> None:
        """Take the folder over from rank 0, whose processes hold its lock for the moment that they take to end."""
        assert self._home.anchor is not None
        name, deadline = Path(self._home.anchor[0]), time.monotonic() + _LOCK_SECONDS
        self.close()
        while not self.is_open:
            try:
                self.open(name)
            except FolderInUseError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    # Ending

    def finish(self, *, finished: bool, has_trained: bool = False) -> None:
        """Wait until everything is durable. A `finished` run also prunes what it kept for a resume."""
        self._once_durable(lambda: self._storage.finish(finished=finished, has_trained=has_trained))
        if self._nodes.has_separate_disks:
            in_use = self._world.on_main(lambda: self._storage.saves_in_use())
            self._world.on_each(partial(self._nodes.prune_shards, in_use))

    def _once_durable(self, action: Callable[[], T]) -> T:
        """Wait on every rank for the save in flight, and let rank 0 act on the storage."""

        def on_main() -> T:
            self.wait()
            with disk.writing(self.work_dir, CheckpointError, verb="write to"):
                return action()

        with self._saving():
            self.wait_for_copy()
            result = self._world.on_main(on_main)
            self.wait()
        return result

    def upload_rest(self) -> None:
        """Wait for the mirror to have the best and the last. Only the ranks that upload wait for this."""
        if self._uploaders is not None:
            with self._saving():
                self._uploaders.finish(lambda: self._storage.upload_rest())

    def best_of(self, series: str) -> str | None:
        """The prefix of the best checkpoint of a series, or None if that has none with a score."""
        return self._world.on_main(lambda: self._storage.history.best_of(series))

    def outcome(self) -> Outcome:
        """The best score, and the model files of the best and of the furthest checkpoint."""

        def on_main() -> Outcome:
            best, last = self._storage.history.best, self._storage.history.newest
            best_file, last_file = (self._file_of(entry.prefix.local) if entry else None for entry in (best, last))
            return Outcome(best.policy.score if best else None, best_file, last_file)

        return self._world.on_main(on_main)


def _current_folder() -> str | None:
    """The current folder, or None if it has been deleted."""
    with contextlib.suppress(OSError):
        return os.getcwd()
    return None
