"""The standard files of a checkpoint: the bare state dict, and the trainer state beside it."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from ...process.threads import side_by_side
from ...storage.checksum import Digest
from ..snapshot import Snapshot
from .manifest import MODEL_SUFFIX, STATE_SUFFIX
from .pth_reader import read_archive
from .pth_writer import write_archive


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
