"""Turns any checkpoint that we can read into a committed one of our own format."""

from __future__ import annotations

import contextlib
import logging
import os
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
from ..processor import CheckpointProcessor, StandardWriter
from ..snapshot import Snapshot
from . import output
from .contents import gathered, open_checkpoint


def convert(
    source: str, out: str, *, force: bool = False, processor: CheckpointProcessor | None = None
) -> dict[str, Any]:
    """`out` is the new checkpoint's prefix, or a folder in which it keeps the name of `source`."""
    loaded = open_checkpoint(source, processor)
    target = Location.parse(out)
    if output.names_folder(out, target):
        target /= _name_like(loaded)
    target = target.parent / naming.check_name(target.name)
    snapshot, manifest = _converted(loaded, target.name)
    suffixes = dict.fromkeys([SUFFIX, MODEL_SUFFIX, STATE_SUFFIX, *_suffixes_at(target)])
    output.check_targets([target + suffix for suffix in suffixes], [loaded], force)
    with disk.writing(target, CheckpointError):
        if not target.scheme:
            _commit(snapshot, manifest, target.parent.local)
        else:
            with tempfile.TemporaryDirectory(prefix="engine-") as scratch:
                _commit(snapshot, manifest, Path(scratch))
                with target.reaching():
                    for old in filter(Location.is_file, (target + suffix for suffix in suffixes)):
                        target.fs.rm_file(old.path)
                for suffix in (*manifest.suffixes(), SUFFIX):
                    (target + suffix).write(Path(scratch) / (target.name + suffix), may_draw=True)
    state = snapshot.trainer_state or {}
    return {
        "checkpoint": str(target),
        "source": str(loaded.location),
        "resumable": manifest.resumable,
        "counters": state.get("counters", {}),
        "files": [str(target + suffix) for suffix in (*manifest.suffixes(), SUFFIX)],
    }


def _name_like(loaded: LoadedCheckpoint) -> str:
    if loaded.stored is not None:
        return loaded.location.name
    name = Path(loaded.snapshot.meta["paths"][0]).name.removesuffix(".index.json")
    stem = name.rpartition(".")[0] or name
    return f"converted_{stem}" if stem in ("latest", "best") else stem


def _converted(loaded: LoadedCheckpoint, name: str) -> tuple[Snapshot, Manifest]:
    meta, model = loaded.snapshot.meta, loaded.snapshot.model
    if loaded.stored is None:
        model, prefix = without_wrappers(model)
        source = {
            "source": str(loaded.location),
            **{key: meta[key] for key in ("format", "model_name", "hugging_face")},
        }
        kept: dict[str, Any] = {"config": {CONVERTED: {**source, "prefix": prefix}}}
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
    with contextlib.suppress(FileNotFoundError, DamagedCheckpointError):
        if (file := prefix + SUFFIX).is_file():
            return list(parse_manifest(file.read(), file).suffixes())
    return []


def _commit(snapshot: Snapshot, manifest: Manifest, folder: Path) -> None:
    """What is in the way goes only once the new files are on the disk."""
    folders = RunFolders(Location(str(folder)), logging.getLogger("engine"))
    folders.open([])
    try:
        staged = commit.staging_prefix(folder, manifest.name)
        manifest.files = StandardWriter().write(snapshot, staged, check=lambda: None)
        if _suffixes_at(Location(str(folder / manifest.name))):
            commit.delete(CheckpointRef(Location(str(folder)), manifest.name, manifest))
        for suffix in (SUFFIX, MODEL_SUFFIX, STATE_SUFFIX):
            if os.path.lexists(file := folder / (manifest.name + suffix)):
                file.unlink()
        commit.commit(folder, manifest)
    finally:
        folders.close()
