"""The save in flight. There is one at most."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from ...distributed.world import World
from ...errors import CheckpointError, DivergedStateError
from ...process.threads import give_way
from ...storage import disk
from ..format import shards
from ..format.manifest import FileRecord
from ..format.shards import shard_suffix, written_part
from ..history import commit
from ..history.folders import TakenOverError
from ..history.nodes import LocalShards, Nodes
from ..history.run_history import PlannedCheckpoint
from ..processor import SnapshotWriter
from ..snapshot import Snapshot
from ..state.checkpointable import Checkpointable
from .divergence import find_divergence
from .host_copy import HostBuffers, HostCopy

AsyncSave = bool | Literal["overlap"]
# The run's id, and the times of the saves whose shards the other nodes keep. None if all stay.
InUse = tuple[str, set[str]] | None
OnCommit = Callable[[list[PlannedCheckpoint]], InUse]

# On the way out after an error, other ranks may never finish their shards.
_SHARDED_GRACE = 20.0


class Saver:
    """Takes a snapshot and hands it to a job. It owns that job and the host buffers, on the training thread."""

    def __init__(
        self,
        subject: Checkpointable,
        world: World,
        async_save: AsyncSave,
        logger: logging.Logger,
        before_commit: Callable[[], None],
    ) -> None:
        self._subject, self._world, self._async_save = subject, world, async_save
        self._logger, self._before_commit = logger, before_commit
        self._job: SaveJob | None = None
        self._buffers = HostBuffers()
        self._durable: list[Path] = []
        self._warned_of_memory = False
        self.on_divergence: Callable[[str], None] | None = None  # With this, such a save does not end the run.
        self.cost = 0.0  # Seconds that the last save took from training.

    @property
    def in_flight(self) -> list[PlannedCheckpoint]:
        return self._job.targets if self._job else []

    @property
    def is_writing(self) -> bool:
        """Whether a job is under way that can end without the training thread."""
        job = self._job
        return job is not None and not job.done.is_set() and (job.copy is None or job.copy.is_released)

    @property
    def has_finished_save(self) -> bool:
        """Whether `poll` has something to return or to raise."""
        return bool(self._durable) or (self._job is not None and self._job.done.is_set())

    def start(
        self,
        targets: list[PlannedCheckpoint],
        parameters: Collection[str],
        writer: SnapshotWriter,
        on_commit: OnCommit,
        site: Site,
    ) -> None:
        """Save one point's checkpoints, after those in flight. `parameters` must be finite. A collective."""
        self.join()
        started, is_sharded = time.perf_counter(), bool(targets[0].manifest.shards)
        snapshots = self._capture(targets)
        if is_sharded:
            part = shards.written_part(self._world.rank, targets[0].manifest.shards, self._world.size)
            snapshots = {
                kind: Snapshot({}) if part is None else shards.own_part(snapshot, part)
                for kind, snapshot in snapshots.items()
            }
        if self._world.is_main or is_sharded:
            if copy := self._copy(list(snapshots.values()), is_sharded):
                snapshots = dict(zip(snapshots, copy.snapshots, strict=True))
            ranks = self._world.background if is_sharded else World()
            self._launch(
                SaveJob(targets, snapshots, parameters, writer, ranks, self._before_commit, on_commit, site, copy)
            )
        self.cost = time.perf_counter() - started

    def _capture(self, targets: list[PlannedCheckpoint]) -> dict[bool, Snapshot]:
        """The snapshots by `trainable_only`. They share their tensors."""
        base = self._subject.weights.base
        whole = self._subject.capture(with_state=any(target.manifest.resumable for target in targets))
        frozen = [name for name in base.names() if name in whole.model]
        if whole.trainer_state is not None:
            whole.trainer_state["trained"] = sorted(base.trained)
        snapshots: dict[bool, Snapshot] = {}
        note = self._subject.weights.pretrained.make(whole.model, base.trained) if self._world.is_main else None
        for target in targets:
            target.manifest.pretrained = note
            snapshots.setdefault(target.trainable_only, whole)
            if target.manifest.resumable:
                target.manifest.format = (whole.trainer_state or {}).get("format", 1)
            if target.trainable_only and frozen:
                target.manifest.base = base.fingerprint(whole.model, frozen)
                left_out = set(frozen)
                model = {key: value for key, value in whole.model.items() if key not in left_out}
                snapshots[True] = Snapshot(model, whole.trainer_state)
        return snapshots

    def _copy(self, snapshots: list[Snapshot], is_sharded: bool) -> HostCopy | None:
        """Start the copy that lets the job run in the background; None if it is to run in the foreground."""
        if not self._async_save:
            return None
        sharers = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if is_sharded else 1
        stable = self._subject.stable_tensors() if self._async_save == "overlap" else ()
        copy = self._buffers.stage(snapshots, stable, sharers)
        if copy is None and not self._warned_of_memory:
            self._warned_of_memory = True
            self._logger.warning("Memory is too short for a copy of the state, so saving pauses training.")
        return copy

    def _launch(self, job: SaveJob) -> None:
        self._job = job
        # A rank that writes in the foreground waits for the others' shards, which must not wait for its next step.
        is_awaited = job.ranks.size > 1 and self._async_save == "overlap" and self._world.any(job.copy is None)
        if job.copy is None or not _has_started(job):
            job.run_in_foreground()
            self.join()
        elif is_awaited:
            job.copy.wait_for_copy()

    def wait_for_copy(self) -> float:
        """Call before the weights or the optimizers change. Returns the seconds that an overlapped copy held us."""
        if self._job is None or self._job.copy is None:
            return 0.0
        started = time.perf_counter()
        self._job.copy.wait_for_copy()
        self.cost += (waited := time.perf_counter() - started)
        return waited

    def join(self) -> None:
        """Wait until the save in flight is durable. One that failed raises here."""
        if (job := self._job) is None:
            return
        self.wait_for_copy()
        job.done.wait()
        self._job = None
        if isinstance(job.error, DivergedStateError) and self.on_divergence is not None:
            self.on_divergence(str(job.error))
        elif job.error is not None:
            raise job.error
        elif self._world.is_main:
            self._durable += [target.prefix for target in job.targets]

    def poll(self) -> list[Path]:
        """On rank 0, the checkpoints that have become durable since the last call. A save that failed raises here."""
        if self._job is not None and self._job.done.is_set():
            self.join()
        durable, self._durable = self._durable, []
        return durable

    def close(self, *, wait: bool) -> None:
        """Let a save in flight commit if it can, and else cancel it. No collective, as this follows errors too."""
        job = self._job
        try:
            if job is not None:
                self.wait_for_copy()
                if wait and job.done.wait(_SHARDED_GRACE if job.ranks.size > 1 else None) and job.error:
                    self._logger.error(str(job.error))
        finally:
            self._buffers.release()
            if job is not None and not job.done.is_set():
                job.cancelled = True
            else:
                self._job = None


def _has_started(job: SaveJob) -> bool:
    try:
        threading.Thread(target=job.run, name="engine-save", daemon=True).start()
    except RuntimeError:  # The process may have no more threads, or no room for one.
        return False
    return True


class Site(NamedTuple):
    """Where a rank writes."""

    work_dir: Path
    nodes: Nodes

    def keep(self, in_use: InUse) -> None:
        if in_use is not None and self.nodes.owns_folder:
            LocalShards(self.work_dir, in_use[0]).keep(in_use[1])


@dataclass
class SaveJob:
    """Writes and commits `targets`. It owns the snapshots until `done` is set, and leaves a failure in `error`."""

    targets: list[PlannedCheckpoint]
    snapshots: dict[bool, Snapshot]  # By `trainable_only`.
    parameters: Collection[str]
    writer: SnapshotWriter
    ranks: World  # All ranks if the model is sharded, else this process alone.
    before_commit: Callable[[], None]
    on_commit: OnCommit
    site: Site
    copy: HostCopy | None = None

    def __post_init__(self) -> None:
        self.error: BaseException | None = None
        self.cancelled = False
        self.done = threading.Event()

    def run_in_foreground(self) -> None:
        if self.copy is not None:
            self.copy.finish()
            self.copy.wait_for_copy()
        self.copy = None
        self.run()

    def run(self) -> None:
        try:
            self._save()
        except BaseException as error:
            self.error = error
            if self.ranks.is_main and not self.cancelled and not isinstance(error, TakenOverError):
                with contextlib.suppress(OSError):
                    for target in self.targets:
                        commit.clear_leftovers(target.folder)
        finally:
            self.snapshots = {}
            self.done.set()

    def _save(self) -> None:
        if self.copy is not None:
            self.copy.finish()
            give_way()
        # Resumable ones first: their files can serve the others, and they know what else was asked for.
        for target in sorted(self.targets, key=lambda target: not target.manifest.resumable):
            twin, files = self._twin_of(target)
            elsewhere: set[str] = set()
            if twin is None:
                parts = self.ranks.on_each(partial(self._write, target))
                files = [file for part, _ in parts for file in part]
                elsewhere = {file.name for part, is_shelved in parts if is_shelved for file in part}
            target.manifest = target.manifest.model_copy(update={"files": files})
            if self.cancelled:
                return
            self.ranks.on_main(partial(self._commit, target, twin, elsewhere))
        with _saving(self.targets[0]):
            in_use = self.ranks.on_main(lambda: self.on_commit(self.targets))
        if in_use is not None:  # Together, since no rank may begin its next save before that.
            self.ranks.on_each(partial(self.site.keep, in_use))

    def _twin_of(self, target: PlannedCheckpoint) -> tuple[PlannedCheckpoint | None, list[FileRecord]]:
        """A checkpoint of this point that has the files of `target` already, and those files."""
        for other in self.targets:
            is_alike = other.trainable_only == target.trainable_only
            if is_alike and (files := self.writer.files_to_share(other.manifest, target.manifest)):
                return other, files
        return None, []

    def _write(self, target: PlannedCheckpoint) -> tuple[list[FileRecord], bool]:
        """This rank's files, and whether they are on its node's shelf."""
        snapshot, manifest = self.snapshots[target.trainable_only], target.manifest
        state = snapshot.trainer_state if manifest.resumable else None
        if (part := written_part(self.ranks.rank, manifest.shards or 1, self.ranks.size)) is None:
            return [], False
        name = manifest.name + (shard_suffix(part) if manifest.shards else "")
        shelf = None if self.site.nodes.sees_main_folder else LocalShards(self.site.work_dir, manifest.run_id)

        def check() -> None:
            if fault := find_divergence(snapshot, self.parameters):
                raise DivergedStateError(
                    f"Training has diverged: {fault} at iteration {target.manifest.iter}. "
                    f"{target.prefix} was not saved, and earlier checkpoints are whole.",
                    target.manifest.iter,
                )

        with _saving(target):
            prefix = commit.staging_prefix(target.folder, name) if shelf is None else shelf.prefix(manifest.time, name)
            files = self.writer.write(Snapshot(snapshot.model, state, manifest.model_dump()), prefix, check)
            if shelf is not None:
                shelf.sync(manifest.time)
        if self.copy is not None:
            self.copy.confirm()
        return files, shelf is not None

    def _commit(self, target: PlannedCheckpoint, twin: PlannedCheckpoint | None, elsewhere: set[str]) -> None:
        with _saving(target):
            self.before_commit()
            if twin is None:
                commit.commit(target.folder, target.manifest, elsewhere)
            else:
                commit.commit_links(twin.prefix, target.folder, target.manifest)


def _saving(target: PlannedCheckpoint) -> contextlib.AbstractContextManager[None]:
    return disk.writing(target.prefix, CheckpointError, verb="save", advice="Earlier checkpoints are whole.")
