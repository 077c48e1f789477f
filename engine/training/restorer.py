"""The stages of a restore, which a start and a rollback share."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from .. import rng
from ..checkpoint.checkpointer import Checkpointer, Name
from ..checkpoint.loading import LoadedCheckpoint
from ..checkpoint.snapshot import Snapshot
from ..checkpoint.state.parts import Remarks
from ..errors import first_few
from ..reporting.records import RunRecords
from ..storage.location import Location
from .attributes import Replay
from .hook_runner import HookRunner
from .length_watch import LengthWatch
from .memory import Memory
from .reader import CheckpointReader
from .saves import Saves
from .state import TrainState
from .unsaved import UnsavedNumbers


@dataclass
class Restore:
    """One restore under way: what its first stage leaves to the later ones."""

    # Given the arguments of `load_checkpoint`: reads and checks the checkpoint, and takes the folder for it.
    admit: Callable[[Location, bool, bool | None], LoadedCheckpoint]
    snapshot: Callable[[], Snapshot] | None = None  # None for a run that starts at zero.
    replays: bool = False  # The state is a checkpoint's, so the hooks have not seen its epoch begin.
    in_place: bool = False  # The run goes on in the folder of its checkpoint.
    rows: bytes | None = None  # What it inherits of another folder's `metrics.jsonl`.


@dataclass
class Restorer:
    """Puts a checkpoint into the live state, in the order that hooks are promised. It owns `replaying`."""

    state: TrainState
    memory: Memory
    replay: Replay
    reader: CheckpointReader
    checkpointer: Checkpointer
    saves: Saves
    records: RunRecords
    hooks: HookRunner
    unsaved: UnsavedNumbers
    watch: LengthWatch
    logger: logging.Logger
    _restore: Restore | None = field(default=None, init=False)

    @property
    def is_in_first_stage(self) -> bool:
        return self._restore is not None

    def run(self, restore: Restore, first_stage: Callable[[], None]) -> None:
        """The way of every restore. `first_stage` leads through the load hook to `load`, or else starts at zero."""
        state = self.state
        # 1. The folder, the weights and the counters.
        self._restore = restore
        try:
            first_stage()
        finally:
            self._restore = None
        if restore.snapshot is not None:
            snapshot = restore.snapshot()
            # 2. All the rest, and the weights again if a hook may have initialised them.
            is_stale = self.hooks.has_users_stage("before_run")
            self._log(state.restore(snapshot if is_stale else replace(snapshot, model={})))
            # 3. Inside an epoch, its start, for what hooks set up there. Then all again, so that nothing counts twice.
            if restore.replays and state.phase.in_epoch and self.hooks.has_stage("before_train_epoch"):
                self._replay_epoch_start()
                state.restore(snapshot)
            if not restore.in_place:
                state.requests.take_served()  # Those checkpoints belong in the folder where they were asked for.
        # 4. Schedules, saves and logs go on from here.
        self.watch.fit()
        state.weights.begin()
        if lost := self.unsaved.begin_run():
            self.logger.warning(
                f"No checkpoint holds these, so if they affect training, the bits will differ: {first_few(lost)}. "
                "Give a hook or a dataset a state_dict, and keep a module's numbers in a buffer."
            )
        self.saves.begin_run()
        state.check_can_be_saved()
        self.records.open(self.checkpointer.work_dir, restore.rows)

    def _replay_epoch_start(self) -> None:
        self.state.undo_epoch_start()
        self.replay.replaying = True
        try:
            self.hooks.invoke("before_train_epoch")
        finally:
            self.replay.replaying = False

    def load(self, filename: Name, load_all_state: bool, strict: bool | None) -> dict[str, Any]:
        """In the first stage of a restore, this sets the weights and counters. Elsewhere it restores all at once."""
        restore, name, state = self._restore, self.checkpointer.location(filename), self.state
        self.saves.wait_for_copy()
        if restore is not None:
            loaded = restore.admit(name, load_all_state, strict)
        else:
            self.reader.check(loaded := self.checkpointer.read(name, load_all_state), load_all_state, strict)
            if load_all_state:
                self.note_blank("hooks")  # A hook may not have its state before `before_run`.
        snapshot = self.reader.snapshot_of(loaded)
        self.memory.note_load(with_state=load_all_state, by_hand=restore is None)
        state.weights.restore(snapshot)
        if snapshot.trainer_state is None:
            self.logger.info(f"{'Loaded' if restore is None else 'Starting from'} the weights of {loaded.describe()}.")
            return snapshot.meta
        state.restore_counters(snapshot.trainer_state)
        epoch, done = state.progress.epoch + 1, state.progress.iter
        self.logger.info(f"Resuming from {loaded.describe()} at epoch {epoch}, after iteration {done}.")
        if restore is not None:
            restore.snapshot, restore.replays = partial(self.reader.snapshot_of, loaded), True
        else:
            self._log(state.restore_parts(snapshot.trainer_state))
            self.memory.pause_at(loaded.stored, loaded.as_origin(name, True))
        return snapshot.meta

    def note_blank(self, *without: str) -> None:
        """Have the memory keep the state from before any training, if this is still it."""
        if self.memory.blank is None and self.memory.is_new:
            with rng.preserved():
                self.memory.resume_streams()
                self.memory.blank = self.state.blank(without)

    def _log(self, remarks: Remarks) -> None:
        for line in remarks.lines():
            self.logger.warning(line)
