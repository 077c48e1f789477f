"""The first stage of the restore with which `train()` begins."""

from __future__ import annotations

import contextlib
import logging
from dataclasses import dataclass, field, replace
from functools import partial

from .. import rng
from ..checkpoint.checkpointer import Checkpointer
from ..checkpoint.history.catalog import CheckpointRef
from ..checkpoint.history.run_history import Origin
from ..checkpoint.loading import LoadedCheckpoint
from ..checkpoint.snapshot import Snapshot
from ..errors import CheckpointError, first_few
from ..hooks import LoadCheckpointHook
from ..optim.optimization import Optimization
from ..storage.location import Location
from .hook_runner import HookRunner
from .memory import Memory
from .modes import ModelModes
from .reader import CheckpointReader
from .restorer import Restore, Restorer
from .start import Held, History, Source, StartOptions, choose_start
from .state import TrainState

_ADVICE = (
    "Use resume (--resume) to continue that run, fresh (--fresh) to start anew and move them to superseded/, "
    "or another work_dir."
)
_SPOILED = {
    Held.REPLACED: "Another checkpoint's weights were loaded into this unfinished run",
    Held.TORN: "The last train() stopped in the middle of an iteration or of a rollback",
}


@dataclass
class _Start:
    """One start under way."""

    options: StartOptions
    restore: Restore
    furthest: LoadedCheckpoint | None = None  # Read already, for the load that follows.


@dataclass
class Starter:
    """Carries out what `choose_start` decides. It owns the start that is under way, and nothing between starts."""

    restorer: Restorer
    state: TrainState
    memory: Memory
    modes: ModelModes
    optimization: Optimization
    reader: CheckpointReader
    checkpointer: Checkpointer
    hooks: HookRunner
    logger: logging.Logger
    shares_first_streams: bool  # Whether this rank goes on with those of rank 0.
    _start: _Start = field(init=False)

    def start(self, options: StartOptions) -> None:
        self._start = _Start(options, Restore(self._admit))
        try:
            self.restorer.run(self._start.restore, self._before_run)
        finally:
            del self._start  # It holds the checkpoint's files open.
        if resting := self.modes.in_eval_mode():
            self.logger.info(f"{len(resting)} modules start in eval mode: {first_few(resting, 2)}.")

    def _before_run(self) -> None:
        with self.modes.starting(is_first=self.memory.is_new), contextlib.ExitStack() as stack:
            for schedule in self.optimization.schedules.values():
                stack.enter_context(schedule.starting())
            self.hooks.invoke("before_run")
        self.state.weights.complete()
        self.restorer.note_blank()

    def begin(self, hook: LoadCheckpointHook) -> None:
        """The load hook's `before_run`: decide where the run starts, and go there."""
        start, options, memory = self._start, self._start.options, self.memory
        is_first = memory.is_new
        if options.checkpoint is None and hook.checkpoint_file is not None and memory.is_new:
            options = replace(options, checkpoint=hook.checkpoint_file, load_all_state=hook.load_all_state)
        load = partial(self.hooks.load_through, hook, strict=hook.strict if options.strict is None else options.strict)
        source, found_nothing = choose_start(options, memory.held, memory.has_weights, self._history(options))
        if source is Source.FURTHEST and options.checkpoint is not None:
            name = self.checkpointer.location(options.checkpoint)
            self.logger.info(f"This run was started from {name} and has gone on since, so it continues from there.")
        if source is Source.FURTHEST or found_nothing:  # Then this raises if checkpoints were lost.
            is_only_start = source not in (Source.NAMED, Source.LOAD_FROM, Source.MEMORY) and not memory.has_weights
            start.furthest = self.checkpointer.read_furthest(is_only_start=is_only_start)
        if start.furthest is not None:
            load(str(start.furthest.location), True)
        elif source is Source.NAMED and options.checkpoint is not None:
            load(options.checkpoint, options.load_all_state)
        elif source is Source.LOAD_FROM and options.load_from:
            load(options.load_from, False)
        elif source is Source.MEMORY:
            self._go_on_from_memory()
        else:
            self._enter(None, None, resumed=False)
            is_blank = memory.is_new and not memory.has_weights
            self.logger.info("Starting from scratch." if is_blank else "Starting from the weights in memory.")
        self._complete_weights(is_first=is_first)

    def _complete_weights(self, *, is_first: bool) -> None:
        """A deferred model goes on with the streams that a whole build would have left."""
        weights = self.state.weights
        if weights.missing.can_be_built:
            weights.complete()
            if is_first and self.shares_first_streams:
                rng.restore(weights.missing.streams)

    def _history(self, options: StartOptions) -> History:
        if not options.resumes:
            return History()
        if options.checkpoint is None:
            return History(self.checkpointer.can_resume())
        name = self.checkpointer.location(options.checkpoint)
        return History(self.checkpointer.can_resume(), self.checkpointer.was_started_from(name, options.load_all_state))

    def _admit(self, name: Location, load_all_state: bool, strict: bool | None) -> LoadedCheckpoint:
        loaded, origin, self._start.furthest = self._start.furthest, None, None
        if loaded is None or str(loaded.location) != str(name):
            loaded = self.checkpointer.read(name, load_all_state)
            origin = loaded.as_origin(name, load_all_state)
        self.reader.check(loaded, load_all_state, strict)
        self._enter(loaded.stored if load_all_state else None, origin, resumed=load_all_state)
        return loaded

    def _go_on_from_memory(self) -> None:
        memory, progress, restore = self.memory, self.state.progress, self._start.restore
        if memory.held in _SPOILED and not (memory.held is Held.REPLACED and self.hooks.is_finished()):
            raise CheckpointError(
                f"{_SPOILED[memory.held]}, so it can't go on from memory. "
                "Call train(resume=True) to go on from its last checkpoint, or build a new trainer."
            )
        if memory.loaded is not None:
            restore.replays = True
            self._enter(*memory.loaded, resumed=True)
        else:
            self.checkpointer.keep_going(_ADVICE)
        memory.resume_streams()
        # The hooks that follow may reset their state in `before_run`.
        restore.snapshot = partial(Snapshot, {}, self.state.private_copy(without=["optimizers"]))
        self.logger.info(f"Continuing from memory at epoch {progress.epoch + 1}, after iteration {progress.iter}.")

    def _enter(self, checkpoint: CheckpointRef | None, origin: Origin | None, *, resumed: bool) -> None:
        """Take the folder for a run that starts at `checkpoint`. One that is not `resumed` starts at zero."""
        options, restore, memory = self._start.options, self._start.restore, self.memory
        resumed = resumed or memory.loaded is not None
        refusal = None if options.fresh or options.resumes else _ADVICE
        joins_own = memory.is_new and not resumed
        restore.in_place = self.checkpointer.begin(checkpoint, origin, refusal=refusal, joins_own=joins_own)
        memory.note_start()
        if not resumed and not memory.is_new and memory.blank is not None:
            self.state.restore_parts(memory.blank)
            self.state.weights.drop_averages()
        restore.rows = self.checkpointer.hand_over_records(checkpoint, restore.in_place)
