"""Opens any checkpoint on one process and without a model, as the commands on checkpoints do."""

from __future__ import annotations

import re
from typing import Any

import torch

from ...errors import CheckpointError, DamagedCheckpointError
from ...storage.location import Location
from ...trees import map_leaves
from ..foreign import read_foreign
from ..format.manifest import MODEL_SUFFIX, STATE_SUFFIX, Manifest
from ..format.pth_writer import identity
from ..format.shards import Scattered, whole
from ..history.catalog import CheckpointRef, read_located
from ..loading import LoadedCheckpoint, Reader, open_unverified
from ..processor import CheckpointProcessor

_OWN_SUFFIX = re.compile(rf"(_rank\d+)?({re.escape(MODEL_SUFFIX)}|{re.escape(STATE_SUFFIX)})")


def open_checkpoint(
    name: str, processor: CheckpointProcessor | None, *, load_all_state: bool = True, verify: bool = True
) -> LoadedCheckpoint:
    """Without `verify`, local tensors are mapped and not read."""
    return read_located(Location.parse(name), lambda found: open_found(found, processor, load_all_state, verify))


def open_found(
    found: CheckpointRef | Location, processor: CheckpointProcessor | None, load_all_state: bool, verify: bool
) -> LoadedCheckpoint:
    if isinstance(found, CheckpointRef) and processor is None and (reason := needs_processor(found.manifest())):
        raise CheckpointError(f"{found} {reason}. Name its class with --processor my_module.MyProcessor.")
    if isinstance(found, CheckpointRef) and (advice := shards_elsewhere(found)):
        raise DamagedCheckpointError(advice)
    processor = processor or CheckpointProcessor()
    location = found.prefix if isinstance(found, CheckpointRef) else found
    if verify or location.scheme:
        return Reader(processor).read(found, load_all_state)
    if isinstance(found, CheckpointRef):
        return LoadedCheckpoint(
            open_unverified(location.local, found.manifest(), processor, load_all_state), location, found
        )
    return LoadedCheckpoint(read_foreign(location.local, load_all_state, str(location), verify=False), location)


def shards_elsewhere(entry: CheckpointRef) -> str | None:
    """What to do about a folder that has one machine's shards alone."""
    if entry.folder.scheme or not (manifest := entry.manifest()).shards:
        return None
    settings = manifest.config.get("train", {}).get("checkpoint")
    mirror = settings.get("mirror") if isinstance(settings, dict) else None
    files = (entry.prefix + suffix for suffix in manifest.suffixes() if not suffix.endswith(STATE_SUFFIX))
    if not isinstance(mirror, dict) or (absent := next((file for file in files if not file.is_file()), None)) is None:
        return None
    return (
        f"{absent} is missing. If the run's machines shared no disk, only its mirror has all the shards: "
        f"name the checkpoint in {mirror.get('url')}."
    )


def needs_processor(manifest: Manifest) -> str | None:
    """Why the default processor can't be trusted to read it. A manifest is data, so what it names is not imported."""
    settings = manifest.config.get("train", {}).get("checkpoint")
    if isinstance(settings, dict) and (spec := settings.get("processor")):
        return f"was saved by the CheckpointProcessor {spec.get('type') if isinstance(spec, dict) else spec}"
    if not all(map(_OWN_SUFFIX.fullmatch, manifest.suffixes())):
        return "was saved by a custom CheckpointProcessor"
    return None


def is_tensor(value: Any) -> bool:
    return isinstance(value, (torch.Tensor, Scattered))


def memory_of(value: Any) -> Any:
    """Equal for saved tensors that are tied."""
    if isinstance(value, Scattered):
        return value.shape, identity(next(value.pieces())["data"])
    return identity(value)


def gathered(tree: Any) -> Any:
    """`tree` with each sharded tensor in one piece. Tied ones stay tied."""
    made: dict[Any, Any] = {}

    def gather(leaf: Any) -> Any:
        if not isinstance(leaf, Scattered):
            return leaf
        if (key := memory_of(leaf)) not in made:
            made[key] = whole(leaf)
        return made[key]

    return map_leaves(gather, tree)
