"""What `inspect` shows: the content of a checkpoint, without its tensors' values."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from ...storage.location import Location
from ..format.encoding import decode
from ..format.manifest import COUNTERS, Manifest
from ..history import catalog
from ..history.catalog import CheckpointRef
from ..loading import CONVERTED
from ..processor import CheckpointProcessor
from ..snapshot import Snapshot
from .contents import is_tensor, memory_of, needs_processor, open_found


def inspect(name: str, processor: CheckpointProcessor | None = None) -> dict[str, Any]:
    """What a checkpoint holds. Local tensors are mapped, and their values are never read."""
    return catalog.read_located(Location.parse(name), lambda found: _inspect(found, processor))


def _inspect(found: CheckpointRef | Location, processor: CheckpointProcessor | None) -> dict[str, Any]:
    if isinstance(found, CheckpointRef):
        manifest = found.manifest()
        report = {"checkpoint": str(found), **_from_manifest(manifest)}
        if processor is None and (reason := needs_processor(manifest)):
            return {**report, "notes": [f"It {reason}. To list its tensors, pass --processor."]}
        return {**report, **_from_content(open_found(found, processor, True, verify=False).snapshot), "notes": []}
    loaded = open_found(found, processor, True, verify=False)
    meta = loaded.snapshot.meta
    return {
        "checkpoint": str(found),
        "format": meta["format"],
        "resumable": loaded.snapshot.trainer_state is not None,
        "counters": {key: meta[key] for key in COUNTERS if key in meta},
        "metrics": meta["metrics"],
        "files": [{"name": Path(path).name, "size": Path(path).stat().st_size} for path in meta["paths"]],
        **_from_content(loaded.snapshot),
        "notes": meta["warnings"],
    }


def _from_manifest(manifest: Manifest) -> dict[str, Any]:
    source = f", converted from {manifest.config[CONVERTED]['format']}" if CONVERTED in manifest.config else ""
    as_they_are = ("time", "engine_version", "torch_version", "run_id", "resumable", "shards", "base", "metrics")
    return {
        "format": f"trainer-engine {manifest.format}{source}",
        **{key: getattr(manifest, key) for key in as_they_are},
        "counters": {key: getattr(manifest, key) for key in COUNTERS},
        "files": [record.model_dump() for record in manifest.files],
        "config": manifest.config,
    }


def _from_content(snapshot: Snapshot) -> dict[str, Any]:
    tensors, values = {}, 0
    first_names: dict[Any, str] = {}
    for key, value in snapshot.model.items():
        if is_tensor(value):
            tensors[key] = {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
            if (first := first_names.setdefault(memory_of(value), key)) != key:
                tensors[key]["tied_to"] = first
            else:
                values += math.prod(value.shape)
    state = snapshot.trainer_state or {}
    optimizers = {
        name: {"type": each.get("type"), "lr": [_rate(group) for group in groups]}
        for name, each in state.get("optimizers", {}).items()
        if (groups := each["param_groups"])
    }
    return {
        "tensors": tensors,
        "values": values,
        "optimizers": optimizers,
        **{part: list(state.get(part, {})) for part in ("schedulers", "scalers", "hooks", "objects")},
        "rng_ranks": sum("rng" in part for part in state.get("ranks") or ()),
        "moving_average": bool(state.get("raw_weights")),
    }


def _rate(group: dict[str, Any]) -> float | None:
    """An optimizer that sets its own steps, as Hugging Face's Adafactor can, has none."""
    return None if (rate := decode(group.get("lr"))) is None else float(rate)
