"""The checkpoints that belong to a run: naming new ones, pruning old ones, superseding abandoned ones.

It lives on rank 0, and is rebuilt from the manifests at each start, so it never disagrees with the disk.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import re
import uuid
from collections.abc import Iterable
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...errors import CheckpointError, DamagedCheckpointError
from ...storage.location import Location
from ..format.manifest import ALL, MODEL_SUFFIX, STATE_SUFFIX, SUFFIX, Manifest, Summary, parse_manifest
from . import catalog, commit, naming, retention
from .catalog import CheckpointRef, Position
from .folders import RunFolders
from .request import SaveRequest

Origin = dict[str, Any]  # The names of the checkpoint that a run was started from, and `load_all_state`.


class RunIdentity(NamedTuple):
    """What makes a later save part of the same run."""

    run_id: str
    serial: int  # That of its last save.
    origin: Origin | None
    forks: tuple[tuple[int, str], ...]


@dataclasses.dataclass
class SavePoint:
    """Where the run is when it saves."""

    epoch: int
    iter: int
    inner_iter: int = 0
    updates: int = 0
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    between_epochs: bool = False

    def name_for(self, request: SaveRequest) -> str:
        epoch = self.epoch if self.between_epochs else self.epoch + 1
        if request.name is not None:
            return request.name
        if request.series == retention.RECOVERY:
            return f"recovery_{self.iter}"
        if request.series == retention.ANCHORS:
            return f"rollback_{self.iter}"
        if request.filename is not None:
            counters = {"epoch": epoch, "iter": self.iter, "step": self.iter, "updates": self.updates}
            # A save may come before the first evaluation.
            metrics = self.metrics or dict.fromkeys(naming.metrics_in(request.filename), float("nan"))
            return naming.from_template(request.filename, {**metrics, **counters})
        unit = request.unit or ("epoch" if self.between_epochs else "iter")
        number = {"epoch": epoch, "update": self.updates}.get(unit, self.iter)
        return naming.default_name(unit, number, request.metric_key, request.score)


@dataclasses.dataclass
class PlannedCheckpoint:
    """A checkpoint to write. Its manifest has no files yet."""

    folder: Path
    manifest: Manifest
    trainable_only: bool

    @property
    def prefix(self) -> Path:
        return self.folder / self.manifest.name


class RunHistory:
    """Owns the run's identity and the list of its local checkpoints.

    A save's job calls `record` on its own thread. The training thread joins that job before it changes anything here.
    """

    def __init__(self, folders: RunFolders, logger: logging.Logger) -> None:
        self.folders = folders
        self.logger = logger
        self.rescan()
        self.start_run(None)
        self.is_started = False

    @property
    def identity(self) -> RunIdentity:
        return RunIdentity(self.run_id, self.serial, self.origin, self.forks)

    @property
    def position(self) -> Position:
        return Position(self.run_id, self.serial, self.forks)

    @property
    def newest(self) -> CheckpointRef | None:
        """The furthest checkpoint, resumable or not."""
        return max(self.entries, key=lambda entry: entry.progress, default=None)

    def start_run(self, origin: Origin | None, serial: int = 0, run_id: str | None = None) -> None:
        """Begin a run that owns nothing yet."""
        self.run_id, self.serial, self.origin = run_id or uuid.uuid4().hex, serial, origin
        self.forks: tuple[tuple[int, str], ...] = ()
        self.abandoned: list[CheckpointRef] = []
        self.inherited: list[CheckpointRef] = []  # The ranked best of the folder that the run was resumed from.
        self.supersedes = False
        self._own([])

    def abandon_all(self) -> None:
        self.abandoned, self.supersedes = list(self.listing.stored), True

    def fork(self, serial: int) -> None:
        """The serials after this one are about to be counted again. A copy of the earlier ones may lie anywhere."""
        self.forks = (*self.forks, (serial, uuid.uuid4().hex[:12]))

    def continue_run(self, start: CheckpointRef, origin: Origin | None) -> None:
        """Go on from one of this folder's checkpoints. What came after it is abandoned."""
        self.run_id, self.serial, self.origin = start.summary.run_id, start.serial, origin
        self.forks = start.summary.forks
        own, self.abandoned, self.inherited = [], list(self.damaged), []
        for entry in self.listing.stored:
            is_own = entry.summary.run_id == self.run_id
            if entry in self.damaged or (entry.is_from_other_run and not is_own):
                continue
            is_later = entry.serial > start.serial if entry.users_policy else not entry.position.leads_to(self.position)
            if is_later if is_own else entry.summary.iter > start.summary.iter:
                self.abandoned.append(entry)
            elif is_own:
                own.append(entry)
        self.supersedes = bool(self.abandoned or self.listing.broken)
        self._own(own)

    def keep_going(self, run: RunIdentity) -> None:
        """Go on with a run that is in memory, and leave all that is here in place."""
        own = [entry for entry in self.listing.stored if entry.summary.run_id == run.run_id]
        self.start_run(run.origin, max([run.serial, *(entry.serial for entry in own)]), run.run_id)
        self.forks = run.forks
        self._own(own)
        self._has_links = len(own) == len(self.listing.stored)  # Else they are the folder's own run's.

    def _own(self, entries: list[CheckpointRef]) -> None:
        self.is_started = self._has_links = True
        self.entries = dict.fromkeys(entries)
        # Pruning looks at these alone, so a save costs the same however many are kept for good.
        limited = {name for name, series in retention.by_series(entries).items() if any(map(_is_limited, series))}
        self._prunable = [entry for entry in entries if entry.policy.series in limited]
        self._unlimited = retention.by_series(entry for entry in entries if entry.policy.series not in limited)
        self.latest = catalog.latest(entries)
        self.best = retention.best(entries)

    def add(self, entry: CheckpointRef) -> None:
        self.entries[entry] = None
        series = entry.policy.series
        if _is_limited(entry) or any(other.policy.series == series for other in self._prunable):
            self._prunable += [*self._unlimited.pop(series, []), entry]
        else:
            self._unlimited.setdefault(series, []).append(entry)
        self.latest = catalog.latest(filter(None, [self.latest, entry]))
        if entry.policy.score is not None:
            self.best = retention.best([*self._prunable, *filter(None, [self.best]), entry])

    def rescan(self) -> None:
        self.listing = catalog.scan(self.folders.home / str(path) for path in self.folders.paths)
        self.damaged: list[CheckpointRef] = []

    def note_damage(self, entries: list[CheckpointRef]) -> None:
        """They are superseded with whatever the start abandons."""
        self.damaged += entries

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
        policy = request.policy
        if policy.score is None:
            return True
        rivals = [entry for entry in self._prunable + self.inherited if entry.policy.series == policy.series]
        return retention.earns_place(policy, rivals + self._unlimited.get(policy.series, []))

    def take_over(self) -> None:
        """Before the first save: move what was abandoned, and finish the pruning that a crash cut short."""
        if self.supersedes:
            self._supersede(self.abandoned)
            self.abandoned, self.supersedes = [], False
        self.bring_along(self.inherited, as_own=True)
        self.inherited = []
        self.prune()

    def clear_for(self, run_id: str) -> None:
        """Supersede at once what is damaged or belongs to another run."""
        self.folders.set_records_aside(keep_copy=False)
        self._supersede(
            [entry for entry in self.listing.stored if entry.summary.run_id != run_id or entry in self.damaged]
        )

    def _supersede(self, entries: list[CheckpointRef]) -> None:
        prefixes = [*self.listing.broken, *(entry.prefix for entry in entries)]
        manifests = [(prefix.local.parent, prefix.name + SUFFIX) for prefix in prefixes]
        self.folders.supersede(manifests + [file for prefix in prefixes for file in _files_of(prefix)])
        moved = set(entries)
        self.listing.stored = [entry for entry in self.listing.stored if entry not in moved]
        self.listing.broken, self.damaged = {}, []

    def plan(self, requests: list[SaveRequest], point: SavePoint, shards: int) -> list[PlannedCheckpoint]:
        """Name this point's checkpoints."""
        self.serial += 1
        time = datetime.now(timezone.utc).isoformat(timespec="microseconds")
        fields = {key: value for key, value in vars(point).items() if key != "between_epochs"}
        targets: list[PlannedCheckpoint] = []
        for request in requests:
            folder = self.folders.resolve(request.save_dir)
            planned = {target.manifest.name for target in targets if target.folder == folder}
            manifest = Manifest(
                name=self.free_name(folder, point.name_for(request), planned),
                run_id=self.run_id,
                serial=self.serial,
                forks=self.forks,
                time=time,
                torch_version=str(torch.__version__),
                resumable=request.save_trainer_state,
                policy=request.policy,
                shards=shards,
                **self.placement(folder),
                **fields,
            )
            targets.append(PlannedCheckpoint(folder, manifest, request.trainable_only))
        return targets

    def placement(self, folder: Path) -> dict[str, Any]:
        root = os.path.relpath(self.folders.work_dir.resolve(), folder.resolve())
        return {"save_dir": self.folders.name_of(folder), "root": root, "origin": self.origin}

    def free_name(self, folder: Path, name: str, planned: Iterable[str] = ()) -> str:
        return naming.free_name(name, lambda candidate: candidate in planned or commit.is_taken(folder, candidate))

    def record(self, targets: list[PlannedCheckpoint]) -> list[CheckpointRef]:
        """Enter checkpoints that have committed, and prune what they replace."""
        entries = [
            CheckpointRef(self.folders.home / str(target.folder), target.manifest.name, _summary(target.manifest))
            for target in targets
        ]
        for entry in entries:
            self.add(entry)
            self.logger.info(f"Saved {entry}{self._standing(entry)}.")
        self.prune()
        return entries

    def best_of(self, series: str) -> CheckpointRef | None:
        return retention.best(entry for entry in self.entries if entry.policy.series == series)

    def _standing(self, entry: CheckpointRef) -> str:
        policy = entry.policy
        if policy.score is None:
            return ""
        series = [other for other in self._prunable if other.policy.series == policy.series]
        place = retention.ranked(series or self._unlimited[policy.series]).index(entry) + 1
        return f": {policy.metric_key} {policy.score:.6g} is {'the best' if place == 1 else f'number {place}'} so far"

    def prune(self, *, finished: bool = False) -> None:
        candidates = list(dict.fromkeys([*self._prunable, *filter(None, [self.latest])]))
        doomed = retention.surplus(candidates) if finished else retention.prunable(candidates)
        doomed = [entry for entry in doomed if entry in self._prunable]
        for entry in doomed:
            self._delete(entry)
            self.logger.info(f"Deleted {entry}.")
        if self.latest in doomed:
            self.latest = catalog.latest(self.entries)
        for entry in list(self._prunable):
            self._claim_name(entry)
        if self._has_links:
            self._link("latest", self.latest)
            self._link("best", self.best)

    def _delete(self, entry: CheckpointRef) -> None:
        try:
            commit.delete(entry)
        except DamagedCheckpointError as error:  # Without a sound manifest, no file is known to be ours.
            self.logger.warning(f"{error} Its files stay.")
        del self.entries[entry]
        self._prunable.remove(entry)

    def _claim_name(self, entry: CheckpointRef) -> None:
        """A chosen name that was saved again moves to the new checkpoint once the old one is gone."""
        name = entry.policy.series.removeprefix(retention.NAMED)
        if entry.users_policy or name in (entry.policy.series, entry.name) or commit.is_taken(entry.folder.local, name):
            return
        commit.commit_links(entry.prefix.local, entry.folder.local, entry.manifest().renamed(name))
        commit.delete(entry)
        self.logger.info(f"Renamed {entry} to {name}.")
        entry.name = entry.summary.name = name

    def _link(self, alias: str, entry: CheckpointRef | None) -> None:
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

    def bring_along(self, others: Iterable[CheckpointRef], *, as_own: bool) -> None:
        for entry in others:
            try:
                self.copy_in(entry, as_own=as_own)
            except CheckpointError as error:
                self.logger.warning(f"Could not copy {entry}: {error}")

    def copy_in(
        self, entry: CheckpointRef, *, as_own: bool, leaves_shards: bool = False, spare: Path | None = None
    ) -> CheckpointRef:
        """Copy a checkpoint from another folder or a URL. Unless `as_own`, it keeps its run.

        With `leaves_shards`, a sharded one is only entered. The prefix `spare` may have some of its files already.
        """
        manifest = entry.manifest()
        known = {self.folders.name_of(path): path for path in self.folders.paths}
        folder = known.get(manifest.save_dir, self.folders.work_dir)
        own = {"run_id": self.run_id, "inherited": True, "forks": self.forks}
        changes = self.placement(folder) | (own if as_own else {"origin": manifest.origin})
        manifest = manifest.renamed(self.free_name(folder, naming.check_name(manifest.name)), **changes)
        if leaves_shards and manifest.shards:
            copy = commit.commit(folder, manifest, elsewhere={record.name for record in manifest.files})
        else:
            copy = commit.commit_copy(entry.prefix, folder, manifest, spare)
            self.logger.info(f"Copied {entry} to {copy}.")
        self.listing.stored.append(copy)
        if as_own:
            self.add(copy)
        return copy


def _is_limited(entry: CheckpointRef) -> bool:
    return entry.policy.keep != ALL or entry.policy.series == retention.RECOVERY


def _summary(manifest: Manifest) -> Summary:
    return Summary.model_construct(**{key: getattr(manifest, key) for key in Summary.model_fields})


def _files_of(prefix: Location) -> list[tuple[Path, str]]:
    folder, file = prefix.local.parent, prefix + SUFFIX
    try:
        suffixes = list(parse_manifest(file.read(), file).suffixes())
    except (DamagedCheckpointError, FileNotFoundError):
        pattern = re.compile(rf"{re.escape(prefix.name)}(_rank\d+)?({MODEL_SUFFIX}|{STATE_SUFFIX})")
        return [(folder, name) for name in os.listdir(folder) if pattern.fullmatch(name)]
    return [(folder, prefix.name + suffix) for suffix in suffixes]
