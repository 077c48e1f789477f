"""What the commands on checkpoints share: opening their inputs, handling the tensors, and placing their outputs.

Any checkpoint opens on one process and without a model. A tensor that was saved in shards comes as a `Scattered`, and
is joined only where its values are needed. An output never replaces an input, and anything else only when told to.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from ...errors import CheckpointError, DamagedCheckpointError
from ...storage import disk
from ...storage.location import Location
from ...trees import map_leaves
from ..foreign import read_foreign
from ..format.manifest import FILE_SUFFIX, STATE_SUFFIX, SUFFIX, Manifest
from ..format.pth_writer import identity
from ..format.shards import Scattered, whole
from ..history.catalog import CheckpointRef, read_located
from ..loading import LoadedCheckpoint, Reader, open_unverified
from ..processor import CheckpointProcessor


def open_checkpoint(
    name: str, processor: CheckpointProcessor | None, *, load_all_state: bool = True
) -> LoadedCheckpoint:
    """Open whatever `name` means: a checkpoint of ours, a run's `latest` or `best`, or another trainer's file.

    Args:
        name: A path or a URL.
        processor: The user's processor, if one saved the checkpoint.
        load_all_state: Whether to read the trainer state too.

    Raises:
        CheckpointError: If it is missing or damaged, or needs a processor and none is given.
    """
    return read_located(Location.parse(name), lambda found: open_found(found, processor, load_all_state, verify=True))


def open_found(
    found: CheckpointRef | Location, processor: CheckpointProcessor | None, load_all_state: bool, verify: bool
) -> LoadedCheckpoint:
    """As `open_checkpoint`, for what `catalog.locate` has found."""
    if isinstance(found, CheckpointRef):
        reason = needs_processor(found.manifest()) if processor is None else None
        if reason:
            raise CheckpointError(f"{found} {reason}. Name its class with --processor my_module.MyProcessor.")
        if advice := shards_elsewhere(found):
            raise DamagedCheckpointError(advice)
    processor = processor or CheckpointProcessor()
    location = found.prefix if isinstance(found, CheckpointRef) else found
    if verify or location.scheme:
        return Reader(processor).read(found, load_all_state)
    if isinstance(found, CheckpointRef):
        snapshot = open_unverified(location.local, found.manifest(), processor, load_all_state)
        return LoadedCheckpoint(snapshot, location, found)
    return LoadedCheckpoint(read_foreign(location.local, load_all_state, str(location), verify=False), location)


def shards_elsewhere(entry: CheckpointRef) -> str | None:
    """Advice for a local checkpoint that lacks shards which its run's mirror may have. None for any other."""
    if entry.folder.scheme or not entry.manifest().shards:
        return None
    manifest = entry.manifest()
    mirror = _setting(manifest, "mirror")
    files = (entry.prefix + suffix for suffix in manifest.suffixes() if not suffix.endswith(STATE_SUFFIX))
    absent = next((file for file in files if not file.is_file()), None)
    if not isinstance(mirror, dict) or absent is None:
        return None
    return (
        f"{absent} is missing. If the run's machines shared no disk, only its mirror has all the shards: "
        f"name the checkpoint in {mirror.get('url')}."
    )


def needs_processor(manifest: Manifest) -> str | None:
    """Why the default processor can't be trusted to read this checkpoint, or None if it can.

    A manifest is data, so the class that it names is never imported. The user must name it.
    """
    spec = _setting(manifest, "processor")
    if spec:
        return f"was saved by the CheckpointProcessor {spec.get('type') if isinstance(spec, dict) else spec}"
    if not all(map(FILE_SUFFIX.fullmatch, manifest.suffixes())):
        return "was saved by a custom CheckpointProcessor"
    return None


def _setting(manifest: Manifest, key: str) -> Any:
    """What the saved run's config had under `train.checkpoint.<key>`."""
    settings = manifest.config.get("train", {}).get("checkpoint")
    return settings.get(key) if isinstance(settings, dict) else None


# Saved tensors, whole or in shards


def is_tensor(value: Any) -> bool:
    """Whether `value` is a saved tensor, in one piece or in shards."""
    return isinstance(value, (torch.Tensor, Scattered))


def memory_of(value: Any) -> Any:
    """A key that is equal for saved tensors that are tied."""
    if isinstance(value, Scattered):
        return value.shape, identity(next(value.pieces())["data"])
    return identity(value)


def tied_names(memories: dict[str, Any]) -> dict[str, str]:
    """Given `memory_of` each key: for each key that is tied to an earlier one, the first key of that tensor."""
    first_names = {memory: key for key, memory in reversed(memories.items())}
    return {key: first_names[memory] for key, memory in memories.items() if first_names[memory] != key}


def gathered(tree: Any) -> Any:
    """`tree` with each sharded tensor in one piece. Tied ones stay tied."""
    made: dict[Any, Any] = {}

    def gather(leaf: Any) -> Any:
        if not isinstance(leaf, Scattered):
            return leaf
        key = memory_of(leaf)
        if key not in made:
            made[key] = whole(leaf)
        return made[key]

    return map_leaves(gather, tree)


# Outputs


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
