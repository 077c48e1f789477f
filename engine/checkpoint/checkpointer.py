"""A run's checkpoints, as a trainer or a manager deals with them."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..config.schema import MirrorSettings
from ..distributed.world import World
from ..errors import CheckpointError, DamagedCheckpointError
from ..storage import disk
from ..storage.location import Location
from ..wrappers import is_sharded
from .foreign.runs import last_of_other_trainer, last_of_own_loop
from .format import shards
from .format.manifest import MODEL_SUFFIX
from .history import catalog
from .history.catalog import CheckpointRef
from .history.nodes import Nodes
from .history.request import SaveRequest, merge
from .history.run_history import Origin, PlannedCheckpoint, RunIdentity, SavePoint
from .history.run_storage import RollbackResult, RunStorage, metric_records_of
from .history.uploaders import NodeSession
from .loading import LoadedCheckpoint, Reader
from .processor import CheckpointProcessor, writer_for
from .saving.saver import AsyncSave, Saver, Site
from .state.checkpointable import Checkpointable

Name = str | os.PathLike[str]
T = TypeVar("T")


class Outcome(NamedTuple):
    """What a run has left in its folder."""

    best_score: float | None
    best_checkpoint: str | None
    last_checkpoint: str | None


class RollbackTarget(NamedTuple):
    """A checkpoint that the run can go back to."""

    name: str
    iter: int
    series: str


class Checkpointer:
    """A run's checkpoints. It owns the locks, the run's history and identity, the save in flight and the mirror.

    Rank 0 holds the storage and decides, and the other ranks hear from it: so every method is called on all ranks.
    Reading a named checkpoint works at any time, and the rest between `open` and `close`. The identity outlives
    `close`, so that a later save belongs to the same run.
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
        self._subject, self._world, self._logger, self._mirror = subject, world, logger, mirror
        self._new_saver = partial(Saver, subject, world, async_save, logger, self._before_commit)
        self._make_durable, self._replicas = before_commit, replicas
        self._session: NodeSession | None = None
        self._saver = self._new_saver()
        self._work_dir: Path | None = None
        self._home = Location(".")
        self._left_in: str | None = None  # The current folder at the last `close`.
        self._opened: RunStorage | None = None
        self._closed_run: RunIdentity | None = None
        self.left_at: CheckpointRef | None = None  # On rank 0, the run's furthest resumable checkpoint at `close`.
        self._calls = 0  # Those under way that save, or wait for a save.

    def _before_commit(self) -> None:
        if self._opened is not None:
            self._opened.check_held()
        self._make_durable()

    # Holding the folders

    @property
    def is_open(self) -> bool:
        return self._work_dir is not None

    @property
    def work_dir(self) -> Path:
        assert self._work_dir is not None
        return self._work_dir

    @property
    def _storage(self) -> RunStorage:
        assert self._opened is not None
        return self._opened

    @property
    def _run(self) -> RunIdentity | None:
        history = self._opened and self._opened.history
        return history.identity if history and history.is_started else self._closed_run

    @property
    def run_id(self) -> str | None:
        """Known on rank 0, once the run has begun."""
        return self._run.run_id if self._run else None

    def open(self, work_dir: Path, save_dirs: Iterable[str] = (), *, mirrored: bool = True) -> None:
        """Take the locks, clear what a crash left, and list the checkpoints.

        A relative `work_dir` stays where it is now, also for later calls if `os.chdir` is called while it is open.
        """
        if self._home.anchor is None or (self._home.anchor[0], self._left_in) != (str(work_dir), _current_folder()):
            self._home = Location.anchored(work_dir)
        work_dir = self._home.local

        def on_main() -> None:
            self._opened = RunStorage(self._home, save_dirs, self._logger)

        self._work_dir, self._saver, mirror = work_dir, self._new_saver(), self._mirror if mirrored else None
        try:
            self._world.on_main(on_main)
            nodes = Nodes(owns_folder=self._world.is_main)
            if self._world.size > 1 and self._is_sharded():
                nodes = Nodes.find(work_dir, self._world, allow_separate_disks=self._mirror is not None)
            session = self._session = NodeSession(work_dir, nodes, self._world, self._logger)
            self._world.on_each(partial(session.open, mirror))
            if mirror is not None:
                self._world.on_main(
                    lambda: self._storage.open_mirror(
                        mirror, session.uploaders, has_separate_disks=nodes.has_separate_disks
                    )
                )
        except BaseException:
            self.close()
            raise

    def _file_of(self, prefix: Path) -> str:
        """The model file, which both names the checkpoint and opens with `torch.load`; else the prefix."""
        file = self._home / f"{prefix}{MODEL_SUFFIX}"
        return str(file if file.local.exists() else self._home / str(prefix))

    def _is_sharded(self) -> bool:
        return any(map(is_sharded, self._subject.weights.parameters().values()))

    @property
    def _site(self) -> Site:
        assert self._session is not None
        return Site(self.work_dir, self._session.nodes)

    def close(self, *, wait: bool = True) -> None:
        """Let a save in flight commit if it can, and give up the locks. No collective, as this follows errors too."""
        with contextlib.ExitStack() as stack:
            if self._session is not None:
                stack.callback(self._session.close, wait=wait)
            stack.callback(self._close_storage, wait=wait)
            self._saver.close(wait=wait)

    def _close_storage(self, *, wait: bool) -> None:
        storage, self._closed_run = self._opened, self._run
        self._opened = self._work_dir = self._session = None
        self._left_in = _current_folder()
        if storage is not None:
            self.left_at = storage.history.latest
            storage.close(wait=wait, is_idle=not self._saver.in_flight)

    # Reading

    def location(self, name: Name) -> Location:
        """A URL in the mirror's bucket, or on its host, is reached with the mirror's options."""
        if name == "":
            raise CheckpointError("The checkpoint's name is empty. For the current folder, write a dot.")
        if self._mirror is not None and os.fspath(name).split("/")[:3] == self._mirror.url.split("/")[:3]:
            return Location.parse(name, self._mirror.storage_options)
        return Location.parse(name)

    def read(self, name: Location, load_all_state: bool) -> LoadedCheckpoint:
        """Verify and open a checkpoint, with its weights under the model's keys. Nothing changes."""
        loaded = self._reader().read_named(name, load_all_state)
        if self._opened is not None:
            self._opened.spare = loaded.scratch.path / loaded.location.name if loaded.scratch else None
        return self._fitted(loaded)

    def _reader(self) -> Reader:
        share = shards.share_of(self._subject.weights.parameters().values())
        work_dir, settings = self._home.local if self._home.anchor else None, self._mirror

        def name_of(entry: CheckpointRef) -> str:
            return entry.name if self._opened is None else self._opened.name_in_mirror(entry)

        mirror = (
            None if settings is None else (partial(Location.parse, settings.url, settings.storage_options), name_of)
        )
        return Reader(self.processor, self._world, share, work_dir, mirror)

    def read_furthest(self, *, is_only_start: bool = True) -> LoadedCheckpoint | None:
        """The furthest whole checkpoint of the folder or its mirror; None only if there never was one.

        With `is_only_start` the run would else begin from nothing, so another trainer's checkpoints are an error too.
        """
        world = self._world
        waiting, faults = (self._storage.candidates(), self._storage.faults()) if world.is_main else ([], [])
        furthest = waiting[0].summary.iter if waiting else 0
        trying: list[CheckpointRef] = []  # A candidate, and its copy in the folder.

        def has_candidate() -> bool:
            while waiting:
                entry = waiting.pop(0)
                try:
                    trying[:] = [entry, self._storage.download(entry) if entry.folder.scheme else entry]
                except DamagedCheckpointError as error:
                    faults.append(str(error))
                    continue
                return True
            self._storage.refuse_if_lost(faults)
            if is_only_start and (theirs := last_of_other_trainer(self.work_dir)):
                raise CheckpointError(
                    f"{self._home} has another trainer's checkpoints, and resume looks only at ours. To go on from "
                    f"the last, pass {self._home / str(theirs)} as the checkpoint (--checkpoint). To start from zero, "
                    "use fresh (--fresh), which keeps these files."
                )
            if is_only_start and (theirs := last_of_own_loop(self.work_dir)):
                self._logger.warning(
                    f"{self._home / str(theirs)} holds an optimizer's state, but resume looks only at our checkpoints, "
                    "so this run starts from zero. To go on from that file, pass it as the checkpoint (--checkpoint)."
                )
            return False

        while world.on_main(has_candidate):
            try:
                loaded = self._reader().read(trying[1] if trying else None, True)
            except DamagedCheckpointError as error:
                faults.append(str(error))
                if world.is_main:
                    self._storage.note_damage(*trying)
                continue
            if faults:
                repeated = furthest - loaded.snapshot.meta["iter"]
                cost = f"; {repeated} iterations will be repeated" if repeated > 0 else ""
                self._logger.warning(f"{' '.join(faults)} Resuming from {loaded.location.name}{cost}.")
            return self._fitted(loaded)
        self._refuse_if_elsewhere()
        return None

    def _refuse_if_elsewhere(self) -> None:
        """After a restart, rank 0 may be on another node than the one that has the run's folder."""
        folder = self._home
        stored = [] if self._world.is_main else catalog.scan_run(folder).stored
        if any(seen := self._world.gather(any(entry.resumable for entry in stored))):
            raise CheckpointError(
                f"Rank {seen.index(True)} sees checkpoints in {folder}, and rank 0 sees none. "
                "Use a file system that all machines share, or copy that folder to each."
            )

    def _fitted(self, loaded: LoadedCheckpoint) -> LoadedCheckpoint:
        loaded.fit_to(self._subject.weights.model, self._subject.weights.name)
        for warning in loaded.snapshot.meta.get("warnings", ()):
            self._logger.warning(warning)
        return loaded

    def can_resume(self) -> bool:
        """Whether the folder or its mirror lists a checkpoint with trainer state."""
        return self._world.on_main(lambda: bool(self._storage.candidates()))

    def was_started_from(self, name: Location, load_all_state: bool) -> bool:
        return self._world.on_main(lambda: self._storage.was_started_from(name, load_all_state))

    # Starting

    def rescan(self) -> None:
        """List the folders again, for a run that starts anew while it holds them."""
        self.wait()
        self._world.on_main(lambda: self._storage.history.rescan())

    def begin(
        self, start: CheckpointRef | None, origin: Origin | None, *, refusal: str | None, joins_own: bool = False
    ) -> bool:
        """See `RunStorage.begin`. With `joins_own`, what was saved before the last `close` is part of the new run."""
        own_run = self._closed_run if joins_own else None
        return self._world.on_main(lambda: self._storage.begin(start, origin, refusal=refusal, own_run=own_run))

    def hand_over_records(self, start: CheckpointRef | None, in_place: bool) -> bytes | None:
        """For a run that writes logs, after `begin`. Returns on rank 0 the rows that it inherits, if any."""
        if not self._world.is_main:
            return None
        with disk.writing(self.work_dir, verb="write to"):
            self._storage.hand_over_records(start, keep_copy=in_place)
        return None if start is None or in_place else metric_records_of(start)

    def keep_going(self, refusal: str | None) -> None:
        """Go on with the run that is in memory. With `refusal`, it is an error if another has taken the folder."""
        self._world.on_main(lambda: self._storage.keep_going(self._run or self._storage.history.identity, refusal))

    # Going back

    def find(self, name: Name, *, bare_is_own: bool) -> str:
        """What a name means to the run, once the save in flight is durable, as a name that `location` takes."""
        text, home = os.fspath(name), self._home

        def on_main() -> str:
            if not text or "://" in text:
                return text
            location = Location.parse(text)
            if bare_is_own and location.name == text and location.absolute() != home.absolute():
                location = home / text
            own = self._storage.history.named(location)
            return str(own.prefix if own else location)

        return self._once_durable(on_main)

    def has(self, name: str) -> bool:
        """Whether the run has a checkpoint of this name, once the save in flight is durable."""
        return self._once_durable(lambda: self._storage.history.named(self._home / name) is not None)

    def earlier(self) -> list[RollbackTarget]:
        """The run's checkpoints with trainer state, here and then in the mirror, once the save in flight is durable."""
        return self._once_durable(
            lambda: [
                RollbackTarget(str(each.prefix), each.summary.iter, each.policy.series) for each in self._storage.own()
            ]
        )

    def is_left_over(self, checkpoint: CheckpointRef | None) -> bool:
        """Whether a checkpoint lies in the run's folders or its mirror, but is not on the way that led here."""
        return self._world.on_main(lambda: checkpoint is not None and self._storage.is_left_over(checkpoint))

    def go_back(self, checkpoint: CheckpointRef | None) -> RollbackResult:
        """See `RunStorage.go_back`. Rank 0 alone gets the rows."""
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
        """Start saving those of `requests` that would be kept, and those of `unless_saved` that are not there yet.

        What `is_abandoned` is on its way to `superseded/`, so it prunes nothing and is not uploaded.
        """
        parameters = self._subject.weights.parameters()
        parts = self._world.size // self._replicas if any(map(is_sharded, parameters.values())) else 0

        def plan() -> list[PlannedCheckpoint]:
            history = self._storage.history
            if unless_saved or any(target.manifest.policy.score is not None for target in self._saver.in_flight):
                self.wait()  # The history must know of it to decide.
            asked = [*requests, *(request for request in unless_saved if not history.covers(request, point))]
            wanted = merge(request for request in asked if history.earns_place(request))
            if not wanted:
                return []
            self.wait()
            with disk.writing(self.work_dir, CheckpointError, verb="write to"):
                self._storage.take_over()
                return history.plan(wanted, point, parts)

        with self._saving():
            self.wait_for_copy()
            if targets := self._world.on_main(plan):
                # A job that was cancelled may outlive `close`, so it gets the storage itself.
                record = self._opened.record if self._opened and not is_abandoned else lambda _: None
                self._saver.start(targets, parameters.keys(), writer_for(self.processor), record, self._site)
        return [target.prefix for target in targets]

    def bear_divergence(self) -> None:
        """Until `close`, a state with NaN is left unsaved with a warning, and does not end the run."""
        self._saver.on_divergence = self._logger.warning

    def wait_for_copy(self) -> float:
        """Call before the weights or the optimizers change. Returns the seconds that it took."""
        return self._saver.wait_for_copy()

    def wait(self) -> None:
        """Block until the save in flight is durable. One that failed raises here."""
        self._saver.join()

    def poll(self) -> list[str]:
        """On rank 0, the checkpoints that have become durable since the last call. A save that failed raises here."""
        if self._opened is not None and self._opened.lost is not None:
            raise self._opened.lost
        return [self._file_of(prefix) for prefix in self._saver.poll()]

    @property
    def has_finished_save(self) -> bool:
        """Whether `poll` has something to return or to raise."""
        return self._saver.has_finished_save or (self._mirror is not None and self._is_lost())

    def _is_lost(self) -> bool:
        return self._opened is not None and self._opened.lost is not None

    @property
    def is_saving(self) -> bool:
        return bool(self._saver.in_flight)

    @property
    def is_busy(self) -> bool:
        """Whether to end the process now would cost a checkpoint. Any thread may ask."""
        return self._calls > 0 or self._saver.is_writing

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1

    @property
    def cost(self) -> float:
        """Seconds that the last save took from training."""
        return self._saver.cost

    # Ending

    def finish(self, *, finished: bool, has_trained: bool = False) -> None:
        """Wait until everything is durable. A `finished` run also prunes what it kept for a resume."""
        self._once_durable(lambda: self._storage.finish(finished=finished, has_trained=has_trained))
        if self._site.nodes.has_separate_disks:
            in_use = self._world.on_main(lambda: self._storage.saves_in_use())
            self._world.on_each(partial(self._site.keep, in_use))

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
        assert self._session is not None
        with self._saving():
            try:
                if self._world.is_main:
                    self._storage.upload_rest()
            except BaseException as error:
                self._session.finish(str(error) or type(error).__name__)
                raise
            self._session.finish()

    def best_of(self, series: str) -> str | None:
        return self._world.on_main(
            lambda: str(best.prefix) if (best := self._storage.history.best_of(series)) else None
        )

    def outcome(self) -> Outcome:
        def on_main() -> Outcome:
            best, last = self._storage.history.best, self._storage.history.newest
            best_file, last_file = (self._file_of(entry.prefix.local) if entry else None for entry in (best, last))
            return Outcome(best.policy.score if best else None, best_file, last_file)

        return self._world.on_main(on_main)


def _current_folder() -> str | None:
    with contextlib.suppress(OSError):
        return os.getcwd()
    return None
