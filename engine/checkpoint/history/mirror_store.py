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
import os
import socket
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from ...errors import CheckpointError, DamagedCheckpointError
from ...storage import disk
from ...storage.location import FileStatus, Location
from ..format.manifest import SUFFIX, Manifest, parse_manifest, suffixes_found
from . import catalog
from .catalog import CheckpointRef, Listing, Version
from .commit import STAGING
from .folders import RECORDS, SUPERSEDED, TakenOverError, own_records
from .mirror_plan import MirrorContents
from .shortlist import Shortlist

_OWNER = "owner"
_ARCHIVES = "superseding.json"  # For each abandoned checkpoint, the folder in `superseded/` that has its run's logs.
_TAIL = 2**12  # The bytes at a record's end by which it is known to have only grown.


class _Sent(NamedTuple):
    """A record as it was at its last upload."""

    size: int
    time: int
    inode: int
    tail: bytes


class MirrorStore:
    """The files at a mirror's URL, with this run's claim on them and a cache of their manifests.

    `survey` finds what it holds, and the run's own commits and deletions keep that up to date without another listing.
    One thread uses it at a time.
    """

    def __init__(self, root: Location, work_dir: Path, logger: logging.Logger) -> None:
        self.root = root
        self._staging = root / STAGING
        self._work_dir = work_dir
        self._logger = logger
        self.damaged: set[Version] = set()  # Those that have failed verification, and are to be superseded.
        self.is_tidy = False  # No interrupted upload or deletion has left files.
        self.is_surveyed = False  # Nothing has happened since `survey` that `contents` would not show.
        self._may_have_archives = False  # `set_records_aside` may have stored its note, in this process or another.
        self.names: dict[Version, str] = {}  # What each checkpoint is called in the last listing.
        self._claim: bytes | None = None
        self._files: dict[str, FileStatus] = {}  # The last listing, with the run's own changes since.
        self._whole = Shortlist([])
        self._copies: dict[Version, list[CheckpointRef]] = {}  # The same checkpoints, by their version.
        self._latest: CheckpointRef | None = None
        self._not_whole: list[Location] = []
        self._manifests: dict[tuple[str, FileStatus | None], Manifest] = {}
        self._seen: set[str] = set()  # The times of the saves that have ever been found or put there.
        self._tags: dict[str, str | None] = {}  # Of the files that this process has uploaded.
        self._sent: dict[str, _Sent] = {}

    # Looking

    def probe(self) -> None:
        """Write, list and remove a file, so that a wrong URL or key is an error before training starts.

        So is a listing that shows nothing, by which the run would start from zero.
        """
        probe = self._staging / "probe"
        try:
            probe.check_bucket()
            probe.write(b"probe")
            try:
                if probe.name not in self._staging.names():
                    raise CheckpointError(
                        "its listing lacks a file that was just written. It may be under maintenance."
                    )
            finally:
                probe.remove()
        except (CheckpointError, FileNotFoundError) as error:
            cause = str(error).removeprefix(f"Can't reach {probe}: ").removeprefix(f"Can't reach {self._staging}: ")
            raise CheckpointError(f"train.checkpoint.mirror: can't write to {self.root}: {cause}") from None

    def scan(self) -> Listing:
        """List the mirror's checkpoints, by one request and a read of each manifest that is new or has changed."""
        self.is_surveyed = False
        self._files = self.root.files()
        known, self._manifests = self._manifests, {}

        def read(file: Location) -> Manifest:
            key = file.name, self._files[file.name]
            manifest = known.get(key)
            if manifest is None:
                content = file.read()
                if len(content) != self._files[file.name].size:
                    file.check_is_whole(content)
                manifest = _without_large_fields(parse_manifest(content, file))
            self._manifests[key] = manifest
            return manifest

        listing = catalog.scan([self.root], lambda _: self._files, read)
        self._seen |= {entry.summary.time for entry in listing.stored}
        self.names = {entry.version: entry.name for entry in reversed(listing.stored)}
        return listing

    def survey(self) -> None:
        """List the mirror's checkpoints, and sort them into the whole and the damaged."""
        listing = self.scan()
        is_whole = {entry: self._is_whole(entry) for entry in listing.stored}
        self._not_whole = [*listing.broken, *(entry.prefix for entry in listing.stored if not is_whole[entry])]
        self._whole, self._copies, self._latest = Shortlist([]), {}, None
        for entry in listing.stored:
            if is_whole[entry]:
                self._enter(entry)
        self.is_surveyed = True

    def contents(self, local: Iterable[CheckpointRef]) -> MirrorContents:
        """The checkpoints that are not settled, the latest, and the copies of the `local` ones. It makes no request."""
        copies = [copy for entry in local for copy in self._copies.get(entry.version, ())]
        whole = dict.fromkeys([*self._whole, *copies, *filter(None, [self._latest])])
        return MirrorContents(list(whole), self._not_whole, self._files.keys())

    def settle(self) -> None:
        """The mirror is as it should be, so `contents` may leave out what no later save can change."""
        self._whole.settle()

    def _enter(self, entry: CheckpointRef) -> None:
        self._whole.add(entry)
        self._copies.setdefault(entry.version, []).append(entry)
        self._latest = catalog.latest(filter(None, [self._latest, entry]))

    def _forget(self, entry: CheckpointRef) -> None:
        self._whole.remove(entry)
        copies = self._copies[entry.version]
        copies.remove(entry)
        if copies:
            self.names[entry.version] = copies[0].name
        else:
            del self._copies[entry.version], self.names[entry.version]
        if entry is self._latest:
            self._latest = catalog.latest([*copies, *self._whole])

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
            if self._tags.get(name) not in (None, status.tag):
                if file.status().tag != self._tags[name]:  # A listing may spell the same tag otherwise.
                    return False
                self._tags[name] = status.tag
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
        somebody has emptied the mirror, and it is claimed again. What is no claim, such as a proxy's page, counts as
        none, and the store must then pass the `probe`.
        """
        found = b""
        with contextlib.suppress(FileNotFoundError):
            found = (self._staging / _OWNER).read()
        if found == self._claim:
            return
        try:
            host = json.loads(found)["host"]
        except (ValueError, KeyError, TypeError):
            if found:
                (self._staging / _OWNER).check_is_whole(found)
            self.probe()
            seen = set(self._seen)
            if all(entry.summary.time in seen for entry in self.scan().stored):
                self._sent = {}
                self.claim()
                return
            host = "another machine"
        self._claim = None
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
            self.is_surveyed = False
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
        stored = {name + suffix: (self.root / (name + suffix)).status() for suffix in manifest.suffixes()}
        for (file, status), record in zip(stored.items(), manifest.files, strict=True):
            if status.size != record.size:
                raise CheckpointError(f"{self.root / file} has {status.size} bytes after an upload of {record.size}.")
        self.check_claim()
        self._seen.add(manifest.time)
        (self.root / (name + SUFFIX)).write(raw)
        entry = CheckpointRef(self.root, name, _without_large_fields(manifest))
        self._tags |= {file: status.tag for file, status in stored.items()}
        self._files |= stored | {name + SUFFIX: FileStatus(len(raw), None, "")}
        self.names[entry.version] = name
        self.damaged.discard(entry.version)
        self._enter(entry)
        if name != manifest.name:  # It is a copy of the user's, whose policy a survey works out.
            self.is_surveyed = False
        marker.remove()

    def rename(self, entry: CheckpointRef, name: str) -> None:
        """Commit a copy under the new name, made within the store, and then delete the original."""
        manifest = entry.manifest()

        def copy_files() -> None:
            for suffix in manifest.suffixes():
                (entry.prefix + suffix).copy_to(self.root / (name + suffix))

        self.commit(name, manifest.renamed(name), copy_files)
        self.delete(entry)

    def delete(self, entry: CheckpointRef) -> None:
        """Delete one of the whole checkpoints that `contents` has given."""
        self._delete_at(entry.prefix)
        self._forget(entry)

    def _delete_at(self, prefix: Location) -> None:
        """Delete a checkpoint: mark it, remove its manifest, and then its files."""
        self.check_claim()
        with contextlib.suppress(FileNotFoundError):
            (self._staging / (prefix.name + SUFFIX)).write((prefix + SUFFIX).read())
        (prefix + SUFFIX).remove()
        self._files.pop(prefix.name + SUFFIX, None)
        self._clear(prefix.name)

    def _clear(self, name: str) -> None:
        """Remove a marker, and the files that it lists unless their manifest has committed."""
        marker = self._staging / (name + SUFFIX)
        if not (self.root / marker.name).is_file():
            for suffix in _suffixes_in(marker, self.root / name):
                (self.root / (name + suffix)).remove()
                self._tags.pop(name + suffix, None)
                self._files.pop(name + suffix, None)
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
                del self._files[name]
        return archives

    def supersede(self, abandoned: list[Location]) -> None:
        """Move the checkpoints at these prefixes to `superseded/<n>/`, beside the logs of their run."""
        archives = self.set_records_aside(abandoned)
        self.is_surveyed = False
        for prefix in abandoned:
            archive = self.root / SUPERSEDED / archives[self._key_of(prefix)]
            self._copy([prefix.name + suffix for suffix in (*_suffixes_in(prefix + SUFFIX, prefix), SUFFIX)], archive)
            self._delete_at(prefix)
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
            if (self._work_dir / name).is_file():
                self._send_record(name)

    def _send_record(self, name: str) -> None:
        """Upload one record. Of one that has only grown, the new bytes alone go up where the store can append."""
        sent = self._sent.get(name) if name in self._files else None
        with (self._work_dir / name).open("rb") as file:  # Not sent by its path, since a log grows meanwhile.
            status = os.fstat(file.fileno())
            if sent is not None and (sent.size, sent.time) == (status.st_size, status.st_mtime_ns):
                return
            self._sent.pop(name, None)  # After a failure it goes up whole.
            is_appended = False
            if sent is not None and sent.inode == status.st_ino:
                file.seek(sent.size - len(sent.tail))
                content = file.read()
                if len(content) > len(sent.tail) and content.startswith(sent.tail):
                    is_appended = (self.root / name).append(sent.size, content[len(sent.tail) :])
            if not is_appended:
                file.seek(0)
                content = file.read()
                (self.root / name).write(content)
            self._sent[name] = _Sent(file.tell(), status.st_mtime_ns, status.st_ino, content[-_TAIL:])
        self._files.setdefault(name, FileStatus(self._sent[name].size, None, ""))

    def fetch_records(self, entry: CheckpointRef) -> None:
        """Download the logs of the run of `entry`, which a start that never saved may have set aside."""
        number = self._archives().get(self._key_of(entry.prefix))
        folder = self.root if number is None else self.root / SUPERSEDED / number
        for name in set(own_records(self._work_dir)) & folder.files().keys():
            disk.replace_file(self._work_dir / name, (folder / name).read())


def _without_large_fields(manifest: Manifest) -> Manifest:
    return manifest.model_copy(update={"config": {}, "pretrained": None})


def _suffixes_in(manifest: Location, prefix: Location) -> list[str]:
    """The suffixes that a manifest lists: those found at `prefix` if it is damaged, and none if it is gone."""
    try:
        return list(Manifest.read(manifest).suffixes())
    except DamagedCheckpointError:
        return suffixes_found(prefix)
    except FileNotFoundError:
        return []
