"""The one commit protocol. A checkpoint exists from the rename of its manifest, and until the next one.

Files are made in `.staging/`. While a checkpoint is being added or deleted its manifest lies there too, so
after a crash it tells which files without a manifest are ours to clear away.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

from ...errors import CheckpointError, DamagedCheckpointError
from ...storage import disk
from ...storage.checksum import digest_file
from ...storage.durable_file import write_file
from ...storage.location import Location
from ..format.manifest import MODEL_SUFFIX, STATE_SUFFIX, SUFFIX, FileRecord, Manifest, parse_manifest
from .catalog import CheckpointRef

STAGING = ".staging"


def staging_prefix(folder: Path, name: str) -> Path:
    (folder / STAGING).mkdir(parents=True, exist_ok=True)
    return folder / STAGING / name


def is_taken(folder: Path, name: str) -> bool:
    return any(os.path.lexists(folder / (name + suffix)) for suffix in (SUFFIX, MODEL_SUFFIX, STATE_SUFFIX))


def commit(folder: Path, manifest: Manifest, elsewhere: Collection[str] = ()) -> CheckpointRef:
    """Move the staged files into `folder`, and then the manifest. Other nodes have those `elsewhere`."""
    for name in [*(record.name for record in manifest.files), manifest.name + SUFFIX]:
        if os.path.lexists(folder / name):
            raise CheckpointError(f"{folder / name} is in the way of a checkpoint. Move it elsewhere.")
    draft = staging_prefix(folder, manifest.name + SUFFIX)
    write_file(draft, manifest.to_bytes())
    here = [record.name for record in manifest.files if record.name not in elsewhere]
    for name in here:
        disk.move(folder / STAGING / name, folder / name)
    for parent in {(folder / name).parent for name in here} | {folder}:
        disk.sync(parent)
    os.rename(draft, folder / draft.name)
    disk.sync(folder)
    return CheckpointRef(Location(str(folder)), manifest.name, manifest)


def commit_links(source: Path, folder: Path, manifest: Manifest) -> CheckpointRef:
    """Commit a checkpoint whose files are those at the prefix `source`."""
    linked = link_files(source, staging_prefix(folder, manifest.name), manifest)
    return commit(folder, manifest, {record.name for end, record in manifest.suffixes().items() if end not in linked})


def link_files(source: Path, target: Path, manifest: Manifest) -> set[str]:
    """Give the files at one prefix another too, and return their suffixes. Shards may lie on other nodes."""
    here = {suffix for suffix in manifest.suffixes() if Path(f"{source}{suffix}").exists()}
    for suffix in here:
        disk.link_or_copy(Path(f"{source}{suffix}"), Path(f"{target}{suffix}"))
    return here


def commit_copy(source: Location, folder: Path, manifest: Manifest, spare: Path | None = None) -> CheckpointRef:
    """Commit a verified copy of the files at the prefix `source`, which may be a URL, or else of those at `spare`."""
    staged = staging_prefix(folder, manifest.name)
    for suffix, record in manifest.suffixes().items():
        is_spare = spare is not None and fault_of(Path(f"{spare}{suffix}"), record) is None
        fetch(Location(str(spare)) if is_spare else source, staged, {suffix: record})
        disk.sync(Path(f"{staged}{suffix}"))
    return commit(folder, manifest)


def fetch(source: Location, prefix: Path, records: Mapping[str, FileRecord]) -> None:
    for suffix, record in records.items():
        with contextlib.suppress(FileNotFoundError):
            (source + suffix).download(Path(f"{prefix}{suffix}"))
        verify(Path(f"{prefix}{suffix}"), record, shown=str(source + suffix))


def verify(path: Path, record: FileRecord, shown: str | None = None) -> None:
    shown = shown or str(path)
    try:
        if (size := path.stat().st_size) != record.size:
            raise DamagedCheckpointError(f"{shown} is damaged (it has {size} bytes, and was saved with {record.size}).")
        if FileRecord.of(record.name, digest_file(path)) != record:
            raise DamagedCheckpointError(f"{shown} is damaged (checksum mismatch).")
    except FileNotFoundError:
        raise DamagedCheckpointError(f"{shown} is missing.") from None
    except OSError as error:
        raise CheckpointError(f"Can't read {shown}: {error.strerror}.") from None


def fault_of(path: Path, record: FileRecord) -> DamagedCheckpointError | None:
    try:
        verify(path, record)
    except DamagedCheckpointError as error:
        return error
    return None


def delete(stored: CheckpointRef) -> None:
    """Manifest first, so that no reader finds a checkpoint without its files."""
    folder = stored.folder.local
    suffixes = stored.manifest().suffixes()
    marker = staging_prefix(folder, stored.name + SUFFIX)
    os.rename(folder / marker.name, marker)
    disk.sync(folder)
    for suffix in suffixes:
        disk.remove(folder, stored.name + suffix)
    marker.unlink()


def clear_leftovers(folder: Path) -> None:
    """Remove what an interrupted save or deletion left."""
    staging = folder / STAGING
    for draft in staging.glob(f"*{SUFFIX}"):
        name = draft.name.removesuffix(SUFFIX)
        with contextlib.suppress(DamagedCheckpointError):  # A draft that was cut short had moved nothing.
            for suffix, record in parse_manifest(draft.read_bytes(), Location(str(draft))).suffixes().items():
                file = folder / (name + suffix)
                was_moved = not (staging / (name + suffix)).exists() and not (folder / draft.name).exists()
                if was_moved and file.is_file() and file.stat().st_size == record.size:
                    disk.remove(folder, name + suffix)
        draft.unlink()
    shutil.rmtree(staging, ignore_errors=True)
