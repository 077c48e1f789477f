"""One point's checkpoints, from snapshot to commit. It runs on a thread of its own, or in the foreground."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ...distributed.world import World
from ...errors import CheckpointError, DivergedStateError
from ...process.threads import give_way
from ...storage import disk
from ..codecs import SnapshotWriter
from ..format.manifest import FileRecord
from ..format.shards import shard_suffix, written_part
from ..history import commit
from ..history.lock import TakenOverError
from ..history.machines import Machines
from ..history.run_history import PlannedCheckpoint
from ..history.shelf import Shelf
from ..snapshot import Snapshot
from .divergence import find_divergence
from .host_copy import HostCopy

# The run's id, and the times of the saves whose shards the other machines keep. None if all stay.
InUse = tuple[str, set[str]] | None
OnCommit = Callable[[list[PlannedCheckpoint]], InUse]


class Site(NamedTuple):
    """Where a rank writes."""

    work_dir: Path
    machines: Machines

    def keep(self, in_use: InUse) -> None:
        if in_use is not None and self.machines.is_keeper:
            Shelf(self.work_dir, in_use[0]).keep(in_use[1])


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
        """This rank's files, and whether they are on its machine's shelf."""
        snapshot, manifest = self.snapshots[target.trainable_only], target.manifest
        state = snapshot.trainer_state if manifest.resumable else None
        if (part := written_part(self.ranks.rank, manifest.shards or 1, self.ranks.size)) is None:
            return [], False
        name = manifest.name + (shard_suffix(part) if manifest.shards else "")
        shelf = None if self.site.machines.sees_main_folder else Shelf(self.site.work_dir, manifest.run_id)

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
