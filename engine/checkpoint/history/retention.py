"""What to keep. Pure functions of what each checkpoint's manifest says of it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

from ..format.manifest import ALL, Policy

RECOVERY = "recovery"
ANCHORS = "RollbackHook"
NAMED = "name:"


class Kept(Protocol):
    """What retention needs to know of a checkpoint."""

    @property
    def policy(self) -> Policy: ...
    @property
    def serial(self) -> int:
        """Counts the points at which the run saved."""

    @property
    def resumable(self) -> bool: ...


K = TypeVar("K", bound=Kept)


def ranked(series: Sequence[K]) -> list[K]:
    """One series, with those to keep longest first. In a tie of scores the earlier one stays."""
    newest = max(series, key=lambda entry: entry.serial).policy
    if newest.score is None:
        return sorted(series, key=lambda entry: -entry.serial)
    sign = 1 if newest.rule == "min" else -1

    def key(entry: K) -> tuple[bool, float, int]:
        score = entry.policy.score
        return (True, 0, entry.serial) if score is None or math.isnan(score) else (False, sign * score, entry.serial)

    return sorted(series, key=key)


def surplus(entries: Iterable[K]) -> list[K]:
    """The checkpoints that no policy keeps. A series follows the policy of its newest member."""
    listed = list(entries)
    resumed_from = max((entry.serial for entry in listed if entry.resumable), default=0)
    dropped: list[K] = []
    for name, series in by_series(listed).items():
        keep = max(series, key=lambda entry: entry.serial).policy.keep
        if name == RECOVERY:
            dropped += [entry for entry in series if entry.serial < resumed_from]
        elif keep != ALL:
            dropped += [entry for entry in ranked(series)[keep:] if not entry.policy.permanent]
    return dropped


def prunable(entries: Sequence[K]) -> list[K]:
    """The surplus that can go now: what a resume from the newest resumable checkpoint would drop as well."""
    resumable = [entry for entry in entries if entry.resumable]
    if all(entry.policy.series == RECOVERY for entry in resumable):
        return surplus(entries)
    horizon = max(entry.serial for entry in resumable)
    return surplus(entry for entry in entries if entry.serial <= horizon)


def earns_place(policy: Policy, series: Iterable[Kept]) -> bool:
    """Whether a new checkpoint with a score would be kept."""
    assert policy.score is not None
    if math.isnan(policy.score):
        return False
    sign = 1 if policy.rule == "min" else -1
    scores = (entry.policy.score for entry in series)
    return policy.keep == ALL or sum(s is not None and sign * s <= sign * policy.score for s in scores) < policy.keep


def best(entries: Iterable[K]) -> K | None:
    """The best of the primary series, or else of the first one that has scores."""
    scored = sorted((entry for entry in entries if entry.policy.score is not None), key=lambda entry: entry.serial)
    if not scored:
        return None
    leader = next((entry for entry in reversed(scored) if entry.policy.primary), scored[0])
    return ranked(by_series(scored)[leader.policy.series])[0]


def by_series(entries: Iterable[K]) -> dict[str, list[K]]:
    groups: dict[str, list[K]] = {}
    for entry in entries:
        groups.setdefault(entry.policy.series, []).append(entry)
    return groups
