"""The local checkpoints that belong to a run: naming new ones, pruning old ones and superseding abandoned ones.

The history lives on rank 0. It is rebuilt from the manifests at each start, so it never disagrees with the disk.
"""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import logging
import math
import os
import uuid
from collections import Counter
from collections.abc import Iterable
from datetime import datetime, timedelta, timezone
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...errors import CheckpointError, DamagedCheckpointError
from ...storage.location import Location
from ..format.manifest import MODEL_SUFFIX, SUFFIX, LimitHistory, Manifest, Summary, suffixes_found
from . import catalog, commit, naming, retention
from .catalog import CheckpointRef, Position
from .folders import RunFolders
from .limits import followed_by, limits_of
from .request import SaveRequest
from .shortlist import Shortlist

# The checkpoint that a run was started from: its `names`, and whether `load_all_state` was set. By this a command that
# is run again, as after a requeue, knows its own run and resumes it.
Origin = dict[str, Any]

_RESERVED_NAMES = {retention.RECOVERY: "recovery", retention.ANCHORS: "rollback"}  # By series.


class RunIdentity(NamedTuple):
    """What a later save needs to be part of the same run, also after the folder was closed in between."""

    run_id: str
    serial: int = 0  # That of its last save.
    origin: Origin | None = None
    forks: tuple[tuple[int, str], ...] = ()
    limits: LimitHistory = ()

    @property
    def position(self) -> Position:
        return Position(self.run_id, self.serial, self.forks)


@dataclasses.dataclass
class SavePoint:
    """Where the run is when it saves. All fields but `between_epochs` go into the manifest.

    `epoch` counts the finished epochs, so a save within the first is named for epoch 1 and stores 0. `limits` are those
    of the present start alone, which the manifest has after the earlier ones.
    """

    epoch: int
    iter: int
    inner_iter: int = 0
    updates: int = 0
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    between_epochs: bool = False
    limits: LimitHistory = ()
    time_use: dict[str, float] = dataclasses.field(default_factory=dict)

    def name_for(self, request: SaveRequest) -> str:
        """The name that `request` asks for at this point, which may be taken already.

        Without a template it is such as `epoch_3`, or with a score `best_epoch3_accuracy0.9712`.
        """
        epoch = self.epoch if self.between_epochs else self.epoch + 1
        if request.name is not None:
            return request.name
        if request.series in _RESERVED_NAMES:
            return f"{_RESERVED_NAMES[request.series]}_{self.iter}"
        if request.filename is not None:
            counters = {"epoch": epoch, "iter": self.iter, "step": self.iter, "updates": self.updates}
            # A save may come before the first evaluation.
            metrics = self.metrics or dict.fromkeys(naming.metrics_in(request.filename), float("nan"))
            return naming.from_template(request.filename, {**metrics, **counters})
        unit = request.unit or ("epoch" if self.between_epochs else "iter")
        number = {"epoch": epoch, "update": self.updates}.get(unit, self.iter)
        if request.score is None:
            return f"{unit}_{number}"
        return f"best_{unit}{number}_{naming.flat(request.metric_key or 'score')[:100]}{request.score:.4g}"


@dataclasses.dataclass
class PlannedCheckpoint:
    """A checkpoint that has a name and is yet to be written. The save's job fills in its manifest's files."""

    folder: Path
    manifest: Manifest
    trainable_only: bool

    @property
    def prefix(self) -> Path:
        return self.folder / self.manifest.name


class RunHistory:
    """Owns the run's identity and the list of its local checkpoints.

    A run begins with `start_anew`, `continue_run` or `keep_going`, which only sort out what the folders hold. Files
    first move in `take_over`. From then on, each save is a `plan` and, once it has committed, a `record`.

    The save's job calls `record` on its own thread. There is no lock: the training thread joins that job before it
    changes anything here.

    Attributes:
        run: Which run this is, and how many times it has saved.
        listing: All that the folders held at the last `rescan`, of any run.
        entries: The run's own checkpoints, as an ordered set. `latest` and `best` are among them.
        shortlist: Those of them that a save may still prune or rename.
        saves: How many of them each save has left, by its time.
        deleted: Those that the last `record` has pruned.
        damaged: Those that have failed verification. They are superseded with whatever the start abandons.
        abandoned: Those that `take_over` will move to `superseded/`.
        supersedes: Whether `take_over` has anything to supersede, be it only logs or broken manifests.
        inherited: The ranked best of the other folder that the run was resumed from, which `take_over` copies in.
    """

    def __init__(self, folders: RunFolders, logger: logging.Logger) -> None:
        self.folders = folders
        self.logger = logger
        self._last_time = datetime.min.replace(tzinfo=timezone.utc)  # Of any save that is known here.
        self.rescan()
        self._start(RunIdentity(uuid.uuid4().hex), [])
        self.is_started = False

    def _start(self, run: RunIdentity, entries: list[CheckpointRef]) -> None:
        """Become the history of `run`, which owns `entries` and has abandoned nothing."""
        self.run = run
        self.abandoned: list[CheckpointRef] = []
        self.inherited: list[CheckpointRef] = []
        self.supersedes = False
        self.is_started = self._has_links = True
        self.entries = dict.fromkeys(entries)
        self.shortlist = Shortlist(entries)
        self.saves = Counter(entry.summary.time for entry in entries)
        self.deleted: list[CheckpointRef] = []
        self._series = self.shortlist.series
        self._scores = {name: sorted(_scores_of(series)) for name, series in self._series.items()}
        self.latest = catalog.latest(entries)
        self.best = retention.best(entries)

    @property
    def newest(self) -> CheckpointRef | None:
        """The furthest checkpoint, resumable or not."""
        return max(self.entries, key=lambda entry: entry.progress, default=None)

    def start_anew(self, start: CheckpointRef | None, origin: Origin | None, run_id: str | None = None) -> None:
        """Abandon all that the folders hold, for a run from zero or from a checkpoint that lies elsewhere.

        Such a run inherits the ranked best that the other had at `start`.
        """
        self._start(RunIdentity(run_id or uuid.uuid4().hex, start.serial if start else 0, origin), [])
        self.abandoned = list(self.listing.stored)
        self.supersedes = True
        if start:
            self.inherited = catalog.best_as_of(start, catalog.scan_run(start.root).stored)

    def continue_run(self, start: CheckpointRef, origin: Origin | None) -> None:
        """Go on from one of this folder's checkpoints. What came after it is abandoned."""
        run = RunIdentity(start.summary.run_id, start.serial, origin, start.summary.forks, limits_of(start.manifest()))

        def is_later(entry: CheckpointRef) -> bool:
            if entry.summary.run_id != run.run_id:
                return not entry.is_from_other_run and entry.summary.iter > start.summary.iter
            return entry.serial > start.serial if entry.users_policy else not entry.position.leads_to(run.position)

        sound = [entry for entry in self.listing.stored if entry not in self.damaged]
        self._start(run, [entry for entry in sound if entry.summary.run_id == run.run_id and not is_later(entry)])
        self.abandoned = [*self.damaged, *filter(is_later, sound)]
        self.supersedes = bool(self.abandoned or self.listing.broken)

    def keep_going(self, run: RunIdentity, refusal: str | None = None) -> None:
        """Go on with a run that is in memory, and leave all that is here in place.

        With `refusal`, it is an error that ends with this advice if another run has saved here since.
        """
        stored = self.listing.stored
        own = [entry for entry in stored if entry.summary.run_id == run.run_id]
        serial = max([run.serial, *(entry.serial for entry in own)])
        if refusal and (serial > run.serial or (stored and not own)):
            raise CheckpointError(f"Another run has saved checkpoints in {self.folders.home} since. {refusal}")
        self._start(run._replace(serial=serial), own)
        self._has_links = len(own) == len(stored)  # Else they are the folder's own run's.

    def fork(self, serial: int) -> None:
        """Start a new branch after `serial`, as the serials after it are about to be counted again.

        Copies of the abandoned checkpoints may lie anywhere, and the branch's token tells the new ones from them.
        """
        self.run = self.run._replace(forks=(*self.run.forks, (serial, uuid.uuid4().hex[:12])))

    def _add(self, entry: CheckpointRef) -> None:
        """Add one checkpoint, without a pass over all the others."""
        self.entries[entry] = None
        self.shortlist.add(entry)
        self.saves[entry.summary.time] += 1
        for score in _scores_of([entry]):
            bisect.insort(self._scores.setdefault(entry.policy.series, []), score)
        self.latest = catalog.latest(filter(None, [self.latest, entry]))
        if entry.policy.score is not None:
            self.best = retention.best([*self.shortlist, *filter(None, [self.best]), entry])

    def rescan(self) -> None:
        """List the folders again, and forget which checkpoints were found damaged."""
        self.listing = catalog.scan(self.folders.home / str(path) for path in self.folders.paths)
        self.damaged: list[CheckpointRef] = []
        self.come_after(self.listing.stored)

    def come_after(self, others: Iterable[CheckpointRef]) -> None:
        """Give every save from now on a later time than these have, whatever the clock says."""
        for entry in others:
            with contextlib.suppress(ValueError, TypeError):  # Somebody else has written that manifest.
                self._last_time = max(self._last_time, datetime.fromisoformat(entry.summary.time))

    def _next_time(self) -> str:
        """The time for a new save. Times say which of two branches or runs is the newer, so they never go back.

        They also tell saves apart. So while the clock is behind, the step is a random one of up to 10 ms.
        """
        step = timedelta(microseconds=1 + uuid.uuid4().int % 10_000)
        now = datetime.now(timezone.utc)
        self._last_time = now if now > self._last_time else self._last_time + step
        return self._last_time.isoformat(timespec="microseconds")

    def named(self, location: Location) -> CheckpointRef | None:
        """The run's own checkpoint that a name in the work folder means, whichever `save_dir` it lies in.

        The folder itself may still hold those of an abandoned run, which `latest` and `best` must not mean.
        """
        home = self.folders.home.absolute()
        if location.absolute() == home:
            return self.latest
        if location.parent.absolute() != home:
            return None
        name = location.name.removesuffix(MODEL_SUFFIX)
        if name in catalog.ALIASES:
            return self.latest if name == "latest" else self.best
        namesakes = [entry for entry in self.entries if entry.name == name]
        return min(namesakes, key=lambda entry: entry.folder.absolute() != home, default=None)

    def covers(self, request: SaveRequest, point: SavePoint) -> bool:
        """Whether the run already has what `request` would save at `point`."""
        series = request.policy.series
        return any(
            (entry.summary.iter, entry.summary.epoch) == (point.iter, point.epoch)
            and (entry.policy.series == series or (series == retention.RECOVERY and entry.resumable))
            for entry in self.entries
        )

    def earns_place(self, request: SaveRequest) -> bool:
        """Whether retention would keep what `request` saves. Only one with a score can fail to."""
        policy = request.policy
        inherited = [entry for entry in self.inherited if entry.policy.series == policy.series]
        return policy.score is None or retention.earns_place(
            policy, chain(self._series.get(policy.series, []), inherited)
        )

    def take_over(self) -> None:
        """Before the first save: move what was abandoned, and finish the pruning that a crash cut short."""
        if self.supersedes:
            self._supersede(self.abandoned)
            self.abandoned = []
            self.supersedes = False
        for entry in self.inherited:
            try:
                self.copy_in(entry, as_own=True)
            except CheckpointError as error:
                self.logger.warning(f"Could not copy {entry}: {error}")
        self.inherited = []
        self.prune()

    def clear_for(self, run_id: str) -> None:
        """Supersede at once what is damaged or belongs to another run."""
        self.folders.set_records_aside(keep_copy=False)
        self._supersede(
            [entry for entry in self.listing.stored if entry.summary.run_id != run_id or entry in self.damaged]
        )

    def _supersede(self, entries: list[CheckpointRef]) -> None:
        """Move these checkpoints and those with broken manifests away. Manifests go first, as in a deletion."""
        prefixes = [*self.listing.broken, *(entry.prefix for entry in entries)]
        manifests = [(prefix.local.parent, prefix.name + SUFFIX) for prefix in prefixes]
        self.folders.supersede(manifests + [file for prefix in prefixes for file in _files_of(prefix)])
        moved = set(entries)
        self.listing.stored = [entry for entry in self.listing.stored if entry not in moved]
        self.listing.broken = {}
        self.damaged = []

    def plan(self, requests: list[SaveRequest], point: SavePoint, shards: int) -> list[PlannedCheckpoint]:
        """Take the next serial, and give each request a folder, a free name and a manifest.

        `shards` is the number of parts that each checkpoint is written in, or 0 if the model is not sharded.
        """
        self.run = self.run._replace(serial=self.run.serial + 1, limits=followed_by(self.run.limits, point.limits))
        time = self._next_time()
        fields = {key: value for key, value in vars(point).items() if key != "between_epochs"} | self.run._asdict()
        targets: list[PlannedCheckpoint] = []
        for request in requests:
            folder = self.folders.resolve(request.save_dir)
            planned = {target.manifest.name for target in targets if target.folder == folder}
            manifest = Manifest(
                name=self._free_name(folder, point.name_for(request), planned),
                time=time,
                torch_version=str(torch.__version__),
                resumable=request.save_trainer_state,
                policy=request.policy,
                shards=shards,
                **self._placement(folder),
                **fields,
            )
            targets.append(PlannedCheckpoint(folder, manifest, request.trainable_only))
        return targets

    def _placement(self, folder: Path) -> dict[str, Any]:
        """The fields of a manifest that tie a checkpoint in `folder` to this run's work folder."""
        root = os.path.relpath(self.folders.work_dir.resolve(), folder.resolve())
        return {"save_dir": self.folders.name_of(folder), "root": root}

    def _free_name(self, folder: Path, name: str, planned: Iterable[str] = ()) -> str:
        return naming.free_name(name, lambda candidate: candidate in planned or commit.is_taken(folder, candidate))

    def record(self, targets: list[PlannedCheckpoint]) -> list[CheckpointRef]:
        """Enter checkpoints that have committed, and prune what they replace."""
        entries = [
            CheckpointRef(self.folders.home / str(target.folder), target.manifest.name, _summary(target.manifest))
            for target in targets
        ]
        self.shortlist.settle()
        self.deleted = []
        for entry in entries:
            self._add(entry)
            self.logger.info(f"Saved {entry}{self._describe_rank(entry)}.")
        self.prune()
        return entries

    def best_of(self, series: str) -> str | None:
        """The prefix of the best checkpoint of a series, if it has any with a score."""
        best = retention.best(self._series.get(series, []))
        return str(best.prefix) if best else None

    def _describe_rank(self, entry: CheckpointRef) -> str:
        """For the log, how a checkpoint's score stands in its series. Empty without a score."""
        policy = entry.policy
        if policy.score is None:
            return ""
        scores = self._scores.get(policy.series, [])  # In a tie the earlier one ranks higher.
        if policy.rule == "min":
            place = bisect.bisect_right(scores, policy.score)
        else:
            place = len(scores) - bisect.bisect_left(scores, policy.score)
        return f": {policy.metric_key} {policy.score:.6g} is {'the best' if place == 1 else f'number {place}'} so far"

    def prune(self, *, finished: bool = False) -> None:
        """Delete what retention no longer keeps, and bring chosen names and the two links up to date.

        A `finished` run also deletes what it had kept only for a resume.
        """
        candidates = list(dict.fromkeys([*self.shortlist, *filter(None, [self.latest])]))
        doomed = retention.surplus(candidates) if finished else retention.prunable(candidates)
        doomed = [entry for entry in doomed if entry in self.shortlist]
        for entry in doomed:
            self._delete(entry)
        if self.latest in doomed:
            self.latest = catalog.latest(self.entries)
        for entry in list(self.shortlist):
            self._claim_name(entry)
        if self._has_links:
            self._update_link("latest", self.latest)
            self._update_link("best", self.best)

    def _delete(self, entry: CheckpointRef) -> None:
        """Delete a checkpoint's files, and forget it."""
        try:
            commit.delete(entry)
        except DamagedCheckpointError as error:  # Without a sound manifest, no file is known to be ours.
            self.logger.warning(f"{error} Its files stay.")
        del self.entries[entry]
        self.shortlist.remove(entry)
        self.saves[entry.summary.time] -= 1
        if not self.saves[entry.summary.time]:
            del self.saves[entry.summary.time]
        for score in _scores_of([entry]):
            self._scores[entry.policy.series].remove(score)
        self.deleted.append(entry)
        self.logger.info(f"Deleted {entry}.")

    def _claim_name(self, entry: CheckpointRef) -> None:
        """Rename a checkpoint to the name that the user chose for it, once that is free.

        Saving under a name again never overwrites: the new one commits as `name_v1`, the old one is pruned, and then
        the name moves. So a crash at any point leaves one of them whole.
        """
        name = entry.policy.series.removeprefix(retention.NAMED)
        if entry.users_policy or name in (entry.policy.series, entry.name) or commit.is_taken(entry.folder.local, name):
            return
        commit.commit_links(entry.prefix.local, entry.folder.local, entry.manifest().renamed(name))
        commit.delete(entry)
        self.logger.info(f"Renamed {entry} to {name}.")
        entry.name = entry.summary.name = name

    def _update_link(self, alias: str, entry: CheckpointRef | None) -> None:
        """Point `latest.pth` or `best.pth` at a checkpoint's model file. A real file of that name is left alone."""
        link = self.folders.work_dir / (alias + MODEL_SUFFIX)
        if link.exists() and not link.is_symlink():
            return
        file = None if entry is None else (entry.prefix + MODEL_SUFFIX).local
        with contextlib.suppress(OSError):  # Links are a convenience, and not every file system has them.
            if file is None or not file.exists():
                if not link.exists():
                    link.unlink(missing_ok=True)
            elif not link.is_symlink() or os.readlink(link) != self.folders.name_of(file):
                draft = commit.staging_prefix(self.folders.work_dir, link.name)
                os.symlink(self.folders.name_of(file), draft)
                os.replace(draft, link)

    def copy_in(
        self, entry: CheckpointRef, *, as_own: bool, leaves_shards: bool = False, spare: Path | None = None
    ) -> CheckpointRef:
        """Copy a checkpoint here from another folder or a URL, and return the copy.

        Args:
            entry: The checkpoint to copy.
            as_own: Make the copy one of this run's. Else it still belongs to the run that saved it.
            leaves_shards: Of a sharded one, commit only the manifest, since each node fetches the shards that it needs.
            spare: A local prefix that may have some of its files already.
        """
        manifest = entry.manifest()
        known = {self.folders.name_of(path): path for path in self.folders.paths}
        folder = known.get(manifest.save_dir, self.folders.work_dir)
        own = {"run_id": self.run.run_id, "origin": self.run.origin, "forks": self.run.forks, "inherited": True}
        changes = self._placement(folder) | (own if as_own else {})
        manifest = manifest.renamed(self._free_name(folder, naming.check_name(manifest.name)), **changes)
        if leaves_shards and manifest.shards:
            copy = commit.commit(folder, manifest, elsewhere={record.name for record in manifest.files})
        else:
            copy = commit.commit_copy(entry.prefix, folder, manifest, spare)
            self.logger.info(f"Copied {entry} to {copy}.")
        self.listing.stored.append(copy)
        if as_own:
            self._add(copy)
        return copy


def _scores_of(entries: Iterable[CheckpointRef]) -> list[float]:
    """The scores that rank, which NaN does not."""
    return [score for entry in entries if (score := entry.policy.score) is not None and not math.isnan(score)]


def _summary(manifest: Manifest) -> Summary:
    """A manifest without its large fields, to keep in memory."""
    return Summary.model_construct(**{key: getattr(manifest, key) for key in Summary.model_fields})


def _files_of(prefix: Location) -> list[tuple[Path, str]]:
    """A checkpoint's files, each as a folder and a name. If its manifest is damaged, those with standard names."""
    try:
        suffixes = list(Manifest.read(prefix + SUFFIX).suffixes())
    except (DamagedCheckpointError, FileNotFoundError):
        suffixes = suffixes_found(prefix)
    return [(prefix.local.parent, prefix.name + suffix) for suffix in suffixes]
