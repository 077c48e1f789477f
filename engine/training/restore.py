"""Puts a checkpoint into the live state: at the start of `train()`, in a rollback, or by hand.

A start and a rollback are the same restore, in two halves::

    load             Read and check the checkpoint, begin the run in its folder, and set the weights and the counters.
    _restore_rest    Restore all other parts, and replay the epoch's start.

The first half is called by the load hook, at its priority, so that a subclass can override it and the hooks after it
see the weights. The second comes after all hooks' `before_run`, so that none of them can reset what it restores.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from .. import rng
from ..checkpoint.checkpointer import Name
from ..checkpoint.history.catalog import CheckpointRef
from ..checkpoint.history.run_history import Origin
from ..checkpoint.loading import LoadedCheckpoint
from ..checkpoint.snapshot import Snapshot
from ..checkpoint.state.parts import Remarks
from ..errors import CheckpointError, EngineError, first_few
from ..hooks import LoadCheckpointHook
from ..plan import RunPlan
from ..storage.location import Location
from .hook_runner import HookRunner
from .media import Media
from .reader import CheckpointReader
from .requests import RollbackRequest
from .saves import Saves
from .start import Carryover, FolderContents, Held, Source, StartOptions, choose_start
from .state import TrainState

MAX_RETURNS = 10  # To one iteration, without getting further.
_ADVICE = (
    "Use resume (--resume) to continue that run, fresh (--fresh) to start anew and move them to superseded/, "
    "or another work_dir."
)
_ANEW = "Build a new trainer, or call train(fresh=True) to start at iteration 0 with the weights as they are now."
_SPOILED = {
    Held.REPLACED: "Another checkpoint's weights were loaded into this unfinished run",
    Held.IN_PROGRESS: "The last train() stopped in the middle of an iteration or of a rollback",
}


@dataclass
class _Restore:
    """One restore under way: what its first half leaves to the second."""

    options: StartOptions | None  # None for a rollback.
    furthest: LoadedCheckpoint | None = None  # What a start has read already, in order to find it whole.
    snapshot: Callable[[], Snapshot] | None = None  # Gives the state to restore. None for a run that starts at zero.
    replays: bool = False  # The state is a checkpoint's, so the hooks have not seen its epoch begin.
    in_place: bool = False  # The run goes on in the folder of its checkpoint.
    rows: bytes | None = None  # What it inherits of another folder's `metrics.jsonl`.
    needs_save: bool = False  # After a rollback, a requeued job would not find its way without a new checkpoint.


class Restorer:
    """Starts a run, rolls it back, and loads checkpoints. Every method that loads is a collective.

    Attributes:
        carryover: What the trainer's memory holds between calls.
    """

    def __init__(
        self, plan: RunPlan, state: TrainState, saves: Saves, hooks: HookRunner, media: Media, logger: logging.Logger
    ) -> None:
        self.carryover = Carryover()
        self._plan = plan
        self._state = state
        self._saves = saves
        self._checkpointer = saves.checkpointer
        self._reader = CheckpointReader(saves.checkpointer, state, hooks, plan.train.load_from)
        self._hooks = hooks
        self._media = media
        self._logger = logger
        self._restore: _Restore | None = None  # During its first half.
        self._begun_at: tuple[CheckpointRef | None, Origin | None] | None = None  # None for a run that went on.
        self._returns: dict[int, tuple[int, int]] = {}  # By iteration: the rollbacks to it, and the furthest since.

    def start(self, options: StartOptions) -> None:
        """Begin `train()`. In `before_run` the load hook calls `choose_and_load`."""
        state, restore = self._state, _Restore(options)
        self._returns = {}
        with self._media.starting():
            with state.plain.starting(is_new_run=options.fresh or options.checkpoint is not None):
                with self._loading(restore), state.modes.starting(self.carryover.is_new), state.optimization.starting():
                    self._hooks.invoke("before_run")
                state.weights.complete()
                state.plain.take_baseline(is_resumed=restore.snapshot is not None)
                self._keep_blank()
                self._restore_rest(restore)
            self._open_run(restore)
            self._saves.keep_starting_point()
        resting = state.modes.in_eval_mode()
        if resting:
            self._logger.info(f"{len(resting)} modules start in eval mode: {first_few(resting, 2)}.")

    def roll_back(self, request: RollbackRequest) -> None:
        """Between two runs of the loop, do what a new process would do to resume from the requested checkpoint."""
        restore, hook = _Restore(None), self._hooks.load_hook
        with self._media.starting():
            with self._state.requests.rolling_back(), self._state.plain.sparing(request.asked_by):
                name = self._checkpointer.find(request.checkpoint, bare_is_own=not request.has_passed_hook)
                with self._loading(restore):
                    if request.has_passed_hook:
                        self.load(name, True, request.strict)
                    else:
                        self._hooks.load(hook, name, True, hook.strict)
                if restore.snapshot is None:
                    raise CheckpointError(f"Can't go back to {name}: {hook.name} did not load it with all its state.")
                self._restore_rest(restore)
                self._open_run(restore)
            self._hooks.invoke("_engine_after_rollback")
            # A kill must find this point in the folder, and nothing beyond it.
            recovery = [self._saves.recovery()]
            self._saves.save(recovery if restore.needs_save else [], unless_saved=recovery)
            self._checkpointer.settle()

    @contextmanager
    def _loading(self, restore: _Restore) -> Iterator[None]:
        self._restore = restore
        try:
            yield
        finally:
            self._restore = None

    # The two halves

    def load(self, filename: Name, load_all_state: bool, strict: bool | None) -> dict[str, Any]:
        """What the load hook's `load_checkpoint` does. Returns the checkpoint's metadata.

        Outside a start or a rollback there is no second half, so `_load_by_hand` restores everything at once.
        """
        restore = self._restore
        if restore is None:
            return self._load_by_hand(filename, load_all_state, strict)
        name = self._checkpointer.location(filename)
        self._saves.wait_for_copy()
        admit = self._admit_for_rollback if restore.options is None else self._admit_for_start
        loaded = admit(restore, name, load_all_state, strict)
        snapshot = self._set_weights_and_counters(loaded, "Starting from")
        if snapshot.trainer_state is not None:
            restore.snapshot = partial(self._reader.snapshot_of, loaded)
            restore.replays = True
            is_rollback = restore.options is None
            if loaded.stored and (is_rollback or restore.in_place):
                self._state.records.time_use.go_on_from(snapshot.meta.get("time_use") or {}, is_rollback=is_rollback)
        return snapshot.meta

    def _set_weights_and_counters(self, loaded: LoadedCheckpoint, verb: str) -> Snapshot:
        """The first half of a restore, which the hooks' `before_run` can see. `_restore_rest` is the second."""
        snapshot = self._reader.snapshot_of(loaded)
        self.carryover.has_loaded_weights = True
        self._state.weights.restore(snapshot)
        if snapshot.trainer_state is None:
            self._reader.restore_loss(loaded)
            self._logger.info(f"{verb} the weights of {loaded.describe()}.")
        else:
            self._state.restore_counters(snapshot.trainer_state)
            self._logger.info(f"Resuming from {loaded.describe()} {self._position()}.")
            news = self._state.settings.take_threads(snapshot.trainer_state)
            if news:
                self._logger.info(news)
        return snapshot

    def _restore_rest(self, restore: _Restore) -> None:
        """The second half. A run that starts at zero has nothing to restore."""
        state, progress = self._state, self._state.progress
        if restore.snapshot is None:
            return
        snapshot = restore.snapshot()
        stages = [self._hooks.has_users_stage("before_run"), self._hooks.has_stage("before_train_epoch")]
        is_stale, sets_epoch_up = self._plan.world.any_each(stages)
        # The weights come again if a hook may have initialised them.
        self._log(state.restore(snapshot if is_stale else replace(snapshot, model={})))
        # Inside an epoch, hooks need what they set up at its start. Then all comes again, so nothing counts twice.
        if restore.replays and progress.in_epoch and sets_epoch_up:
            state.optimization.drop_later_groups(progress.groups_at_epoch_start)
            progress.replaying = True
            try:
                self._hooks.invoke("before_train_epoch")
            finally:
                progress.replaying = False
            state.restore(snapshot)
        if not restore.in_place:
            state.requests.take_unconfirmed()  # Those checkpoints belong in the folder where they were asked for.

    def _open_run(self, restore: _Restore) -> None:
        """Have the schedules, the saves and the logs go on from the state as it is now."""
        state = self._state
        state.length.begin_run()
        if state.scored_at.iteration is None:
            state.scored_at.note()
        state.weights.begin()
        self._saves.begin_run()
        state.check_can_be_saved()
        state.records.open(self._checkpointer.work_dir, restore.rows, self._begun_at[1] if self._begun_at else None)

    def _position(self) -> str:
        return f"at epoch {self._state.progress.epoch + 1}, after iteration {self._state.progress.iter}"

    def _log(self, remarks: Remarks) -> None:
        remarks.log(self._logger)

    def _keep_blank(self, *without: str) -> None:
        """Keep the state from before any training, if this is still it. A rollback or a fresh start goes by it."""
        if self.carryover.blank is None and self.carryover.is_new:
            with rng.preserved():
                self.carryover.resume_streams()
                self.carryover.blank = self._state.blank(["plain", *without])

    # By hand

    def _load_by_hand(self, filename: Name, load_all_state: bool, strict: bool | None) -> dict[str, Any]:
        """While the loop runs, all state can be loaded only at a boundary. So then this asks for a rollback."""
        carryover = self.carryover
        if load_all_state and carryover.is_running:
            return self._request_by_load(filename, strict)
        name = self._checkpointer.location(filename)
        self._saves.wait_for_copy()
        loaded = self._checkpointer.read(name, load_all_state)
        self._reader.check(loaded, load_all_state, strict, carryover)
        if load_all_state:
            self._keep_blank("hooks")  # A hook may not have its state before `before_run`.
            self._state.plain.take_first()
            carryover.held = Held.PAUSED
        elif not carryover.is_new:
            carryover.held = Held.REPLACED
        snapshot = self._set_weights_and_counters(loaded, "Loaded")
        if snapshot.trainer_state is not None:
            self._log(self._state.restore_parts(snapshot.trainer_state))
            carryover.loaded = loaded.stored, loaded.as_origin(name, True)
            carryover.keep_streams()
        return snapshot.meta

    # A start

    def choose_and_load(self, hook: LoadCheckpointHook) -> None:
        """The load hook's `before_run`: decide what the run starts from, and have the hook load that."""
        restore, carryover = self._restore, self.carryover
        assert restore is not None
        assert restore.options is not None
        options, is_first = restore.options, carryover.is_new
        if options.checkpoint is None and hook.checkpoint_file is not None and is_first:
            options = replace(options, checkpoint=hook.checkpoint_file, load_all_state=hook.load_all_state)
        load = partial(self._hooks.load, hook, strict=hook.strict if options.strict is None else options.strict)
        source, found_nothing = choose_start(
            options, carryover.held, carryover.has_loaded_weights, self._folder_contents(options)
        )

        if source is Source.FURTHEST and options.checkpoint is not None:
            name = self._checkpointer.location(options.checkpoint)
            self._logger.info(f"This run was started from {name} and has gone on since, so it continues from there.")
        if source is Source.FURTHEST or found_nothing:  # Then this raises if checkpoints were lost.
            is_only_start = source in (Source.FURTHEST, Source.ZERO) and not carryover.has_loaded_weights
            restore.furthest = self._checkpointer.read_furthest(is_only_start=is_only_start)
        if restore.furthest is not None:
            load(str(restore.furthest.location), load_all_state=True)
        elif source is Source.NAMED and options.checkpoint is not None:
            load(options.checkpoint, options.load_all_state)
        elif source is Source.LOAD_FROM and options.load_from:
            load(options.load_from, load_all_state=False)
        elif source is Source.MEMORY:
            self._go_on_from_memory(restore)
        elif source is Source.STARTING_POINT:
            self._start_over(restore)
        else:
            self._begin_in_folder(restore, None, None, is_resumed=False)
            is_blank = carryover.is_new and not carryover.has_loaded_weights
            self._logger.info("Starting from scratch." if is_blank else "Starting from the weights in memory.")

        # A deferred model gets the weights that it still lacks, and the streams that a whole build would have left.
        weights = self._state.weights
        if weights.missing.can_be_built:
            weights.complete()
            if is_first and (self._plan.world.is_main or self._plan.is_global):
                rng.restore(weights.missing.streams)

    def _folder_contents(self, options: StartOptions) -> FolderContents:
        checkpointer = self._checkpointer
        if not options.resumes:
            return FolderContents()
        if options.checkpoint is None:
            return FolderContents(checkpointer.can_resume())
        name = checkpointer.location(options.checkpoint)
        return FolderContents(checkpointer.can_resume(), checkpointer.was_started_from(name, options.load_all_state))

    def _admit_for_start(
        self, restore: _Restore, name: Location, load_all_state: bool, strict: bool | None
    ) -> LoadedCheckpoint:
        """Read and check the checkpoint, and then make the work folder that of its run."""
        loaded, origin = restore.furthest, None
        restore.furthest = None
        if loaded is None or str(loaded.location) != str(name):
            loaded = self._checkpointer.read(name, load_all_state)
            origin = loaded.as_origin(name, load_all_state)
        self._reader.check(loaded, load_all_state, strict, self.carryover)
        self._begin_in_folder(restore, loaded.stored if load_all_state else None, origin, is_resumed=load_all_state)
        return loaded

    def _go_on_from_memory(self, restore: _Restore) -> None:
        """Continue the run that this trainer has paused, or whose state was loaded into it by hand."""
        carryover = self.carryover
        if carryover.held in _SPOILED and not (carryover.held is Held.REPLACED and self._state.is_finished):
            advice = f"It has no checkpoint to resume from. {_ANEW}"
            if self._checkpointer.can_resume():
                advice = "Call train(resume=True) to go on from its last checkpoint, or build a new trainer."
            elif carryover.held is Held.IN_PROGRESS and self._starting_point() is not None:
                advice = "Call train(resume=True) to go back to where that call began, or build a new trainer."
            raise CheckpointError(f"{_SPOILED[carryover.held]}, so it can't go on from memory. {advice}")
        if carryover.loaded is not None:
            restore.replays = True
            self._begin_in_folder(restore, *carryover.loaded, is_resumed=True)
        else:
            self._checkpointer.keep_going(_ADVICE)
            self._begun_at = None
        carryover.resume_streams()
        # The hooks that follow may reset their state in `before_run`.
        restore.snapshot = partial(Snapshot, {}, self._state.private_copy(without=["optimizers"]))
        self._logger.info(f"Continuing from memory {self._position()}.")

    def _starting_point(self) -> Snapshot | None:
        """The state with which the last `train()` began, if all ranks can go back to it."""
        point = self._saves.starting_point
        snapshot = None if point is None else point.snapshot()
        return snapshot if all(self._plan.world.gather(snapshot is not None)) else None

    def _start_over(self, restore: _Restore) -> None:
        """Resume a run that has failed before its first checkpoint, from where that `train()` began."""
        snapshot, state = self._starting_point(), self._state
        if snapshot is None or snapshot.trainer_state is None or self.carryover.blank is None:
            raise CheckpointError(
                f"{_SPOILED[Held.IN_PROGRESS]}, and before its first checkpoint. The weights or the data that it began "
                f"with can't be had again. {_ANEW}"
            )
        if self._begun_at is None:
            self._checkpointer.keep_going(_ADVICE)
        else:
            self._begin_in_folder(restore, *self._begun_at, is_resumed=True)
        state.rewind(self.carryover.blank, snapshot.trainer_state)
        state.weights.restore(snapshot)
        state.restore_counters(snapshot.trainer_state)
        restore.snapshot = lambda: snapshot
        restore.replays = True
        self._logger.info(f"The run has no checkpoint yet, so it starts over {self._position()}.")

    def _begin_in_folder(
        self, restore: _Restore, checkpoint: CheckpointRef | None, origin: Origin | None, *, is_resumed: bool
    ) -> None:
        """Make the work folder that of a run which starts at `checkpoint`. If not resumed, its parts are reset."""
        options, carryover = restore.options, self.carryover
        assert options is not None
        is_resumed = is_resumed or carryover.loaded is not None
        refusal = None if options.fresh or options.resumes else _ADVICE
        joins_own = carryover.is_new and not is_resumed
        restore.in_place = self._checkpointer.begin(checkpoint, origin, refusal=refusal, joins_own=joins_own)
        self._begun_at = checkpoint, origin
        self._state.records.time_use.begin_run()
        carryover.loaded = None  # From now on the folder knows where the run came from.
        if not is_resumed and not carryover.is_new and carryover.blank is not None:
            self._state.restore_parts(carryover.blank)
            self._state.weights.drop_averages()
        restore.rows = self._checkpointer.hand_over_records(checkpoint, restore.in_place)

    # A rollback

    def request_rollback(self, request: RollbackRequest, all_ranks: bool) -> None:
        """Have the loop leave for `roll_back` when the window closes."""
        if not self.carryover.is_running:
            raise EngineError(
                "A rollback can be requested only while the run trains. Else call train(checkpoint, resume=False)."
            )
        if not self._state.progress.replaying:  # Else it repeats a request that has been served already.
            self._state.requests.add_rollback(request._replace(asked_by=self._state.plain.caller()), all_ranks)

    def _request_by_load(self, filename: Name, strict: bool | None) -> dict[str, Any]:
        """Turn a load during the run into a rollback. All ranks make this call, so it can refuse at once."""
        name = self._checkpointer.find(filename, bare_is_own=False)
        loaded, _ = self._reader.read_for_rollback(self._checkpointer.location(name), strict)
        self.request_rollback(RollbackRequest(name, strict, has_passed_hook=True), all_ranks=True)
        return loaded.snapshot.meta

    def _admit_for_rollback(
        self, restore: _Restore, name: Location, load_all_state: bool, strict: bool | None
    ) -> LoadedCheckpoint:
        """Abandon what came after the checkpoint. The checks come first, so a refusal leaves a run that can go on."""
        state, carryover = self._state, self.carryover
        if not load_all_state:  # A load hook of the user's may fetch other weights too.
            loaded = self._checkpointer.read(name, False)
            self._reader.check(loaded, False, strict, carryover)
            carryover.held = Held.IN_PROGRESS
            return loaded
        loaded, base = self._reader.read_for_rollback(name, strict)
        saved = self._reader.state_of(loaded)
        self._count_return(saved["counters"]["iter"], state.progress.iter)
        self._save_named()
        self._saves.announce()
        self._logger.info(f"Going back to {loaded.location} after iteration {state.progress.iter}.")
        carryover.held = Held.IN_PROGRESS
        with state.records.let_go():
            landing = self._checkpointer.go_back(loaded.stored)
        restore.in_place, restore.rows, restore.needs_save = landing.in_place, landing.rows, landing.needs_save
        assert carryover.blank is not None
        state.rewind(carryover.blank, saved)
        if base is not None:
            state.weights.restore(base)
        return loaded

    def _count_return(self, target: int, reached: int) -> None:
        """Refuse to go in circles."""
        count, furthest = self._returns.get(target, (0, -1))
        count = 1 if reached > furthest else count + 1
        if count > MAX_RETURNS:
            raise EngineError(
                f"The run has gone back to iteration {target} {MAX_RETURNS} times without getting past iteration "
                f"{furthest}. A rollback restores the hooks' state too, so a hook must remember that it has asked "
                "in an attribute that `_not_saved` names, and change something before it asks again."
            )
        self._returns[target] = count, max(furthest, reached)

    def _save_named(self) -> None:
        """Before a rollback, make the saves that have a name. Any other might prune its target, and is dropped."""
        named = [request for request in self._state.requests.take_saves() if request.name is not None]
        if named:
            try:
                self._saves.save(named, is_abandoned=True)
                self._checkpointer.wait()
            except CheckpointError as error:  # Such as NaN in the very state that the run is leaving.
                self._logger.warning(str(error))
