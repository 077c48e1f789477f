"""Saves a run's checkpoints, at most one point at a time. Every method is called on all ranks."""

from __future__ import annotations

import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from ..config.schema import MirrorSettings
from ..distributed.world import World
from ..errors import CheckpointError
from ..storage import disk
from ..wrappers import is_sharded, named_parameters
from .format import shards
from .history import commit, retention
from .history.catalog import CheckpointRef
from .history.folders import RunFolders
from .history.mirror import Mirror
from .history.request import SaveRequest, merge
from .history.run_history import PlannedCheckpoint, RunHistory, SavePoint
from .processor import Checkpointable, CheckpointProcessor
from .saving.host_copy import HostBuffers
from .saving.job import SaveJob
from .snapshot import Snapshot

# On the way out after an error, other ranks may never finish their shards.
_SHARDED_GRACE = 20.0


class Checkpointer:
    """`history`, `folders` and `mirror` are in use on rank 0 alone."""

    history: RunHistory

    def __init__(
        self,
        work_dir: Path,
        subject: Checkpointable,
        world: World,
        processor: CheckpointProcessor,
        async_save: bool | str,
        mirror: MirrorSettings | None = None,
    ) -> None:
        self.work_dir, self.subject, self.world, self.processor = work_dir, subject, world, processor
        self.logger: logging.Logger = subject.logger
        self.async_save = async_save
        self.folders = RunFolders(work_dir, self.logger)
        self.mirror: Mirror | None = None
        self.job: SaveJob | None = None
        self.cost = 0.0  # Seconds that the last save took from training.
        self.before_commit: Callable[[], None] = lambda: None
        self._mirror_settings = mirror
        self._host_buffers = HostBuffers()
        self._durable: list[Path] = []
        self._has_taken_over = False
        self._warned_of_memory = False

    def open(self, save_dirs: Iterable[str] = ()) -> None:
        """Take the locks, clear what a crash left, and list the checkpoints."""

        def on_main() -> None:
            self.folders.open(save_dirs)
            self.history = RunHistory(self.folders, self.logger)
            if self._mirror_settings is not None:
                self.mirror = Mirror(self._mirror_settings, self.work_dir, self.logger)
                self.mirror.open()

        try:
            self.world.on_main(on_main)
            if self.world.size > 1 and self._is_sharded():
                self._check_shared_folder()
        except BaseException:
            self.folders.close()
            raise

    def _check_shared_folder(self) -> None:
        token = self.work_dir / commit.STAGING / self.world.broadcast(uuid.uuid4().hex)
        self.world.on_main(token.touch)
        if not all(seen := self.world.gather(token.exists())):
            raise CheckpointError(
                f"Rank {seen.index(False)} does not see the folder {self.work_dir} that rank 0 writes. "
                "A sharded model needs a work_dir on a file system that all machines share."
            )

    def _is_sharded(self) -> bool:
        return any(map(is_sharded, named_parameters(self.subject.model, aliases=True).values()))

    def started(self) -> None:
        """The run's start is decided anew, so its first save has to clear the way again."""
        self._has_taken_over = False

    def take_over(self) -> None:
        if self._has_taken_over:
            return
        self._has_taken_over = True
        if self.mirror is not None:
            self.mirror.follow(self.history.run_id, self.history.serial)
        self.history.take_over()
        if self.mirror is not None:  # What an earlier start had no time to upload, or this one has brought along.
            for entry in filter(_is_always_mirrored, self.history.entries):
                self.mirror.submit(entry)

    def save(
        self,
        requests: list[SaveRequest],
        point: SavePoint,
        *,
        unless_saved: Sequence[SaveRequest] = (),
        stable_tensors: Callable[[], Collection[int]] = tuple,
    ) -> list[Path]:
        """Start saving those of `requests` that would be kept, and those of `unless_saved` that are not there yet.

        `stable_tensors` gives the addresses of the tensors that may be copied late.
        """
        is_sharded = self._is_sharded()

        def plan() -> list[PlannedCheckpoint]:
            in_flight = self.job.targets if self.job else []
            if unless_saved or any(target.manifest.policy.score is not None for target in in_flight):
                self._join()  # The history must know of it to decide.
            asked = [*requests, *(request for request in unless_saved if not self.history.covers(request, point))]
            wanted = merge(request for request in asked if self.history.earns_place(request))
            if not wanted:
                return []
            self._join()
            with disk.writing(self.work_dir, CheckpointError, verb="write to"):
                self.take_over()
                return self.history.plan(wanted, point, self.world.size if is_sharded else 0)

        self.wait_for_copy()
        targets = self.world.on_main(plan)
        if not targets:
            return []
        self._join()
        started = time.perf_counter()
        snapshots = self._capture(targets, is_sharded)
        if self.world.is_main or is_sharded:
            self._launch(targets, snapshots, is_sharded, stable_tensors)
        self.cost = time.perf_counter() - started
        return [target.prefix for target in targets]

    def _capture(self, targets: list[PlannedCheckpoint], is_sharded: bool) -> dict[bool, Snapshot]:
        subject = self.subject
        whole = self.processor.capture(subject, trainer_state=any(target.manifest.resumable for target in targets))
        frozen = [name for name in subject.base.names() if name in whole.model]
        if whole.trainer_state is not None:
            whole.trainer_state["trained"] = sorted(subject.base.trained)
        snapshots: dict[bool, Snapshot] = {}
        for target in targets:
            snapshots.setdefault(target.trainable_only, whole)
            if target.trainable_only and frozen:
                target.manifest.base = subject.base.fingerprint(whole.model, frozen)
                left_out = set(frozen)
                model = {key: value for key, value in whole.model.items() if key not in left_out}
                snapshots[True] = Snapshot(model, whole.trainer_state)
        if is_sharded:
            return {kind: shards.own_part(snapshot, self.world.rank) for kind, snapshot in snapshots.items()}
        return snapshots

    def _launch(
        self,
        targets: list[PlannedCheckpoint],
        snapshots: dict[bool, Snapshot],
        is_sharded: bool,
        stable_tensors: Callable[[], Collection[int]],
    ) -> None:
        copy = None
        if self.async_save:
            sharers = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if is_sharded else 1
            copy = self._host_buffers.stage(
                list(snapshots.values()), stable_tensors() if self.async_save == "overlap" else (), sharers
            )
            if copy is None and not self._warned_of_memory:
                self._warned_of_memory = True
                self.logger.warning("Memory is too short for a copy of the state, so saving pauses training.")
        if copy is not None:
            snapshots = dict(zip(snapshots, copy.snapshots, strict=True))
        parameters = set(named_parameters(self.subject.model, aliases=True))
        writers = self.world.background if is_sharded else World()
        self.job = SaveJob(
            targets, snapshots, parameters, self.processor, writers, self.before_commit, self._record, copy
        )
        # A rank that writes in the foreground waits for the others' shards, which must not wait for its next step.
        is_awaited = is_sharded and self.async_save == "overlap" and self.world.any(copy is None)
        if copy is None:
            self.job.run()
            self._join()
        else:
            threading.Thread(target=self.job.run, name="engine-save", daemon=True).start()
            if is_awaited:
                self.wait_for_copy()

    def _record(self, targets: list[PlannedCheckpoint]) -> None:
        entries = self.history.record(targets)
        for target, entry in zip(targets, entries, strict=True):
            target.manifest = target.manifest.renamed(entry.name)  # A chosen name may have moved to it.
        if self.mirror is not None:
            for entry in (entry for entry in entries if entry in self.history.entries):
                if _is_always_mirrored(entry) or entry.serial % self.mirror.settings.interval == 0:
                    self.mirror.submit(entry)

    def wait_for_copy(self) -> None:
        """Call before the weights or the optimizers change: waits for a copy that overlaps the step."""
        if self.job is not None and self.job.copy is not None:
            self.job.copy.wait_for_copy()

    def _join(self) -> None:
        if (job := self.job) is None:
            return
        self.wait_for_copy()
        job.done.wait()
        self.job = None
        if job.error is not None:
            raise job.error
        if self.world.is_main:
            self._durable += [target.prefix for target in job.targets]

    def poll(self, *, wait: bool = False) -> list[Path]:
        """The checkpoints that have become durable since the last call. A save that failed raises here."""
        if self.job is not None and (wait or self.job.done.is_set()):
            self._join()
        durable, self._durable = self._durable, []
        return durable

    @property
    def has_finished_save(self) -> bool:
        return bool(self._durable) or (self.job is not None and self.job.done.is_set())

    def finish(self, *, finished: bool, has_trained: bool = False) -> None:
        """Wait until everything is durable. A `finished` run also prunes what it kept for a resume."""

        def on_main() -> None:
            self._join()
            with disk.writing(self.work_dir, CheckpointError, verb="write to"):
                if self._has_taken_over or (finished and (has_trained or not self.history.supersedes)):
                    self.take_over()
                    self.history.prune(finished=finished)

        self.wait_for_copy()
        self.world.on_main(on_main)
        self._join()

    def upload_rest(self) -> None:
        """The best and the last always go to the mirror. No other rank waits for this."""
        if self.mirror is not None and self._has_taken_over:
            newest = max(self.history.entries, key=lambda entry: entry.progress, default=None)
            for entry in filter(None, [self.history.best, self.history.latest, newest]):
                self.mirror.submit(entry)
            self.mirror.finish()

    def close(self, *, wait: bool = True) -> None:
        """Let a save in flight commit if it can, and give up the locks. No collective, as this follows errors too."""
        job = self.job
        try:
            if job is not None:
                self.wait_for_copy()
                if wait and job.done.wait(_SHARDED_GRACE if job.writers.size > 1 else None) and job.error:
                    self.logger.error(str(job.error))
        finally:
            self.job = None
            self._host_buffers.release()
            if self.mirror is not None:
                self.mirror.close(wait=wait)
            if job is not None and not job.done.is_set():
                job.cancelled = True
                self.folders.release()
            elif self.folders.paths:
                self.folders.close()


def _is_always_mirrored(entry: CheckpointRef) -> bool:
    policy = entry.policy
    return policy.score is not None or policy.permanent or policy.series.startswith(retention.NAMED)
