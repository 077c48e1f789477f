"""What `ls` shows: a run's checkpoints, and why each is kept."""

from __future__ import annotations

from typing import Any

from ...errors import CheckpointError, DamagedCheckpointError
from ...storage.location import Location
from ..format.manifest import ALL, COUNTERS, SUFFIX
from ..history import catalog, retention
from ..history.catalog import CheckpointRef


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


def _reasons(stored: list[CheckpointRef]) -> dict[CheckpointRef, str]:
    """Why each is kept. Each run in the folder has its own retention."""
    reasons = {}
    for run_id in {entry.summary.run_id for entry in stored}:
        run = [entry for entry in stored if entry.summary.run_id == run_id]
        surplus = set(retention.surplus(run))
        for name, series in retention.by_series(run).items():
            keep = max(series, key=lambda entry: entry.serial).policy.keep
            for place, entry in enumerate(retention.ranked(series), 1):
                policy, places = entry.policy, "all" if keep == ALL else keep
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
