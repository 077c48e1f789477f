"""Turns any checkpoint that we can read into a committed one of our own format, with each tensor in one piece.

There is no model to fit another trainer's keys to. So the manifest notes what is known of the source, and a later load
finishes the job as it would for the file itself.
"""

from __future__ import annotations

import contextlib
import logging
import tempfile
import uuid
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import torch

from ...errors import CheckpointError, DamagedCheckpointError
from ...storage import disk
from ...storage.location import Location
from ..foreign.keys import without_wrappers
from ..format.encoding import encode
from ..format.manifest import COUNTERS, MODEL_SUFFIX, STATE_SUFFIX, SUFFIX, Manifest, parse_manifest
from ..history import commit, naming
from ..history.catalog import CheckpointRef
from ..history.folders import RunFolders
from ..history.request import SaveRequest
from ..loading import CONVERTED, LoadedCheckpoint
from ..processor import CheckpointProcessor, Codec
from ..snapshot import Snapshot
from .contents import check_targets, gathered, names_folder, open_checkpoint


def convert(
    source: str, out: str, *, force: bool = False, processor: CheckpointProcessor | None = None
) -> dict[str, Any]:
    """Rewrite the checkpoint `source` as weights, trainer state and a manifest.

    Args:
        source: A path or a URL.
        out: The new checkpoint's prefix, or a folder in which it keeps the name of `source`.
        force: Whether to replace an output that exists. An input is never replaced.
        processor: The user's processor, if one saved `source`.

    Returns:
        A report with the new `checkpoint`, its `files` and `counters`, and whether it is `resumable`.

    Raises:
        CheckpointError: If the source can't be read, or the output can't be written.
    """
    loaded = open_checkpoint(source, processor)
    target = Location.parse(out)
    if names_folder(out, target):
        target /= _name_like(loaded)
    target = target.parent / naming.check_name(target.name)
    snapshot, manifest = _converted(loaded, target.name)
    suffixes = dict.fromkeys([SUFFIX, MODEL_SUFFIX, STATE_SUFFIX, *_suffixes_at(target)])
    check_targets([target + suffix for suffix in suffixes], [loaded], force)
    with disk.writing(target, CheckpointError):
        if not target.scheme:
            _commit(snapshot, manifest, target.parent.local)
        else:
            with tempfile.TemporaryDirectory(prefix="engine-") as scratch:
                _commit(snapshot, manifest, Path(scratch))
                for old in filter(Location.is_file, (target + suffix for suffix in suffixes)):
                    old.remove()
                for suffix in (*manifest.suffixes(), SUFFIX):  # The manifest comes last, and commits the rest.
                    (target + suffix).write(Path(scratch) / (target.name + suffix), may_draw=True)
    return {
        "checkpoint": str(target),
        "source": str(loaded.location),
        "resumable": manifest.resumable,
        "counters": (snapshot.trainer_state or {}).get("counters", {}),
        "files": [str(target + suffix) for suffix in (*manifest.suffixes(), SUFFIX)],
    }


def _name_like(loaded: LoadedCheckpoint) -> str:
    """The source's name without its ending. `latest` and `best` are taken, since they are aliases in a run's folder."""
    if loaded.stored is not None:
        return loaded.location.name
    name = Path(loaded.snapshot.meta["paths"][0]).name.removesuffix(".index.json")
    stem = name.rpartition(".")[0] or name
    return f"converted_{stem}" if stem in ("latest", "best") else stem


def _converted(loaded: LoadedCheckpoint, name: str) -> tuple[Snapshot, Manifest]:
    """The content and the manifest of the new checkpoint, which is the only one of a run of its own."""
    meta = loaded.snapshot.meta
    model = loaded.snapshot.model
    if loaded.stored is None:
        model, prefix = without_wrappers(model)
        source = {key: meta[key] for key in ("format", "model_name", "hugging_face")}
        kept: dict[str, Any] = {"config": {CONVERTED: {"source": str(loaded.location), **source, "prefix": prefix}}}
    else:
        kept = {key: meta[key] for key in ("config", "base", "origin", "pretrained")}
    state = loaded.snapshot.trainer_state
    manifest = Manifest(
        format=(state or {}).get("format", 1),
        name=name,
        run_id=uuid.uuid4().hex,
        serial=1,
        time=datetime.now(timezone.utc).isoformat(timespec="microseconds"),
        torch_version=str(torch.__version__),
        resumable=state is not None,
        policy=SaveRequest(name=name).policy,
        metrics=meta["metrics"],
        **({"iter": meta.get("updates", 0)} | {key: meta[key] for key in COUNTERS if key in meta}),
        **kept,
    )
    model, state = encode(gathered([model, state]))
    return Snapshot(model, state), manifest


def _suffixes_at(prefix: Location) -> list[str]:
    """The endings of the files of the checkpoint at `prefix`. There are none if it has no sound manifest."""
    file = prefix + SUFFIX
    with contextlib.suppress(FileNotFoundError, DamagedCheckpointError):
        if file.is_file():
            return list(parse_manifest(file.read(), file).suffixes())
    return []


def _commit(snapshot: Snapshot, manifest: Manifest, folder: Path) -> None:
    """Write the checkpoint into a local folder, under that folder's lock, as a run would.

    What is in the way goes only once the new files are on the disk.
    """
    folders = RunFolders(Location(str(folder)), [], logging.getLogger("engine"))
    try:
        staged = commit.staging_prefix(folder, manifest.name)
        manifest.files = Codec(CheckpointProcessor()).write(snapshot, staged, check=lambda: None)
        if _suffixes_at(Location(str(folder / manifest.name))):
            commit.delete(CheckpointRef(Location(str(folder)), manifest.name, manifest))
        for suffix in (SUFFIX, MODEL_SUFFIX, STATE_SUFFIX):
            (folder / (manifest.name + suffix)).unlink(missing_ok=True)
        commit.commit(folder, manifest)
    finally:
        folders.close()
