"""A save, from the live tensors to the commit.

The training thread captures the state and copies it to host memory, which is all the pause there is. A job then writes,
commits and prunes on a thread of its own. `async_save` chooses how much of this overlaps with training:

- False: no copy is made, and the job runs on the training thread. So it does if memory is too short for a copy.
- True: the copy is whole before training goes on.
- "overlap": the tensors that only the optimizer's step changes are copied during the next forward and backward pass.
"""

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
from typing import Literal

from ...distributed.world import World
from ...errors import CheckpointError, DivergedStateError
from ...process.threads import give_way, start_thread
from ...storage import disk
from ..format import shards
from ..format.encoding import mapping_like
from ..format.manifest import FileRecord
from ..history import commit
from ..history.folders import TakenOverError
from ..history.nodes import LocalShards, Nodes, SavesInUse
from ..history.run_history import PlannedCheckpoint
from ..processor import Codec
from ..snapshot import Snapshot
from ..state.checkpointable import Checkpointable
from .divergence import find_divergence
from .host_copy import HostBuffers, HostCopy

AsyncSave = bool | Literal["overlap"]
# Called on rank 0 once a save has committed. It returns the saves whose shards the nodes keep, or None if all stay.
Record = Callable[[list[PlannedCheckpoint]], SavesInUse | None]

# On the way out after an error, other ranks may never finish their shards.
_SHARDED_GRACE = 20.0


@dataclass
class Saver:
    """Takes snapshots and hands them to a `SaveJob`, of which there is one at most. Used on the training thread.

    Every rank has one, since capturing the state is a collective. Only rank 0 runs a job, unless the model is sharded.
    A job's error is raised by the next `join` or `poll`.
    """

    subject: Checkpointable
    world: World
    async_save: AsyncSave
    logger: logging.Logger
    before_commit: Callable[[], None]

    def __post_init__(self) -> None:
        self.job: SaveJob | None = None  # From its start until it is joined.
        self._buffers = HostBuffers()
        self.durable: list[Path] = []  # The prefixes that `poll` has yet to return.
        self._warned_of_memory = False
        self.tolerates_divergence = False  # A state with NaN is then left unsaved with a warning, not an error.
        self.cost = 0.0  # Seconds that the last save took from training.
        self.keeps_spare = False  # Whether this rank copies each save too, to write it should rank 0 die first.
        self.spare: SaveJob | None = None  # The last such job. It has not been started.

    @property
    def in_flight(self) -> list[PlannedCheckpoint]:
        """The checkpoints of the job that has not been joined yet."""
        return self.job.targets if self.job else []

    @property
    def is_writing(self) -> bool:
        """Whether a job is under way that can end without the training thread."""
        job = self.job
        return job is not None and not job.has_ended and (job.copy is None or job.copy.released.is_set())

    def start(
        self, targets: list[PlannedCheckpoint], parameters: Collection[str], codec: Codec, record: Record, nodes: Nodes
    ) -> None:
        """Start saving one point's checkpoints, once the last save is durable. A collective.

        `SaveJob` explains the arguments.
        """
        self.join()
        started = time.perf_counter()
        is_sharded = bool(targets[0].manifest.shards)
        snapshots = self._capture(targets)
        if is_sharded:
            part = shards.written_part(self.world.rank, targets[0].manifest.shards, self.world.size)
            snapshots = {
                kind: Snapshot({}) if part is None else shards.own_part(snapshot, part)
                for kind, snapshot in snapshots.items()
            }
        if self.world.is_main or is_sharded:
            copy = self._copy(list(snapshots.values()), is_sharded)
            if copy is not None:
                snapshots = dict(zip(snapshots, copy.snapshots, strict=True))
            ranks = self.world.background if is_sharded else World()
            self._launch(SaveJob(targets, snapshots, parameters, codec, ranks, self.before_commit, record, nodes, copy))
        elif self.keeps_spare and (copy := self._copy(list(snapshots.values()), is_sharded)):
            snapshots = dict(zip(snapshots, copy.snapshots, strict=True))
            self.spare = SaveJob(
                targets, snapshots, parameters, codec, World(), self.before_commit, record, nodes, copy
            )
            start_thread("spare", copy.finish)
        self.cost = time.perf_counter() - started

    def take_spare(self) -> SaveJob | None:
        """The `spare`, once its copy is whole. None if that is not to be trusted."""
        self.wait_for_copy()
        spare, self.spare = self.spare, None
        try:
            if spare is not None and spare.copy is not None:
                spare.copy.finish_on_devices()
                spare.copy.confirm()
        except CheckpointError:
            return None
        return spare

    def _capture(self, targets: list[PlannedCheckpoint]) -> dict[bool, Snapshot]:
        """Capture the state once, and note in each manifest what a reader must know of it.

        Returns the snapshots by `trainable_only`. They share their tensors, which are still the live ones.
        """
        base = self.subject.weights.base
        whole = self.subject.capture(with_state=any(target.manifest.resumable for target in targets))
        base.trained |= self.subject.weights.pretrained.unlike_source(whole.model, self.world)
        frozen = [name for name in base.names() if name in whole.model]
        if whole.trainer_state is not None:
            whole.trainer_state["trained"] = sorted(base.trained)
        snapshots: dict[bool, Snapshot] = {}
        may_commit = self.world.is_main or self.keeps_spare
        note = self.subject.weights.pretrained.make(whole.model, base.trained) if may_commit else None
        for target in targets:
            target.manifest.pretrained = note
            snapshots.setdefault(target.trainable_only, whole)
            if target.manifest.resumable:
                target.manifest.format = (whole.trainer_state or {}).get("format", 1)
            if target.trainable_only and frozen:
                target.manifest.base = base.fingerprint(whole.model, frozen)
                left_out = set(frozen)
                model = {key: value for key, value in whole.model.items() if key not in left_out}
                snapshots[True] = Snapshot(mapping_like(whole.model, model), whole.trainer_state)
        return snapshots

    def _copy(self, snapshots: list[Snapshot], is_sharded: bool) -> HostCopy | None:
        """Start the copy that lets the job run in the background; None if it is to run in the foreground."""
        if not self.async_save:
            return None
        sharers = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if is_sharded else 1
        stable = self.subject.stable_tensors() if self.async_save == "overlap" else ()
        copy = self._buffers.stage(snapshots, stable, sharers)
        if copy is None and not self._warned_of_memory:
            self._warned_of_memory = True
            self.logger.warning("Memory is too short for a copy of the state, so saving pauses training.")
        return copy

    def _launch(self, job: SaveJob) -> None:
        """Run a job on its own thread if it has a copy and a thread is to be had, and else here."""
        self.job = job
        # A rank that writes in the foreground waits for the others' shards, which must not wait for its next step.
        is_awaited = job.ranks.size > 1 and self.async_save == "overlap" and self.world.any(job.copy is None)
        if job.copy is None or not job.start_thread():
            job.run_in_foreground()
            self.join()
        elif is_awaited:
            job.copy.wait_for_copy()

    def wait_for_copy(self) -> float:
        """Call before the weights or the optimizers change. Returns the seconds that an overlapped copy held us."""
        job = self.job or self.spare
        if job is None or job.copy is None:
            return 0.0
        started = time.perf_counter()
        job.copy.wait_for_copy()
        waited = time.perf_counter() - started
        self.cost += waited
        return waited

    def join(self) -> None:
        """Wait until the save in flight is durable. One that failed raises here."""
        job = self.job
        if job is None:
            return
        self.wait_for_copy()
        job.done.wait()
        self.job = None
        if isinstance(job.error, DivergedStateError) and self.tolerates_divergence:
            self.logger.warning(str(job.error))
        elif job.error is not None:
            raise job.error
        elif self.world.is_main:
            self.durable += [target.prefix for target in job.targets]

    def poll(self) -> list[Path]:
        """On rank 0, the checkpoints that have become durable since the last call. A save that failed raises here."""
        if self.job is not None and self.job.has_ended:
            self.join()
        durable, self.durable = self.durable, []
        return durable

    def close(self, *, wait: bool) -> None:
        """Let a save in flight commit if it can, and else cancel it. No collective, as this follows errors too."""
        job = self.job
        try:
            if job is not None:
                self.wait_for_copy()
                if wait and job.done.wait(_SHARDED_GRACE if job.ranks.size > 1 else None) and job.error:
                    self.logger.error(str(job.error))
        finally:
            if job is not None and not job.has_ended:
                job.cancelled = True
            else:
                self.job = job = None  # It holds the buffers too.
            self._buffers.release()


@dataclass
class SaveJob:
    """Writes and commits one point's checkpoints, and then has them recorded.

    The state is written once: further checkpoints of the same point are hard links to the first one's files. Each
    writing rank stages its own files, and rank 0 commits when it has heard from all. The job owns the snapshots until
    `done` is set, and leaves a failure in `error`.
    """

    targets: list[PlannedCheckpoint]
    snapshots: dict[bool, Snapshot]  # By `trainable_only`.
    parameters: Collection[str]  # The keys of the weights that must be finite.
    codec: Codec
    ranks: World  # All ranks if the model is sharded, else this process alone.
    before_commit: Callable[[], None]  # Called on rank 0. It raises if the folder is no longer ours.
    record: Record
    nodes: Nodes
    copy: HostCopy | None  # What fills the snapshots' buffers. None if they have the live tensors.

    def __post_init__(self) -> None:
        self.error: BaseException | None = None
        self.cancelled = False
        self.done = threading.Event()
        self.has_ended = False  # As `done`, for the look after each step, which should cost no call.

    def start_thread(self) -> bool:
        """Run in the background. False if the process may have no more threads, or has no room for one."""
        with contextlib.suppress(RuntimeError):
            start_thread("save", self.run)
            return True
        return False

    def run_in_foreground(self) -> None:
        """Run on the training thread, which must first release a copy that the job would else wait for."""
        if self.copy is not None:
            self.copy.finish()
            self.copy.wait_for_copy()
        self.copy = None
        self.run()

    def run(self) -> None:
        """Save, and never raise. After a failure the staged files are removed, unless the folder is no longer ours."""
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
            self.has_ended = True
            self.done.set()

    def _save(self) -> None:
        """Write and commit each checkpoint in turn, and then record them all."""
        if self.copy is not None:
            self.copy.finish()
            give_way()
        # Resumable ones first: their files can serve the others, and they know what else was asked for.
        for target in sorted(self.targets, key=lambda target: not target.manifest.resumable):
            source, files = self._source_of(target)
            elsewhere: set[str] = set()
            if source is None:
                parts = self.ranks.on_each(partial(self._write, target))
                files = [file for part, _ in parts for file in part]
                elsewhere = {file.name for part, is_elsewhere in parts if is_elsewhere for file in part}
            target.manifest = target.manifest.model_copy(update={"files": files})
            if self.cancelled:
                return
            self.ranks.on_main(partial(self._commit, target, source, elsewhere))
        with _saving(self.targets[0]):
            in_use = self.ranks.on_main(lambda: self.record(self.targets))
        if in_use is not None:  # Together, since no rank may begin its next save before that.
            self.ranks.on_each(partial(self.nodes.prune_shards, in_use))

    def _source_of(self, target: PlannedCheckpoint) -> tuple[PlannedCheckpoint | None, list[FileRecord]]:
        """A checkpoint of this point that has the files of `target` already, and those files."""
        for other in self.targets:
            files = self.codec.files_to_share(other.manifest, target.manifest)
            if files and other.trainable_only == target.trainable_only:
                return other, files
        return None, []

    def _write(self, target: PlannedCheckpoint) -> tuple[list[FileRecord], bool]:
        """Write this rank's part. Returns its files, and whether they lie elsewhere than in rank 0's folder."""
        manifest = target.manifest
        snapshot = self.snapshots[target.trainable_only]
        state = snapshot.trainer_state if manifest.resumable else None
        part = shards.written_part(self.ranks.rank, manifest.shards or 1, self.ranks.size)
        if part is None:
            return [], False
        name = manifest.name + (shards.shard_suffix(part) if manifest.shards else "")

        def check() -> None:
            fault = find_divergence(snapshot, self.parameters)
            if fault:
                raise DivergedStateError(
                    f"Training has diverged: {fault} at iteration {manifest.iter}. "
                    f"{target.prefix} was not saved, and earlier checkpoints are whole.",
                    manifest.iter,
                )

        content = Snapshot(snapshot.model, state, manifest.model_dump())
        with _saving(target):
            if self.nodes.sees_main_folder:
                files = self.codec.write(content, commit.staging_prefix(target.folder, name), check)
            else:
                local = LocalShards(self.nodes.work_dir, manifest.run_id)
                files = self.codec.write(content, local.prefix(manifest.time, name), check)
                local.sync(manifest.time)
        if self.copy is not None:
            self.copy.confirm()
        return files, not self.nodes.sees_main_folder

    def _commit(self, target: PlannedCheckpoint, source: PlannedCheckpoint | None, elsewhere: set[str]) -> None:
        """On rank 0, commit the staged files, or links to those of `source`."""
        with _saving(target):
            self.before_commit()
            if source is None:
                commit.commit(target.folder, target.manifest, elsewhere)
            else:
                commit.commit_links(source.prefix, target.folder, target.manifest)


def _saving(target: PlannedCheckpoint) -> contextlib.AbstractContextManager[None]:
    """Report an OSError as a failure to save `target`."""
    return disk.writing(target.prefix, CheckpointError, verb="save", advice="Earlier checkpoints are whole.")
