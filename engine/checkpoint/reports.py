"""What `ls`, `inspect` and `verify` find, as plain values."""

from __future__ import annotations

import contextlib
import math
import tempfile
from pathlib import Path
from typing import Any

from ..errors import CheckpointError, DamagedCheckpointError
from . import catalog, commit, retention
from .catalog import Listing, Stored
from .contents import COUNTERS, is_tensor, memory_of, needs_processor, open_checkpoint
from .foreign.unpickling import unpickle
from .location import Location
from .manifest import SUFFIX, Manifest
from .plain import decode
from .processor import CheckpointProcessor
from .reading import CONVERTED
from .snapshot import Snapshot


def list_run(name: str) -> dict[str, Any]:
    """The checkpoints in the order of training."""
    folder = Location.parse(name)
    if not folder.is_dir():
        raise CheckpointError(f"{folder} is not a run's folder. For one checkpoint, use engine inspect.")
    listing = catalog.scan_run(folder)
    reasons = _reasons(listing.stored)
    aliases = {"latest": catalog.latest(listing.stored), "best": retention.best(listing.stored)}
    rows, damaged = [], [str(error) for error in listing.broken.values()]
    for entry in sorted(listing.stored, key=lambda entry: entry.progress):
        try:
            manifest = entry.manifest()
        except DamagedCheckpointError as error:
            if (entry.prefix + SUFFIX).is_file():  # Else a run that is under way has just pruned it.
                damaged.append(str(error))
            continue
        rows.append(
            {
                "name": entry.name if manifest.save_dir == "." else f"{manifest.save_dir}/{entry.name}",
                "path": str(entry),
                **{key: getattr(manifest, key) for key in (*COUNTERS, "metrics", "time", "resumable")},
                "size": sum(record.size for record in manifest.files),
                "kept": reasons[entry],
                "aliases": [alias for alias, meant in aliases.items() if meant is entry],
            }
        )
    return {"run": str(folder), "checkpoints": rows, "damaged": damaged}


def _reasons(stored: list[Stored]) -> dict[Stored, str]:
    """Why each is kept. Each run in the folder has its own retention."""
    reasons = {}
    for run_id in {entry.summary.run_id for entry in stored}:
        run = [entry for entry in stored if entry.summary.run_id == run_id]
        surplus = set(retention.surplus(run))
        for name, series in retention.by_series(run).items():
            keep = max(series, key=lambda entry: entry.serial).policy.keep
            for place, entry in enumerate(retention.ranked(series), 1):
                policy, places = entry.policy, "all" if keep == retention.ALL else keep
                if entry in surplus:
                    reasons[entry] = "until the next pruning"
                elif name.startswith(retention.NAMED):
                    reasons[entry] = "named"
                elif name == retention.RECOVERY:
                    reasons[entry] = "recovery, until the next resumable save"
                elif policy.score is not None:
                    reasons[entry] = f"best {place} of {places} by {policy.rule} {policy.metric_key or 'score'}"
                elif policy.permanent:
                    reasons[entry] = "for good (keep_every)"
                else:
                    reasons[entry] = "all are kept" if keep == retention.ALL else f"recent {place} of {keep}"
    return reasons


def inspect(name: str, processor: CheckpointProcessor | None = None) -> dict[str, Any]:
    """What a checkpoint holds. Local tensors are mapped, and their values are never read."""
    found = catalog.locate(Location.parse(name))
    if isinstance(found, Stored):
        manifest = found.manifest()
        report = {"checkpoint": str(found), **_from_manifest(manifest)}
        if processor is None and (reason := needs_processor(manifest)):
            return {**report, "notes": [f"It {reason}. To list its tensors, pass --processor."]}
        return {**report, **_from_content(open_checkpoint(name, processor, verify=False).snapshot), "notes": []}
    loaded = open_checkpoint(name, processor, verify=False)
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
        name: {"type": each.get("type"), "lr": [float(decode(group.get("lr", math.nan))) for group in groups]}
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


def verify(name: str) -> dict[str, Any]:
    """Check one checkpoint, or all of a run."""
    target = Location.parse(name)
    is_run = target.is_dir() and not (target + SUFFIX).is_file()
    listing = catalog.scan_run(target) if is_run else Listing()
    results = [_result(prefix, [str(error)]) for prefix, error in listing.broken.items()]
    results += [_result(file, [f"{file} has lost its manifest."]) for file in listing.orphans if _is_ours(file)]
    stored = sorted(listing.stored, key=lambda entry: entry.progress)
    if not stored and not results:
        try:
            if isinstance(found := catalog.locate(target), Stored):
                stored = [found]
            else:
                kind = open_checkpoint(name, None).snapshot.meta["format"]
                note = f"{kind}, without a manifest: it opens, and only checksums inside torch's archives were checked."
                results.append({**_result(found, []), "note": note})
        except DamagedCheckpointError as error:
            results.append(_result(target, [str(error)]))
    for entry in stored:
        problems = _problems(entry)
        if not problems or (entry.prefix + SUFFIX).is_file():  # Else a run that is under way has just pruned it.
            results.append(_result(entry.prefix, problems))
    return {"ok": all(result["ok"] for result in results), "checkpoints": results}


def _result(location: Location, problems: list[str]) -> dict[str, Any]:
    return {"checkpoint": str(location), "ok": not problems, "problems": problems}


def _problems(entry: Stored) -> list[str]:
    try:
        records = entry.manifest().suffixes()
    except DamagedCheckpointError as error:
        return [str(error)]
    problems = []
    for suffix, record in records.items():
        try:
            if entry.folder.scheme:
                with tempfile.TemporaryDirectory(prefix="engine-") as scratch:
                    commit.fetch(entry.prefix, Path(scratch) / "copy", {suffix: record})
            else:
                commit.verify((entry.prefix + suffix).local, record)
        except DamagedCheckpointError as error:
            problems.append(str(error))
    return problems


def _is_ours(state_file: Location) -> bool:
    """ModelScope's files have the same ending. At a URL, one without a manifest may be an upload under way."""
    is_being_committed = not state_file.scheme and any((state_file.parent.local / commit.STAGING).glob(f"*{SUFFIX}"))
    if state_file.scheme or is_being_committed:
        return False
    with contextlib.suppress(CheckpointError, OSError):
        content = unpickle(state_file.local, str(state_file), verify=False)
        return isinstance(content, dict) and {"counters", "ranks"} <= content.keys()
    return False
