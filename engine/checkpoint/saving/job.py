"""One point's checkpoints, from snapshot to commit. It runs on a thread of its own, or in the foreground."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from ...distributed.world import World
from ...errors import CheckpointError, DivergedStateError
from ...storage import disk
from ...storage.threads import give_way
from ..codecs import SnapshotWriter
from ..format.manifest import FileRecord
from ..format.shards import shard_suffix
from ..history import commit
from ..history.lock import TakenOverError
from ..history.run_history import PlannedCheckpoint
from ..snapshot import Snapshot
from .divergence import find_divergence
from .host_copy import HostCopy


@dataclass
class SaveJob:
    """Writes and commits `targets`. It owns the snapshots until `done` is set, and leaves a failure in `error`."""

    targets: list[PlannedCheckpoint]
    snapshots: dict[bool, Snapshot]  # By `trainable_only`.
    parameters: Collection[str]
    writer: SnapshotWriter
    ranks: World  # All ranks if the model is sharded, else this process alone.
    before_commit: Callable[[], None]
    on_commit: Callable[[list[PlannedCheckpoint]], None]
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
            if twin is None:
                files = [file for part in self.ranks.on_each(partial(self._write, target)) for file in part]
            target.manifest = target.manifest.model_copy(update={"files": files})
            if self.cancelled:
                return
            self.ranks.on_main(partial(self._commit, target, twin))
        with _saving(self.targets[0]):
            self.ranks.on_main(lambda: self.on_commit(self.targets))

    def _twin_of(self, target: PlannedCheckpoint) -> tuple[PlannedCheckpoint | None, list[FileRecord]]:
        """A checkpoint of this point that has the files of `target` already, and those files."""
        for other in self.targets:
            is_alike = other.trainable_only == target.trainable_only
            if is_alike and (files := self.writer.files_to_share(other.manifest, target.manifest)):
                return other, files
        return None, []

    def _write(self, target: PlannedCheckpoint) -> list[FileRecord]:
        snapshot = self.snapshots[target.trainable_only]
        state = snapshot.trainer_state if target.manifest.resumable else None
        suffix = shard_suffix(self.ranks.rank) if target.manifest.shards else ""

        def check() -> None:
            if fault := find_divergence(snapshot, self.parameters):
                raise DivergedStateError(
                    f"Training has diverged: {fault} at iteration {target.manifest.iter}. "
                    f"{target.prefix} was not saved, and earlier checkpoints are whole.",
                    target.manifest.iter,
                )

        with _saving(target):
            prefix = commit.staging_prefix(target.folder, target.manifest.name + suffix)
            files = self.writer.write(Snapshot(snapshot.model, state, target.manifest.model_dump()), prefix, check)
        if self.copy is not None:
            self.copy.confirm()
        return files

    def _commit(self, target: PlannedCheckpoint, twin: PlannedCheckpoint | None) -> None:
        with _saving(target):
            self.before_commit()
            if twin is None:
                commit.commit(target.folder, target.manifest)
            else:
                commit.commit_links(twin.prefix, target.folder, target.manifest)


def _saving(target: PlannedCheckpoint) -> contextlib.AbstractContextManager[None]:
    return disk.writing(target.prefix, CheckpointError, verb="save", advice="Earlier checkpoints are whole.")
