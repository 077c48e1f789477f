"""The next step from what a mirror holds to what it should hold. Pure functions."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from ...storage.location import Location
from ..format.manifest import MODEL_SUFFIX, SUFFIX
from . import catalog, naming, retention
from .catalog import CheckpointRef, Position, Version


@dataclass(frozen=True)
class MirrorGoal:
    """The run, as far as its mirror goes by it."""

    position: Position
    start: int  # The serial at which this process took the mirror over.
    saves: frozenset[str]  # The times of its saves since. Any other after `start` is an earlier process's.
    entries: tuple[CheckpointRef, ...]  # What can be uploaded.
    interval: int
    forced: frozenset[Version] = frozenset()  # Whatever the interval.
    is_urgent: bool = False  # What is abandoned must go, even if nothing is left.
    is_final: bool = False

    def is_due(self, entry: CheckpointRef) -> bool:
        return _is_needed(entry) or entry.serial % self.interval == 0 or entry.version in self.forced


@dataclass
class MirrorContents:
    """What a look at the mirror has found."""

    whole: list[CheckpointRef] = field(default_factory=list)
    damaged: list[Location] = field(default_factory=list)  # The prefixes of those that are damaged or lack a file.
    names: Collection[str] = ()  # Of all files.


class Upload(NamedTuple):
    entry: CheckpointRef
    name: str
    abandoned: list[Location]  # These stay until it is there.


class Supersede(NamedTuple):
    prefixes: list[Location]


class Rename(NamedTuple):
    entry: CheckpointRef
    name: str


class Delete(NamedTuple):
    entries: list[CheckpointRef]


class Done(NamedTuple):
    is_own: bool  # Else it still has another run's checkpoints, with their logs.


def next_step(
    goal: MirrorGoal, held: MirrorContents, unuploadable: Collection[Version]
) -> Upload | Supersede | Rename | Delete | Done:
    """The mirror is never left without a checkpoint to resume from. The `unuploadable` can't be uploaded."""
    local = {each.version: each for each in sorted(goal.entries, key=lambda each: each.users_policy is None)}
    own, left = _sorted_out(goal, held.whole, local)
    abandoned = [*held.damaged, *(each.prefix for each in sorted(left, key=lambda each: each.progress, reverse=True))]
    is_bare = not any(each.resumable for each in own)
    is_last_resort = is_bare and any(each.resumable for each in left)
    surplus = retention.surplus if goal.is_final else retention.prunable
    standing = {local.get(each.version, each): each for each in own}  # Retention goes by the folder's word.
    there = {each.version for each in own}
    fit = [each for version, each in local.items() if version not in there and version not in unuploadable]
    latest = catalog.latest(fit) if is_last_resort or (is_bare and goal.is_urgent) else None
    waiting = [each for each in fit if goal.is_due(each) or each is latest]
    dropped = set(surplus([*standing, *waiting]))
    waiting = [each for each in waiting if each not in dropped]

    if abandoned and (not is_last_resort or (not waiting and (goal.is_urgent or goal.is_final))):
        return Supersede(abandoned)
    if doomed := [standing[each] for each in surplus(list(standing))]:
        return Delete(doomed)
    if (twin := _twin_in(own)) is not None:
        return Delete([twin])
    for entry, copy in standing.items():
        if entry.name != copy.name and not (entry.users_policy or copy.users_policy or _is_taken(entry.name, held)):
            return Rename(copy, entry.name)
    if not waiting:
        return Done(is_own=not abandoned)
    # A resume needs the best and the anchors that its checkpoint knew, so those never come after it.
    entry = min(waiting, key=lambda each: (each.serial, not _is_needed(each)))
    return Upload(entry, naming.free_name(entry.name, lambda name: _is_taken(name, held)), abandoned)


def _sorted_out(
    goal: MirrorGoal, held: list[CheckpointRef], local: dict[Version, CheckpointRef]
) -> tuple[list[CheckpointRef], list[CheckpointRef]]:
    """The run's own checkpoints, and the others. Where the folder has another of one identity, the folder is right."""
    identities = {identity for identity, _ in local}

    def is_own(entry: CheckpointRef) -> bool:
        is_known = entry.serial <= goal.start or entry.summary.time in goal.saves
        is_on_the_way = is_known and entry.position.leads_to(goal.position) and entry.identity not in identities
        return entry.version in local or is_on_the_way

    return [each for each in held if is_own(each)], [each for each in held if not is_own(each)]


def _twin_in(own: list[CheckpointRef]) -> CheckpointRef | None:
    """A renaming that was cut short has left one checkpoint under two names. The one that it had first is longer."""
    seen: set[Version] = set()
    for entry in sorted((each for each in own if not each.users_policy), key=lambda each: len(each.name)):
        if entry.version in seen:
            return entry
        seen.add(entry.version)
    return None


def _is_taken(name: str, held: MirrorContents) -> bool:
    return name + SUFFIX in held.names or name + MODEL_SUFFIX in held.names


def _is_needed(entry: CheckpointRef) -> bool:
    policy = entry.policy
    return (
        policy.score is not None or policy.permanent or policy.series.startswith((retention.NAMED, retention.ANCHORS))
    )
