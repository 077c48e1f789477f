"""The files of a checkpoint: the standard two, and the class that users extend to have others.

`<prefix>.pth` is the model's bare state dict, which plain `torch.load` opens. `<prefix>_trainer_state.pth` has all else
that a resume needs.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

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
        """Write a snapshot to files or folders whose paths start with `prefix`.

        This may run off the main thread, and the snapshot's memory is reused once it returns.

        Args:
            snapshot: What to save. Its `trainer_state` is None for a checkpoint of weights alone.
            prefix: A path without an ending, in a staging folder. The engine moves the files from there.

        Returns:
            The paths that were written.
        """
        # A subclass may have added values that are not encoded yet.
        return list(write_files(Snapshot(encode(snapshot.model), encode(snapshot.trainer_state)), prefix))

    def load_checkpoints(self, prefix: str, load_all_state: bool) -> Snapshot:
        """Read what `save_checkpoints` wrote. The engine has verified the files.

        Args:
            prefix: The local path that the files start with.
            load_all_state: Whether the trainer state is wanted, or only the weights.

        Returns:
            The snapshot as it was saved. The engine fills in its `meta`.
        """
        return read_files(prefix, load_all_state, untouched=False)


# As they are defined here, so that a method which is replaced on the class itself counts as the user's too.
_STANDARD_SAVE = CheckpointProcessor.save_checkpoints
_STANDARD_LOAD = CheckpointProcessor.load_checkpoints


class Codec:
    """How the engine writes and reads snapshots with a given processor.

    Where the processor has the standard method, the engine goes round it and takes short cuts that hold only for the
    standard files. A method that the user has replaced is called, and nothing is assumed of what it does.
    """

    def __init__(self, processor: CheckpointProcessor) -> None:
        self._processor = processor
        self._writes_standard = getattr(processor.save_checkpoints, "__func__", None) is _STANDARD_SAVE
        self._reads_standard = getattr(processor.load_checkpoints, "__func__", None) is _STANDARD_LOAD

    def write(self, snapshot: Snapshot, prefix: Path, check: Callable[[], None]) -> list[FileRecord]:
        """Write a snapshot durably, and return its files with their checksums.

        `check` raises if the snapshot must not be saved. It runs while the disk is busy with the standard files, but
        before a user's method, which may change the snapshot.
        """
        if not self._writes_standard:
            check()
            return record_files(prefix, self._processor.save_checkpoints(snapshot, str(prefix)))
        calls: list[Callable[[], Any]] = [lambda: write_files(snapshot, str(prefix)), check]
        digests, _ = side_by_side(calls)
        return [FileRecord.of(Path(path).name, digest) for path, digest in digests.items()]

    def files_to_share(self, written: Manifest, wanted: Manifest) -> list[FileRecord]:
        """The files of `written` that would make up `wanted`, a checkpoint of the same snapshot; else none.

        A user's files can't be told apart, so they serve only if both have the trainer state, or neither.
        """
        files = written.renamed(wanted.name).files
        if not self._writes_standard:
            return files if written.resumable == wanted.resumable else []
        return [file for file in files if wanted.resumable or not file.name.endswith(STATE_SUFFIX)]

    def files_to_read(self, manifest: Manifest, with_state: bool) -> dict[str, FileRecord]:
        """The files that `read` may open and that must thus be verified, by suffix. A user's method may open any."""
        needs_all = with_state or not self._reads_standard
        return {end: file for end, file in manifest.suffixes().items() if needs_all or not end.endswith(STATE_SUFFIX)}

    def read(self, prefix: str, with_state: bool) -> Snapshot:
        """Open the files at `prefix`. The pages of the standard ones are given back as they are copied out."""
        if self._reads_standard:
            return read_files(prefix, with_state, untouched=True)
        snapshot = self._processor.load_checkpoints(prefix, with_state)
        if not isinstance(snapshot, Snapshot):
            raise CheckpointError(f"{type(self._processor).__name__}.load_checkpoints must return a Snapshot.")
        return snapshot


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


def record_files(prefix: Path, written: Iterable[str | os.PathLike[str]] | None) -> list[FileRecord]:
    """Check the paths that a user's `save_checkpoints` has returned, flush the files, and take their checksums."""
    records: dict[str, FileRecord] = {}
    for item in [written] if isinstance(written, (str, os.PathLike)) else written or ():
        path = Path(os.path.abspath(item))
        if not str(path).startswith(os.path.abspath(prefix)) or not path.exists() or path.name.endswith(SUFFIX):
            raise CheckpointError(f"save_checkpoints returned {path}, but must write files that start with its prefix.")
        files = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
        for file in files:
            name = file.relative_to(os.path.abspath(prefix.parent)).as_posix()
            if not is_own_suffix(name):
                raise CheckpointError(f"save_checkpoints wrote {file}, whose name is not portable.")
            disk.sync(file)
            records[name] = FileRecord.of(name, digest_file(file))
    if not records:
        raise CheckpointError("save_checkpoints must return the files that it wrote, and returned none.")
    return list(records.values())
