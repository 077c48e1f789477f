"""Finds checkpoints: all those of a run, the one that a name means, and the ones that have led to another.

There is no index to go stale: the catalog is the manifests that lie in the folders. Nothing here takes a lock or
changes a file, so tools may use it on a run that is under way.

A run numbers the points at which it saves, and that number is a checkpoint's `serial`. A rollback counts the same
serials again, so the run's past is a tree. `Position` says on which branch a checkpoint lies.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from ...errors import CheckpointError, DamagedCheckpointError, first_few
from ...storage.location import Location
from ..format.manifest import MODEL_SUFFIX, STATE_SUFFIX, SUFFIX, Manifest, Policy, Summary
from . import retention

RUN_FILE = "run.json"
ALIASES = ("latest", "best")
ATTEMPTS = 20  # At reading a folder that a run under way keeps changing.

T = TypeVar("T")


class Position(NamedTuple):
    """A point in a run, and the branch that has led there.

    `forks` has an entry for each rollback on the way: the serial that the run went on from, and a random token.
    """

    run_id: str
    serial: int
    forks: tuple[tuple[int, str], ...]

    def leads_to(self, later: Position) -> bool:
        """Whether this point is `later` itself or one of its ancestors."""
        forks = tuple(fork for fork in later.forks if fork[0] < self.serial)
        return self.run_id == later.run_id and self.serial <= later.serial and self.forks == forks


# What a checkpoint has in common with its copies: the run's id, the serial and the series.
CheckpointIdentity = tuple[str, int, str]
# A checkpoint and the time of its save. A run that rolls back counts the same serials again.
Version = tuple[CheckpointIdentity, str]


@dataclass(eq=False)
class CheckpointRef:
    """Where a committed checkpoint is, and what its manifest says of its place in the run.

    Attributes:
        folder: The folder or the URL that has its files.
        name: What its files are called now. `summary.name` is what they were saved as.
        summary: The part of its manifest that is kept in memory.
        users_policy: Replaces the saved policy if the user has copied, moved or renamed it, so that it is never pruned.
        is_from_other_run: The user has brought it here from another run. A resume takes it only by its name.
    """

    folder: Location
    name: str
    summary: Summary
    users_policy: Policy | None = None
    is_from_other_run: bool = False

    @property
    def prefix(self) -> Location:
        return self.folder / self.name

    @property
    def policy(self) -> Policy:
        return self.users_policy or self.summary.policy

    @property
    def serial(self) -> int:
        return self.summary.serial

    @property
    def resumable(self) -> bool:
        return self.summary.resumable

    @property
    def progress(self) -> tuple[int, int, int, bool, bool]:
        """A key that sorts by how far the run had got. Of one point's checkpoints, the periodic one comes last."""
        is_unscored = self.policy.score is None
        is_periodic = is_unscored and not self.policy.series.startswith((retention.NAMED, retention.ANCHORS))
        return self.summary.iter, self.summary.epoch, self.serial, is_periodic, is_unscored

    @property
    def identity(self) -> CheckpointIdentity:
        return self.summary.run_id, self.serial, self.summary.policy.series

    @property
    def version(self) -> Version:
        return self.identity, self.summary.time

    @property
    def position(self) -> Position:
        return Position(self.summary.run_id, self.serial, self.summary.forks)

    @property
    def root(self) -> Location:
        """The work folder of the run that saved it."""
        return self.folder if self.folder.scheme else self.folder / self.manifest().root

    def manifest(self) -> Manifest:
        """Read and verify the whole manifest. Raises `DamagedCheckpointError` if it is damaged or gone."""
        file = self.prefix + SUFFIX
        try:
            return Manifest.read(file)
        except FileNotFoundError:
            raise DamagedCheckpointError(f"{file} is missing.") from None

    def __str__(self) -> str:
        return str(self.prefix)


@dataclass
class Listing:
    """What `scan` has found: the checkpoints that are `stored`, and the manifests that are `broken`."""

    stored: list[CheckpointRef] = field(default_factory=list)
    broken: dict[Location, DamagedCheckpointError] = field(default_factory=dict)  # By prefix.
    orphans: list[Location] = field(default_factory=list)  # Trainer state without a manifest.
    is_stale: bool = False  # The folder changed while it was read, so a newer checkpoint may be missing.


def read_run_file(work_dir: Location) -> dict[str, list[Any]]:
    """The run's other `save_dirs`, and the iterations of its `resumes`. Checkpoints are whole without it."""
    try:
        content = json.loads((work_dir / RUN_FILE).read())
        listed = content["save_dirs"] if isinstance(content["save_dirs"], list) else []
        folders = [name for name in listed if isinstance(name, str) and "\0" not in name]
        return {"save_dirs": folders, "resumes": [at for at in content["resumes"] if type(at) is int]}
    except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError):
        return {"save_dirs": [], "resumes": []}


def scan_run(work_dir: Location) -> Listing:
    """List the checkpoints in a work folder and its `save_dirs`. If the run prunes meanwhile, it looks again."""
    others = [] if work_dir.scheme else read_run_file(work_dir)["save_dirs"]
    for _ in range(ATTEMPTS):
        listing = scan([work_dir, *(work_dir / name for name in others)])
        if not listing.is_stale:
            break
    return listing


def scan(
    folders: Iterable[Location],
    names_in: Callable[[Location], Iterable[str]] = Location.names,
    summary_in: Callable[[Location], Summary] = Summary.read,
) -> Listing:
    """List the checkpoints in some folders, from their manifests alone. Their files are not verified.

    Args:
        folders: The folders of one run, with its work folder first.
        names_in: Lists a folder.
        summary_in: Reads a manifest. A caller that looks often passes these two to reuse what it has read.
    """
    listing = Listing()
    places = {folder.absolute(): folder for folder in folders}
    for folder in places.values():
        names = set(names_in(folder))
        for name in sorted(names):
            if name.endswith(SUFFIX) and not name.startswith("."):
                stem = name.removesuffix(SUFFIX)
                try:
                    listing.stored.append(CheckpointRef(folder, stem, summary_in(folder / name)))
                except FileNotFoundError:
                    listing.is_stale = True  # A run that is under way has just pruned it.
                except DamagedCheckpointError as error:
                    # Other tools have files of this ending too.
                    if any(other.startswith(stem) and other != name for other in names):
                        listing.broken[folder / stem] = error
            elif name.endswith(STATE_SUFFIX):
                stem = re.sub(r"_rank\d+$", "", name.removesuffix(STATE_SUFFIX))
                if stem + SUFFIX not in names:
                    listing.orphans.append(folder / name)
    _protect_user_copies(listing.stored, places)
    return listing


def _protect_user_copies(stored: list[CheckpointRef], places: dict[Location, Location]) -> None:
    """Set `users_policy` on the checkpoints that are not where, or called what, their manifests say.

    Whoever gives a checkpoint another name or folder means to keep it, so it becomes permanent. A renamed one with a
    score still competes in its series. Any other gets a series of its own, so that a copy takes no place from its
    original.
    """
    home = next(iter(places.values()), None)
    names = {entry.summary.save_dir for entry in stored} if len(places) > 1 else ()
    saved_to = {name: places.get((home / name).absolute()) for name in names if home and "\0" not in name}
    moved = dict.fromkeys(
        entry
        for entry in stored
        if entry.name != entry.summary.name or (saved_to.get(entry.summary.save_dir) or entry.folder) != entry.folder
    )
    taken = {entry.identity for entry in stored if entry not in moved} if moved else set()
    runs = {run_id for run_id, _, _ in taken}
    for entry in moved:
        entry.is_from_other_run = bool(runs) and entry.summary.run_id not in runs
        is_apart = entry.is_from_other_run or entry.identity in taken or entry.policy.score is None
        own = Policy(series=retention.NAMED + entry.name, permanent=True)
        entry.users_policy = own if is_apart else entry.policy.model_copy(update={"permanent": True})
        taken.add(entry.identity)


def latest(stored: Iterable[CheckpointRef]) -> CheckpointRef | None:
    """The furthest resumable checkpoint."""
    return max(to_resume_from(stored), key=lambda entry: entry.progress, default=None)


def to_resume_from(stored: Iterable[CheckpointRef]) -> list[CheckpointRef]:
    """Those that a resume may choose by itself: with trainer state, and not brought in from another run."""
    return [entry for entry in stored if entry.resumable and not entry.is_from_other_run]


def on_newest_branch(stored: list[CheckpointRef]) -> list[CheckpointRef]:
    """The checkpoints that lead to the tip of the branch that was saved last.

    A mirror keeps what a run has abandoned until it has another checkpoint, so for a moment it may hold two branches.
    """
    ends = {(each.position.run_id, each.position.forks): each for each in sorted(stored, key=lambda each: each.serial)}
    tips = [
        end
        for end in ends.values()
        if not any(other is not end and end.position.leads_to(other.position) for other in ends.values())
    ]
    newest = max(tips, key=lambda each: each.summary.time, default=None)
    return [each for each in stored if newest is not None and each.position.leads_to(newest.position)]


def locate(target: Location) -> CheckpointRef | Location:
    """The checkpoint that `target` names, or else the file or folder without a manifest that it is.

    In this order, `target` is tried as a prefix, a run's folder, `latest` or `best` in such a folder, one of a
    checkpoint's files, any other file, and a chosen name that a checkpoint was about to get.

    Raises:
        CheckpointError: It is none of them. The message lists what the folder has.
    """
    folder, name = target.parent, target.name
    stored = _open(target)
    if stored:
        return stored
    if target.is_dir():
        listing = scan_run(target)
        return _by_alias("latest", listing, target) if listing.stored or listing.broken else target
    alias = name.removesuffix(MODEL_SUFFIX)
    file = folder / (alias + MODEL_SUFFIX)
    if alias in ALIASES:
        listing = scan_run(folder)
        is_other_trainers = file.is_file() and (file.scheme or not os.path.islink(file.path)) and not listing.stored
        if not is_other_trainers:
            return _by_alias(alias, listing, folder)
    # One of a checkpoint's files: its prefix ends at a dot or an underscore.
    for cut in reversed([match.start() for match in re.finditer(r"[._-]", name) if match.start()]):
        suffix = name[cut:]
        stored = _open(folder / name[:cut], lenient=suffix not in (SUFFIX, MODEL_SUFFIX, STATE_SUFFIX))
        if stored and (suffix == SUFFIX or suffix in stored.manifest().suffixes()):
            return stored
    for candidate in (target, file):
        if candidate.is_file():
            return candidate
    listing = scan_run(folder)
    named = [entry for entry in listing.stored if entry.policy.series == retention.NAMED + alias]
    if named:
        return max(named, key=lambda entry: entry.serial)  # Stopped while the name moved to it.
    known = sorted(listing.stored, key=lambda entry: entry.progress, reverse=True)
    hint = f" {folder} has {first_few(entry.name for entry in known)}." if known else ""
    raise CheckpointError(f"There is no checkpoint {target}.{hint}")


def read_located(target: Location, read: Callable[[CheckpointRef | Location], T]) -> T:
    """Locate `target` and `read` it. If a run prunes it meanwhile, try again, as `latest` then means another."""
    for _ in range(ATTEMPTS):
        found = locate(target)
        try:
            return read(found)
        except (CheckpointError, FileNotFoundError):
            if not was_pruned(found):
                raise
    return read(locate(target))


def was_pruned(found: CheckpointRef | Location | None) -> bool:
    """Whether a checkpoint that was found earlier has lost its manifest since."""
    return isinstance(found, CheckpointRef) and not (found.prefix + SUFFIX).is_file()


def _open(prefix: Location, lenient: bool = False) -> CheckpointRef | None:
    """The checkpoint at `prefix`, if there is one. With `lenient`, a damaged manifest counts as none."""
    file = prefix + SUFFIX
    with contextlib.suppress(FileNotFoundError, *([DamagedCheckpointError] if lenient else [])):
        if file.is_file():
            return CheckpointRef(prefix.parent, prefix.name, Manifest.read(file))
    return None


def aliased(listing: Listing, folder: Location) -> dict[str, CheckpointRef | None]:
    """What `latest` and `best` mean in a listing of `folder`."""
    own = [entry for entry in listing.stored if not entry.is_from_other_run]
    own = on_newest_branch(own) if folder.scheme else own
    furthest = max(own, key=lambda entry: (entry.resumable, entry.progress), default=None)
    return {"latest": furthest, "best": retention.best(own if folder.scheme else listing.stored)}


def _by_alias(alias: str, listing: Listing, folder: Location) -> CheckpointRef:
    """The checkpoint that `latest` or `best` means, or an error that says why there is none."""
    for error in listing.broken.values():
        raise DamagedCheckpointError(f"{error} It may have been the {alias} one: name a checkpoint by its prefix.")
    found = aliased(listing, folder)[alias]
    if found is None and listing.stored:
        raise CheckpointError(
            f"{folder} has no best checkpoint. Set train.checkpoint.best, or use {folder / 'latest'}."
        )
    if found is None:
        raise CheckpointError(f"There is no checkpoint {folder / alias}: {folder} has no checkpoints.")
    return found


def resumable_first(local: list[CheckpointRef], mirrored: list[CheckpointRef]) -> list[CheckpointRef]:
    """The checkpoints to resume from, furthest first. A local one comes before its mirrored copy.

    Where one of the two places is only behind the other, no clock is asked. Where they disagree about the run's past,
    the one with the newest save is right.
    """
    local = to_resume_from(local)
    mirrored = on_newest_branch(to_resume_from(mirrored))
    here, there = latest(local), latest(mirrored)
    if here and there and _is_right(here, there, _have_parted(local, mirrored)):
        mirrored = _leading_to(here, mirrored)
    elif here and there:
        local = _leading_to(there, local)
    return sorted(local + mirrored, key=lambda entry: entry.progress, reverse=True)


def _have_parted(local: list[CheckpointRef], mirrored: list[CheckpointRef]) -> bool:
    """Whether the two have different saves at one position, as when two nodes have gone on from one checkpoint."""
    times = {entry.position: entry.summary.time for entry in local}
    return any(times.get(entry.position, entry.summary.time) != entry.summary.time for entry in mirrored)


def _is_right(one: CheckpointRef, other: CheckpointRef, have_parted: bool) -> bool:
    """Whether the run goes on from `one` rather than from `other`, which is the latest of another place."""
    if not have_parted and (one.position.leads_to(other.position) or other.position.leads_to(one.position)):
        return one.serial > other.serial
    return one.summary.time > other.summary.time


def _leading_to(newest: CheckpointRef, others: list[CheckpointRef]) -> list[CheckpointRef]:
    """Those of `others` that have led to `newest`: not another run's, nor those that a rollback has abandoned."""
    return [
        entry
        for entry in others
        if entry.position.leads_to(newest.position)
        and (entry.serial < newest.serial or entry.summary.time == newest.summary.time)
    ]


def best_as_of(start: CheckpointRef, others: list[CheckpointRef]) -> list[CheckpointRef]:
    """The ranked checkpoints that the run had when it saved `start`."""
    earlier = [entry for entry in others if entry.position.leads_to(start.position)]
    scored = [entry for entry in earlier if entry.policy.score is not None]
    dropped = retention.surplus(scored)
    return [entry for entry in scored if entry not in dropped]
