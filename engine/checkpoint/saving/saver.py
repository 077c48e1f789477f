"""The save in flight. There is one at most."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Literal

from ...distributed.world import World
from ...errors import DivergedStateError
from ..codecs import SnapshotWriter
from ..format import shards
from ..history.run_history import PlannedCheckpoint
from ..snapshot import Snapshot
from ..state.checkpointable import Checkpointable
from .host_copy import HostBuffers, HostCopy
from .job import OnCommit, SaveJob, Site

AsyncSave = bool | Literal["overlap"]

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
