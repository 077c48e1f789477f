"""A run's folders and its mirror together: what a start finds there, and what it makes of them.

This is rank 0's side of `Checkpointer`. It has no collectives, and joins three parts: `RunFolders` for the locks and
the logs, `RunHistory` for the local checkpoints, and `Mirror` for those at a URL.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ...errors import CheckpointError, DamagedCheckpointError
from ...process import link
from ...storage.location import Location
from ..format.manifest import Summary
from . import catalog
from .catalog import CheckpointRef, Listing
from .folders import METRICS, SUPERSEDED, RunFolders
from .mirror import Mirror
from .nodes import SavesInUse
from .retention import NAMED
from .run_history import Origin, PlannedCheckpoint, RunHistory, RunIdentity
from .uploaders import Uploaders


class RollbackTarget(NamedTuple):
    """A checkpoint that the run can roll back to. `name` is its prefix."""

    name: str
    iter: int
    series: str


class RollbackResult(NamedTuple):
    """What the trainer must know about the checkpoint that it has rolled back to."""

    in_place: bool  # The checkpoint lies in the run's own folders.
    needs_save: bool  # That checkpoint is older than the run's origin, by which a requeued command knows its run.
    rows: bytes | None = None  # The `metrics.jsonl` of another folder, to go on with.


class RunStorage:
    """Owns the locks, the history and the mirror from its creation to `close`. It exists on rank 0 alone.

    A run goes through it in this order:

    1. `offer_candidates` gives the checkpoints to resume from, until one proves whole.
    2. `begin` decides which run this is and what it abandons, and `hand_over_records` sets the old logs aside.
    3. `take_over`, before the first save, moves what was abandoned. A run that ends earlier leaves the old one as it
       was.
    4. `record` enters each save, and `finish` and `upload_rest` end the run.

    A rollback is `go_back` and then `settle`.
    """

    def __init__(self, home: Location, save_dirs: Iterable[str], logger: logging.Logger) -> None:
        self._work_dir = home
        self._logger = logger
        self._mirror: Mirror | None = None
        self._mirrored: list[CheckpointRef] = []  # What the mirror held when it was opened.
        self._has_taken_over = False
        self._superseded: set[str] = set()  # The saves in `superseded/` and the user's copies, whose shards stay too.
        self._lingering: set[str] | None = None  # Those pruned since, but still uploading. None before the first save.
        self.last_download: Path | None = None  # The prefix of files that a copy need not fetch again.
        self._folders = RunFolders(home, save_dirs, logger)
        try:
            self.history = RunHistory(self._folders, logger)
        except BaseException:
            self._folders.close()
            raise

    def open_mirror(self, uploaders: Uploaders) -> Mirror:
        """Prove that the mirror can be written, and list what it holds."""
        self._mirror = Mirror(uploaders, self._logger)
        self._mirrored = self._mirror.listing.stored
        self.history.come_after(self._mirrored)
        return self._mirror

    def close(self, *, wait: bool, is_idle: bool) -> None:
        """Give up the locks. Unless `is_idle`, a job is still writing, and its files are left for the next start."""
        try:
            if self._mirror is not None:
                self._mirror.close(wait=wait)
        finally:
            self._folders.close(clear_up=is_idle)

    # What a start finds

    def candidates(self) -> list[CheckpointRef]:
        """The checkpoints to resume from, furthest first."""
        return catalog.resumable_first(self.history.listing.stored, self._mirrored)

    def known(self) -> list[Summary]:
        """All checkpoints of the folders and of the mirror, as they were when this was opened."""
        return [entry.summary for entry in [*self.history.listing.stored, *self._mirrored]]

    def fetch_records(self) -> None:
        """Download the logs that go with the mirror's furthest checkpoint, if it has one."""
        for entry in catalog.resumable_first([], self._mirrored)[:1] if self._mirror else ():
            assert self._mirror is not None
            self._mirror.store.fetch_records(entry)

    def offer_candidates(self, faults: list[str]) -> Iterator[CheckpointRef]:
        """Yield each of the `candidates` as a local checkpoint. To ask for the next means that the last was damaged.

        Args:
            faults: What is wrong with those that were passed over. Both the caller and this method append to it.

        Raises:
            CheckpointError: None is left, and the run must not start from zero.
        """
        faults += [str(error) for listing in self._listings().values() for error in listing.broken.values()]
        for entry in self.candidates():
            try:
                copy = self._download(entry) if entry.folder.scheme else entry
            except DamagedCheckpointError as error:
                faults.append(str(error))
                continue
            yield copy
            self.history.damaged.append(copy)
            if self._mirror is not None and entry is not copy:
                self._mirror.store.damaged.add(entry.version)
        self._refuse_if_lost(faults)

    def was_started_from(self, name: Location, load_all_state: bool) -> bool:
        """Whether the run here was started from the checkpoint `name`, and has saved progress of its own since."""
        for entry in self.candidates():
            if entry.summary.inherited:
                continue
            try:
                origin = entry.manifest().origin
            except DamagedCheckpointError:
                continue
            if origin is None or origin["load_all_state"] != load_all_state:
                return False
            # As it was typed too, since the next node may mount the folders elsewhere.
            if {str(name), str(name.parent.absolute() / name.name)} & set(origin["names"]):
                return True
            found = catalog.locate(name)
            return str((found.prefix if isinstance(found, CheckpointRef) else found).absolute()) in origin["names"]
        return False

    def _refuse_if_lost(self, faults: list[str]) -> None:
        """When nothing can be resumed, raise if that is because checkpoints are damaged or incomplete.

        Only a run that never had a checkpoint may start from zero. `faults` says what was wrong with those tried.
        """
        listing = self.history.listing
        if not faults and listing.orphans:
            faults = [f"{listing.orphans[0]} has no manifest. If another trainer wrote it, name it as the checkpoint."]
        if faults and self._lost_node_before_first_upload():
            self._logger.warning(
                f"{' '.join(faults)} The machine with those shards is gone, and the mirror has no earlier checkpoint. "
                "Starting from zero."
            )
        elif faults:
            raise CheckpointError(
                f"{' '.join(faults)} {self._work_dir} has no whole checkpoint to resume from. "
                "To start from zero, use fresh (--fresh), which keeps these files."
            )
        elif any(_is_periodic(entry) for entry in listing.stored):
            raise CheckpointError(
                f"{self._work_dir} has weights alone, and no trainer state to resume from. To start a new run from "
                "them, pass one as the checkpoint with load_all_state=False (--weights-only) and fresh (--fresh). To "
                "start from zero, use fresh alone. For a run that can be resumed, drop save_trainer_state: false."
            )
        elif listing.stored:
            self._logger.warning(
                f"The run in {self._work_dir} was cut off before its first checkpoint with trainer state, and has left "
                "weights alone. Starting from zero."
            )

    def _lost_node_before_first_upload(self) -> bool:
        """Whether the only checkpoints lack another node's shards, and never reached the mirror.

        Such a run may start from zero: had the lost node been rank 0's, nothing would tell of a checkpoint at all.
        """
        mirror, listing = self._mirror, self.history.listing
        if mirror is None or mirror.listing.stored or mirror.listing.broken or listing.broken or not listing.stored:
            return False
        return mirror.store.is_claimed() and all(map(_has_shards_elsewhere, listing.stored))

    def _download(self, entry: CheckpointRef) -> CheckpointRef:
        """Copy a checkpoint from the mirror into the folder, with the ranked best and the logs. Returns the copy."""
        history = self.history
        assert self._mirror is not None
        if _has_other_run(history.listing, entry.summary.run_id) or history.damaged or history.listing.broken:
            # What is here is damaged or belongs to an older run, and has the names that we need.
            history.clear_for(entry.summary.run_id)
        # First, so that a run that is killed here does not find a checkpoint without them.
        self._mirror.store.fetch_records(entry)
        return self._copy_from(self._mirror, self._mirror.listing, entry)

    def _copy_from(self, mirror: Mirror, listing: Listing, entry: CheckpointRef) -> CheckpointRef:
        """Copy `entry`, and before it the ranked best that the run had then. Only damage to `entry` is an error."""
        present = {other.identity for other in self.history.listing.stored} | {entry.identity}
        ranked = [best for best in catalog.best_as_of(entry, listing.stored) if best.identity not in present]
        for other in [*ranked, entry]:
            try:
                copy = self.history.copy_in(
                    other, as_own=False, leaves_shards=mirror.nodes.has_separate_disks, spare=self.last_download
                )
            except DamagedCheckpointError as error:
                mirror.store.damaged.add(other.version)
                if other is entry:
                    raise
                self._logger.warning(f"Could not copy {other}: {error}")
        return copy

    # Starting, saving and rolling back

    def begin(
        self, start: CheckpointRef | None, origin: Origin | None, *, refusal: str | None, own_run: RunIdentity | None
    ) -> bool:
        """Decide which run this is, and what it abandons.

        Args:
            start: The checkpoint to go on from, or None to start at zero.
            origin: What to record as the run's origin. If None, a run that goes on in its folder keeps the one it has.
            refusal: If given, checkpoints of another run are an error that ends with this advice. Else they are
                abandoned.
            own_run: A run of this process that has only saved under chosen names so far, and so is not in the way.

        Returns:
            Whether the run goes on in the folder or the mirror that `start` was saved in.
        """
        self._has_taken_over = False
        in_place = self._begin(start, origin, refusal, own_run)
        if self._mirror is not None:
            self._mirror.claim()
            if in_place and origin is None and not self.history.supersedes:  # A plain resume abandons nothing.
                self._mirror.follow(self.history.run.position, self.history.entries)
        return in_place

    def _continue(self, start: CheckpointRef, origin: Origin | None, *, rolls_back: bool = False) -> None:
        """Go on from a local checkpoint, on a new branch if the run has already been further."""
        history = self.history
        history.continue_run(start, origin)
        others = [*history.abandoned, *self._mirrored]
        if rolls_back or any(
            each.summary.run_id == history.run.run_id and each.serial > start.serial for each in others
        ):
            history.fork(start.serial)

    def _begin(
        self, start: CheckpointRef | None, origin: Origin | None, refusal: str | None, own_run: RunIdentity | None
    ) -> bool:
        """The four ways to begin: from the folder, from the mirror, beside `own_run`'s checkpoints, or anew."""
        history = self.history
        if start and self._folders.holds(start.folder):
            self._continue(start, origin or start.manifest().origin)
            return True
        if start and self._mirror and self._mirror.holds(start.folder):
            if refusal and _has_other_run(history.listing, start.summary.run_id):
                raise CheckpointError(f"{self._work_dir} already has checkpoints. {refusal}")
            self._continue(self._local_copy_of(start) or self._download(start), origin)
            return True
        if own_run and history.listing.stored and not self._place_of_others(own_run.run_id):
            history.keep_going(own_run._replace(origin=origin))
            return False
        place = self._place_of_others(None)
        if refusal and place:
            raise CheckpointError(f"{place} already has checkpoints. {refusal}")
        history.start_anew(start, origin)
        return False

    def keep_going(self, run: RunIdentity, refusal: str | None) -> None:
        """Go on with a run that is in memory. With `refusal`, it is an error if another has taken the folder since."""
        self.history.keep_going(run, refusal)
        if self._mirror is not None:
            self._mirror.claim()

    def hand_over_records(self, start: CheckpointRef | None, *, keep_copy: bool) -> None:
        """After `begin`: set the logs aside if their run is abandoned, and note where this one starts."""
        history = self.history
        if history.supersedes:
            self._folders.set_records_aside(keep_copy=keep_copy)
            if not history.listing.stored and not history.listing.broken:
                self._folders.supersede([])  # Without checkpoints, the old run could not come back anyway.
        self._folders.note_start(start.summary.iter if start else None)

    def check_held(self) -> None:
        """Raise `TakenOverError` if a later start has taken a folder or the mirror."""
        self._folders.check_held()
        if self._mirror is not None and self._mirror.lost is not None:
            raise self._mirror.lost

    def take_over(self) -> None:
        """Before the first save: move what was abandoned, and bring the mirror in line."""
        self.check_held()
        if self._has_taken_over:
            return
        self._has_taken_over = True
        self._lingering = None
        self.history.take_over()
        if self._mirror is not None:
            if self._mirror.nodes.has_separate_disks:
                archives = [folder for path in self._folders.paths for folder in (path / SUPERSEDED).glob("[0-9]*")]
                found = catalog.scan(Location(str(folder)) for folder in archives)
                self._superseded = {entry.summary.time for entry in found.stored}
                self._superseded |= {entry.summary.time for entry in self.history.listing.stored if entry.users_policy}
            self._mirror.follow(self.history.run.position, self.history.entries)

    def saves_in_use(self) -> SavesInUse | None:
        """The saves whose shards the other nodes must keep, or None if they are to delete nothing."""
        if self._mirror is None or not self._mirror.nodes.has_separate_disks or not self._has_taken_over:
            return None
        return SavesInUse(
            self.history.run.run_id, {*self.history.saves, *self._superseded, *self._mirror.saves_in_use()}
        )

    def _pruned_saves_in_use(self) -> SavesInUse | None:
        """After a save, `saves_in_use` for those alone that have been pruned. The first save's answer is of all."""
        history, mirror = self.history, self._mirror
        if mirror is None or not mirror.nodes.has_separate_disks:
            return None
        uploading = mirror.saves_in_use()
        earlier, self._lingering = self._lingering, {time for time in uploading if time not in history.saves}
        if earlier is None:
            return self.saves_in_use()
        pruned = earlier | {entry.summary.time for entry in history.deleted}
        kept = {time for time in pruned if time in history.saves or time in self._superseded or time in uploading}
        return SavesInUse(history.run.run_id, kept, among=pruned)

    def rollback_targets(self) -> list[RollbackTarget]:
        """The resumable checkpoints that have led here, local ones first. The mirror's may have been pruned since."""
        known = {entry.identity for entry in self.history.entries}
        mirrored = [entry for entry in self._mirrored if entry.identity not in known and not self.is_left_over(entry)]
        found = [entry for entry in [*self.history.entries, *mirrored] if entry.resumable]
        return [RollbackTarget(str(entry.prefix), entry.summary.iter, entry.policy.series) for entry in found]

    def is_left_over(self, checkpoint: CheckpointRef) -> bool:
        """Whether a checkpoint lies in the run's folders or its mirror, but is not on the branch that has led here."""
        history, mirror = self.history, self._mirror
        if self._folders.holds(checkpoint.folder):
            return all(entry.identity != checkpoint.identity for entry in history.entries)
        if checkpoint.folder.parent.name == SUPERSEDED:
            home = checkpoint.folder.parent.parent
            return self._folders.holds(home) or (mirror is not None and mirror.holds(home))
        if mirror is None or not mirror.holds(checkpoint.folder):
            return False
        return not checkpoint.position.leads_to(history.run.position)

    def go_back(self, start: CheckpointRef | None) -> RollbackResult:
        """Abandon what came after `start`, or everything if it lies elsewhere. The run keeps its id and its origin."""
        history, mirror = self.history, self._mirror
        run = history.run
        history.rescan()
        if start and mirror and mirror.holds(start.folder):
            start = self._local_copy_of(start) or self._copy_from(mirror, catalog.scan([mirror.root]), start)
        if start and self._folders.holds(start.folder):
            self._continue(start, run.origin, rolls_back=True)
            is_origin = run.origin is not None and str(start.prefix.absolute()) in run.origin["names"]
            is_borrowed = start.manifest().origin != run.origin or start.summary.inherited
            result = RollbackResult(in_place=True, needs_save=is_borrowed and not is_origin)
        else:
            history.start_anew(start, run.origin, run.run_id)
            history.fork(-1)
            result = RollbackResult(in_place=False, needs_save=False)
        self._has_taken_over = False
        self.hand_over_records(start, keep_copy=True)
        return result

    def settle(self, seconds: float) -> None:
        """After `go_back`, move what was abandoned at once, so that no resume finds it. The mirror has `seconds`."""
        self.take_over()
        self._tell_launcher()
        if self._mirror is not None:
            self._mirror.catch_up(seconds)

    def commit_to_start(self, seconds: float) -> None:
        """`settle` for a start. A plain resume abandons nothing, and so does not wait for the mirror."""
        if self.history.supersedes:
            self.settle(seconds)
        else:
            self._tell_launcher()

    def record(self, targets: list[PlannedCheckpoint]) -> SavesInUse | None:
        """On the job's thread: enter checkpoints that have committed, prune, and upload. Says which shards stay."""
        entries = self.history.record(targets)
        for target, entry in zip(targets, entries, strict=True):
            target.manifest = target.manifest.renamed(entry.name)  # A chosen name may have moved to it.
        if self._mirror is not None:
            kept = [entry for entry in entries if entry in self.history.entries]
            self._mirror.update(self.history.run.position, self.history.entries, self.history.shortlist, kept)
        self._tell_launcher()
        return self._pruned_saves_in_use()

    def _tell_launcher(self) -> None:
        """Tell the launcher which checkpoint a restart would go on from."""
        latest = self.history.latest
        if latest is not None:
            link.tell(checkpoint=(str(self._work_dir), str(latest), latest.summary.iter))

    def finish(self, *, finished: bool, has_trained: bool) -> None:
        """Prune at a run's end. One that has neither saved nor trained leaves an abandoned run in place."""
        if self._has_taken_over or (finished and (has_trained or not self.history.supersedes)):
            self.take_over()
            self.history.prune(finished=finished)

    def upload_rest(self) -> None:
        """Wait until the mirror has all that is due, and the best and the last checkpoint in any case."""
        history = self.history
        if self._mirror is not None:
            self._mirror.finish(list(history.entries), [history.best, history.latest, history.newest])

    def _listings(self) -> dict[Location, Listing]:
        mirrored = {self._mirror.root: self._mirror.listing} if self._mirror else {}
        return {self._work_dir: self.history.listing, **mirrored}

    def _place_of_others(self, run_id: str | None) -> Location | None:
        """The folder or the mirror, if it has checkpoints that are not of `run_id`."""
        listings = self._listings().items()
        return next((place for place, listing in listings if listing.broken or _has_other_run(listing, run_id)), None)

    def _local_copy_of(self, mirrored: CheckpointRef) -> CheckpointRef | None:
        return next((entry for entry in self.history.listing.stored if entry.version == mirrored.version), None)


def metric_records_of(start: CheckpointRef) -> bytes | None:
    """The `metrics.jsonl` of the run that saved a checkpoint, if it can be had."""
    with contextlib.suppress(FileNotFoundError, CheckpointError):
        return (start.root / METRICS).read()
    return None


def _has_other_run(listing: Listing, run_id: str | None) -> bool:
    return any(entry.summary.run_id != run_id for entry in listing.stored)


def _is_periodic(entry: CheckpointRef) -> bool:
    """Whether a checkpoint was saved for its place in the run, and not for its score or under a chosen name."""
    return entry.policy.score is None and not entry.policy.series.startswith(NAMED)


def _has_shards_elsewhere(entry: CheckpointRef) -> bool:
    """Whether a sharded checkpoint lacks files in this node's folder."""
    manifest = entry.manifest()
    return bool(manifest.shards) and not all((entry.prefix + suffix).is_file() for suffix in manifest.suffixes())
