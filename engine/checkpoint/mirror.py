"""Keeps a copy of the run at a URL, from a thread of its own. Manifests go up last and are deleted first."""

from __future__ import annotations

import contextlib
import logging
import shutil
import threading
import time
import uuid
from pathlib import Path

from ..config.schema import MirrorSettings
from ..errors import CheckpointError, DamagedCheckpointError
from . import catalog, disk, naming, retention
from .catalog import Stored
from .commit import STAGING
from .folder import OUTBOX, RECORDS, SUPERSEDED, own_records
from .location import Location
from .manifest import SUFFIX, parse_manifest
from .processor import MODEL_SUFFIX

_LONGEST_PAUSE = 30.0


class Mirror:
    def __init__(self, settings: MirrorSettings, work_dir: Path, logger: logging.Logger) -> None:
        self.settings = settings
        self.root = Location.parse(settings.url, settings.storage_options)
        if not self.root.scheme:
            import fsspec

            self.root = Location(self.root.absolute().path, "file", fsspec.filesystem("file", auto_mkdir=True))
        self._work_dir = work_dir
        self._logger = logger
        self._changed = threading.Condition()
        self._queue: list[Stored] = []  # Hard links in an outbox, which local pruning does not touch.
        self._submitted: set[tuple[str, int, str]] = set()
        self._own: list[Stored] = []
        self._abandoned: list[Stored] = []
        self._moves_records = self._records_due = self._is_closed = False
        self._failure: str | None = None
        self._thread: threading.Thread | None = None

    def open(self) -> None:
        """Prove that the mirror can be written, and list what it holds."""
        probe = self.root / STAGING / "probe"
        try:
            self._put(probe, b"probe")
            self._remove(probe)
            for name in (self.root / STAGING).names():
                self._clear(name.removesuffix(SUFFIX))
            self.listing = catalog.scan([self.root])
        except (CheckpointError, FileNotFoundError) as error:
            raise CheckpointError(f"train.checkpoint.mirror: can't write to {self.root}. {error}") from None

    def follow(self, run_id: str, serial: int) -> None:
        """From now on mirror this run, which has got to `serial`. Whatever else is there is superseded."""
        with self._changed:
            known = [
                entry for entry in self.listing.stored if entry.summary.run_id == run_id and entry.serial <= serial
            ]
            self._own, self._submitted = known, {entry.identity for entry in known}
            self._abandoned = [entry for entry in self.listing.stored if entry not in known]
            self._moves_records = bool(self._abandoned)

    def forget(self, entry: Stored) -> None:
        """A damaged checkpoint is superseded, whichever run it belongs to."""
        entry.summary = entry.summary.model_copy(update={"run_id": "damaged"})

    def fetch_records(self) -> None:
        for name in set(own_records(self._work_dir)) & set(self.root.names()):
            if (self.root / name).is_file():
                disk.replace_file(self._work_dir / name, (self.root / name).read())

    def submit(self, entry: Stored) -> None:
        if entry.identity in self._submitted:
            return
        self._submitted.add(entry.identity)
        outbox = entry.folder.local / OUTBOX / uuid.uuid4().hex
        for suffix in [*entry.manifest().suffixes(), SUFFIX]:
            disk.link_or_copy((entry.prefix + suffix).local, outbox / (entry.name + suffix))
        with self._changed:
            self._queue.append(Stored(Location(str(outbox)), entry.name, entry.summary))
            self._wake()

    def finish(self) -> None:
        """Upload the logs, and wait for everything that is still on its way."""
        with self._changed:
            self._records_due = True
            self._wake()
            failing_since = None
            while self._queue or self._records_due:
                failing_since = (failing_since or time.monotonic()) if self._failure else None
                if failing_since and time.monotonic() - failing_since > self.settings.timeout:
                    raise CheckpointError(
                        f"The last upload to {self.root} failed for {self.settings.timeout:g} s. {self._failure} "
                        f"The checkpoints in {self._work_dir} are whole, and a resume uploads them."
                    )
                self._changed.wait(0.1)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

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
                self._changed.wait_for(lambda: self._is_closed or self._queue or self._records_due)
                if self._is_closed:
                    return
                # After an outage, or on a slow link, don't upload what would be deleted at once.
                for entry in retention.prunable([*self._own, *self._queue]):
                    if entry in self._queue:
                        self._dequeue(entry)
                waiting = self._queue[0] if self._queue else None
            try:
                self._work(waiting)
            except Exception as error:
                pause = min(max(2 * pause, 0.5), _LONGEST_PAUSE, self.settings.timeout / 4)
                self._failure = str(error)
                if not self._is_closed:
                    self._logger.warning(f"The upload to the mirror failed, and is tried again in {pause:g} s. {error}")
            else:
                pause, self._failure = 0.0, None

    def _work(self, entry: Stored | None) -> None:
        if entry is not None:
            self._supersede()
        if not self._abandoned:
            # Before the manifest, so that the logs reach at least as far as any checkpoint.
            for name in own_records(self._work_dir):
                if (self._work_dir / name).is_file():
                    self._put(self.root / name, (self._work_dir / name).read_bytes())
        if entry is not None and entry not in self._own:
            self._upload(entry)
        for old in retention.surplus(self._own) if entry is None else retention.prunable(self._own):
            self._delete(old)
        with self._changed:
            if entry is None:
                self._records_due = False
            else:
                self._dequeue(entry)
            self._changed.notify_all()

    def _dequeue(self, entry: Stored) -> None:
        self._queue.remove(entry)
        shutil.rmtree(entry.folder.path, ignore_errors=True)

    def _upload(self, entry: Stored) -> None:
        if any(other.identity == entry.identity for other in self._own):
            return
        raw = (entry.prefix + SUFFIX).read()

        def is_taken(name: str) -> bool:
            if any(other.name == name for other in self._own):
                return True
            is_our_attempt = (self.root / STAGING / (name + SUFFIX)).is_file
            return any((self.root / (name + end)).is_file() for end in (SUFFIX, MODEL_SUFFIX)) and not is_our_attempt()

        prefix = self.root / naming.free_name(entry.name, is_taken)
        marker = self.root / STAGING / (prefix.name + SUFFIX)
        self._put(marker, raw)
        for suffix in entry.manifest().suffixes():
            with (prefix + suffix).reaching():
                self.root.fs.put_file((entry.prefix + suffix).path, (prefix + suffix).path)
        self._put(prefix + SUFFIX, raw)
        self._own.append(Stored(self.root, prefix.name, entry.summary))
        self._remove(marker)
        self._logger.info(f"Uploaded {prefix}.")

    def _delete(self, entry: Stored) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._put(self.root / STAGING / (entry.name + SUFFIX), (entry.prefix + SUFFIX).read())
        self._remove(entry.prefix + SUFFIX)
        self._clear(entry.name)
        self._own.remove(entry)
        self._logger.info(f"Deleted {entry}.")

    def _clear(self, name: str) -> None:
        """Remove the files that a marker lists, unless their manifest has committed."""
        marker = self.root / STAGING / (name + SUFFIX)
        if not (self.root / marker.name).is_file():
            with contextlib.suppress(FileNotFoundError, DamagedCheckpointError):
                for suffix in parse_manifest(marker.read(), marker).suffixes():
                    self._remove(self.root / (name + suffix))
        self._remove(marker)

    def _supersede(self) -> None:
        if not self._abandoned:
            return
        numbers = [int(name) for name in (self.root / SUPERSEDED).names() if name.isdecimal()]
        target = self.root / SUPERSEDED / str(1 + max(numbers, default=0))
        while self._abandoned:
            entry = self._abandoned[-1]
            suffixes = [SUFFIX]
            with contextlib.suppress(DamagedCheckpointError):
                suffixes = [*entry.manifest().suffixes(), SUFFIX]
            for name in [entry.name + suffix for suffix in suffixes] + (list(RECORDS) if self._moves_records else []):
                if (self.root / name).is_file():
                    with target.reaching():
                        self.root.fs.cp_file((self.root / name).path, (target / name).path)
            self._moves_records = False
            for suffix in reversed(suffixes):
                self._remove(entry.prefix + suffix)
            self._abandoned.pop()
        self._logger.info(f"Moved the mirror's abandoned checkpoints and logs to {target}.")

    def _put(self, file: Location, data: bytes) -> None:
        with file.reaching():
            file.fs.pipe_file(file.path, data)

    def _remove(self, file: Location) -> None:
        with contextlib.suppress(FileNotFoundError), file.reaching():
            file.fs.rm_file(file.path)
