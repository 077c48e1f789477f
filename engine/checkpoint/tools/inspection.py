"""The commands that only read: `ls`, `inspect`, `verify` and `diff`.

Each returns a report of plain data, which the command line prints as a table or as JSON. They take no lock, so a run
may be saving and pruning in the same folder meanwhile. A checkpoint that vanishes for that reason is not called
damaged.
"""

from __future__ import annotations

import contextlib
import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...errors import CheckpointError, DamagedCheckpointError
from ...storage.checksum import raw_bytes
from ...storage.location import Location
from ...trees import dotted, leaves
from ..foreign.keys import without_wrappers
from ..foreign.unpickling import unpickle
from ..format.encoding import decode
from ..format.manifest import ALL, COUNTERS, SUFFIX, Manifest
from ..format.shards import whole
from ..history import catalog, commit, retention
from ..history.catalog import CheckpointRef, Listing
from ..loading import CONVERTED, LoadedCheckpoint
from ..processor import CheckpointProcessor
from ..snapshot import Snapshot
from .contents import is_tensor, memory_of, needs_processor, open_checkpoint, open_found, shards_elsewhere, tied_names

# ls


def list_run(name: str) -> dict[str, Any]:
    """List the run in the folder or at the URL `name`, from its manifests alone.

    The report has the `checkpoints` in the order of training, each with why it is `kept` and its `aliases`, and a
    message for each one that is `damaged`, and the run's `time_use`. Raises CheckpointError if `name` is no folder.
    """
    folder = Location.parse(name)
    if not folder.is_dir():
        raise CheckpointError(f"{folder} is not a run's folder. For one checkpoint, use engine inspect.")
    listing = catalog.scan_run(folder)
    reasons = _reasons(listing.stored)
    aliases = catalog.aliased(listing, folder)
    rows = []
    time_use: dict[str, float] = {}  # As of the furthest checkpoint.
    damaged = [str(error) for error in listing.broken.values()]
    for entry in sorted(listing.stored, key=lambda entry: entry.progress):
        try:
            manifest = entry.manifest()
        except DamagedCheckpointError as error:
            if (entry.prefix + SUFFIX).is_file():  # Else a run that is under way has just pruned it.
                damaged.append(str(error))
            continue
        time_use = manifest.time_use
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
    return {"run": str(folder), "checkpoints": rows, "damaged": damaged, "time_use": time_use}


def _reasons(stored: list[CheckpointRef]) -> dict[CheckpointRef, str]:
    """Why each checkpoint is kept, in words. Each run in the folder has its own retention."""
    reasons = {}
    for run_id in {entry.summary.run_id for entry in stored}:
        run = [entry for entry in stored if entry.summary.run_id == run_id]
        surplus = set(retention.surplus(run))
        for name, series in retention.by_series(run).items():
            keep = max(series, key=lambda entry: entry.serial).policy.keep
            places = "all" if keep == ALL else keep
            for place, entry in enumerate(retention.ranked(series), 1):
                policy = entry.policy
                if entry in surplus:
                    reasons[entry] = "until the next pruning"
                elif name.startswith(retention.NAMED):
                    reasons[entry] = "named"
                elif name == retention.RECOVERY:
                    reasons[entry] = "recovery, until the next resumable save"
                elif name == retention.ANCHORS:
                    reasons[entry] = f"for RollbackHook, recent {place} of {keep}"
                elif policy.score is not None:
                    reasons[entry] = f"best {place} of {places} by {policy.rule} {policy.metric_key or 'score'}"
                elif policy.permanent:
                    reasons[entry] = "for good (keep_every)"
                else:
                    reasons[entry] = "all are kept" if keep == ALL else f"recent {place} of {keep}"
    return reasons


# inspect


def inspect(name: str, processor: CheckpointProcessor | None = None) -> dict[str, Any]:
    """Report what the checkpoint `name` holds: its counters, metrics and files, its tensors' shapes, and its parts.

    Local tensors are mapped, and their values are never read. If it needs a `processor` and none is given, the report
    has only what the manifest says, and a note.
    """
    return catalog.read_located(Location.parse(name), lambda found: _inspect(found, processor))


def _inspect(found: CheckpointRef | Location, processor: CheckpointProcessor | None) -> dict[str, Any]:
    """The report on one of our checkpoints, or on a file without a manifest."""
    if isinstance(found, CheckpointRef):
        manifest = found.manifest()
        report = {"checkpoint": str(found), **_from_manifest(manifest)}
        reason = needs_processor(manifest) if processor is None else None
        if reason:
            return {**report, "notes": [f"It {reason}. To list its tensors, pass --processor."]}
        return {**report, **_from_content(open_found(found, processor, True, verify=False).snapshot), "notes": []}
    snapshot = open_found(found, processor, True, verify=False).snapshot
    meta = snapshot.meta
    return {
        "checkpoint": str(found),
        "format": meta["format"],
        "resumable": snapshot.trainer_state is not None,
        "counters": {key: meta[key] for key in COUNTERS if key in meta},
        "metrics": meta["metrics"],
        "files": [{"name": Path(path).name, "size": Path(path).stat().st_size} for path in meta["paths"]],
        **_from_content(snapshot),
        "notes": meta["warnings"],
    }


def _from_manifest(manifest: Manifest) -> dict[str, Any]:
    """The part of a report that needs no other file."""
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
    """The part of a report that is about the tensors and the trainer state. Tied tensors count once in `values`."""
    weights = {key: value for key, value in snapshot.model.items() if is_tensor(value)}
    tensors = {
        key: {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
        for key, value in weights.items()
    }
    tied = tied_names({key: memory_of(value) for key, value in weights.items()})
    for key, first in tied.items():
        tensors[key]["tied_to"] = first
    state = snapshot.trainer_state or {}
    optimizers = {
        name: {"type": each.get("type"), "lr": [_rate(group) for group in each["param_groups"]]}
        for name, each in state.get("optimizers", {}).items()
        if each["param_groups"]
    }
    return {
        "tensors": tensors,
        "values": sum(math.prod(value.shape) for key, value in weights.items() if key not in tied),
        "optimizers": optimizers,
        **{part: list(state.get(part, {})) for part in ("schedulers", "scalers", "hooks", "objects")},
        "attributes": list(_attributes_in(state)),
        "left_out_attributes": list(state.get("plain", {}).get("left_out", ())),
        "rng_ranks": sum("rng" in part for part in state.get("ranks") or ()),
        "moving_average": bool(state.get("raw_weights")),
    }


def _attributes_in(state: Mapping[str, Any]) -> dict[str, Any]:
    """The plain state of rank 0: by name, each attribute or container that training has changed, as it is packed."""
    return {name: entry.get("value") for name, entry in state.get("plain", {}).get("entries", {}).items()}


def _rate(group: dict[str, Any]) -> float | None:
    """A group's learning rate. An optimizer that sets its own steps, as Hugging Face's Adafactor can, has none."""
    rate = decode(group.get("lr"))
    return None if rate is None else float(rate)


# verify


def verify(name: str) -> dict[str, Any]:
    """Check every checksum of the checkpoint `name`, or of all checkpoints if it names a run.

    The report says whether all is `ok`, and has the `problems` of each of the `checkpoints`. A file without a manifest
    can only be opened. Raises CheckpointError if there is nothing to check.
    """
    target = Location.parse(name)
    is_run = target.is_dir() and not (target + SUFFIX).is_file()
    listing = catalog.scan_run(target) if is_run else Listing()
    results = [_result(prefix, [str(error)]) for prefix, error in listing.broken.items()]
    results += [_result(file, [f"{file} has lost its manifest."]) for file in listing.orphans if _is_ours(file)]
    stored = sorted(listing.stored, key=lambda entry: entry.progress)
    if not stored and not results:
        try:
            found = catalog.locate(target)
            if isinstance(found, CheckpointRef):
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


def _problems(entry: CheckpointRef) -> list[str]:
    """A message for each file of `entry` that is missing or damaged. Remote files are downloaded one at a time."""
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
    advice = shards_elsewhere(entry) if problems else None
    if advice:
        return [*(problem for problem in problems if not advice.startswith(problem)), advice]
    return problems


def _is_ours(state_file: Location) -> bool:
    """Whether a state file without a manifest is one of ours, and has lost it.

    ModelScope's files have the same ending. And the manifest may be yet to come, during a commit or an upload.
    """
    if state_file.scheme or any((state_file.parent.local / commit.STAGING).glob(f"*{SUFFIX}")):
        return False
    with contextlib.suppress(CheckpointError, OSError):
        content = unpickle(state_file.local, str(state_file), verify=False)
        return isinstance(content, dict) and {"counters", "ranks"} <= content.keys()
    return False


# diff

# The parts of a trainer's state that are compared. The rest holds times, or repeats the config.
_STATE = ("optimizers", "schedulers", "scalers", "hooks", "objects", "raw_weights")
SECTIONS = ("counters", "settings", "metrics", "tensors", "state", "attributes")


def diff(a: str, b: str, processor: CheckpointProcessor | None = None) -> dict[str, Any]:
    """Compare the checkpoints `a` and `b`, which may be ours or another trainer's.

    The report says whether they are the `same`, and has the differences by key for each of the `SECTIONS`. Trainer
    state is compared only if both have it. `attributes` don't decide, since timers and logs are among them.
    """
    both = [open_checkpoint(name, processor) for name in (a, b)]
    first, second = (_sections(loaded) for loaded in both)
    found = {name: _compare(first[name], second[name]) if name in first and name in second else {} for name in SECTIONS}
    if ("state" in first) != ("state" in second):
        found["state"] = {"trainer_state": {"only_in": "a" if "state" in first else "b"}}
    is_same = not any(found[name] for name in SECTIONS if name != "attributes")
    return {"a": str(both[0].location), "b": str(both[1].location), "same": is_same, **found}


def _sections(loaded: LoadedCheckpoint) -> dict[str, dict[str, Any]]:
    """What is compared of a checkpoint: for each section, its values under dotted keys."""
    state = loaded.snapshot.trainer_state
    meta = loaded.snapshot.meta
    config = meta.get("config", {})
    # A manifest has 0 for a counter that a converted file lacked.
    counters = (state or {}).get("counters", {}) if CONVERTED in config else meta
    settings = {key: value for key, value in config.items() if key != CONVERTED}
    if isinstance(settings.get("train"), Mapping):  # Two runs always have two folders.
        settings["train"] = {key: value for key, value in settings["train"].items() if key != "work_dir"}
    sections = {
        "counters": {key: counters[key] for key in COUNTERS if key in counters},
        "settings": settings,
        "metrics": meta["metrics"],
        "tensors": loaded.snapshot.model if loaded.stored else without_wrappers(loaded.snapshot.model)[0],
    }
    if state is not None:
        streams = [part.get("rng", {}) for part in state.get("ranks") or ()]
        sections["state"] = {**{part: state.get(part, {}) for part in _STATE}, "rng": streams}
        sections["attributes"] = _attributes_in(state)
    return {name: {dotted(path): leaf for path, leaf in leaves(decode(tree))} for name, tree in sections.items()}


def _compare(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that only one side has, or whose values differ, each with how."""
    found = {}
    for key in {**a, **b}:
        if key not in a or key not in b:
            side, value = ("a", a[key]) if key in a else ("b", b[key])
            found[key] = {"only_in": side, side: _shown(value)}
        elif difference := _difference(whole(a[key]), whole(b[key])):
            found[key] = difference
    return found


def _difference(a: Any, b: Any) -> dict[str, Any] | None:
    """How two values differ, or None if they don't. Tensors are compared by their bits, so NaN equals itself."""
    shown = {"a": _shown(a), "b": _shown(b)}
    if repr(shown["a"]) != repr(shown["b"]):
        return None if shown["a"] == shown["b"] else shown
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return None if a.tobytes() == b.tobytes() else shown
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return None
    a, b = (each.dequantize() if each.is_quantized else each.to_dense() for each in (a, b))
    if np.array_equal(raw_bytes(a), raw_bytes(b)):
        return None
    wide = torch.complex128 if a.is_complex() else torch.float64
    # In pieces, so that the wide copies stay small. Equal infinities differ by 0, and not by NaN.
    pieces = [(piece.to(wide) for piece in each.reshape(-1).split(2**20)) for each in (a, b)]
    gaps = [torch.where(x == y, 0, x - y).abs().max() for x, y in zip(*pieces, strict=True)]
    return {"max_abs_diff": torch.stack(gaps).max().item()}


def _shown(value: Any) -> Any:
    """A value as a report has it. Of a tensor or an array, that is its type and shape."""
    if is_tensor(value) or isinstance(value, np.ndarray):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return value.item() if isinstance(value, np.generic) else value
