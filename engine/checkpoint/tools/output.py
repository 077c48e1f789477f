"""Where `convert` and `export` write: never over an input, and over anything else only when told to."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from ...errors import CheckpointError
from ...storage import disk
from ...storage.location import Location
from ..format.manifest import SUFFIX, Manifest
from ..loading import LoadedCheckpoint


def check_targets(targets: Iterable[Location], inputs: Iterable[LoadedCheckpoint], force: bool) -> None:
    """Raise CheckpointError if one of `targets` is a file of the `inputs` or a folder, or exists without `force`."""
    sources = {file.absolute() for loaded in inputs for file in _files_of(loaded)}
    present = [file for file in targets if file.is_file() or (not file.scheme and os.path.lexists(file.path))]
    for file in present:
        if file.absolute() in sources:
            raise CheckpointError(f"{file} is an input, which is never changed. Choose another output.")
        if not file.scheme and file.is_dir():
            raise CheckpointError(f"{file} is a folder. Choose another output.")
    if present and not force:
        raise CheckpointError(f"{present[0]} exists. Choose another output, or pass --force to replace it.")


def names_folder(text: str, location: Location) -> bool:
    """Whether the argument `text`, which was parsed as `location`, means a folder. It need not exist yet."""
    return text.endswith(("/", os.sep)) or location.is_dir()


@contextlib.contextmanager
def draft_of(target: Location) -> Iterator[Path]:
    """Gives a local file to write, which is renamed or uploaded to `target` once it is whole."""
    if target.scheme:
        with tempfile.TemporaryDirectory(prefix="engine-") as scratch:
            draft = Path(scratch, "draft")
            yield draft
            target.write(draft, may_draw=True)
    else:
        target.parent.local.mkdir(parents=True, exist_ok=True)
        with disk.replacing(target.local) as draft:
            yield draft


def _files_of(loaded: LoadedCheckpoint) -> list[Location]:
    """All files that a checkpoint consists of."""
    location = loaded.location
    if loaded.stored is not None:
        suffixes = Manifest.model_validate(loaded.snapshot.meta).suffixes()  # A run may have pruned it since.
        return [location + suffix for suffix in (SUFFIX, *suffixes)]
    folder = location if location.is_dir() else location.parent
    return [folder / Path(path).name for path in loaded.snapshot.meta["paths"]]
