"""The class that users extend to give their checkpoints other files."""

from __future__ import annotations

import os
from collections.abc import Sequence

from .format.encoding import encode
from .format.files import read_files, write_files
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
