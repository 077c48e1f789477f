"""The class that users extend to give their checkpoints other files."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from ..errors import CheckpointError
from ..process.threads import side_by_side
from ..storage import disk
from ..storage.checksum import Digest, digest_file
from .format.encoding import encode
from .format.manifest import MODEL_SUFFIX, STATE_SUFFIX, SUFFIX, FileRecord, Manifest, is_own_suffix
from .format.pth_reader import read_archive
from .format.pth_writer import write_archive
from .snapshot import Snapshot


class CheckpointProcessor:
    """Turns a snapshot into files and back: the model's state in one file, and the trainer's in another.

    For another layout, override `save_checkpoints` and `load_checkpoints`. The engine still does the
    checksums, the commit and the pruning.
    """

    def save_checkpoints(self, snapshot: Snapshot, prefix: str) -> Sequence[str | os.PathLike[str]]:
        """Write files or folders whose paths start with `prefix`, and return them.

        This may run off the main thread, and the snapshot's memory is reused once it returns.
        """
        # A subclass may have added values that are not encoded yet.
        return list(write_files(Snapshot(encode(snapshot.model), encode(snapshot.trainer_state)), prefix))

    def load_checkpoints(self, prefix: str, load_all_state: bool) -> Snapshot:
        """Read what `save_checkpoints` wrote. The engine has verified the files."""
        return read_files(prefix, load_all_state, untouched=False)


def write_files(snapshot: Snapshot, prefix: str) -> dict[str, Digest]:
    """Write an encoded snapshot durably. Returns each file's path and checksum."""
    contents = {prefix + MODEL_SUFFIX: snapshot.model}
    if snapshot.trainer_state is not None:
        contents[prefix + STATE_SUFFIX] = snapshot.trainer_state
    digests = side_by_side([partial(write_archive, content, Path(path)) for path, content in contents.items()])
    return dict(zip(contents, digests, strict=True))


def read_files(prefix: str, with_state: bool, *, untouched: bool) -> Snapshot:
    """Map the files into memory. `untouched` promises that nobody writes to the snapshot's tensors."""
    state_file = Path(prefix + STATE_SUFFIX)
    model = read_archive(Path(prefix + MODEL_SUFFIX), untouched=untouched)
    state = read_archive(state_file, untouched=untouched) if with_state and state_file.exists() else None
    return Snapshot(model, state)


_STANDARD_SAVE, _STANDARD_LOAD = CheckpointProcessor.save_checkpoints, CheckpointProcessor.load_checkpoints


class SnapshotWriter(Protocol):
    """Turns a snapshot into durable files."""

    def write(self, snapshot: Snapshot, prefix: Path, check: Callable[[], None]) -> list[FileRecord]:
        """`check` looks at the snapshot as it was given, and raises if it must not be saved."""

    def files_to_share(self, written: Manifest, wanted: Manifest) -> list[FileRecord]:
        """The files of `written` that would make up `wanted`, a checkpoint of the same snapshot; else none."""


class SnapshotReader(Protocol):
    """Turns verified files into a snapshot."""

    def files_to_read(self, manifest: Manifest, with_state: bool) -> dict[str, FileRecord]:
        """The files that `read` may open, by suffix."""

    def read(self, prefix: str, with_state: bool) -> Snapshot: ...


def writer_for(processor: CheckpointProcessor) -> SnapshotWriter:
    is_standard = getattr(processor.save_checkpoints, "__func__", None) is _STANDARD_SAVE
    return StandardWriter() if is_standard else _UsersWriter(processor)


def reader_for(processor: CheckpointProcessor) -> SnapshotReader:
    is_standard = getattr(processor.load_checkpoints, "__func__", None) is _STANDARD_LOAD
    return _StandardReader() if is_standard else _UsersReader(processor)


class StandardWriter:
    """Writes the standard files.

    It takes the checksums while it writes, and runs the check while the disk is busy.
    """

    def write(self, snapshot: Snapshot, prefix: Path, check: Callable[[], None]) -> list[FileRecord]:
        calls: list[Callable[[], Any]] = [lambda: write_files(snapshot, str(prefix)), check]
        return [FileRecord.of(Path(path).name, digest) for path, digest in side_by_side(calls)[0].items()]

    def files_to_share(self, written: Manifest, wanted: Manifest) -> list[FileRecord]:
        files = written.renamed(wanted.name).files
        return [file for file in files if wanted.resumable or not file.name.endswith(STATE_SUFFIX)]


@dataclass
class _UsersWriter:
    """Writes through the user's `save_checkpoints`.

    The user's method may change the snapshot, and its files can't be told apart.
    """

    processor: CheckpointProcessor

    def write(self, snapshot: Snapshot, prefix: Path, check: Callable[[], None]) -> list[FileRecord]:
        check()
        return record_files(prefix, self.processor.save_checkpoints(snapshot, str(prefix)))

    def files_to_share(self, written: Manifest, wanted: Manifest) -> list[FileRecord]:
        return written.renamed(wanted.name).files if written.resumable == wanted.resumable else []


class _StandardReader:
    """Reads the standard files.

    It leaves the trainer state alone unless it is wanted, and lets go of a file's pages as they are copied.
    """

    def files_to_read(self, manifest: Manifest, with_state: bool) -> dict[str, FileRecord]:
        return {end: file for end, file in manifest.suffixes().items() if with_state or not end.endswith(STATE_SUFFIX)}

    def read(self, prefix: str, with_state: bool) -> Snapshot:
        return read_files(prefix, with_state, untouched=True)


@dataclass
class _UsersReader:
    """Reads through the user's `load_checkpoints`.

    The user's method may open any of the files.
    """

    processor: CheckpointProcessor

    def files_to_read(self, manifest: Manifest, with_state: bool) -> dict[str, FileRecord]:
        return manifest.suffixes()

    def read(self, prefix: str, with_state: bool) -> Snapshot:
        snapshot = self.processor.load_checkpoints(prefix, with_state)
        if not isinstance(snapshot, Snapshot):
            raise CheckpointError(f"{type(self.processor).__name__}.load_checkpoints must return a Snapshot.")
        return snapshot


def record_files(prefix: Path, written: Iterable[str | os.PathLike[str]] | None) -> list[FileRecord]:
    """Make what a processor wrote durable, and list it with checksums."""
    records: dict[str, FileRecord] = {}
    for item in [written] if isinstance(written, (str, os.PathLike)) else written or ():
        path = Path(os.path.abspath(item))
        if not str(path).startswith(os.path.abspath(prefix)) or not path.exists() or path.name.endswith(SUFFIX):
            raise CheckpointError(f"save_checkpoints returned {path}, but must write files that start with its prefix.")
        for file in sorted(inner for inner in path.rglob("*") if inner.is_file()) if path.is_dir() else [path]:
            name = file.relative_to(os.path.abspath(prefix.parent)).as_posix()
            if not is_own_suffix(name):
                raise CheckpointError(f"save_checkpoints wrote {file}, whose name is not portable.")
            disk.sync(file)
            records[name] = FileRecord.of(name, digest_file(file))
    if not records:
        raise CheckpointError("save_checkpoints must return the files that it wrote, and returned none.")
    return list(records.values())
