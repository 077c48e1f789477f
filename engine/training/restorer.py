"""Brings a trainer to the state that it starts from."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from .. import rng
from ..checkpoint.checkpointer import Checkpointer, Name
from ..checkpoint.history.catalog import CheckpointRef
from ..checkpoint.history.run_history import Origin
from ..checkpoint.loading import LoadedCheckpoint
from ..checkpoint.snapshot import Snapshot
from ..checkpoint.state.parts import Remarks
from ..checkpoint.state.weights import Purpose
from ..errors import CheckpointError, first_few
from ..hooks import LoadCheckpointHook
from ..reporting.records import RunRecords
from .attributes import Replay, Scores
from .hook_runner import HookRunner
from .memory import Memory
from .modes import ModelModes
from .reader import CheckpointReader
from .saves import Saves
from .start import Held, History, Source, StartOptions, choose_start
from .state import TrainState

_ADVICE = (
    "Use resume (--resume) to continue that run, fresh (--fresh) to start anew and move them to superseded/, "
    "or another work_dir."
)
_SPOILED = {
    Held.REPLACED: "Another checkpoint's weights were loaded into this unfinished run",
    Held.TORN: "The last train() stopped in the middle of an iteration",
}


@dataclass
class _Restore:
    """One restore under way: what it was asked for, and what its first stage leaves to the later ones."""

    options: StartOptions
    furthest: LoadedCheckpoint | None = None  # Read already, for the `load` that follows.
    snapshot: Callable[[], Snapshot] | None = None  # None for a run that starts at zero.
    replays: bool = False  # The state is a checkpoint's, so this process has not begun its epoch.
    in_place: bool = False  # The run goes on in the folder of its checkpoint.
    rows: bytes | None = None  # What it inherits of another folder's `metrics.jsonl`.


@dataclass
class Restorer:
    """Runs the stages of a restore. It owns the one under way, and the state from before any training."""

    state: TrainState
    memory: Memory
    replay: Replay
    scores: Scores
    modes: ModelModes
    reader: CheckpointReader
    checkpointer: Checkpointer
    saves: Saves
    records: RunRecords
    hooks: HookRunner
    logger: logging.Logger
    _restore: _Restore | None = field(default=None, init=False)
    _blank: dict[str, Any] | None = field(default=None, init=False)
    # What `load_checkpoint` has restored outside a run. The next `train()` goes on from there.
    _by_hand: tuple[CheckpointRef | None, Origin] | None = field(default=None, init=False)

    def start(self, options: StartOptions) -> None:
        """Call `before_run`, in which the load hook calls `begin`, and restore the rest when that stage is over."""

        def before_run() -> None:
            with self.modes.starting(is_first=self.memory.is_new):
                self.hooks.invoke("before_run")
            self._note_blank()

        self._run_stages(_Restore(options), before_run)
        if resting := self.modes.in_eval_mode():
            self.logger.info(f"{len(resting)} modules start in eval mode: {first_few(resting, 2)}.")

    def _run_stages(self, restore: _Restore, first_stage: Callable[[], None]) -> None:
        """The way of every restore. `first_stage` leads by way of the load hook to `load`, or starts at zero."""
        state = self.state
        self._restore = restore
        try:
            first_stage()  # 1. The folder, the weights and the counters.
        finally:
            self._restore = None
        if restore.snapshot is not None:
            snapshot = restore.snapshot()
            # 2. All the rest, and the weights again if a hook may have initialised them.
            is_stale = self.hooks.has_users_stage("before_run")
            self._log(state.restore(snapshot if is_stale else replace(snapshot, model={})))
            # 3. Inside an epoch, its start: for what hooks set up there. Then all again, so nothing counts twice.
            if restore.replays and state.phase.in_epoch and self.hooks.has_stage("before_train_epoch"):
                self._replay_epoch_start()
                state.restore(snapshot)
            if not restore.in_place:
                state.requests.take_served()  # Those checkpoints belong to the folder that they were asked for in.
        # 4. The logs go on from here.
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

    # The first stage of a start

    def begin(self, hook: LoadCheckpointHook) -> None:
        """Decide where the run starts, and go there."""
        restore, memory = self._restore, self.memory
        assert restore is not None
        options = restore.options
        if options.checkpoint is None and hook.checkpoint_file is not None and memory.is_new:
            options = replace(options, checkpoint=hook.checkpoint_file, load_all_state=hook.load_all_state)
        load = partial(self.hooks.load_through, hook, strict=hook.strict if options.strict is None else options.strict)
        source, found_nothing = choose_start(options, memory.held, memory.has_weights, self._history(options))
        if source is Source.FURTHEST and options.checkpoint is not None:
            name = self.checkpointer.location(options.checkpoint)
            self.logger.info(f"This run was started from {name} and has gone on since, so it continues from there.")
        if source is Source.FURTHEST or found_nothing:
            restore.furthest = self.checkpointer.read_furthest()  # It raises if checkpoints were lost.
        if restore.furthest is not None:
            load(str(restore.furthest.location), True)
        elif source is Source.NAMED and options.checkpoint is not None:
            load(options.checkpoint, options.load_all_state)
        elif source is Source.LOAD_FROM and options.load_from:
            load(options.load_from, False)
        elif source is Source.MEMORY:
            self._go_on_from_memory(restore)
        else:
            self._enter(restore, None, None, resumed=False)
            is_blank = memory.is_new and not memory.has_weights
            self.logger.info("Starting from scratch." if is_blank else "Starting from the weights in memory.")

    def _history(self, options: StartOptions) -> History:
        if not options.resumes:
            return History()
        if options.checkpoint is None:
            return History(self.checkpointer.can_resume())
        name = self.checkpointer.location(options.checkpoint)
        return History(self.checkpointer.can_resume(), self.checkpointer.was_started_from(name, options.load_all_state))

    def _go_on_from_memory(self, restore: _Restore) -> None:
        held, progress = self.memory.held, self.state.progress
        if held in _SPOILED and not (held is Held.REPLACED and self.hooks.is_finished()):
            raise CheckpointError(
                f"{_SPOILED[held]}, so it can't go on from memory. "
                "Call train(resume=True) to go on from its last checkpoint, or build a new trainer."
            )
        if self._by_hand is not None:
            restore.replays = True
            self._enter(restore, *self._by_hand, resumed=True)
        else:
            self.checkpointer.keep_going(_ADVICE)
        self.memory.resume_streams()
        # The hooks that follow may reset their state in `before_run`.
        restore.snapshot = partial(Snapshot, {}, self.state.private_copy(without=["optimizers"]))
        self.logger.info(f"Continuing from memory at epoch {progress.epoch + 1}, after iteration {progress.iter}.")

    def _enter(self, restore: _Restore, start: CheckpointRef | None, origin: Origin | None, *, resumed: bool) -> None:
        """Take the folder for a run that starts at `start`. One that is not `resumed` starts at zero."""
        options, is_new = restore.options, self.memory.is_new
        resumed = resumed or self._by_hand is not None
        refusal = None if options.fresh or options.resumes else _ADVICE
        restore.in_place = self.checkpointer.begin(start, origin, refusal=refusal, joins_own=is_new and not resumed)
        self._by_hand = None
        if not resumed and not is_new and self._blank is not None:
            self.state.restore_parts(self._blank)
            self.state.weights.drop_averages()
        restore.rows = self.checkpointer.hand_over_records(start, restore.in_place)

    def _note_blank(self, *without: str) -> None:
        """Remember the state before any training, for a later start from zero on the same trainer."""
        if self._blank is None and self.memory.is_new:
            with rng.preserved():
                self.memory.resume_streams()
                self._blank = self.state.blank(without)

    # What the load hook's `load_checkpoint` does

    def load(self, filename: Name, load_all_state: bool, strict: bool | None) -> dict[str, Any]:
        """In the first stage of a restore, this sets the weights and counters. Elsewhere it restores all at once."""
        restore, name, state = self._restore, self.checkpointer.location(filename), self.state
        if restore is not None and restore.furthest is not None and str(restore.furthest.location) == str(name):
            loaded, origin = restore.furthest, None
        else:
            loaded = self.checkpointer.read(name, load_all_state)
            origin = loaded.as_origin(name, load_all_state)
        purpose: Purpose = "resume" if load_all_state else "finetune" if self.scores.mode == "train" else "evaluate"
        self.saves.wait_for_copy()
        self.reader.check(loaded, purpose, strict, has_weights=self.memory.has_weights)
        snapshot = self.reader.snapshot_of(loaded)
        if restore is not None:
            self._enter(restore, loaded.stored if load_all_state else None, origin, resumed=load_all_state)
        elif load_all_state:
            self._note_blank("hooks")  # A hook may not have its state before `before_run`.
        self.memory.note_load(with_state=load_all_state, starts_run=restore is not None)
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
            self.memory.keep_streams()
            self._by_hand = loaded.stored, loaded.as_origin(name, True)
        return snapshot.meta

    def _log(self, remarks: Remarks) -> None:
        for line in remarks.lines():
            self.logger.warning(line)
