"""Keeps a copy of the run at a URL, from a thread of its own. Manifests go up last and are deleted first."""

from __future__ import annotations

import contextlib
import logging
import math
import shutil
import threading
import time
import uuid
from collections.abc import Iterable
from pathlib import Path

from ...config.schema import MirrorSettings
from ...errors import CheckpointError, DamagedCheckpointError, EngineError
from ...storage import disk
from ...storage.location import Location
from ..format.manifest import MODEL_SUFFIX, STATE_SUFFIX, SUFFIX, parse_manifest
from . import catalog, naming, retention
from .catalog import CheckpointIdentity, CheckpointRef
from .commit import STAGING
from .folders import OUTBOX, RECORDS, SUPERSEDED, own_records

_LONGEST_PAUSE = 30.0

# A checkpoint and the time of its save. A run that goes back counts the same serials again.
Version = tuple[CheckpointIdentity, str]


class Mirror:
    """The run's copy at a URL. Its thread owns what is there: others only change the queue or leave it notes."""

    listing: catalog.Listing  # What it held when it was opened.

    def __init__(self, settings: MirrorSettings, work_dir: Path, logger: logging.Logger) -> None:
        self.settings = settings
        try:
            self.root = Location.parse(settings.url, settings.storage_options)
        except EngineError as error:
            raise EngineError(f"train.checkpoint.mirror: {error}") from None
        if not self.root.scheme:
            import fsspec

            if self.root.absolute() == Location(str(work_dir)).absolute():
                raise EngineError(f"train.checkpoint.mirror: {self.root} is the work_dir itself. Choose another place.")
            self.root = Location(self.root.absolute().path, "file", fsspec.filesystem("file"))
        self._work_dir = work_dir
        self._logger = logger
        self._changed = threading.Condition()
        self._queue: list[CheckpointRef] = []  # Hard links in an outbox, which local pruning does not touch.
        self._submitted: set[Version] = set()
        self._own: list[CheckpointRef] = []
        self._abandoned: list[Location] = []  # Prefixes.
        self._archive: Location | None = None  # Where those are going.
        self._cut: int | None = None  # A note: the run has gone back to this serial.
        self._dropped: list[CheckpointRef] = []  # Taken from the queue, though perhaps on their way up.
        self._is_urgent = False  # A note: supersede now, and not with the next upload.
        self._unfinished: set[str] = set()  # Names that have a marker.
        self._sent: dict[str, tuple[int, int]] = {}  # The size and time of each record at its last upload.
        self._records_due = self._is_following = self._is_finishing = self._is_closed = False
        self._failure: str | None = None
        self._thread: threading.Thread | None = None

    def open(self) -> None:
        """Prove that the mirror can be written, and list what it holds."""
        probe = self.root / STAGING / "probe"
        try:
            probe.check_bucket()
            probe.write(b"probe")
            probe.remove()
            for name in (self.root / STAGING).names():
                self._clear(name.removesuffix(SUFFIX))
            self.listing = catalog.scan([self.root])
        except (CheckpointError, FileNotFoundError) as error:
            cause = str(error).removeprefix(f"Can't reach {probe}: ")
            raise CheckpointError(f"train.checkpoint.mirror: can't write to {self.root}: {cause}") from None

    def holds(self, folder: Location) -> bool:
        """Whether `folder` is the mirror, which a plain path may name too."""
        return folder == self.root or (self.root.scheme == "file" and folder.absolute() == Location(self.root.path))

    def follow(self, run_id: str, serial: int) -> None:
        """From now on mirror this run, which has got to `serial`. Whatever else is there is superseded."""
        with self._changed:
            if self._is_following:
                self._cut = serial if self._cut is None else min(self._cut, serial)
                self._dropped += [entry for entry in self._queue if entry.serial > serial]
                self._queue = [entry for entry in self._queue if entry.serial <= serial]
                self._submitted = {version for version in self._submitted if version[0].serial <= serial}
                return
            own = {entry for entry in self.listing.stored if entry.summary.run_id == run_id and entry.serial <= serial}
            self._own = [entry for entry in self.listing.stored if entry in own]
            self._submitted = {_version(entry) for entry in own}
            self._abandoned = [entry.prefix for entry in self.listing.stored if entry not in own]
            self._abandoned += self.listing.broken
            self._is_following = True

    def has_abandoned(self, entry: CheckpointRef) -> bool:
        with self._changed:
            is_cut = self._cut is not None and entry.serial > self._cut
            return is_cut or any(prefix.name == entry.name for prefix in self._abandoned)

    def catch_up(self, latest: CheckpointRef | None, seconds: float) -> None:
        """Supersede what is abandoned, and upload `latest` if nothing else is left to resume from.

        It waits for that, but neither for a store that fails nor longer than `seconds` or the timeout.
        """
        deadline = time.monotonic() + min(seconds, self.settings.timeout)
        with self._changed:
            self._is_urgent = True
        is_done = self._drain(0, deadline)
        if latest is not None and not (is_done and any(entry.resumable for entry in self._own)):
            self.submit(latest)
        if not (is_done and self._drain(0, deadline)):
            self._logger.warning(
                f"{self.root} may still have the abandoned checkpoints, which a resume would go on from until the "
                f"run has saved again. {self._failure or 'It is slow to answer.'}"
            )

    def forget(self, entry: CheckpointRef) -> None:
        """A damaged checkpoint is superseded, whichever run it belongs to."""
        entry.summary = entry.summary.model_copy(update={"run_id": "damaged"})

    def fetch_records(self) -> None:
        for name in set(own_records(self._work_dir)) & set(self.root.names()):
            if (self.root / name).is_file():
                disk.replace_file(self._work_dir / name, (self.root / name).read())

    def submit(self, entry: CheckpointRef) -> None:
        if _version(entry) in self._submitted:
            return
        outbox = entry.folder.local / OUTBOX / uuid.uuid4().hex
        with disk.writing(entry, CheckpointError, verb="upload"):
            for suffix in [*entry.manifest().suffixes(), SUFFIX]:
                disk.link_or_copy((entry.prefix + suffix).local, outbox / (entry.name + suffix))
        with self._changed:
            self._submitted.add(_version(entry))
            self._queue.append(CheckpointRef(Location(str(outbox)), entry.name, entry.summary))
            self._wake()

    def finish(self) -> None:
        """Upload the logs, and wait for everything that is still on its way."""
        self._is_finishing = True
        if not self._drain(self.settings.timeout):
            raise CheckpointError(
                f"The last upload to {self.root} failed for {self.settings.timeout:g} s. {self._failure} "
                f"The checkpoints in {self._work_dir} are whole, and a resume uploads them."
            )

    def close(self, *, wait: bool = True) -> None:
        """After an error too, upload what is left and the log with the cause, unless the store is failing."""
        try:
            if wait and self._is_following and not self._is_finishing and not self._drain(0):
                self._logger.error(f"The last upload to {self.root} failed. {self._failure}")
        finally:
            with self._changed:
                self._is_closed = True
                self._changed.notify_all()

    def _drain(self, patience: float, deadline: float = math.inf) -> bool:
        """False if uploads have failed for `patience` seconds, or are not done by `deadline`."""
        with self._changed:
            self._records_due = True
            self._wake()
            failing_since = None
            while self._has_work():
                failing_since = (failing_since or time.monotonic()) if self._failure else None
                if time.monotonic() >= min(deadline, failing_since + patience if failing_since else math.inf):
                    return False
                self._changed.wait(0.1)
        return True

    def _has_work(self) -> bool:
        return bool(self._queue) or self._records_due or self._is_urgent

    def _wake(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="engine-mirror", daemon=True)
            self._thread.start()
        self._changed.notify_all()

    def _serve(self) -> None:
        pause = 0.0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_closed, pause)
                self._changed.wait_for(lambda: self._is_closed or self._has_work())
                if self._is_closed:
                    return
                self._apply_cut()
                # After an outage, or on a slow link, don't upload what would be deleted at once.
                for entry in retention.prunable([*self._own, *self._queue]):
                    if entry in self._queue:
                        self._dequeue(entry)
                waiting = self._queue[0] if self._queue else None
            try:
                self._work(waiting)
            except Exception as error:
                pause = min(max(2 * pause, 0.5), _LONGEST_PAUSE, self.settings.timeout / 4)
                self._failure = str(error).rstrip(".") + "."
                if not self._is_closed:
                    self._logger.warning(
                        f"The upload to the mirror failed, and is tried again in {pause:g} s. {self._failure}"
                    )
            else:
                pause, self._failure = 0.0, None

    def _apply_cut(self) -> None:
        """Between two uploads, so that the one that was under way at a rollback is abandoned too."""
        if (cut := self._cut) is not None:
            self._abandoned += [entry.prefix for entry in self._own if entry.serial > cut]
            self._own, self._cut = [entry for entry in self._own if entry.serial <= cut], None
        while self._dropped:
            shutil.rmtree(self._dropped.pop().folder.path, ignore_errors=True)

    def _work(self, entry: CheckpointRef | None) -> None:
        """Upload one checkpoint, or with None the records alone. After a failure it is simply called again."""
        for name in list(self._unfinished):
            self._clear(name)
        if entry is not None:
            # A run that went back to an earlier checkpoint counts the same serials again.
            for old in [
                old for old in self._own if old.identity == entry.identity and _version(old) != _version(entry)
            ]:
                self._own.remove(old)
                self._abandoned.append(old.prefix)
        if entry is not None or self._is_urgent:
            self._supersede()
        if not self._abandoned:
            self._send_records()  # Before the manifest, so that the logs reach at least as far as any checkpoint.
        if entry is not None and all(_version(other) != _version(entry) for other in self._own):
            self._upload(entry)
        is_over = entry is None and self._is_finishing
        for old in retention.surplus(self._own) if is_over else retention.prunable(self._own):
            self._delete(old)
        with self._changed:
            self._is_urgent &= self._cut is not None or bool(self._abandoned)
            if entry is None:
                self._records_due = False
            elif entry in self._queue:
                self._dequeue(entry)
            self._changed.notify_all()

    def _dequeue(self, entry: CheckpointRef) -> None:
        self._queue.remove(entry)
        shutil.rmtree(entry.folder.path, ignore_errors=True)

    def _send_records(self) -> None:
        for name in own_records(self._work_dir):
            if (file := self._work_dir / name).is_file():
                status = file.stat()
                if self._sent.get(name) != (stamp := (status.st_size, status.st_mtime_ns)):
                    (self.root / name).write(file.read_bytes())  # Not by its path, since a log grows meanwhile.
                    self._sent[name] = stamp

    def _upload(self, entry: CheckpointRef) -> None:
        taken = {other.name for other in self._own}

        def is_taken(name: str) -> bool:
            if name in taken or not (self.root / (name + SUFFIX)).is_file():
                return name in taken or (self.root / (name + MODEL_SUFFIX)).is_file()
            return (self.root / (name + SUFFIX)).read() != raw  # Else it is ours, and only the answer was lost.

        raw = (entry.prefix + SUFFIX).read()
        prefix = self.root / naming.free_name(entry.name, is_taken)
        self._mark(prefix.name, raw)
        for suffix in entry.manifest().suffixes():
            (prefix + suffix).write((entry.prefix + suffix).local)
        (prefix + SUFFIX).write(raw)
        self._own.append(CheckpointRef(self.root, prefix.name, entry.summary))
        self._logger.info(f"Uploaded {prefix}.")
        self._clear(prefix.name, has_committed=True)

    def _delete(self, entry: CheckpointRef) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._mark(entry.name, (entry.prefix + SUFFIX).read())
        (entry.prefix + SUFFIX).remove()
        self._own.remove(entry)
        self._logger.info(f"Deleted {entry}.")
        self._clear(entry.name)

    def _mark(self, name: str, manifest: bytes) -> None:
        """As in a local folder, a manifest in the staging folder says which stray files are ours to remove."""
        self._unfinished.add(name)
        (self.root / STAGING / (name + SUFFIX)).write(manifest)

    def _clear(self, name: str, *, has_committed: bool = False) -> None:
        """Remove a marker, and the files that it lists unless their manifest has committed."""
        marker = self.root / STAGING / (name + SUFFIX)
        if not has_committed and not (self.root / marker.name).is_file():
            with contextlib.suppress(FileNotFoundError, DamagedCheckpointError):
                for suffix in parse_manifest(marker.read(), marker).suffixes():
                    (self.root / (name + suffix)).remove()
        marker.remove()
        self._unfinished.discard(name)

    def _supersede(self) -> None:
        if not self._abandoned:
            return
        if self._archive is None:
            numbers = [int(name) for name in (self.root / SUPERSEDED).names() if name.isdecimal()]
            archive = self.root / SUPERSEDED / str(1 + max(numbers, default=0))
            self._copy(RECORDS, archive)
            self._archive, self._sent = archive, {}
        for name in set(RECORDS) & set(self._archive.names()):
            if not (self._work_dir / name).is_file():  # The others are replaced, so there is no time without logs.
                (self.root / name).remove()
        while self._abandoned:
            prefix = self._abandoned[-1]
            try:
                suffixes = [*parse_manifest((prefix + SUFFIX).read(), prefix + SUFFIX).suffixes(), SUFFIX]
            except (FileNotFoundError, DamagedCheckpointError):
                suffixes = [MODEL_SUFFIX, STATE_SUFFIX, SUFFIX]
            self._copy([prefix.name + suffix for suffix in suffixes], self._archive)
            for suffix in reversed(suffixes):
                (prefix + suffix).remove()
            self._abandoned.pop()
        self._logger.info(f"Moved the mirror's abandoned checkpoints and logs to {self._archive}.")
        self._archive = None

    def _copy(self, names: Iterable[str], archive: Location) -> None:
        for name in names:
            if (self.root / name).is_file():
                (self.root / name).copy_to(archive / name)


def _version(entry: CheckpointRef) -> Version:
    return entry.identity, entry.summary.time
