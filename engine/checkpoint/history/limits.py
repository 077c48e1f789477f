"""The limits that a run has had over time.

A resume may extend a run, and a schedule that spans the run then takes another course. So to train an iteration again,
one needs the limits of that time. Every manifest has all of them so far, since earlier checkpoints may be pruned.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..format.manifest import LimitHistory, Manifest

LIMITS = ("max_epochs", "max_iters", "max_updates")


def followed_by(earlier: LimitHistory, later: LimitHistory) -> LimitHistory:
    """Join two histories, so that no entry repeats the one before. Where they overlap, `later` counts."""
    joined = list(earlier)
    for since, limits in later:
        joined = [entry for entry in joined if entry[0] < since]
        if not joined or joined[-1][1] != limits:
            joined.append((since, limits))
    return tuple(joined)


def limits_in(config: Mapping[str, Any], since: int) -> LimitHistory:
    """Those of a stored config, in force after the iteration `since`. Empty if they are not given as numbers."""
    train = config.get("train")
    limits = {key: train.get(key) if isinstance(train, Mapping) else None for key in LIMITS}
    given = [limit for limit in limits.values() if limit is not None]
    return ((since, limits),) if given and all(type(limit) is int for limit in given) else ()


def limits_of(manifest: Manifest, since: int = 0) -> LimitHistory:
    """Those up to a checkpoint. One that does not list them has its config's, which count as in force after `since`."""
    return manifest.limits or limits_in(manifest.config, since)
