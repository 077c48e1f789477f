"""What `verify` finds: the damage in a checkpoint or a run."""

from __future__ import annotations

import contextlib
import tempfile
from pathlib import Path
from typing import Any

from ...errors import CheckpointError, DamagedCheckpointError
from ...storage.location import Location
from ..foreign.unpickling import unpickle
from ..format.manifest import SUFFIX
from ..history import catalog, commit
from ..history.catalog import CheckpointRef, Listing
from .contents import open_checkpoint, shards_elsewhere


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
            if isinstance(found := catalog.locate(target), CheckpointRef):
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
    if problems and (advice := shards_elsewhere(entry)):
        return [*(problem for problem in problems if not advice.startswith(problem)), advice]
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
