"""Makes a URL hold what the run keeps. A thread compares the two, mends one difference, and looks again."""

from __future__ import annotations

import dataclasses
import logging
import math
import shutil
import threading
import time
import uuid
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from ...config.schema import MirrorSettings
from ...errors import CheckpointError, DamagedCheckpointError
from ...process.threads import give_way
from ...storage import disk
from ...storage.location import Location, SilenceError
from ..format.manifest import SUFFIX
from . import catalog, commit
from .catalog import CheckpointRef, Position, Version
from .folders import OUTBOX, TakenOverError
from .mirror_plan import Delete, Done, MirrorGoal, Rename, Supersede, Upload, next_step
from .mirror_store import MirrorStore
from .uploaders import Uploaders

_LONGEST_PAUSE = 30.0


class Mirror:
    """The run's copy at a URL. From `follow` on, its thread owns what is there, and others only change the goal.

    A checkpoint waits for its upload in the folder, where retention may drop it. Two at most are held beyond that, by
    hard links: the one that is on its way, and with an `interval` the last one that was due.
    """

    def __init__(self, settings: MirrorSettings, uploaders: Uploaders, work_dir: Path, logger: logging.Logger) -> None:
        self.settings, self.root = settings, uploaders.root
        self._uploaders, self._work_dir, self._logger = uploaders, work_dir, logger
        self._store = MirrorStore(self.root, work_dir, logger)
        self._changed = threading.Condition()
        self._goal: MirrorGoal | None = None
        self._reached: MirrorGoal | None = None
        self._sending: CheckpointRef | None = None
        self._last_due: CheckpointRef | None = None
        self._unuploadable: dict[Version, str | None] = {}  # Why each can't be uploaded; None for one that was pruned.
        self._names: dict[Version, str] = {}
        self._failure: tuple[str, float] | None = None  # The last, and since when the store has been failing.
        self.lost: TakenOverError | None = None
        self._is_tidy = self._may_have_archives = self._is_closed = self._has_finished = False
        uploaders.is_busy = lambda: self._has_work() and self._failure is None
        self._store.probe()
        self.listing = self._store.scan()  # What it held when it was opened.

    # Before the thread starts

    def holds(self, folder: Location) -> bool:
        """Whether `folder` is the mirror, which a plain path may name too."""
        return folder == self.root or (self.root.scheme == "file" and folder.absolute() == Location(self.root.path))

    def forget(self, entry: CheckpointRef) -> None:
        """A damaged checkpoint is superseded, whichever run it belongs to."""
        self._store.damaged.add(entry.version)

    def fetch_records(self, entry: CheckpointRef) -> None:
        self._store.fetch_records(entry)

    def was_left_unfinished(self) -> bool:
        return self._store.is_claimed()

    def claim(self) -> None:
        """Once it is certain that the run starts."""
        if self._goal is None:
            self._store.claim()

    # The goal

    @property
    def is_following(self) -> bool:
        return self._goal is not None

    def follow(self, position: Position, entries: Iterable[CheckpointRef]) -> None:
        """From now on mirror the run that stands at `position`. Whatever has not led there is abandoned."""
        with self._changed:
            if self._goal is None:
                threading.Thread(target=self._serve, name="engine-mirror", daemon=True).start()
            if self._last_due is not None and not self._last_due.position.leads_to(position):
                self._hold_last_due(None)
            entries = (*filter(None, [self._last_due]), *entries)
            self._aim(MirrorGoal(position, position.serial, frozenset(), entries, self.settings.interval))

    def update(self, position: Position, entries: Iterable[CheckpointRef], saved: list[CheckpointRef]) -> None:
        """After a save."""
        assert self._goal is not None
        due = catalog.latest(each for each in saved if self.settings.interval > 1 and self._goal.is_due(each))
        held = None if due is None else self._linked(due)
        with self._changed:
            if held is not None:
                self._hold_last_due(held)
            saves = self._goal.saves | {each.summary.time for each in saved}
            entries = (*filter(None, [self._last_due]), *entries)
            self._aim(dataclasses.replace(self._goal, position=position, saves=saves, entries=entries))

    def _insist(self, entries: Iterable[CheckpointRef | None], **flags: bool) -> None:
        assert self._goal is not None
        forced = self._goal.forced | {entry.version for entry in entries if entry is not None}
        self._aim(dataclasses.replace(self._goal, forced=forced, **flags))  # type: ignore[arg-type]

    def _aim(self, goal: MirrorGoal) -> None:
        with self._changed:
            self._goal = goal
            self._unuploadable = {version: cause for version, cause in self._unuploadable.items() if cause is not None}
            self._changed.notify_all()

    def _hold_last_due(self, held: CheckpointRef | None) -> None:
        if self._last_due is not None:
            shutil.rmtree(self._last_due.folder.path, ignore_errors=True)
        self._last_due = held

    def saves_in_use(self) -> set[str]:
        """The times of those that an upload may still need."""
        return {entry.summary.time for entry in (self._sending, self._last_due) if entry is not None}

    def name_of(self, entry: CheckpointRef) -> str:
        """What a checkpoint of the folder is called there, as far as is known."""
        listed = (each.name for each in self.listing.stored if each.version == entry.version)
        return self._names.get(entry.version) or next(listed, entry.name)

    # Waiting

    def catch_up(self, seconds: float) -> None:
        """Supersede what is abandoned, and upload the latest if nothing else is left to resume from.

        It waits for that, but neither for a store that fails nor longer than `seconds` or the timeout.
        """
        self._insist([], is_urgent=True)
        if not self._drain(0, time.monotonic() + min(seconds, self.settings.timeout)):
            self._logger.warning(
                f"{self.root} may still have the abandoned checkpoints, which a resume would go on from until the "
                f"run has saved again. {self._failure[0] if self._failure else 'It is slow to answer.'}"
            )

    def finish(self, entries: list[CheckpointRef], last: list[CheckpointRef | None]) -> None:
        """Upload the logs, and wait for everything that is still on its way. `last` go up whatever the interval."""
        assert self._goal is not None
        self._has_finished, kept = True, (*filter(None, [self._last_due]), *entries)
        self._goal = dataclasses.replace(self._goal, entries=kept)
        self._insist(last, is_final=True)
        if not self._drain(self.settings.timeout):
            assert self._failure is not None
            place = "the folders of all machines together" if self._uploaders.has_separate_disks else self._work_dir
            raise CheckpointError(
                f"The last upload to {self.root} failed for {self.settings.timeout:g} s. {self._failure[0]} "
                f"The checkpoints in {place} are whole, and a resume uploads them."
            )
        if cause := next(
            (self._unuploadable.get(each.version) for each in last if each and each.version in self._unuploadable), None
        ):
            raise CheckpointError(f"The last upload to {self.root} failed. {cause}")

    def close(self, *, wait: bool = True) -> None:
        """After an error too, upload what is left and the log with the cause, unless the store is failing."""
        try:
            if wait and self._goal is not None and not self._has_finished and self.lost is None:
                self._insist([], is_urgent=False)
                if not self._drain(0) and self._failure is not None:
                    self._logger.error(f"The last upload to {self.root} failed. {self._failure[0]}")
        except TakenOverError as error:
            self._logger.error(str(error))
        finally:
            with self._changed:
                self._is_closed = True
                self._changed.notify_all()
        if wait and self._failure is None and not self._has_work():
            self._store.release()

    def _drain(self, patience: float, deadline: float = math.inf) -> bool:
        """False if the store has failed for `patience` seconds from now on, or is not done by `deadline`."""
        started = time.monotonic()
        with self._changed:
            while self._has_work():
                gives_up = math.inf if self._failure is None else max(started, self._failure[1]) + patience
                if time.monotonic() >= min(deadline, gives_up):
                    return False
                self._changed.wait(0.05)
        if self.lost is not None:
            raise self.lost
        return True

    def _has_work(self) -> bool:
        return self._goal is not self._reached and self.lost is None

    # The thread

    def _serve(self) -> None:
        give_way()
        pause = 0.0
        while self.lost is None:
            with self._changed:
                self._changed.wait_for(lambda: self._is_closed, pause)
                self._changed.wait_for(lambda: self._is_closed or self._has_work())
                if self._is_closed or (goal := self._goal) is None:
                    return
            try:
                is_reached = self._step(goal)
            except TakenOverError as error:
                self.lost = error
            except Exception as error:
                pause = min(max(2 * pause, 0.5), _LONGEST_PAUSE, self.settings.timeout / 4)
                self._note_failure(error, pause)
            else:
                with self._changed:
                    pause, self._failure, self._reached = 0.0, None, goal if is_reached else self._reached
                    self._changed.notify_all()

    def _note_failure(self, error: Exception, pause: float) -> None:
        since = time.monotonic() - (error.args[1] if isinstance(error, SilenceError) else 0)
        self._is_tidy, self._failure = (
            False,
            (str(error).rstrip(".") + ".", self._failure[1] if self._failure else since),
        )
        if not self._is_closed:
            self._logger.warning(
                f"The upload to the mirror failed, and is tried again in {pause:g} s. {self._failure[0]}"
            )

    def _step(self, goal: MirrorGoal) -> bool:
        """Returns whether there was no difference left. After a failure it is simply called again."""
        store = self._store
        store.check_claim()
        if not self._is_tidy:
            store.tidy()
            self._is_tidy = self._may_have_archives = True
        held = store.survey()
        self._names = {entry.version: entry.name for entry in held.whole}
        match step := next_step(goal, held, self._unuploadable.keys()):
            case Upload(entry, name, abandoned):
                if abandoned:
                    self._may_have_archives = bool(store.set_records_aside(abandoned))
                store.send_records()  # Before the manifest, so that the logs reach at least as far as any checkpoint.
                self._upload(entry, name)
            case Supersede(prefixes):
                self._may_have_archives = True
                store.supersede(prefixes)
            case Rename(entry, name):
                store.rename(entry, name)
                self._logger.info(f"Renamed {entry} to {name}.")
            case Delete(entries):
                for entry in entries:
                    store.delete(entry.prefix)
                    self._logger.info(f"Deleted {entry}.")
            case Done(is_own=True):
                if self._may_have_archives:
                    store.end_superseding()
                    self._may_have_archives = False
                store.send_records()
        return isinstance(step, Done)

    def _upload(self, entry: CheckpointRef, name: str) -> None:
        self._sending, held = entry, None
        try:
            manifest = (held := self._linked(entry)).manifest()
            send = partial(self._uploaders.send, held.prefix.local, manifest, name)
            # The user's own copy is known by its other name.
            self._store.commit(name, manifest if entry.users_policy else manifest.renamed(name), send)
            self._logger.info(f"Uploaded {self.root / name}.")
        except CheckpointError as error:
            is_pruned = held is None and catalog.was_pruned(entry)
            if not (is_pruned or isinstance(error, DamagedCheckpointError)):
                raise
            self._is_tidy, self._unuploadable[entry.version] = False, None if catalog.was_pruned(entry) else str(error)
            if self._unuploadable.get(entry.version):
                self._logger.warning(f"{entry} is left out of the mirror. {error}")
        finally:
            self._sending = None
            if held is not None:
                shutil.rmtree(held.folder.path, ignore_errors=True)

    def _linked(self, entry: CheckpointRef) -> CheckpointRef:
        """Hard links in an outbox, which pruning does not touch. The manifest is last, as it is deleted first."""
        home = entry.folder.parent.parent if entry.folder.parent.name == OUTBOX else entry.folder
        held = dataclasses.replace(entry, folder=Location(str(home.local / OUTBOX / uuid.uuid4().hex)))
        try:
            with disk.writing(entry, CheckpointError, verb="upload"):
                commit.link_files(entry.prefix.local, held.prefix.local, entry.manifest())
                disk.link_or_copy((entry.prefix + SUFFIX).local, (held.prefix + SUFFIX).local)
        except BaseException:
            shutil.rmtree(held.folder.path, ignore_errors=True)
            raise
        return held
