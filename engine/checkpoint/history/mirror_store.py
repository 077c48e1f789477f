"""The operations on a mirror: listing, claiming, committing, deleting and superseding.

An object store has no rename and no lock, so the protocol of `commit.py` takes another form here. Files go straight to
their places, and a manifest goes up last and is deleted first. Meanwhile a copy of it in `.staging/` marks the files as
ours. Each operation may thus be cut short anywhere, and tried again.

In place of a lock, `.staging/owner` names the run that started last.
"""

from __future__ import annotations

import contextlib
import json
import logging
import socket
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path

from ...errors import CheckpointError, DamagedCheckpointError
from ...storage import disk
from ...storage.location import FileStatus, Location
from ..format.manifest import MODEL_SUFFIX, STATE_SUFFIX, SUFFIX, Manifest
from . import catalog
from .catalog import CheckpointRef, Listing, Version
from .commit import STAGING
from .folders import RECORDS, SUPERSEDED, TakenOverError, own_records
from .mirror_plan import MirrorContents

_OWNER = "owner"
_ARCHIVES = "superseding.json"  # For each abandoned checkpoint, the folder in `superseded/` that has its run's logs.


class MirrorStore:
    """The files at a mirror's URL, with this run's claim on them and a cache of their manifests.

    One thread uses it at a time.
    """

    def __init__(self, root: Location, work_dir: Path, logger: logging.Logger) -> None:
        self.root = root
        self._staging = root / STAGING
        self._work_dir = work_dir
        self._logger = logger
        self.damaged: set[Version] = set()  # Those that have failed verification, and are to be superseded.
        self.is_tidy = False  # No interrupted upload or deletion has left files.
        self._may_have_archives = False  # `set_records_aside` may have stored its note, in this process or another.
        self.names: dict[Version, str] = {}  # What each checkpoint is called in the last listing.
        self._claim: bytes | None = None
        self._files: dict[str, FileStatus] = {}  # The last listing.
        self._manifests: dict[tuple[str, FileStatus | None], Manifest] = {}
        self._seen: set[str] = set()  # The times of the saves that have ever been found or put there.
        self._tags: dict[str, str | None] = {}  # Of the files that this process has uploaded, once a listing has them.
        self._sent: dict[str, tuple[int, int]] = {}  # The size and time of each record at its last upload.

    # Looking

    def probe(self) -> None:
        """Write and remove a file, so that a wrong URL or key is an error before training starts."""
        probe = self._staging / "probe"
        try:
            probe.check_bucket()
            probe.write(b"probe")
            probe.remove()
        except (CheckpointError, FileNotFoundError) as error:
            cause = str(error).removeprefix(f"Can't reach {probe}: ")
            raise CheckpointError(f"train.checkpoint.mirror: can't write to {self.root}: {cause}") from None

    def scan(self) -> Listing:
        """List the mirror's checkpoints, by one request and a read of each manifest that is new or has changed."""
        self._files = self.root.files()
        known, self._manifests = self._manifests, {}

        def read(file: Location) -> Manifest:
            key = file.name, self._files[file.name]
            manifest = known.get(key)
            if manifest is None:
                manifest = Manifest.read(file).model_copy(update={"config": {}, "pretrained": None})
            self._manifests[key] = manifest
            return manifest

        listing = catalog.scan([self.root], lambda _: self._files, read)
        self._seen |= {entry.summary.time for entry in listing.stored}
        self.names = {entry.version: entry.name for entry in reversed(listing.stored)}
        return listing

    def survey(self) -> MirrorContents:
        """List the mirror's checkpoints, and sort them into the whole and the damaged."""
        listing = self.scan()
        is_whole = {entry: self._is_whole(entry) for entry in listing.stored}
        damaged = [*listing.broken, *(entry.prefix for entry in listing.stored if not is_whole[entry])]
        return MirrorContents([entry for entry in listing.stored if is_whole[entry]], damaged, self._files.keys())

    def _is_whole(self, entry: CheckpointRef) -> bool:
        """Whether all of a checkpoint's files are listed with the right sizes. None is downloaded.

        The tag of a file that we have uploaded must also stay the same. A new one shows that a run which was taken over
        has ended an upload under the same name.
        """
        assert isinstance(entry.summary, Manifest)
        for suffix, record in entry.summary.suffixes().items():
            file = entry.prefix + suffix
            status = (file.parent.files() if "/" in suffix else self._files).get(file.name)
            if status is None or status.size != record.size:
                return False
            name = entry.name + suffix
            if name in self._tags:
                self._tags[name] = self._tags[name] or status.tag
                if self._tags[name] != status.tag:
                    return False
        return entry.version not in self.damaged

    # The claim

    def claim(self) -> None:
        """Write this run into the owner file, whoever had it."""
        claim = json.dumps({"host": socket.gethostname(), "token": uuid.uuid4().hex}).encode()
        (self._staging / _OWNER).write(claim)
        self._claim = claim

    def is_claimed(self) -> bool:
        """Whether some run has left its claim. A run takes it away only once it has nothing left to upload."""
        return (self._staging / _OWNER).is_file()

    def check_claim(self) -> None:
        """Raise `TakenOverError` if a later start has the mirror. It is called before each commit or deletion.

        If the claim is gone, a later run has come and ended only if there are checkpoints that we have never seen. Else
        somebody has emptied the mirror, and it is claimed again.
        """
        try:
            found = (self._staging / _OWNER).read()
        except FileNotFoundError:
            seen = set(self._seen)
            if all(entry.summary.time in seen for entry in self.scan().stored):
                self._sent = {}
                self.claim()
                return
            found = b"{}"
        if found != self._claim:
            self._claim = None
            host = "another machine"
            with contextlib.suppress(ValueError, KeyError, TypeError):
                host = json.loads(found)["host"]
            raise TakenOverError(
                f"A later start on {host} has taken over the mirror {self.root}, so this run stops. "
                "Each run needs a URL of its own."
            )

    def release(self) -> None:
        """Remove the claim if it is still ours, and the store answers."""
        with contextlib.suppress(CheckpointError, FileNotFoundError):
            if self._claim is not None and (self._staging / _OWNER).read() == self._claim:
                (self._staging / _OWNER).remove()

    # Checkpoints

    def tidy(self) -> None:
        """Remove what an interrupted upload or deletion has left, unless `is_tidy` says that there is nothing."""
        if not self.is_tidy:
            for name in self._staging.names():
                if name.endswith(SUFFIX):
                    self._clear(name.removesuffix(SUFFIX))
            self.is_tidy = self._may_have_archives = True

    def commit(self, name: str, manifest: Manifest, put_files: Callable[[], None]) -> None:
        """Add a checkpoint: mark it, have `put_files` store its files, and then write its manifest."""
        raw = manifest.to_bytes()
        marker = self._staging / (name + SUFFIX)
        marker.write(raw)
        put_files()
        self.check_claim()
        self._seen.add(manifest.time)
        (self.root / (name + SUFFIX)).write(raw)
        self._tags |= {name + suffix: None for suffix in manifest.suffixes()}
        self.damaged.discard(CheckpointRef(self.root, name, manifest).version)
        marker.remove()

    def rename(self, entry: CheckpointRef, name: str) -> None:
        """Commit a copy under the new name, made within the store, and then delete the original."""
        manifest = entry.manifest()

        def copy_files() -> None:
            for suffix in manifest.suffixes():
                (entry.prefix + suffix).copy_to(self.root / (name + suffix))

        self.commit(name, manifest.renamed(name), copy_files)
        self.delete(entry.prefix)

    def delete(self, prefix: Location) -> None:
        """Delete a checkpoint: mark it, remove its manifest, and then its files."""
        self.check_claim()
        with contextlib.suppress(FileNotFoundError):
            (self._staging / (prefix.name + SUFFIX)).write((prefix + SUFFIX).read())
        (prefix + SUFFIX).remove()
        self._clear(prefix.name)

    def _clear(self, name: str) -> None:
        """Remove a marker, and the files that it lists unless their manifest has committed."""
        marker = self._staging / (name + SUFFIX)
        if not (self.root / marker.name).is_file():
            for suffix in _suffixes_in(marker):
                (self.root / (name + suffix)).remove()
                self._tags.pop(name + suffix, None)
        marker.remove()

    # What is abandoned

    def set_records_aside(self, abandoned: list[Location]) -> dict[str, str]:
        """Copy the logs of abandoned checkpoints to `superseded/<n>/`, before the run's own replace them.

        Returns the `<n>` for the key of each checkpoint. It is stored too, so that the checkpoints join their logs even
        if another process comes to move them.
        """
        self._may_have_archives = True
        archives = self._archives()
        new = [key for key in map(self._key_of, abandoned) if key not in archives]
        if new:
            numbers = [int(name) for name in (self.root / SUPERSEDED).names() if name.isdecimal()]
            number = str(1 + max([*numbers, *map(int, archives.values())], default=0))
            self._copy(RECORDS, self.root / SUPERSEDED / number)
            archives |= dict.fromkeys(new, number)
            (self._staging / _ARCHIVES).write(json.dumps(archives).encode())
            self._sent = {}
        for name in set(RECORDS) & self._files.keys():
            if not (self._work_dir / name).is_file():  # The others are replaced, so there is no time without logs.
                (self.root / name).remove()
        return archives

    def supersede(self, abandoned: list[Location]) -> None:
        """Move the checkpoints at these prefixes to `superseded/<n>/`, beside the logs of their run."""
        archives = self.set_records_aside(abandoned)
        for prefix in abandoned:
            archive = self.root / SUPERSEDED / archives[self._key_of(prefix)]
            self._copy([prefix.name + suffix for suffix in (*_suffixes_in(prefix + SUFFIX), SUFFIX)], archive)
            self.delete(prefix)
        self._logger.info(f"Moved the mirror's abandoned checkpoints and logs to {archive}.")

    def end_superseding(self) -> None:
        """Remove the note that `set_records_aside` has stored, once nothing abandoned is left."""
        if self._may_have_archives:
            (self._staging / _ARCHIVES).remove()
            self._may_have_archives = False

    def _archives(self) -> dict[str, str]:
        """What `set_records_aside` has stored. Empty if that is missing or damaged."""
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError, AttributeError):
            return {key: str(int(number)) for key, number in json.loads((self._staging / _ARCHIVES).read()).items()}
        return {}

    def _key_of(self, prefix: Location) -> str:
        """A checkpoint's name and time, which tell it from a later one of the same name."""
        name = prefix.name + SUFFIX
        manifest = self._manifests.get((name, self._files.get(name)))
        return f"{prefix.name} {manifest.time if manifest else ''}"

    def _copy(self, names: Iterable[str], archive: Location) -> None:
        for name in names:
            if (self.root / name).is_file():
                (self.root / name).copy_to(archive / name)

    # Records

    def send_records(self) -> None:
        """Upload the run's logs and other records that have changed, or that the mirror lacks."""
        for name in own_records(self._work_dir):
            file = self._work_dir / name
            if file.is_file():
                status = file.stat()
                stamp = status.st_size, status.st_mtime_ns
                if self._sent.get(name) != stamp or name not in self._files:
                    (self.root / name).write(file.read_bytes())  # Not by its path, since a log grows meanwhile.
                    self._sent[name] = stamp

    def fetch_records(self, entry: CheckpointRef) -> None:
        """Download the logs of the run of `entry`, which a start that never saved may have set aside."""
        number = self._archives().get(self._key_of(entry.prefix))
        folder = self.root if number is None else self.root / SUPERSEDED / number
        for name in set(own_records(self._work_dir)) & folder.files().keys():
            disk.replace_file(self._work_dir / name, (folder / name).read())


def _suffixes_in(manifest: Location) -> list[str]:
    """The suffixes of the files that a manifest lists: the standard ones if it is damaged, and none if it is gone."""
    try:
        return list(Manifest.read(manifest).suffixes())
    except DamagedCheckpointError:
        return [MODEL_SUFFIX, STATE_SUFFIX]
    except FileNotFoundError:
        return []
