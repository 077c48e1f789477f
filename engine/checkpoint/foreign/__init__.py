"""Files without a manifest: bare weights, and other trainers' checkpoints."""

from __future__ import annotations

from pathlib import Path

from ...errors import CheckpointError
from ..mapped import read_archive
from ..snapshot import Snapshot


def read_foreign(path: Path, load_all_state: bool, shown: str) -> Snapshot:
    if path.is_dir():
        raise CheckpointError(f"{shown} has no checkpoints.")
    return Snapshot(read_archive(path), None, {"format": "state dict"})
